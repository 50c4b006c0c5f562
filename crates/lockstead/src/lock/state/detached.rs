//! Holds that belong to no process: renewing and releasing them for their holders, and finding one
//! again when its request is repeated.

use std::time::Duration;

use lockstead_core::{Error, ErrorKind, Result};
use tokio::sync::oneshot;

use super::{CachedRecord, Intent, LockState, LockStep, revise::Draft};
use crate::{
    context::{micros, millis},
    lease::valid_for,
    lock::{Mode, busy, lost, record::LockEntry, table::Client},
};

/// The most times that one owner holds a lock.
const MAX_HOLDS: usize = 256;

#[derive(Clone, PartialEq, Eq)]
pub(in crate::lock) enum DetachedAction {
    Renew,
    /// Of an owner's holds it ends the one that is named, or else the latest.
    Release(Option<String>),
}

/// Something to do to the detached hold with a token.
pub(super) struct DetachedOp {
    action: DetachedAction,
    token: u64,
    /// How long after it was asked for a renewal can be relied on.
    reply: oneshot::Sender<Result<Duration>>,
    pub asked: Duration,
    after_step: u64,
    /// What it will be told, if the write that is being drafted or sent lands.
    drafted: Option<Duration>,
    may_have_landed: bool,
}

/// What becomes of a request whose id an entry has.
pub(super) enum Resumption {
    Done,
    NeedsFloor,
    Refused(Error),
}

impl DetachedOp {
    pub(super) fn answer(self, answer: Result<Duration>) {
        let _ = self.reply.send(answer);
    }
}

impl LockEntry {
    fn move_to(&mut self, client: &Client) {
        self.client = client.id;
        self.host = client.host.clone();
        self.pid = std::process::id();
    }

    /// What is left of its maximum hold. The holder's clock is out of reach, and a wrong wall clock
    /// can only lengthen or shorten a hold.
    fn hold_left(&self, wall: Duration) -> Duration {
        let left = |limit: u64| self.since.saturating_add(limit).saturating_sub(millis(wall));
        self.hold_ms
            .filter(|_| self.token.is_some())
            .map_or(Duration::MAX, |limit| Duration::from_millis(left(limit)))
    }

    fn may_go_on(&self, wall: Duration) -> bool {
        !self.revoked && !self.hold_left(wall).is_zero()
    }
}

impl LockState {
    pub(in crate::lock) fn queue_detached_op(
        &mut self,
        action: DetachedAction,
        token: u64,
    ) -> oneshot::Receiver<Result<Duration>> {
        let (reply, answer) = oneshot::channel();
        let asked = self.client.clock.now();
        let after_step = self.steps;
        let drafted = None;
        self.detached_ops.retain(|op| op.action != DetachedAction::Renew || !op.reply.is_closed());
        self.detached_ops.push(DetachedOp {
            action,
            token,
            reply,
            asked,
            after_step,
            drafted,
            may_have_landed: false,
        });
        self.idle_since = None;
        answer
    }

    /// Puts the operations into a draft, and answers those that cannot be done. Returns the step
    /// that must come first, if any: deleting a fence, or a fresher read.
    pub(super) fn draft_detached_ops(
        &mut self,
        draft: &mut Draft,
        view: &CachedRecord,
    ) -> Option<LockStep> {
        let mut first = None;
        let entries = &mut draft.record.entries;
        for mut op in std::mem::take(&mut self.detached_ops) {
            op.drafted = None;
            let is_it =
                |entry: &LockEntry| entry.request.is_some() && entry.token == Some(op.token);
            let place = entries.iter().position(is_it);
            // Chosen only once, so that a write that is repeated ends no second hold.
            if let (DetachedAction::Release(hold @ None), Some(place)) = (&mut op.action, place)
                && view.step > op.after_step
            {
                *hold = entries[place].holds.last().cloned();
            }
            match (&op.action, place) {
                (DetachedAction::Renew, Some(place)) if entries[place].may_go_on(draft.wall) => {
                    let entry = &mut entries[place];
                    // Whoever renews last is the one that watches it run out.
                    entry.beat = entry.beat.wrapping_add(1);
                    entry.renewed = millis(draft.wall);
                    entry.unchecked = false;
                    entry.move_to(&self.client);
                    draft.needs_durability = true;
                    op.drafted = Some(valid_for(entry.lease()).min(entry.hold_left(draft.wall)));
                }
                // Which holds there are takes a read that began after the call.
                (DetachedAction::Release(_), Some(place))
                    if !entries[place].holds.is_empty() && view.step <= op.after_step =>
                {
                    first = first.or(Some(LockStep::Peek));
                }
                (DetachedAction::Release(Some(hold)), Some(place))
                    if entries[place].holds.iter().any(|other| other != hold) =>
                {
                    entries[place].holds.retain(|other| other != hold);
                    draft.needs_durability = true;
                    op.drafted = Some(Duration::ZERO);
                }
                (DetachedAction::Release(_), Some(place)) => match entries[place].fence {
                    Some(fence) if !self.deleted_fences.contains(&fence) => {
                        first = Some(LockStep::DeleteFence(fence))
                    }
                    _ => {
                        let granted = entries[place].since;
                        if !entries[place].stay_as_placeholder(granted, draft.wall) {
                            entries.remove(place);
                        }
                        draft.record.removals += 1;
                        op.drafted = Some(Duration::ZERO);
                    }
                },
                _ if view.step <= op.after_step => first = first.or(Some(LockStep::Peek)),
                (DetachedAction::Release(_), None) if op.may_have_landed => {
                    op.answer(Ok(Duration::ZERO));
                    continue;
                }
                _ => {
                    op.answer(Err(lost(&self.id)));
                    continue;
                }
            }
            self.detached_ops.push(op);
        }
        first
    }

