//! Everything that can happen to a run, as a function of its state. Pure.
//!
//! Applying a request to a state that it has already changed gives the same answer again, so a
//! write whose outcome is unknown is simply read back and retried.

#[cfg(test)]
mod tests;

use std::{cmp::Reverse, time::Duration};

use lockstead_core::{Error, ErrorKind, Result};

use super::{
    Failure, OnFailure, Progress, RunState, Task, TaskType,
    attempt::Consequence,
    claim_request::is_repeatable,
    interest::LookAt,
    records::{Claim, RunPlan, RunRecord, Stage, StoredResult, SubRun, TaskRecord},
    time::to_millis,
};
use crate::{
    context::{Format, millis},
    lease::{Removal, next_removal, token_after},
};

/// The most bytes of JSON in all of a run's results together.
pub const MAX_RUN_RESULT_BYTES: usize = 64 << 20;

/// The most sub-runs of one task.
pub const MAX_SUB_RUNS: usize = 64;

/// Backoff doubles up to this, unless it starts higher.
const MAX_BACKOFF: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub(super) enum RunRequest {
    Claim(ClaimRequest),
    /// Gives back a claim whose work was never started.
    Unclaim(u64),
    Renew(u64, Option<Progress>),
    End(u64, Result<StoredResult, Failure>),
    /// Makes a task wait for the sub-run whose graph has this hash.
    AddSubRun(u64, blake3::Hash),
    Cancel,
    /// Gives the parked tasks of a run that is still going new attempts.
    Unpark,
    /// Asks for nothing but what time and other runs have made due.
    Tick,
}

#[derive(Clone, Debug)]
pub(super) struct ClaimRequest {
    pub kind: TaskType,
    pub worker: String,
    pub lease: Duration,
    pub ticket: u64,
    /// Other runs have tasks of this priority waiting.
    pub at_least: i32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    /// Nothing depends on whether the state was current.
    Nothing,
    Done,
    Claimed(u64),
    Renewed(Duration),
    SubRun(String),
}

/// What has run out for a claim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Overdue {
    Lease,
    Timeout,
}

pub(super) fn deposed() -> Error {
    let causes = "its lease or timeout ran out, it has ended, or its run was cancelled";
    Error::new(ErrorKind::LockLost, format!("the attempt no longer has its task: {causes}"))
}

/// Errors and notes are written with every later change to the run.
pub(super) fn shortened(text: &str) -> String {
    cut(text, 500)
}

/// The error that stops a run is the one that people need, and few writes follow it.
const MAX_FATAL_ERROR_BYTES: usize = 16 << 10;

fn cut(text: &str, bytes: usize) -> String {
    let end = text.floor_char_boundary(bytes);
    [&text[..end], if end < text.len() { "…" } else { "" }].concat()
}

impl RunRecord {
    pub(super) fn new(id: String, root: u64, tasks: usize, wall: Duration) -> Self {
        Self {
            format: Format,
            look_at: LookAt::AT_ONCE,
            tags: Default::default(),
            paged_bytes: 0,
            id,
            root,
            created: millis(wall),
            writes: 0,
            last_token: 0,
            is_cancelled: false,
            ended: None,
            tasks: vec![TaskRecord::default(); tasks],
        }
    }

    fn has(&self, is_it: impl Fn(&Stage) -> bool) -> bool {
        self.tasks.iter().any(|slot| is_it(&slot.stage))
    }

    pub(super) fn state(&self) -> RunState {
        match self.ended {
            None => RunState::Running,
            Some(_) if self.is_cancelled => RunState::Cancelled,
            Some(_) if self.has(|stage| *stage == Stage::Failed { stops: true }) => {
                RunState::Failed
            }
            Some(_) if self.has(|stage| *stage == Stage::Parked) => RunState::Parked,
            Some(_) => RunState::Succeeded,
        }
    }

