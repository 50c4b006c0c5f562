//! Which runs a process has reason to read. Pure.
//!
//! A live record starts with a time from which any worker should look at it, and a tag for each type
//! of task that has something to do. The store searches by those, so other runs never reach a worker.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use lockstead_core::seam::ValueFilter;
use serde::{Deserialize, Serialize};

use super::{
    Task, TaskType,
    records::{RUN_FORMAT, RunPlan, RunRecord, Stage, TOPIC},
};
use crate::context::millis;

/// A delayed task is shown to its workers this long before it is due, so that it starts on time.
const SOON_MS: u64 = 60_000;

/// When every worker should look at a record, by wall clock. Its text sorts as it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct LookAt(pub u64);

impl From<LookAt> for String {
    fn from(LookAt(time): LookAt) -> Self {
        format!("{:015}", time.min(LookAt::NEVER.0))
    }
}

impl TryFrom<String> for LookAt {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl LookAt {
    pub(super) const AT_ONCE: Self = Self(0);
    pub(super) const NEVER: Self = Self(999_999_999_999_999);

    /// Takes the records whose time is this or earlier, and all those of an earlier format.
    pub(super) fn or_earlier(self, format: u32) -> ValueFilter {
        let below = format!(r#"{{"format":{format},"look_at":"{}"#, String::from(Self(self.0 + 1)));
        ValueFilter { below, words: Vec::new() }
    }
}

/// A word that stands for a type of task.
pub(super) fn tag(kind: &str, version: &str) -> String {
    let hash = blake3::Hasher::new()
        .update(kind.as_bytes())
        .update(b"\n")
        .update(version.as_bytes())
        .finalize();
    format!("T{:.12}", hash.to_hex())
}

/// What the workers of one type watch.
pub(super) fn topic(tag: &str) -> String {
    format!("{TOPIC}/{tag}")
}

/// The tags of some tasks' types.
pub(super) fn tags<'a>(tasks: impl Iterator<Item = &'a Task>) -> BTreeSet<String> {
    let types: BTreeSet<_> = tasks.map(|task| (&task.kind, &task.version)).collect();
    types.into_iter().map(|(kind, version)| tag(kind, version)).collect()
}

impl RunRecord {
    /// Sets `look_at` and `tags`, by which workers find the record. Call it before each write.
    pub(super) fn update_search_fields(&mut self, plan: &RunPlan, wall: Duration) {
        let now = millis(wall);
        let mut look_at = if self.ended.is_some() { LookAt::AT_ONCE } else { LookAt::NEVER };
        let open = self.tasks.iter().zip(plan.tasks()).filter(|(slot, _)| match &slot.stage {
            Stage::Ready { due, .. } if *due > now + SOON_MS => {
                look_at = look_at.min(LookAt(due - SOON_MS));
                false
            }
            // Any worker may take a task from one that has died.
            Stage::Running(claim) => {
                look_at = look_at.min(LookAt(now.saturating_add(claim.lease_ms)));
                true
            }
            stage => matches!(stage, Stage::Ready { .. } | Stage::Joining),
        });
        self.tags = tags(open.map(|(_, task)| task));
        self.look_at = look_at;
    }

    /// Whether it must be written again, or every worker would go on reading it.
    pub(super) fn has_stale_search_fields(&self, wall: Duration) -> bool {
        let is_due = self.look_at.0 <= millis(wall) && self.claims().next().is_none();
        self.ended.is_none() && (is_due || self.look_at == LookAt::AT_ONCE)
    }
}

/// The runs that a process follows.
#[derive(Default)]
pub(super) struct Interest {
    pub covers_all: bool,
    /// The types that it claims, and their tags.
    pub types: HashMap<TaskType, String>,
}

impl Interest {
    /// Whether it follows any, rather than only reading those that somebody asks about.
    pub(super) fn is_following(&self) -> bool {
        self.covers_all || !self.types.is_empty()
    }

    pub(super) fn covers(&self, run: &RunRecord, wall: Duration) -> bool {
        self.covers_all
            || run.look_at.0 <= millis(wall)
            || self.types.values().any(|tag| run.tags.contains(tag))
    }

    /// Whether it may cover a run that has just been submitted or retried.
    pub(super) fn may_cover(&self, plan: &RunPlan) -> bool {
        let is_claimed = |task: &Task| {
            self.types
                .keys()
                .any(|TaskType(kind, version)| *kind == task.kind && *version == task.version)
        };
        self.covers_all || plan.tasks().iter().any(is_claimed)
    }

    /// Takes the records that it [covers](Self::covers).
    pub(super) fn filter(&self, wall: Duration) -> ValueFilter {
        if self.covers_all {
            return ValueFilter { below: char::MAX.into(), words: Vec::new() };
        }
        ValueFilter {
            words: self.types.values().cloned().collect(),
            ..LookAt(millis(wall)).or_earlier(RUN_FORMAT)
        }
    }
}
