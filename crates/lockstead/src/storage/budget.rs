//! How gently storage is looked after.

use std::{num::NonZeroUsize, time::Duration};

use lockstead_core::ServiceName;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

/// Limits for all the processes that share a control namespace. Give them all the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// The most requests to the server's management interface in any second; 10 by default.
    pub calls_per_second: usize,
    /// The most indexes being built at once; 5 by default.
    pub builds: usize,
    /// How long a build may stand still before it is started again; 30 s by default.
    pub stuck_after: Duration,
    /// The longest pause between looks at storage that is ready; a minute by default.
    pub check_every: Duration,
    /// The database or bucket through which processes share the budget; `lockstead` by default.
    pub control: ServiceName,
    /// Whether to create and use that even where it takes a bucket's worth of memory. If not, each
    /// service there has a budget of its own. Naming `control` in a manifest sets this.
    pub is_control_required: bool,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            calls_per_second: 10,
            builds: 5,
            stuck_after: Duration::from_secs(30),
            check_every: Duration::from_secs(60),
            control: ServiceName::control(),
            is_control_required: false,
        }
    }
}

/// Who shares a service's budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BudgetScope {
    /// Every service that can use the control namespace.
    Shared,
    /// Every environment of this service.
    Service,
    /// This environment of this service, whose credentials reach nothing else.
    Environment,
}

/// A manifest's `[budget]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BudgetTable {
    calls_per_second: Option<NonZeroUsize>,
    builds: Option<NonZeroUsize>,
    #[serde(default, deserialize_with = "duration")]
    stuck_after: Option<Duration>,
    #[serde(default, deserialize_with = "duration")]
    check_every: Option<Duration>,
    control: Option<ServiceName>,
}

fn duration<'de, D: Deserializer<'de>>(toml: D) -> Result<Option<Duration>, D::Error> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(7 * 24 * 60 * 60);
    let parsed = humantime::parse_duration(&String::deserialize(toml)?)
        .ok()
        .filter(|time| allowed.contains(time));
    parsed.map(Some).ok_or_else(|| {
        D::Error::custom("write a duration from 1s to 7d, such as \"30s\" or \"5m\"")
    })
}

impl BudgetTable {
    /// The budget with what the manifest says put over it.
    pub(crate) fn over(&self, base: Budget) -> Budget {
        Budget {
            calls_per_second: self.calls_per_second.map_or(base.calls_per_second, Into::into),
            builds: self.builds.map_or(base.builds, Into::into),
            stuck_after: self.stuck_after.unwrap_or(base.stuck_after),
            check_every: self.check_every.unwrap_or(base.check_every),
            is_control_required: base.is_control_required || self.control.is_some(),
            control: self.control.clone().unwrap_or(base.control),
        }
    }
}
