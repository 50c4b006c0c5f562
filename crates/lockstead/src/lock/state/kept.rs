//! Keeping a grant for a moment after its release, in a process that takes one lock over and over.
//!
//! The entry reserves a run of tokens, and the next callers get those without a write. Others must
//! not see the difference. So the keeper looks for rivals every few milliseconds, and gives an entry
//! up after a short life. Whoever finds a kept entry waits for that before it calls the lock held.
//!
//! Where others are waiting, such a process keeps nothing. But its release returns *early*, before
//! its write, so that one write both hands over and joins the queue again. Its entry says so too.

use std::time::Duration;

use super::{
    Intent, LockRequest, LockState,
    revise::Draft,
    ticket::{GrantSender, Phase, Ticket},
};
use crate::{
    lease::Aftermath,
    lock::{
        Mode,
        record::{KEPT_PATIENCE, LockEntry},
    },
};

/// How long a grant is kept after a release.
const KEEP: Duration = Duration::from_millis(3);

/// How often a keeper looks for rivals. It grants nothing on a look that is twice as old.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(5);

/// How long one entry is kept in all, or may be released early.
pub(super) const LIFE: Duration = Duration::from_millis(50);

/// How many tokens one entry reserves.
const TOKENS: u64 = 1000;

/// A grant is kept after this many in a row that each came within [`QUICK`] of the last.
const STREAK: u32 = 3;
const QUICK: Duration = Duration::from_millis(20);

/// How a lock has been used here of late.
#[derive(Default)]
pub(super) struct Streak {
    length: u32,
    pub last_grant: Option<Duration>,
}

impl Streak {
    pub(super) fn is_long(&self) -> bool {
        self.length >= STREAK
    }

    pub(super) fn end(&mut self) {
        self.length = 0;
    }
}

impl LockRequest {
    fn may_be_kept(&self) -> bool {
        self.mode == Mode::Exclusive
            && self.id.is_none()
            && self.min_hold.is_none()
            && matches!(self.intent, Intent::Wait | Intent::Try)
    }
}

impl Ticket {
    /// When it stops keeping, unless a caller comes.
    pub(super) fn keeps_until(&self) -> Option<Duration> {
        let end_of_life = self.keeping_since? + LIFE;
        Some(match self.phase {
            Phase::Kept { since, .. } => end_of_life.min(since + KEEP),
            _ => end_of_life,
        })
    }

    pub(super) fn releases_early(&self, now: Duration) -> bool {
        self.releases_early_until.is_some_and(|until| now < until)
    }

    fn stop_keeping(&mut self, now: Duration) {
        self.releases_early_until = None;
        self.keeping_since = None;
        if matches!(self.phase, Phase::Kept { .. }) {
            self.leave(now, None);
        }
    }
}

impl LockState {
    /// Counts a request towards the streak.
    pub(super) fn extend_streak(&mut self, request: &LockRequest, now: Duration) {
        // On a clock that stands still, a kept grant would never be given back.
        let is_quick = self.streak.last_grant.is_some_and(|last| last < now && now < last + QUICK)
            && self.idle_since.is_none_or(|since| now < since + KEEP);
        let is_alone = !self.tickets.iter().any(|own| own.is_waiting() || own.is_holding());
        let counts = is_quick && is_alone && request.may_be_kept() && self.id.is_relayed();
        self.streak.length = if counts { self.streak.length.saturating_add(1) } else { 0 };
    }

    /// Decides whether a new ticket's grant is to be kept, or released early.
    pub(super) fn plan_release(&self, ticket: &mut Ticket) {
        if !self.streak.is_long() || !self.client.may_keep {
            return;
        }
        if self.heartbeats.is_empty() {
            ticket.keeping_since = Some(ticket.asked);
        } else {
            // Others count their patience from when they first saw the entry.
            ticket.releases_early_until = Some(ticket.asked + KEPT_PATIENCE / 2);
        }
    }

