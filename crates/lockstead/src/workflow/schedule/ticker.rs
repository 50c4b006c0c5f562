//! The task with which a worker's process starts the runs whose ticks have come.
//!
//! A run is started in steps that any worker can finish: its live record is created, the schedule's
//! record names that, and the run's definition is written. Nobody creates that live record again,
//! so a process that wakes up late cannot run a tick twice.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::TryStreamExt;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Record, Version, WriteOutcome},
};

use super::{
    Overlap,
    record::{BREAK, KEYS, Outage, ScheduleRecord, Sight, Started, Step, key, run_id},
};
use crate::{
    context::{decode, durable_write, millis, random_id},
    lease::run_state_key,
    workflow::{
        engine::Engine,
        interest::LookAt,
        records::{RunPlan, RunRecord, run_key},
    },
};

/// A clock that is further ahead than this is never gone back to.
const MAX_LEAD_MS: u64 = 24 * 3600 * 1000;

/// How many steps one schedule takes before the others get their turn.
const STEPS_A_POLL: usize = 64;

/// A schedule's record at a version.
pub(super) type Stored = (Version, ScheduleRecord);

/// Times without a unit are by the monotonic clock.
#[derive(Default)]
struct Ticker {
    alive_since: Duration,
    last_poll: Option<Duration>,
    /// The records on which it waits for others to speak, and since when.
    waits: HashMap<String, (Version, Duration)>,
    /// The ticks up to this wall time have waited for a slower worker, and were not missed.
    owed_until: u64,
    /// The schedules whose faults have been logged.
    reported: HashSet<String>,
    /// While it gives way to a worker whose clock is behind its own: a little less than that one's wall
    /// time, and when that was.
    correction: Option<(u64, Duration)>,
}

pub(in crate::workflow) async fn keep_ticking(engine: Weak<Engine>) {
    let mut ticker = Ticker::default();
    let mut has_declared = false;
    while let Some(engine) = engine.upgrade() {
        if !has_declared {
            let declared = engine.declare_manifest().await;
            has_declared = !declared.as_ref().is_err_and(Error::is_transient);
            drop(declared.inspect_err(|error| {
                tracing::warn!("the manifest's schedules were not declared: {error}")
            }));
        }
        if let Err(error) = ticker.poll(&engine).await {
            tracing::debug!(%error, "schedules were not read");
        }
        let timer = engine.context.timer.clone();
        drop(engine);
        timer.next_poll().await;
    }
}

impl Ticker {
    fn wall(&self, engine: &Engine) -> u64 {
        let corrected =
            self.correction.map(|(wall, at)| wall + millis(engine.now().saturating_sub(at)));
        millis(engine.wall()).min(corrected.unwrap_or(u64::MAX))
    }

    /// The slower worker has left a tick undone, so it is probably gone.
    fn stop_giving_way(&mut self, engine: &Engine) {
        let own = millis(engine.wall());
        if self.correction.is_some() && own <= self.wall(engine) + MAX_LEAD_MS {
            self.correction = None;
            self.owed_until = own;
        }
    }

    fn sight(&self, engine: &Engine, waiting_since: Option<Duration>) -> Sight {
        Sight {
            now: self.wall(engine),
            alive_for: millis(engine.now().saturating_sub(self.alive_since)),
            waited: waiting_since.map_or(0, |since| millis(engine.now().saturating_sub(since))),
            poll: millis(engine.context.timer.poll),
            owed_until: self.owed_until,
        }
    }

    async fn poll(&mut self, engine: &Arc<Engine>) -> Result<()> {
        let began = engine.now();
        let filter = LookAt(self.wall(engine)).or_earlier(1);
        let mut due = engine.context.records().search(KEYS, &filter, 16);
        let mut record = due.try_next().await?;
        let gap =
            self.last_poll.replace(began).map(|last| millis(engine.now().saturating_sub(last)));
        if gap.is_none_or(|gap| gap > BREAK * millis(engine.context.timer.poll)) {
            self.alive_since = engine.now();
        }
        let earlier = std::mem::take(&mut self.waits);
        while let Some(Record { key, .. }) = &record {
            let name = key.strip_prefix(KEYS[0]).unwrap_or_default();
            match self.tend(engine, name, earlier.get(name).copied()).await {
                Err(error) if !error.is_transient() && self.reported.insert(name.to_owned()) => {
                    tracing::warn!("the schedule {name:?} is stuck: {error}")
                }
                _ => {}
            }
            record = due.try_next().await?;
        }
        Ok(())
    }

