//! Locks. A hold lives in the store alone, and its client renews it.

use std::time::Duration;

use axum::{Json, extract::State, http::StatusCode};
use lockstead::{
    Error, ErrorKind,
    lock::{self, DEFAULT_LEASE, Lock, LockStatus},
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{InService, Named};
use crate::{
    Tokens,
    access::Own,
    app::App,
    extract::{Body, Path},
    problem::{ApiResult, Problem},
};

/// Watching a holder that looks dead outlasts the wait that was asked for, but not by more than this.
const OVERTIME: Duration = Duration::from_secs(50);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Acquire {
    /// Any text that is this request's alone. A repetition takes over its place in the queue, or gets
    /// its grant again.
    request_id: Option<String>,
    /// How long to wait; 0, the default, only tries. Watching a holder that looks dead can add 50 s.
    #[serde(default)]
    wait_ms: u64,
    /// How long others wait once the client stops renewing; 45,000 by default.
    #[schema(minimum = 500, maximum = 86400000)]
    lease_ms: Option<u64>,
    /// Refuse renewals after this long.
    #[schema(minimum = 1)]
    max_hold_ms: Option<u64>,
    /// Keep others out for this long after the grant, although it is released sooner.
    #[schema(maximum = 31622400000_u64)]
    min_hold_ms: Option<u64>,
    /// Makes it reentrant: while this owner holds it, a new request gets the same grant at once, and
    /// each needs its release.
    owner: Option<String>,
    /// Hold it together with other shared holders.
    #[serde(default)]
    shared: bool,
    /// Take one of this many places.
    #[schema(minimum = 1, maximum = 2048)]
    permits: Option<u32>,
    /// What operators see this client as.
    holder: Option<String>,
}

/// A document's lock has one holder, and no minimum hold.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AcquireDocument {
    request_id: Option<String>,
    #[serde(default)]
    wait_ms: u64,
    #[schema(minimum = 500, maximum = 86400000)]
    lease_ms: Option<u64>,
    #[schema(minimum = 1)]
    max_hold_ms: Option<u64>,
    owner: Option<String>,
    holder: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Grant {
    /// Higher than that of every earlier grant. It names the grant for renewing and releasing.
    #[schema(pattern = "^[0-9]+$")]
    token: String,
    /// Send it as `Lockstead-Fence` to have a write refused once the grant has ended.
    fence: String,
    /// How long the grant can be relied on, counted from when the request was sent.
    valid_for_ms: u64,
    /// When to renew, counted from when this reply came.
    renew_after_ms: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Held {
    #[schema(pattern = "^[0-9]+$")]
    token: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Release {
    #[schema(pattern = "^[0-9]+$")]
    token: String,
    /// Which of an owner's holds to end; by default, the latest. With it, a repetition ends no other.
    request_id: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Renewed {
    /// How long it can be relied on, counted from when the request was sent.
    valid_for_ms: u64,
    /// When to renew again, counted from when this reply came.
    renew_after_ms: u64,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Queue {
    pub holders: Vec<Claimant>,
    /// In order.
    pub waiters: Vec<Claimant>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Claimant {
    holder: String,
    /// The machine of its process, or of the server that it asked.
    host: String,
    pid: u32,
    /// `exclusive`, `shared`, or `one of N`.
    mode: String,
    token: Option<String>,
    age_ms: u64,
    /// Whether it has been deposed, and is only being given time to stop.
    revoked: bool,
    /// Whether it seems to have stopped renewing.
    silent: bool,
    /// If it has gone, how long it still keeps others out for its minimum hold.
    min_hold_left_ms: Option<u64>,
}

impl From<LockStatus> for Queue {
    fn from(LockStatus { holders, waiters, .. }: LockStatus) -> Self {
        let describe = |one: lock::Participant| Claimant {
            holder: one.identity,
            host: one.host,
            pid: one.pid,
            mode: one.mode.to_string(),
            token: one.token.map(|token| token.to_string()),
            age_ms: one.age.as_millis() as u64,
            revoked: one.is_revoked,
            silent: one.looks_dead,
            min_hold_left_ms: one.min_hold_left.map(|left| left.as_millis() as u64),
        };
        let [holders, waiters] =
            [holders, waiters].map(|all| all.into_iter().map(describe).collect());
        Self { holders, waiters }
    }
}

pub(super) fn lease(millis: Option<u64>) -> Duration {
    millis.map_or(DEFAULT_LEASE, Duration::from_millis)
}

/// A quarter of the time that is left gives three more chances.
pub(super) fn renew_after_ms(remaining: Duration) -> u64 {
    (remaining / 4).as_millis() as u64
}

pub(super) async fn grant(
    app: &App,
    lock: Lock,
    owner: Option<String>,
    request_id: Option<String>,
    wait_ms: u64,
) -> ApiResult<Json<Grant>> {
    let request_id = request_id.unwrap_or_else(Tokens::generate);
    let wait = app.wait(wait_ms);
    let began = Instant::now();
    let acquire = async {
        match &owner {
            Some(owner) => lock.acquire_detached_for(owner, &request_id, wait).await,
            None => lock.acquire_detached(&request_id, wait).await,
        }
    };
    let acquire = tokio::time::timeout(wait + OVERTIME, acquire);
    let busy = |_| {
        Error::new(
            ErrorKind::Busy,
            "the lock's holder looks dead, and its lease has yet to run out",
        )
    };
    let granted = app.long_poll(wait, acquire).await?.map_err(busy)??;
    app.metrics.lock_waits.observe(began.elapsed().as_secs_f64());
    let token = granted.fence.token().to_string();
    let fence = granted.fence.to_string();
    let valid_for_ms = granted.valid_for.as_millis() as u64;
    let renew_after_ms = renew_after_ms(granted.valid_for.saturating_sub(began.elapsed()));
    Ok(Json(Grant { token, fence, valid_for_ms, renew_after_ms }))
}

fn token(text: &str) -> ApiResult<u64> {
    text.parse()
        .map_err(|_| Problem::invalid("that is not a token: send the one that the grant had"))
}

/// A lock with the settings that every kind takes.
fn configured(
    lock: Lock,
    lease_ms: Option<u64>,
    max_hold_ms: Option<u64>,
    holder: Option<String>,
) -> Lock {
    let lock = holder.into_iter().fold(lock.lease(lease(lease_ms)), Lock::label);
    max_hold_ms.map(Duration::from_millis).into_iter().fold(lock, Lock::max_hold)
}

impl AcquireDocument {
    pub(super) async fn grant(self, app: &App, lock: Lock) -> ApiResult<Json<Grant>> {
        let lock = configured(lock, self.lease_ms, self.max_hold_ms, self.holder);
        grant(app, lock, self.owner, self.request_id, self.wait_ms).await
    }
}

impl Release {
    pub(super) async fn of(&self, lock: Lock) -> ApiResult<StatusCode> {
        let token = token(&self.token)?;
        match &self.request_id {
            Some(request) => lock.release_detached_request(token, request).await?,
            None => lock.release_detached(token).await?,
        }
        Ok(StatusCode::NO_CONTENT)
    }
}

impl Held {
    pub(super) async fn renew(&self, app: &App, lock: Lock) -> ApiResult<Json<Renewed>> {
        renew(app, lock.renew_detached(token(&self.token)?)).await
    }

    pub(super) async fn release(&self, lock: Lock) -> ApiResult<StatusCode> {
        Ok(lock.release_detached(token(&self.token)?).await.map(|()| StatusCode::NO_CONTENT)?)
    }
}

pub(super) async fn renew(
    app: &App,
    renewal: impl Future<Output = lockstead::Result<Duration>>,
) -> ApiResult<Json<Renewed>> {
    let began = Instant::now();
    let valid_for = renewal.await;
    let is_late = valid_for.as_ref().is_err_and(|error| error.kind() == ErrorKind::LockLost);
    app.metrics.refused_renewals.inc_by(is_late.into());
    let valid_for = valid_for?;
    let renew_after_ms = renew_after_ms(valid_for.saturating_sub(began.elapsed()));
    Ok(Json(Renewed { valid_for_ms: valid_for.as_millis() as u64, renew_after_ms }))
}

/// Wait in order for a lock. Closing the connection leaves the queue.
#[utoipa::path(
    post, path = "/v1/{service}/locks/{name}/acquire", tag = "locks", params(InService, Named), request_body = Acquire,
    responses((status = 200, description = "Granted", body = Grant))
)]
pub(super) async fn acquire(
    Own(service): Own,
    State(app): State<App>,
    Path(Named { name }): Path<Named>,
    Body(asked): Body<Acquire>,
) -> ApiResult<Json<Grant>> {
    let lock = configured(service.lock(name), asked.lease_ms, asked.max_hold_ms, asked.holder)
        .min_hold(Duration::from_millis(asked.min_hold_ms.unwrap_or(0)));
    let lock = match (asked.shared, asked.permits) {
        (false, None) => lock,
        (true, None) => lock.shared(),
        (false, Some(permits)) => lock.permits(permits),
        (true, Some(_)) => return Err(Problem::invalid("a lock is either shared or has permits")),
    };
    grant(&app, lock, asked.owner, asked.request_id, asked.wait_ms).await
}

/// Renew a hold, well before it runs out.
#[utoipa::path(
    post, path = "/v1/{service}/locks/{name}/renew", tag = "locks", params(InService, Named), request_body = Held,
    responses((status = 200, description = "Renewed", body = Renewed))
)]
pub(super) async fn renew_lock(
    Own(service): Own,
    State(app): State<App>,
    Path(Named { name }): Path<Named>,
    Body(held): Body<Held>,
) -> ApiResult<Json<Renewed>> {
    held.renew(&app, service.lock(name)).await
}

/// Release a hold. A later holder is never affected.
#[utoipa::path(
    post, path = "/v1/{service}/locks/{name}/release", tag = "locks", params(InService, Named), request_body = Release,
    responses((status = 204, description = "Released"))
)]
pub(super) async fn release(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
    Body(release): Body<Release>,
) -> ApiResult<StatusCode> {
    release.of(service.lock(name)).await
}

/// Show who holds a lock and who waits.
#[utoipa::path(
    get, path = "/v1/{service}/locks/{name}", tag = "locks", params(InService, Named),
    responses((status = 200, description = "Its holders and waiters", body = Queue))
)]
pub(super) async fn inspect_lock(
    Own(service): Own,
    Path(Named { name }): Path<Named>,
) -> ApiResult<Json<Queue>> {
    Ok(Json(service.lock(name).status().await?.into()))
}
