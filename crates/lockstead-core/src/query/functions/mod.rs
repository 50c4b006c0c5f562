//! The functions that are called by name. [`table`] lists them, and the other files implement them.

mod arrays;
mod choices;
mod dates;
mod regex;
mod table;
mod text;
mod types;

use std::{fmt, ops::RangeInclusive};

use serde_json::Value;

pub(super) use self::text::concatenate;
use super::{
    Expr, Function,
    evaluate::{Evaluated, known},
    meter::{BYTES_PER_STEP, Meter},
};
use crate::{
    Result,
    value::{self, arithmetic},
};

/// A function of SQL++.
pub struct Builtin {
    /// How it is called, such as `SUBSTR(text, start [, length])`.
    signature: &'static str,
    /// Its other names, with spaces between.
    aliases: &'static str,
    arity: RangeInclusive<usize>,
    body: Body,
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the manual from it"))]
    manual: Manual,
}

/// What a function does, then arguments for an example, then the example's result.
type Manual = [&'static str; 3];

enum Body {
    /// Gives MISSING if any argument is. Otherwise this is called, and its `None` is NULL.
    Strict(fn(Arguments<'_>) -> Option<Value>),
    /// Sees MISSING arguments too, and may give one back.
    Lenient(for<'a> fn(Vec<Evaluated<'a>>, &Meter) -> Evaluated<'a>),
    /// The parser turns it into [`Expr::Now`].
    Clock,
}

impl fmt::Debug for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl PartialEq for Builtin {
    fn eq(&self, other: &Self) -> bool {
        self.signature == other.signature
    }
}

impl Eq for Builtin {}

impl Builtin {
    /// Its first name, in capitals.
    pub fn name(&self) -> &'static str {
        self.signature.split_once('(').map_or(self.signature, |(name, _)| name)
    }

    pub(super) fn all() -> impl Iterator<Item = &'static Self> {
        table::SECTIONS.iter().flat_map(|(_, functions)| *functions)
    }

    /// The function with a name or an alias, in capitals.
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        Self::all()
            .find(|own| own.name() == name || own.aliases.split(' ').any(|alias| alias == name))
    }

    /// What to say if it cannot take so many arguments.
    pub(super) fn arity_fault(&self, arguments: usize) -> Option<String> {
        let noun = if arguments == 1 { "argument" } else { "arguments" };
        (!self.arity.contains(&arguments)).then(|| {
            format!("{} cannot take {arguments} {noun}; write {}", self.name(), self.signature)
        })
    }

    /// Refuses a literal pattern or format that it could not use.
    pub(super) fn check(&self, arguments: &[Expr]) -> Result<()> {
        let Some(Expr::Literal(Value::String(second))) = arguments.get(1) else { return Ok(()) };
        match self.name() {
            "REGEXP_LIKE" => regex::check(second, regex::Extent::Whole),
            "REGEXP_CONTAINS" => regex::check(second, regex::Extent::Part),
            "MILLIS_TO_UTC" => dates::check_format(second),
            _ => Ok(()),
        }
    }

    pub(super) fn apply<'a>(&self, arguments: Vec<Evaluated<'a>>, meter: &Meter) -> Evaluated<'a> {
        match self.body {
            Body::Strict(body) => {
                let values: Vec<_> =
                    arguments.iter().map(Option::as_deref).collect::<Option<_>>()?;
                known(body(Arguments { values: &values, meter }))
            }
            Body::Lenient(body) => body(arguments, meter),
            Body::Clock => None,
        }
    }
}

impl Expr {
    /// A call of a function that is in the table.
    pub(super) fn call(name: &str, arguments: Vec<Self>) -> Self {
        Builtin::named(name)
            .map_or(Self::Missing, |own| Self::Call(Function::Named(own), arguments))
    }
}

/// The arguments of one call. Each method gives `None` if an argument is of the wrong type, or if
/// the meter says stop.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a> {
    pub values: &'a [&'a Value],
    pub meter: &'a Meter,
}

impl<'a> Arguments<'a> {
    fn value(self, place: usize) -> Option<&'a Value> {
        self.values.get(place).copied()
    }

    /// Text, with the work of reading it through counted.
    fn text(self, place: usize) -> Option<&'a str> {
        let text = value::text(self.value(place)?)?;
        self.meter.spend(text.len() / BYTES_PER_STEP).map(|()| text)
    }

    fn array(self, place: usize) -> Option<&'a [Value]> {
        self.value(place)?.as_array().map(Vec::as_slice)
    }

    /// A value, with the work of computing with it counted.
    pub(super) fn number(self, place: usize) -> Option<&'a Value> {
        let number = self.value(place)?;
        self.meter.spend(4 * arithmetic::extra_digits(number)).map(|()| number)
    }

    /// A whole number, or `default` if there is no such argument.
    fn whole_or(self, place: usize, default: i64) -> Option<i64> {
        self.value(place).map_or(Some(default), value::whole)
    }

    /// New text, with its copy counted.
    fn new_text(self, text: &str) -> Option<Value> {
        self.meter.copy(size_of::<Value>() + text.len()).map(|()| text.into())
    }

    /// A new array, with its copies counted.
    pub(super) fn copies<'v>(self, items: impl IntoIterator<Item = &'v Value>) -> Option<Value> {
        items.into_iter().map(|item| self.meter.copy_of(item)).collect()
    }
}
