//! Everything that one process wants of one lock, as a state machine without I/O.
//!
//! Callers add and withdraw tickets. The driver asks for the [next step](LockState::next_step),
//! takes it, and reports what happened. Each step starts from the record as last seen and makes it
//! agree with the tickets, so a conflict, a lost reply and a cancelled caller need no paths of
//! their own, and all that a process's tasks want goes into one write.

mod detached;
mod kept;
mod pace;
mod revise;
mod settle;
#[cfg(test)]
mod tests;
mod ticket;
mod view;
mod write;

use std::{collections::HashSet, sync::Arc, time::Duration};

use lockstead_core::{
    Error, Result,
    seam::{Durability, RecordWrite, Version},
};
use tokio::sync::oneshot;

pub(super) use self::detached::DetachedAction;
pub(crate) use self::ticket::Intent;
pub(super) use self::ticket::{GrantSender, Granted, LockRequest};
use self::{
    detached::DetachedOp,
    kept::Streak,
    pace::Pace,
    ticket::{Phase, Ticket},
    view::CachedRecord,
};
use super::{
    MAX_QUEUE, busy,
    record::{LockEntry, LockRecord, kept_pause},
    table::Client,
};
use crate::lease::{Aftermath, Heartbeats, LeaseId};

/// How long an idle lock's record stays cached, with what is known of its use.
const LINGER: Duration = Duration::from_millis(100);

/// How long a try-lock puts up with a failing store.
pub(super) const TRY_TIMEOUT: Duration = Duration::from_secs(5);

/// What the driver should do next.
pub(super) enum LockStep {
    Peek,
    /// Read the record linearizably.
    Confirm,
    ReadFloor,
    CreateSharedFence,
    DeleteFence(u64),
    Write(RecordWrite, LockRecord),
    /// Delete this version of the record, which would otherwise be written as given.
    Discard(Version, LockRecord),
    /// Wait until this time, or until something changes.
    Sleep(Duration),
    Exit,
}

pub(super) struct LockState {
    id: LeaseId,
    client: Arc<Client>,
    tickets: Vec<Ticket>,
    detached_ops: Vec<DetachedOp>,
    /// Whether a detached hold was last granted or renewed here. It is then watched until it goes,
    /// so that a dead client's lock is free after one lease, whether or not anybody waits.
    watches_detached: bool,
    /// When the leases run out of those whom the last waiter found in its way. They are watched until
    /// then even if it has given up, or callers that only try would each start counting anew.
    watch_until: Option<Duration>,
    view: Option<CachedRecord>,
    /// The latest notification, which proves the grants in it even if the view is newer.
    notice: Option<(Version, LockRecord)>,
    heartbeats: Heartbeats,
    deleted_fences: HashSet<u64>,
    /// The version that a write with an unknown outcome expected. While that is still current the
    /// write may yet land, and another must shut it out.
    in_doubt: Option<Version>,
    /// The highest token of such a write that expected no version. It may yet land on any record
    /// that is free below that.
    doubted_token: u64,
    /// Whether the record was created here for a provisional grant, and is unchanged. No token that
    /// anybody knows is lost with it.
    is_private: bool,
    /// The back end's epoch before the present step.
    log_epoch: Option<u64>,
    streak: Streak,
    pace: Pace,
    /// When a holder is to look once, ahead of its release.
    holder_looks_at: Option<Duration>,
    is_outdated: bool,
    steps: u64,
    failing_since: Option<Duration>,
    idle_since: Option<Duration>,
}

impl LockState {
    pub(super) fn new(id: LeaseId, client: Arc<Client>) -> Self {
        let pace = Pace::new(*client.last_step.lock(), client.clock.is_real_time());
        Self {
            id,
            client,
            tickets: Vec::new(),
            detached_ops: Vec::new(),
            watches_detached: false,
            watch_until: None,
            view: Some(CachedRecord::default()),
            notice: None,
            heartbeats: Heartbeats::default(),
            deleted_fences: HashSet::new(),
            in_doubt: None,
            doubted_token: 0,
            is_private: false,
            log_epoch: None,
            streak: Streak::default(),
            pace,
            holder_looks_at: None,
            is_outdated: false,
            steps: 0,
            failing_since: None,
            idle_since: None,
        }
    }

    /// Adds a ticket, and returns what its caller knows it by.
    pub(super) fn join(&mut self, request: LockRequest, reply: GrantSender) -> Result<u64> {
        if self.tickets.len() >= MAX_QUEUE
            && self.tickets.iter().filter(|t| !t.is_leaving()).count() >= MAX_QUEUE
        {
            return Err(self.queue_full());
        }
        let now = self.client.clock.now();
        self.extend_streak(&request, now);
        let reply = match self.regrant(&request, reply, now) {
            Ok(caller) => return Ok(caller),
            Err(reply) => reply,
        };
        let mut ticket = Ticket::new(request, reply, now, self.steps);
        self.plan_release(&mut ticket);
        let caller = ticket.caller;
        self.tickets.push(ticket);
        self.idle_since = None;
        Ok(caller)
    }