    pub(super) fn on_detached_ops_written(&mut self) {
        for op in self.detached_ops.extract_if(.., |op| op.drafted.is_some()) {
            let valid_for = op.drafted.unwrap_or_default();
            op.answer(Ok(valid_for));
        }
    }

    pub(super) fn on_detached_ops_in_doubt(&mut self) {
        self.detached_ops.iter_mut().for_each(|op| op.may_have_landed |= op.drafted.is_some());
    }

    /// Gives a waiting ticket the entry of an earlier request with its id, whether that holds or
    /// waits. `None` if there is none. The earlier ticket keeps its entry until this has landed, so a
    /// repetition that is refused or cancelled leaves none behind.
    pub(super) fn resume(
        &mut self,
        place: usize,
        draft: &mut Draft,
        view: &CachedRecord,
    ) -> Option<Resumption> {
        let (ticket, later) = self.tickets[place..].split_first_mut()?;
        let wall = draft.wall;
        ticket.request.id.as_ref()?;
        let is_same =
            |entry: &LockEntry| entry.request == ticket.request.id && entry.may_go_on(wall);
        let position = draft.record.entries.iter().position(is_same)?;
        let entry = &draft.record.entries[position];
        // An owner that has the lock to itself may enter in any mode.
        let is_reentry = ticket.request.hold.is_some() && entry.token.is_some();
        let fits = entry.mode == ticket.request.mode || is_reentry && entry.mode == Mode::Exclusive;
        let new_hold = ticket.request.hold.clone().filter(|hold| !entry.holds.contains(hold));
        if ticket.was_queued || later.iter().any(|later| later.id == entry.ticket) {
            return Some(Resumption::Refused(superseded()));
        } else if ticket.request.intent == Intent::Try && entry.token.is_none() {
            return Some(Resumption::Refused(busy(&self.id, "that request is still in the queue")));
        } else if !fits {
            let fault = format!("that request id or owner is in use as {}", entry.mode);
            return Some(Resumption::Refused(Error::invalid(fault)));
        } else if new_hold.is_some() && entry.holds.len() >= MAX_HOLDS {
            let fault = format!("an owner holds a lock at most {MAX_HOLDS} times");
            return Some(Resumption::Refused(Error::invalid(fault)));
        }
        // Its first process may have stopped before it compared the token with the floor.
        if let Some(token) = entry.token.filter(|_| entry.unchecked && entry.fence.is_none()) {
            let Some(floor) = self.client.floor.lock().reading.at(view.seen) else {
                return Some(Resumption::NeedsFloor);
            };
            if token <= floor {
                draft.record.replace_token(position, floor, wall);
            }
        }
        let entry = &mut draft.record.entries[position];
        entry.unchecked &= entry.token.is_none();
        // An earlier request that only waited has lost its place.
        if new_hold.is_some() && !is_reentry {
            entry.holds.clear();
        }
        entry.holds.extend(new_hold);
        // Its holder may be relying on the lease that it had.
        ticket.request.lease = entry.lease();
        ticket.is_borrowed = entry.token.is_some();
        ticket.request.max_hold =
            entry.hold_ms.map(|limit| Duration::from_millis(limit).min(entry.hold_left(wall)));
        entry.ticket = ticket.id;
        entry.move_to(&self.client);
        entry.beat = micros(draft.now);
        entry.renewed = millis(wall);
        draft.needs_durability = true;
        Some(Resumption::Done)
    }
}

fn superseded() -> Error {
    Error::new(ErrorKind::Conflict, "a later request with the same id has taken this one's place")
}
