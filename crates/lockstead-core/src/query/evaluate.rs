//! The reference evaluator. Throughout, `None` stands for MISSING.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::{
    Comparison, Expr, Function, OrderTerm, Projection, Quantifier, Test,
    compare::{equals, order},
    like,
    meter::{BYTES_PER_STEP, Meter},
};
use crate::{
    Document, Result,
    value::{self, Kind},
};

type Evaluated<'a> = Option<Cow<'a, Value>>;

/// One document, as the expressions of a [bound](super::Query::bind) query see it. A clause that
/// takes more than 16 million steps on it is [`Invalid`](crate::ErrorKind::Invalid).
#[derive(Clone, Copy)]
pub struct Row<'a> {
    key: &'a Value,
    body: &'a Value,
    meter: Option<&'a Meter>,
}

impl std::fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Row").finish_non_exhaustive()
    }
}

impl<'a> Row<'a> {
    /// The row for a document.
    pub fn new(document: &'a Document) -> Result<Self> {
        Ok(Self { key: document.key.value(), body: document.body.json()?, meter: None })
    }

    /// The same row, with its clauses counted and limited by a meter.
    #[must_use]
    pub fn metered(self, meter: &'a Meter) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// The value of an expression that reads no document.
    pub(super) fn constant(expr: &Expr) -> Result<Option<Value>> {
        Row { key: &Value::Null, body: &Value::Null, meter: None }
            .within_limit(|scope| scope.copy(expr))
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
                        scope.meter.copy(name.len());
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

    fn within_limit<T>(self, clause: impl FnOnce(Bindings<'_>) -> T) -> Result<T> {
        let evaluate = |meter: &Meter| {
            meter.clause(|| {
                clause(Bindings { key: self.key, body: self.body, variable: None, meter })
            })
        };
        match self.meter {
            Some(meter) => evaluate(meter),
            None => evaluate(&Meter::default()),
        }
    }
}

/// What an expression can read.
#[derive(Clone, Copy)]
struct Bindings<'a> {
    key: &'a Value,
    body: &'a Value,
    variable: Option<&'a Variable<'a>>,
    /// Once it says stop, everything is MISSING, which ends the evaluation quickly.
    meter: &'a Meter,
}

struct Variable<'a> {
    name: &'a str,
    value: &'a Value,
    outer: Option<&'a Variable<'a>>,
}

impl<'a> Bindings<'a> {
    fn spend_on(self, text: &str) -> Option<()> {
        self.meter.spend(1 + text.len() / BYTES_PER_STEP)
    }

    fn copy(self, expr: &'a Expr) -> Option<Value> {
        let value = self.evaluate(expr)?;
        if let Cow::Borrowed(original) = value {
            self.meter.copy(value::size(original))?;
        }
        Some(value.into_owned())
    }

    fn satisfies(self, condition: &'a Expr) -> bool {
        self.evaluate(condition).is_some_and(|value| is_true(&value))
    }

