//! Telling a client that it has asked a store that takes no writes.

use axum::{
    extract::{Request, State},
    http::{Method, StatusCode},
    middleware::Next,
    response::Response,
};

use crate::{app::App, problem::ApiResult};

/// Fails if the store is a replica, a demoted primary or a backup.
pub(super) async fn check(app: &App) -> ApiResult<()> {
    let Ok(journal) = app.store.journal() else { return Ok(()) };
    Ok(journal.standing().await?.role.check_writable()?)
}

/// A write can be refused for what is stored before anything is written. Only a primary's data can
/// justify that: a replica that lags would tell a holder that its lock is lost.
pub(super) async fn refuse_stale_refusals(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let path = request.uri().path();
    let is_query = path.split('/').skip(3).eq(["query"]);
    let is_write = path.starts_with("/v1/")
        && !is_query
        && !matches!(*request.method(), Method::GET | Method::HEAD);
    let response = next.run(request).await;
    let rests_on_data = [
        StatusCode::NOT_FOUND,
        StatusCode::CONFLICT,
        StatusCode::GONE,
        StatusCode::PRECONDITION_FAILED,
        StatusCode::LOCKED,
    ];
    if is_write && rests_on_data.contains(&response.status()) {
        check(&app).await?;
    }
    Ok(response)
}
