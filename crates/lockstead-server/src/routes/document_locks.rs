//! The lock of one document, which its other writers wait for.

use axum::{Json, extract::State, http::StatusCode};
use lockstead::{Service, lock::Lock};

use super::{
    InService,
    documents::{Place, Spelling},
    locks::{AcquireDocument, Grant, Held, Release, Renewed},
};
use crate::{
    access::Own,
    app::App,
    extract::{Body, Path, Query},
    problem::ApiResult,
};

async fn lock_of(
    app: &App,
    service: &Service,
    place: &Place,
    spelling: Spelling,
) -> ApiResult<Lock> {
    let key = place.key(spelling)?;
    Ok(app.collection(service, &place.collection).await?.document_lock(key).await?)
}

/// Wait in order for the lock of a document, which need not exist, in a lockable collection. Writes with the grant's fence pass, and all others wait.
#[utoipa::path(
    post, path = "/v1/{service}/collections/{collection}/documents/{key}/lock/acquire", tag = "locks",
    params(InService, Place, Spelling), request_body = AcquireDocument,
    responses((status = 200, description = "Granted", body = Grant))
)]
pub(super) async fn lock_document(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    Body(asked): Body<AcquireDocument>,
) -> ApiResult<Json<Grant>> {
    asked.grant(&app, lock_of(&app, &service, &place, spelling).await?).await
}

/// Renew the hold on a document.
#[utoipa::path(
    post, path = "/v1/{service}/collections/{collection}/documents/{key}/lock/renew", tag = "locks",
    params(InService, Place, Spelling), request_body = Held,
    responses((status = 200, description = "Renewed", body = Renewed))
)]
pub(super) async fn renew_document_lock(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    Body(held): Body<Held>,
) -> ApiResult<Json<Renewed>> {
    held.renew(&app, lock_of(&app, &service, &place, spelling).await?).await
}

/// Release the hold on a document.
#[utoipa::path(
    post, path = "/v1/{service}/collections/{collection}/documents/{key}/lock/release", tag = "locks",
    params(InService, Place, Spelling), request_body = Release,
    responses((status = 204, description = "Released"))
)]
pub(super) async fn release_document_lock(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    Body(release): Body<Release>,
) -> ApiResult<StatusCode> {
    release.of(lock_of(&app, &service, &place, spelling).await?).await
}
