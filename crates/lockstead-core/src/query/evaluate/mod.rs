//! The reference evaluator. Throughout, `None` stands for MISSING.

mod assign;
mod loops;
mod operators;

use std::borrow::Cow;

use serde_json::{Map, Value};

pub(super) use self::operators::from_start;
use super::{
    Case, Comparison, Expr, Function, OrderTerm, Projection, Test,
    compare::{equals, order},
    meter::{BYTES_PER_STEP, Meter},
};
use crate::{
    Document, Result, Revision,
    value::{self, arithmetic},
};

pub(super) type Evaluated<'a> = Option<Cow<'a, Value>>;

/// One document, as the expressions of a [bound](super::Query::bind) query see it. A clause that
/// takes more than 16 million steps on it is [`Invalid`](crate::ErrorKind::Invalid).
#[derive(Clone, Copy)]
pub struct Row<'a> {
    key: &'a Value,
    revision: Revision,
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
        let Document { key, revision, body } = document;
        Ok(Self { key: key.value(), revision: *revision, body: body.json()?, meter: None })
    }

    /// A row with these fields, and no key.
    pub(super) fn of_fields(body: &'a Value) -> Self {
        Self { key: &Value::Null, revision: Revision(0), body, meter: None }
    }

    /// The same row, with its clauses counted and limited by a meter.
    #[must_use]
    pub fn metered(self, meter: &'a Meter) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// The value of an expression that reads no document.
    pub(super) fn constant(expr: &Expr) -> Result<Option<Value>> {
        Self::constant_within(expr, &Meter::default())
    }

    pub(super) fn constant_within(expr: &Expr, meter: &Meter) -> Result<Option<Value>> {
        Row::of_fields(&Value::Null).metered(meter).within_limit(|scope| scope.copy(expr))
    }

    /// Whether a `WHERE` condition keeps the row.
    pub fn satisfies(self, condition: &Expr) -> Result<bool> {
        self.within_limit(|scope| scope.satisfies(condition))
    }

    /// The result that a projection makes of the row. MISSING values are left out.
    pub fn project(self, projection: &[Projection]) -> Result<Value> {
        self.within_limit(|scope| scope.project(projection))
    }

    /// The row's value for each term of an order.
    pub fn sort_values(self, order: &[OrderTerm]) -> Result<Vec<Option<Value>>> {
        self.within_limit(|scope| order.iter().map(|term| scope.copy(&term.expr)).collect())
    }

    /// Evaluates one clause.
    pub(super) fn within_limit<T>(self, clause: impl FnOnce(Bindings<'_>) -> T) -> Result<T> {
        let evaluate = |meter: &Meter| {
            meter.clause(|| clause(Bindings { row: &self, variables: None, meter }))
        };
        match self.meter {
            Some(meter) => evaluate(meter),
            None => evaluate(&Meter::default()),
        }
    }
}

/// What an expression can read.
#[derive(Clone, Copy)]
pub(super) struct Bindings<'a> {
    row: &'a Row<'a>,
    variables: Option<&'a Variables<'a>>,
    /// Once it says stop, everything is MISSING, which ends the evaluation quickly.
    pub meter: &'a Meter,
}

/// The variables of one loop, and those around it.
struct Variables<'a> {
    own: &'a [(&'a str, Option<&'a Value>)],
    outer: Option<&'a Variables<'a>>,
}

impl<'a> Bindings<'a> {
    fn spend_on(self, text: &str) -> Option<()> {
        self.meter.spend(1 + text.len() / BYTES_PER_STEP)
    }

    pub(super) fn copy(self, expr: &'a Expr) -> Option<Value> {
        match self.evaluate(expr)? {
            Cow::Borrowed(original) => self.meter.copy_of(original),
            Cow::Owned(value) => Some(value),
        }
    }

    pub(super) fn satisfies(self, condition: &'a Expr) -> bool {
        self.evaluate(condition).is_some_and(|value| is_true(&value))
    }

    pub(super) fn project(self, projection: &'a [Projection]) -> Value {
        let mut result = Map::new();
        for item in projection {
            match item {
                Projection::Named(name, expr) => {
                    self.meter.copy(name.len());
                    result.extend(self.shown(expr).map(|value| (name.clone(), value)));
                }
                Projection::Fields(expr) => {
                    let object = self.shown(expr).filter(|found| value::object(found).is_some());
                    if let Some(Value::Object(fields)) = object {
                        result.extend(fields);
                    }
                }
                Projection::Raw(expr) => return self.shown(expr).unwrap_or_default(),
            }
        }
        result.into()
    }

