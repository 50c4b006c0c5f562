//! A run's definition over its life: submitted, archived and retried.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::BoxFuture;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Durability, Record, RecordWrite, Version, WriteOutcome},
};
use serde::Serialize;

use super::{
    Graph, RunState,
    cache::{CachedState, RunReply},
    engine::Engine,
    graph::check_id,
    history::history_key,
    interest::topic,
    records::{
        Definition, Ended, RunPlan, RunRecord, Stage, SubRun, TOPIC, TaskRecord, ended_key, run_key,
    },
    transition::{Answer, RunRequest},
};
use crate::{
    context::{Format, decode, durable_write, millis, random_id},
    lease::{LeaseId, run_state_key},
};

/// A run as it was at one time.
pub(super) struct Snapshot {
    pub plan: RunPlan,
    pub state: RunRecord,
    /// Its live record, unless it has been archived.
    pub record: Option<Record>,
}

impl Snapshot {
    pub(super) fn state(&self) -> &RunRecord {
        &self.state
    }
}

/// What to notify so that waiters hear, and the workers with some tags.
pub(super) fn topics(tags: &BTreeSet<String>) -> Vec<String> {
    tags.iter().map(|tag| topic(tag)).chain([TOPIC.to_owned()]).collect()
}

impl RunPlan {
    /// The plan of a run that is about to be submitted.
    pub(super) fn draft(graph: &Graph, root: u64, submitted: u64) -> Result<Self> {
        let edges = graph.check()?;
        let graph = graph.clone();
        let definition = Definition {
            format: Format,
            graph,
            root,
            live: root,
            submitted,
            parent: None,
            tick: None,
            outcome: None,
        };
        Ok(Self { version: Version(0), definition, edges })
    }
}

fn damaged(id: &str, cause: &Error) -> Error {
    match cause.kind() {
        ErrorKind::Incompatible => cause.clone().context(format_args!("the run {id:?} is damaged")),
        _ => cause.clone(),
    }
}

impl Engine {
    /// Creates a record that the next definition relies on.
    pub(super) async fn create_ahead(
        &self,
        key: &str,
        value: &(impl Serialize + Sync),
    ) -> Result<WriteOutcome<Version>> {
        let write =
            RecordWrite { durability: Durability::Ordered, ..durable_write(key, None, value) };
        self.batched.write(write).await
    }

    /// Writes a definition, which commits the records that were created ahead of it, and tells the workers with some tags.
    pub(super) async fn commit(
        &self,
        id: &str,
        expect: Option<Version>,
        definition: &Definition,
        tags: &BTreeSet<String>,
    ) -> Result<WriteOutcome<Version>> {
        let notify = topics(tags);
        let write = RecordWrite { notify, ..durable_write(&run_key(id), expect, definition) };
        self.batched.write(write).await
    }

    pub(super) async fn plan_of(&self, id: &str, is_certain: bool) -> Result<Option<RunPlan>> {
        let record = self.read(&run_key(id), is_certain).await?;
        record.as_ref().map(RunPlan::decode).transpose().map_err(|error| damaged(id, &error))
    }

    pub(super) async fn require(&self, id: &str, is_certain: bool) -> Result<RunPlan> {
        check_id("a run's id", id)?;
        let missing = || {
            Error::new(ErrorKind::NotFound, format!("{} has no run {id:?}", self.context.namespace))
        };
        self.plan_of(id, is_certain).await?.ok_or_else(missing)
    }

    pub(super) async fn snapshot(&self, id: &str, is_certain: bool) -> Result<Snapshot> {
        self.snapshot_of(id, self.require(id, is_certain).await?, is_certain).await
    }

    pub(super) async fn snapshot_of(
        &self,
        id: &str,
        plan: RunPlan,
        is_certain: bool,
    ) -> Result<Snapshot> {
        let Snapshot { plan, state, record } =
            self.snapshot_without_pages(id, plan, is_certain).await?;
        match self.with_pages(state).await {
            Ok(state) => Ok(Snapshot { plan, state, record }),
            // Its pages go when it is removed.
            Err(error) => self.require(id, true).await.and(Err(damaged(id, &error))),
        }
    }

