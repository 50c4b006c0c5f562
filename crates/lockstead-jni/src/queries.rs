//! Queries. Their rows go to Java a chunk at a time.

use std::collections::HashMap;

use futures_util::{TryStreamExt, stream::BoxStream};
use lockstead::{
    Collection, Error, Result, Value,
    query::{Expr, Parameters, Projection, Query, Selection},
};
use lockstead_core::KEY_FIELD;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::{
    documents::fenced,
    handles::{self, Handle, Kept},
    leases::FenceRef,
    reply::Reply,
    stores::ServiceRef,
};

/// A chunk ends at either limit.
const CHUNK_ROWS: usize = 1000;
const CHUNK_BYTES: usize = 1 << 20;

/// A page ends with the row that takes it past this, since a reply is one Java array.
const PAGE_BYTES: usize = 256 << 20;

#[derive(Deserialize)]
pub(crate) struct Statement {
    pub service: ServiceRef,
    /// If given, `text` is only what would follow `WHERE`.
    collection: Option<String>,
    pub text: String,
    parameters: HashMap<String, Value>,
    fences: Vec<FenceRef>,
}

impl Statement {
    /// `with_key` adds the key to rows that are whole documents.
    fn select(mut self, with_key: bool) -> Result<Selection> {
        let query = match &self.collection {
            None => self.text.parse()?,
            Some(name) => {
                let mut query = Query::parse_condition(name.parse()?, &self.text)?;
                let key = Projection::Named(KEY_FIELD.to_owned(), Expr::Key);
                query.projection.extend(with_key.then_some(key));
                query
            }
        };
        let query = query.bind(&self.take_parameters())?;
        match query.collection {
            Some(_) => self.collection(&query)?.select(query),
            None => self.service.get()?.select(query),
        }
    }

    pub(crate) fn take_parameters(&mut self) -> Parameters {
        self.parameters.drain().fold(Parameters::new(), |all, (name, value)| all.with(&name, value))
    }

    /// The collection that a query names, with the fences.
    pub(crate) fn collection(&self, query: &Query) -> Result<Collection> {
        fenced(self.service.collection(query.require_collection()?.as_str())?, &self.fences)
    }
}

type Rows = BoxStream<'static, Result<String>>;

pub(crate) struct Cursor(Mutex<Rows>);

impl Kept for Cursor {
    fn gone() -> Error {
        handles::closed("the query")
    }
}

/// The next rows, and whether there may be more.
async fn next_chunk(rows: &mut Rows) -> Result<(Vec<String>, bool)> {
    let mut chunk = Vec::new();
    let mut bytes = 0;
    while chunk.len() < CHUNK_ROWS && bytes < CHUNK_BYTES {
        let Some(row) = rows.try_next().await? else { return Ok((chunk, false)) };
        bytes += row.len();
        chunk.push(row);
    }
    Ok((chunk, true))
}

pub(crate) fn and_rows(reply: Reply, rows: &[String]) -> Reply {
    rows.iter().fold(reply, |reply, row| reply.and_text(row))
}

/// Replies with the cursor for the rest, if there may be any, and then with some rows.
#[derive(Deserialize)]
pub(crate) struct FirstRows {
    statement: Statement,
    with_key: bool,
    only_one: bool,
}

impl FirstRows {
    pub(crate) async fn run(self) -> Result<Reply> {
        let store = self.statement.service.0;
        let selection = self.statement.select(self.with_key)?;
        let selection = if self.only_one { selection.at_most(1)? } else { selection };
        let mut rows = selection.rows_as_json().await?;
        let (chunk, has_more) = next_chunk(&mut rows).await?;
        let has_more = has_more && !self.only_one;
        let rest = has_more.then(|| Handle::new(Cursor(rows.into()), Some(store)));
        Ok(and_rows(Reply::of(rest)?, &chunk))
    }
}

#[derive(Deserialize)]
pub(crate) struct NextRows {
    cursor: Handle<Cursor>,
}

impl NextRows {
    pub(crate) async fn run(self) -> Result<Reply> {
        let cursor = self.cursor.get()?;
        let chunk = next_chunk(&mut *cursor.0.lock().await).await;
        let has_more = matches!(chunk, Ok((_, true)));
        if !has_more {
            let _ = self.cursor.take();
        }
        Ok(and_rows(Reply::of(has_more.then_some(self.cursor))?, &chunk?.0))
    }
}

#[derive(Deserialize)]
pub(crate) struct Page {
    statement: Statement,
    with_key: bool,
    size: i32,
    cursor: Option<String>,
}

impl Page {
    pub(crate) async fn run(self) -> Result<Reply> {
        let selection = self.statement.select(self.with_key)?;
        let size = usize::try_from(self.size).unwrap_or(0);
        let page = selection.page_as_json(size, PAGE_BYTES, self.cursor.as_deref()).await?;
        Ok(and_rows(Reply::of(page.next)?, &page.rows))
    }
}

#[derive(Deserialize)]
pub(crate) struct Count {
    statement: Statement,
}

impl Count {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.statement.select(false)?.count().await?)
    }
}

#[derive(Deserialize)]
pub(crate) struct DeleteMatches {
    statement: Statement,
}

impl DeleteMatches {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.statement.select(false)?.delete().await?)
    }
}
