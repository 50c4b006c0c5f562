//! Values as the query service has them.

use lockstead_core::{
    Body, Document, Revision,
    query::{Expr, Parameters, Query},
};
use serde_json::{Value, json};

use super::{Refusal, Request};

fn renamed(value: Value, rename: &impl Fn(String) -> String) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| renamed(item, rename)).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(name, field)| (rename(name), renamed(field, rename))).collect()
        }
        scalar => scalar,
    }
}

/// Hides Extended JSON from the evaluator, since to the server it is ordinary objects. The names
/// keep their order.
fn disguised(value: Value) -> Value {
    renamed(value, &|name| name.strip_prefix('$').map_or(name.clone(), |rest| format!("$ {rest}")))
}

/// A row of the evaluator's, as the server would send it.
pub(super) fn result(value: Value) -> Value {
    remarshalled(renamed(value, &|name| {
        name.strip_prefix("$ ").map_or(name.clone(), |rest| format!("${rest}"))
    }))
}

/// What is left of a value that the server has parsed: fields in order of name, and whole doubles
/// as integers.
pub(super) fn remarshalled(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(remarshalled).collect(),
        Value::Object(mut fields) => {
            fields.sort_keys();
            fields.into_iter().map(|(name, field)| (name, remarshalled(field))).collect()
        }
        Value::Number(number) if number.is_f64() => match number.as_f64() {
            Some(whole) if whole.fract() == 0.0 && whole.abs() < i64::MAX as f64 => {
                (whole as i64).into()
            }
            _ => number.into(),
        },
        other => other,
    }
}

/// A stored value for the evaluator. That has only objects, and revisions as text, so the value
/// and its CAS are fields of a wrapper.
pub(super) fn view(id: &str, bytes: &[u8], cas: u64) -> Document {
    let binary = |_| format!("<binary ({} b)>", bytes.len()).into();
    let stored = serde_json::from_slice(bytes).map_or_else(binary, disguised);
    // The service has only signed integers, so a locked document's CAS is -1.
    let text = json!({"stored": stored, "cas": cas.cast_signed()}).to_string();
    Document { key: id.into(), revision: Revision(0), body: Body::stored(text) }
}

/// Makes an expression read the fields of a [`view`].
pub(super) fn read_from_view(expr: &mut Expr) {
    let field = |name: &str| Expr::Field(Box::new(Expr::Document), name.to_owned());
    match expr {
        Expr::Document => *expr = field("stored"),
        Expr::Revision => *expr = field("cas"),
        _ => {
            let _never_fails = expr.for_each_child(|child| {
                read_from_view(child);
                Ok(())
            });
        }
    }
}

/// Parses a `SELECT` and gives it the request's parameters.
pub(super) fn parsed(request: &Request<'_>, statement: &str) -> Result<Query, Refusal> {
    let prepared = |value: &Value| disguised(remarshalled(value.clone()));
    let positional = request.fields.get("args").and_then(Value::as_array).into_iter().flatten();
    let named = request.fields.iter().filter(|(name, _)| name.starts_with('$'));
    let parameters = named
        .fold(Parameters::positional(positional.map(prepared)), |all, (name, value)| {
            all.with(name, prepared(value))
        });
    statement.parse::<Query>().and_then(|query| query.bind(&parameters)).map_err(Refusal::syntax)
}