    /// The place of the task that a request would get.
    pub(super) fn best_for(&self, wanted: &ClaimRequest, wall: Duration) -> Option<usize> {
        let ready = self.tasks.iter().enumerate().filter_map(|(place, slot)| match &slot.stage {
            Stage::Ready { kind, priority, due } => {
                (*kind == wanted.kind && *priority >= wanted.at_least && *due <= millis(wall))
                    .then_some((Reverse(*priority), place))
            }
            _ => None,
        });
        ready.min().map(|(.., place)| place)
    }

    pub(super) fn apply(
        &mut self,
        plan: &RunPlan,
        request: &RunRequest,
        wall: Duration,
    ) -> Result<Answer> {
        match request {
            RunRequest::Claim(wanted) => {
                // A task whose parent has just ended can go into the same write.
                self.advance(plan, wall);
                Ok(self.claim(plan, wanted, wall).map_or(Answer::Nothing, Answer::Claimed))
            }
            RunRequest::Unclaim(token) => {
                if let Some((place, _)) = self.claim_mut(*token) {
                    self.tasks[place].give_back(&plan.tasks()[place], wall);
                }
                Ok(Answer::Nothing)
            }
            RunRequest::Renew(token, progress) => {
                let (_, claim) = self.claim_mut(*token).ok_or_else(deposed)?;
                claim.beat += 1;
                if let Some(Progress { percent, note }) = progress {
                    claim.progress =
                        Some(Progress { percent: *percent.min(&100), note: shortened(note) });
                }
                Ok(Answer::Renewed(claim.lease()))
            }
            RunRequest::End(token, _) if self.has_settled(*token) => Ok(Answer::Done),
            RunRequest::End(token, ending) => {
                self.end(plan, *token, ending, wall).map(|()| Answer::Done)
            }
            RunRequest::AddSubRun(token, graph) => self.add_sub_run(plan, *token, graph),
            RunRequest::Cancel => {
                self.is_cancelled |= self.ended.is_none();
                Ok(Answer::Done)
            }
            RunRequest::Unpark if self.ended.is_some() || self.is_cancelled => Ok(Answer::Nothing),
            RunRequest::Unpark => {
                self.start_over(|stage| matches!(stage, Stage::Parked | Stage::Skipped));
                Ok(Answer::Done)
            }
            RunRequest::Tick => Ok(Answer::Nothing),
        }
    }

    pub(super) fn has_settled(&self, token: u64) -> bool {
        self.tasks.iter().any(|slot| slot.settled == Some(token))
    }

    fn claim(&mut self, plan: &RunPlan, wanted: &ClaimRequest, wall: Duration) -> Option<u64> {
        let earlier = self.claims().find(|(_, claim)| claim.ticket == wanted.ticket);
        if let Some(token) = earlier.map(|(_, earlier)| earlier.token) {
            let (_, earlier) = self.claim_mut(token)?;
            // A client counts its lease from when it sent the repetition.
            earlier.beat += u64::from(is_repeatable(wanted.ticket));
            return Some(token);
        }
        let place = self.best_for(wanted, wall)?;
        let token = token_after(self.last_token, wall);
        let slot = &mut self.tasks[place];
        slot.stage = Stage::Running(Box::new(Claim {
            token,
            ticket: wanted.ticket,
            worker: wanted.worker.clone(),
            lease_ms: millis(wanted.lease),
            timeout_ms: plan.tasks()[place].timeout.map(millis),
            beat: 0,
            progress: None,
            fence: None,
            is_void: false,
            is_late: false,
        }));
        for sub_run in slot.sub_runs.values_mut().filter(|one| **one == SubRun::Awaited) {
            *sub_run = SubRun::Abandoned;
        }
        // Counted now, since a task that kills its worker reports nothing later.
        slot.attempts = slot.attempts.saturating_add(1);
        slot.started = Some(millis(wall));
        slot.took = None;
        self.last_token = token;
        Some(token)
    }

