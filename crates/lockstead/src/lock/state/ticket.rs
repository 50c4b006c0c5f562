//! One caller's request for a lock, from asking to having left.

use std::{sync::Arc, time::Duration};

use lockstead_core::{Error, Result, time::Deadline};
use tokio::sync::oneshot;

use super::kept::LIFE;
use crate::{
    context::{millis, random_id},
    lease::{
        Aftermath, DEFAULT_LEASE, Fence, LeaseId, SharedFence, check_lease, grace, is_fit_to_start,
        renew_every, valid_for,
    },
    lock::{
        MAX_QUEUE, Mode,
        floor::Reading,
        minimum_hold::MAX_MIN_HOLD,
        record::{LockEntry, LockRecord},
        table::Client,
    },
};

/// What a caller will do to get a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    /// Queue.
    Wait,
    /// Take it only if nobody alive is in the way.
    Try,
    /// Depose whoever has it, because something else already ensures one holder.
    Preempt,
    /// Take nothing; only remove the entries that turn out to be dead.
    Reap,
}

#[derive(Clone, Debug)]
pub(in crate::lock) struct LockRequest {
    pub intent: Intent,
    pub mode: Mode,
    pub lease: Duration,
    pub timeout: Duration,
    pub max_hold: Option<Duration>,
    pub min_hold: Option<Duration>,
    pub label: Option<String>,
    /// What a detached entry is found by: its request's id or, if it has one, its owner.
    pub id: Option<String>,
    /// The id of a detached request that has an owner.
    pub hold: Option<String>,
    /// Whether its grant need not wait for the disk: its token is shown to nobody, and nothing rests
    /// on it but a commit under its fence.
    pub is_provisional: bool,
}

impl Default for LockRequest {
    fn default() -> Self {
        Self {
            intent: Intent::Wait,
            mode: Mode::Exclusive,
            lease: DEFAULT_LEASE,
            timeout: Duration::MAX,
            max_hold: None,
            min_hold: None,
            label: None,
            id: None,
            hold: None,
            is_provisional: false,
        }
    }
}

impl LockRequest {
    pub(in crate::lock) fn check(&self) -> Result<()> {
        check_lease(self.lease)?;
        if let Some(label) = &self.label {
            LeaseId::Named(label.clone())
                .check()
                .map_err(|e| e.context("the holder's identity"))?;
        }
        let fault = if self.max_hold.is_some_and(|limit| limit < Duration::from_millis(1)) {
            "a maximum hold is at least 1ms".to_owned()
        } else if self.min_hold.is_some_and(|minimum| minimum > MAX_MIN_HOLD) {
            "a minimum hold is at most 366 days".to_owned()
        } else if matches!(self.mode, Mode::Permits(n) if !(1..=MAX_QUEUE).contains(&(n as usize)))
        {
            format!("a semaphore has 1 to {MAX_QUEUE} permits")
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }
}

pub(in crate::lock) struct Granted {
    pub fence: Fence,
    pub deadline: Arc<Deadline>,
}

/// Where a caller waits. It is dropped unanswered if the ticket ends without a grant or an error.
pub(in crate::lock) type GrantSender = oneshot::Sender<Result<Granted>>;

pub(super) enum Phase {
    Waiting(GrantSender),
    Holding {
        fence: Fence,
        deadline: Arc<Deadline>,
        hold_ends: Duration,
    },
    /// Its caller has released it, and its entry is [kept](super::kept) for the next.
    Kept {
        token: u64,
        since: Duration,
    },
    Leaving {
        since: Duration,
        done: Vec<oneshot::Sender<Error>>,
    },
}

/// A ticket's entry, as a record that no failover can take back has shown it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Proof {
    /// Granted or reserved.
    token: u64,
    removals: u64,
    pub beat: Duration,
}

impl Proof {
    pub(super) fn of(record: &LockRecord, entry: &LockEntry) -> Option<Self> {
        let token = entry.token_or_reserved().filter(|_| !entry.revoked)?;
        Some(Self { token, removals: record.removals, beat: Duration::from_micros(entry.beat) })
    }
}

