//! Queries: SQL++ over one collection, with the same answer on every store.
//!
//! Write a statement for [`Service::query`](crate::Service::query), or build one from [`Collection::query`] and [`field`].

mod cursor;
mod evaluator;
mod execute;
mod explain;
mod mutation;
mod page;
mod public;
mod reduce;
mod sort;

use std::{borrow::Cow, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
pub use lockstead_core::query::{
    Action, Aggregate, AggregateKind, Arithmetic, Assignment, Binding, Builtin, Case, Comparison,
    Expr, Function, Loop, LoopResult, Mutation, OrderTerm, Parameters, Projection, Quantifier,
    Query, Statement, Test, Unnest, escape_like, field, key,
};
use lockstead_core::{
    Document, Error, MemoryAccount, Result,
    query::{Meter, Reduction, Row},
};
use serde_json::Value;

pub(super) use self::evaluator::offload;
use self::reduce::Resume;
pub use self::{
    explain::Explanation,
    mutation::{MutationRun, Mutator, Progress},
    page::Page,
    public::PublicView,
};
use super::Collection;
use crate::storage::Storage;

/// A query that is ready to run. Each method runs it afresh.
#[derive(Clone)]
pub struct Selection {
    storage: Arc<Storage>,
    /// There is none without a `FROM`.
    collection: Option<Collection>,
    query: Arc<Query>,
    /// How its rows are made, unless each is simply a document.
    reduction: Option<Arc<Reduction>>,
    /// Whether the time has yet to be filled in.
    reads_clock: bool,
    memory: MemoryAccount,
    /// Whether results are cut down to the collection's public fields.
    is_public: bool,
}

impl std::fmt::Debug for Selection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Selection").field("collection", &self.collection).finish_non_exhaustive()
    }
}

fn parse_row(json: &str) -> Result<Value> {
    serde_json::from_str(json)
        .map_err(|e| Error::invalid(format!("query: a row cannot be read back: {e}")))
}

impl Collection {
    /// A query for every document, to be narrowed and passed to [`select`](Self::select).
    pub fn query(&self) -> Query {
        Query::from(self.name().clone())
    }

    /// The documents that meet a condition, in key order.
    pub fn find(&self, condition: Expr) -> Result<Selection> {
        self.select(self.query().filter(condition))
    }

    /// Checks a query against this collection.
    pub fn select(&self, query: Query) -> Result<Selection> {
        let named = query.require_collection()?;
        if named != self.name() {
            return Err(Error::invalid(format!(
                "the query reads `{named}`, not `{}`",
                self.name()
            )));
        }
        let query = self.spec().tag.iter().fold(query, |query, tag| query.filter(tag.condition()));
        Selection::new(&self.storage, Some(self.clone()), query)
    }
}

impl Selection {
    pub(crate) fn new(
        storage: &Arc<Storage>,
        collection: Option<Collection>,
        query: Query,
    ) -> Result<Self> {
        query.qualifier.iter().try_for_each(|qualifier| storage.check_qualifier(qualifier))?;
        let mut query = query.bind(&Parameters::new())?;
        query.window()?;
        let reduction = Reduction::of(&mut query)?.map(Arc::new);
        // Keys differ, so no later term could matter.
        if let Some(place) = query.order.iter().position(|term| term.expr == Expr::Key)
            && reduction.is_none()
        {
            query.order.truncate(place + 1);
        }
        Ok(Self {
            storage: Arc::clone(storage),
            collection,
            reads_clock: query.reads_clock(),
            query: query.into(),
            reduction,
            memory: MemoryAccount::default(),
            is_public: false,
        })
    }

