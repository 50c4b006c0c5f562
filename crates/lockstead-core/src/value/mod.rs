//! JSON values as Lockstead stores and orders them.
//!
//! Values are [`serde_json::Value`]s. BSON types that JSON lacks are Extended JSON objects such as
//! `{"$oid": "…"}`, each with exactly one spelling, so that they survive any store unchanged.

pub(crate) mod arithmetic;
mod collation;
mod date;
mod extended;
mod legacy;
mod number;
mod rewrite;
mod size;

pub use collation::{
    Kind, append_sort_bytes, compare, key_bytes, key_prefix, sort_bytes, sort_prefix,
};
pub(crate) use date::{date, day, instant, instant_text};
pub use extended::{MAX_DEPTH, from_bson, is_marker, normalize, relaxed, to_bson};
pub use rewrite::Name;
pub(crate) use rewrite::rewrite;
use serde_json::{Map, Value};
pub use size::{parsed_size, size};

/// A field of an [`object`].
pub fn field<'a>(parent: &'a Value, name: &str) -> Option<&'a Value> {
    object(parent)?.get(name)
}

/// The fields of an object. An Extended JSON value such as a date is a scalar and has none.
pub fn object(value: &Value) -> Option<&Map<String, Value>> {
    value.as_object().filter(|fields| extended::marker(fields).is_none())
}

/// Whether a value is a 64-bit integer. Only where a store has BSON types is a large plain one.
pub fn is_long(value: &Value, has_bson_types: bool) -> bool {
    value.get("$numberLong").is_some()
        || (has_bson_types && value.as_i64().is_some_and(|n| i32::try_from(n).is_err()))
}

/// An integer as a 64-bit one if `is_long`, and anything else as it is.
pub fn widened(value: Value, is_long: bool) -> Value {
    value.as_i64().filter(|_| is_long).map_or(value, |n| from_bson(bson::Bson::Int64(n)))
}

/// The value of a number that has no fraction.
pub(crate) fn whole(value: &Value) -> Option<i64> {
    approximate(value).filter(|n| n.fract() == 0.0).map(|n| n as i64)
}

/// The text of a string.
pub fn text(value: &Value) -> Option<&str> {
    value.as_str().or_else(|| value.get("$symbol")?.as_str())
}

/// The double nearest to a number.
pub fn approximate(value: &Value) -> Option<f64> {
    number::Number::of(value).map(|number| number.approximate())
}
