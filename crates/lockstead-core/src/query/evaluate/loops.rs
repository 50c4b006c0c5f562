//! Running over the elements of arrays and objects: `ANY`, `FOR` and `UNNEST`.

use std::{borrow::Cow, ops::ControlFlow};

use serde_json::{Map, Value};

use super::{Bindings, Evaluated, Variables, known};
use crate::{
    query::{Binding, Loop, LoopResult, Meter, Quantifier, Unnest, meter::BYTES_PER_STEP},
    value,
};

/// Where an element is in its array or object.
#[derive(Clone, Copy)]
pub(super) enum Name<'a> {
    Index(usize),
    Field(&'a str),
}

/// The elements of an array, or an object's fields by name. With `descends`, each is followed by
/// its own. Anything else has none to give.
pub(super) fn elements<'a>(
    container: &'a Value,
    descends: bool,
    meter: &Meter,
) -> Option<Vec<(Name<'a>, &'a Value)>> {
    let own: Vec<_> = match container {
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, item)| (Name::Index(at), item)).collect()
        }
        _ => {
            let mut fields: Vec<_> = value::object(container)?.iter().collect();
            meter.spend(fields.iter().map(|(name, _)| 4 + name.len() / BYTES_PER_STEP).sum())?;
            fields.sort_unstable_by_key(|(name, _)| *name);
            fields.into_iter().map(|(name, field)| (Name::Field(name), field)).collect()
        }
    };
    meter.spend(own.len())?;
    if !descends {
        return Some(own);
    }
    let mut all = Vec::new();
    for (name, element) in own {
        all.push((name, element));
        all.extend(elements(element, true, meter).into_iter().flatten());
    }
    meter.copy(size_of_val(all.as_slice()))?;
    Some(all)
}

/// What one binding runs over.
enum Source<'a> {
    /// The common case, which needs no list of its own.
    Items(&'a [Value]),
    Named(Vec<(Name<'a>, &'a Value)>),
}

impl<'a> Source<'a> {
    fn of(binding: &Binding, container: &'a Value, meter: &Meter) -> Option<Self> {
        match binding.is_plain() {
            true => container.as_array().map(|items| Self::Items(items)),
            false => elements(container, binding.descends, meter).map(Self::Named),
        }
    }

    fn get(&self, place: usize) -> Option<(Name<'a>, &'a Value)> {
        match self {
            Self::Items(items) => Some((Name::Index(place), items.get(place)?)),
            Self::Named(all) => all.get(place).copied(),
        }
    }
}

/// Whether a loop's sources were all of a kind that it can run over.
#[derive(PartialEq)]
pub(super) enum Ran {
    Through,
    NotAtAll,
}

impl<'a> Bindings<'a> {
    fn with<T>(self, own: &[(&str, Option<&Value>)], body: impl FnOnce(Bindings<'_>) -> T) -> T {
        let frame = Variables { own, outer: self.variables };
        body(Bindings { variables: Some(&frame), ..self })
    }

    /// Calls `body` with the variables set for each element in turn. It is MISSING if a source is.
    pub(super) fn for_each(
        self,
        bindings: &'a [Binding],
        body: &mut dyn FnMut(Bindings<'_>) -> ControlFlow<()>,
    ) -> Option<Ran> {
        let containers = bindings.iter().map(|binding| self.evaluate(&binding.source));
        let containers: Vec<_> = containers.collect::<Option<_>>()?;
        let sources = bindings.iter().zip(&containers);
        let sources =
            sources.map(|(binding, container)| Source::of(binding, container, self.meter));
        let Some(sources) = sources.collect::<Option<Vec<_>>>() else { return Some(Ran::NotAtAll) };
        for place in 0.. {
            self.meter.spend(sources.len())?;
            if self.at_place(bindings, &sources, place, body).is_none_or(|flow| flow.is_break()) {
                break;
            }
        }
        Some(Ran::Through)
    }

    /// Calls `body` for one place, unless a source has ended before it.
    fn at_place(
        self,
        bindings: &[Binding],
        sources: &[Source<'_>],
        place: usize,
        body: &mut dyn FnMut(Bindings<'_>) -> ControlFlow<()>,
    ) -> Option<ControlFlow<()>> {
        let Some((binding, source)) = bindings.first().zip(sources.first()) else {
            return Some(body(self));
        };
        let (name, element) = source.get(place)?;
        let variable = (binding.variable.as_str(), Some(element));
        let mut rest =
            |scope: Bindings<'_>| scope.at_place(&bindings[1..], &sources[1..], place, body);
        let Some(name_variable) = &binding.name_variable else {
            return self.with(&[variable], rest);
        };
        let name = match name {
            Name::Index(index) => Value::from(index),
            Name::Field(name) => self.spend_on(name).map(|()| name.into())?,
        };
        self.with(&[variable, (name_variable, Some(&name))], &mut rest)
    }

    pub(super) fn run_loop(self, each: &'a Loop) -> Evaluated<'a> {
        use ControlFlow::{Break, Continue};
        let Loop { bindings, condition, result } = each;
        let mut outcome = None;
        let ran = match result {
            LoopResult::Quantified(quantifier) => {
                outcome = Some((*quantifier == Quantifier::Every).into());
                self.for_each(bindings, &mut |scope| {
                    let holds = scope.satisfies(condition);
                    outcome = Some(holds.into());
                    if holds == (*quantifier == Quantifier::Any) { Break(()) } else { Continue(()) }
                })
            }
            LoopResult::First(element) => self.for_each(bindings, &mut |scope| {
                if !scope.satisfies(condition) {
                    return Continue(());
                }
                outcome = scope.copy(element);
                Break(())
            }),
            LoopResult::Array(element) => {
                let mut items = Vec::new();
                let ran = self.for_each(bindings, &mut |scope| {
                    if scope.satisfies(condition) && scope.meter.copy(size_of::<Value>()).is_some()
                    {
                        items.extend(scope.copy(element));
                    }
                    Continue(())
                });
                outcome = Some(items.into());
                ran
            }
            LoopResult::Object(name, field) => {
                // A name that is no text ends it, with MISSING or NULL.
                let mut fields = Ok(Map::new());
                let ran = self.for_each(bindings, &mut |scope| {
                    let Ok(so_far) = &mut fields else { return Break(()) };
                    if scope.satisfies(condition)
                        && scope.meter.copy(2 * size_of::<Value>()).is_some()
                    {
                        match scope.copy(name) {
                            Some(Value::String(name)) => {
                                so_far.extend(scope.copy(field).map(|f| (name, f)))
                            }
                            other => fields = Err(other.map(|_| Value::Null)),
                        }
                    }
                    Continue(())
                });
                let whole = |fields| self.in_normal_form(fields).map(Cow::into_owned);
                outcome = fields.map_or_else(|early| early, whole);
                ran
            }
        };
        if ran? == Ran::Through { outcome.map(Cow::Owned) } else { known(None::<bool>) }
    }

    /// Calls `body` for each row that some `UNNEST`s make of this one.
    pub(in crate::query) fn unnest(
        self,
        unnests: &'a [Unnest],
        body: &mut dyn FnMut(Bindings<'_>) -> Option<()>,
    ) -> Option<()> {
        let Some((first, rest)) = unnests.split_first() else { return body(self) };
        let array = self.evaluate(&first.array);
        let items = array.as_deref().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let absent = (first.is_outer && items.is_empty()).then_some(None);
        items.iter().map(Some).chain(absent).try_for_each(|element| {
            self.meter.spend(1)?;
            self.with(&[(&first.alias, element)], |scope| scope.unnest(rest, body))
        })
    }
}