    fn evaluate(self, expr: &'a Expr) -> Evaluated<'a> {
        self.meter.spend(1)?;
        match expr {
            Expr::Missing | Expr::Parameter(_) => None,
            Expr::Literal(value) => Some(Cow::Borrowed(value)),
            Expr::Document => Some(Cow::Borrowed(self.body)),
            Expr::Key => Some(Cow::Borrowed(self.key)),
            Expr::Variable(name) => std::iter::successors(self.variable, |v| v.outer)
                .take_while(|_| self.spend_on(name).is_some())
                .find(|variable| variable.name == name)
                .map(|variable| Cow::Borrowed(variable.value)),
            Expr::Field(parent, name) => {
                self.spend_on(name)?;
                self.step(self.evaluate(parent)?, |v| value::field(v, name))
            }
            Expr::Array(items) => {
                self.meter.copy(items.len() * size_of::<Value>())?;
                let item = |item| self.copy(item).unwrap_or_default();
                Some(Cow::Owned(items.iter().map(item).collect()))
            }
            Expr::Object(fields) => {
                let field_size = |(name, _): &(String, _)| name.len() + 2 * size_of::<Value>();
                self.meter.copy(fields.iter().map(field_size).sum())?;
                let present = fields
                    .iter()
                    .filter_map(|(name, field)| Some((name.clone(), self.copy(field)?)));
                Some(Cow::Owned(present.collect()))
            }
            Expr::Compare(op, left, right) => {
                let left = self.evaluate(left)?;
                let right = self.evaluate(right)?;
                known(match op {
                    Comparison::Equal => equals(&left, &right, self.meter),
                    Comparison::NotEqual => equals(&left, &right, self.meter).map(|equal| !equal),
                    _ => order(&left, &right, self.meter).map(|order| op.holds(order)),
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
                        Bindings { variable: Some(&bound), ..self }.satisfies(condition)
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
                self.meter.spend(4)?;
                self.call(*function, values.collect::<Option<_>>()?)
            }
        }
    }

    /// AND is settled by a false operand and OR by a true one. Failing that, AND prefers MISSING
    /// to NULL, and OR the other way round.
    fn connective(self, operands: &'a [Expr], settled_by: bool) -> Evaluated<'a> {
        let mut missing = false;
        let mut null = false;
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

    fn call(self, function: Function, mut arguments: Vec<Cow<'a, Value>>) -> Evaluated<'a> {
        let meter = self.meter;
        let has = |items: &[Value], wanted| {
            items.iter().any(|item| equals(wanted, item, meter) == Some(true))
        };
        let values: Vec<&Value> = arguments.iter().map(AsRef::as_ref).collect();
        match (function, values.as_slice()) {
            (Function::Element, [_, index]) => {
                let Some(index) = value::approximate(index).filter(|n| n.fract() == 0.0) else {
                    return known(None::<bool>);
                };
                self.step(arguments.swap_remove(0), |array| {
                    let items = array.as_array()?;
                    let from_start = if index < 0.0 { index + items.len() as f64 } else { index };
                    items.get(usize::try_from(from_start as i64).ok()?)
                })
            }
            (Function::Between, [value, low, high]) => {
                let sides = order(value, low, meter).zip(order(value, high, meter));
                known(sides.map(|(l, h)| l.is_ge() && h.is_le()))
            }
            (Function::In, [wanted, Value::Array(items)]) => {
                let found = has(items, wanted);
                let is_open =
                    || !items.is_empty() && wanted.is_null() || items.iter().any(Value::is_null);
                known((found || !is_open()).then_some(found))
            }
            (Function::Like, [text, pattern]) => {
                let texts = value::text(text).zip(value::text(pattern));
                known(texts.and_then(|(text, pattern)| like::matches(text, pattern, meter)))
            }
            // Character by character, as Couchbase does: UPPER("ß") stays "ß".
            (Function::Lower, [text]) => self.map_chars(text, |c| c.to_lowercase().next()),
            (Function::Upper, [text]) => {
                self.map_chars(text, |c| Some(c.to_uppercase()).filter(|u| u.len() == 1)?.next())
            }
            (Function::ArrayLength, [Value::Array(items)]) => known(Some(items.len())),
            (Function::ArrayContains, [Value::Array(items), wanted]) if !wanted.is_null() => {
                known(Some(has(items, wanted)))
            }
            _ => known(None::<bool>),
        }
    }

    /// Text with each character replaced, where `replace` has a replacement.
    fn map_chars(self, text: &Value, replace: impl Fn(char) -> Option<char>) -> Evaluated<'static> {
        let Some(text) = value::text(text) else { return known(None::<bool>) };
        self.meter.spend(if text.is_ascii() { text.len() / 4 } else { text.len() / 2 })?;
        self.meter.copy(text.len())?;
        known(Some(text.chars().map(|c| replace(c).unwrap_or(c)).collect::<String>()))
    }

    /// Descends into a value without copying it, if it was borrowed.
    fn step(
        self,
        parent: Cow<'a, Value>,
        child: impl Fn(&Value) -> Option<&Value>,
    ) -> Evaluated<'a> {
        match parent {
            Cow::Borrowed(parent) => child(parent).map(Cow::Borrowed),
            Cow::Owned(parent) => {
                let child = child(&parent)?;
                self.meter.copy(value::size(child))?;
                Some(Cow::Owned(child.clone()))
            }
        }
    }
}

/// A value that is not MISSING; here `None` is NULL.
fn known(value: Option<impl Into<Value>>) -> Evaluated<'static> {
    Some(Cow::Owned(value.map_or(Value::Null, Into::into)))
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
