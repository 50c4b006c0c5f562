//! Values as the query service has them.

use lockstead_core::{
    Body, Document, Revision,
    query::{Parameters, Query},
};
use serde_json::Value;

use super::{Refusal, Request, syntax};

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

/// A stored value for the evaluator. One that is not an object has no fields.
pub(super) fn view(id: &str, bytes: &[u8]) -> Document {
    let json = serde_json::from_slice(bytes).ok().filter(Value::is_object);
    let text = json.map_or_else(|| "{}".to_owned(), |json| disguised(json).to_string());
    Document { key: id.into(), revision: Revision(0), body: Body::stored(text) }
}

/// Parses a `SELECT` and gives it the request's parameters.
pub(super) fn parsed(request: &Request<'_>, statement: &str) -> Result<Query, Refusal> {
    let given = request.fields.iter().filter(|(name, _)| name.starts_with('$'));
    let parameters = given.fold(Parameters::new(), |all, (name, value)| {
        all.with(name, disguised(remarshalled(value.clone())))
    });
    statement.parse::<Query>().and_then(|query| query.bind(&parameters)).map_err(syntax)
}
