//! The task that makes all of one process's changes to one run. What is asked while it writes goes
//! into the next write together.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lockstead_core::{
    ErrorKind, Result,
    seam::{RecordWrite, WriteOutcome},
};

use super::{
    RunState,
    cache::{CachedState, QueuedRequest, RunReply},
    claim::UnstartedClaim,
    claim_request::is_repeatable,
    engine::Engine,
    interest::tags,
    lifecycle::topics,
    records::{RunPlan, RunRecord, Stage, SubRun, run_key},
    transition::{Answer, RunRequest, deposed},
};
use crate::{
    context::{Dependent, Freshness, decode, durable_write, millis},
    lease::run_state_key,
};

/// A live record that no definition names by then was left by a submitter that died.
const ORPHANED_AFTER: Duration = Duration::from_secs(3600);

/// An orphan must also have been seen unchanged for this long, since the submitter's clock may be far behind.
const ORPHAN_WATCH: Duration = Duration::from_secs(60);

/// How much a round must know about the record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Knowledge {
    Remembered,
    Peeked,
    Certain,
}

/// The answers to a batch, and the state that they are true of, if the run is live.
struct Served {
    answers: Vec<Result<Answer>>,
    state: Option<(Arc<RunPlan>, Arc<RunRecord>)>,
}

/// Boxed, since one run's end has other runs driven.
pub(super) fn drive(
    engine: Arc<Engine>,
    live: u64,
    dependent: Dependent,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let driver = Driver { engine, live };
        let _dependent = dependent;
        while let Some(batch) = driver.next_batch() {
            driver.serve(batch).await;
            // Whoever has just been answered may have more to ask.
            tokio::task::yield_now().await;
        }
    })
}

struct Driver {
    engine: Arc<Engine>,
    live: u64,
}

impl Driver {
    fn next_batch(&self) -> Option<Vec<QueuedRequest>> {
        let mut cache = self.engine.cache();
        let cached = cache.run(self.live);
        let mut batch = std::mem::take(&mut cached.queue);
        batch.retain(|pending| {
            let is_abandoned = pending.reply.as_ref().is_some_and(|reply| reply.is_closed());
            !(is_abandoned && pending.claimed_type().is_some())
        });
        cached.is_driven = !batch.is_empty();
        let is_wanted = cached.view.is_some() || cached.was_reported;
        if batch.is_empty() && !is_wanted {
            cache.clear(self.live);
        } else if batch.is_empty() {
            self.engine.reoffer(&mut cache, self.live);
        }
        (!batch.is_empty()).then_some(batch)
    }

    async fn serve(&self, batch: Vec<QueuedRequest>) {
        let engine = &self.engine;
        let requests = batch.iter().map(|pending| &pending.request);
        let requests: Vec<_> = requests.cloned().collect();
        let rounds = engine.context.retry(|is_retry| self.settle(&requests, is_retry)).await;
        let Served { answers, state } = rounds.unwrap_or_else(|error| {
            if error.kind() == ErrorKind::Incompatible {
                engine.set_aside(self.live, &error);
            }
            Served { answers: requests.iter().map(|_| Err(error.clone())).collect(), state: None }
        });
        // Before the answers, so that whoever has ended a task finds its children.
        engine.reoffer(&mut engine.cache(), self.live);
        for (pending, answer) in batch.into_iter().zip(answers) {
            let reply = answer.map(|answer| match (answer, &state) {
                (Answer::Claimed(token), Some((plan, state))) => {
                    RunReply::Claimed(UnstartedClaim::new(engine, self.live, token, plan, state))
                }
                (answer, _) => RunReply::Answer(answer),
            });
            pending.reply.map(|sender| sender.send(reply));
        }
        if state.iter().any(|(_, state)| state.claims().any(|(_, claim)| claim.is_void)) {
            engine.tell(self.live, RunRequest::Tick);
        }
        if let Some((plan, state)) = state.filter(|(_, state)| state.ended.is_some()) {
            // If this fails, the next scan of any process comes back to it.
            let archived = engine.archive(&plan, &state).await;
            drop(archived.inspect_err(|error| tracing::debug!(%error, "a run was not archived")));
        }
    }

    /// Answers from a state that a write or a linearizable read has proven current.
    async fn settle(&self, requests: &[RunRequest], is_retry: bool) -> Result<Served> {
        let mut knowledge = if is_retry { Knowledge::Peeked } else { Knowledge::Remembered };
        loop {
            let (view, seen) = self.look(knowledge, requests).await?;
            let served = match &view {
                Some(view) => self.revise(view, requests).await?,
                None => Some((Self::refusals(requests), false)),
            };
            let is_idle = |answer: &Result<Answer>| *answer == Ok(Answer::Nothing);
            knowledge = match served {
                None => Knowledge::Peeked,
                Some((served, is_written)) => {
                    let is_held = || !self.engine.cache().run(self.live).held.is_empty();
                    let needs_proof = !served.answers.iter().all(is_idle)
                        || served.state.as_ref().is_some_and(|(_, state)| state.ended.is_some())
                        || view.is_none() && is_held();
                    if is_written || seen == Knowledge::Certain || !needs_proof {
                        if view.is_none() {
                            self.engine.forget(self.live);
                        }
                        return Ok(served);
                    }
                    Knowledge::Certain
                }
            };
        }
    }

