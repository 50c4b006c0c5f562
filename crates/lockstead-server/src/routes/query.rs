//! Queries.

use std::collections::BTreeMap;

use axum::{Json, extract::State};
use futures_util::TryStreamExt;
use lockstead::{
    Value,
    query::{Parameters, Query, Selection},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::InService;
use crate::{
    access::Readable,
    app::App,
    extract::Body,
    problem::{Problem, Reply},
};

const DEFAULT_ROWS: usize = 1000;
const MAX_ROWS: usize = 10_000;
const MAX_BYTES: usize = 16 << 20;

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Arguments {
    Positional(Vec<Value>),
    Named(BTreeMap<String, Value>),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Statement {
    /// A SQL++ SELECT.
    #[schema(example = "SELECT name FROM beers WHERE abv > 6")]
    statement: String,
    /// A list for `$1`, `$2` and so on, or an object for `$name`.
    parameters: Option<Arguments>,
    /// The most rows in the reply; 1,000 by default. A statement with LIMIT or OFFSET has one reply, of
    /// up to 10,000 rows.
    #[schema(minimum = 1, maximum = 10000)]
    page_size: Option<usize>,
    /// What the previous page ended with.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Rows {
    #[schema(value_type = Vec<Object>)]
    rows: Vec<Value>,
    /// Send it with the same statement for the next page. It is null on the last.
    cursor: Option<String>,
}

/// Run a query. Another service may name only public fields.
#[utoipa::path(
    post, path = "/v1/{service}/query", tag = "documents", params(InService), request_body = Statement,
    responses((status = 200, description = "A page of rows", body = Rows))
)]
pub(super) async fn query(
    reader: Readable,
    State(app): State<App>,
    Body(asked): Body<Statement>,
) -> Reply<Json<Rows>> {
    let parameters = match asked.parameters {
        None => Parameters::new(),
        Some(Arguments::Positional(values)) => Parameters::positional(values),
        Some(Arguments::Named(values)) => {
            values.into_iter().fold(Parameters::new(), |all, (name, value)| all.with(&name, value))
        }
    };
    let query = asked.statement.parse::<Query>()?.bind(&parameters)?;
    let selection = match reader {
        Readable::Own(service) => {
            app.collection(&service, query.collection.as_str()).await?.select(query)?
        }
        Readable::Public(view) => view.select(query).await?,
    };
    let size = asked.page_size.unwrap_or(DEFAULT_ROWS);
    if !(1..=MAX_ROWS).contains(&size) {
        return Err(Problem::invalid(format!("a page has 1 to {MAX_ROWS} rows")));
    }
    if !selection.has_pages() && asked.cursor.is_none() {
        return Ok(Json(Rows { rows: whole(&selection).await?, cursor: None }));
    }
    let page = selection.page_within(size, MAX_BYTES, asked.cursor.as_deref()).await?;
    Ok(Json(Rows { rows: page.rows, cursor: page.next }))
}

async fn whole(selection: &Selection) -> Reply<Vec<Value>> {
    let (mut stream, mut rows, mut bytes) = (selection.rows().await?, Vec::new(), 0);
    while let Some(row) = stream.try_next().await? {
        if rows.len() == MAX_ROWS || bytes > MAX_BYTES {
            return Err(Problem::invalid(format!(
                "a query with LIMIT or OFFSET returns at most {MAX_ROWS} rows and {} MiB; leave them out, and follow the cursor",
                MAX_BYTES >> 20
            )));
        }
        bytes += row.to_string().len();
        rows.push(row);
    }
    Ok(rows)
}