    /// Gives a caller the next token of the kept grant, and returns its id. Otherwise it gets its
    /// sender back.
    pub(super) fn regrant(
        &mut self,
        request: &LockRequest,
        reply: GrantSender,
        now: Duration,
    ) -> Result<u64, GrantSender> {
        let view = self.view.as_ref().filter(|view| now < view.seen + 2 * LOOK_EVERY);
        let entries = view.map(|view| view.record.entries.as_slice());
        if let ([ticket], Some([entry])) = (self.tickets.as_mut_slice(), entries)
            && let Phase::Kept { token, .. } = ticket.phase
            && ticket.keeps_until().is_some_and(|until| now < until)
            && entry.ticket == ticket.id
            && entry.covers(token + 1)
            && entry.shared == self.client.shared_fence.get()
            && request.may_be_kept()
            && (request.lease, &request.label) == (ticket.request.lease, &ticket.request.label)
            && let Some(beat) = ticket.beat.filter(|beat| ticket.is_fit_to_start(*beat, now))
        {
            ticket.serve_next(request.clone(), reply);
            ticket.hand_over(token + 1, beat, &self.client, &self.id);
            self.streak.last_grant = Some(now);
            return Ok(ticket.caller);
        }
        Err(reply)
    }

    /// Ends the keeping once its time is up, or somebody else has come.
    pub(super) fn review_keeping(&mut self, now: Duration) {
        let has_rivals = !self.heartbeats.is_empty();
        let has_company = self.tickets.iter().filter(|own| !own.is_leaving()).count() > 1;
        // The oldest goes first, so that a caller who came too late for it can keep in its turn.
        for ticket in self.tickets.iter_mut().filter(|own| own.was_sent && !own.is_leaving()) {
            let is_over = ticket.keeps_until().is_some_and(|until| until <= now);
            if ticket.keeping_since.is_some() && (is_over || has_rivals || has_company) {
                ticket.stop_keeping(now);
            }
        }
    }

    /// Whether a release has returned, or may return, before its write.
    pub(in crate::lock) fn may_outlast_release(&self) -> bool {
        let now = self.client.clock.now();
        self.tickets.iter().any(|own| own.keeping_since.is_some() || own.releases_early(now))
    }

    pub(in crate::lock) fn has_release_to_write(&self) -> bool {
        self.tickets.iter().any(|own| !own.is_waiting() && !own.is_holding())
    }

    /// Whether any caller is waiting for the driver.
    pub(in crate::lock) fn is_awaited(&self) -> bool {
        let is_awaited = |own: &Ticket| match &own.phase {
            Phase::Waiting(_) => true,
            Phase::Leaving { done, .. } => !done.is_empty(),
            Phase::Holding { .. } | Phase::Kept { .. } => false,
        };
        !self.detached_ops.is_empty() || self.tickets.iter().any(is_awaited)
    }

    /// Gives back a kept grant, and keeps none of the present ones.
    pub(in crate::lock) fn stop_keeping(&mut self) {
        let now = self.client.clock.now();
        self.tickets.iter_mut().for_each(|ticket| ticket.stop_keeping(now));
    }

    /// Reserves tokens in a new entry that is to be kept, and takes them out of one that no longer is.
    pub(super) fn draft_keeping(&mut self, draft: &mut Draft) {
        let is_alone = draft.record.entries.len() == 1;
        let Some(entry) = draft.record.entries.first_mut() else { return };
        let Some(ticket) = self.tickets.iter_mut().find(|own| own.id == entry.ticket) else {
            return;
        };
        if ticket.is_holding() && !ticket.releases_early(draft.now) {
            entry.releases_early = false;
        }
        if ticket.keeping_since.is_none() {
            if ticket.aftermath == Aftermath::None && entry.kept_through.take().is_some() {
                entry.token = ticket.token().or(entry.token);
            }
        } else if let Some(token) = entry.token.filter(|_| is_alone && !ticket.was_sent) {
            entry.kept_through = Some(token + TOKENS);
            draft.record.last_token = token + TOKENS;
        }
    }

    /// Whether another process's entry may stand for a lock that has been released.
    pub(super) fn may_be_released(&self, entry: &LockEntry, now: Duration) -> bool {
        entry.may_outlast_release()
            && self
                .heartbeats
                .first_seen(entry.ticket)
                .is_some_and(|seen| now < seen + KEPT_PATIENCE)
    }
}
