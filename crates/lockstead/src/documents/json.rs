//! From Rust values to JSON, exactly or not at all.

use lockstead_core::{Error, Result};
use serde::{
    Serialize, Serializer,
    ser::{self, Error as _},
};
use serde_json::Value;

/// As `serde_json::to_value`, except that NaN and the infinities are refused, not made null.
pub(crate) fn exact<T: Serialize + ?Sized>(value: &T) -> Result<Value> {
    let invalid = |e| Error::invalid(format!("it is not JSON: {e}"));
    let json = serde_json::to_value(value).map_err(invalid)?;
    // Without a null there was no such float, so most values are walked only once.
    if has_null(&json) {
        value.serialize(Finite).map_err(invalid)?;
    }
    Ok(json)
}

fn has_null(json: &Value) -> bool {
    match json {
        Value::Array(items) => items.iter().any(has_null),
        Value::Object(fields) => fields.values().any(has_null),
        scalar => scalar.is_null(),
    }
}

/// Writes nothing, and fails at the first float that is not finite.
struct Finite;

type Checked<T = ()> = Result<T, serde_json::Error>;

macro_rules! accept {
    ($output:ty = $value:expr; $($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Checked<$output> {
            Ok($value)
        }
    )*};
}

macro_rules! descend {
    ($receiver:ty, $method:ident($($argument:ty),*)) => {
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $argument,)* value: &T) -> Checked {
            value.serialize(Finite)
        }
    };
}

macro_rules! compounds {
    ($($kind:ident { $($method:ident($($argument:ty),*))* })*) => {$(
        impl ser::$kind for Finite {
            type Ok = ();
            type Error = serde_json::Error;

            $(descend!(&mut Self, $method($($argument),*));)*
            accept!(() = (); end());
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(&'static str) }
    SerializeStructVariant { serialize_field(&'static str) }
}

impl Serializer for Finite {
    type Ok = ();
    type Error = serde_json::Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f32(self, number: f32) -> Checked {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Checked {
        if number.is_finite() {
            return Ok(());
        }
        Err(serde_json::Error::custom(format!("{number} is not a finite number")))
    }

    accept! { () = ();
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_i128(i128) serialize_u128(u128) serialize_bool(bool) serialize_char(char)
        serialize_str(&str) serialize_bytes(&[u8]) serialize_none() serialize_unit()
        serialize_unit_struct(&'static str) serialize_unit_variant(&'static str, u32, &'static str)
    }
    accept! { Self = Self;
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_struct(&'static str, usize) serialize_tuple_struct(&'static str, usize)
        serialize_tuple_variant(&'static str, u32, &'static str, usize)
        serialize_struct_variant(&'static str, u32, &'static str, usize)
    }
    descend!(Self, serialize_some());
    descend!(Self, serialize_newtype_struct(&'static str));
    descend!(Self, serialize_newtype_variant(&'static str, u32, &'static str));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_float_that_is_not_finite_is_refused_at_any_depth() {
        let nested = |number: f32| BTreeMap::from([("a", (None::<u8>, vec![Some(number)]))]);
        assert_eq!(exact(&nested(0.5)).unwrap(), serde_json::json!({"a": [null, [0.5]]}));
        for number in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(exact(&nested(number)).unwrap_err().to_string().contains("not a finite"));
        }
    }
}
