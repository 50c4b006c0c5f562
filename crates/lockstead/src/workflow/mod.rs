//! Workflows: graphs of tasks, done by workers in any number of processes, with no leader.
//!
//! ```
//! use lockstead::{json, workflow::{Attempt, Graph, RunState, Task}};
//!
//! # #[tokio::main] async fn main() -> lockstead::Result<()> {
//! # let service = lockstead::Store::open("memory:").await?.service("media")?;
//! let workflows = service.workflows();
//! let double = async |_: Attempt, n: u64| Ok(2 * n);
//! tokio::spawn(workflows.worker().handle("double", 4, double).run());
//!
//! let run = workflows.submit(&Graph::new([Task::new("first", "double").input(json!(21))])).await?;
//! assert_eq!(run.wait().await?.state, RunState::Succeeded);
//! assert_eq!(run.result("first").await?, Some(json!(42)));
//! # Ok(()) }
//! ```
//!
//! A task may be started more than once, unless it says that it is not idempotent, and exactly one
//! result is recorded. Writes under an attempt's [fence](Attempt::fence) stop when it loses its task.

mod attempt;
mod cache;
mod claim;
mod claim_request;
mod clean;
mod driver;
mod engine;
mod events;
mod follow;
mod history;
mod interest;
mod lifecycle;
mod pages;
mod records;
mod results;
mod run;
mod schedule;
mod status;
mod transition;
mod trouble;
mod worker;

use std::{fmt, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use lockstead_core::{Error, ErrorKind, Result};

pub use self::{
    attempt::{Assignment, Attempt, Consequence, Failure},
    claim::ClaimOptions,
    events::Event,
    graph::{Graph, MAX_GRAPH_BYTES, MAX_ID_BYTES, MAX_TASKS, OnFailure, Task, TaskType},
    history::{MAX_PAGE_RUNS, RunFilter, RunPage},
    records::Progress,
    results::MAX_RESULT_BYTES,
    run::Run,
    schedule::{Missed, Overlap, Schedule, ScheduleHandle, ScheduleStatus},
    status::{RunState, RunStatus, TaskState, TaskStatus},
    time::parse_time,
    transition::{MAX_RUN_RESULT_BYTES, MAX_SUB_RUNS},
    worker::{MAX_CONCURRENCY, Worker},
};
pub(crate) use self::{
    engine::Engine,
    history::page_of,
    records::{RunRecord, without_claims},
    trouble::{Fault, KnownEndings, RunTrouble},
};
use self::{
    lifecycle::Snapshot,
    records::{RUN_KEYS, RunPlan, run_key},
};
use crate::{
    context::millis,
    definition::{graph, time},
    storage::Storage,
};

/// Graphs can be large, so few are read at a time.
const PAGE: usize = 32;

/// One service's runs. They need no declaration. Clones are cheap.
#[derive(Clone)]
pub struct Workflows {
    storage: Arc<Storage>,
    engine: Arc<Engine>,
}

impl fmt::Debug for Workflows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workflows({})", self.storage.namespace())
    }
}

impl Workflows {
    pub(crate) fn new(storage: Arc<Storage>, engine: Arc<Engine>) -> Self {
        Self { storage, engine }
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Starts a run under a new id, which begins with the time.
    pub async fn submit(&self, graph: &Graph) -> Result<Run> {
        let time = time::compact(millis(self.engine().wall()));
        self.submit_as(format!("{time}-{:012x}", rand::random::<u64>() >> 16), graph).await
    }

    /// Starts a run, unless it has been started: submitting one graph under one id again changes
    /// nothing, for as long as the run is kept. Another graph is a [`Conflict`](ErrorKind::Conflict).
    pub async fn submit_as(&self, id: impl Into<String>, graph: &Graph) -> Result<Run> {
        let run = self.run(id);
        self.engine().submit(&run.id, graph, None).await?;
        // Only now, since a sweep writes, and a graph that is refused must create nothing.
        self.storage.locks.start_sweeping();
        Ok(run)
    }

    /// The run with this id.
    pub fn run(&self, id: impl Into<String>) -> Run {
        Run { workflows: self.clone(), id: id.into() }
    }

    /// Every run that is kept, damaged ones too, in the order of their ids: all, or those after one.
    pub fn list(&self, after: Option<&str>) -> BoxStream<'static, Result<RunStatus>> {
        let start = (self.clone(), Some(run_key(after.unwrap_or_default())));
        let pages = futures_util::stream::try_unfold(start, async |(workflows, after)| {
            let Some(after) = after else { return Ok::<_, Error>(None) };
            let engine = workflows.engine();
            let mut page = Vec::new();
            let records: Vec<_> = engine
                .context
                .records()
                .between([&after, RUN_KEYS[1]], PAGE)
                .take(PAGE)
                .try_collect()
                .await?;
            for record in &records {
                let id = record.key.strip_prefix(RUN_KEYS[0]).unwrap_or_default();
                let snapshot =
                    async { engine.snapshot_of(id, RunPlan::decode(record)?, false).await };
                match workflows.describe(id, snapshot.await) {
                    Err(removed) if removed.kind() == ErrorKind::NotFound => {}
                    status => page.push(Ok(status?)),
                }
            }
            let next = records.get(PAGE - 1).map(|last| last.key.clone());
            Ok(Some((futures_util::stream::iter(page), (workflows, next))))
        });
        pages.try_flatten().boxed()
    }

    /// Removes the runs that have been kept for as long as their graphs say, and returns how many.
    /// A process with workers does this by itself every ten minutes, but leaves a failed or parked
    /// run for at least a week.
    pub async fn clean(&self) -> Result<u64> {
        self.engine().clean(clean::Cleaning::AsAsked).await
    }

    fn describe(&self, id: &str, snapshot: Result<Snapshot>) -> Result<RunStatus> {
        match snapshot {
            Ok(run) => Ok(RunStatus::of(&run.plan, run.state(), self.engine().wall())),
            Err(error) if error.kind() == ErrorKind::Incompatible => {
                Ok(RunStatus::damaged(id, &error))
            }
            Err(error) => Err(error),
        }
    }
}
