//! One exact order for integers, doubles and decimals.

use std::cmp::Ordering;

use serde_json::Value;

/// A number of any BSON type.
#[derive(Clone, Copy)]
pub(super) enum Number<'a> {
    Integer(i64),
    Double(f64),
    Decimal(&'a str),
}

impl<'a> Number<'a> {
    pub(super) fn of(value: &'a Value) -> Option<Self> {
        match value {
            Value::Number(n) => n.as_i64().map(Self::Integer).or(n.as_f64().map(Self::Double)),
            Value::Object(fields) => match super::extended::marker(fields)? {
                ("$numberLong", Value::String(n)) => n.parse().ok().map(Self::Integer),
                ("$numberDouble", Value::String(n)) => n.parse().ok().map(Self::Double),
                ("$numberDecimal", Value::String(n)) => Some(Self::Decimal(n)),
                _ => None,
            },
            _ => None,
        }
    }

    pub(super) fn approximate(self) -> f64 {
        match self {
            Self::Integer(n) => n as f64,
            Self::Double(n) => n,
            Self::Decimal(text) => text.parse().unwrap_or(f64::NAN),
        }
    }

    /// Appends the nearest double, then on which side of it the number lies, then, unless it is
    /// that double, its digits. NaN sorts first, as in MongoDB.
    pub(super) fn append_sort_bytes(self, out: &mut Vec<u8>) {
        let nearest = self.approximate();
        let bits = (nearest + 0.0).to_bits(); // Adding zero turns -0.0 into 0.0.
        let ordered = match nearest {
            n if n.is_nan() => 0,
            n if n < 0.0 => !bits,
            _ => bits | 1 << 63,
        };
        out.extend(ordered.to_be_bytes());

        let digits = match self {
            Self::Integer(n) if n.unsigned_abs() > 1 << 53 => decimal_bytes(&n.to_string()),
            Self::Decimal(text) if !text.contains(['N', 'I']) => decimal_bytes(text),
            _ => return out.push(1),
        };
        let side = match nearest {
            f64::INFINITY => Ordering::Less,
            f64::NEG_INFINITY => Ordering::Greater,
            // No double has more than 767 significant digits, so this expansion is exact.
            _ => digits.cmp(&decimal_bytes(&format!("{nearest:.767e}"))),
        };
        out.push((side as i8 + 1) as u8);
        if side.is_ne() {
            out.extend(digits);
        }
    }
}

/// Bytes that sort as the decimal texts do: sign, magnitude, digits.
fn decimal_bytes(text: &str) -> Vec<u8> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let decimals = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let all: String = mantissa.chars().filter(char::is_ascii_digit).collect();
    let digits = all.trim_start_matches('0');
    if digits.is_empty() {
        return vec![1];
    }
    let magnitude = exponent.parse::<i64>().unwrap_or(0) + digits.len() as i64 - decimals as i64;
    let mut bytes = vec![2];
    bytes.extend(((magnitude + 0x8000) as u16).to_be_bytes());
    bytes.extend(digits.trim_end_matches('0').bytes().chain([0]));
    if text.starts_with('-') {
        bytes.iter_mut().for_each(|byte| *byte = !*byte);
        bytes[0] = 0;
    }
    bytes
}
