//! Working out, once, the parts of a statement that read nothing. An index can then serve them.

use serde_json::Value;

use super::{Expr, Function, Meter, Row, like, parameters};
use crate::{Error, Result, value};

/// Folding runs on the caller's thread, so it may take this many steps, and a few more for each
/// value in the statement. What is left is evaluated for each row.
const BASE_STEPS: usize = 1 << 15;
const STEPS_PER_VALUE: usize = 8;

/// Each is compiled to check it.
const MAX_REGULAR_EXPRESSIONS: usize = 32;

/// Folds and checks the expressions of one statement.
pub(super) fn constants(mut expressions: Vec<&mut Expr>) -> Result<()> {
    let mut values = 0;
    for expr in &mut expressions {
        join_literals(expr)?;
        normalize_literals(expr, &mut values).map_err(|e| e.context("query"))?;
    }
    let meter = Meter::up_to(BASE_STEPS + STEPS_PER_VALUE * values);
    let mut folder = Folder { meter, regular_expressions: 0 };
    expressions.into_iter().try_for_each(|expr| folder.fold(expr))
}

/// Makes one literal of each array or object of literals.
fn join_literals(expr: &mut Expr) -> Result<()> {
    expr.for_each_child(join_literals)?;
    let is_literal = |expr: &Expr| matches!(expr, Expr::Literal(_));
    let is_name = |expr: &Expr| matches!(expr, Expr::Literal(Value::String(_)));
    let take =
        |expr: &mut Expr| if let Expr::Literal(value) = expr { value.take() } else { Value::Null };
    match expr {
        Expr::Array(items) if items.iter().all(is_literal) => {
            *expr = Expr::Literal(items.iter_mut().map(take).collect());
        }
        Expr::Object(fields) if fields.iter().all(|(n, v)| is_name(n) && is_literal(v)) => {
            let field = |(name, value): &mut (Expr, Expr)| {
                (take(name).as_str().unwrap_or_default().to_owned(), take(value))
            };
            *expr = Expr::Literal(fields.iter_mut().map(field).collect());
        }
        _ => {}
    }
    Ok(())
}

/// Runs after joining, so that `{"$date": {"$numberLong": "5"}}` is read as one value.
fn normalize_literals(expr: &mut Expr, values: &mut usize) -> Result<()> {
    let Expr::Literal(literal) = expr else {
        return expr.for_each_child(|child| normalize_literals(child, values));
    };
    *values += parameters::count(literal);
    value::normalize(literal)
}

struct Folder {
    meter: Meter,
    regular_expressions: usize,
}

impl Folder {
    fn fold(&mut self, expr: &mut Expr) -> Result<()> {
        let mut has_child = false;
        let mut is_constant = !matches!(expr, Expr::Aggregate(..));
        expr.for_each_child(|child| {
            self.fold(child)?;
            has_child = true;
            is_constant &= matches!(child, Expr::Literal(_) | Expr::Missing);
            Ok(())
        })?;
        self.check(expr)?;
        // A loop's own variables hide that it is constant, which matters to `USE KEYS`.
        if matches!(expr, Expr::Loop(_)) && !self.meter.is_exhausted() {
            is_constant = is_closed(expr, &mut Vec::new());
        }
        if has_child
            && is_constant
            && let Ok(value) = Row::constant_within(expr, &self.meter)
        {
            *expr = value.map_or(Expr::Missing, Expr::Literal);
        }
        Ok(())
    }

    /// Refuses a pattern or a format that could never be right.
    fn check(&mut self, expr: &Expr) -> Result<()> {
        match expr {
            Expr::Call(Function::Like, arguments) => match arguments.get(1) {
                Some(Expr::Literal(Value::String(pattern))) => like::check(pattern),
                _ => Ok(()),
            },
            Expr::Call(Function::Named(builtin), arguments) => {
                self.regular_expressions += usize::from(builtin.name().starts_with("REGEXP_"));
                if self.regular_expressions > MAX_REGULAR_EXPRESSIONS {
                    return Err(Error::invalid(format!(
                        "query: a statement has at most {MAX_REGULAR_EXPRESSIONS} regular expressions"
                    )));
                }
                builtin.check(arguments)
            }
            _ => Ok(()),
        }
    }
}

/// Whether an expression reads nothing but literals, the variables in `bound`, and its own.
fn is_closed(expr: &mut Expr, bound: &mut Vec<String>) -> bool {
    match expr {
        Expr::Variable(name) => bound.contains(name),
        Expr::Now | Expr::Aggregate(..) => false,
        _ if expr.is_from_document() => false,
        Expr::Loop(each) => {
            let (bindings, body) = each.parts();
            let outer = bound.len();
            let sources = bindings.iter_mut().all(|binding| is_closed(&mut binding.source, bound));
            bound.extend(bindings.iter().flat_map(|binding| binding.variables().cloned()));
            let closed = sources && body.into_iter().all(|part| is_closed(part, bound));
            bound.truncate(outer);
            closed
        }
        _ => {
            let mut closed = true;
            let _never_fails = expr.for_each_child(|child| {
                closed = closed && is_closed(child, bound);
                Ok(())
            });
            closed
        }
    }
}
