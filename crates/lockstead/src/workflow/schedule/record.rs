//! A schedule as it is stored, and what is to be done about it at a time. Pure.
//!
//! Several overdue ticks mean either that no worker was alive, or that this one's clock is ahead.
//! So a worker first writes that it suspects an outage, and skips ticks only if nobody denies that.
//! Nor is the clock of whoever declares or resumes a schedule trusted: a worker confirms its start.

use serde::{Deserialize, Serialize};

use super::{Missed, Schedule, calendar::Calendar};
use crate::{
    context::{Format, is_default},
    workflow::{interest::LookAt, time::compact},
};

pub(super) const KEYS: [&str; 2] = ["workflow/schedule/", "workflow/schedule0"];

/// A worker whose looks are further apart than this many polls has had a break.
pub(super) const BREAK: u64 = 5;

/// In polls: how long others get to deny an outage, and how late a tick can be at a worker that has had no break.
const DENIAL_WAIT: u64 = 3;
const LATE: u64 = 15;

pub(super) fn key(name: &str) -> String {
    [KEYS[0], name].concat()
}

pub(super) fn run_id(name: &str, tick: u64) -> String {
    format!("{name}-{}", compact(tick))
}

/// Times are in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ScheduleRecord {
    format: Format,
    /// Searches rely on its place.
    look_at: LookAt,
    pub schedule: Schedule,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_from_manifest: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_paused: bool,
    /// No tick up to this time starts a run any more. It never goes back.
    done_until: u64,
    /// When it was declared, changed or resumed, until a worker has confirmed that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: Option<u64>,
    pub next: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub last: Option<Started>,
    /// How many ticks came while a run was still going.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skipped: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub outage: Option<Outage>,
}

/// The last tick that started a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Started {
    pub tick: u64,
    /// When it was started or, while the schedule catches up, when that began.
    pub at: u64,
    /// The run's live record, until its definition is known to be written.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pending: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outage {
    Suspected,
    /// By a worker whose time was this.
    Denied(u64),
}

/// What a worker knows.
pub(super) struct Sight {
    pub now: u64,
    /// For how long it has been watching schedules without a break.
    pub alive_for: u64,
    /// For how long it has seen the record wait for a confirmation or a denial.
    pub waited: u64,
    /// The time between its looks.
    pub poll: u64,
    /// It knows that none of the ticks up to this time was missed.
    pub owed_until: u64,
}

impl Sight {
    /// The start to confirm, once those who know better have had their turn.
    fn start(&self, declared: u64) -> Option<u64> {
        let first_seen = self.now.saturating_sub(self.waited);
        let was_watching = self.alive_for > self.waited + self.poll / 2;
        let earliest = if was_watching { first_seen.saturating_sub(BREAK * self.poll) } else { 0 };
        let start = declared.clamp(earliest, first_seen + self.poll);
        let turn = match (was_watching, start == declared) {
            (true, true) => 0,
            (true, false) => 2,
            (false, true) => 4,
            (false, false) => 6,
        };
        (self.waited >= turn * self.poll).then_some(start)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Wait,
    /// The ticks start after this time.
    Confirm(u64),
    Say(Outage),
    /// This tick is due, and those before it are not run.
    Tick(u64),
}

impl ScheduleRecord {
    /// The record once a schedule is declared. Its ticks start from now, unless it has had some.
    pub(super) fn declared(
        earlier: Option<Self>,
        schedule: &Schedule,
        is_from_manifest: bool,
        calendar: &Calendar,
        now: u64,
    ) -> Self {
        let mut record = earlier.unwrap_or_else(|| Self {
            format: Format,
            look_at: LookAt::NEVER,
            schedule: schedule.clone(),
            is_from_manifest,
            is_paused: false,
            done_until: 0,
            start: Some(now),
            next: calendar.next_after(now),
            last: None,
            skipped: 0,
            outage: None,
        });
        let old = &record.schedule;
        if (&old.cron, &old.zone, old.in_branches)
            != (&schedule.cron, &schedule.zone, schedule.in_branches)
        {
            record.restart(now, calendar);
        }
        record.schedule = schedule.clone();
        record.is_from_manifest = is_from_manifest;
        record.set_paused(schedule.paused.unwrap_or(record.is_paused), calendar, now);
        record
    }

    /// The ticks of a pause are never run.
    pub(super) fn set_paused(&mut self, is_paused: bool, calendar: &Calendar, now: u64) {
        if self.is_paused && !is_paused {
            self.restart(now, calendar);
        }
        self.is_paused = is_paused;
    }

    fn restart(&mut self, now: u64, calendar: &Calendar) {
        self.start = Some(now);
        self.next = calendar.next_after(self.done_until.max(now));
        self.outage = None;
    }

    /// Moves on to the first tick after a time.
    pub(super) fn pass(&mut self, time: u64, calendar: &Calendar) {
        self.start = None;
        self.done_until = self.done_until.max(time);
        self.next = calendar.next_after(self.done_until);
        self.outage.take_if(|outage| *outage == Outage::Suspected);
    }

    pub(super) fn pending(&self) -> Option<(Started, u64)> {
        self.last.and_then(|last| Some((last, last.pending?)))
    }

    pub(super) fn fires_in(&self, is_branch: bool) -> bool {
        !self.is_paused && (!is_branch || self.schedule.in_branches)
    }

    /// Sets `look_at`, by which workers find the record. Call it before each write.
    pub(super) fn update_search_fields(&mut self, is_branch: bool) {
        self.look_at = match self.next {
            _ if self.pending().is_some() => LookAt::AT_ONCE,
            _ if !self.fires_in(is_branch) => LookAt::NEVER,
            _ if self.start.is_some() || self.outage == Some(Outage::Suspected) => LookAt::AT_ONCE,
            next => next.map_or(LookAt::NEVER, LookAt),
        };
    }

    pub(super) fn step(&self, calendar: &Calendar, sight: &Sight) -> Step {
        if let Some(declared) = self.start {
            return sight.start(declared).map_or(Step::Wait, Step::Confirm);
        }
        let &Sight { now, alive_for, waited, poll, owed_until } = sight;
        let outage_end = now.saturating_sub(alive_for.min(LATE * poll));
        let Some(next) = self.next else { return Step::Wait };
        let is_suspected = self.outage == Some(Outage::Suspected);
        let has_missed = self.schedule.missed == Missed::Latest
            && next > owed_until
            && calendar.next_after(next).is_some_and(|second| second <= outage_end);
        // A clock that is behind the schedule proves nothing, unless its worker was there all along.
        let can_tell = now >= self.done_until || alive_for >= next - self.done_until;
        match (has_missed, is_suspected) {
            (true, false) => Step::Say(Outage::Suspected),
            (true, true) if waited >= DENIAL_WAIT * poll => {
                Step::Tick(calendar.latest(next, outage_end))
            }
            (false, true) if can_tell => Step::Say(Outage::Denied(now.max(self.done_until))),
            (false, false) if next <= now => Step::Tick(next),
            _ => Step::Wait,
        }
    }
}