    pub(super) async fn snapshot_without_pages(
        &self,
        id: &str,
        mut plan: RunPlan,
        is_certain: bool,
    ) -> Result<Snapshot> {
        let mut is_confirmed = false;
        loop {
            if let Some(state) = plan.definition.outcome.take() {
                return Ok(Snapshot { plan, state, record: None });
            }
            let key = run_state_key(plan.definition.live);
            if let Some(record) = self.read(&key, is_certain || is_confirmed).await? {
                let state = decode(&record).and_then(|state| plan.check(&state).map(|()| state));
                return Ok(Snapshot {
                    state: state.map_err(|e| damaged(id, &e))?,
                    plan,
                    record: Some(record),
                });
            }
            // It has usually just been archived.
            let later = self.require(id, true).await?;
            if is_confirmed && later.version == plan.version {
                return Err(damaged(id, &Error::incompatible("its state is missing")));
            }
            plan = later;
            is_confirmed = true;
        }
    }

    /// Starts a run, unless one with this id and graph exists.
    #[tracing::instrument(level = "debug", skip_all, fields(run = id))]
    pub(super) async fn submit(
        self: &Arc<Self>,
        id: &str,
        graph: &Graph,
        parent: Option<(String, u64)>,
    ) -> Result<()> {
        check_id("a run's id", id)?;
        let wall = self.wall();
        let mut plan = RunPlan::draft(graph, random_id(), millis(wall))?;
        plan.definition.parent = parent;
        let state = RunRecord::new(id.to_owned(), plan.definition.root, graph.tasks.len(), wall);
        match self.launch(&plan, None, state).await? {
            Some(existing) if existing.definition.graph != plan.definition.graph => {
                Err(Error::new(
                    ErrorKind::Conflict,
                    format!(
                        "the run {id:?} exists with another graph; choose another id, or remove that run"
                    ),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Writes a live record, and commits it with a definition over `expect`. If another definition
    /// got there first, that is returned.
    async fn launch(
        &self,
        plan: &RunPlan,
        expect: Option<Version>,
        mut state: RunRecord,
    ) -> Result<Option<RunPlan>> {
        let _dependent = self.context.dependent();
        state.advance(plan, self.wall());
        state.update_search_fields(plan, self.wall());
        let live = plan.definition.live;
        let state = Arc::new(state);
        let live_key = run_state_key(live);
        let attempt = async |is_retry: bool| {
            loop {
                // After a lost reply the run may have come and gone, and must not come again.
                let existing = if is_retry { self.plan_of(&state.id, true).await? } else { None };
                if let Some(existing) = existing.filter(|existing| Some(existing.version) != expect)
                {
                    return Ok(Some(existing));
                }
                let created = self.create_ahead(&live_key, &*state).await?;
                match (
                    created,
                    self.commit(&state.id, expect, &plan.definition, &state.tags).await?,
                ) {
                    (WriteOutcome::Applied(version), WriteOutcome::Applied(defined))
                        if self.cache().interest.is_following() =>
                    {
                        let plan = RunPlan { version: defined, ..plan.clone() };
                        self.on_submitted(
                            plan,
                            CachedState { version, live: Arc::clone(&state), is_own: true },
                        );
                        return Ok(None);
                    }
                    (_, WriteOutcome::Applied(_)) => return Ok(None),
                    (_, WriteOutcome::Conflict) => match self.plan_of(&state.id, true).await? {
                        None if expect.is_none() => {}
                        None => return self.require(&state.id, true).await.map(Some),
                        existing => return Ok(existing),
                    },
                }
            }
        };
        let existing = self.context.retry(attempt).await?;
        if existing.as_ref().is_some_and(|existing| existing.definition.live != live) {
            // One that stays is removed as an orphan.
            let _ = self.context.records().delete(&live_key).await;
        }
        Ok(existing)
    }

    /// Moves the last state of a run into its definition. Any process may, and again after a crash.
    pub(super) async fn archive(self: &Arc<Self>, plan: &RunPlan, state: &RunRecord) -> Result<()> {
        let &Definition { live, root, .. } = &plan.definition;
        let id = &state.id;
        // Nobody waits for its sub-runs any more.
        let sub_runs = state.tasks.iter().flat_map(|slot| &slot.sub_runs);
        for (sub_run, _) in sub_runs.filter(|(_, one)| **one != SubRun::Succeeded) {
            match self.cancel(sub_run).await {
                Err(error) if error.is_transient() => return Err(error),
                _ => {}
            }
        }
        let listing = ended_key(state.expires(&plan.definition.graph), live);
        let history = history_key(state, live);
        let ended =
            Ended { format: Format, id: id.clone(), root, live, history: Some(history.clone()) };
        let _ = tokio::try_join!(
            self.create_ahead(&listing, &ended),
            self.create_ahead(&history, &ended)
        )?;
        let definition = Definition { outcome: Some(state.clone()), ..plan.definition.clone() };
        let mut version = Some(plan.version);
        while version.is_some()
            && self.commit(id, version, &definition, &BTreeSet::new()).await?
                == WriteOutcome::Conflict
        {
            let current = self.plan_of(id, true).await?;
            let is_open =
                |plan: &RunPlan| plan.definition.live == live && plan.definition.outcome.is_none();
            version = current.filter(is_open).map(|plan| plan.version);
        }
        self.batched.delete(run_state_key(live)).await?;
        self.forget(live);
        plan.definition.parent.iter().for_each(|(_, parent)| self.tell(*parent, RunRequest::Tick));
        Ok(())
    }

    /// Boxed, since cancelling a run cancels its sub-runs.
    pub(super) fn cancel<'a>(self: &'a Arc<Self>, id: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let plan = self.require(id, true).await?;
            let live = plan.definition.live;
            match self.snapshot(id, true).await {
                Ok(Snapshot { record: None, .. }) => Ok(()),
                Ok(_) => {
                    let [cancelled] = self.ask(live, [RunRequest::Cancel]);
                    cancelled.await.map(drop)
                }
                // Nothing is known of its tasks any more, so a retry starts from the beginning.
                Err(error) if error.kind() == ErrorKind::Incompatible => {
                    self.fences.delete_all_of(&LeaseId::Task(id.to_owned(), live)).await?;
                    let mut state = RunRecord::new(
                        id.to_owned(),
                        plan.definition.root,
                        plan.tasks().len(),
                        self.wall(),
                    );
                    state.is_cancelled = true;
                    state.advance(&plan, self.wall());
                    self.archive(&plan, &state).await
                }
                Err(error) => Err(error),
            }
        })
    }

    /// Boxed, since retrying a run retries its sub-runs.
    pub(super) fn retry<'a>(self: &'a Arc<Self>, id: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let refusal =
                |why| Err(Error::new(ErrorKind::Conflict, format!("the run {id:?} {why}")));
            loop {
                let Snapshot { mut plan, state, record } = self.snapshot(id, true).await?;
                match state.state() {
                    RunState::Succeeded => return refusal("has succeeded"),
                    RunState::Running
                        if state.tasks.iter().any(|slot| slot.stage == Stage::Parked) =>
                    {
                        let [unparked] = self.ask(plan.definition.live, [RunRequest::Unpark]);
                        if let RunReply::Answer(Answer::Done) = unparked.await? {
                            return Ok(());
                        }
                    }
                    RunState::Running => {
                        return refusal("is still running, and has no parked task");
                    }
                    _ if record.is_some() => self.archive(&plan, &state).await?,
                    _ => {
                        let history = history_key(&state, plan.definition.live);
                        let state = state.retried(self.wall());
                        let unfinished = state
                            .tasks
                            .iter()
                            .filter(|slot| matches!(slot.stage, Stage::Waiting | Stage::Joining));
                        for sub_run in unfinished.flat_map(TaskRecord::awaited) {
                            match self.retry(sub_run).await {
                                Err(error) if error.is_transient() => return Err(error),
                                _ => {}
                            }
                        }
                        plan.definition.live = random_id();
                        self.launch(&plan, Some(plan.version), state).await?;
                        // One that stays is passed over, and goes when its time is up.
                        let _ = self.context.records().delete(&history).await;
                        return Ok(());
                    }
                }
            }
        })
    }
}
