//! Arithmetic on numbers of any BSON type.
//!
//! Integers stay integers while the result is whole and fits 64 bits. A decimal operand makes the
//! result a decimal. Anything else is worked out in doubles.

use std::cmp::Ordering;

use bigdecimal::{BigDecimal, RoundingMode, Zero};
use bson::Bson;
use fsum::FSum;
use serde_json::Value;

use super::{from_bson, number::Number};

/// The significant digits of a BSON decimal.
const DECIMAL_DIGITS: u64 = 34;

/// No number has a digit further than this from its point.
const MAX_PLACES: i64 = 6200;

/// An operator between two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// Which way a number is rounded.
#[derive(Clone, Copy)]
pub(crate) enum Rounding {
    Ceiling,
    Floor,
    HalfEven,
    TowardZero,
}

impl Arithmetic {
    /// The result, or `None` for a division by zero or an operand that is no number.
    pub(crate) fn apply(self, left: &Value, right: &Value) -> Option<Value> {
        let left = Number::of(left)?;
        let right = Number::of(right)?;
        if let (Number::Integer(a), Number::Integer(b)) = (left, right)
            && let Some(whole) = self.of_integers(a, b)
        {
            return Some(whole.into());
        }
        if [left, right].iter().any(|number| matches!(number, Number::Decimal(_)))
            && let Some((a, b)) = to_decimal(left).zip(to_decimal(right))
        {
            return self.of_decimals(a, b).map(from_decimal);
        }
        self.of_doubles(left.approximate(), right.approximate()).map(double)
    }

    fn of_integers(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b).filter(|_| a.checked_rem(b) == Some(0)),
            Self::Remainder => a.checked_rem(b),
        }
    }

    fn of_decimals(self, a: BigDecimal, b: BigDecimal) -> Option<BigDecimal> {
        match self {
            Self::Add => Some(a + b),
            Self::Subtract => Some(a - b),
            Self::Multiply => Some(a * b),
            Self::Divide => (!b.is_zero()).then(|| a / b),
            Self::Remainder => (!b.is_zero()).then(|| a % b),
        }
    }

    fn of_doubles(self, a: f64, b: f64) -> Option<f64> {
        match self {
            Self::Add => Some(a + b),
            Self::Subtract => Some(a - b),
            Self::Multiply => Some(a * b),
            Self::Divide => (b != 0.0).then(|| a / b),
            Self::Remainder => (b != 0.0).then(|| a % b),
        }
    }
}

/// A double in normal form, which has a spelling for NaN and the infinities.
pub(crate) fn double(number: f64) -> Value {
    // A NaN's sign would be spelt out, and Extended JSON has no such thing.
    let number = if number.is_nan() { f64::NAN } else { number };
    if number.is_finite() { number.into() } else { from_bson(Bson::Double(number)) }
}

/// An integer if the double is one exactly.
fn whole_or_double(number: f64) -> Value {
    const EXACT_BELOW: f64 = (1_u64 << 53) as f64;
    let is_whole = number.fract() == 0.0 && number.abs() <= EXACT_BELOW;
    if is_whole { (number as i64).into() } else { double(number) }
}

/// A double counts as the shortest decimal that reads back as it, so 1.1 is 1.1.
fn to_decimal(number: Number<'_>) -> Option<BigDecimal> {
    match number {
        Number::Integer(n) => Some(n.into()),
        Number::Double(n) => n.to_string().parse().ok(),
        Number::Decimal(text) => text.parse().ok(),
    }
}

fn from_decimal(mut number: BigDecimal) -> Value {
    if number.digits() > DECIMAL_DIGITS {
        number = number.with_prec(DECIMAL_DIGITS);
    }
    let (digits, scale) = number.into_bigint_and_scale();
    let text = format!("{digits}E{}", -scale);
    match text.parse() {
        Ok(decimal) => from_bson(Bson::Decimal128(decimal)),
        Err(_) => double(text.parse().unwrap_or(f64::NAN)),
    }
}

