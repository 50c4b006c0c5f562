//! Looking after one run.

use std::collections::BTreeMap;

use lockstead_core::{Error, ErrorKind, MemoryAccount, Reservation, Result, suggestion, value};
use serde_json::Value;

use super::{RunState, RunStatus, Workflows, lifecycle::Snapshot};

/// A run, by its id. Making one does no I/O, and dropping one changes nothing.
#[derive(Clone, Debug)]
pub struct Run {
    pub(super) workflows: Workflows,
    pub(super) id: String,
}

impl Run {
    /// Its id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How it and its tasks stand.
    pub async fn status(&self) -> Result<RunStatus> {
        self.workflows.describe(&self.id, self.workflows.engine().snapshot(&self.id, false).await)
    }

    /// Waits until it has ended, through any outage, and says how. Meanwhile this process helps to
    /// notice a worker that has died.
    pub async fn wait(&self) -> Result<RunStatus> {
        let engine = self.workflows.engine();
        loop {
            let mut ending = engine.ending_of(&self.id);
            if let Some(ended) =
                self.look().await?.filter(|status| status.state != RunState::Running)
            {
                return Ok(ended);
            }
            tokio::select! {
                _ = ending.changed() => {}
                () = engine.context.timer.next_poll() => {}
            }
        }
    }

    /// The status, unless the store is away. An end is one that no failover can take back.
    pub(super) async fn look(&self) -> Result<Option<RunStatus>> {
        let engine = self.workflows.engine();
        let mut snapshot = engine.snapshot(&self.id, false).await;
        match &snapshot {
            Ok(running @ Snapshot { record: Some(record), plan, .. })
                if running.state().ended.is_none() =>
            {
                engine.listen();
                engine.observe_record(record);
                engine.tick(Some(plan.definition.live));
            }
            // A run is archived only once its end is durable.
            Ok(Snapshot { record: None, .. }) => {}
            _ => snapshot = engine.snapshot(&self.id, true).await,
        }
        match self.workflows.describe(&self.id, snapshot) {
            Err(error) if error.is_transient() => Ok(None),
            status => status.map(Some),
        }
    }

    /// The result of a task, once it has one.
    pub async fn result(&self, task: &str) -> Result<Option<Value>> {
        let engine = self.workflows.engine();
        let run = engine.snapshot(&self.id, false).await?;
        let ids = || run.plan.tasks().iter().map(|task| task.id.as_str());
        let place = ids().position(|id| id == task).ok_or_else(|| {
            let fault = format!("the run has no task {task:.200?}{}", suggestion(task, ids()));
            Error::new(ErrorKind::NotFound, fault)
        })?;
        engine.result(run.plan.definition.root, &run.state().tasks[place]).await
    }

    /// Every result so far, by task.
    pub async fn results(&self) -> Result<BTreeMap<String, Value>> {
        self.results_within(&mut MemoryAccount::default().empty()).await
    }

    /// The same [results](Self::results), with a reservation that grows to cover them and their text.
    pub async fn results_within(
        &self,
        memory: &mut Reservation,
    ) -> Result<BTreeMap<String, Value>> {
        let engine = self.workflows.engine();
        let mut results = BTreeMap::new();
        let run = engine.snapshot(&self.id, false).await?;
        for (task, slot) in run.plan.tasks().iter().zip(&run.state().tasks) {
            let result = engine.result(run.plan.definition.root, slot).await?;
            memory.grow(3 * result.as_ref().map_or(0, value::size))?;
            results.extend(result.map(|result| (task.id.clone(), result)));
        }
        Ok(results)
    }

    /// Ends it and its sub-runs, unless it has ended. From when this returns, its attempts' results
    /// and fenced writes are refused; their workers stop them as soon as they hear.
    pub async fn cancel(&self) -> Result<()> {
        self.workflows.engine().cancel(&self.id).await
    }

    /// Gives fresh attempts to the tasks that stopped it, are parked or never ran, non-idempotent
    /// ones included. What has succeeded stays done.
    pub async fn retry(&self) -> Result<()> {
        self.workflows.engine().retry(&self.id).await
    }

    /// Removes a run that has ended, with its results, which frees its id.
    pub async fn remove(&self) -> Result<()> {
        self.workflows.engine().remove(&self.id).await
    }
}
