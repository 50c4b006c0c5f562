//! Giving parameters their values. They enter the tree as values and never pass through text.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Expr, Mutation, Query, Row, Statement, fold};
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

impl Statement {
    /// [Binds](Query::bind) either kind.
    pub fn bind(self, parameters: &Parameters) -> Result<Self> {
        match self {
            Self::Query(query) => query.bind(parameters).map(Self::Query),
            Self::Mutation(mutation) => mutation.bind(parameters).map(Self::Mutation),
        }
    }

    /// The name of each parameter that is still to be filled in, once for each use.
    pub fn parameter_uses(&mut self) -> Vec<String> {
        let mut names = Vec::new();
        for expr in self.expressions() {
            expr.visit(&mut |part| {
                if let Expr::Parameter(name) = part {
                    names.push(name.clone());
                }
            });
        }
        names
    }
}

impl Mutation {
    /// See [`Query::bind`].
    pub fn bind(mut self, parameters: &Parameters) -> Result<Self> {
        bind_all(self.expressions().collect(), parameters)?;
        Ok(self)
    }

    /// See [`Query::started_at`].
    pub fn started_at(mut self, millis: i64) -> Result<Self> {
        set_clock(self.expressions().collect(), millis)?;
        Ok(self)
    }
}

impl Query {
    /// Fills in the parameters and checks every literal. A query must be bound before it is
    /// evaluated; binding again changes nothing.
    pub fn bind(mut self, parameters: &Parameters) -> Result<Self> {
        bind_all(self.expressions().collect(), parameters)?;
        Ok(self)
    }

    /// Whether it asks for the time.
    pub fn reads_clock(&mut self) -> bool {
        self.expressions().any(|expr| expr.contains(|part| *part == Expr::Now))
    }

    /// A bound query with the time filled in, as milliseconds since 1970.
    pub fn started_at(mut self, millis: i64) -> Result<Self> {
        set_clock(self.expressions().collect(), millis)?;
        Ok(self)
    }

    /// How many rows a bound query skips, and the most that it returns.
    pub fn window(&self) -> Result<(u64, Option<u64>)> {
        let count = |clause: &str, expr: &Option<Expr>| {
            let Some(expr) = expr else { return Ok(None) };
            let number = Row::constant(expr)?.and_then(|n| value::whole(&n));
            // As in Couchbase, a negative count is zero.
            let count = number.map(|n| Some(n.try_into().unwrap_or(0)));
            count.ok_or_else(|| Error::invalid(format!("query: {clause} takes a whole number")))
        };
        Ok((count("OFFSET", &self.offset)?.unwrap_or(0), count("LIMIT", &self.limit)?))
    }
}

/// How many values there are in a value, with 32 bytes of text as one.
pub(super) fn count(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count).sum(),
        Value::Object(fields) => fields.iter().map(|(name, v)| name.len() / 32 + count(v)).sum(),
        Value::String(text) => text.len() / 32,
        _ => 0,
    }
}

fn bind_all(mut expressions: Vec<&mut Expr>, parameters: &Parameters) -> Result<()> {
    let mut copied = 0;
    for expr in &mut expressions {
        bind(expr, parameters, &mut copied)?;
    }
    fold::constants(expressions)
}

fn bind(expr: &mut Expr, parameters: &Parameters, copied: &mut usize) -> Result<()> {
    let Expr::Parameter(name) = expr else {
        return expr.for_each_child(|child| bind(child, parameters, copied));
    };
    let value = parameters.0.get(name).ok_or_else(|| {
        Error::invalid(format!("query: no value was given for the parameter ${name}"))
    })?;
    *copied += count(value);
    if *copied > MAX_VALUES {
        return Err(Error::invalid(
            "query: the parameters, counted at each use, are over the limit of 4 million values",
        ));
    }
    *expr = Expr::Literal(value.clone());
    Ok(())
}

fn set_clock(mut expressions: Vec<&mut Expr>, millis: i64) -> Result<()> {
    for expr in &mut expressions {
        expr.visit(&mut |part| {
            if *part == Expr::Now {
                *part = millis.into();
            }
        });
    }
    fold::constants(expressions)
}
