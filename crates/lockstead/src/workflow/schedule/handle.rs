//! Declaring, pausing, listing and removing schedules.

use futures_util::TryStreamExt;
use lockstead_core::{Error, ErrorKind, Result};
use serde::Serialize;

use super::{
    Missed, Overlap, Schedule, check_graph, check_name,
    record::{KEYS, ScheduleRecord, key, run_id},
};
use crate::{
    context::{decode, millis},
    storage::{Item, State},
    workflow::{RunState, Workflows, engine::Engine},
};

/// How a schedule stands. Times are in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ScheduleStatus {
    /// Its name.
    pub name: String,
    /// Its cron expression.
    pub cron: String,
    /// Its time zone.
    pub zone: String,
    /// Which missed ticks it runs.
    pub missed: Missed,
    /// What becomes of a tick while its last run is going.
    pub overlap: Overlap,
    /// Whether it is paused.
    pub paused: bool,
    /// Its next tick, unless it is paused or does not fire in this environment. With no worker alive, that may be past.
    pub next_ms: Option<u64>,
    /// The last tick that started a run.
    pub last_ms: Option<u64>,
    /// That run's id.
    pub last_run: Option<String>,
    /// How that run stands, if it is still kept.
    pub last_state: Option<RunState>,
    /// How many ticks were skipped because a run was still going.
    pub skipped: u64,
}

/// A schedule, by its name. Making one does no I/O, and dropping one changes nothing.
#[derive(Clone, Debug)]
pub struct ScheduleHandle {
    workflows: Workflows,
    name: String,
}

impl Workflows {
    /// The schedule with this name.
    pub fn schedule(&self, name: impl Into<String>) -> ScheduleHandle {
        ScheduleHandle { workflows: self.clone(), name: name.into() }
    }

    /// Every schedule, in the order of their names.
    pub async fn schedules(&self) -> Result<Vec<ScheduleStatus>> {
        let mut schedules = Vec::new();
        let mut records = self.engine().context.records().between(KEYS, 16);
        while let Some(record) = records.try_next().await? {
            let name = record.key.strip_prefix(KEYS[0]).unwrap_or_default();
            schedules.push(self.schedule(name).describe(decode(&record)?).await?);
        }
        Ok(schedules)
    }

    /// A plan's items for the schedules of the manifest, and for those that an earlier one had.
    pub(crate) async fn planned_schedules(&self) -> Result<Vec<Item>> {
        let Some(declared) = &self.storage.schedules else { return Ok(Vec::new()) };
        let mut stored_names = Vec::new();
        let mut states: std::collections::BTreeMap<_, _> =
            declared.keys().map(|name| (name.clone(), State::Missing)).collect();
        let mut records = self.engine().context.records().between(KEYS, 16);
        while let Some(record) = records.try_next().await? {
            let name = record.key.strip_prefix(KEYS[0]).unwrap_or_default();
            let stored: ScheduleRecord = decode(&record)?;
            let is_as_declared = |schedule: &Schedule| {
                *schedule == stored.schedule
                    && schedule.paused.is_none_or(|paused| paused == stored.is_paused)
            };
            match declared.get(name) {
                Some(schedule) if is_as_declared(schedule) => {
                    states.insert(name.to_owned(), State::Ready)
                }
                None if stored.is_from_manifest => {
                    states.insert(name.to_owned(), State::Undeclared)
                }
                _ => None,
            };
            stored_names.push(name.to_owned());
        }
        let item = |(name, state)| {
            let has_changed = state == State::Missing && stored_names.contains(&name);
            Item {
                cause: has_changed.then(|| "the stored one differs".into()),
                ..Item::schedule(name, state)
            }
        };
        Ok(states.into_iter().map(item).collect())
    }

    pub(crate) async fn declare_manifest(&self) -> Result<()> {
        self.engine().declare_manifest().await
    }
}

