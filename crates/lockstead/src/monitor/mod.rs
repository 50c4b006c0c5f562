//! How a whole store stands, and what needs attention. The dashboard, the metrics and
//! `lockstead status --check` all come from here.
//!
//! ```
//! use lockstead::{Store, monitor::{Coverage, Monitor}};
//!
//! # #[tokio::main] async fn main() -> lockstead::Result<()> {
//! let store = Store::open("memory:").await?;
//! for alarm in &Monitor::new(&store, Coverage::default()).survey().await.alarms {
//!     println!("{alarm}");
//! }
//! # Ok(()) }
//! ```

mod alarm;
mod gather;
mod looks;
#[cfg(feature = "embedded")]
mod replication;
mod survey;

use std::{
    fmt,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use lockstead_core::{Environment, Error, Result, ServiceName};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use self::gather::{Gatherer, Pace};
#[cfg(feature = "embedded")]
pub use self::replication::Replication;
pub use self::{
    alarm::{Alarm, Severity, Subject},
    survey::{Reading, ServiceSurvey, Survey},
};
use crate::{
    store::Store,
    workflow::{MAX_PAGE_RUNS, RunFilter, RunStatus, page_of},
};

/// A survey is good for this long, or for four times what it took.
const FRESH_FOR: Duration = Duration::from_millis(500);

/// A caller waits for a new survey for twice what the last took, within these bounds.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(8)];

/// What a [`Monitor`] looks at. The default is everything.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// Only these services.
    pub services: Option<Vec<ServiceName>>,
    /// Only the environment that the store was opened on.
    pub own_environment_only: bool,
    /// Make no management call, and go by what the storage manager last found.
    pub trusts_storage_manager: bool,
}

/// Some runs, the newest first.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FoundRuns {
    /// Each with its service and environment.
    pub runs: Vec<(ServiceName, Environment, RunStatus)>,
    /// What to ask for the next page with. The last has none.
    pub cursor: Option<String>,
}

/// Surveys a store when it is asked to. An environment that it looks at stays idle. Clones share
/// their work.
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    store: Store,
    coverage: Coverage,
    gatherer: tokio::sync::Mutex<Gatherer>,
    /// Whether a task is looking at storage.
    is_looking: AtomicBool,
    latest: watch::Sender<Arc<Survey>>,
    schedule: Mutex<Schedule>,
}

/// When the next survey in the background is due.
#[derive(Default)]
struct Schedule {
    is_running: bool,
    fresh_until: Option<Instant>,
    /// How long the last complete one took.
    took: Duration,
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Monitor").field(&self.0.coverage).finish()
    }
}

impl Monitor {
    /// Does no I/O.
    pub fn new(store: &Store, coverage: Coverage) -> Self {
        Self(Arc::new(Shared {
            store: store.clone(),
            coverage,
            gatherer: tokio::sync::Mutex::default(),
            is_looking: AtomicBool::new(false),
            latest: watch::Sender::default(),
            schedule: Mutex::default(),
        }))
    }

    /// Looks at everything now, and waits for all of it. What it cannot read is an alarm.
    pub async fn survey(&self) -> Arc<Survey> {
        self.gather(Pace::Once).await
    }

    /// A recent survey, for callers that come again and again. They share one, and the store's
    /// management interface is asked only now and then, within its budget.
    ///
    /// It answers within seconds. If the store does not, it gives the last survey, with an alarm.
    pub async fn latest(&self) -> Arc<Survey> {
        let mut latest = self.0.latest.subscribe();
        let patience = {
            let mut schedule = self.0.schedule.lock();
            if schedule.fresh_until.is_some_and(|until| Instant::now() < until) {
                return Arc::clone(&latest.borrow());
            }
            if !std::mem::replace(&mut schedule.is_running, true) {
                self.spawn("survey", self.clone().refresh());
            }
            (2 * schedule.took).clamp(PATIENCE[0], PATIENCE[1])
        };
        let is_new = tokio::time::timeout(patience, latest.changed()).await.is_ok();
        let survey = Arc::clone(&latest.borrow());
        if is_new { survey } else { Arc::new(survey.overdue()) }
    }

    async fn refresh(self) {
        let began = Instant::now();
        let survey = self.gather(Pace::Polled).await;
        let mut schedule = self.0.schedule.lock();
        if survey.is_complete() {
            schedule.took = began.elapsed().saturating_sub(survey.waited);
        }
        schedule.fresh_until = Some(Instant::now() + FRESH_FOR.max(4 * schedule.took));
        schedule.is_running = false;
        self.0.latest.send_replace(survey);
    }

    fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let dependent = self.0.store.dependent();
        self.0.store.home_backend().tasks().spawn(name, async move {
            tokio::select! {
                () = dependent.stopping() => {}
                () = task => {}
            }
        });
    }

    /// A [page](crate::workflow::Workflows::page) of several services' runs. It has only those with
    /// `text` in their ids, in any case, and no damaged ones.
    pub async fn runs(
        services: &[&ServiceSurvey],
        filter: &RunFilter,
        text: &str,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<FoundRuns> {
        let workflows: Vec<_> = services.iter().map(|one| one.service.workflows()).collect();
        let (runs, cursor) =
            page_of(&workflows, filter, text, limit.clamp(1, MAX_PAGE_RUNS), cursor).await?;
        let name = |(place, run): (usize, RunStatus)| {
            let service = &services[place].service;
            (service.name().clone(), service.environment().clone(), run)
        };
        Ok(FoundRuns { runs: runs.into_iter().map(name).collect(), cursor })
    }
}

fn no_answer() -> Error {
    Error::unavailable("the store does not answer")
}
