//! The running state of one aggregate in one group. Its result does not depend on the order of the rows.

use std::{borrow::Cow, cmp::Ordering, collections::BTreeMap};

use serde_json::Value;

use crate::{
    query::{Aggregate, AggregateKind, Meter},
    value::{
        self,
        arithmetic::{self, Sum},
    },
};

/// What an entry of a map takes besides its key and its value.
pub(super) const ENTRY_BYTES: usize = 128;

pub(super) enum Accumulator {
    Count(u64),
    Sum(Box<Sum>),
    /// The best value so far, with its sort bytes.
    Extreme(Option<(Vec<u8>, Value)>),
    /// Each value and how often it came, by its sort bytes and then, unless it is `DISTINCT`, its text.
    Values(BTreeMap<Vec<u8>, (Value, u64)>),
}

/// Of two equal values, such as 1 and 1.0, keeps the one that any order of rows would.
pub(super) fn keep_canonical(kept: &mut Value, other: &Value) {
    // Equality of objects overlooks the order of their fields.
    let is_same = !matches!(other, Value::Array(_) | Value::Object(_)) && kept == other;
    if !is_same && other.to_string().cmp(&kept.to_string()).is_lt() {
        *kept = other.clone();
    }
}

impl Accumulator {
    pub(super) fn new(aggregate: Aggregate) -> Self {
        match aggregate.kind {
            AggregateKind::Minimum | AggregateKind::Maximum => Self::Extreme(None),
            _ if aggregate.is_distinct => Self::Values(BTreeMap::new()),
            AggregateKind::Array => Self::Values(BTreeMap::new()),
            AggregateKind::Count => Self::Count(0),
            AggregateKind::Sum | AggregateKind::Average => Self::Sum(Box::default()),
        }
    }

    /// Takes in a value so many times, and returns about how many more bytes it holds now.
    pub(super) fn add(
        &mut self,
        aggregate: Aggregate,
        value: Cow<'_, Value>,
        times: u64,
        meter: &Meter,
    ) -> Option<usize> {
        if value.is_null() && aggregate.kind != AggregateKind::Array {
            return Some(0);
        }
        match self {
            Self::Count(count) => *count += times,
            Self::Sum(sum) => {
                meter.spend(4 * arithmetic::extra_digits(&value))?;
                sum.add(&value, times);
            }
            Self::Extreme(best) => {
                let side = if aggregate.kind == AggregateKind::Minimum {
                    Ordering::Less
                } else {
                    Ordering::Greater
                };
                let key = meter.sort_bytes(Some(&value))?;
                match best {
                    Some((best_key, best)) if *best_key == key => keep_canonical(best, &value),
                    Some((best_key, _)) if key.cmp(best_key) != side => {}
                    _ => {
                        let held = best.as_ref().map_or(0, |(_, best)| value::size(best));
                        let more = value::size(&value).saturating_sub(held);
                        *best = Some((key, value.into_owned()));
                        return Some(2 * more);
                    }
                }
            }
            Self::Values(values) => {
                let mut key = meter.sort_bytes(Some(&value))?;
                if !aggregate.is_distinct {
                    key.extend(value.to_string().bytes());
                }
                let Some((kept, count)) = values.get_mut(&key) else {
                    let more = ENTRY_BYTES + key.capacity() + value::size(&value);
                    values.insert(key, (value.into_owned(), times));
                    return Some(more);
                };
                keep_canonical(kept, &value);
                *count += times;
            }
        }
        Some(0)
    }

    /// The aggregate's value. `None` says that the meter has stopped it.
    pub(super) fn finish(self, aggregate: Aggregate, meter: &Meter) -> Option<Value> {
        let sum = match (self, aggregate.kind) {
            (Self::Count(count), _) => return Some(count.into()),
            (Self::Extreme(best), _) => {
                return Some(best.map(|(_, best)| best).unwrap_or_default());
            }
            (Self::Values(values), AggregateKind::Count) => return Some(values.len().into()),
            (Self::Values(values), AggregateKind::Array) => {
                let mut items = Vec::new();
                for (value, count) in values.into_values() {
                    let count =
                        if aggregate.is_distinct { 1 } else { usize::try_from(count).ok()? };
                    meter.copy(value::size(&value).saturating_mul(count))?;
                    items.extend(std::iter::repeat_n(value, count));
                }
                return Some(if items.is_empty() { Value::Null } else { items.into() });
            }
            (Self::Values(values), _) => {
                let mut sum = Sum::default();
                values.values().for_each(|(value, _)| sum.add(value, 1));
                sum
            }
            (Self::Sum(sum), _) => *sum,
        };
        Some(
            if aggregate.kind == AggregateKind::Sum { sum.total() } else { sum.mean() }
                .unwrap_or_default(),
        )
    }
}
