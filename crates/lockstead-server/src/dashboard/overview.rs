//! All that the dashboard shows, in one reply. It reads records, and looks at no storage.

use std::{cmp::Reverse, time::Duration};

use axum::{Json, extract::State};
use futures_util::{StreamExt, stream};
use lockstead::{Error, Result, Service, Value, json, replica::Downstream};

use crate::{access::Operator, app::App, problem::ApiResult, routes::locks::Queue};

/// The most locks of a service, and claimants of a lock, that are shown.
const LOCKS: usize = 100;
const CLAIMANTS: usize = 8;

/// How many runs that are going are shown, and how many that have ended.
const RUNS: usize = 6;

/// The page is for when things go wrong, so it waits for nothing for long.
const TIMEOUT: Duration = Duration::from_secs(5);

async fn soon<T>(read: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, read)
        .await
        .unwrap_or_else(|_| Err(Error::unavailable("the store does not answer")))
}

/// Describe storage, budgets, locks, leaders, runs and replication, for the dashboard.
#[utoipa::path(
    get, path = "/operator/overview", tag = "health",
    responses((status = 200, description = "Its shape may change between versions", body = Object))
)]
pub(crate) async fn overview(_: Operator, State(app): State<App>) -> ApiResult<Json<Value>> {
    let services = stream::iter(soon(app.services()).await?).map(|service| async move {
        let described = soon(describe(&service)).await;
        described
            .unwrap_or_else(|error| json!({ "name": service.name(), "error": error.to_string() }))
    });
    let services: Vec<_> = services.buffered(16).collect().await;
    let now = app.store.clock().wall().as_secs();
    Ok(Json(
        json!({ "now": now, "services": services, "replication": soon(replication(&app)).await? }),
    ))
}

async fn describe(service: &Service) -> Result<Value> {
    let workflows = service.workflows();
    let (storage, mut locks, runs) =
        tokio::try_join!(service.storage_report(), service.locks(), workflows.recent(RUNS))?;
    let held = locks.len();
    locks.sort_by_key(|lock| (lock.kind != "election", Reverse(lock.waiters.len())));
    let locks = locks.into_iter().take(LOCKS).map(|mut lock| {
        let kind = lock.kind;
        let name = lock.name.clone();
        let holding = lock.holders.len();
        let waiting = lock.waiters.len();
        lock.holders.truncate(CLAIMANTS);
        lock.waiters.truncate(CLAIMANTS);
        let Queue { holders, waiters } = lock.into();
        json!({ "kind": kind, "name": name, "holders": holders, "holding": holding, "waiters": waiters, "waiting": waiting })
    });
    let locks: Value = locks.collect();
    Ok(
        json!({ "name": service.name(), "storage": storage, "locks": locks, "held": held, "runs": runs }),
    )
}

async fn replication(app: &App) -> Result<Value> {
    let Ok(journal) = app.store.journal() else { return Ok(Value::Null) };
    let standing = journal.standing().await?;
    let wall = app.store.clock().wall();
    let link = |own: &Downstream| {
        let peer = format!("{} {}", own.progress.kind.name(), own.progress.name);
        json!({ "peer": peer, "lag": own.lag, "silence": own.silence.as_secs(), "trouble": own.complaint() })
    };
    let mut links: Vec<_> = journal.downstreams().await?.iter().map(link).collect();
    links.extend(standing.following().map(|following| {
        json!({
            "peer": format!("behind {}", following.source.as_deref().unwrap_or("its source")),
            "lag": standing.lag(), "silence": following.silence(wall).as_secs(), "trouble": following.complaint(wall),
        })
    }));
    Ok(json!({ "role": standing.role.name(), "position": standing.position, "links": links }))
}