    fn end(
        &mut self,
        plan: &RunPlan,
        token: u64,
        ending: &Result<StoredResult, Failure>,
        wall: Duration,
    ) -> Result<()> {
        let (place, _) = self.claim_mut(token).ok_or_else(deposed)?;
        let results =
            self.tasks.iter().filter_map(|slot| slot.result.as_ref()).chain(ending.iter());
        if self.paged_bytes + results.map(StoredResult::bytes_apart).sum::<usize>()
            > MAX_RUN_RESULT_BYTES
        {
            let limit = MAX_RUN_RESULT_BYTES >> 20;
            return Err(Error::invalid(format!("a run's results are at most {limit} MiB in all")));
        }
        let was_stopped = self.has(|stage| *stage == Stage::Failed { stops: true });
        let slot = &mut self.tasks[place];
        let task = &plan.tasks()[place];
        slot.settled = Some(token);
        match ending {
            Ok(result) => {
                slot.result = Some(result.clone());
                slot.error = None;
                slot.close(
                    if slot.awaited().next().is_none() { Stage::Succeeded } else { Stage::Joining },
                    wall,
                );
            }
            Err(Failure { message, consequence: Consequence::NotStarted }) => {
                slot.error = Some(shortened(message));
                slot.give_back(task, wall);
            }
            Err(Failure { message, consequence }) => {
                let stops = match consequence {
                    Consequence::Continue => false,
                    Consequence::Stop => true,
                    _ => task.on_failure == OnFailure::Stop,
                };
                let may_retry = *consequence == Consequence::Retry;
                slot.fail(task, message, may_retry, Stage::Failed { stops }, wall);
                if slot.stage == (Stage::Failed { stops: true }) && !was_stopped {
                    slot.error = Some(cut(message, MAX_FATAL_ERROR_BYTES));
                }
            }
        }
        Ok(())
    }

    fn add_sub_run(&mut self, plan: &RunPlan, token: u64, graph: &blake3::Hash) -> Result<Answer> {
        let (place, _) = self.claim_mut(token).ok_or_else(deposed)?;
        // The same for every attempt, so that a second one starts no second sub-run.
        let identity = format!("{} {place} {graph}", plan.definition.root);
        let id = format!("sub-{:.16}", blake3::hash(identity.as_bytes()).to_hex());
        let sub_runs = &mut self.tasks[place].sub_runs;
        if sub_runs.len() >= MAX_SUB_RUNS && !sub_runs.contains_key(&id) {
            return Err(Error::invalid(format!("a task has at most {MAX_SUB_RUNS} sub-runs")));
        }
        sub_runs.insert(id.clone(), SubRun::Awaited);
        Ok(Answer::SubRun(id))
    }

    /// Takes a task from a worker that has stopped renewing, or has run out of time. The driver
    /// deletes its fence before the write that removes the claim.
    pub(super) fn depose(&mut self, plan: &RunPlan, place: usize, cause: Overdue, wall: Duration) {
        let slot = &mut self.tasks[place];
        let task = &plan.tasks()[place];
        let Stage::Running(claim) = &mut slot.stage else { return };
        let is_timeout = cause == Overdue::Timeout;
        if next_removal(claim.fence, !claim.is_void) == Removal::Revoke {
            claim.is_void = true;
            claim.is_late = is_timeout;
            return;
        }
        let (message, last) = if is_timeout {
            (timed_out(task), Stage::Failed { stops: task.on_failure == OnFailure::Stop })
        } else {
            (format!("its worker, {}, died or lost touch", claim.worker), Stage::Parked)
        };
        slot.fail(task, &message, true, last, wall);
    }

    /// Ends a task whose sub-runs have all ended. `setback` is one that did not succeed.
    pub(super) fn join(
        &mut self,
        plan: &RunPlan,
        place: usize,
        setback: Option<String>,
        wall: Duration,
    ) {
        let slot = &mut self.tasks[place];
        let stops = plan.tasks()[place].on_failure == OnFailure::Stop;
        slot.close(
            if setback.is_some() { Stage::Failed { stops } } else { Stage::Succeeded },
            wall,
        );
        slot.error = setback;
    }

    /// The state that a retry by hand starts from. What has succeeded stays done.
    pub(super) fn retried(mut self, wall: Duration) -> Self {
        self.start_over(|stage| {
            !matches!(stage, Stage::Succeeded | Stage::Failed { stops: false })
        });
        Self { created: millis(wall), writes: 0, is_cancelled: false, ended: None, ..self }
    }

