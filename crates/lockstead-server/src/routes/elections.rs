//! Elections. A term is held as a lock is.

use axum::{Json, extract::State, http::StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    InService, Named, Wait,
    locks::{self, Grant, Held, Renewed},
};
use crate::{
    access::Own,
    app::App,
    extract::{Body, Path, Query},
    problem::ApiResult,
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Candidacy {
    /// How observers see this candidate.
    identity: String,
    /// Any text that is this candidacy's alone, so that the request can be repeated.
    request_id: Option<String>,
    /// How long to wait; 0, the default, only tries. Watching a holder that looks dead can add 50 s.
    #[serde(default)]
    wait_ms: u64,
    /// How long a leader that stops renewing goes unreplaced; 45,000 by default.
    #[schema(minimum = 500, maximum = 86400000)]
    lease_ms: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Known {
    /// The term that the caller knows of. The reply waits for another; without it, for any leader.
    term: Option<String>,
}

/// Who leads. Both are null if nobody does.
#[derive(Serialize, ToSchema)]
pub(super) struct Leader {
    identity: Option<String>,
    /// The leader's token.
    term: Option<String>,
}

/// Wait until this candidate leads. Closing the connection withdraws it.
#[utoipa::path(
    post, path = "/v1/{service}/elections/{name}/campaign", tag = "elections", params(InService, Named),
    request_body = Candidacy, responses((status = 200, description = "Elected", body = Grant))
)]
pub(super) async fn campaign(
    Own(service): Own,
    State(app): State<App>,
    Path(Named { name }): Path<Named>,
    Body(asked): Body<Candidacy>,
) -> ApiResult<Json<Grant>> {
    let seat =
        service.election_lock(name).label(asked.identity).lease(locks::lease(asked.lease_ms));
    locks::grant(&app, seat, None, asked.request_id, asked.wait_ms).await
}

/// Renew a term, well before it runs out.
#[utoipa::path(
    post, path = "/v1/{service}/elections/{name}/renew", tag = "elections", params(InService, Named),
    request_body = Held, responses((status = 200, description = "Renewed", body = Renewed))
)]
pub(super) async fn renew_term(
    Own(service): Own,
    State(app): State<App>,
    Path(Named { name }): Path<Named>,
    Body(held): Body<Held>,
) -> ApiResult<Json<Renewed>> {
    held.renew(&app, service.election_lock(name)).await
}

/// End a term, and hand over at once.
#[utoipa::path(
    post, path = "/v1/{service}/elections/{name}/resign", tag = "elections", params(InService, Named),
    request_body = Held, responses((status = 204, description = "Resigned"))
)]
pub(super) async fn resign(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
    Body(held): Body<Held>,
) -> ApiResult<StatusCode> {
    held.release(service.election_lock(name)).await
}

/// Say who leads: now, or once that has changed.
#[utoipa::path(
    get, path = "/v1/{service}/elections/{name}", tag = "elections", params(InService, Named, Known, Wait),
    responses((status = 200, description = "The leader", body = Leader))
)]
pub(super) async fn observe(
    Own(service): Own,
    State(app): State<App>,
    Path(Named { name }): Path<Named>,
    Query(known): Query<Known>,
    Query(Wait { wait_ms }): Query<Wait>,
) -> ApiResult<Json<Leader>> {
    let election = service.election(&name);
    let wait = app.wait(wait_ms);
    let look = async || {
        let (identity, term) =
            election.leader().await?.map(|one| (one.identity, one.term.to_string())).unzip();
        ApiResult::Ok(Leader { identity, term })
    };
    let change = async {
        let mut changes = app.observers.subscribe(&service, &name)?;
        loop {
            let leader = look().await?;
            if leader.term != known.term || changes.changed().await.is_err() {
                return ApiResult::Ok(leader);
            }
        }
    };
    match if wait.is_zero() { None } else { app.up_to(wait, change).await? } {
        Some(changed) => changed.map(Json),
        None => look().await.map(Json),
    }
}
