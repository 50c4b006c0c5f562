//! `UPDATE` and `DELETE`.

use axum::{
    body,
    extract::State,
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt, stream};
use lockstead::{
    Error, Value, json,
    query::{Mutation, MutationRun, Mutator, Progress},
};
use serde::Deserialize;
use utoipa::ToSchema;

use super::{
    InService,
    conditions::Fences,
    query::{Arguments, MAX_ROWS, bind},
};
use crate::{
    access::Own,
    app::App,
    extract::Body,
    memory::Memory,
    problem::{ApiResult, Problem},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MutationRequest {
    /// A SQL++ UPDATE or DELETE.
    #[schema(example = "UPDATE beers SET strong = TRUE WHERE abv > 6")]
    statement: String,
    /// A list for `$1`, `$2` and so on, or an object for `$name`.
    #[serde(default)]
    #[schema(value_type = Option<Arguments>)]
    parameters: Value,
    /// Whether the reply is JSON lines, one for each step, with the counts so far and that step's
    /// rows. The last line has `"done": true`, or a `problem`.
    #[serde(default)]
    stream: bool,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "the reply is put together from text")]
pub(super) struct Mutated {
    /// The documents that were updated or deleted.
    changed: u64,
    /// Those, and the matches that needed no change.
    matched: u64,
    /// The rows of RETURNING.
    rows: Vec<Value>,
}

/// Change each document that matches, atomically and at most once. If it stops early, the problem
/// says how many it had `changed`.
#[utoipa::path(
    post, path = "/v1/{service}/mutate", tag = "documents", params(InService, Fences),
    request_body = MutationRequest,
    responses((status = 200, description = "What it changed", content(
        (Mutated = "application/json"), (String = "application/x-ndjson")
    )))
)]
pub(super) async fn mutate(
    Own(service): Own,
    State(app): State<App>,
    headers: HeaderMap,
    memory: Memory,
    Body(asked): Body<MutationRequest>,
) -> ApiResult<Response> {
    let fences = Fences::of(&headers)?.all;
    let mutation: Mutation = bind(&asked.statement, asked.parameters, &memory).await?.try_into()?;
    let has_rows = !mutation.query.projection.is_empty();
    let collection =
        app.collection(&service, mutation.query.require_collection()?.as_str()).await?;
    let mutator =
        fences.iter().fold(collection.mutate(mutation)?, Mutator::fenced).within(memory.account());
    // A replica would otherwise report that nothing matched.
    super::primary::check(&app).await?;
    if asked.stream {
        let lines = body::Body::from_stream(lines(app, mutator.start()?).map(Ok::<_, Error>));
        return Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], lines).into_response());
    }
    // Beforehand, since rows that could not be sent would be lost.
    if has_rows && mutator.count().await? > MAX_ROWS as u64 {
        return Err(Problem::invalid(format!(
            "RETURNING would give over {MAX_ROWS} rows, so nothing was changed; send `\"stream\": true`, or add a LIMIT"
        )));
    }
    let mut run = mutator.start()?;
    let mut rows = Vec::new();
    let mut held = memory.account().empty();
    while let Some(more) = step(&app, &mut run).await? {
        let bytes = more.iter().map(String::len).sum::<usize>();
        held.grow(3 * bytes).map_err(|cause| problem(&run, run.stopped_by(cause)))?;
        rows.extend(more);
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], report(run.progress(), &rows, ""))
        .into_response())
}

async fn step(app: &App, run: &mut MutationRun) -> ApiResult<Option<Vec<String>>> {
    let is_draining = *app.is_draining.borrow();
    let rows = match is_draining {
        true => Err(run.stopped_by(Error::unavailable("this server is stopping"))),
        false => run.next().await,
    };
    rows.map_err(|error| problem(run, error))
}

fn problem(run: &MutationRun, error: Error) -> Problem {
    Problem::from(error).after_changing(run.progress().changed)
}

/// [`Mutated`], from rows that are text already. `more` is any further fields, each after a comma.
fn report(Progress { changed, matched, .. }: Progress, rows: &[String], more: &str) -> String {
    format!("{{\"changed\":{changed},\"matched\":{matched},\"rows\":[{}]{more}}}\n", rows.join(","))
}

/// It takes a step only when the client has read the last.
fn lines(app: App, run: MutationRun) -> impl Stream<Item = String> {
    stream::unfold(Some(Box::new((app, run))), async |state| {
        let mut state = state?;
        let (app, run) = &mut *state;
        let ending = match step(app, run).await {
            Ok(Some(rows)) => return Some((report(run.progress(), &rows, ""), Some(state))),
            Ok(None) => ",\"done\":true".to_owned(),
            Err(problem) => format!(",\"problem\":{}", json!(problem)),
        };
        Some((report(run.progress(), &[], &ending), None))
    })
}
