//! Functions that give back one of their arguments.

use std::{borrow::Borrow, cmp::Ordering};

use serde_json::Value;

use crate::query::{
    Meter,
    compare::equals,
    evaluate::{Evaluated, known},
};

/// The first argument that passes a test, or else NULL.
pub(super) fn first<'a>(
    arguments: Vec<Evaluated<'a>>,
    test: fn(Option<&Value>) -> bool,
) -> Evaluated<'a> {
    let found = arguments.into_iter().find(|argument| test(argument.as_deref()));
    found.unwrap_or_else(|| known(None::<bool>))
}

/// The first argument, unless it equals the second.
pub(super) fn unless_equal<'a>(
    arguments: Vec<Evaluated<'a>>,
    otherwise: Evaluated<'a>,
    meter: &Meter,
) -> Evaluated<'a> {
    let [first, second] = <[_; 2]>::try_from(arguments).ok()?;
    let first = first?;
    match equals(&first, &*second?, meter) {
        Some(true) => otherwise,
        Some(false) => Some(first),
        None => known(None::<bool>),
    }
}

/// The least or the greatest argument.
pub(super) fn extreme<'a>(
    arguments: Vec<Evaluated<'a>>,
    side: Ordering,
    meter: &Meter,
) -> Evaluated<'a> {
    extreme_of(arguments.into_iter().flatten(), side, meter).or_else(|| known(None::<bool>))
}

/// The value that sorts furthest to one side, of those that are not null.
pub(super) fn extreme_of<V: Borrow<Value>>(
    values: impl IntoIterator<Item = V>,
    side: Ordering,
    meter: &Meter,
) -> Option<V> {
    let mut best: Option<(Vec<u8>, V)> = None;
    for value in values {
        let key = meter.sort_bytes(Some(value.borrow()))?;
        if !value.borrow().is_null() && best.as_ref().is_none_or(|(best, _)| key.cmp(best) == side)
        {
            best = Some((key, value));
        }
    }
    best.map(|(_, value)| value)
}
