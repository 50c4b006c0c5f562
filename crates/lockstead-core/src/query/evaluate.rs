//! The reference evaluator. Throughout, `None` stands for MISSING.

use std::{borrow::Cow, cell::Cell, cmp::Ordering};

use serde_json::{Map, Value};

use super::{Comparison, Expr, Function, OrderTerm, Projection, Quantifier, Test, like};
use crate::{
    Document, Error, Result,
    value::{self, Kind},
};

type Evaluated<'a> = Option<Cow<'a, Value>>;

/// The most work for one clause on one row, in steps and in values copied or searched. Evaluation
/// never yields, so no deadline could end it.
pub(super) const MAX_WORK: usize = 1 << 24;

/// The work of looking through a value, without what is nested in it.
fn breadth(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.len(),
        Value::String(text) => text.len() / 32,
        _ => 0,
    }
}

/// The work of copying a value.
pub(super) fn weight(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(fields) => fields.iter().map(|(name, v)| name.len() / 32 + weight(v)).sum(),
        scalar => breadth(scalar),
    }
}

/// One document, as the expressions of a [bound](super::Query::bind) query see it. A clause that
/// takes more than 16 million steps on it is [`Invalid`](crate::ErrorKind::Invalid).
#[derive(Clone, Copy)]
pub struct Row<'a> {
    key: &'a Value,
    body: &'a Value,
}

impl<'a> Row<'a> {
    /// The row for a document.
    pub fn new(document: &'a Document) -> Result<Self> {
        Ok(Self { key: document.key.value(), body: document.body.json()? })
    }

    /// The value of an expression that reads no document.
    pub(super) fn constant(expr: &Expr) -> Result<Option<Value>> {
        Row { key: &Value::Null, body: &Value::Null }.within_limit(|scope| scope.copy(expr))
    }

    /// Whether a `WHERE` condition keeps the row.
    pub fn satisfies(self, condition: &Expr) -> Result<bool> {
        self.within_limit(|scope| scope.satisfies(condition))
    }

    /// The result that a projection makes of the row. MISSING values are left out.
    pub fn project(self, projection: &[Projection]) -> Result<Value> {
        self.within_limit(|scope| {
            let mut result = Map::new();
            for item in projection {
                match item {
                    Projection::Named(name, expr) => {
                        result.extend(scope.copy(expr).map(|value| (name.clone(), value)));
                    }
                    Projection::Fields(expr) => {
                        let object = scope.copy(expr).filter(|v| Kind::of(v) == Kind::Object);
                        if let Some(Value::Object(fields)) = object {
                            result.extend(fields);
                        }
                    }
                    Projection::Count(_) => {}
                }
            }
            result.values_mut().for_each(|field| *field = value::relaxed(field.take()));
            result.into()
        })
    }

    /// The row's value for each term of an order.
    pub fn sort_values(self, order: &[OrderTerm]) -> Result<Vec<Option<Value>>> {
        self.within_limit(|scope| order.iter().map(|term| scope.copy(&term.expr)).collect())
    }

    fn within_limit<T>(self, clause: impl FnOnce(Scope<'_>) -> T) -> Result<T> {
        let work = Cell::new(0);
        let output = clause(Scope { key: self.key, body: self.body, variable: None, work: &work });
        if work.get() > MAX_WORK {
            return Err(Error::invalid(
                "query: one row takes over the limit of 16 million steps; nest or repeat less",
            ));
        }
        Ok(output)
    }
}

/// What an expression can read.
#[derive(Clone, Copy)]
struct Scope<'a> {
    key: &'a Value,
    body: &'a Value,
    variable: Option<&'a Variable<'a>>,
    work: &'a Cell<usize>,
}

struct Variable<'a> {
    name: &'a str,
    value: &'a Value,
    outer: Option<&'a Variable<'a>>,
}

impl<'a> Scope<'a> {
    /// Past the limit everything is MISSING, which ends the evaluation quickly.
    fn spend(self, work: usize) -> Option<()> {
        self.work.set(self.work.get() + work);
        (self.work.get() <= MAX_WORK).then_some(())
    }

    fn copy(self, expr: &'a Expr) -> Option<Value> {
        let value = self.evaluate(expr)?;
        if let Cow::Borrowed(original) = value {
            self.spend(weight(original))?;
        }
        Some(value.into_owned())
    }

    fn satisfies(self, condition: &'a Expr) -> bool {
        self.evaluate(condition).is_some_and(|value| is_true(&value))
    }

