//! The order of values, defined once as bytes that sort the way the values do.
//!
//! The embedded store keeps these bytes in its keys and indexes, so they are part of its format.
//! No value's bytes are a prefix of another's, and none start with `0xFF`.

use std::{cmp::Ordering, fmt, ops::Bound, sync::LazyLock};

use bson::Bson;
use serde_json::{Value, json};

use super::{extended, number::Number};

/// The type of a value, in SQL++ order. BSON's own types follow objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Kind {
    Null = 2,
    Boolean,
    Number,
    String,
    Array,
    Object,
    Binary,
    ObjectId,
    Date,
    Timestamp,
    /// Regular expressions, code and the like, which are only carried along.
    Other,
}

/// The first byte of MISSING. Zero ends an array or object.
const MISSING: u8 = 1;

impl Kind {
    /// Every kind above null, in order.
    pub const VALUED: [Self; 10] = {
        use Kind::*;
        [Boolean, Number, String, Array, Object, Binary, ObjectId, Date, Timestamp, Other]
    };

    /// The kind of a value in normal form.
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(_) => Self::Number,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(fields) => match extended::marker(fields).map(|(name, _)| name) {
                None => Self::Object,
                Some("$numberLong" | "$numberDouble" | "$numberDecimal") => Self::Number,
                Some("$symbol") => Self::String,
                Some("$binary") => Self::Binary,
                Some("$oid") => Self::ObjectId,
                Some("$date") => Self::Date,
                Some("$timestamp") => Self::Timestamp,
                Some(_) => Self::Other,
            },
        }
    }

    /// Whether JSON has it too, and not only BSON.
    pub fn is_json(self) -> bool {
        self <= Self::Object
    }

    /// The value that sorts first, of a BSON kind that has one.
    pub(crate) fn least(self) -> Option<&'static Value> {
        static LEAST: LazyLock<[Value; 4]> = LazyLock::new(|| {
            [
                json!({ "$binary": { "base64": "", "subType": "00" } }),
                json!({ "$oid": "000000000000000000000000" }),
                super::date(i64::MIN),
                json!({ "$timestamp": { "t": 0, "i": 0 } }),
            ]
        });
        LEAST.get((self as usize).checked_sub(Self::Binary as usize)?)
    }

    /// The stretch of the order that `<` compares a value of this kind with.
    pub(crate) fn comparable_range(self) -> (Bound<Value>, Bound<Value>) {
        let before = |next: Self| next.least().cloned().map_or(Bound::Unbounded, Bound::Excluded);
        let end = match self {
            Self::Binary => before(Self::ObjectId),
            Self::ObjectId => before(Self::Date),
            Self::Date => before(Self::Timestamp),
            Self::Timestamp => {
                Bound::Included(json!({ "$timestamp": { "t": u32::MAX, "i": u32::MAX } }))
            }
            Self::Other => Bound::Unbounded,
            _ => before(Self::Binary),
        };
        (self.least().cloned().map_or(Bound::Unbounded, Bound::Included), end)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Number => "a number",
            Self::String => "a string",
            Self::Array => "an array",
            Self::Object => "an object",
            Self::Binary => "binary data",
            Self::ObjectId => "an ObjectId",
            Self::Date => "a date",
            Self::Timestamp => "a timestamp",
            Self::Other => "a special BSON value",
        })
    }
}

/// What [`append_sort_bytes`] appends.
pub fn sort_bytes(value: Option<&Value>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(16);
    append_sort_bytes(value, &mut bytes);
    bytes
}

/// Compares two values in SQL++ order.
pub fn compare(left: &Value, right: &Value) -> Ordering {
    if let (Value::String(left), Value::String(right)) = (left, right) {
        return left.cmp(right);
    }
    if let (Some(left), Some(right)) = (left.as_i64(), right.as_i64()) {
        return left.cmp(&right);
    }
    let bytes = |value| sort_bytes(Some(value));
    Kind::of(left).cmp(&Kind::of(right)).then_with(|| bytes(left).cmp(&bytes(right)))
}

/// The first of the [sort bytes](append_sort_bytes) of every value of a kind.
pub fn sort_prefix(kind: Kind) -> u8 {
    kind as u8
}

/// Appends bytes that sort in SQL++ order; `None` stands for MISSING.
pub fn append_sort_bytes(value: Option<&Value>, out: &mut Vec<u8>) {
    let Some(value) = value else { return out.push(MISSING) };
    let kind = Kind::of(value);
    out.push(sort_prefix(kind));
    match value {
        Value::Array(items) => {
            items.iter().for_each(|item| append_sort_bytes(Some(item), out));
            out.push(0);
        }
        Value::Object(fields) if kind == Kind::Object => {
            let mut fields: Vec<_> = fields.iter().collect();
            fields.sort_unstable_by_key(|(name, _)| *name);
            out.extend((fields.len() as u32).to_be_bytes());
            for (name, field) in fields {
                append_text(name, out);
                append_sort_bytes(Some(field), out);
            }
        }
        scalar => append_scalar(scalar, out),
    }
}

