//! Schedules of workflows.

use axum::{Json, http::StatusCode};
use lockstead::workflow::{Schedule, ScheduleStatus};
use serde::Serialize;
use utoipa::ToSchema;

use super::{InService, Named};
use crate::{
    access::Own,
    extract::{Body, Path},
    problem::ApiResult,
};

#[derive(Serialize, ToSchema)]
pub(super) struct Schedules {
    schedules: Vec<ScheduleStatus>,
}

/// List the schedules, with their last and next runs.
#[utoipa::path(
    get, path = "/v1/{service}/schedules", tag = "workflows", params(InService),
    responses((status = 200, description = "The schedules", body = Schedules))
)]
pub(super) async fn list_schedules(Own(service): Own) -> ApiResult<Json<Schedules>> {
    Ok(Json(Schedules { schedules: service.workflows().schedules().await? }))
}

/// Create a schedule, or change it.
#[utoipa::path(
    put, path = "/v1/{service}/schedules/{name}", tag = "workflows", params(InService, Named), request_body = Schedule,
    responses((status = 200, description = "The schedule", body = ScheduleStatus))
)]
pub(super) async fn put_schedule(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
    Body(schedule): Body<Schedule>,
) -> ApiResult<Json<ScheduleStatus>> {
    let handle = service.workflows().schedule(name);
    handle.declare(&schedule).await?;
    Ok(Json(handle.status().await?))
}

/// Show a schedule.
#[utoipa::path(
    get, path = "/v1/{service}/schedules/{name}", tag = "workflows", params(InService, Named),
    responses((status = 200, description = "The schedule", body = ScheduleStatus))
)]
pub(super) async fn get_schedule(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<Json<ScheduleStatus>> {
    Ok(Json(service.workflows().schedule(name).status().await?))
}

/// Remove a schedule, and leave its runs.
#[utoipa::path(
    delete, path = "/v1/{service}/schedules/{name}", tag = "workflows", params(InService, Named),
    responses((status = 204, description = "Removed"))
)]
pub(super) async fn remove_schedule(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<StatusCode> {
    Ok(service.workflows().schedule(name).remove().await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Stop a schedule's ticks.
#[utoipa::path(
    post, path = "/v1/{service}/schedules/{name}/pause", tag = "workflows", params(InService, Named),
    responses((status = 204, description = "Paused"))
)]
pub(super) async fn pause(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<StatusCode> {
    Ok(service.workflows().schedule(name).pause().await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Have a schedule go on from its next tick.
#[utoipa::path(
    post, path = "/v1/{service}/schedules/{name}/resume", tag = "workflows", params(InService, Named),
    responses((status = 204, description = "It goes on"))
)]
pub(super) async fn resume(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<StatusCode> {
    Ok(service.workflows().schedule(name).resume().await.map(|()| StatusCode::NO_CONTENT)?)
}
