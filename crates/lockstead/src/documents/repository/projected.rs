//! The typed result of a query whose rows are not whole documents.

use std::marker::PhantomData;

use futures_util::StreamExt;
use lockstead_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Rows;
use crate::documents::query::{Page, Selection};

/// A projection or an aggregate that is ready to run. Each method runs it afresh.
///
/// A row is read into `R` as the object that it is. If that fails and it has one result, as the row
/// of `SELECT SUM(size)` has, that result is read.
pub struct Projected<R> {
    selection: Selection,
    rows: PhantomData<fn() -> R>,
}

impl<R> std::fmt::Debug for Projected<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Projected").finish_non_exhaustive()
    }
}

pub(super) fn read<R: DeserializeOwned>(row: &Value) -> Result<R> {
    R::deserialize(row).or_else(|cause| {
        let only = row.as_object().filter(|results| results.len() <= 1);
        let only = only.map(|results| results.values().next().unwrap_or(&Value::Null));
        only.and_then(|only| R::deserialize(only).ok()).ok_or_else(|| {
            let advice = match only {
                Some(Value::Null) => {
                    "; its result is null or missing, so return an Option or use IFMISSINGORNULL"
                }
                _ => "",
            };
            Error::invalid(format!("a row does not fit its type: {cause}{advice}"))
        })
    })
}

impl<R: DeserializeOwned> Projected<R> {
    pub(super) fn new(selection: Selection) -> Self {
        Self { selection, rows: PhantomData }
    }

    /// Every row.
    pub async fn all(&self) -> Result<Vec<R>> {
        self.selection.all().await?.iter().map(read).collect()
    }

    /// The only row, unless there is none or its one result is null. Several are an
    /// [`Invalid`](crate::ErrorKind::Invalid) error.
    pub async fn one(&self) -> Result<Option<R>> {
        let Some(row) = self.only_row().await? else { return Ok(None) };
        read(&row)
    }

    /// The only row. No row is a [`NotFound`](crate::ErrorKind::NotFound) error.
    pub async fn single(&self) -> Result<R> {
        let absent = || Error::new(lockstead_core::ErrorKind::NotFound, "the query gave no row");
        read(&self.only_row().await?.ok_or_else(absent)?)
    }

    async fn only_row(&self) -> Result<Option<Value>> {
        let mut rows = self.selection.at_most(2)?.all().await?;
        if rows.len() > 1 {
            return Err(Error::invalid("expected at most one row, but there are several"));
        }
        Ok(rows.pop())
    }

    /// Up to `size` rows: the first ones, or those after the page that gave `cursor`.
    pub async fn page(&self, size: usize, cursor: Option<&str>) -> Result<Page<R>> {
        let Page { rows, next } = self.selection.page(size, cursor).await?;
        Ok(Page { rows: rows.iter().map(read).collect::<Result<_>>()?, next })
    }

    /// Streams the rows.
    pub async fn stream(&self) -> Result<Rows<R>>
    where
        R: 'static,
    {
        Ok(Rows(self.selection.rows().await?.map(|row| read(&row?)).boxed()))
    }
}
