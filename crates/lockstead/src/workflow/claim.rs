//! Claiming a task, keeping it, and reporting how it ended.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Error, ErrorKind, Result, seam::WriteOutcome, time::Deadline};
use serde_json::Value;

use super::{
    Assignment, Attempt, Consequence, Failure, Graph, Progress, Run, TaskType, Workflows,
    attempt::Shared,
    cache::RunReply,
    claim_request,
    engine::Engine,
    graph::check_id,
    records::{Claim, RunPlan, RunRecord, Stage, TaskRecord},
    time::timestamp,
    transition::{Answer, ClaimRequest, RunRequest, deposed},
};
use crate::{
    context::{encode, random_id},
    lease::{Fence, LeaseId, check_lease, is_fit_to_start, renew_every, valid_for},
};

/// A claim that has been written and whose work has not begun. Dropping it gives the task back.
pub(super) struct UnstartedClaim {
    engine: Arc<Engine>,
    live: u64,
    token: u64,
    plan: Arc<RunPlan>,
    state: Arc<RunRecord>,
    is_taken: bool,
}

impl Drop for UnstartedClaim {
    fn drop(&mut self) {
        // A repetition of its request may have got it, or may yet come for it.
        let is_repeatable = |(_, claim): (_, &Claim)| {
            claim.token == self.token && claim_request::is_repeatable(claim.ticket)
        };
        if !self.is_taken && !self.state.claims().any(is_repeatable) {
            self.engine.tell(self.live, RunRequest::Unclaim(self.token));
        }
    }
}

impl UnstartedClaim {
    pub(super) fn new(
        engine: &Arc<Engine>,
        live: u64,
        token: u64,
        plan: &Arc<RunPlan>,
        state: &Arc<RunRecord>,
    ) -> Self {
        let engine = Arc::clone(engine);
        let plan = Arc::clone(plan);
        let state = Arc::clone(state);
        Self { engine, live, token, plan, state, is_taken: false }
    }

    /// The attempt, unless the claim, which was sent at `sent`, can no longer be relied on.
    async fn begin(mut self, workflows: &Workflows, mut sent: Duration) -> Result<Option<Attempt>> {
        let engine = Arc::clone(&self.engine);
        let plan = Arc::clone(&self.plan);
        let state = Arc::clone(&self.state);
        let Some((place, claim)) = state.claims().find(|(_, claim)| claim.token == self.token)
        else {
            return Ok(None);
        };
        let task = &plan.tasks()[place];
        let lease = claim.lease();
        let root = plan.definition.root;
        // Only wall clocks can say how long ago a repeated request was first granted.
        let is_repeated = claim_request::is_repeatable(claim.ticket) && claim.beat > 0;
        let started = state.tasks[place].started.filter(|_| is_repeated);
        let spent = started.map(|at| engine.wall().saturating_sub(Duration::from_millis(at)));
        let left = task.timeout.map(|limit| limit.saturating_sub(spent.unwrap_or_default()));
        let times_out = left.map_or(Duration::MAX, |left| sent.saturating_add(left));
        let fence = Fence::new(
            engine.context.namespace.clone(),
            LeaseId::Task(state.id.clone(), self.live),
            self.token,
        );
        let mut assignment = Assignment {
            run: state.id.clone(),
            id: task.id.clone(),
            kind: task.kind.clone(),
            version: task.version.clone(),
            input: task.input.clone(),
            run_input: plan.definition.graph.input.clone(),
            results: BTreeMap::new(),
            errors: BTreeMap::new(),
            attempt: state.tasks[place].attempts,
            idempotency_key: format!("{root:014x}-{place}"),
            scheduled_for: plan.definition.scheduled_for().map(|time| timestamp(time).to_string()),
        };
        let parents = &plan.edges.parents[place];
        let outcomes = async {
            let with_result =
                async |slot: TaskRecord| Ok::<_, Error>((engine.result(root, &slot).await?, slot));
            let slots = engine.tasks_of(&state, parents).await?;
            stream::iter(Vec::from_iter(slots.into_iter().map(with_result)))
                .buffered(16)
                .try_collect::<Vec<_>>()
                .await
        };
        // Large results take a while to read.
        let renew = async {
            loop {
                engine.context.timer.sleep(renew_every(lease)).await;
                let asked = engine.now();
                sent = workflows.renew_lease(&fence, None).await.map(|_| asked)?;
            }
        };
        let results = tokio::select! {
            biased;
            failed = renew => failed,
            results = outcomes => results,
        };
        let results = match results {
            Err(error) if error.kind() == ErrorKind::LockLost => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Incompatible => {
                self.is_taken = true;
                let failure = Failure::new(Consequence::GiveUp, error);
                engine.tell(self.live, RunRequest::End(self.token, Err(failure)));
                return Ok(None);
            }
            results => results?,
        };
        for (parent, (result, slot)) in parents.iter().zip(results) {
            let id = plan.tasks()[*parent].id.clone();
            if slot.stage == Stage::Succeeded {
                assignment.results.insert(id, result.unwrap_or_default());
            } else {
                assignment.errors.insert(id, slot.error.unwrap_or_default());
            }
        }
        if !is_fit_to_start(lease, sent, engine.now()) {
            return Ok(None);
        }
        let until = times_out.min(sent + valid_for(lease));
        let deadline = Arc::new(Deadline::new(Arc::clone(&engine.context.timer.clock), until));
        self.is_taken = engine.cache().hold(self.live, self.token, &deadline);
        let workflows = workflows.clone();
        let task = task.clone();
        let shared = Shared { workflows, assignment, task, fence, lease, times_out, deadline };
        Ok(self.is_taken.then(|| Attempt(Arc::new(shared))))
    }
}