pub(super) struct Ticket {
    /// What its entry is known by.
    pub id: u64,
    /// What its caller knows it by. A kept ticket serves one after another.
    pub caller: u64,
    pub request: LockRequest,
    pub phase: Phase,
    pub asked: Duration,
    /// The last step that began before it was made. Only a later one can justify refusing it.
    pub after_step: u64,
    /// Whether any write that was sent has had an entry for it.
    pub was_sent: bool,
    /// When its last renewal was sent: for a holder, the last that is known to be durable.
    pub beat: Option<Duration>,
    pub proof: Option<Proof>,
    /// What its fence still needed when it left.
    pub aftermath: Aftermath,
    /// The shared fence record that its entry names.
    pub shared_fence: Option<u64>,
    /// The epoch of the write that granted it, if that was relaxed.
    pub log_epoch: Option<u64>,
    /// When its entry was first seen in the record.
    pub queued_at: Option<Duration>,
    pub floor: Reading,
    /// It takes no token up to this one, which a write of unknown outcome had.
    pub refuses_through: u64,
    /// Since when its entry has been one that is kept.
    pub keeping_since: Option<Duration>,
    /// Until when its release need not wait for its write.
    pub releases_early_until: Option<Duration>,
    /// The kept entry that it found in its way, if it only tries.
    pub awaited: Option<u64>,
    /// The wall clock, in milliseconds, when its caller got the lock, if that has a minimum hold.
    pub min_hold_from: Option<u64>,
    /// Whether a record has been seen with an entry for it.
    pub was_queued: bool,
    /// Whether it has taken over a grant that its client may already have, and so must not release it.
    pub is_borrowed: bool,
}

impl Ticket {
    pub(super) fn new(
        request: LockRequest,
        reply: GrantSender,
        asked: Duration,
        after_step: u64,
    ) -> Self {
        Self {
            id: random_id(),
            caller: random_id(),
            request,
            phase: Phase::Waiting(reply),
            asked,
            after_step,
            was_sent: false,
            beat: None,
            proof: None,
            aftermath: Aftermath::None,
            shared_fence: None,
            log_epoch: None,
            queued_at: None,
            floor: Reading::default(),
            refuses_through: 0,
            keeping_since: None,
            releases_early_until: None,
            awaited: None,
            min_hold_from: None,
            was_queued: false,
            is_borrowed: false,
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting(_))
    }

    pub(super) fn is_holding(&self) -> bool {
        matches!(self.phase, Phase::Holding { .. })
    }

    pub(super) fn is_leaving(&self) -> bool {
        matches!(self.phase, Phase::Leaving { .. })
    }

    pub(super) fn has_left_with(&self, aftermath: Aftermath) -> bool {
        self.is_leaving() && self.aftermath == aftermath
    }

    /// The last token that it has handed out.
    pub(super) fn token(&self) -> Option<u64> {
        match &self.phase {
            Phase::Holding { fence, .. } => Some(fence.token()),
            Phase::Kept { token, .. } => Some(*token),
            Phase::Waiting(_) | Phase::Leaving { .. } => None,
        }
    }

    /// Notes that its entry was in the record at `seen`. Says whether it knows the floor of that time.
    pub(super) fn learn_floor(&mut self, seen: Duration, client: &Client) -> bool {
        let queued_at = *self.queued_at.get_or_insert(seen);
        if self.floor.at(queued_at).is_none() {
            self.floor = client.floor.lock().reading;
        }
        self.floor.at(queued_at).is_some()
    }

    /// A number that its token must exceed, once that is known.
    pub(super) fn least_token(&self, entry: &LockEntry) -> Option<u64> {
        if entry.request.is_some() && !entry.unchecked {
            return Some(0);
        }
        Some(self.floor.at(self.queued_at?)?.max(self.refuses_through))
    }

    pub(super) fn may_take(&self, token: u64, entry: &LockEntry) -> bool {
        !entry.revoked && self.least_token(entry).is_some_and(|least| token > least)
    }

    /// When its last durable renewal was sent, if no failover can give `token`'s turn to another. That
    /// is so if the token was durably its own, and all who have gone since left by themselves.
    pub(super) fn proven_beat(&self, token: u64, record: &LockRecord) -> Option<Duration> {
        let proof = self.proof.filter(|one| (one.token, one.removals) == (token, record.removals));
        proof.map(|proof| proof.beat).or(self.log_epoch.and(self.beat))
    }

    pub(super) fn is_fit_to_start(&self, beat: Duration, now: Duration) -> bool {
        is_fit_to_start(self.request.lease, beat, now)
    }

    /// Makes a kept ticket the next caller's.
    pub(super) fn serve_next(&mut self, request: LockRequest, reply: GrantSender) {
        self.caller = random_id();
        self.request = request;
        self.phase = Phase::Waiting(reply);
    }

    /// When its entry is due for renewal, if it is to be renewed.
    pub(super) fn renew_at(&self) -> Option<Duration> {
        let renews = match &self.phase {
            Phase::Waiting(_) => true,
            Phase::Holding { deadline, .. } => !deadline.remaining().is_zero(),
            Phase::Kept { .. } | Phase::Leaving { .. } => false,
        };
        Some(self.beat.filter(|_| renews)? + renew_every(self.request.lease))
    }

