//! The typed result of a query.

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, stream::BoxStream};
use lockstead_core::{Error, Result};

use super::{Document, Stored, codec};
use crate::documents::query::{Explanation, Page, Selection};

/// What a query can return for a document: its value, or a [`Stored`] one that can be saved.
pub trait Row: Sized + Send + 'static {
    /// The type of the document.
    type Document: Document;

    #[doc(hidden)]
    fn from_document(document: lockstead_core::Document) -> Result<Self>;
}

impl<T: Document> Row for T {
    type Document = T;

    fn from_document(document: lockstead_core::Document) -> Result<Self> {
        codec::decode(&document.key, &document.body)
    }
}

impl<T: Document> Row for Stored<T> {
    type Document = T;

    fn from_document(document: lockstead_core::Document) -> Result<Self> {
        Self::read(document)
    }
}

/// A typed query that is ready to run. Each method runs it afresh.
pub struct Matches<R> {
    selection: Selection,
    rows: PhantomData<fn() -> R>,
}

impl<R> std::fmt::Debug for Matches<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Matches").finish_non_exhaustive()
    }
}

impl<R> Clone for Matches<R> {
    fn clone(&self) -> Self {
        Self { selection: self.selection.clone(), rows: PhantomData }
    }
}

impl<R: Row> Matches<R> {
    pub(super) fn new(selection: Selection) -> Self {
        Self { selection, rows: PhantomData }
    }

    /// The same documents, in a form that can be [saved](super::Repository::save).
    pub fn stored(self) -> Matches<Stored<R::Document>> {
        self.cast()
    }

    pub(super) fn cast<S: Row<Document = R::Document>>(self) -> Matches<S> {
        Matches::new(self.selection)
    }

    /// Every row.
    pub async fn all(&self) -> Result<Vec<R>> {
        self.selection.all_documents().await?.into_iter().map(R::from_document).collect()
    }

    /// The first row.
    pub async fn first(&self) -> Result<Option<R>> {
        self.selection.at_most(1)?.all_documents().await?.pop().map(R::from_document).transpose()
    }

    /// The only row. Several are an [`Invalid`](crate::ErrorKind::Invalid) error.
    pub async fn one(&self) -> Result<Option<R>> {
        let mut documents = self.selection.at_most(2)?.all_documents().await?;
        if let [a, b] = documents.as_slice() {
            let name = R::Document::COLLECTION;
            let a = &a.key;
            let b = &b.key;
            return Err(Error::invalid(format!(
                "expected at most one match in `{name}`, but {a} and {b} both match; ask for the first, or for all"
            )));
        }
        documents.pop().map(R::from_document).transpose()
    }

    /// Whether there is any row.
    pub async fn exists(&self) -> Result<bool> {
        Ok(!self.selection.at_most(1)?.all_documents().await?.is_empty())
    }

    /// How many documents meet the condition, whatever the limit and offset.
    pub async fn count(&self) -> Result<u64> {
        self.selection.count().await
    }

    /// Up to `size` rows: the first ones, or those after the page that gave `cursor`.
    pub async fn page(&self, size: usize, cursor: Option<&str>) -> Result<Page<R>> {
        let row_of = |selection: &Selection, document: &_, meter: &_| {
            R::from_document(selection.visible(document, meter)?)
        };
        self.selection.page_of(size, cursor, row_of, |_| Ok(false)).await
    }

    /// Streams the rows. Only a sort holds them in memory.
    pub async fn stream(&self) -> Result<Rows<R>> {
        let documents = self.selection.documents().await?;
        Ok(Rows(documents.map(|document| R::from_document(document?)).boxed()))
    }

    /// Deletes the documents, and returns how many; see [`Selection::delete`].
    pub async fn delete(&self) -> Result<u64> {
        self.selection.delete().await
    }

    /// How the query would be answered now.
    pub async fn explain(&self) -> Result<Explanation> {
        self.selection.explain().await
    }
}

/// A stream of rows.
pub struct Rows<R>(pub(super) BoxStream<'static, Result<R>>);

impl<R> std::fmt::Debug for Rows<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rows").finish_non_exhaustive()
    }
}

impl<R> Rows<R> {
    /// The next row, or `None` at the end.
    pub async fn try_next(&mut self) -> Result<Option<R>> {
        self.0.next().await.transpose()
    }
}

impl<R> Stream for Rows<R> {
    type Item = Result<R>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        self.0.poll_next_unpin(context)
    }
}
