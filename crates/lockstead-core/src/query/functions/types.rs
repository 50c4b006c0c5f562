//! Functions that tell and change a value's type.

use serde_json::Value;

use super::Arguments;
use crate::{
    query::evaluate::is_true,
    value::{self, Kind, arithmetic},
};

impl<'a> Arguments<'a> {
    /// The first argument, unless it is null.
    fn valued(self) -> Option<&'a Value> {
        self.value(0).filter(|value| !value.is_null())
    }
}

pub(super) fn name(value: Option<&Value>) -> &'static str {
    value.map_or("missing", |value| match Kind::of(value) {
        Kind::Null => "null",
        Kind::Boolean => "boolean",
        Kind::Number => "number",
        Kind::String => "string",
        Kind::Array => "array",
        Kind::Object => "object",
        Kind::Binary => "binary",
        Kind::ObjectId => "objectid",
        Kind::Date => "date",
        Kind::Timestamp => "timestamp",
        Kind::Other => "other",
    })
}

pub(super) fn is(arguments: Arguments<'_>, kind: Kind) -> Option<Value> {
    Some((Kind::of(arguments.valued()?) == kind).into())
}

pub(super) fn to_array(arguments: Arguments<'_>) -> Option<Value> {
    match arguments.valued()? {
        Value::Array(items) => arguments.copies(items),
        single => arguments.copies([single]),
    }
}

pub(super) fn to_boolean(arguments: Arguments<'_>) -> Option<Value> {
    Some(is_true(arguments.valued()?).into())
}

pub(super) fn to_number(arguments: Arguments<'_>) -> Option<Value> {
    let value = arguments.valued()?;
    match Kind::of(value) {
        Kind::Number => arguments.meter.copy_of(value),
        Kind::Boolean => Some(u8::from(is_true(value)).into()),
        _ => arithmetic::parse_number(arguments.text(0)?),
    }
}

pub(super) fn to_string(arguments: Arguments<'_>) -> Option<Value> {
    let value = arguments.valued()?;
    arguments.meter.spend(8)?;
    match Kind::of(value) {
        Kind::Boolean => Some(value.to_string().into()),
        Kind::Number => arguments.new_text(&arithmetic::spell_number(value)?),
        Kind::Date => arguments.new_text(&value::instant_text(value::instant(value)?)?),
        Kind::ObjectId => arguments.meter.copy_of(value.get("$oid")?),
        _ => arguments.new_text(arguments.text(0)?),
    }
}