    async fn tend(
        &mut self,
        engine: &Arc<Engine>,
        name: &str,
        mut waiting: Option<(Version, Duration)>,
    ) -> Result<()> {
        let poll = engine.context.timer.poll;
        for _ in 0..STEPS_A_POLL {
            let Some((version, mut record)) = engine.settled_schedule(name).await? else { break };
            if !record.fires_in(engine.is_branch()) {
                // It has been copied from `main`. Once written here, it is not found again.
                return engine.write_schedule(name, Some(version), record).await.map(drop);
            }
            if let (Some(Outage::Denied(wall)), Some(_), None) =
                (record.outage, waiting, record.start)
            {
                self.correction = Some((wall.saturating_sub(BREAK * millis(poll)), engine.now()));
            }
            let seen = waiting.filter(|(known, _)| *known == version);
            let sight = self.sight(engine, seen.map(|(_, since)| since));
            let is_open = record.start.is_some() || record.outage == Some(Outage::Suspected);
            waiting = is_open.then(|| seen.unwrap_or((version, engine.now())));
            let calendar = record.schedule.calendar()?;
            match record.step(&calendar, &sight) {
                Step::Wait => break,
                Step::Confirm(start) => {
                    record.pass(start, &calendar);
                    engine.write_schedule(name, Some(version), record).await?;
                }
                Step::Say(outage) => {
                    record.outage = Some(outage);
                    let written = engine.write_schedule(name, Some(version), record).await?;
                    // A denial may come before the next read.
                    waiting = written
                        .filter(|_| outage == Outage::Suspected)
                        .map(|version| (version, engine.now()));
                }
                Step::Tick(tick) => {
                    self.stop_giving_way(engine);
                    record.pass(tick, &calendar);
                    if !engine.start_tick(name, (version, record), tick, self.wall(engine)).await? {
                        break;
                    }
                }
            }
        }
        self.waits.extend(waiting.map(|seen| (name.to_owned(), seen)));
        Ok(())
    }
}

impl Engine {
    pub(super) fn is_branch(&self) -> bool {
        self.context.namespace.environment.tag().is_some()
    }

    /// The new version, unless another write came first.
    pub(super) async fn write_schedule(
        &self,
        name: &str,
        over: Option<Version>,
        mut record: ScheduleRecord,
    ) -> Result<Option<Version>> {
        record.update_search_fields(self.is_branch());
        Ok(match self.context.records().write(durable_write(&key(name), over, &record)).await? {
            WriteOutcome::Applied(version) => Some(version),
            WriteOutcome::Conflict => None,
        })
    }

    /// A schedule whose last run has been started in full, which is done here if need be.
    pub(super) async fn settled_schedule(&self, name: &str) -> Result<Option<Stored>> {
        loop {
            let Some(stored) = self.read(&key(name), true).await? else { return Ok(None) };
            let mut record: ScheduleRecord = decode(&stored)?;
            let Some((last, live)) = record.pending() else {
                return Ok(Some((stored.version, record)));
            };
            self.define_run(name, &record, last, live).await?;
            record.last = Some(Started { pending: None, ..last });
            self.write_schedule(name, Some(stored.version), record).await?;
        }
    }

    /// Starts a tick's run, or skips it. Returns false if it has to wait for the last run instead.
    async fn start_tick(
        &self,
        name: &str,
        (version, mut record): Stored,
        tick: u64,
        now: u64,
    ) -> Result<bool> {
        if let Some(last) = record.last.filter(|_| record.schedule.overlap == Overlap::Skip)
            && self.is_going(&run_id(name, last.tick)).await?
        {
            // It was due before that run began, so the schedule is catching up.
            if tick <= last.at {
                return Ok(false);
            }
            record.skipped += 1;
            if self.write_schedule(name, Some(version), record).await?.is_some() {
                tracing::info!(
                    schedule = name,
                    "a tick is skipped, since the last run is still going"
                );
            }
            return Ok(true);
        }
        let live = random_id();
        let at = record.last.map(|last| last.at).filter(|at| tick <= *at).unwrap_or(now);
        let started = Started { tick, at, pending: Some(live) };
        let (_, state) = self.draft_run(name, &record, started, live)?;
        let _ = self.create_ahead(&run_state_key(live), &state).await?;
        record.last = Some(started);
        if self.write_schedule(name, Some(version), record).await?.is_none() {
            self.context.records().delete(&run_state_key(live)).await?;
        }
        Ok(true)
    }

    async fn is_going(&self, id: &str) -> Result<bool> {
        let snapshot =
            async { self.snapshot_without_pages(id, self.require(id, true).await?, true).await };
        match snapshot.await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Incompatible) => {
                Ok(false)
            }
            run => Ok(run?.state.ended.is_none()),
        }
    }

    fn draft_run(
        &self,
        name: &str,
        record: &ScheduleRecord,
        started: Started,
        live: u64,
    ) -> Result<(RunPlan, RunRecord)> {
        let mut plan = RunPlan::draft(&record.schedule.workflow, live, millis(self.wall()))?;
        plan.definition.tick = Some((name.to_owned(), started.tick));
        let mut state =
            RunRecord::new(run_id(name, started.tick), live, plan.tasks().len(), self.wall());
        state.advance(&plan, self.wall());
        state.update_search_fields(&plan, self.wall());
        Ok((plan, state))
    }

    async fn define_run(
        &self,
        name: &str,
        record: &ScheduleRecord,
        started: Started,
        live: u64,
    ) -> Result<()> {
        let (plan, state) = self.draft_run(name, record, started, live)?;
        let defined = self.commit(&state.id, None, &plan.definition, &state.tags).await?;
        // The run has come and gone meanwhile. Had it only ended, its definition would have changed.
        if let WriteOutcome::Applied(version) = defined
            && self.read(&run_state_key(live), true).await?.is_none()
        {
            self.context.records().delete_at(&run_key(&state.id), version).await?;
        }
        Ok(())
    }
}
