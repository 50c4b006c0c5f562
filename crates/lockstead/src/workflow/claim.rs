//! Claiming a task, keeping it, and reporting how it ended.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Error, ErrorKind, Result, time::Deadline};
use serde_json::Value;

use super::{
    Assignment, Attempt, Consequence, Failure, Graph, Progress, Run, TaskType, Workflows,
    attempt::Shared,
    board::Reply,
    engine::Engine,
    graph::check_id,
    lifecycle,
    records::{Live, Plan, Stage},
    transition::{Answer, Request, Wish, deposed},
};
use crate::{
    lock::{Fence, LockId, check_lease, grace},
    stored::{self, random_id},
};

/// A claim that has been written and whose work has not begun. Dropping it gives the task back.
pub(super) struct Grant {
    engine: Arc<Engine>,
    live: u64,
    token: u64,
    plan: Arc<Plan>,
    state: Arc<Live>,
    is_taken: bool,
}

impl Drop for Grant {
    fn drop(&mut self) {
        if !self.is_taken {
            self.engine.tell(self.live, Request::Unclaim(self.token));
        }
    }
}

impl Grant {
    pub(super) fn new(
        engine: &Arc<Engine>,
        live: u64,
        token: u64,
        plan: &Arc<Plan>,
        state: &Arc<Live>,
    ) -> Self {
        let (engine, plan, state) = (Arc::clone(engine), Arc::clone(plan), Arc::clone(state));
        Self { engine, live, token, plan, state, is_taken: false }
    }

    /// The attempt, unless the claim, which was sent at `sent`, can no longer be relied on.
    async fn begin(mut self, workflows: &Workflows, mut sent: Duration) -> Result<Option<Attempt>> {
        let (engine, plan, state) =
            (Arc::clone(&self.engine), Arc::clone(&self.plan), Arc::clone(&self.state));
        let Some((place, claim)) = state.claims().find(|(_, claim)| claim.token == self.token)
        else {
            return Ok(None);
        };
        let (task, lease, root) = (&plan.tasks()[place], claim.lease(), plan.definition.root);
        let times_out = task.timeout.map_or(Duration::MAX, |limit| sent.saturating_add(limit));
        let fence = Fence::new(
            engine.table.namespace.clone(),
            LockId::Task(state.id.clone(), self.live),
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
        };
        let outcomes = stream::iter(plan.edges.parents[place].clone()).map(|parent| {
            let (engine, slot) = (&engine, &state.tasks[parent]);
            async move { Ok::<_, Error>((parent, engine.result(root, slot).await?)) }
        });
        // Large results take a while to read.
        let renew = async {
            loop {
                engine.table.sleep(lease / 4).await;
                let asked = engine.now();
                sent = workflows.renew_lease(&fence, None).await.map(|_| asked)?;
            }
        };
        let results = tokio::select! {
            biased;
            failed = renew => failed,
            results = outcomes.buffered(16).try_collect::<Vec<_>>() => results,
        };
        let results = match results {
            Err(error) if error.kind() == ErrorKind::LockLost => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Incompatible => {
                self.is_taken = true;
                let failure = Failure::new(Consequence::GiveUp, error);
                engine.tell(self.live, Request::End(self.token, Err(failure)));
                return Ok(None);
            }
            results => results?,
        };
        for (parent, result) in results {
            let (id, slot) = (plan.tasks()[parent].id.clone(), &state.tasks[parent]);
            if slot.stage == Stage::Succeeded {
                assignment.results.insert(id, result.unwrap_or_default());
            } else {
                assignment.errors.insert(id, slot.error.clone().unwrap_or_default());
            }
        }
        if engine.now() >= sent + lease / 2 {
            return Ok(None);
        }
        let until = times_out.min(sent + lease - grace(lease));
        let deadline = Arc::new(Deadline::new(Arc::clone(engine.table.clock()), until));
        self.is_taken = engine.board().hold(self.live, self.token, &deadline);
        let (workflows, task) = (workflows.clone(), task.clone());
        let shared = Shared { workflows, assignment, task, fence, lease, times_out, deadline };
        Ok(self.is_taken.then(|| Attempt(Arc::new(shared))))
    }
}

/// What a worker asks for.
#[derive(Clone, Debug)]
pub struct Claimant {
    /// The tasks that it does.
    pub kind: TaskType,
    /// What a run's status calls it. It need not be unique.
    pub name: String,
    /// How long its tasks wait for it once it stops renewing.
    pub lease: Duration,
}

impl Claimant {
    pub(super) fn check(&self) -> Result<()> {
        check_id("a task's type", &self.kind.0)?;
        check_id("a task's version", &self.kind.1)?;
        check_id("a worker's name", &self.name)?;
        check_lease(self.lease)
    }

    fn wish(&self, at_least: i32) -> Request {
        let (kind, worker, lease) = (self.kind.clone(), self.name.clone(), self.lease);
        Request::Claim(Wish { kind, worker, lease, ticket: random_id(), at_least })
    }
}