/// About how many digits working with a number may take, beyond a machine word's.
pub(crate) fn extra_digits(value: &Value) -> usize {
    let Some(Number::Decimal(text)) = Number::of(value) else { return 0 };
    let exponent = text.split_once('E').and_then(|(_, exponent)| exponent.parse::<i16>().ok());
    DECIMAL_DIGITS as usize + usize::from(exponent.unwrap_or(0).unsigned_abs())
}

pub(crate) fn negate(value: &Value) -> Option<Value> {
    Arithmetic::Subtract.apply(&0.into(), value)
}

pub(crate) fn absolute(value: &Value) -> Option<Value> {
    Number::of(value)?;
    if super::compare(value, &0.into()) == Ordering::Less {
        negate(value)
    } else {
        Some(value.clone())
    }
}

pub(crate) fn power(base: &Value, exponent: &Value) -> Option<Value> {
    let base = Number::of(base)?;
    let exponent = Number::of(exponent)?;
    let exact = match (base, exponent) {
        (Number::Integer(a), Number::Integer(b)) => {
            b.try_into().ok().and_then(|b| a.checked_pow(b))
        }
        _ => None,
    };
    Some(exact.map_or_else(|| double(base.approximate().powf(exponent.approximate())), Value::from))
}

pub(crate) fn square_root(value: &Value) -> Option<Value> {
    Some(match Number::of(value)? {
        Number::Integer(n) => whole_or_double((n as f64).sqrt()),
        other => double(other.approximate().sqrt()),
    })
}

/// Rounds to so many places after the point, or before it if they are negative.
pub(crate) fn round(value: &Value, places: i64, rounding: Rounding) -> Option<Value> {
    let places = places.clamp(-MAX_PLACES, MAX_PLACES);
    let number = Number::of(value)?;
    let exact = match number {
        Number::Double(n) => return Some(round_double(n, places, rounding)),
        _ => to_decimal(number).filter(|exact| exact.fractional_digit_count() > places),
    };
    let Some(exact) = exact else { return Some(value.clone()) };
    let mode = match rounding {
        Rounding::Ceiling => RoundingMode::Ceiling,
        Rounding::Floor => RoundingMode::Floor,
        Rounding::HalfEven => RoundingMode::HalfEven,
        Rounding::TowardZero => RoundingMode::Down,
    };
    let rounded = exact.with_scale_round(places, mode).with_scale(places.max(0));
    match number {
        Number::Integer(_) => parse_number(&rounded.to_plain_string()),
        _ => Some(from_decimal(rounded)),
    }
}

/// Scales by a power of ten in doubles, as Couchbase does.
fn round_double(number: f64, places: i64, rounding: Rounding) -> Value {
    let factor = 10_f64.powf(places as f64);
    let scaled = number * factor;
    let rounded = match rounding {
        _ if !scaled.is_finite() => return double(number),
        _ if factor == 0.0 => return 0.into(),
        Rounding::Ceiling => scaled.ceil(),
        Rounding::Floor => scaled.floor(),
        Rounding::HalfEven => scaled.round_ties_even(),
        Rounding::TowardZero => scaled.trunc(),
    };
    if places > 0 { double(rounded / factor) } else { whole_or_double((rounded / factor).round()) }
}

/// The integer or the double that some text spells.
pub(crate) fn parse_number(text: &str) -> Option<Value> {
    text.parse::<i64>().ok().map(Value::from).or_else(|| text.parse().ok().map(double))
}

/// A number in digits, without an exponent unless it is a decimal that has one.
pub(crate) fn spell_number(value: &Value) -> Option<String> {
    Some(match Number::of(value)? {
        Number::Integer(n) => n.to_string(),
        Number::Double(f64::INFINITY) => "+Infinity".to_owned(),
        Number::Double(f64::NEG_INFINITY) => "-Infinity".to_owned(),
        Number::Double(n) => n.to_string(),
        Number::Decimal(text) => text.to_owned(),
    })
}

