//! Paging by cursor. A cursor is a place in the order, so writes between pages shift no row.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use lockstead_core::{
    Error, IndexField, Key, Result,
    query::Expr,
    seam::{Position, Span, Subject},
    value,
};
use serde_json::{Value, json};

use super::{Selection, evaluator::Evaluation, sort::position};

/// Some rows of a result.
#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    /// The rows.
    pub rows: Vec<T>,
    /// The cursor for the next page, unless this is the last.
    pub next: Option<String>,
}

impl Selection {
    /// The most rows on a page.
    pub const MAX_PAGE: usize = 100_000;

    /// Up to `size` rows: the first ones, or those after the page that gave `cursor`.
    pub async fn page(&self, size: usize, cursor: Option<&str>) -> Result<Page<Value>> {
        self.page_of(size, cursor, Self::project, |_| Ok(false)).await
    }

    /// A [page](Self::page) of JSON text, which also ends with the row that takes it past `bytes`.
    pub async fn page_as_json(
        &self,
        size: usize,
        bytes: usize,
        cursor: Option<&str>,
    ) -> Result<Page<String>> {
        // Rows, not documents: a row can be far larger, and a document's size may be internal.
        let mut held = self.memory.empty();
        let fills = |row: &String| held.grow(row.len()).map(|()| held.bytes() >= bytes);
        self.page_of(size, cursor, Self::project_as_json, fills).await
    }

    /// Whether it can be paged, which it cannot with a LIMIT, an OFFSET or a count.
    pub fn has_pages(&self) -> bool {
        !self.query.is_count() && self.query.window() == Ok((0, None))
    }

    /// A page of what `row_of` makes of each document, which ends early with a row that `fills` it.
    pub(crate) async fn page_of<T: Send + 'static>(
        &self,
        size: usize,
        cursor: Option<&str>,
        row_of: Evaluation<Self, T>,
        mut fills: impl FnMut(&T) -> Result<bool>,
    ) -> Result<Page<T>> {
        if !(1..=Self::MAX_PAGE).contains(&size) {
            return Err(Error::invalid(format!("a page has 1 to {} rows", Self::MAX_PAGE)));
        }
        if !self.has_pages() {
            return Err(Error::invalid("a query with LIMIT, OFFSET or COUNT(*) cannot be paged"));
        }
        let foreign =
            || Error::invalid("the cursor is not from this query; start again without one");
        let after = cursor.map(|cursor| self.decode(cursor).ok_or_else(foreign)).transpose()?;
        let mut matches = self.matches((0, Some(size as u64 + 1)), after).await?;
        let selection = Arc::new(self.clone());
        let mut rows = Vec::new();
        while let Some(document) = matches.next().await? {
            let row = matches.evaluate(&selection, &document, row_of).await?;
            let is_full = fills(&row)? || rows.len() + 1 == size;
            rows.push(row);
            if is_full {
                let end = matches.evaluate(&self.query, &document, position).await?;
                drop(document);
                let next = matches.next().await?.map(|_| self.encode(end));
                return Ok(Page { rows, next });
            }
        }
        Ok(Page { rows, next: None })
    }

    /// Tells apart cursors that would mean different places.
    fn fingerprint(&self) -> String {
        let order: Vec<_> = self.query.order.iter().map(ToString::to_string).collect();
        let identity = json!([self.collection.storage.namespace(), self.query.collection, order]);
        format!("{:.12}", blake3::hash(identity.to_string().as_bytes()).to_hex())
    }

    fn encode(&self, Position { values, key }: Position) -> String {
        // An array of none or one, because JSON's null is a value here.
        let values: Vec<Vec<_>> = values.into_iter().map(Vec::from_iter).collect();
        BASE64_URL_SAFE_NO_PAD.encode(json!([self.fingerprint(), key.value(), values]).to_string())
    }

    fn decode(&self, cursor: &str) -> Option<Position> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor.trim()).ok()?;
        let (fingerprint, key, values): (String, Value, Vec<Vec<Value>>) =
            serde_json::from_slice(&bytes).ok()?;
        let mut values: Vec<_> = values.into_iter().map(|mut value| value.pop()).collect();
        values.iter_mut().flatten().try_for_each(value::normalize).ok()?;
        // A store skips straight to the place, and takes the values that the filter fixes as read.
        let (scan, _) = self.scan((0, None), None);
        for (term, value) in scan.order.iter().flatten().zip(&values) {
            if let Some([fixed @ (Span::Point(_) | Span::Missing)]) =
                scan.spans_of(&Subject::Field(IndexField::Value(term.path.clone())))
            {
                fixed.contains(value.as_ref()).then_some(())?;
            }
        }
        let terms = self.query.order.iter().filter(|term| term.expr != Expr::Key).count();
        (fingerprint == self.fingerprint() && values.len() == terms)
            .then_some(Position { values, key: Key::new(key).ok()? })
    }
}
