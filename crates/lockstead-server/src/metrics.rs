//! Prometheus metrics and the request log. Metrics need no token, so no label holds a user's name.

use axum::{
    extract::{MatchedPath, Request, State},
    middleware::Next,
    response::Response,
};
use lockstead::{
    monitor::{Severity, Subject, Survey},
    replica::{Downstream, DownstreamKind},
};
use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::time::Instant;

use crate::{app::App, problem::Problem};

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    route: String,
    status: u16,
}

pub(crate) struct Metrics {
    requests: Family<RequestLabels, Counter>,
    pub lock_waits: Histogram,
    pub refused_renewals: Counter,
    pub refused_connections: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let (requests, refused_renewals, refused_connections) = Default::default();
        let lock_waits = Histogram::new(exponential_buckets(0.001, 4.0, 10));
        Self { requests, lock_waits, refused_renewals, refused_connections }
    }
}

/// Counts and logs every request. The log has routes and not paths, since keys are users' data.
pub(crate) async fn record(State(app): State<App>, request: Request, next: Next) -> Response {
    let began = Instant::now();
    let method = request.method().clone();
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    let status = response.status().as_u16();
    app.metrics.requests.get_or_create(&RequestLabels { route: route.to_owned(), status }).inc();
    let ms = || began.elapsed().as_millis() as u64;
    match response.extensions().get::<Problem>() {
        Some(Problem { detail, .. }) if status >= 500 => {
            tracing::warn!(%method, route, status, ms = ms(), detail, "request")
        }
        Some(_) => tracing::info!(%method, route, status, ms = ms(), "request"),
        None => tracing::debug!(%method, route, status, ms = ms(), "request"),
    }
    response
}

/// What cannot be read from the store just now is left out.
pub(crate) async fn render(app: &App) -> String {
    let mut all = Registry::with_prefix("lockstead");
    let own = &app.metrics;
    let counters = app.store.counters();
    all.register("http_requests", "Requests, by route and status", own.requests.clone());
    all.register(
        "http_refused_connections",
        "Connections closed for being over the limit",
        own.refused_connections.clone(),
    );
    all.register("waiting_requests", "Requests in a long poll", gauge(app.waiting() as u64));
    all.register(
        "reserved_memory_bytes",
        "The memory that requests hold",
        gauge(app.memory.used() as u64),
    );
    all.register(
        "lock_wait_seconds",
        "How long grants of locks and terms took",
        own.lock_waits.clone(),
    );
    all.register(
        "lost_leases",
        "Holders removed because their leases ran out",
        ConstCounter::new(counters.deposed_holders),
    );
    all.register(
        "refused_renewals",
        "Renewals of locks, terms and tasks that came too late",
        own.refused_renewals.clone(),
    );
    all.register(
        "management_calls",
        "This process's requests to management interfaces",
        ConstCounter::new(counters.management_calls),
    );
    register_survey(&mut all, &*app.monitor.latest().await);
    if let Ok(journal) = app.store.journal()
        && let Ok(standing) = journal.standing().await
    {
        all.register(
            "journal_position",
            "The embedded store's last commit",
            gauge(standing.position),
        );
        if let Ok(downstreams) = journal.downstreams().await {
            register_archives(&mut all, &downstreams);
        }
        if let Some((following, lag)) = standing.following().zip(standing.lag()) {
            let is_healthy = following.complaint(app.store.clock().wall()).is_none();
            all.register(
                "replica_lag_commits",
                "How far the replica is behind its source",
                gauge(lag),
            );
            all.register(
                "replica_healthy",
                "1 if it is a current prefix of its source",
                gauge(is_healthy.into()),
            );
        }
    }
    let mut page = String::new();
    // Writing to a string does not fail.
    let _ = text::encode(&mut page, &all);
    page
}

/// With several archives, each figure is that of the worst.
fn register_archives(all: &mut Registry, downstreams: &[Downstream]) {
    let archives = || downstreams.iter().filter(|own| own.progress.kind == DownstreamKind::Archive);
    let Some(lag) = archives().map(|archive| archive.lag).max() else { return };
    let delay = archives().map(|archive| archive.delay).max().unwrap_or_default();
    let is_healthy = archives().all(|archive| archive.complaint().is_none());
    all.register("archive_lag_commits", "How many commits the archive lacks", gauge(lag));
    all.register(
        "archive_lag_seconds",
        "The age of the oldest commit that the archive lacks",
        ConstGauge::new(delay.as_secs_f64()),
    );
    all.register(
        "archive_healthy",
        "0 if archiving has stopped or fails",
        gauge(is_healthy.into()),
    );
}

fn gauge(value: u64) -> ConstGauge {
    ConstGauge::new(value.cast_signed())
}

/// Every kind of alarm has a series, so that a rule can tell none from no answer.
fn register_survey(all: &mut Registry, survey: &Survey) {
    let alarms = Family::<_, Gauge>::default();
    for severity in Severity::ALL {
        for subject in Subject::ALL {
            let these = survey
                .alarms
                .iter()
                .filter(|one| (one.severity, one.subject) == (severity, *subject));
            let labels = [("severity", severity.to_string()), ("subject", subject.to_string())];
            alarms.get_or_create(&labels).set(these.count().try_into().unwrap_or(i64::MAX));
        }
    }
    all.register("alarms", "What needs attention, or could not be read", alarms);

    let reports = survey.services.iter().flat_map(|service| &service.report.value);
    let heals = reports.flat_map(|report| &report.resources).map(|one| u64::from(one.heals)).sum();
    if survey.time_ms.is_some() {
        all.register(
            "index_heals",
            "How often the indexes that exist were started again",
            gauge(heals),
        );
    }
}
