//! JSON values as Lockstead stores and orders them.
//!
//! Values are [`serde_json::Value`]s. BSON types that JSON lacks are Extended JSON objects such as
//! `{"$oid": "…"}`, each with exactly one spelling, so that they survive any store unchanged.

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
pub(crate) use date::{date, day, instant};
pub use extended::{MAX_DEPTH, from_bson, is_marker, normalize, relaxed, to_bson};
pub use rewrite::Name;
pub(crate) use rewrite::rewrite;
use serde_json::Value;
pub use size::{parsed_size, size};

/// A field of an object. An Extended JSON value such as a date is a scalar and has none.
pub fn field<'a>(parent: &'a Value, name: &str) -> Option<&'a Value> {
    parent.as_object().filter(|fields| extended::marker(fields).is_none())?.get(name)
}

/// The text of a string.
pub fn text(value: &Value) -> Option<&str> {
    value.as_str().or_else(|| value.get("$symbol")?.as_str())
}

/// The double nearest to a number.
pub fn approximate(value: &Value) -> Option<f64> {
    number::Number::of(value).map(|number| number.approximate())
}
