//! The source's side of replication between hosts.

use axum::{
    Json,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::StreamExt;
use lockstead::{
    Error,
    replica::{DownstreamKind, LocalTransport, Progress, Standing, Transport},
};
use serde::Deserialize;
use tokio_util::io::ReaderStream;
use utoipa::{IntoParams, ToSchema};

use super::Wait;
use crate::{
    access::Operator,
    app::App,
    extract::{Body, Query},
    problem::ApiResult,
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Position {
    /// The follower's position.
    after: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Demotion {
    /// The id under which the replica asks.
    successor: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Report {
    /// The replica's host and path.
    name: String,
    /// Its last commit.
    position: u64,
    /// What keeps it from advancing.
    trouble: Option<String>,
    /// Whether it is meant to keep up.
    is_continuous: bool,
}

/// Read the embedded store's journal, in the format of a feed.
#[utoipa::path(
    get, path = "/operator/journal", tag = "replication", params(Position, Wait),
    responses((status = 200, description = "A feed", content_type = "application/octet-stream"))
)]
pub(super) async fn feed(
    _: Operator,
    State(app): State<App>,
    Query(Position { after }): Query<Position>,
    Query(Wait { wait_ms }): Query<Wait>,
) -> ApiResult<Vec<u8>> {
    let source = LocalTransport::new(&app.store)?;
    let wait = app.wait(wait_ms);
    Ok(app.long_poll(wait, source.fetch(after, wait)).await??.encode())
}

/// Say how a replica stands, so that the store misses it when it stops. `replica follow` calls this.
#[utoipa::path(
    post, path = "/operator/journal/report", tag = "replication", request_body = Report,
    responses((status = 204, description = "Noted"))
)]
pub(super) async fn report(
    _: Operator,
    State(app): State<App>,
    Body(Report { name, position, trouble, is_continuous }): Body<Report>,
) -> ApiResult<StatusCode> {
    let progress =
        Progress { kind: DownstreamKind::Replica, name, position, trouble, is_continuous };
    app.store.journal()?.report(progress).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a backup of the embedded store.
#[utoipa::path(
    get, path = "/operator/journal/snapshot", tag = "replication",
    responses((status = 200, description = "A backup", content_type = "application/octet-stream"))
)]
pub(super) async fn snapshot(_: Operator, State(app): State<App>) -> ApiResult<Response> {
    let journal = &app.store.journal()?;
    let failed = |error| Error::unavailable(format!("cannot read the snapshot: {error}"));
    // The open file outlives its folder.
    let open = journal.staged(|folder| async move {
        let path = folder.join("snapshot.db");
        journal.snapshot(&path).await?;
        tokio::fs::File::open(&path).await.map_err(failed)
    });
    let file = open.await?;
    let length = file.metadata().await.map_err(failed)?.len().to_string();
    let body = axum::body::Body::from_stream(ReaderStream::with_capacity(file, 1 << 16).boxed());
    Ok((
        [
            (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
            (header::CONTENT_LENGTH, length),
        ],
        body,
    )
        .into_response())
}

/// Make the embedded store refuse writes for good. `replica promote` calls this.
#[utoipa::path(
    post, path = "/operator/journal/demote", tag = "replication", request_body = Demotion,
    responses((status = 200, description = "Where the store stands", body = Object))
)]
pub(super) async fn demote(
    _: Operator,
    State(app): State<App>,
    Body(asked): Body<Demotion>,
) -> ApiResult<Json<Standing>> {
    let standing = LocalTransport::new(&app.store)?.demote(asked.successor).await?;
    tracing::warn!(position = standing.position, "demoted, for a replica to take over");
    Ok(Json(standing))
}
