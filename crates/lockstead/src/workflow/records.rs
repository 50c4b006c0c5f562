//! How runs are stored.
//!
//! A run's *definition* is written at its start and its end, and names the one *live* record that
//! holds its state in between. Workers look only at live records, so runs that have ended cost them
//! nothing. Submitting writes a live record first: the definition is what commits it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use lockstead_core::{
    Error, Result,
    seam::{Record, Version},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Graph, Task, TaskType, graph::Edges, interest::LookAt, pages};
use crate::{
    context::{Format, decode, encode, is_default, millis},
    lease::{GrantRecord, RUN_STATE_KEYS},
};

pub(super) const RUN_FORMAT: u32 = 2;

/// What those watch who wait for runs to end. Workers have a topic for each type.
pub(super) const TOPIC: &str = "workflow";

pub(super) const RUN_KEYS: [&str; 2] = ["workflow/run/", "workflow/run0"];
pub(super) const ENDED_KEYS: [&str; 2] = ["workflow/ended/", "workflow/ended0"];

pub(super) fn run_key(id: &str) -> String {
    [RUN_KEYS[0], id].concat()
}

pub(super) fn parse_state_key(key: &str) -> Option<u64> {
    u64::from_str_radix(key.strip_prefix(RUN_STATE_KEYS[0])?, 16).ok()
}

/// Sorts the run that expires last first.
pub(super) fn ended_key(expires: u64, live: u64) -> String {
    format!("{}{:016x}/{live:x}", ENDED_KEYS[0], u64::MAX - expires)
}

/// The keys of a run's results begin with this and a slash.
pub(super) fn results_key(root: u64) -> String {
    format!("workflow/result/{root:x}")
}

/// It has the size in it, so that a result that was refused for its size is not taken for a
/// shorter one that the same attempt reports next.
pub(super) fn result_key(root: u64, token: u64, size: usize) -> String {
    format!("{}/{token:x}-{size:x}", results_key(root))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Definition {
    pub format: Format,
    pub graph: Graph,
    /// Tells this run from an earlier one with the same id.
    pub root: u64,
    /// Names its live record. A retry makes another.
    pub live: u64,
    pub submitted: u64,
    /// The id and live record of the run that waits for this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<(String, u64)>,
    /// The schedule that started it, and the time of that tick.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tick: Option<(String, u64)>,
    /// Its last state, once it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<RunRecord>,
}

impl Definition {
    /// The time that the run is for, if it was not simply submitted.
    pub(super) fn scheduled_for(&self) -> Option<u64> {
        self.tick
            .as_ref()
            .map(|(_, time)| *time)
            .or(self.graph.start_at.map(super::time::to_millis))
    }
}

/// Lists a run that has ended, by when it expires.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ended {
    pub format: Format,
    pub id: String,
    pub root: u64,
    pub live: u64,
    /// The key that lists it by state and time. Format 1 had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<String>,
}

/// A definition as it was read, and its graph's edges.
#[derive(Clone)]
pub(super) struct RunPlan {
    pub version: Version,
    pub definition: Definition,
    pub edges: Edges,
}

impl RunPlan {
    pub(super) fn decode(record: &Record) -> Result<Self> {
        let definition: Definition = decode(record)?;
        let edges = Edges::of(&definition.graph).map_err(|e| Error::incompatible(e.to_string()))?;
        let plan = Self { version: record.version, definition, edges };
        plan.definition.outcome.iter().try_for_each(|outcome| plan.check(outcome))?;
        Ok(plan)
    }

    /// Refuses a state that is not of this graph, so that a place in one is a place in the other.
    pub(super) fn check(&self, live: &RunRecord) -> Result<()> {
        if live.tasks.len() == self.tasks().len() {
            return Ok(());
        }
        Err(Error::incompatible("its state does not fit its graph"))
    }

    pub(super) fn tasks(&self) -> &[Task] {
        &self.definition.graph.tasks
    }
}

/// The state of a run. Times are by wall clock, in milliseconds, and decide nothing that must be safe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub(super) format: Format<RUN_FORMAT>,
    /// This and the tags say [who should read it](super::interest). Searches rely on its place.
    #[serde(default)]
    pub(super) look_at: LookAt,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) tags: BTreeSet<String>,
    pub(super) id: String,
    /// As in its definition.
    pub(super) root: u64,
    pub(super) created: u64,
    /// Counts writes, to tell a stale sight of the record from a fresh one.
    pub(super) writes: u64,
    pub(super) last_token: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_cancelled: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) ended: Option<u64>,
    /// The size of the results that are apart, of the tasks that are in pages.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) paged_bytes: usize,
    /// One for each task of the graph, in its order.
    #[serde(with = "pages")]
    pub(super) tasks: Vec<TaskRecord>,
}

