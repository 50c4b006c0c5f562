//! Probes and metrics. They need no token, and so name nothing.

use std::time::Duration;

use axum::{extract::State, http::header, response::IntoResponse};
use lockstead::{
    Error, ErrorKind, Service, ServiceName,
    replica::{Journal, Role},
    schema::Readiness,
};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use crate::{
    app::App,
    extract::Query,
    problem::{ApiResult, Problem},
};

const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// Say that the process is alive.
#[utoipa::path(get, path = "/healthz", tag = "health", responses((status = 200, description = "Alive", body = str)))]
pub(super) async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether a server takes writes and locks.
#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Duty {
    Primary,
    /// Its store is a replica or a backup, and serves only reads.
    Standby,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Expected {
    /// Be ready only in this role.
    #[param(inline)]
    role: Option<Duty>,
}

/// Why a server is not ready. It names nothing of a user's.
type Fault = &'static str;

const NO_ANSWER: Fault = "the store does not answer";
const CLOSED: Fault = "the store's file was deleted or replaced; restart this server";

/// Say whether the store answers and has room, and the declared storage is ready.
#[utoipa::path(
    get, path = "/readyz", tag = "health", params(Expected),
    responses(
        (status = 200, description = "Ready; a standby says that it is one", body = str),
        (status = 409, description = "Ready, but in the other role", body = Problem, content_type = "application/problem+json"),
        (status = 503, description = "Not ready", body = Problem, content_type = "application/problem+json")
    )
)]
pub(super) async fn readyz(
    State(app): State<App>,
    Query(Expected { role }): Query<Expected>,
) -> ApiResult<&'static str> {
    let duty = tokio::time::timeout(PROBE_LIMIT, probe(&app)).await.unwrap_or(Err(NO_ANSWER));
    let other_role = |fault| Err(Error::new(ErrorKind::Conflict, fault).into());
    match (duty.map_err(Error::unavailable)?, role) {
        (Duty::Standby, Some(Duty::Primary)) => other_role("this server is a standby"),
        (Duty::Primary, Some(Duty::Standby)) => other_role("this server is a primary"),
        (Duty::Primary, _) => Ok("ready\n"),
        (Duty::Standby, _) => Ok("ready as a standby: a replica that serves only reads\n"),
    }
}

async fn probe(app: &App) -> Result<Duty, Fault> {
    let served = app.served();
    let read = async {
        let control = || app.store.service(ServiceName::control().as_str());
        served.first().cloned().map_or_else(control, Ok)?.lock("readyz").status().await
    };
    match read.await {
        // With no service to look after, the probe went to one that the user need not have.
        Err(error) if served.is_empty() && error.kind() == ErrorKind::Denied => {}
        read => drop(read.map_err(fault_of)?),
    }
    let duty = match app.store.journal() {
        Ok(journal) => probe_file(&journal, app.store.clock().wall()).await?,
        Err(_not_embedded) => Duty::Primary,
    };
    if served.iter().map(Service::readiness).any(|state| state != Readiness::Ready) {
        return Err("declared storage is not ready");
    }
    Ok(duty)
}

async fn probe_file(journal: &Journal, wall: Duration) -> Result<Duty, Fault> {
    journal.check_open().await.map_err(fault_of)?;
    let duty = match journal.standing().await.map_err(fault_of)?.role {
        Role::Primary => Duty::Primary,
        Role::Demoted { .. } => return Err("the store has been demoted"),
        Role::Replica(following) if following.complaint(wall).is_some() => {
            return Err("the store is an unhealthy replica");
        }
        Role::Replica(_) => Duty::Standby,
        Role::Backup { .. } => return Ok(Duty::Standby),
    };
    match journal.check_room().await {
        // A folder that takes no new files may hold a store that works.
        Err(error) if error.kind() != ErrorKind::Denied => {
            Err("the store's disk is full, or takes no writes")
        }
        _ => Ok(duty),
    }
}

fn fault_of(error: Error) -> Fault {
    match error.kind() {
        ErrorKind::Closed => CLOSED,
        _ if error.is_transient() => NO_ANSWER,
        _ => "the store refuses this server",
    }
}

/// Give metrics for Prometheus.
#[utoipa::path(
    get, path = "/metrics", tag = "health",
    responses((status = 200, description = "Metrics", content_type = "application/openmetrics-text"))
)]
pub(super) async fn metrics(State(app): State<App>) -> impl IntoResponse {
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, format)], crate::metrics::render(&app).await)
}
