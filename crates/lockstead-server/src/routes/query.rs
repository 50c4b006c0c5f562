//! Queries.

use std::collections::HashMap;

use axum::{
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::TryStreamExt;
use lockstead::{
    Value, json,
    query::{self, Page, Parameters, Selection},
};
use lockstead_core::value;
use serde::Deserialize;
use utoipa::ToSchema;

use super::InService;
use crate::{
    access::Readable,
    app::App,
    extract::Body,
    memory::Memory,
    problem::{ApiResult, Problem},
};

const DEFAULT_ROWS: usize = 1000;
pub(super) const MAX_ROWS: usize = 10_000;
const MAX_BYTES: usize = 16 << 20;

/// How many copies of a query exist while it is bound, split and sent to the store.
const QUERY_COPIES: usize = 5;

/// The most that one byte of a statement takes once it is parsed, and the most bytes that are.
const BYTES_PER_STATEMENT_BYTE: usize = 64;
const MAX_STATEMENT_BYTES: usize = 1 << 20;

#[derive(serde::Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "reading a value through an untagged enum would copy it")]
pub(super) enum Arguments {
    Positional(Vec<Value>),
    Named(HashMap<String, Value>),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Statement {
    /// A SQL++ SELECT.
    #[schema(example = "SELECT name FROM beers WHERE abv > 6")]
    statement: String,
    /// A list for `$1`, `$2` and so on, or an object for `$name`.
    #[serde(default)]
    #[schema(value_type = Option<Arguments>)]
    parameters: Value,
    /// The most rows in the reply; 1,000 by default. A statement with LIMIT or OFFSET has one reply, of
    /// up to 10,000 rows.
    #[schema(minimum = 1, maximum = 10000)]
    page_size: Option<usize>,
    /// What the previous page ended with.
    cursor: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "the reply is put together from text")]
pub(super) struct Rows {
    /// Objects or, with RAW, any values.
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
    memory: Memory,
    Body(asked): Body<Statement>,
) -> ApiResult<Response> {
    let size = asked.page_size.unwrap_or(DEFAULT_ROWS);
    if !(1..=MAX_ROWS).contains(&size) {
        return Err(Problem::invalid(format!("a page has 1 to {MAX_ROWS} rows")));
    }
    let selection = match (reader, bind(&asked.statement, asked.parameters, &memory).await?) {
        (Readable::Own(service), query::Statement::Query(query)) => match &query.collection {
            Some(name) => app.collection(&service, name.as_str()).await?.select(query)?,
            None => service.select(query)?,
        },
        (Readable::Own(service), query::Statement::Mutation(mutation)) => {
            return Err(Problem::invalid(format!(
                "{} changes documents, and this route only reads; send it to /v1/{}/mutate",
                mutation.verb(),
                service.name()
            )));
        }
        (Readable::Public(view), statement) => view.statement(statement).await?,
    };
    let selection = selection.within(memory.account());
    let run = async {
        match asked.cursor.as_deref() {
            None if !selection.has_pages() => whole(&selection, &memory).await,
            cursor => Ok(selection.page_as_json(size, MAX_BYTES, cursor).await?),
        }
    };
    let too_long = |_| {
        Problem::invalid("the query ran for longer than a request may; narrow it, or add an index")
    };
    let page = tokio::time::timeout(app.limits.max_wait.max(app.limits.client_timeout), run)
        .await
        .map_err(too_long)??;
    reply(page, &memory).await
}

pub(super) async fn bind(
    statement: &str,
    parameters: Value,
    memory: &Memory,
) -> ApiResult<query::Statement> {
    let parameters = match parameters {
        Value::Null => Parameters::new(),
        Value::Array(values) => Parameters::positional(values),
        Value::Object(values) => {
            values.into_iter().fold(Parameters::new(), |all, (name, value)| all.with(&name, value))
        }
        _ => return Err(Problem::invalid("`parameters` is a list or an object")),
    };
    let statement_bytes = statement.len().min(MAX_STATEMENT_BYTES) * BYTES_PER_STATEMENT_BYTE;
    memory.hold(QUERY_COPIES * statement_bytes).await?;
    let mut query: query::Statement = statement.parse()?;

    // A parameter is copied for each use.
    let mut uses = HashMap::<String, usize>::new();
    query.parameter_uses().into_iter().for_each(|name| *uses.entry(name).or_default() += 1);
    let bytes =
        uses.iter().map(|(name, count)| count * parameters.get(name).map_or(0, value::size));
    memory.hold(QUERY_COPIES * bytes.sum::<usize>()).await?;
    Ok(query.bind(&parameters)?)
}

async fn whole(selection: &Selection, memory: &Memory) -> ApiResult<Page<String>> {
    let mut stream = selection.rows_as_json().await?;
    let mut rows = Vec::new();
    let mut held = memory.account().empty();
    while let Some(row) = stream.try_next().await? {
        if rows.len() == MAX_ROWS || held.bytes() > MAX_BYTES {
            return Err(Problem::invalid(format!(
                "a query with LIMIT or OFFSET returns at most {MAX_ROWS} rows and {} MiB; leave them out, and follow the cursor",
                MAX_BYTES >> 20
            )));
        }
        held.grow(row.len())?;
        rows.push(row);
    }
    Ok(Page { rows, next: None })
}

/// [`Rows`], from rows that are text already.
async fn reply(Page { rows, next }: Page<String>, memory: &Memory) -> ApiResult<Response> {
    memory.hold(3 * rows.iter().map(String::len).sum::<usize>()).await?;
    let body =
        ["{\"rows\":[", &rows.join(","), "],\"cursor\":", &json!(next).to_string(), "}"].concat();
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}
