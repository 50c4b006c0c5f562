//! The operators that give MISSING if any operand is MISSING.

use std::borrow::Cow;

use serde_json::Value;

use super::{Bindings, Evaluated, known, loops::elements};
use crate::{
    query::{
        Expr, Function,
        compare::{equals, order},
        functions::{self, Arguments},
        like,
    },
    value::{self, arithmetic},
};

impl<'a> Bindings<'a> {
    pub(super) fn call(self, function: Function, operands: &'a [Expr]) -> Evaluated<'a> {
        let meter = self.meter;
        meter.spend(4)?;
        let operands = operands.iter().map(|operand| self.evaluate(operand));
        if let Function::Named(builtin) = function {
            return builtin.apply(operands.collect(), meter);
        }
        let mut operands: Vec<_> = operands.collect::<Option<_>>()?;
        let values: Vec<&Value> = operands.iter().map(AsRef::as_ref).collect();
        let arguments = Arguments { values: &values, meter };
        match (function, values.as_slice()) {
            (Function::Element, [_, index]) => {
                let Some(index) = value::whole(index) else { return known(None::<bool>) };
                self.step(operands.swap_remove(0), |array| {
                    let items = array.as_array()?;
                    items.get(from_start(index, items.len())?)
                })
            }
            (Function::Member, [_, name]) => {
                let Some(name) = value::text(name) else { return known(None::<bool>) };
                meter.copy(name.len())?;
                let name = name.to_owned();
                self.step(operands.swap_remove(0), |object| value::field(object, &name))
            }
            (Function::Slice, [Value::Array(items), bounds @ ..]) => {
                let bounds: Option<Vec<_>> =
                    bounds.iter().map(|bound| value::whole(bound)).collect();
                let Some(bounds) = bounds else { return known(None::<bool>) };
                arguments.copies(slice(items, &bounds)?).map(Cow::Owned)
            }
            (Function::Between, [value, low, high]) => {
                let sides = order(value, low, meter).zip(order(value, high, meter));
                known(sides.map(|(l, h)| l.is_ge() && h.is_le()))
            }
            (Function::In, [wanted, Value::Array(items)]) => self.is_among(wanted, items.iter()),
            (Function::Within, [wanted, container]) => match elements(container, true, meter) {
                Some(all) => self.is_among(wanted, all.iter().map(|(_, element)| *element)),
                None => known(None::<bool>),
            },
            (Function::Like, [text, pattern]) => {
                let texts = value::text(text).zip(value::text(pattern));
                known(texts.and_then(|(text, pattern)| like::matches(text, pattern, meter)))
            }
            (Function::Exists, [Value::Array(items)]) => known(Some(!items.is_empty())),
            (Function::Arithmetic(operator), _) => {
                let operands = arguments.number(0).zip(arguments.number(1));
                known(operands.and_then(|(left, right)| operator.apply(left, right)))
            }
            (Function::Negate, _) => known(arguments.number(0).and_then(arithmetic::negate)),
            (Function::Concatenate, _) => known(functions::concatenate(arguments)),
            _ => known(None::<bool>),
        }
    }

    /// Without a match, a null on either side leaves the answer open.
    fn is_among<'v>(
        self,
        wanted: &Value,
        items: impl Iterator<Item = &'v Value>,
    ) -> Evaluated<'static> {
        let mut is_open = false;
        for item in items {
            if equals(wanted, item, self.meter) == Some(true) {
                return known(Some(true));
            }
            is_open |= wanted.is_null() || item.is_null();
        }
        known((!is_open).then_some(false))
    }
}

/// An index counted from the start. A negative one counts from the end.
pub(in crate::query) fn from_start(index: i64, length: usize) -> Option<usize> {
    let distance = usize::try_from(index.unsigned_abs()).ok()?;
    if index < 0 { length.checked_sub(distance) } else { Some(distance) }
}

/// As in Couchbase, a slice that reaches outside its array is MISSING.
fn slice<'v>(items: &'v [Value], bounds: &[i64]) -> Option<&'v [Value]> {
    let start = from_start(*bounds.first()?, items.len())?;
    match bounds.get(1) {
        Some(end) => items.get(start..from_start(*end, items.len())?),
        None => items.get(start..).filter(|rest| !rest.is_empty()),
    }
}