/// Offers a run's tasks again when it is dropped, since the claim that took one may never be sent.
struct TakenOffer<'a> {
    engine: &'a Engine,
    live: u64,
}

impl Drop for TakenOffer<'_> {
    fn drop(&mut self) {
        self.engine.reoffer(&mut self.engine.cache(), self.live);
    }
}

/// What a worker asks for.
#[derive(Clone, Debug)]
pub struct ClaimOptions {
    /// The tasks that it does.
    pub kind: TaskType,
    /// What a run's status calls it. It need not be unique.
    pub name: String,
    /// How long its tasks wait for it once it stops renewing.
    pub lease: Duration,
}

impl ClaimOptions {
    pub(super) fn check(&self) -> Result<()> {
        check_id("a task's type", &self.kind.0)?;
        check_id("a task's version", &self.kind.1)?;
        check_id("a worker's name", &self.name)?;
        check_lease(self.lease)
    }

    fn request(&self, at_least: i32, ticket: Option<u64>) -> RunRequest {
        let kind = self.kind.clone();
        let worker = self.name.clone();
        let lease = self.lease;
        let ticket = ticket.unwrap_or_else(random_id);
        RunRequest::Claim(ClaimRequest { kind, worker, lease, ticket, at_least })
    }
}

/// The steps of an attempt, for workers that are not a [`Worker`](super::Worker). A fence names the
/// attempt, so each step may come from another process.
impl Workflows {
    /// Claims the best ready task of a type, waiting up to `wait` for one. The caller must send a
    /// [heartbeat](Self::heartbeat) within [`Attempt::remaining`].
    pub async fn claim(&self, options: &ClaimOptions, wait: Duration) -> Result<Option<Attempt>> {
        self.claim_with(None, options, wait).await
    }

    /// The same, and safe to repeat after a lost reply: for as long as the claim of a `request` id
    /// stands, a call with that id gets it again, renewed, through any process.
    pub async fn claim_as(
        &self,
        request: &str,
        options: &ClaimOptions,
        wait: Duration,
    ) -> Result<Option<Attempt>> {
        LeaseId::Named(request.to_owned()).check().map_err(|e| e.context("the request's id"))?;
        let TaskType(kind, version) = &options.kind;
        let ticket = claim_request::ticket_of(&encode(&[kind, version, request]));
        self.claim_with(Some(ticket), options, wait).await
    }