    /// When a lost hold is released without its guard, or a release is no longer worth trying.
    pub(super) fn give_up_at(&self) -> Option<Duration> {
        match &self.phase {
            Phase::Waiting(_) | Phase::Kept { .. } => None,
            Phase::Holding { deadline, .. } => Some(deadline.at() + grace(self.request.lease)),
            Phase::Leaving { since, .. } => Some(*since + self.request.lease),
        }
    }

    /// Until when a renewal that was sent at `beat` can be relied on.
    pub(super) fn relied_on_until(&self, beat: Duration) -> Duration {
        beat + valid_for(self.request.lease)
    }

    /// Gives a waiter the lock, unless its grant has so little time left that it is renewed first.
    /// Says whether a caller has got it.
    pub(super) fn hand_over(
        &mut self,
        token: u64,
        beat: Duration,
        client: &Client,
        lock: &LeaseId,
    ) -> bool {
        let now = client.clock.now();
        if !self.is_waiting() || !self.is_fit_to_start(beat, now) {
            return false;
        }
        let hold_ends =
            self.request.max_hold.map_or(Duration::MAX, |limit| now.saturating_add(limit));
        let until = self.relied_on_until(beat).min(hold_ends);
        let deadline = Arc::new(Deadline::new(Arc::clone(&client.clock), until));
        let shared = self.shared_fence.map(|id| SharedFence {
            id,
            current: Arc::clone(&client.shared_fence),
            log_epoch: self.log_epoch,
        });
        let fence = Fence::sharing(client.namespace.clone(), lock.clone(), token, shared);
        let holding =
            Phase::Holding { fence: fence.clone(), deadline: Arc::clone(&deadline), hold_ends };
        self.beat = Some(beat);
        self.releases_early_until = self.releases_early_until.map(|until| until.min(now + LIFE));
        // A caller that has gone withdraws its ticket by itself.
        let Phase::Waiting(reply) = std::mem::replace(&mut self.phase, holding) else {
            return false;
        };
        let is_delivered = reply.send(Ok(Granted { fence, deadline })).is_ok();
        if is_delivered && self.request.min_hold.is_some() {
            self.min_hold_from = Some(millis(client.clock.wall()));
        }
        is_delivered
    }

    /// Ends its caller's use of it: it is kept, or else leaves.
    pub(super) fn release(&mut self, now: Duration, mut done: Option<oneshot::Sender<Error>>) {
        match &self.phase {
            Phase::Kept { .. } => return,
            Phase::Holding { fence, deadline, .. } => {
                self.aftermath = fence.end();
                if self.aftermath == Aftermath::None
                    && self.keeps_until().is_some_and(|at| now < at)
                {
                    deadline.cut_short();
                    self.phase = Phase::Kept { token: fence.token(), since: now };
                    return;
                }
                done.take_if(|_| self.aftermath == Aftermath::None && self.releases_early(now));
            }
            Phase::Waiting(_) | Phase::Leaving { .. } => {}
        }
        self.leave(now, done);
    }

    /// Moves on to leaving, and returns the phase that it was in.
    pub(super) fn leave(
        &mut self,
        now: Duration,
        done: Option<oneshot::Sender<Error>>,
    ) -> Option<Phase> {
        if let Phase::Leaving { done: waiting, .. } = &mut self.phase {
            waiting.extend(done);
            return None;
        }
        // The guard must know before any write can hand the lock on.
        if let Phase::Holding { deadline, .. } = &self.phase {
            deadline.cut_short();
        }
        self.keeping_since = None;
        // Whoever repeats a detached request gets its fence.
        if self.request.id.is_some() {
            self.aftermath = Aftermath::Exposed;
        }
        // The lock must not be relayed past a minimum hold.
        if self.min_hold_from.is_some() && self.aftermath == Aftermath::None {
            self.aftermath = Aftermath::Exposed;
        }
        Some(std::mem::replace(
            &mut self.phase,
            Phase::Leaving { since: now, done: Vec::from_iter(done) },
        ))
    }

    /// Gives an error to whoever waits to get the lock or to be rid of it.
    pub(super) fn fail(&mut self, error: Error, now: Duration) {
        match &mut self.phase {
            // A primary that has made way takes no renewal ever again, and its successor grants anew.
            Phase::Holding { deadline, .. } if error.ends_holds() => deadline.cut_short(),
            Phase::Holding { .. } | Phase::Kept { .. } => {}
            Phase::Leaving { done, .. } => {
                done.drain(..).for_each(|done| drop(done.send(error.clone())))
            }
            Phase::Waiting(_) => {
                if let Some(Phase::Waiting(reply)) = self.leave(now, None) {
                    let _ = reply.send(Err(error));
                }
            }
        }
    }
}
