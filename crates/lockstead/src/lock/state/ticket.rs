//! One caller's request for a lock, from asking to having left.

use std::{sync::Arc, time::Duration};

use lockstead_core::{
    Error, Result,
    time::{Clock, Deadline},
};
use tokio::sync::oneshot;

use crate::{
    context::random_id,
    lease::{DEFAULT_LEASE, LeaseId, check_lease, grace, is_fit_to_start, renew_every, valid_for},
    lock::{MAX_QUEUE, Mode},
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
    pub label: Option<String>,
    /// The idempotency key of a detached acquire.
    pub id: Option<String>,
}

impl Default for LockRequest {
    fn default() -> Self {
        Self {
            intent: Intent::Wait,
            mode: Mode::Exclusive,
            lease: DEFAULT_LEASE,
            timeout: Duration::MAX,
            max_hold: None,
            label: None,
            id: None,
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
    pub token: u64,
    pub deadline: Arc<Deadline>,
}

/// Where a caller waits. It is dropped unanswered if the ticket ends without a grant or an error.
pub(in crate::lock) type GrantSender = oneshot::Sender<Result<Granted>>;

pub(super) enum Phase {
    Waiting(GrantSender),
    Holding { token: u64, deadline: Arc<Deadline>, hold_ends: Duration },
    Leaving { since: Duration, done: Vec<oneshot::Sender<Error>> },
}

pub(super) struct Ticket {
    pub id: u64,
    pub request: LockRequest,
    pub phase: Phase,
    pub asked: Duration,
    /// The last step that began before it was made. Only a later one can justify refusing it.
    pub after_step: u64,
    /// Whether any write that was sent has had an entry for it.
    pub was_sent: bool,
    /// When its last renewal was sent: for a holder, the last that is known to be durable.
    pub beat: Option<Duration>,
    /// Whether it has left without anybody having seen its fence, so that no write can bear it.
    pub left_no_fence: bool,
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
            request,
            phase: Phase::Waiting(reply),
            asked,
            after_step,
            was_sent: false,
            beat: None,
            left_no_fence: false,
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

    /// When its entry is due for renewal, if it is to be renewed.
    pub(super) fn renew_at(&self) -> Option<Duration> {
        let renews = match &self.phase {
            Phase::Waiting(_) => true,
            Phase::Holding { deadline, .. } => !deadline.remaining().is_zero(),
            Phase::Leaving { .. } => false,
        };
        Some(self.beat.filter(|_| renews)? + renew_every(self.request.lease))
    }

    /// When a lost hold is released without its guard, or a release is no longer worth trying.
    pub(super) fn give_up_at(&self) -> Option<Duration> {
        match &self.phase {
            Phase::Waiting(_) => None,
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
    pub(super) fn hand_over(&mut self, token: u64, beat: Duration, clock: &Arc<dyn Clock>) -> bool {
        let now = clock.now();
        if !self.is_waiting() || !is_fit_to_start(self.request.lease, beat, now) {
            return false;
        }
        let hold_ends =
            self.request.max_hold.map_or(Duration::MAX, |limit| now.saturating_add(limit));
        let until = self.relied_on_until(beat).min(hold_ends);
        let deadline = Arc::new(Deadline::new(Arc::clone(clock), until));
        let holding = Phase::Holding { token, deadline: Arc::clone(&deadline), hold_ends };
        self.beat = Some(beat);
        // A caller that has gone withdraws its ticket by itself.
        let Phase::Waiting(reply) = std::mem::replace(&mut self.phase, holding) else {
            return false;
        };
        reply.send(Ok(Granted { token, deadline })).is_ok()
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
            Phase::Holding { .. } => {}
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
