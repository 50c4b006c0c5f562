//! `=`, `<` and their like. Throughout, `None` stands for NULL.

use std::{cmp::Ordering, collections::BTreeMap};

use serde_json::{Map, Value};

use super::meter::{BYTES_PER_STEP, Meter};
use crate::value::{self, Kind};

/// `=`. A null at any depth leaves the answer open unless another part differs.
pub(super) fn equals(left: &Value, right: &Value, meter: &Meter) -> Option<bool> {
    meter.spend(1)?;
    match (left, right, as_objects(left, right)) {
        (Value::Null, ..) | (_, Value::Null, _) => None,
        (Value::Array(a), Value::Array(b), _) if a.len() == b.len() => {
            all(a.iter().zip(b).map(|(a, b)| equals(a, b, meter)))
        }
        (.., Some([a, b])) if a.len() == b.len() => all(a.iter().map(|(name, a)| {
            meter.spend(1 + name.len() / BYTES_PER_STEP)?;
            b.get(name).map_or(Some(false), |b| equals(a, b, meter))
        })),
        (Value::Array(_), ..) | (.., Some(_)) => Some(false),
        _ => Some(order_of_scalars(left, right, meter).is_some_and(Ordering::is_eq)),
    }
}

fn all(mut parts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut open = false;
    let differs = parts.any(|part| {
        open |= part.is_none();
        part == Some(false)
    });
    (differs || !open).then_some(!differs)
}

/// `<` and its like. Reaching a null, or two values that do not compare, before a difference leaves
/// it open.
pub(super) fn order(left: &Value, right: &Value, meter: &Meter) -> Option<Ordering> {
    meter.spend(1)?;
    let undecided = Some(Ordering::Equal);
    match (left, right, as_objects(left, right)) {
        (Value::Null, ..) | (_, Value::Null, _) => None,
        (Value::Array(a), Value::Array(b), _) => {
            let mut parts = a.iter().zip(b).map(|(a, b)| order(a, b, meter));
            parts.find(|part| *part != undecided).unwrap_or(Some(a.len().cmp(&b.len())))
        }
        (.., Some([a, b])) if a.len() != b.len() => Some(a.len().cmp(&b.len())),
        (.., Some(objects @ [a, b])) => {
            let sorting = |name: &String| 8 * (1 + name.len() / BYTES_PER_STEP);
            meter.spend(a.keys().chain(b.keys()).map(sorting).sum())?;
            let [a, b] = objects.map(|fields| fields.iter().collect::<BTreeMap<_, _>>());
            let mut parts = a.into_iter().zip(b).map(|((a_name, a), (b_name, b))| {
                if a_name == b_name { order(a, b, meter) } else { Some(a_name.cmp(b_name)) }
            });
            parts.find(|part| *part != undecided).unwrap_or(undecided)
        }
        _ => order_of_scalars(left, right, meter),
    }
}

/// The order of two values that are not both arrays or both objects.
fn order_of_scalars(left: &Value, right: &Value, meter: &Meter) -> Option<Ordering> {
    match (Kind::of(left), Kind::of(right)) {
        (Kind::Date, Kind::Date | Kind::String) | (Kind::String, Kind::Date) => {
            meter.spend(8)?;
            Some(value::instant(left)?.cmp(&value::instant(right)?))
        }
        (a, b) if a == b => {
            meter.spend(cost(left, right))?;
            Some(value::compare(left, right))
        }
        (a, b) if a.is_json() && b.is_json() => Some(a.cmp(&b)),
        _ => None,
    }
}

/// The steps that [`value::compare`] takes for two scalars of one kind.
fn cost(left: &Value, right: &Value) -> usize {
    match (left, right) {
        (Value::String(a), Value::String(b)) => a.len().min(b.len()) / BYTES_PER_STEP,
        _ if left.is_i64() && right.is_i64() => 0,
        _ => sorting_cost(left) + sorting_cost(right),
    }
}

/// The steps that it takes to make a value's [sort bytes](value::sort_bytes).
pub(super) fn sorting_cost(value: &Value) -> usize {
    match (value, value::object(value)) {
        (Value::Array(items), _) => 1 + items.iter().map(sorting_cost).sum::<usize>(),
        (_, Some(fields)) => {
            let field_cost = |(name, field): (&String, _)| 8 + name.len() / 8 + sorting_cost(field);
            1 + fields.iter().map(field_cost).sum::<usize>()
        }
        // Its digits are compared with the whole expansion of the nearest double.
        _ if value.as_i64().is_some_and(|integer| integer.unsigned_abs() > 1 << 53) => 512,
        _ if value.get("$numberDecimal").is_some() => 512,
        _ => 2 + value::size(value) / BYTES_PER_STEP,
    }
}

fn as_objects<'a>(a: &'a Value, b: &'a Value) -> Option<[&'a Map<String, Value>; 2]> {
    Some([value::object(a)?, value::object(b)?])
}