    /// Withdraws a caller's ticket, waiting or holding. `done` is dropped or answered once others
    /// can no longer find it in their way.
    pub(super) fn leave(&mut self, caller: u64, done: Option<oneshot::Sender<Error>>) {
        let Some(ticket) = self.tickets.iter_mut().find(|own| own.caller == caller) else { return };
        log_if_lost(&self.client, &self.id, ticket);
        ticket.release(self.client.clock.now(), done);
        if ticket.aftermath == Aftermath::None {
            self.relay();
        } else {
            self.streak.end();
        }
    }

    pub(super) fn is_in_use_by(&self, caller: u64) -> bool {
        self.tickets
            .iter()
            .any(|own| own.caller == caller && (own.is_waiting() || own.is_holding()))
    }

    pub(super) fn callers(&self) -> Vec<u64> {
        self.tickets.iter().map(|ticket| ticket.caller).collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.tickets.is_empty() && self.detached_ops.is_empty()
    }

    pub(super) fn has_several_tickets(&self) -> bool {
        self.tickets.len() > 1
    }

    /// Whether notifications are worth their cost: somebody waits for another process, or has been
    /// here for a while.
    pub(super) fn wants_notices(&self) -> bool {
        let now = self.client.clock.now();
        let has_rivals = !self.heartbeats.is_empty() && self.pace.pause().is_none();
        self.tickets.iter().any(|ticket| {
            has_rivals && ticket.is_waiting() || now >= ticket.asked + self.client.poll
        })
    }

    /// `log_epoch` is the back end's, as of now.
    pub(super) fn next_step(&mut self, log_epoch: Option<u64>) -> LockStep {
        self.log_epoch = log_epoch;
        let step = self.choose_step();
        // A read that works proves little: the store may still refuse every write.
        self.failing_since.take_if(|_| matches!(step, LockStep::Sleep(_)));
        step
    }

    fn choose_step(&mut self) -> LockStep {
        let now = self.client.clock.now();
        self.steps += 1;
        self.expire_tickets(now);
        self.adopt_notice(now);
        self.review_keeping(now);
        let lacks = self.settle();
        if self.tickets.iter().any(Ticket::is_waiting) {
            let entries = self.view.iter().flat_map(|view| &view.record.entries);
            self.watch_until =
                entries.filter_map(|entry| self.expiry(entry)).max().or(self.watch_until);
        } else if self.tickets.iter().any(Ticket::is_holding) {
            self.watch_until = None;
        }
        if self.is_idle() && !self.watches_detached && self.watch_until.is_none() {
            let until = *self.idle_since.get_or_insert(now) + LINGER;
            return if now < until { LockStep::Sleep(until) } else { LockStep::Exit };
        }
        if self.view.is_none() || std::mem::take(&mut self.is_outdated) {
            self.is_outdated = false;
            return LockStep::Peek;
        }
        let step = self.revise(now);
        let poll_at = self.next_poll(now);
        match step {
            Some(LockStep::Write(write, _))
                if lacks.proof && write.durability == Durability::Relaxed =>
            {
                LockStep::Confirm
            }
            Some(step) => step,
            None if lacks.floor => LockStep::ReadFloor,
            None if lacks.proof => LockStep::Confirm,
            None if poll_at.is_some_and(|at| at <= now) => LockStep::Peek,
            None if self.watch_until.take_if(|until| *until <= now).is_some() => {
                LockStep::Sleep(now)
            }
            None => LockStep::Sleep(
                self.next_alarm(now)
                    .chain(poll_at)
                    .chain(self.watch_until)
                    .min()
                    .unwrap_or(now + self.client.poll),
            ),
        }
    }

    /// When to read the record again, if anybody depends on what others do to it.
    fn next_poll(&self, now: Duration) -> Option<Duration> {
        let pause = |ticket: &Ticket| match ticket.phase {
            Phase::Waiting(_) if ticket.awaited.is_some() => Some(kept_pause(now - ticket.asked)),
            Phase::Waiting(_) => Some(self.pace.pause().unwrap_or(self.client.poll)),
            _ => ticket.keeping_since.map(|_| kept::LOOK_EVERY),
        };
        let seen = self.view.as_ref()?.seen;
        let looks =
            self.tickets.iter().filter_map(pause).map(|one| seen + one.min(self.client.poll));
        looks.chain(self.holder_looks_at).min()
    }

