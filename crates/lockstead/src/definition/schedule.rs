//! When to run a graph. Pure.

use lockstead_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{
    calendar::{self, Calendar},
    graph::Graph,
};

const MAX_NAME_BYTES: usize = 100;

/// When to run a graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Schedule {
    /// Five fields from the minute to the day of the week, or six with the second first.
    #[cfg_attr(feature = "openapi", schema(example = "0 3 * * *"))]
    pub cron: String,
    /// An IANA time zone; UTC by default.
    #[serde(default = "utc")]
    #[cfg_attr(feature = "openapi", schema(example = "Europe/Bucharest"))]
    pub zone: String,
    /// What each tick runs.
    pub workflow: Graph,
    /// What becomes of the ticks that passed while no worker was alive.
    #[serde(default)]
    pub missed: Missed,
    /// What becomes of a tick while the last run is still going.
    #[serde(default)]
    pub overlap: Overlap,
    /// Whether it also fires in environments other than `main`.
    #[serde(default)]
    pub in_branches: bool,
    /// If it is set, declaring the schedule pauses or resumes it. Otherwise that stays as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
}

/// Which of the ticks that passed while no worker was alive are run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Missed {
    /// Only the latest.
    #[default]
    Latest,
    /// Each, in order.
    All,
}

/// What becomes of a tick that comes while the last run is still going.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    /// It starts no run.
    #[default]
    Skip,
    /// Its run goes on beside the last.
    Allow,
}

pub(super) fn utc() -> String {
    "UTC".into()
}

impl Schedule {
    /// A schedule in UTC with the default settings, which are public fields.
    pub fn new(cron: impl Into<String>, workflow: Graph) -> Self {
        Self {
            cron: cron.into(),
            zone: utc(),
            workflow,
            missed: Missed::default(),
            overlap: Overlap::default(),
            in_branches: false,
            paused: None,
        }
    }

    /// Sets its time zone.
    #[must_use]
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    /// Changes any other setting: `.with(|schedule| schedule.missed = Missed::All)`.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(crate) fn calendar(&self) -> Result<Calendar> {
        Ok(Calendar::new(calendar::parse_cron(&self.cron)?, calendar::parse_zone(&self.zone)?))
    }
}

pub(crate) fn check_graph(graph: &Graph) -> Result<()> {
    if graph.start_at.is_some() {
        return Err(Error::invalid(
            "a schedule's graph starts at each tick, so it can have no `start_at`",
        ));
    }
    graph.check().map(drop)
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a schedule's name is 1 to {MAX_NAME_BYTES} ASCII letters, digits, `_`, `-` and `.`"
    )))
}