    /// A value as a row has it. As in Couchbase, a computed NaN or infinity is text.
    fn shown(self, expr: &'a Expr) -> Option<Value> {
        let value = self.copy(expr)?;
        let is_computed = matches!(
            expr,
            Expr::Literal(_) | Expr::Call(Function::Arithmetic(_) | Function::Named(_), _)
        );
        if is_computed && value.get("$numberDouble").is_some() {
            return arithmetic::spell_number(&value).map(Value::from);
        }
        Some(value::relaxed(value))
    }

    pub(super) fn evaluate(self, expr: &'a Expr) -> Evaluated<'a> {
        self.meter.spend(1)?;
        match expr {
            Expr::Missing | Expr::Parameter(_) | Expr::Now | Expr::Aggregate(..) => None,
            Expr::Literal(value) => Some(Cow::Borrowed(value)),
            Expr::Document => Some(Cow::Borrowed(self.row.body)),
            Expr::Key => Some(Cow::Borrowed(self.row.key)),
            Expr::Revision => {
                self.meter.copy(2 * size_of::<Value>())?;
                known(Some(self.row.revision.to_string()))
            }
            Expr::Variable(name) => std::iter::successors(self.variables, |frame| frame.outer)
                .flat_map(|frame| frame.own)
                .take_while(|_| self.spend_on(name).is_some())
                .find(|(own, _)| own == name)
                .and_then(|(_, value)| value.map(Cow::Borrowed)),
            Expr::Field(parent, name) => {
                self.spend_on(name)?;
                self.step(self.evaluate(parent)?, |v| value::field(v, name))
            }
            Expr::Array(items) => {
                self.meter.copy(items.len() * size_of::<Value>())?;
                let item = |item| self.copy(item).unwrap_or_default();
                Some(Cow::Owned(items.iter().map(item).collect()))
            }
            Expr::Object(fields) => self.object(fields),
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
            Expr::Case(case) => self.case(case),
            Expr::Loop(each) => self.run_loop(each),
            Expr::Call(function, arguments) => self.call(*function, arguments),
        }
    }

    /// A field without a name or a value is left out, and a name that is no text gives NULL.
    fn object(self, fields: &'a [(Expr, Expr)]) -> Evaluated<'a> {
        let mut object = Map::new();
        for (name, field) in fields {
            let Some(name) = self.evaluate(name).filter(|name| !name.is_null()) else { continue };
            let Some(name) = value::text(&name) else { return known(None::<bool>) };
            self.meter.copy(name.len() + 2 * size_of::<Value>())?;
            object.extend(self.copy(field).map(|field| (name.to_owned(), field)));
        }
        self.in_normal_form(object)
    }

    /// A new object, which may spell a BSON value such as a date. It is NULL if it misspells one.
    fn in_normal_form(self, fields: Map<String, Value>) -> Evaluated<'static> {
        let is_marked = fields.keys().any(|name| value::is_marker(name));
        let mut object = Value::Object(fields);
        if is_marked {
            self.meter.spend(32 + value::size(&object) / BYTES_PER_STEP)?;
            return known(value::normalize(&mut object).ok().map(|()| object));
        }
        Some(Cow::Owned(object))
    }

    fn case(self, case: &'a Case) -> Evaluated<'a> {
        let subject = case.subject.as_ref().map(|subject| self.evaluate(subject));
        let applies = |when| match &subject {
            None => self.satisfies(when),
            Some(subject) => {
                let both = subject.as_ref().zip(self.evaluate(when));
                both.and_then(|(a, b)| equals(a, &b, self.meter)) == Some(true)
            }
        };
        let arm = case.arms.iter().find(|(when, _)| applies(when));
        self.evaluate(arm.map_or(&case.otherwise, |(_, then)| then))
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

    /// Descends into a value without copying it, if it was borrowed.
    fn step(
        self,
        parent: Cow<'a, Value>,
        child: impl Fn(&Value) -> Option<&Value>,
    ) -> Evaluated<'a> {
        match parent {
            Cow::Borrowed(parent) => child(parent).map(Cow::Borrowed),
            Cow::Owned(parent) => self.meter.copy_of(child(&parent)?).map(Cow::Owned),
        }
    }
}

/// A value that is not MISSING; here `None` is NULL.
pub(super) fn known(value: Option<impl Into<Value>>) -> Evaluated<'static> {
    Some(Cow::Owned(value.map_or(Value::Null, Into::into)))
}

pub(super) fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) if fields.is_empty() => false,
        other => value::approximate(other).is_none_or(|n| n != 0.0 && !n.is_nan()),
    }
}
