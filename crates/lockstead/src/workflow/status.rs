//! How a run stands, for people and programs. Pure.

use std::{fmt, time::Duration};

use lockstead_core::Error;
use serde::Serialize;

use super::{
    Progress,
    records::{RunPlan, RunRecord, Stage, TaskRecord},
};
use crate::context::millis;

/// How a run stands. Every state but the first is an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    /// Some task has yet to end.
    Running,
    /// Every task succeeded, or failed in a way that lets the run continue.
    Succeeded,
    /// A task failed and stopped it.
    Failed,
    /// All else is done, and a parked task waits for somebody to retry the run.
    Parked,
    /// Somebody cancelled it.
    Cancelled,
    /// Its records cannot be read. It can be cancelled, or else removed.
    Damaged,
}

/// How a task stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    /// For its parents.
    Waiting,
    /// For its delay or its backoff.
    Delayed,
    /// For a worker.
    Ready,
    /// A worker has it.
    Running,
    /// It has succeeded, and waits for its sub-runs.
    Joining,
    /// It has a result.
    Succeeded,
    /// It has no attempts left, or asked for none.
    Failed,
    /// Its worker was lost in its last attempt, so nobody knows what that did.
    Parked,
    /// The run stopped first, or a parent is parked.
    Skipped,
    /// The run was cancelled first.
    Cancelled,
}

impl TaskState {
    /// Whether it stays so unless somebody retries the run.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Waiting | Self::Delayed | Self::Ready | Self::Running | Self::Joining)
    }
}

impl fmt::Display for RunState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for TaskState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A run at one time. Times are by wall clocks, in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RunStatus {
    /// Its id.
    pub id: String,
    /// How it stands.
    pub state: RunState,
    /// When it was submitted.
    pub submitted_ms: Option<u64>,
    /// When it ended.
    pub ended_ms: Option<u64>,
    /// The schedule that started it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// The time of that tick, or its graph's `start_at`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduled_for_ms: Option<u64>,
    /// The run that waits for it.
    pub parent: Option<String>,
    /// What is wrong with it, if it is damaged.
    pub damage: Option<String>,
    /// Its tasks, each after its parents.
    pub tasks: Vec<TaskStatus>,
}

/// A task at one time.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TaskStatus {
    /// Its id.
    pub id: String,
    /// Its type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The ids of its parents.
    pub after: Vec<String>,
    /// How it stands.
    pub state: TaskState,
    /// How often it has been claimed.
    pub attempts: u32,
    /// When its last attempt started.
    pub started_ms: Option<u64>,
    /// How long that took, or has taken so far.
    pub took_ms: Option<u64>,
    /// Who runs it.
    pub worker: Option<String>,
    /// How far it says that it has come.
    pub progress: Option<Progress>,
    /// Why its last attempt failed.
    pub error: Option<String>,
    /// Whether its failure is what stopped the run.
    pub stopped_run: bool,
    /// The runs that it has started.
    pub sub_runs: Vec<String>,
}

impl RunStatus {
    pub(super) fn of(plan: &RunPlan, live: &RunRecord, wall: Duration) -> Self {
        let task = |&place: &usize| TaskStatus::of(plan, place, &live.tasks[place], millis(wall));
        Self {
            id: live.id.clone(),
            state: live.state(),
            submitted_ms: Some(plan.definition.submitted),
            ended_ms: live.ended,
            schedule: plan.definition.tick.as_ref().map(|(name, _)| name.clone()),
            scheduled_for_ms: plan.definition.scheduled_for(),
            parent: plan.definition.parent.as_ref().map(|(id, _)| id.clone()),
            damage: None,
            tasks: plan.edges.order.iter().map(task).collect(),
        }
    }

    pub(super) fn damaged(id: &str, cause: &Error) -> Self {
        let id = id.to_owned();
        let state = RunState::Damaged;
        let damage = Some(cause.to_string());
        Self {
            id,
            state,
            submitted_ms: None,
            ended_ms: None,
            schedule: None,
            scheduled_for_ms: None,
            parent: None,
            damage,
            tasks: Vec::new(),
        }
    }

    /// The task that kept it from succeeding: the one that stopped it, or else one that is parked.
    pub fn culprit(&self) -> Option<&TaskStatus> {
        let parked = || self.tasks.iter().find(|task| task.state == TaskState::Parked);
        self.tasks.iter().find(|task| task.stopped_run).or_else(parked)
    }

    /// The task with this id.
    pub fn task(&self, id: &str) -> Option<&TaskStatus> {
        self.tasks.iter().find(|task| task.id == id)
    }
}

impl TaskStatus {
    fn of(plan: &RunPlan, place: usize, slot: &TaskRecord, wall: u64) -> Self {
        let (state, claim) = match &slot.stage {
            Stage::Waiting => (TaskState::Waiting, None),
            Stage::Ready { due, .. } if *due > wall => (TaskState::Delayed, None),
            Stage::Ready { .. } => (TaskState::Ready, None),
            Stage::Running(claim) => (TaskState::Running, Some(claim)),
            Stage::Joining => (TaskState::Joining, None),
            Stage::Succeeded => (TaskState::Succeeded, None),
            Stage::Failed { .. } => (TaskState::Failed, None),
            Stage::Parked => (TaskState::Parked, None),
            Stage::Skipped => (TaskState::Skipped, None),
            Stage::Cancelled => (TaskState::Cancelled, None),
        };
        let tasks = plan.tasks();
        Self {
            id: tasks[place].id.clone(),
            kind: tasks[place].kind.clone(),
            after: plan.edges.parents[place]
                .iter()
                .map(|parent| tasks[*parent].id.clone())
                .collect(),
            state,
            attempts: slot.attempts,
            started_ms: slot.started,
            took_ms: slot.took.or(slot.started.map(|started| wall.saturating_sub(started))),
            worker: claim.map(|claim| claim.worker.clone()),
            progress: claim.and_then(|claim| claim.progress.clone()),
            error: slot.error.clone(),
            stopped_run: slot.stage == Stage::Failed { stops: true },
            sub_runs: slot.sub_runs.keys().cloned().collect(),
        }
    }
}