    #[tracing::instrument(name = "claim", level = "debug", skip_all, fields(kind = options.kind.0))]
    async fn claim_with(
        &self,
        ticket: Option<u64>,
        options: &ClaimOptions,
        wait: Duration,
    ) -> Result<Option<Attempt>> {
        options.check()?;
        let engine = self.engine();
        let give_up_at = engine.context.timer.after(wait);
        engine.follow(Some(&options.kind)).await?;
        let mut unchecked = ticket;
        let mut noted = None;
        loop {
            if let Some(ticket) = unchecked.take() {
                let earlier = engine.run_of_request(ticket).await?;
                noted = earlier.map(|(_, version)| version);
                if let Some((live, _)) = earlier
                    && let Some(attempt) = self.claim_in(live, options, Some(ticket)).await?
                {
                    return Ok(Some(attempt));
                }
            }
            let offered = engine.offered.notified();
            if engine.context.is_closed() {
                return Err(Error::shut_down());
            }
            let offer = engine.cache().take(&options.kind, engine.wall());
            match offer {
                Some(live) => {
                    let _taken = ticket.map(|_| TakenOffer { engine, live });
                    if let Some(ticket) = ticket {
                        match engine.note_request(ticket, live, noted).await? {
                            WriteOutcome::Applied(version) => noted = Some(version),
                            WriteOutcome::Conflict => {
                                unchecked = Some(ticket);
                                continue;
                            }
                        }
                    }
                    if let Some(attempt) = self.claim_in(live, options, ticket).await? {
                        return Ok(Some(attempt));
                    }
                }
                None if engine.now() >= give_up_at => return Ok(None),
                None => {
                    let due_in = engine.cache().next_due_in(&options.kind, engine.wall());
                    let timer = &engine.context.timer;
                    let until = give_up_at.min(timer.after(due_in.unwrap_or(Duration::MAX)));
                    let offered = engine.context.closed.run_until_cancelled(offered);
                    engine.context.tasks().wait_for(timer.until(until, offered)).await?;
                }
            }
        }
    }

    async fn claim_in(
        &self,
        live: u64,
        options: &ClaimOptions,
        ticket: Option<u64>,
    ) -> Result<Option<Attempt>> {
        let sent = self.engine().now();
        let [claimed] = self.engine().ask(live, [options.request(i32::MIN, ticket)]);
        match self.begin(claimed.await, sent).await {
            // One damaged run holds up no other.
            Err(error) if error.kind() == ErrorKind::Incompatible => Ok(None),
            attempt => attempt,
        }
    }

    async fn begin(&self, reply: Result<RunReply>, sent: Duration) -> Result<Option<Attempt>> {
        match reply? {
            RunReply::Claimed(grant) => grant.begin(self, sent).await,
            RunReply::Answer(_) => Ok(None),
        }
    }

    /// Renews a claim. It returns how long after this call began the claim can be relied on, and
    /// fails with [`LockLost`](ErrorKind::LockLost) if the attempt no longer has its task.
    ///
    /// This process counts a task's timeout from when it first saw the claim. If another made the
    /// claim, the caller must also keep to that one's [`Attempt::time_left`].
    pub async fn heartbeat(&self, attempt: &Fence, progress: Option<Progress>) -> Result<Duration> {
        let engine = self.engine();
        let (_, live) = self.attempt_of(attempt)?;
        let began = engine.now();
        let leased = self.renew_lease(attempt, progress).await?;
        let times_out = engine.cache().times_out(live, attempt.token()).ok_or_else(deposed)?;
        if engine.now() >= times_out {
            return Err(deposed());
        }
        Ok(leased.min(times_out - began))
    }

