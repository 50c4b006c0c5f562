//! Working on tasks. An attempt is named by its fence.

use std::time::Duration;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use lockstead::{
    Value,
    workflow::{Assignment, ClaimOptions, Consequence, Failure, Graph, Progress, TaskType},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    InService,
    locks::{self, Renewed},
    primary,
    runs::Submitted,
};
use crate::{
    access::Own,
    app::App,
    extract::Body,
    problem::{ApiResult, Problem},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Claim {
    #[serde(rename = "type")]
    kind: String,
    /// `1` by default.
    version: Option<String>,
    /// What a run's status calls this worker.
    worker: Option<String>,
    /// Any text that is this request's alone. A repetition gets its claim again, while that stands.
    request_id: Option<String>,
    /// How long to wait for a task.
    #[serde(default)]
    wait_ms: u64,
    /// How long the task waits for this worker once its heartbeats stop; 45,000 by default.
    #[schema(minimum = 500, maximum = 86400000)]
    lease_ms: Option<u64>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Claimed {
    task: Assignment,
    /// It names this attempt, and fences its writes.
    fence: String,
    /// How long the claim can be relied on, counted from when the request was sent.
    valid_for_ms: u64,
    /// When to send a heartbeat, counted from when this reply came.
    renew_after_ms: u64,
    /// When the task's timeout runs out, if it has one, counted likewise. Stop by then, whatever a
    /// heartbeat says: another instance counts from when it first sees the claim.
    times_out_after_ms: Option<u64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Heartbeat {
    fence: String,
    progress: Option<Progress>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Completion {
    fence: String,
    /// The result, if the attempt succeeded.
    #[serde(default)]
    result: Value,
    /// Why it failed, if it did.
    error: Option<String>,
    /// What follows from the error; `retry` by default.
    consequence: Option<Consequence>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SubRun {
    fence: String,
    graph: Graph,
}

/// Claim the best ready task of a type.
#[utoipa::path(
    post, path = "/v1/{service}/tasks/claim", tag = "workflows", params(InService), request_body = Claim,
    responses((status = 200, description = "Claimed", body = Claimed), (status = 204, description = "No task came"))
)]
pub(super) async fn claim(
    Own(service): Own,
    State(app): State<App>,
    Body(asked): Body<Claim>,
) -> ApiResult<Response> {
    // With no task ready, nothing else would tell a worker that it is waiting in vain.
    primary::check(&app).await?;
    let clock = app.store.clock();
    let wait = app.wait(asked.wait_ms);
    let mut kind = TaskType::from(&*asked.kind);
    kind.1 = asked.version.unwrap_or(kind.1);
    let name = asked.worker.unwrap_or_else(|| "an HTTP client".into());
    let claimant = ClaimOptions { kind, name, lease: locks::lease(asked.lease_ms) };
    let began = clock.now();
    let workflows = service.workflows();
    let claim = async {
        match &asked.request_id {
            Some(request) => workflows.claim_as(request, &claimant, wait).await,
            None => workflows.claim(&claimant, wait).await,
        }
    };
    let Some(attempt) = app.long_poll(wait, claim).await?? else {
        return Ok(StatusCode::NO_CONTENT.into_response());
    };
    // In this order, a pause in between makes it shorter and never longer.
    let waited = clock.now() - began;
    let since_sent = |left: Duration| waited.saturating_add(left).as_millis() as u64;
    let times_out_after_ms = attempt.time_left().map(since_sent);
    let valid_for_ms = since_sent(attempt.remaining());
    let task = Assignment::clone(&attempt);
    let fence = attempt.fence().to_string();
    let renew_after_ms = locks::renew_after_ms(attempt.remaining());
    let claimed = Claimed { task, fence, valid_for_ms, renew_after_ms, times_out_after_ms };
    Ok(Json(claimed).into_response())
}

/// Renew a claim, and optionally report progress.
#[utoipa::path(
    post, path = "/v1/{service}/tasks/heartbeat", tag = "workflows", params(InService), request_body = Heartbeat,
    responses((status = 200, description = "Renewed", body = Renewed))
)]
pub(super) async fn heartbeat(
    Own(service): Own,
    State(app): State<App>,
    Body(beat): Body<Heartbeat>,
) -> ApiResult<Json<Renewed>> {
    locks::renew(&app, service.workflows().heartbeat(&beat.fence.parse()?, beat.progress)).await
}

/// Record how an attempt ended. Repeating this is harmless.
#[utoipa::path(
    post, path = "/v1/{service}/tasks/complete", tag = "workflows", params(InService), request_body = Completion,
    responses((status = 204, description = "Recorded"))
)]
pub(super) async fn complete(
    Own(service): Own,
    Body(end): Body<Completion>,
) -> ApiResult<StatusCode> {
    let ending = match (end.result, end.error, end.consequence) {
        (result, None, None) => Ok(result),
        (Value::Null, Some(error), consequence) => {
            Err(Failure::new(consequence.unwrap_or_default(), error))
        }
        _ => {
            return Err(Problem::invalid(
                "send either a result, or an error and optionally its consequence",
            ));
        }
    };
    service.workflows().complete(&end.fence.parse()?, ending).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Start a run that the attempt's task waits for.
#[utoipa::path(
    post, path = "/v1/{service}/tasks/sub-run", tag = "workflows", params(InService), request_body = SubRun,
    responses((status = 200, description = "Started, now or earlier", body = Submitted))
)]
pub(super) async fn start_sub_run(
    Own(service): Own,
    Body(sub): Body<SubRun>,
) -> ApiResult<Json<Submitted>> {
    Ok(Submitted::of(&service.workflows().submit_under(&sub.fence.parse()?, &sub.graph).await?))
}
