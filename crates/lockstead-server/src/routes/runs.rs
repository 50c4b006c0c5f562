//! Runs of workflows.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt};
use lockstead::{
    Value,
    workflow::{Graph, Run, RunFilter, RunState, RunStatus, parse_time},
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{InService, Named, Wait};
use crate::{
    access::Own,
    app::App,
    extract::{Body, Path, Query},
    memory::Memory,
    problem::ApiResult,
};

const PAGE: usize = 100;

#[derive(Serialize, ToSchema)]
pub(super) struct Submitted {
    id: String,
}

impl Submitted {
    pub(super) fn of(run: &Run) -> Json<Self> {
        Json(Self { id: run.id().to_owned() })
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct RunWithResults {
    #[serde(flatten)]
    status: RunStatus,
    /// The result of each task that has one.
    results: BTreeMap<String, Value>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    /// Only the runs in this state.
    #[param(inline)]
    state: Option<RunState>,
    /// Only those that ended at this time or later.
    #[param(format = DateTime)]
    ended_since: Option<String>,
    /// Only those that ended before this time.
    #[param(format = DateTime)]
    ended_before: Option<String>,
    /// The most runs in a page; 100 by default.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// What the previous page ended with.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Runs {
    runs: Vec<RunStatus>,
    /// It is null on the last page.
    cursor: Option<String>,
}

/// Start a run under a new id.
#[utoipa::path(
    post, path = "/v1/{service}/runs", tag = "workflows", params(InService), request_body = Graph,
    responses((status = 200, description = "Started", body = Submitted))
)]
pub(super) async fn submit(
    Own(service): Own,
    Body(graph): Body<Graph>,
) -> ApiResult<Json<Submitted>> {
    Ok(Submitted::of(&service.workflows().submit(&graph).await?))
}

/// Start a run under this id, unless it has been started.
#[utoipa::path(
    put, path = "/v1/{service}/runs/{name}", tag = "workflows", params(InService, Named), request_body = Graph,
    responses((status = 200, description = "Started, now or earlier", body = Submitted))
)]
pub(super) async fn submit_as(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
    Body(graph): Body<Graph>,
) -> ApiResult<Json<Submitted>> {
    Ok(Submitted::of(&service.workflows().submit_as(name, &graph).await?))
}

/// List runs: the newest first if there is a filter or a limit, and otherwise in the order of their ids.
#[utoipa::path(
    get, path = "/v1/{service}/runs", tag = "workflows", params(InService, Listing),
    responses((status = 200, description = "A page of runs", body = Runs))
)]
pub(super) async fn list_runs(
    Own(service): Own,
    Query(Listing { state, ended_since, ended_before, limit, cursor }): Query<Listing>,
) -> ApiResult<Json<Runs>> {
    if state.is_some() || ended_since.is_some() || ended_before.is_some() || limit.is_some() {
        // The plus of an offset that was not escaped arrives as a space.
        let time =
            |text: Option<String>| text.map(|text| parse_time(&text.replace(' ', "+"))).transpose();
        let filter =
            RunFilter { state, ended_since: time(ended_since)?, ended_before: time(ended_before)? };
        let page =
            service.workflows().page(&filter, limit.unwrap_or(PAGE), cursor.as_deref()).await?;
        return Ok(Json(Runs { runs: page.runs, cursor: page.cursor }));
    }
    let runs: Vec<_> = service.workflows().list(cursor.as_deref()).take(PAGE).try_collect().await?;
    Ok(Json(Runs { cursor: runs.get(PAGE - 1).map(|last| last.id.clone()), runs }))
}

/// Show a run: now, or once it has ended.
#[utoipa::path(
    get, path = "/v1/{service}/runs/{name}", tag = "workflows", params(InService, Named, Wait),
    responses((status = 200, description = "The run", body = RunWithResults))
)]
pub(super) async fn get_run(
    Own(service): Own,
    State(app): State<App>,
    Path(Named { name }): Path<Named>,
    Query(Wait { wait_ms }): Query<Wait>,
    memory: Memory,
) -> ApiResult<Response> {
    let run = service.workflows().run(name);
    let wait = app.wait(wait_ms);
    let status = match if wait.is_zero() { None } else { app.up_to(wait, run.wait()).await? } {
        Some(ended) => ended?,
        None => run.status().await?,
    };
    let mut held = memory.account().empty();
    let results = match status.state {
        RunState::Damaged => BTreeMap::new(),
        _ => run.results_within(&mut held).await?,
    };
    Ok(Json(RunWithResults { status, results }).into_response())
}

/// Remove a run that has ended.
#[utoipa::path(
    delete, path = "/v1/{service}/runs/{name}", tag = "workflows", params(InService, Named),
    responses((status = 204, description = "Removed"))
)]
pub(super) async fn remove_run(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<StatusCode> {
    Ok(service.workflows().run(name).remove().await.map(|()| StatusCode::NO_CONTENT)?)
}

/// End a run and its sub-runs.
#[utoipa::path(
    post, path = "/v1/{service}/runs/{name}/cancel", tag = "workflows", params(InService, Named),
    responses((status = 204, description = "It has ended"))
)]
pub(super) async fn cancel(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<StatusCode> {
    Ok(service.workflows().run(name).cancel().await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Give new attempts to the tasks that kept a run from succeeding.
#[utoipa::path(
    post, path = "/v1/{service}/runs/{name}/retry", tag = "workflows", params(InService, Named),
    responses((status = 204, description = "It goes on"))
)]
pub(super) async fn retry(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<StatusCode> {
    Ok(service.workflows().run(name).retry().await.map(|()| StatusCode::NO_CONTENT)?)
}