    /// The times ahead at which the passing of time alone calls for a step.
    fn next_alarm(&self, now: Duration) -> impl Iterator<Item = Duration> {
        let own = self.tickets.iter().flat_map(|ticket| {
            let wants_notices_at = Some(ticket.asked + self.client.poll);
            [
                ticket.renew_at(),
                ticket.give_up_at(),
                ticket.keeps_until(),
                ticket.releases_early_until,
                wants_notices_at,
            ]
        });
        let entries = self.view.iter().flat_map(|view| &view.record.entries);
        own.flatten()
            .chain(entries.filter_map(|entry| self.expiry(entry)))
            .filter(move |at| *at > now)
    }

    /// Gives up on the callers that should not wait for the store any longer. Holders keep trying
    /// until their deadline.
    pub(super) fn on_failure(&mut self, error: &Error, timeout: Duration) {
        let now = self.client.clock.now();
        let failing_since = *self.failing_since.get_or_insert(now);
        self.view = None;
        self.is_private = false;
        self.stop_keeping();
        self.watches_detached &= error.is_transient();
        self.watch_until.take_if(|until| !error.is_transient() || *until <= now);
        let gives_up = |op: &mut DetachedOp| !error.is_transient() || now >= op.asked + timeout;
        self.detached_ops.extract_if(.., gives_up).for_each(|op| op.answer(Err(error.clone())));
        for ticket in &mut self.tickets {
            let timeout = if ticket.request.intent == Intent::Wait {
                timeout
            } else {
                timeout.min(TRY_TIMEOUT)
            };
            if !error.is_transient() {
                ticket.fail(error.clone(), now);
            } else if now >= failing_since.max(ticket.asked) + timeout && ticket.is_waiting() {
                ticket.fail(
                    Error::unavailable(format!("{} was not acquired: {error}", self.id)),
                    now,
                );
            }
        }
    }

    fn expire_tickets(&mut self, now: Duration) {
        self.tickets.retain_mut(|ticket| {
            let is_over = ticket.give_up_at().is_some_and(|at| at <= now);
            match ticket.phase {
                Phase::Leaving { .. } if ticket.is_borrowed => false,
                // Once its lease has run out, others remove the entry themselves.
                Phase::Leaving { .. } if is_over => {
                    ticket.fail(Error::unavailable("the store did not answer"), now);
                    false
                }
                Phase::Leaving { .. } => ticket.was_sent,
                _ if is_over => {
                    log_if_lost(&self.client, &self.id, ticket);
                    // Its holder may know nothing of this, so the store must stop its writes.
                    ticket.aftermath = Aftermath::Unsettled;
                    ticket.leave(now, None);
                    true
                }
                _ => true,
            }
        });
    }

    /// A guess that decides only how long a caller waits, never who holds the lock.
    fn looks_alive(&self, entry: &LockEntry, wall: Duration) -> bool {
        entry.is_placeholder || !self.heartbeats.is_silent(entry.ticket) || entry.looks_fresh(wall)
    }

    /// Whether nobody who looks alive is in a waiting ticket's way, if its place is known.
    pub(super) fn is_behind_only_expired(&self, caller: u64) -> Option<bool> {
        let entries = &self.view.as_ref()?.record.entries;
        let wall = self.client.clock.wall();
        let ticket = self.tickets.iter().find(|own| own.caller == caller)?;
        let (place, own) =
            entries.iter().enumerate().find(|(_, entry)| entry.ticket == ticket.id)?;
        // The lock may be free although the caller has yet to be told.
        if place == 0 || place == 1 && self.may_be_released(&entries[0], self.client.clock.now()) {
            return None;
        }
        Some(
            own.mode.fits_beside(
                entries.iter().take(place).filter(|entry| self.looks_alive(entry, wall)),
            ),
        )
    }

    /// When another process's entry may be removed, unless it renews first.
    fn expiry(&self, entry: &LockEntry) -> Option<Duration> {
        let unrenewed = self.heartbeats.expiry(entry.ticket, entry.beat, entry.lease());
        if !entry.is_placeholder {
            return unrenewed;
        }
        let clock = &self.client.clock;
        match entry.placeholder_left(clock.wall())? {
            Duration::ZERO => Some(Duration::ZERO),
            left => unrenewed.map(|at| at.min(clock.now() + left)),
        }
    }

    fn queue_full(&self) -> Error {
        busy(&self.id, format_args!("its queue is at the limit of {MAX_QUEUE}; retry later"))
    }
}

/// Every hold ends by leaving, so a loss is logged then, and once.
fn log_if_lost(client: &Client, id: &LeaseId, ticket: &Ticket) {
    if let Phase::Holding { fence, deadline, .. } = &ticket.phase
        && deadline.remaining().is_zero()
    {
        tracing::info!(namespace = %client.namespace, lock = id.key(), token = fence.token(), "a lock was lost");
    }
}