    fn refusals(requests: &[RunRequest]) -> Served {
        let refusal = |request: &RunRequest| match request {
            RunRequest::Renew(..) | RunRequest::End(..) | RunRequest::AddSubRun(..) => {
                Err(deposed())
            }
            _ => Ok(Answer::Nothing),
        };
        Served { answers: requests.iter().map(refusal).collect(), state: None }
    }

    async fn look(
        &self,
        knowledge: Knowledge,
        requests: &[RunRequest],
    ) -> Result<(Option<CachedState>, Knowledge)> {
        // A durable write learns of a conflict only after the disk, so among rivals it looks first.
        let remembered = self.engine.cache().run(self.live).view.clone().filter(|view| view.is_own);
        let is_tick = |request: &RunRequest| matches!(request, RunRequest::Tick);
        if knowledge == Knowledge::Remembered
            && remembered.is_some()
            && !requests.iter().all(is_tick)
        {
            return Ok((remembered, knowledge));
        }
        let knowledge = knowledge.max(Knowledge::Peeked);
        let key = run_state_key(self.live);
        let record = match knowledge {
            Knowledge::Certain => self.engine.read(&key, true).await?,
            _ => self.engine.context.records().fetch(&key, Freshness::Peek).await?,
        };
        let Some(record) = record else { return Ok((None, knowledge)) };
        let view = CachedState {
            version: record.version,
            live: Arc::new(decode(&record)?),
            is_own: false,
        };
        self.engine.observe(self.live, view.clone(), true);
        Ok((Some(view), knowledge))
    }

    /// Applies the requests and writes what changes. `None` is a conflict.
    async fn revise(
        &self,
        view: &CachedState,
        requests: &[RunRequest],
    ) -> Result<Option<(Served, bool)>> {
        let engine = &self.engine;
        let wall = self.engine.wall();
        let is_idle = |request: &RunRequest| match request {
            RunRequest::Claim(wanted) => {
                view.live.best_for(wanted, wall).is_none()
                    && view.live.claims().all(|(_, claim)| claim.ticket != wanted.ticket)
            }
            other => matches!(other, RunRequest::Tick),
        };
        if requests.iter().all(is_idle)
            && !engine.cache().run(self.live).needs_tick(engine.now(), wall)
        {
            return Ok(Some((Self::refusals(requests), false)));
        }
        let Some(plan) = self.plan(&view.live).await? else {
            return Ok(Some((Self::refusals(requests), false)));
        };

        let mut draft = RunRecord::clone(&view.live);
        let answers: Vec<_> =
            requests.iter().map(|request| draft.apply(&plan, request, wall)).collect();
        let overdue: Vec<_> = {
            let mut cache = engine.cache();
            let now = engine.now();
            let cached = cache.run(self.live);
            draft
                .claims()
                .filter_map(|(place, claim)| Some((place, cached.overdue(claim, now)?)))
                .collect()
        };
        for (place, cause) in overdue {
            draft.depose(&plan, place, cause, wall);
        }
        self.join_sub_runs(&plan, &mut draft).await?;
        draft.advance(&plan, wall);
        if draft == *view.live && !draft.has_stale_search_fields(wall) {
            return Ok(Some((
                Served { answers, state: Some((plan, Arc::clone(&view.live))) },
                false,
            )));
        }
        let written = self.write(&plan, view, draft).await?;
        Ok(written.map(|state| (Served { answers, state: Some((plan, state)) }, true)))
    }

    /// The run's plan, unless no definition names this live record.
    async fn plan(&self, state: &RunRecord) -> Result<Option<Arc<RunPlan>>> {
        let engine = &self.engine;
        let known = engine.cache().run(self.live).plan.clone();
        let plan = match known {
            Some(plan) => Some(plan),
            None => {
                let record = engine.read(&run_key(&state.id), true).await?;
                record.as_ref().map(RunPlan::decode).transpose()?.map(Arc::new)
            }
        };
        match plan.filter(|plan| plan.definition.live == self.live) {
            Some(plan) if plan.definition.outcome.is_none() => {
                plan.check(state)?;
                engine.cache().run(self.live).plan = Some(Arc::clone(&plan));
                return Ok(Some(plan));
            }
            None if state.ended.is_none() && !self.is_orphan(state) => {
                // The definition may have arrived while the read was on its way back.
                let mut cache = engine.cache();
                let cached = cache.run(self.live);
                cached.is_dormant = cached.plan.is_none();
            }
            _ => {
                engine.context.records().delete(&run_state_key(self.live)).await?;
                engine.forget(self.live);
            }
        }
        Ok(None)
    }