    fn evaluate(self, expr: &'a Expr) -> Evaluated<'a> {
        self.spend(1)?;
        match expr {
            Expr::Missing | Expr::Parameter(_) => None,
            Expr::Literal(value) => Some(Cow::Borrowed(value)),
            Expr::Document => Some(Cow::Borrowed(self.body)),
            Expr::Key => Some(Cow::Borrowed(self.key)),
            Expr::Variable(name) => std::iter::successors(self.variable, |v| v.outer)
                .find(|variable| variable.name == name)
                .map(|variable| Cow::Borrowed(variable.value)),
            Expr::Field(parent, name) => step(self.evaluate(parent)?, |v| value::field(v, name)),
            Expr::Array(items) => {
                let item = |item| self.copy(item).unwrap_or_default();
                Some(Cow::Owned(items.iter().map(item).collect()))
            }
            Expr::Object(fields) => {
                let present = fields
                    .iter()
                    .filter_map(|(name, field)| Some((name.clone(), self.copy(field)?)));
                Some(Cow::Owned(present.collect()))
            }
            Expr::Compare(op, left, right) => {
                let (left, right) = (self.evaluate(left)?, self.evaluate(right)?);
                self.spend(breadth(&left).min(breadth(&right)))?;
                known(match op {
                    Comparison::Equal => equals(&left, &right),
                    Comparison::NotEqual => equals(&left, &right).map(|equal| !equal),
                    _ => order(&left, &right).map(|order| op.holds(order)),
                })
            }
            Expr::Is(test, operand) => {
                let value = self.evaluate(operand);
                known(Some(match test {
                    Test::Null => value?.is_null(),
                    Test::Missing => value.is_none(),
                    Test::Valued => value.is_some_and(|value| !value.is_null()),
                }))
            }
            Expr::Not(operand) => {
                let value = self.evaluate(operand)?;
                known((!value.is_null()).then(|| !is_true(&value)))
            }
            Expr::And(operands) => self.connective(operands, false),
            Expr::Or(operands) => self.connective(operands, true),
            Expr::Quantified { quantifier, variable, array, condition } => {
                let array = self.evaluate(array)?;
                known(array.as_array().map(|items| {
                    let holds = |value| {
                        let bound = Variable { name: variable, value, outer: self.variable };
                        Scope { variable: Some(&bound), ..self }.satisfies(condition)
                    };
                    match quantifier {
                        Quantifier::Any => items.iter().any(holds),
                        Quantifier::Every => items.iter().all(holds),
                        Quantifier::AnyAndEvery => !items.is_empty() && items.iter().all(holds),
                    }
                }))
            }
            Expr::Call(function, arguments) => {
                let values = arguments.iter().map(|argument| self.evaluate(argument));
                let values: Vec<_> = values.collect::<Option<_>>()?;
                if !matches!(function, Function::Element | Function::ArrayLength) {
                    self.spend(values.iter().map(|value| breadth(value)).sum())?;
                }
                call(*function, values)
            }
        }
    }

    /// AND is settled by a false operand and OR by a true one. Failing that, AND prefers MISSING
    /// to NULL, and OR the other way round.
    fn connective(self, operands: &'a [Expr], settled_by: bool) -> Evaluated<'a> {
        let (mut missing, mut null) = (false, false);
        for operand in operands {
            match self.evaluate(operand) {
                None => missing = true,
                Some(value) if value.is_null() => null = true,
                Some(value) if is_true(&value) == settled_by => return known(Some(settled_by)),
                Some(_) => {}
            }
        }
        if missing && !(null && settled_by) { None } else { known((!null).then_some(!settled_by)) }
    }
}

fn call(function: Function, mut arguments: Vec<Cow<'_, Value>>) -> Evaluated<'_> {
    let has = |items: &[Value], wanted| items.iter().any(|item| equals(wanted, item) == Some(true));
    let values: Vec<&Value> = arguments.iter().map(AsRef::as_ref).collect();
    match (function, values.as_slice()) {
        (Function::Element, [_, index]) => {
            let Some(index) = value::approximate(index).filter(|n| n.fract() == 0.0) else {
                return known(None::<bool>);
            };
            step(arguments.swap_remove(0), |array| {
                let items = array.as_array()?;
                let from_start = if index < 0.0 { index + items.len() as f64 } else { index };
                items.get(usize::try_from(from_start as i64).ok()?)
            })
        }
        (Function::Between, [value, low, high]) => {
            known(order(value, low).zip(order(value, high)).map(|(l, h)| l.is_ge() && h.is_le()))
        }
        (Function::In, [wanted, Value::Array(items)]) => {
            let found = has(items, wanted);
            let unknown = !items.is_empty() && wanted.is_null() || items.contains(&Value::Null);
            known((found || !unknown).then_some(found))
        }
        (Function::Like, [text, pattern]) => {
            let texts = value::text(text).zip(value::text(pattern));
            known(texts.and_then(|(text, pattern)| like::matches(text, pattern)))
        }
        // Character by character, as Couchbase does: UPPER("ß") stays "ß".
        (Function::Lower, [text]) => known(value::text(text).map(|text| {
            text.chars().map(|c| c.to_lowercase().next().unwrap_or(c)).collect::<String>()
        })),
        (Function::Upper, [text]) => known(value::text(text).map(|text| {
            let upper = |c: char| Some(c.to_uppercase()).filter(|u| u.len() == 1)?.next();
            text.chars().map(|c| upper(c).unwrap_or(c)).collect::<String>()
        })),
        (Function::ArrayLength, [Value::Array(items)]) => known(Some(items.len())),
        (Function::ArrayContains, [Value::Array(items), wanted]) if !wanted.is_null() => {
            known(Some(has(items, wanted)))
        }
        _ => known(None::<bool>),
    }
}

/// A value that is not MISSING; here `None` is NULL.
fn known(value: Option<impl Into<Value>>) -> Evaluated<'static> {
    Some(Cow::Owned(value.map_or(Value::Null, Into::into)))
}

/// Descends into a value without copying it, if it was borrowed.
fn step<'a>(parent: Cow<'a, Value>, child: impl Fn(&Value) -> Option<&Value>) -> Evaluated<'a> {
    match parent {
        Cow::Borrowed(parent) => child(parent).map(Cow::Borrowed),
        Cow::Owned(parent) => child(&parent).cloned().map(Cow::Owned),
    }
}

fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) if fields.is_empty() => false,
        other => value::approximate(other).is_none_or(|n| n != 0.0 && !n.is_nan()),
    }
}

fn as_objects<'a>(a: &'a Value, b: &'a Value) -> Option<[&'a Map<String, Value>; 2]> {
    let plain = |value: &'a Value| value.as_object().filter(|_| Kind::of(value) == Kind::Object);
    Some([plain(a)?, plain(b)?])
}

/// `=`, where `None` is NULL: a null at any depth leaves the answer open unless another part differs.
fn equals(left: &Value, right: &Value) -> Option<bool> {
    fn all(mut parts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
        let mut open = false;
        let differs = parts.any(|part| {
            open |= part.is_none();
            part == Some(false)
        });
        (differs || !open).then_some(!differs)
    }
    match (left, right, as_objects(left, right)) {
        (Value::Null, ..) | (_, Value::Null, _) => None,
        (Value::Array(a), Value::Array(b), _) if a.len() == b.len() => {
            all(a.iter().zip(b).map(|(a, b)| equals(a, b)))
        }
        (.., Some([a, b])) if a.len() == b.len() => {
            all(a.iter().map(|(name, a)| b.get(name).map_or(Some(false), |b| equals(a, b))))
        }
        _ => Some(value::compare(left, right).is_eq()),
    }
}

/// `<` and its like, where `None` is NULL: reaching a null before a difference leaves it open.
fn order(left: &Value, right: &Value) -> Option<Ordering> {
    let undecided = Some(Ordering::Equal);
    match (left, right, as_objects(left, right)) {
        (Value::Null, ..) | (_, Value::Null, _) => None,
        (Value::Array(a), Value::Array(b), _) => {
            let mut parts = a.iter().zip(b).map(|(a, b)| order(a, b));
            parts.find(|part| *part != undecided).unwrap_or(Some(a.len().cmp(&b.len())))
        }
        (.., Some(objects @ [a, b])) if a.len() == b.len() => {
            let [a, b] =
                objects.map(|fields| fields.iter().collect::<std::collections::BTreeMap<_, _>>());
            let mut parts = a.into_iter().zip(b).map(|((a_name, a), (b_name, b))| {
                if a_name == b_name { order(a, b) } else { Some(a_name.cmp(b_name)) }
            });
            parts.find(|part| *part != undecided).unwrap_or(undecided)
        }
        _ => Some(value::compare(left, right)),
    }
}
