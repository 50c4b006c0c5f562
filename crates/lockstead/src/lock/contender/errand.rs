//! Holds that belong to no process: renewing and releasing them for their holders, and finding one
//! again when its request is repeated.

use std::time::Duration;

use lockstead_core::{Error, ErrorKind, Result};
use tokio::sync::oneshot;

use super::{Contender, Intent, View, grace, revise::Draft};
use crate::lock::{
    busy, lost,
    record::{Entry, micros, millis},
    table::Client,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::lock) enum Purpose {
    Renew,
    Release,
}

/// Something to do to the detached hold with a token.
pub(super) struct Errand {
    purpose: Purpose,
    token: u64,
    /// How long after it was asked for a renewal can be relied on.
    reply: oneshot::Sender<Result<Duration>>,
    pub asked: Duration,
    after_step: u64,
    /// What it will be told, if the write that is being drafted or sent lands.
    drafted: Option<Duration>,
    may_have_landed: bool,
}

impl Errand {
    pub(super) fn answer(self, answer: Result<Duration>) {
        let _ = self.reply.send(answer);
    }
}

impl Entry {
    fn move_to(&mut self, client: &Client) {
        (self.client, self.host, self.pid) = (client.id, client.host.clone(), std::process::id());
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

impl Contender {
    pub(in crate::lock) fn send_errand(
        &mut self,
        purpose: Purpose,
        token: u64,
    ) -> oneshot::Receiver<Result<Duration>> {
        let ((reply, answer), asked) = (oneshot::channel(), self.client.clock.now());
        let (after_step, drafted) = (self.steps, None);
        self.errands
            .retain(|errand| errand.purpose == Purpose::Release || !errand.reply.is_closed());
        self.errands.push(Errand {
            purpose,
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

    /// Puts the errands into a draft, and answers those that cannot be done. The error is what must
    /// come first: a fence to delete, or with `None`, a fresher view.
    pub(super) fn run_errands(
        &mut self,
        draft: &mut Draft,
        view: &View,
    ) -> Result<(), Option<u64>> {
        let (mut first, entries) = (Ok(()), &mut draft.record.entries);
        for mut errand in std::mem::take(&mut self.errands) {
            errand.drafted = None;
            let is_it =
                |entry: &Entry| entry.request.is_some() && entry.token == Some(errand.token);
            match (errand.purpose, entries.iter().position(is_it)) {
                (Purpose::Renew, Some(place)) if entries[place].may_go_on(draft.wall) => {
                    let entry = &mut entries[place];
                    // Whoever renews last is the one that watches it run out.
                    (entry.beat, entry.renewed) = (entry.beat.wrapping_add(1), millis(draft.wall));
                    entry.move_to(&self.client);
                    draft.is_weighty = true;
                    errand.drafted = Some(
                        (entry.lease() - grace(entry.lease())).min(entry.hold_left(draft.wall)),
                    );
                }
                (Purpose::Release, Some(place)) => match entries[place].fence {
                    Some(fence) if !self.deleted_fences.contains(&fence) => {
                        first = Err(Some(fence))
                    }
                    _ => errand.drafted = Some(entries.remove(place)).map(|_| Duration::ZERO),
                },
                _ if view.step <= errand.after_step => first = first.and(Err(None)),
                (Purpose::Release, None) if errand.may_have_landed => {
                    errand.answer(Ok(Duration::ZERO));
                    continue;
                }
                _ => {
                    errand.answer(Err(lost(&self.id)));
                    continue;
                }
            }
            self.errands.push(errand);
        }
        first
    }

    pub(super) fn on_errands_written(&mut self) {
        for errand in self.errands.extract_if(.., |errand| errand.drafted.is_some()) {
            let valid_for = errand.drafted.unwrap_or_default();
            errand.answer(Ok(valid_for));
        }
    }

    pub(super) fn on_errands_in_doubt(&mut self) {
        self.errands
            .iter_mut()
            .for_each(|errand| errand.may_have_landed |= errand.drafted.is_some());
    }

    /// Gives a waiting ticket the entry of an earlier request with its id, whether that holds or
    /// waits. `None` if there is none. The earlier ticket keeps its entry until this has landed, so a
    /// repetition that is refused or cancelled leaves none behind.
    pub(super) fn resume(&mut self, place: usize, draft: &mut Draft) -> Option<Result<()>> {
        let ((ticket, later), wall) = (self.tickets[place..].split_first_mut()?, draft.wall);
        ticket.request.id.as_ref()?;
        let is_same =
            |entry: &&mut Entry| entry.request == ticket.request.id && entry.may_go_on(wall);
        let entry = draft.record.entries.iter_mut().find(is_same)?;
        if ticket.was_queued || later.iter().any(|later| later.id == entry.ticket) {
            return Some(Err(superseded()));
        } else if ticket.request.intent == Intent::Try && entry.token.is_none() {
            return Some(Err(busy(&self.id, "that request is still in the queue")));
        } else if entry.mode != ticket.request.mode {
            return Some(Err(Error::invalid(format!(
                "that request id is in use as {}",
                entry.mode
            ))));
        }
        // Its holder may be relying on the lease that it had.
        (ticket.request.lease, ticket.is_borrowed) = (entry.lease(), entry.token.is_some());
        ticket.request.max_hold =
            entry.hold_ms.map(|limit| Duration::from_millis(limit).min(entry.hold_left(wall)));
        entry.ticket = ticket.id;
        entry.move_to(&self.client);
        (entry.beat, entry.renewed, draft.is_weighty) = (micros(draft.now), millis(wall), true);
        Some(Ok(()))
    }
}

fn superseded() -> Error {
    Error::new(ErrorKind::Conflict, "a later request with the same id has taken this one's place")
}