/// The steps of an attempt, for workers that are not a [`Worker`](super::Worker). A fence names the
/// attempt, so each step may come from another process.
impl Workflows {
    /// Claims the best ready task of a type, waiting up to `wait` for one. The caller must send a
    /// [heartbeat](Self::heartbeat) within [`Attempt::remaining`].
    pub async fn claim(&self, claimant: &Claimant, wait: Duration) -> Result<Option<Attempt>> {
        claimant.check()?;
        let engine = self.engine();
        let give_up_at = engine.table.after(wait);
        engine.mirror().await?;
        loop {
            let offered = engine.offered.notified();
            if engine.table.is_closed() {
                return Err(Error::shut_down());
            }
            let offer = engine.board().take(&claimant.kind, engine.wall());
            match offer {
                Ok(live) => {
                    let (sent, [claimed]) =
                        (engine.now(), engine.ask(live, [claimant.wish(i32::MIN)]));
                    match self.begin(claimed.await, sent).await {
                        // One damaged run holds up no other.
                        Err(error) if error.kind() == ErrorKind::Incompatible => {}
                        Ok(None) => {}
                        attempt => return attempt,
                    }
                }
                Err(_) if engine.now() >= give_up_at => return Ok(None),
                Err(due_in) => {
                    let until = give_up_at.min(engine.table.after(due_in.unwrap_or(Duration::MAX)));
                    engine.table.until(until, offered).await;
                }
            }
        }
    }

    async fn begin(&self, reply: Result<Reply>, sent: Duration) -> Result<Option<Attempt>> {
        match reply? {
            Reply::Grant(grant) => grant.begin(self, sent).await,
            Reply::Answer(_) => Ok(None),
        }
    }

    /// Renews a claim. It returns how long after this call began the claim can be relied on, and
    /// fails with [`LockLost`](ErrorKind::LockLost) if the attempt no longer has its task.
    ///
    /// This process counts a task's timeout from when it first saw the claim. If another made the
    /// claim, the caller must also keep to that one's [`Attempt::time_left`].
    pub async fn heartbeat(&self, attempt: &Fence, progress: Option<Progress>) -> Result<Duration> {
        let (engine, (_, live)) = (self.engine(), self.attempt_of(attempt)?);
        let began = engine.now();
        let leased = self.renew_lease(attempt, progress).await?;
        let times_out = engine.board().times_out(live, attempt.token()).ok_or_else(deposed)?;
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
        let [renewed] = self.engine().ask(live, [Request::Renew(attempt.token(), progress)]);
        match renewed.await? {
            Reply::Answer(Answer::Renewed(lease)) => Ok(lease - grace(lease)),
            _ => Err(deposed()),
        }
    }

    /// Records how an attempt ended. Repeating that is harmless, and an attempt that no longer has
    /// its task gets [`LockLost`](ErrorKind::LockLost).
    pub async fn complete(&self, attempt: &Fence, ending: Result<Value, Failure>) -> Result<()> {
        self.complete_and_claim(attempt, &ending, None).await.map(drop)
    }

    /// The same, and in the same write claims the run's next task, unless a better one waits elsewhere.
    pub(super) async fn complete_and_claim(
        &self,
        attempt: &Fence,
        ending: &Result<Value, Failure>,
        next: Option<&Claimant>,
    ) -> Result<Option<Attempt>> {
        let (engine, (id, live), token) =
            (self.engine(), self.attempt_of(attempt)?, attempt.token());
        let end = Request::End(
            token,
            match ending {
                Ok(result) => Ok(self.keep(attempt, result).await?),
                Err(failure) => Err(failure.clone()),
            },
        );
        let follow_on = next.map_or(Request::Tend, |claimant| {
            claimant.wish(
                engine.board().best_priority(&claimant.kind, engine.wall()).unwrap_or(i32::MIN),
            )
        });
        let (sent, [ended, claimed]) = (engine.now(), engine.ask(live, [end, follow_on]));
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
        lifecycle::check(graph)?;
        let (engine, (parent, live)) = (self.engine(), self.attempt_of(attempt)?);
        let hash = blake3::hash(stored::encode(graph).as_bytes());
        let [added] = engine.ask(live, [Request::AddSubRun(attempt.token(), hash)]);
        let Reply::Answer(Answer::SubRun(id)) = added.await? else { return Err(deposed()) };
        engine.submit(&id, graph, Some((parent.to_owned(), live))).await?;
        // A run that ended meanwhile found nothing to cancel.
        if engine.snapshot(parent, true).await?.state().ended.is_some() {
            engine.cancel(&id).await?;
        }
        Ok(self.run(id))
    }

    /// The id and live record of the run that a fence is from.
    pub(super) fn attempt_of<'a>(&self, fence: &'a Fence) -> Result<(&'a str, u64)> {
        match fence.lock() {
            LockId::Task(id, live) if *fence.namespace() == self.engine().table.namespace => {
                Ok((id, *live))
            }
            _ => Err(Error::invalid(format!(
                "that is not the fence of a task of `{}`",
                self.0.name()
            ))),
        }
    }
}
