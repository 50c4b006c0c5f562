//! Probes and metrics. They need no token, and so name nothing.

use std::time::Duration;

use axum::{extract::State, http::header, response::IntoResponse};
use lockstead::{Error, ErrorKind, Service, ServiceName, schema::Readiness};

use crate::{
    app::App,
    problem::{Problem, Reply},
};

const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// Say that the process is alive.
#[utoipa::path(get, path = "/healthz", tag = "health", responses((status = 200, description = "Alive", body = str)))]
pub(super) async fn healthz() -> &'static str {
    "ok\n"
}

/// Say whether the store answers and the declared storage is ready.
#[utoipa::path(
    get, path = "/readyz", tag = "health",
    responses(
        (status = 200, description = "Ready", body = str),
        (status = 503, description = "Not ready", body = Problem, content_type = "application/problem+json")
    )
)]
pub(super) async fn readyz(State(app): State<App>) -> Reply<&'static str> {
    let served = app.served();
    let probe = async {
        let any = served
            .first()
            .cloned()
            .map_or_else(|| app.store.service(ServiceName::control().as_str()), Ok)?;
        any.lock("readyz").status().await?;
        match app.store.journal() {
            Ok(journal) => journal.standing().await.map(Some),
            Err(_not_embedded) => Ok(None),
        }
    };
    let wall = app.store.clock().wall();
    let fault = match tokio::time::timeout(PROBE_LIMIT, probe).await {
        Err(_) => "the store does not answer",
        Ok(Err(error)) if error.is_transient() => "the store does not answer",
        // With no service to look after, the probe went to one that the user need not have.
        Ok(Err(error)) if !served.is_empty() || error.kind() != ErrorKind::Denied => {
            "the store refuses this server"
        }
        Ok(Ok(Some(standing)))
            if standing.following().is_some_and(|one| one.complaint(wall).is_some()) =>
        {
            "the store is an unhealthy replica"
        }
        Ok(Ok(Some(standing)))
            if matches!(standing.role, lockstead::replica::Role::Demoted { .. }) =>
        {
            "the store has been demoted"
        }
        _ if served.iter().map(Service::readiness).any(|state| state != Readiness::Ready) => {
            "declared storage is not ready"
        }
        _ => return Ok("ready\n"),
    };
    Err(Error::unavailable(fault).into())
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