/// The state of a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct TaskRecord {
    #[serde(skip_serializing_if = "is_default")]
    pub stage: Stage,
    #[serde(skip_serializing_if = "is_default")]
    pub attempts: u32,
    /// The attempts before the last retry by hand, which no longer count against it.
    #[serde(skip_serializing_if = "is_default")]
    pub forgiven: u32,
    /// When its last attempt started, and how long that took.
    #[serde(skip_serializing_if = "is_default")]
    pub started: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub took: Option<u64>,
    /// The token of the last attempt whose ending was recorded, so that a repeated report is known.
    #[serde(skip_serializing_if = "is_default")]
    pub settled: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub result: Option<StoredResult>,
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub sub_runs: BTreeMap<String, SubRun>,
    /// The [page](pages) that has all but its stage.
    #[serde(skip_serializing_if = "is_default")]
    pub page: Option<u64>,
    /// Only as it is stored: how many equal tasks follow it.
    #[serde(skip_serializing_if = "is_default")]
    pub repeats: usize,
}

/// What a sub-run is to its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SubRun {
    Awaited,
    /// Only an earlier attempt has started it.
    Abandoned,
    /// Noted, since it may be removed before its parent is done.
    Succeeded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    #[default]
    Waiting,
    /// It repeats the graph's type and priority, so that a worker can choose without the graph.
    Ready {
        kind: TaskType,
        priority: i32,
        due: u64,
    },
    Running(Box<Claim>),
    /// Its attempt succeeded, and its sub-runs have yet to.
    Joining,
    Succeeded,
    Failed {
        stops: bool,
    },
    Parked,
    Skipped,
    Cancelled,
}

/// One attempt's lease on its task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Claim {
    pub token: u64,
    /// Chosen by the claimant, which looks for it after a lost reply.
    pub ticket: u64,
    pub worker: String,
    pub lease_ms: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_ms: Option<u64>,
    /// Counts renewals.
    pub beat: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub progress: Option<Progress>,
    /// Its fence record, once it has made a fenced write. That must go before the claim does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fence: Option<u64>,
    /// It may neither renew nor write: it is being taken away, or the store has been restored,
    /// promoted or copied since it was made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_void: bool,
    /// Whether it is void for its timeout.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_late: bool,
}

impl Claim {
    pub(super) fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }
}

/// How far a running task says that it has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Progress {
    /// From 0 to 100.
    #[cfg_attr(feature = "openapi", schema(maximum = 100))]
    pub percent: u8,
    /// What it is doing.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
}

/// A task's result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StoredResult {
    Here(Value),
    /// In a record of its own, under the token that settled the task. This many bytes.
    Apart(usize),
}

impl StoredResult {
    pub(super) fn bytes_apart(&self) -> usize {
        if let Self::Apart(bytes) = self { *bytes } else { 0 }
    }
}

impl RunRecord {
    pub(super) fn expires(&self, graph: &Graph) -> u64 {
        self.ended.unwrap_or(self.created).saturating_add(millis(graph.keep))
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = (usize, &Claim)> {
        self.tasks.iter().enumerate().filter_map(|(place, slot)| match &slot.stage {
            Stage::Running(claim) => Some((place, &**claim)),
            _ => None,
        })
    }

    pub(super) fn claims_mut(&mut self) -> impl Iterator<Item = (usize, &mut Claim)> {
        self.tasks.iter_mut().enumerate().filter_map(|(place, slot)| match &mut slot.stage {
            Stage::Running(claim) => Some((place, &mut **claim)),
            _ => None,
        })
    }

    /// The claim with this token, unless it is void.
    pub(super) fn claim_mut(&mut self, token: u64) -> Option<(usize, &mut Claim)> {
        self.claims_mut().find(|(_, claim)| claim.token == token && !claim.is_void)
    }
}

impl GrantRecord for RunRecord {
    fn fence_of(&mut self, token: u64) -> Option<&mut Option<u64>> {
        self.claim_mut(token).map(|(_, claim)| &mut claim.fence)
    }

    fn encode_next(&mut self) -> String {
        self.writes += 1;
        encode(self)
    }
}

/// A live record whose claims are all void, or `None` for any other record.
pub(crate) fn without_claims(key: &str, value: &str) -> Option<String> {
    parse_state_key(key)?;
    let mut live: RunRecord = serde_json::from_str(value).ok()?;
    let mut has_changed = false;
    for (_, claim) in live.claims_mut().filter(|(_, claim)| !claim.is_void) {
        claim.is_void = true;
        claim.fence = None;
        has_changed = true;
    }
    Some(if has_changed { live.encode_next() } else { encode(&live) })
}