    fn start_over(&mut self, is_meant: impl Fn(&Stage) -> bool) {
        for slot in self.tasks.iter_mut().filter(|slot| is_meant(&slot.stage)) {
            // One that only its sub-runs held back is not run again.
            slot.stage = if slot.result.is_some() { Stage::Joining } else { Stage::Waiting };
            slot.forgiven = slot.attempts;
        }
    }

    /// Draws the consequences: readies the tasks whose parents have ended, skips those that can
    /// never start, and ends the run when nothing is left.
    pub(super) fn advance(&mut self, plan: &RunPlan, wall: Duration) {
        let is_stopped = self.has(|stage| *stage == Stage::Failed { stops: true });
        for &place in &plan.edges.order {
            let parents =
                || plan.edges.parents[place].iter().map(|parent| &self.tasks[*parent].stage);
            let next = match self.tasks[place].stage {
                Stage::Running(_) | Stage::Joining if self.is_cancelled => {
                    self.tasks[place].close(Stage::Cancelled, wall);
                    continue;
                }
                Stage::Waiting | Stage::Ready { .. } if self.is_cancelled => Stage::Cancelled,
                Stage::Waiting | Stage::Ready { .. } if is_stopped => Stage::Skipped,
                Stage::Waiting
                    if parents().any(|p| matches!(p, Stage::Parked | Stage::Skipped)) =>
                {
                    Stage::Skipped
                }
                Stage::Waiting
                    if parents().all(|p| matches!(p, Stage::Succeeded | Stage::Failed { .. })) =>
                {
                    let task = &plan.tasks()[place];
                    let start =
                        plan.definition.graph.start_at.filter(|_| parents().next().is_none());
                    let early = start
                        .map(|start| Duration::from_millis(to_millis(start)).saturating_sub(wall));
                    self.tasks[place].make_ready(
                        task,
                        task.delay + early.unwrap_or_default(),
                        wall,
                    );
                    continue;
                }
                _ => continue,
            };
            self.tasks[place].stage = next;
        }
        let is_open = |stage: &Stage| {
            matches!(
                stage,
                Stage::Waiting | Stage::Ready { .. } | Stage::Running(_) | Stage::Joining
            )
        };
        if !self.has(is_open) {
            self.ended.get_or_insert(millis(wall));
        }
    }
}

pub(super) fn timed_out(task: &Task) -> String {
    format!("timed out after {}", humantime::format_duration(task.timeout.unwrap_or_default()))
}

impl TaskRecord {
    pub(super) fn awaited(&self) -> impl Iterator<Item = &String> {
        self.sub_runs.iter().filter(|(_, one)| **one == SubRun::Awaited).map(|(id, _)| id)
    }

    fn make_ready(&mut self, task: &Task, wait: Duration, wall: Duration) {
        // One that need not wait must not depend on the clock of whoever claims it.
        let due = if wait.is_zero() { 0 } else { millis(wall + wait) };
        self.stage = Stage::Ready { kind: task.task_type(), priority: task.priority, due };
    }

    /// Undoes a claim whose work never began.
    fn give_back(&mut self, task: &Task, wall: Duration) {
        self.make_ready(task, Duration::ZERO, wall);
        self.attempts = self.attempts.saturating_sub(1);
        self.started = None;
    }

    fn close(&mut self, stage: Stage, wall: Duration) {
        self.stage = stage;
        self.took = self.started.map(|started| millis(wall).saturating_sub(started));
    }

    /// Ends an attempt, and either readies another or moves on to `last`.
    fn fail(&mut self, task: &Task, message: &str, may_retry: bool, last: Stage, wall: Duration) {
        self.error = Some(shortened(message));
        self.close(last, wall);
        let spent = self.attempts.saturating_sub(self.forgiven);
        if may_retry && task.idempotent && spent <= task.retries {
            let doubled =
                task.backoff.saturating_mul(2_u32.saturating_pow(spent.saturating_sub(1)));
            self.make_ready(task, doubled.min(MAX_BACKOFF.max(task.backoff)), wall);
        }
    }
}