    /// The query as it runs if it starts now.
    fn started(&self) -> Result<Cow<'_, Self>> {
        if !self.reads_clock {
            return Ok(Cow::Borrowed(self));
        }
        let mut query = Query::clone(&self.query).started_at(self.storage.wall_millis())?;
        let reduction = Reduction::of(&mut query)?.map(Arc::new);
        Ok(Cow::Owned(Self { query: query.into(), reduction, reads_clock: false, ..self.clone() }))
    }

    fn collection(&self) -> Result<&Collection> {
        self.collection.as_ref().ok_or_else(|| Error::invalid("the query has no FROM"))
    }

    /// Fails unless each row is one document.
    fn check_has_documents(&self) -> Result<()> {
        self.reduction.as_ref().map_or(Ok(()), |_| {
            Err(Error::invalid("the query's rows are not documents: it groups, unnests, has DISTINCT or has no FROM"))
        })
    }

    /// Fails unless its collection exists; see [`Collection::require`].
    pub async fn require_collection(&self) -> Result<()> {
        match &self.collection {
            Some(collection) => collection.require().await,
            None => Ok(()),
        }
    }

    /// The same query, which reserves the memory that it uses, and fails if that is refused.
    #[must_use]
    pub fn within(self, memory: MemoryAccount) -> Self {
        Self { memory, ..self }
    }

    /// The same query, cut off after `rows` rows unless its own limit is lower.
    pub fn at_most(&self, rows: u32) -> Result<Self> {
        let mut selection = self.clone();
        if self.query.window()?.1.is_none_or(|limit| limit > rows.into()) {
            selection.query = Query::clone(&self.query).limit(rows).into();
        }
        Ok(selection)
    }

    /// The documents behind the rows, all at once.
    pub(crate) async fn all_documents(&self) -> Result<Vec<Document>> {
        self.documents().await?.try_collect().await
    }

    /// Streams the result: a JSON object for each row, or with `RAW` any value. Only sorting, grouping
    /// and `DISTINCT` hold rows in memory.
    pub async fn rows(&self) -> Result<BoxStream<'static, Result<Value>>> {
        if self.reduction.is_some() {
            return Ok(self.rows_as_json().await?.map(|row| parse_row(&row?)).boxed());
        }
        let this = self.started()?.into_owned();
        Ok(this.matches(this.query.window()?, None).await?.map(this.into(), Self::project))
    }

    /// The same [rows](Self::rows) as JSON text, which takes far less memory.
    pub async fn rows_as_json(&self) -> Result<BoxStream<'static, Result<String>>> {
        let this = self.started()?.into_owned();
        let window = this.query.window()?;
        Ok(match &this.reduction {
            Some(plan) => {
                Box::pin(this.reduced(plan, window, Resume::default())).await?.into_json()
            }
            None => this.matches(window, None).await?.map(this.into(), Self::project_as_json),
        })
    }

    /// The whole result.
    pub async fn all(&self) -> Result<Vec<Value>> {
        self.rows().await?.try_collect().await
    }

    /// Streams the documents behind the rows, whatever the query selects from them.
    pub async fn documents(&self) -> Result<BoxStream<'static, Result<Document>>> {
        self.check_has_documents()?;
        let cursor = self.started()?.matches(self.query.window()?, None).await?;
        Ok(match self.is_public {
            true => cursor.map(self.clone().into(), Self::visible),
            false => cursor.documents(),
        })
    }

    /// Deletes the documents behind the rows, as a [`Mutator`] does, and returns how many it deleted.
    pub async fn delete(&self) -> Result<u64> {
        if self.is_public {
            return Err(public::read_only());
        }
        self.check_has_documents()?;
        let this = self.started()?.into_owned();
        let query = Query { projection: Vec::new(), ..Query::clone(&this.query) }.into();
        Ok(MutationRun::new(Self { query, ..this }, Action::Delete)?.finish().await?.changed)
    }

    fn project(&self, document: &Document, meter: &Meter) -> Result<Value> {
        let project = |document| Row::new(document)?.metered(meter).project(&self.query.projection);
        if self.is_public { project(&self.visible(document, meter)?) } else { project(document) }
    }

    fn project_as_json(&self, document: &Document, meter: &Meter) -> Result<String> {
        let row = self.project(document, meter)?;
        // The text grows by doubling.
        meter.reserve(lockstead_core::value::size(&row))?;
        Ok(row.to_string())
    }

    /// What the caller may see of a document.
    pub(crate) fn visible(&self, document: &Document, meter: &Meter) -> Result<Document> {
        if !self.is_public {
            return Ok(document.clone());
        }
        meter.reserve(lockstead_core::value::size(document.body.json()?))?;
        public::pruned(document, &self.collection()?.spec().public)
    }
}
