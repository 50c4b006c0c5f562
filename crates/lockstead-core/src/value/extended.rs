//! The normal form of Extended JSON, and the way to and from BSON.
//!
//! The normal form is the relaxed one, except that a 64-bit integer small enough to be mistaken
//! for a 32-bit one stays `{"$numberLong": "5"}`.

use bson::Bson;
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// How deeply objects and arrays may nest, counting the document itself.
pub const MAX_DEPTH: usize = 100;

const LAST_RFC_3339_MILLISECOND: i64 = 253_402_300_799_999;

/// The field names that make an object stand for one BSON value.
const MARKERS: [&str; 16] = [
    "$binary",
    "$code",
    "$date",
    "$dbPointer",
    "$maxKey",
    "$minKey",
    "$numberDecimal",
    "$numberDouble",
    "$numberInt",
    "$numberLong",
    "$oid",
    "$regularExpression",
    "$symbol",
    "$timestamp",
    "$undefined",
    "$uuid",
];

/// The marker and content of an object in normal form that stands for one BSON value.
pub(super) fn marker(fields: &Map<String, Value>) -> Option<(&str, &Value)> {
    let (name, content) = fields.iter().next()?;
    is_marker(name).then_some((name, content))
}

/// Whether a field of this name makes its object stand for one BSON value.
pub fn is_marker(name: &str) -> bool {
    name.starts_with('$') && MARKERS.contains(&name)
}

/// Rewrites canonical or relaxed Extended JSON into the normal form, and refuses what some back
/// end could not store exactly.
pub fn normalize(value: &mut Value) -> Result<()> {
    normalize_at(value, 1)
}

fn normalize_at(value: &mut Value, depth: usize) -> Result<()> {
    match value {
        Value::Number(number) if number.is_u64() && !number.is_i64() => Err(Error::invalid(
            format!("{number} does not fit a signed 64-bit integer; store it as a string"),
        )),
        Value::Object(fields) if fields.keys().any(|name| is_marker(name)) => {
            *value = from_bson(parse_marked(std::mem::take(fields))?);
            Ok(())
        }
        Value::Array(items) => {
            check_depth(depth)?;
            items.iter_mut().try_for_each(|item| normalize_at(item, depth + 1))
        }
        Value::Object(fields) => {
            check_depth(depth)?;
            fields.iter_mut().try_for_each(|(name, field)| {
                check_name(name).and_then(|()| normalize_at(field, depth + 1))
            })
        }
        _ => Ok(()),
    }
}

pub(super) fn check_depth(depth: usize) -> Result<()> {
    if depth <= MAX_DEPTH {
        return Ok(());
    }
    Err(Error::invalid(format!("values nest deeper than the limit of {MAX_DEPTH} levels")))
}

pub(super) fn check_name(name: &str) -> Result<()> {
    if name.contains('\0') {
        Err(Error::invalid("a field name cannot contain a NUL character"))
    } else {
        Ok(())
    }
}

fn parse_marked(mut fields: Map<String, Value>) -> Result<Bson> {
    super::legacy::modernize(&mut fields);
    let name = fields.keys().find(|name| is_marker(name)).cloned().unwrap_or_default();
    Bson::try_from(fields).map_err(|_| {
        let example = match name.as_str() {
            "$date" => r#"; write {"$date": "2020-01-31T12:00:00+01:00"} or {"$date": {"$numberLong": "1580468400000"}}"#,
            "$oid" => r#"; write {"$oid": "…"} with 24 hex digits"#,
            "$binary" => r#"; write {"$binary": {"base64": "AQID", "subType": "00"}}"#,
            name if name.starts_with("$number") => "; give the number as a string, within its type's range",
            _ => "",
        };
        Error::invalid(format!("the `{name}` value is not valid Extended JSON{example}"))
    })
}

/// The normal form of a BSON value.
pub fn from_bson(value: Bson) -> Value {
    match value {
        Bson::Int64(n) if i32::try_from(n).is_ok() => json!({ "$numberLong": n.to_string() }),
        Bson::Array(items) => items.into_iter().map(from_bson).collect(),
        Bson::Document(fields) => fields.into_iter().map(|(k, v)| (k, from_bson(v))).collect(),
        // The relaxed form would clamp it to the year 9999.
        Bson::DateTime(date) if date.timestamp_millis() > LAST_RFC_3339_MILLISECOND => {
            Bson::DateTime(date).into_canonical_extjson()
        }
        // Only the canonical form keeps the number types inside the scope.
        code @ Bson::JavaScriptCodeWithScope(_) => code.into_canonical_extjson(),
        other => other.into_relaxed_extjson(),
    }
}

/// The BSON value that Extended JSON stands for.
pub fn to_bson(value: &Value) -> Result<Bson> {
    Bson::try_from(value.clone()).map_err(|e| Error::invalid(format!("invalid Extended JSON: {e}")))
}

/// The same value with every 64-bit integer as a plain number, for readers that do not care which
/// BSON type held it.
pub fn relaxed(mut value: Value) -> Value {
    fn relax(value: &mut Value) {
        let long = value.get("$numberLong").and_then(|n| n.as_str()?.parse::<i64>().ok());
        match (long, value) {
            (Some(number), value) => *value = number.into(),
            (None, Value::Array(items)) => items.iter_mut().for_each(relax),
            (None, Value::Object(fields)) if marker(fields).is_none() => {
                fields.values_mut().for_each(relax);
            }
            _ => {}
        }
    }
    relax(&mut value);
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normal(mut value: Value) -> Result<Value> {
        normalize(&mut value).map(|()| value)
    }

    #[test]
    fn canonical_and_relaxed_spellings_meet_in_one_form() {
        let canonical = json!([
            {"$numberInt": "5"}, {"$numberDouble": "5.0"}, {"$numberLong": "5"},
            {"$numberLong": "9007199254740993"}, {"$date": {"$numberLong": "86400000"}},
        ]);
        let expected = json!([
            5, 5.0, {"$numberLong": "5"}, 9_007_199_254_740_993_i64, {"$date": "1970-01-02T00:00:00Z"},
        ]);
        assert_eq!(normal(canonical).unwrap(), expected);
        assert_eq!(normal(expected.clone()).unwrap(), expected);
    }

    #[test]
    fn what_cannot_be_stored_exactly_is_refused() {
        let deep = (0..=MAX_DEPTH).fold(json!(1), |inner, _| json!([inner]));
        for value in [json!(u64::MAX), json!({"$oid": "xyz"}), json!({"a\0": 1}), deep] {
            assert!(normal(value).is_err());
        }
    }
}
