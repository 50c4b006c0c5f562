//! Functions of arrays and objects.

use std::{cmp::Ordering, collections::HashSet};

use serde_json::Value;

use super::{Arguments, choices};
use crate::{
    query::compare::equals,
    value::{
        self,
        arithmetic::{self, Sum},
    },
};

impl<'a> Arguments<'a> {
    fn is_equal(self, a: &Value, b: &Value) -> bool {
        equals(a, b, self.meter) == Some(true)
    }

    /// The arguments after the first, none of which may be null.
    fn rest_valued(self) -> Option<&'a [&'a Value]> {
        self.values.get(1..).filter(|rest| !rest.iter().any(|value| value.is_null()))
    }

    /// Where the second argument is in the first.
    fn find(self) -> Option<Option<usize>> {
        let wanted = self.rest_valued()?.first()?;
        Some(self.array(0)?.iter().position(|item| self.is_equal(wanted, item)))
    }

    fn sum(self) -> Option<Sum> {
        let mut sum = Sum::default();
        for item in self.array(0)? {
            self.meter.spend(1 + 4 * arithmetic::extra_digits(item))?;
            sum.add(item, 1);
        }
        Some(sum)
    }

    /// An object's fields, in the order of their names.
    fn fields(self) -> Option<Vec<(&'a String, &'a Value)>> {
        let mut fields: Vec<_> = value::object(self.value(0)?)?.iter().collect();
        self.meter.spend(fields.iter().map(|(name, _)| 8 + name.len() / 8).sum())?;
        fields.sort_unstable_by_key(|(name, _)| *name);
        Some(fields)
    }
}

pub(super) fn contains(arguments: Arguments<'_>) -> Option<Value> {
    arguments.find().map(|place| place.is_some().into())
}

pub(super) fn position(arguments: Arguments<'_>) -> Option<Value> {
    arguments.find().map(|place| place.map_or((-1).into(), Value::from))
}

pub(super) fn append(arguments: Arguments<'_>) -> Option<Value> {
    arguments.copies(arguments.array(0)?.iter().chain(arguments.values.iter().skip(1).copied()))
}

pub(super) fn prepend(arguments: Arguments<'_>) -> Option<Value> {
    let (array, first) = arguments.values.split_last()?;
    arguments.copies(first.iter().copied().chain(array.as_array()?))
}

pub(super) fn put(arguments: Arguments<'_>) -> Option<Value> {
    let items = arguments.array(0)?;
    let is_new = |value: &&Value| {
        items
            .iter()
            .all(|item| arguments.meter.spend(0).is_some() && !arguments.is_equal(value, item))
    };
    arguments.copies(items.iter().chain(arguments.rest_valued()?.iter().copied().filter(is_new)))
}

pub(super) fn remove(arguments: Arguments<'_>) -> Option<Value> {
    let unwanted = arguments.rest_valued()?;
    let is_kept = |item: &&Value| {
        unwanted
            .iter()
            .all(|value| arguments.meter.spend(0).is_some() && !arguments.is_equal(item, value))
    };
    arguments.copies(arguments.array(0)?.iter().filter(is_kept))
}

pub(super) fn concatenate(arguments: Arguments<'_>) -> Option<Value> {
    let arrays: Vec<_> =
        arguments.values.iter().map(|array| array.as_array()).collect::<Option<_>>()?;
    arguments.copies(arrays.into_iter().flatten())
}

/// Each element with the bytes that it sorts by.
fn keyed<'a>(arguments: Arguments<'a>) -> Option<Vec<(Vec<u8>, &'a Value)>> {
    let key = |item| Some((arguments.meter.sort_bytes(Some(item))?, item));
    arguments.array(0)?.iter().map(key).collect()
}

pub(super) fn distinct(arguments: Arguments<'_>) -> Option<Value> {
    let mut seen = HashSet::new();
    let firsts =
        keyed(arguments)?.into_iter().filter_map(|(key, item)| seen.insert(key).then_some(item));
    arguments.copies(firsts)
}

pub(super) fn sort(arguments: Arguments<'_>) -> Option<Value> {
    let mut items = keyed(arguments)?;
    arguments.meter.spend(items.len() * items.len().max(1).ilog2() as usize / 2)?;
    items.sort_by(|(a, _), (b, _)| a.cmp(b));
    arguments.copies(items.into_iter().map(|(_, item)| item))
}

pub(super) fn count(arguments: Arguments<'_>) -> Option<Value> {
    let items = arguments.array(0)?;
    arguments.meter.spend(items.len() / 8)?;
    Some(items.iter().filter(|item| !item.is_null()).count().into())
}

pub(super) fn sum(arguments: Arguments<'_>) -> Option<Value> {
    Some(arguments.sum()?.total().unwrap_or(0.into()))
}

pub(super) fn mean(arguments: Arguments<'_>) -> Option<Value> {
    arguments.sum()?.mean()
}

/// The least or the greatest element.
pub(super) fn extreme(arguments: Arguments<'_>, side: Ordering) -> Option<Value> {
    arguments.meter.copy_of(choices::extreme_of(arguments.array(0)?, side, arguments.meter)?)
}

pub(super) fn object_names(arguments: Arguments<'_>) -> Option<Value> {
    arguments.fields()?.into_iter().map(|(name, _)| arguments.new_text(name)).collect()
}

pub(super) fn object_values(arguments: Arguments<'_>) -> Option<Value> {
    arguments.copies(arguments.fields()?.into_iter().map(|(_, value)| value))
}
