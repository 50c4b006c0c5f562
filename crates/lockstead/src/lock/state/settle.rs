//! What the record, as last seen, means for each ticket.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{CachedRecord, LockState, Phase, ticket::Proof};
use crate::{
    lease::Aftermath,
    lock::record::{LockEntry, LockRecord},
};

/// A relay asks nobody, and so would miss that the store has been restored or replaced since.
const RELAY_WINDOW: Duration = Duration::from_millis(100);

/// What waiters lack that a read could give them.
#[derive(Default)]
pub(super) struct Lacks {
    /// That a grant is durable.
    pub proof: bool,
    /// A floor that was trusted while an entry was in the record.
    pub floor: bool,
}

fn own_entries(record: &LockRecord, client: u64) -> HashMap<u64, &LockEntry> {
    let own = record.entries.iter().filter(|entry| entry.client == client);
    own.map(|entry| (entry.ticket, entry)).collect()
}

impl LockState {
    /// Hands out grants, extends and ends holds, and finishes releases.
    pub(super) fn settle(&mut self) -> Lacks {
        let mut lacks = Lacks::default();
        let is_in_doubt = self.is_in_doubt();
        let Some(view) = &self.view else { return lacks };
        let own = own_entries(&view.record, self.client.id);
        let noticed = self.notice.as_ref().map(|(_, one)| (one, own_entries(one, self.client.id)));

        self.tickets.retain_mut(|ticket| {
            let entry = own.get(&ticket.id).copied();
            let from_view = entry.filter(|_| view.is_committed).map(|entry| (&view.record, entry));
            let from_notice =
                noticed.as_ref().and_then(|(record, own)| Some((*record, *own.get(&ticket.id)?)));
            for (record, entry) in from_view.into_iter().chain(from_notice) {
                ticket.proof = ticket.proof.max(Proof::of(record, entry));
            }
            let is_held = |token| entry.is_some_and(|entry| entry.covers(token));
            match &ticket.phase {
                Phase::Leaving { .. } => return entry.is_some() || is_in_doubt,
                Phase::Kept { token, .. } if !is_held(*token) => {
                    drop(ticket.leave(view.seen, None))
                }
                Phase::Kept { .. } => {}
                Phase::Holding { fence, deadline, .. } if !is_held(fence.token()) => {
                    deadline.cut_short();
                    ticket.keeping_since = None;
                }
                Phase::Holding { deadline, hold_ends, .. } => {
                    if let Some(Proof { beat, .. }) = ticket.proof {
                        deadline.extend_to(ticket.relied_on_until(beat).min(*hold_ends));
                        ticket.beat = ticket.beat.max(Some(beat));
                    }
                }
                Phase::Waiting(_) => {
                    ticket.beat = entry.map(|entry| Duration::from_micros(entry.beat));
                    let Some(entry) = entry else { return true };
                    ticket.was_queued = true;
                    lacks.floor |= !ticket.learn_floor(view.seen, &self.client);
                    let token = entry.token.filter(|token| ticket.may_take(*token, entry));
                    let Some(token) = token else { return true };
                    let Some(beat) = ticket.proven_beat(token, &view.record) else {
                        lacks.proof = true;
                        return true;
                    };
                    if ticket.hand_over(token, beat, &self.client, &self.id) {
                        self.streak.last_grant = Some(self.client.clock.now());
                        return ticket.request.id.is_none();
                    }
                }
            }
            true
        });
        self.relay();
        lacks
    }

    /// Passes the lock to a waiter of this process whose token is durably reserved, if all before it
    /// have gone and can no longer write.
    pub(super) fn relay(&mut self) {
        let is_fresh = |view: &&CachedRecord| self.client.clock.now() < view.seen + RELAY_WINDOW;
        let Some(view) = self.view.as_ref().filter(is_fresh).filter(|_| self.tickets.len() > 1)
        else {
            return;
        };
        let gone = self.tickets.iter().filter(|own| own.has_left_with(Aftermath::None));
        let gone: HashSet<u64> = gone.map(|own| own.id).collect();
        if let Some(next) = view.record.entries.iter().find(|entry| !gone.contains(&entry.ticket))
            && let Some(ticket) = self.tickets.iter_mut().find(|own| own.id == next.ticket)
            && let Some(token) = next.reserved.filter(|token| ticket.may_take(*token, next))
            && let Some(beat) = ticket.proven_beat(token, &view.record)
        {
            ticket.hand_over(token, beat, &self.client, &self.id);
        }
    }
}