impl ScheduleHandle {
    /// Creates the schedule, or changes it. Its runs are started by the service's workers, from the
    /// next tick on. Where processes declare it differently, the last one counts.
    pub async fn declare(&self, schedule: &Schedule) -> Result<()> {
        self.workflows.engine().declare(&self.name, schedule, false).await?;
        self.workflows.storage.register_environment().await;
        Ok(())
    }

    /// How it stands.
    pub async fn status(&self) -> Result<ScheduleStatus> {
        check_name(&self.name)?;
        let record = self.workflows.engine().read(&key(&self.name), false).await?;
        self.describe(decode(&record.ok_or_else(|| self.missing())?)?).await
    }

    /// Stops its ticks. A run that is going goes on.
    pub async fn pause(&self) -> Result<()> {
        self.set_paused(true).await
    }

    /// Has it go on from its next tick. Those of the pause are not run.
    pub async fn resume(&self) -> Result<()> {
        self.set_paused(false).await
    }

    /// Removes it, and leaves its runs.
    pub async fn remove(&self) -> Result<()> {
        check_name(&self.name)?;
        let engine = self.workflows.engine();
        match engine.settled_schedule(&self.name).await {
            Err(damage) if damage.kind() == ErrorKind::Incompatible => {}
            stored => _ = stored?.ok_or_else(|| self.missing())?,
        }
        engine.context.records().delete(&key(&self.name)).await
    }

    async fn set_paused(&self, is_paused: bool) -> Result<()> {
        let change = |record: Option<ScheduleRecord>, now| {
            let mut record = record.ok_or_else(|| self.missing())?;
            record.set_paused(is_paused, &record.schedule.calendar()?, now);
            Ok(record)
        };
        self.workflows.engine().change_schedule(&self.name, change).await
    }

    fn missing(&self) -> Error {
        let namespace = self.workflows.storage.namespace();
        Error::new(ErrorKind::NotFound, format!("{namespace} has no schedule {:?}", self.name))
    }

    async fn describe(&self, record: ScheduleRecord) -> Result<ScheduleStatus> {
        let last_run = record.last.map(|last| run_id(&self.name, last.tick));
        let mut last_state = None;
        if let Some(id) = &last_run {
            last_state = match self.workflows.run(id).status().await {
                Err(removed) if removed.kind() == ErrorKind::NotFound => None,
                status => Some(status?.state),
            };
        }
        let next_ms = record.next.filter(|_| record.fires_in(self.workflows.engine().is_branch()));
        let Schedule { cron, zone, missed, overlap, .. } = record.schedule;
        Ok(ScheduleStatus {
            name: self.name.clone(),
            cron,
            zone,
            missed,
            overlap,
            paused: record.is_paused,
            next_ms,
            last_ms: record.last.map(|last| last.tick),
            last_run,
            last_state,
            skipped: record.skipped,
        })
    }
}

impl Engine {
    pub(super) async fn declare_manifest(&self) -> Result<()> {
        for (name, schedule) in self.schedules.iter() {
            self.declare(name, schedule, true).await?;
        }
        Ok(())
    }

    async fn declare(&self, name: &str, schedule: &Schedule, is_from_manifest: bool) -> Result<()> {
        let calendar = schedule.calendar()?;
        check_graph(&schedule.workflow)?;
        let change = |earlier, now| {
            Ok(ScheduleRecord::declared(earlier, schedule, is_from_manifest, &calendar, now))
        };
        self.change_schedule(name, change).await
    }

    /// A run that is half started is finished first, since that needs the graph that it began with.
    async fn change_schedule(
        &self,
        name: &str,
        change: impl Fn(Option<ScheduleRecord>, u64) -> Result<ScheduleRecord> + Sync,
    ) -> Result<()> {
        check_name(name)?;
        let attempt = async |_: bool| loop {
            let (version, earlier) = self.settled_schedule(name).await?.unzip();
            let mut record = change(earlier.clone(), millis(self.wall()))?;
            record.update_search_fields(self.is_branch());
            if Some(&record) == earlier.as_ref()
                || self.write_schedule(name, version, record).await?.is_some()
            {
                return Ok(());
            }
        };
        self.context.retry(attempt).await
    }
}
