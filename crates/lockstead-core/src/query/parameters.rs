//! Giving parameters their values. They enter the tree as values and never pass through text.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Expr, Function, Query, Row, like};
use crate::{Error, Result, value};

/// The most values in a query's parameters, counted at each use.
const MAX_VALUES: usize = 1 << 22;

/// Values for a query's `$1` and `$name` parameters.
#[derive(Clone, Debug, Default)]
pub struct Parameters(BTreeMap<String, Value>);

impl Parameters {
    /// No parameters.
    pub fn new() -> Self {
        Self::default()
    }

    /// Values for `$1`, `$2` and so on.
    pub fn positional(values: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        Self((1..).zip(values).map(|(n, value): (u64, _)| (n.to_string(), value.into())).collect())
    }

    /// Adds the value of `$name`.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.insert(name.trim_start_matches('$').to_owned(), value.into());
        self
    }

    /// The value of `$name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }
}

impl Query {
    /// Fills in the parameters and checks every literal. A query must be bound before it is
    /// evaluated; binding again changes nothing.
    pub fn bind(mut self, parameters: &Parameters) -> Result<Self> {
        let mut copied = 0;
        for expr in self.expressions() {
            bind(expr, parameters, &mut copied)?;
            normalize_literals(expr).map_err(|e| e.context("query"))?;
        }
        Ok(self)
    }

    /// The name of each parameter that is still to be filled in, once for each use.
    pub fn parameter_uses(&mut self) -> Vec<String> {
        fn collect(expr: &mut Expr, names: &mut Vec<String>) -> Result<()> {
            if let Expr::Parameter(name) = expr {
                names.push(name.clone());
            }
            expr.for_each_child(|child| collect(child, names))
        }
        let mut names = Vec::new();
        let _never_fails = self.expressions().try_for_each(|expr| collect(expr, &mut names));
        names
    }

    /// How many rows a bound query skips, and the most that it returns.
    pub fn window(&self) -> Result<(u64, Option<u64>)> {
        let count = |clause: &str, expr: &Option<Expr>| {
            let Some(expr) = expr else { return Ok(None) };
            let number = Row::constant(expr)?.and_then(|n| value::approximate(&n));
            // As in Couchbase, a negative count is zero.
            let count = number.filter(|n| n.fract() == 0.0).map(|n| Some(n as u64));
            count.ok_or_else(|| Error::invalid(format!("query: {clause} takes a whole number")))
        };
        Ok((count("OFFSET", &self.offset)?.unwrap_or(0), count("LIMIT", &self.limit)?))
    }
}

/// How many values there are in a value, with 32 bytes of text as one.
fn count(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count).sum(),
        Value::Object(fields) => fields.iter().map(|(name, v)| name.len() / 32 + count(v)).sum(),
        Value::String(text) => text.len() / 32,
        _ => 0,
    }
}

fn bind(expr: &mut Expr, parameters: &Parameters, copied: &mut usize) -> Result<()> {
    expr.for_each_child(|child| bind(child, parameters, copied))?;
    let is_literal = |expr: &Expr| matches!(expr, Expr::Literal(_));
    let constant = match &*expr {
        Expr::Parameter(name) => {
            let value = parameters.0.get(name).ok_or_else(|| {
                Error::invalid(format!("query: no value was given for the parameter ${name}"))
            })?;
            *copied += count(value);
            if *copied > MAX_VALUES {
                return Err(Error::invalid(
                    "query: the parameters, counted at each use, are over the limit of 4 million values",
                ));
            }
            Some(value.clone())
        }
        Expr::Array(items) if items.iter().all(is_literal) => Row::constant(expr)?,
        Expr::Object(fields) if fields.iter().all(|(_, f)| is_literal(f)) => Row::constant(expr)?,
        Expr::Call(Function::Like, arguments) => {
            if let Some(Expr::Literal(Value::String(pattern))) = arguments.get(1) {
                like::check(pattern)?;
            }
            None
        }
        _ => None,
    };
    if let Some(value) = constant {
        *expr = Expr::Literal(value);
    }
    Ok(())
}

/// Runs after folding, so that `{"$date": {"$numberLong": "5"}}` is read as one value.
fn normalize_literals(expr: &mut Expr) -> Result<()> {
    match expr {
        Expr::Literal(value) => value::normalize(value),
        _ => expr.for_each_child(normalize_literals),
    }
}