/// A sum that is exact until it is read, and so does not depend on the order of its terms.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sum {
    terms: u64,
    integers: i128,
    doubles: Option<FSum>,
    decimals: Option<BigDecimal>,
    /// The sum of the terms that are NaN or infinite.
    not_finite: f64,
}

impl Sum {
    /// Adds a value so many times. What is no number is left out.
    pub(crate) fn add(&mut self, value: &Value, times: u64) {
        let Some(number) = Number::of(value) else { return };
        self.terms += times;
        match number {
            Number::Integer(n) => self.integers += i128::from(n) * i128::from(times),
            Number::Double(n) => self.add_double(n, times as f64),
            Number::Decimal(_) => match to_decimal(number) {
                Some(n) => *self.decimals.get_or_insert_default() += n * BigDecimal::from(times),
                None => self.not_finite += number.approximate(),
            },
        }
    }

    fn add_double(&mut self, number: f64, times: f64) {
        let doubles = self.doubles.get_or_insert_default();
        let product = number * times;
        let total = doubles.value() + product;
        if !total.is_finite() {
            self.not_finite += total;
            return;
        }
        doubles.add(product);
        // What the product lost when it was rounded.
        doubles.add(number.mul_add(times, -product));
    }

    /// The sum, unless there was no number.
    pub(crate) fn total(&self) -> Option<Value> {
        (self.terms > 0).then(|| match (&self.decimals, &self.doubles) {
            _ if !self.not_finite.is_finite() => double(self.not_finite),
            (Some(decimals), doubles) => {
                let doubles =
                    doubles.as_ref().and_then(|sum| to_decimal(Number::Double(sum.value())));
                from_decimal(
                    decimals + BigDecimal::from(self.integers) + doubles.unwrap_or_default(),
                )
            }
            (None, Some(doubles)) => {
                let nearest = self.integers as f64;
                let rest = (self.integers - nearest as i128) as f64;
                double(doubles.clone().add(nearest).add(rest).value())
            }
            (None, None) => {
                i64::try_from(self.integers).map_or(double(self.integers as f64), Value::from)
            }
        })
    }

    /// The mean, unless there was no number.
    pub(crate) fn mean(&self) -> Option<Value> {
        Arithmetic::Divide.apply(&self.total()?, &self.terms.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sum_depends_neither_on_order_nor_on_how_terms_are_counted() {
        let terms = [json!(1e16), json!(0.1), json!(-1e16), json!(3), json!("text")];
        let mut one_by_one = Sum::default();
        terms.iter().cycle().take(50).for_each(|term| one_by_one.add(term, 1));
        let mut counted = Sum::default();
        terms.iter().rev().for_each(|term| counted.add(term, 10));
        assert_eq!([one_by_one.total(), counted.total()], [Some(json!(31.0)), Some(json!(31.0))]);
        assert_eq!(counted.mean(), Some(json!(0.775)));
    }

    #[test]
    fn a_sum_keeps_the_widest_type_of_its_terms() {
        let total = |terms: Value| {
            let mut sum = Sum::default();
            terms.as_array().unwrap().iter().for_each(|term| sum.add(term, 1));
            sum.total().unwrap_or_default()
        };
        assert_eq!(total(json!([i64::MAX, 1, -2])), json!(i64::MAX - 1));
        assert_eq!(total(json!([i64::MAX, 1])), json!(9_223_372_036_854_775_808.0));
        assert_eq!(
            total(json!([{"$numberDecimal": "0.10"}, 0.2, 1])),
            json!({"$numberDecimal": "1.30"})
        );
        assert_eq!(total(json!([1e308, 1e308, 1])), json!({"$numberDouble": "Infinity"}));
        assert_eq!(total(json!([null, "1"])), Value::Null);
    }
}