    fn is_orphan(&self, state: &RunRecord) -> bool {
        let engine = &self.engine;
        millis(engine.wall()).saturating_sub(state.created) >= millis(ORPHANED_AFTER)
            && engine.cache().run(self.live).unchanged_for(engine.now()) >= ORPHAN_WATCH
    }

    async fn join_sub_runs(&self, plan: &RunPlan, draft: &mut RunRecord) -> Result<()> {
        for place in 0..draft.tasks.len() {
            let slot = &mut draft.tasks[place];
            let mut setback = None;
            let mut is_open = false;
            if slot.stage != Stage::Joining || draft.is_cancelled {
                continue;
            }
            for id in slot.awaited().cloned().collect::<Vec<_>>() {
                match self.engine.snapshot(&id, true).await.map(|sub_run| sub_run.state().state()) {
                    Ok(RunState::Running) => is_open = true,
                    Ok(RunState::Succeeded) => _ = slot.sub_runs.insert(id, SubRun::Succeeded),
                    Ok(other) => setback = Some(format!("its sub-run {id} ended as {other}")),
                    Err(error) if error.is_transient() => return Err(error),
                    // Without its result, a retry runs the task again, which starts the sub-run anew.
                    Err(error) => (slot.result, setback) = (None, Some(error.to_string())),
                }
            }
            if !is_open {
                draft.join(plan, place, setback, self.engine.wall());
            }
        }
        Ok(())
    }

    async fn write(
        &self,
        plan: &RunPlan,
        view: &CachedState,
        mut draft: RunRecord,
    ) -> Result<Option<Arc<RunRecord>>> {
        // The tasks whose workers must hear of this write.
        let mut news = Vec::new();
        for ((before, after), task) in view.live.tasks.iter().zip(&draft.tasks).zip(plan.tasks()) {
            if matches!(after.stage, Stage::Ready { .. }) && after.stage != before.stage {
                news.push(task);
            }
            let Stage::Running(claim) = &before.stage else { continue };
            if !matches!(&after.stage, Stage::Running(same) if same.token == claim.token) {
                // Its worker did not ask for this end.
                if after.settled != Some(claim.token) {
                    news.push(task);
                }
                if let Some(fence) = claim.fence {
                    self.engine.fences.delete(fence).await?;
                }
            }
        }
        draft.writes += 1;
        draft.update_search_fields(plan, self.engine.wall());
        self.engine.write_page(&view.live, &mut draft).await?;
        let notify = if news.is_empty() { Vec::new() } else { topics(&tags(news.into_iter())) };
        let write = durable_write(&run_state_key(self.live), Some(view.version), &draft);
        let written = self.engine.batched.write(RecordWrite { notify, ..write }).await?;
        let WriteOutcome::Applied(version) = written else { return Ok(None) };
        log_endings(plan, &view.live, &draft);
        let live = Arc::new(draft);
        self.engine.observe(
            self.live,
            CachedState { version, live: Arc::clone(&live), is_own: true },
            false,
        );
        self.forget_ended_requests(&view.live, &live).await;
        Ok(Some(live))
    }

    async fn forget_ended_requests(&self, before: &RunRecord, after: &RunRecord) {
        let repeatable = before.claims().filter(|(_, claim)| is_repeatable(claim.ticket));
        let ended = repeatable.filter(|(place, claim)| {
            !matches!(&after.tasks[*place].stage, Stage::Running(same) if same.ticket == claim.ticket)
        });
        let tickets: Vec<_> = ended.map(|(_, claim)| claim.ticket).collect();
        let forget = |ticket| self.engine.forget_request(ticket, self.live);
        futures_util::future::join_all(tickets.into_iter().map(forget)).await;
    }
}

/// Logs each attempt that a write has ended.
fn log_endings(plan: &RunPlan, before: &RunRecord, after: &RunRecord) {
    for (place, claim) in before.claims() {
        let state = &after.tasks[place];
        if matches!(&state.stage, Stage::Running(same) if same.token == claim.token) {
            continue;
        }
        let run = after.id.as_str();
        let task = plan.tasks()[place].id.as_str();
        let error = state.error.as_deref();
        let was_given_back = state.attempts < before.tasks[place].attempts;
        if state.settled == Some(claim.token) {
            tracing::debug!(run, task, error, "a task's attempt has ended");
        } else if !was_given_back {
            tracing::info!(
                run,
                task,
                worker = claim.worker,
                error,
                "a task was taken from its worker"
            );
        }
    }
}