/// The first of the [key bytes](key_bytes) of every key of a kind.
pub fn key_prefix(kind: Kind) -> u8 {
    match kind {
        Kind::Null => 1,
        Kind::Number => 2,
        Kind::String => 3,
        Kind::Object => 4,
        Kind::Array => 5,
        Kind::Binary => 6,
        Kind::ObjectId => 7,
        Kind::Boolean => 8,
        Kind::Date => 9,
        Kind::Timestamp => 10,
        Kind::Other => 11,
    }
}

/// Bytes that sort in BSON's order, so that MongoDB can break ties by key with its own index.
pub fn key_bytes(key: &Value) -> Vec<u8> {
    fn append(name: Option<&str>, value: &Value, out: &mut Vec<u8>) {
        let kind = Kind::of(value);
        out.push(key_prefix(kind));
        if let Some(name) = name {
            append_text(name, out);
        }
        match value {
            Value::Array(items) => items.iter().for_each(|item| append(None, item, out)),
            Value::Object(fields) if kind == Kind::Object => {
                fields.iter().for_each(|(name, field)| append(Some(name), field, out));
            }
            scalar => return append_scalar(scalar, out),
        }
        out.push(0);
    }
    let mut bytes = Vec::with_capacity(40);
    append(None, key, &mut bytes);
    bytes
}

fn append_scalar(value: &Value, out: &mut Vec<u8>) {
    if let Some(text) = super::text(value) {
        return append_text(text, out);
    }
    if let Some(number) = Number::of(value) {
        return number.append_sort_bytes(out);
    }
    match extended::to_bson(value) {
        Ok(Bson::Null) => {}
        Ok(Bson::Boolean(flag)) => out.push(flag.into()),
        Ok(Bson::ObjectId(id)) => out.extend(id.bytes()),
        Ok(Bson::DateTime(date)) => out.extend((date.timestamp_millis() ^ i64::MIN).to_be_bytes()),
        Ok(Bson::Timestamp(at)) => {
            out.extend([at.time, at.increment].map(u32::to_be_bytes).concat())
        }
        Ok(Bson::Binary(binary)) => {
            out.extend((binary.bytes.len() as u32).to_be_bytes());
            out.push(binary.subtype.into());
            out.extend(binary.bytes);
        }
        _ => append_text(&value.to_string(), out),
    }
}

fn append_text(text: &str, out: &mut Vec<u8>) {
    for byte in text.bytes() {
        out.push(byte);
        if byte == 0 {
            out.push(0xFF);
        }
    }
    out.extend([0, 1]);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_sort_in_sqlpp_order() {
        let decimal = |text: &str| json!({ "$numberDecimal": text });
        let ascending = json!([
            null, false, true,
            {"$numberDouble": "NaN"}, {"$numberDouble": "-Infinity"}, decimal("-1E+400"),
            i64::MIN, i64::MIN + 1, -0.1, decimal("-0.1"), 0, decimal("1E-400"), decimal("0.1"), 0.1,
            {"$numberLong": "5"}, 9_007_199_254_740_992.0, 9_007_199_254_740_993_i64,
            decimal("9007199254740993.5"), i64::MAX, 1e19, decimal("1E+400"), decimal("Infinity"),
            "", "A", "a", "a\0", "aa", "é",
            [], [null], [5], ["a"], ["a", "b"],
            {}, {"a": 5}, {"a": "x"}, {"b": 1}, {"a": 1, "b": 1},
            {"$oid": "000000000000000000000001"},
            {"$date": {"$numberLong": "-1"}}, {"$date": "1970-01-01T00:00:00Z"},
            {"$date": "1970-01-01T00:00:00.5Z"},
        ]);
        let values = ascending.as_array().unwrap();
        for (i, left) in values.iter().enumerate() {
            for (j, right) in values.iter().enumerate() {
                assert_eq!(compare(left, right), i.cmp(&j), "{left} against {right}");
            }
        }
    }

    #[test]
    fn spelling_does_not_affect_equality() {
        for (left, right) in [
            (json!(1), json!(1.0)),
            (json!(0.0), json!(-0.0)),
            (json!({"$numberDecimal": "2.50"}), json!(2.5)),
            (json!({"$numberDecimal": "9007199254740993"}), json!(9_007_199_254_740_993_i64)),
            (json!({"a": 1, "b": 2}), json!({"b": 2, "a": 1})),
        ] {
            assert_eq!(compare(&left, &right), Ordering::Equal, "{left} against {right}");
        }
    }
}
