//! What the macros' output calls. Not for direct use, and not stable.

use std::sync::OnceLock;

use lockstead_core::{
    Error, Result,
    query::{Parameters, Query, escape_like},
};
pub use lockstead_derive::implement_repository;
use serde::Serialize;
use serde_json::Value;

use super::{Document, Matches, Repository, Row};
pub use super::{
    shape::{ConstText, Field, Opaque, Probe, Shape},
    types::{Class, Classified, Different, FieldProbe, Holds, Role, Type},
};
use crate::documents::json::exact;

/// The query of one method, parsed on first use.
#[derive(Debug)]
pub struct Prepared {
    condition: &'static str,
    parsed: OnceLock<Result<Query>>,
}

impl Prepared {
    /// `condition` is what would follow `WHERE`, or empty for every document.
    pub const fn new(condition: &'static str) -> Self {
        Self { condition, parsed: OnceLock::new() }
    }

    /// The query with these values for its parameters.
    pub fn bind<R: Row, const N: usize>(
        &self,
        repository: &Repository<R::Document>,
        arguments: [(&str, Result<Value>); N],
    ) -> Result<Matches<R>> {
        let parse = || match self.condition {
            "" => Ok(repository.query()),
            text => Query::parse_condition(R::Document::COLLECTION.parse()?, text),
        };
        let query = self.parsed.get_or_init(parse).clone()?;
        let mut parameters = Parameters::new();
        for (name, value) in arguments {
            parameters = parameters.with(name, value?);
        }
        repository.select(query.bind(&parameters)?).map(Matches::cast)
    }
}

/// The argument called `name`, as a value.
pub fn value<A: Serialize + ?Sized>(name: &str, argument: &A) -> Result<Value> {
    exact(argument).map_err(|e| e.context(format!("the argument `{name}`")))
}

/// A `LIKE` pattern for the argument's own text between two wildcards, which may be empty.
pub fn pattern<A: Serialize + ?Sized>(
    name: &str,
    argument: &A,
    around: [&str; 2],
) -> Result<Value> {
    Some(pattern_if_text(name, argument, around)?)
        .filter(Value::is_string)
        .ok_or_else(|| Error::invalid(format!("the argument `{name}` must be text")))
}

/// As [`pattern`], or null, which matches nothing, if the argument is not text.
pub fn pattern_if_text<A: Serialize + ?Sized>(
    name: &str,
    argument: &A,
    [before, after]: [&str; 2],
) -> Result<Value> {
    let pattern = |text| format!("{before}{}{after}", escape_like(text));
    Ok(value(name, argument)?.as_str().map(pattern).into())
}
