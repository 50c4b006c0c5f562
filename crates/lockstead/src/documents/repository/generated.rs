//! What the macros' output calls. Not for direct use, and not stable.

use std::sync::OnceLock;

use lockstead_core::{
    Error, Result,
    query::{Expr, Parameters, Projection, Query, Statement, escape_like},
};
pub use lockstead_derive::implement_repository;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Document, Matches, Projected, Repository, Row};
pub use super::{
    shape::{ConstText, Field, Opaque, Probe, Shape},
    types::{Class, Classified, Different, FieldProbe, Holds, Role, Type},
};
use crate::documents::{json::exact, query::Mutator};

/// The statement of one method, parsed on first use.
#[derive(Debug)]
pub struct Prepared {
    text: &'static str,
    is_whole: bool,
    parsed: OnceLock<Result<Statement>>,
}

type Arguments<'a, const N: usize> = [(&'a str, Result<Value>); N];

impl Prepared {
    /// Unless `text` is a whole statement, it is what would follow `WHERE`, or empty for every document.
    pub const fn new(text: &'static str, is_whole: bool) -> Self {
        Self { text, is_whole, parsed: OnceLock::new() }
    }

    fn bound<T: Document, const N: usize>(
        &self,
        repository: &Repository<T>,
        arguments: Arguments<'_, N>,
    ) -> Result<Statement> {
        let parse = || match self.text {
            "" => Ok(Statement::Query(repository.query())),
            text if self.is_whole => text.parse(),
            text => Query::parse_condition(T::COLLECTION.parse()?, text).map(Statement::Query),
        };
        let statement = self.parsed.get_or_init(parse).clone()?;
        let mut parameters = Parameters::new();
        for (name, value) in arguments {
            parameters = parameters.with(name, value?);
        }
        statement.bind(&parameters)
    }

    /// The query for whole documents, with these values for its parameters.
    pub fn matches<R: Row, const N: usize>(
        &self,
        repository: &Repository<R::Document>,
        arguments: Arguments<'_, N>,
    ) -> Result<Matches<R>> {
        let query = self.bound(repository, arguments)?.try_into()?;
        let projection = vec![Projection::Fields(Expr::Document)];
        repository.select(Query { projection, ..query }).map(Matches::cast)
    }

    /// The same for any other query.
    pub fn projected<R: DeserializeOwned, const N: usize>(
        &self,
        repository: &Repository<impl Document>,
        arguments: Arguments<'_, N>,
    ) -> Result<Projected<R>> {
        repository.project(self.bound(repository, arguments)?.try_into()?)
    }

    /// The same for an `UPDATE` or a `DELETE`.
    pub fn mutator<const N: usize>(
        &self,
        repository: &Repository<impl Document>,
        arguments: Arguments<'_, N>,
    ) -> Result<Mutator> {
        repository.mutate(self.bound(repository, arguments)?.try_into()?)
    }
}

/// Runs a mutation, and reads the rows of its `RETURNING`.
pub async fn returned<R: DeserializeOwned>(mutator: Mutator) -> Result<Vec<R>> {
    let rows = mutator.all().await?;
    let read = rows.iter().map(super::projected::read).collect::<Result<_>>();
    read.map_err(|e| e.context(format_args!("the statement ran, on {} documents", rows.len())))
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