    /// A heartbeat that leaves the task's timeout to the caller.
    pub(super) async fn renew_lease(
        &self,
        attempt: &Fence,
        progress: Option<Progress>,
    ) -> Result<Duration> {
        let (_, live) = self.attempt_of(attempt)?;
        let [renewed] = self.engine().ask(live, [RunRequest::Renew(attempt.token(), progress)]);
        match renewed.await? {
            RunReply::Answer(Answer::Renewed(lease)) => Ok(valid_for(lease)),
            _ => Err(deposed()),
        }
    }

    /// Records how an attempt ended. Repeating that is harmless, and an attempt that no longer has
    /// its task gets [`LockLost`](ErrorKind::LockLost).
    pub async fn complete(&self, attempt: &Fence, ending: Result<Value, Failure>) -> Result<()> {
        self.complete_and_claim(attempt, &ending, None).await.map(drop)
    }

    /// The same, and in the same write claims the run's next task, unless a better one waits elsewhere.
    #[tracing::instrument(name = "complete", level = "debug", skip_all, fields(?attempt))]
    pub(super) async fn complete_and_claim(
        &self,
        attempt: &Fence,
        ending: &Result<Value, Failure>,
        next: Option<&ClaimOptions>,
    ) -> Result<Option<Attempt>> {
        let engine = self.engine();
        let (id, live) = self.attempt_of(attempt)?;
        let token = attempt.token();
        let end = RunRequest::End(
            token,
            match ending {
                Ok(result) => Ok(self.keep(attempt, result).await?),
                Err(failure) => Err(failure.clone()),
            },
        );
        let follow_on = next.map_or(RunRequest::Tick, |options| {
            options.request(
                engine.cache().best_priority(&options.kind, engine.wall()).unwrap_or(i32::MIN),
                None,
            )
        });
        let sent = engine.now();
        let [ended, claimed] = engine.ask(live, [end, follow_on]);
        match ended.await {
            // The first report may have been recorded, and its run archived since.
            Err(error) if error.kind() == ErrorKind::LockLost => {
                match engine.snapshot(id, true).await {
                    Ok(run) if run.state().has_settled(token) => Ok(None),
                    Err(unsure) if unsure.is_transient() => Err(unsure),
                    _ => Err(error),
                }
            }
            Err(error) => Err(error),
            Ok(_) => Ok(self.begin(claimed.await, sent).await.unwrap_or(None)),
        }
    }

    /// Starts a run that the attempt's task waits for, once the attempt itself has succeeded. The task
    /// fails if the sub-run does not succeed. Any attempt that gives the same graph gets the same run.
    pub async fn submit_under(&self, attempt: &Fence, graph: &Graph) -> Result<Run> {
        graph.check()?;
        let engine = self.engine();
        let (parent, live) = self.attempt_of(attempt)?;
        let hash = blake3::hash(encode(graph).as_bytes());
        let [added] = engine.ask(live, [RunRequest::AddSubRun(attempt.token(), hash)]);
        let RunReply::Answer(Answer::SubRun(id)) = added.await? else { return Err(deposed()) };
        self.storage.locks.start_sweeping();
        engine.submit(&id, graph, Some((parent.to_owned(), live))).await?;
        // A run that ended meanwhile found nothing to cancel.
        if engine.snapshot(parent, true).await?.state().ended.is_some() {
            engine.cancel(&id).await?;
        }
        Ok(self.run(id))
    }

    /// The id and live record of the run that a fence is from.
    pub(super) fn attempt_of<'a>(&self, fence: &'a Fence) -> Result<(&'a str, u64)> {
        match fence.lease() {
            LeaseId::Task(id, live) if *fence.namespace() == self.engine().context.namespace => {
                Ok((id, *live))
            }
            _ => Err(Error::invalid(format!(
                "that is not the fence of a task of `{}`",
                self.storage.name
            ))),
        }
    }
}
