//! One attempt at a task, as its worker sees it.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use lockstead_core::{ErrorKind, Result, time::Deadline};
use serde::Serialize;
use serde_json::Value;

use super::{Graph, Progress, Run, Task, Workflows};
use crate::lease::{Fence, Lease, grace};

/// Why an attempt failed, and what follows. Any error converts into one that is retried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// What the run's status shows.
    pub message: String,
    /// What follows.
    pub consequence: Consequence,
}

/// What follows from a failed attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Consequence {
    /// Another attempt, while the task has retries left; then as its `on_failure` says.
    #[default]
    Retry,
    /// No further attempt, and then as its `on_failure` says.
    GiveUp,
    /// No further attempt, and the run goes on.
    Continue,
    /// No further attempt, and the run stops.
    Stop,
    /// The work never began, so this was no attempt. The task is ready again, even if it is not
    /// idempotent, and the worker should pause before it claims another.
    NotStarted,
}

impl Failure {
    /// A failure with this consequence.
    pub fn new(consequence: Consequence, message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), consequence }
    }
}

impl<E: fmt::Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(Consequence::Retry, error)
    }
}

/// What a worker is told about its task.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Assignment {
    /// The run's id.
    pub run: String,
    /// The task's id.
    pub id: String,
    /// The task's type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The type's version.
    pub version: String,
    /// The task's own input.
    pub input: Value,
    /// The input of the whole run.
    pub run_input: Value,
    /// The result of each parent that succeeded, by its id.
    pub results: BTreeMap<String, Value>,
    /// The error of each parent that failed and let the run continue.
    pub errors: BTreeMap<String, String>,
    /// Which attempt this is, counting from 1.
    pub attempt: u32,
    /// The same in every attempt at this task and in no other's, for systems that take one.
    pub idempotency_key: String,
    /// In RFC 3339, the time of the tick that started the run, or its graph's `start_at`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduled_for: Option<String>,
}

/// One attempt at a task. It reads as its [`Assignment`]. Clones are cheap.
#[derive(Clone)]
pub struct Attempt(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub workflows: Workflows,
    pub assignment: Assignment,
    pub task: Task,
    pub fence: Fence,
    pub lease: Duration,
    /// When the task's timeout runs out, on the lease clock.
    pub times_out: Duration,
    pub deadline: Arc<Deadline>,
}

impl std::ops::Deref for Attempt {
    type Target = Assignment;

    fn deref(&self) -> &Assignment {
        &self.0.assignment
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attempt({} at task {:?} of run {:?})", self.attempt, self.id, self.run)
    }
}

impl Lease for Attempt {
    fn token(&self) -> u64 {
        self.fence().token()
    }

    fn fence(&self) -> Option<&Fence> {
        Some(self.fence())
    }

    fn remaining(&self) -> Duration {
        self.remaining()
    }

    fn grace(&self) -> Duration {
        self.grace()
    }

    async fn lost(&self) {
        self.lost().await;
    }
}

impl AsRef<Fence> for Attempt {
    fn as_ref(&self) -> &Fence {
        self.fence()
    }
}

impl Attempt {
    /// What makes the store refuse this attempt's writes once it has lost its task. As text, it
    /// also names the attempt to any other process.
    pub fn fence(&self) -> &Fence {
        &self.0.fence
    }

    /// How long the task is sure to be this attempt's even if no renewal succeeds.
    pub fn remaining(&self) -> Duration {
        self.0.deadline.remaining()
    }

    /// How long it is until the task's timeout, if it has one. No renewal reaches past that.
    pub fn time_left(&self) -> Option<Duration> {
        let now = self.0.workflows.engine().now();
        self.0.task.timeout.map(|_| self.0.times_out.saturating_sub(now))
    }

    /// How long work has to stop after the task is [lost](Self::lost), before another attempt starts.
    pub fn grace(&self) -> Duration {
        grace(self.0.lease)
    }

    /// Resolves when the attempt has lost its task, timed out or been cancelled.
    pub async fn lost(&self) {
        self.0.deadline.passed().await;
    }

    /// Says how far the work has come, for the run's status. It renews the claim too.
    pub async fn progress(&self, percent: u8, note: impl Into<String>) -> Result<()> {
        self.renew(Some(Progress { percent, note: note.into() })).await
    }

    /// Starts a run that this task waits for; see [`Workflows::submit_under`].
    pub async fn start_sub_run(&self, graph: &Graph) -> Result<Run> {
        self.0.workflows.submit_under(self.fence(), graph).await
    }

    pub(super) async fn renew(&self, progress: Option<Progress>) -> Result<()> {
        let workflows = &self.0.workflows;
        let deadline = &self.0.deadline;
        let sent = workflows.engine().now();
        match workflows.renew_lease(self.fence(), progress).await {
            Ok(valid_for) => deadline.extend_to(self.0.times_out.min(sent + valid_for)),
            Err(error) => {
                if error.kind() == ErrorKind::LockLost || error.ends_holds() {
                    deadline.cut_short();
                }
                return Err(error);
            }
        }
        Ok(())
    }
}
