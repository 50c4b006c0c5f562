//! Paging by cursor. A cursor is a place in the order, so writes between pages shift no row.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use lockstead_core::{
    Error, IndexField, Key, Result,
    query::{Expr, PlacedRow},
    seam::{Position, Span, Subject},
    value,
};
use serde_json::{Value, json};

use super::{Selection, evaluator::Evaluation, parse_row, reduce::Resume, sort::position};

/// Some rows of a result.
#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    /// The rows.
    pub rows: Vec<T>,
    /// The cursor for the next page, unless this is the last.
    pub next: Option<String>,
}

fn foreign() -> Error {
    Error::invalid("the cursor is not from this query; start again without one")
}

impl Selection {
    /// The most rows on a page.
    pub const MAX_PAGE: usize = 100_000;

    /// Up to `size` rows: the first ones, or those after the page that gave `cursor`.
    pub async fn page(&self, size: usize, cursor: Option<&str>) -> Result<Page<Value>> {
        if self.reduction.is_none() {
            return self.page_of(size, cursor, Self::project, |_| Ok(false)).await;
        }
        let Page { rows, next } = self.page_as_json(size, usize::MAX, cursor).await?;
        Ok(Page { rows: rows.iter().map(|row| parse_row(row)).collect::<Result<_>>()?, next })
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
        match self.reduction {
            Some(_) => Box::pin(self.page_of_reduced(size, cursor, fills)).await,
            None => self.page_of(size, cursor, Self::project_as_json, fills).await,
        }
    }

    /// Whether it can be paged, which it cannot with a LIMIT or an OFFSET.
    pub fn has_pages(&self) -> bool {
        self.query.window() == Ok((0, None))
    }

    fn check_page(&self, size: usize) -> Result<()> {
        if !(1..=Self::MAX_PAGE).contains(&size) {
            return Err(Error::invalid(format!("a page has 1 to {} rows", Self::MAX_PAGE)));
        }
        if !self.has_pages() {
            return Err(Error::invalid("a query with LIMIT or OFFSET cannot be paged"));
        }
        Ok(())
    }

    async fn page_of_reduced(
        &self,
        size: usize,
        cursor: Option<&str>,
        mut fills: impl FnMut(&String) -> Result<bool>,
    ) -> Result<Page<String>> {
        self.check_page(size)?;
        let this = self.started()?;
        let plan = this.reduction.as_ref().ok_or_else(foreign)?;
        let after =
            cursor.map(|cursor| self.decode_resume(cursor).ok_or_else(foreign)).transpose()?;
        let mut result =
            this.reduced(plan, (0, Some(size as u64 + 1)), after.unwrap_or_default()).await?;
        let mut rows = Vec::new();
        while let Some(PlacedRow { place, json }) = result.next().await? {
            let is_full = fills(&json)? || rows.len() + 1 == size;
            rows.push(json);
            if is_full {
                let end = result.resume_after(place);
                return Ok(Page {
                    rows,
                    next: result.next().await?.map(|_| self.encode_resume(end)),
                });
            }
        }
        Ok(Page { rows, next: None })
    }

    fn encode_resume(&self, Resume { place, key }: Resume) -> String {
        let place = BASE64_URL_SAFE_NO_PAD.encode(place.unwrap_or_default());
        let key = Vec::from_iter(key.as_ref().map(Key::value));
        BASE64_URL_SAFE_NO_PAD.encode(json!([self.fingerprint(), place, key, "rows"]).to_string())
    }

    fn decode_resume(&self, cursor: &str) -> Option<Resume> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor.trim()).ok()?;
        let (fingerprint, place, mut key, _): (String, String, Vec<Value>, String) =
            serde_json::from_slice(&bytes).ok()?;
        let place = Some(BASE64_URL_SAFE_NO_PAD.decode(place).ok()?);
        let key = key.pop().map(Key::new).transpose().ok()?;
        (fingerprint == self.fingerprint()).then_some(Resume { place, key })
    }

    /// A page of what `row_of` makes of each document, which ends early with a row that `fills` it.
    pub(crate) async fn page_of<T: Send + 'static>(
        &self,
        size: usize,
        cursor: Option<&str>,
        row_of: Evaluation<Self, T>,
        mut fills: impl FnMut(&T) -> Result<bool>,
    ) -> Result<Page<T>> {
        self.check_page(size)?;
        self.check_has_documents()?;
        let after = cursor.map(|cursor| self.decode(cursor).ok_or_else(foreign)).transpose()?;
        let selection = Arc::new(self.started()?.into_owned());
        let mut matches = selection.matches((0, Some(size as u64 + 1)), after).await?;
        let mut rows = Vec::new();
        while let Some(document) = matches.next().await? {
            let row = matches.evaluate(&selection, &document, row_of).await?;
            let is_full = fills(&row)? || rows.len() + 1 == size;
            rows.push(row);
            if is_full {
                let end = matches.evaluate(&selection.query, &document, position).await?;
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
        let mut identity =
            vec![json!(self.storage.namespace()), json!(self.query.collection), json!(order)];
        identity.extend(self.query.group_by.iter().map(|term| json!(term.to_string())));
        let identity = Value::from(identity);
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
