//! Queries: SQL++ over one collection, with the same answer on every store.
//!
//! Write a statement for [`Service::query`](crate::Service::query), or build one from [`Collection::query`] and [`field`].

mod cursor;
mod evaluator;
mod execute;
mod explain;
mod page;
mod public;
mod sort;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
pub use lockstead_core::query::{
    Comparison, Expr, Function, OrderTerm, Parameters, Projection, Quantifier, Query, Test,
    escape_like, field, key,
};
use lockstead_core::{
    Document, Error, ErrorKind, MemoryAccount, Result,
    query::{Meter, Row},
};
use serde_json::Value;

use self::{cursor::RowFilter, evaluator::Evaluator};
pub use self::{explain::Explanation, page::Page, public::PublicView};
use super::Collection;

/// A query that is ready to run.
#[derive(Clone, Debug)]
pub struct Selection {
    collection: Collection,
    query: Arc<Query>,
    memory: MemoryAccount,
    /// Whether results are cut down to the collection's public fields.
    is_public: bool,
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
        if query.collection != *self.name() {
            return Err(Error::invalid(format!(
                "the query reads `{}`, not `{}`",
                query.collection,
                self.name()
            )));
        }
        let mut query =
            self.spec().tag.iter().fold(query, |query, tag| query.filter(tag.condition()));
        // Keys differ, so no later term could matter.
        if let Some(place) = query.order.iter().position(|term| term.expr == Expr::Key) {
            query.order.truncate(place + 1);
        }
        let query = query.bind(&Parameters::new())?;
        query.window()?;
        let memory = MemoryAccount::default();
        Ok(Selection { collection: self.clone(), query: query.into(), memory, is_public: false })
    }
}

impl Selection {
    /// Fails unless its collection exists; see [`Collection::require`].
    pub async fn require_collection(&self) -> Result<()> {
        self.collection.require().await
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

    /// Streams the result, one JSON object a row. Only a sort holds rows in memory.
    pub async fn rows(&self) -> Result<BoxStream<'static, Result<Value>>> {
        if self.query.is_count() {
            let (offset, limit) = self.query.window()?;
            let count = self.count().await?;
            let named = self.query.projection.iter().filter_map(|item| match item {
                Projection::Count(name) => Some((name.as_str(), count)),
                _ => None,
            });
            let row = (offset == 0 && limit != Some(0)).then(|| Ok(named.collect()));
            return Ok(stream::iter(row).boxed());
        }
        Ok(self.matches(self.query.window()?, None).await?.map(self.clone().into(), Self::project))
    }

    /// The same [rows](Self::rows) as JSON text, which takes far less memory.
    pub async fn rows_as_json(&self) -> Result<BoxStream<'static, Result<String>>> {
        if self.query.is_count() {
            return Ok(self.rows().await?.map_ok(|row| row.to_string()).boxed());
        }
        let cursor = self.matches(self.query.window()?, None).await?;
        Ok(cursor.map(self.clone().into(), Self::project_as_json))
    }

    /// The whole result.
    pub async fn all(&self) -> Result<Vec<Value>> {
        self.rows().await?.try_collect().await
    }

    /// Streams the documents behind the rows, whatever the query selects from them.
    pub async fn documents(&self) -> Result<BoxStream<'static, Result<Document>>> {
        let cursor = self.matches(self.query.window()?, None).await?;
        Ok(match self.is_public {
            true => cursor.map(self.clone().into(), Self::visible),
            false => cursor.documents(),
        })
    }

    /// Deletes the documents behind the rows, one by one, and returns how many it deleted. One that
    /// changes meanwhile is deleted only if it still matches.
    pub async fn delete(&self) -> Result<u64> {
        const AT_ONCE: usize = 16;
        if self.is_public {
            return Err(Error::new(ErrorKind::Denied, "a public view is read-only"));
        }
        let deletions =
            self.documents().await?.map_ok(|document| self.delete_while_matching(document));
        deletions
            .try_buffer_unordered(AT_ONCE)
            .try_fold(0, async |count, deleted| Ok(count + u64::from(deleted)))
            .await
    }

    async fn delete_while_matching(&self, mut document: Document) -> Result<bool> {
        const ATTEMPTS: usize = 32;
        for _ in 1..ATTEMPTS {
            match self.collection.delete_at(&document.key, document.revision).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                result => return result.map(|()| true),
            }
            let Some(current) = self.collection.get(&document.key).await? else { return Ok(false) };
            let row_filter =
                Arc::new(RowFilter { condition: self.query.filter.clone(), start: None });
            if !Evaluator::new(&self.memory).run(&row_filter, &current, RowFilter::passes).await? {
                return Ok(false);
            }
            document = current;
        }
        self.collection.delete_at(&document.key, document.revision).await.map(|()| true)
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
        public::pruned(document, &self.collection.spec().public)
    }
}
