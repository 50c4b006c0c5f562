//! What the record, as last seen, means for each ticket.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{CachedRecord, LockState, Phase};
use crate::lock::record::LockEntry;

/// A relay asks nobody, and so would miss that the store has been restored or replaced since.
const RELAY_WINDOW: Duration = Duration::from_millis(100);

impl LockState {
    /// Hands out grants, extends and ends holds, and finishes releases. Says whether a grant is
    /// waiting to be proven durable.
    pub(super) fn settle(&mut self) -> bool {
        let Some(view) = &self.view else { return false };
        let own = view.record.entries.iter().filter(|entry| entry.client == self.client.id);
        let own: HashMap<u64, &LockEntry> = own.map(|entry| (entry.ticket, entry)).collect();
        let noticed = self.notice.as_ref().map(|(_, record)| record);
        let mut needs_proof = false;

        self.tickets.retain_mut(|ticket| {
            let entry = own.get(&ticket.id).copied();
            let token = |entry: &LockEntry| match ticket.phase {
                Phase::Holding { token, .. } => {
                    entry.token_or_reserved().filter(|own| *own == token)
                }
                _ => entry.token,
            };
            let held =
                entry.filter(|entry| !entry.revoked).and_then(|entry| Some((entry, token(entry)?)));
            let proven = held.and_then(|(entry, token)| {
                let proof = if view.is_committed {
                    entry
                } else {
                    noticed?
                        .holders()
                        .find(|e| e.token == Some(token) && e.ticket == entry.ticket)?
                };
                Some((token, Duration::from_micros(proof.beat)))
            });
            match &ticket.phase {
                Phase::Leaving { .. } => return entry.is_some() || self.in_doubt.is_some(),
                Phase::Holding { deadline, .. } if held.is_none() => deadline.cut_short(),
                Phase::Holding { deadline, hold_ends, .. } => {
                    if let Some((_, beat)) = proven {
                        deadline.extend_to(ticket.relied_on_until(beat).min(*hold_ends));
                        ticket.beat = ticket.beat.max(Some(beat));
                    }
                }
                Phase::Waiting(_) => {
                    ticket.beat = entry.map(|entry| Duration::from_micros(entry.beat));
                    needs_proof |= held.is_some() && proven.is_none();
                    ticket.was_queued |= entry.is_some();
                    let is_handed_over = proven.is_some_and(|(token, beat)| {
                        ticket.hand_over(token, beat, &self.client.clock)
                    });
                    return !is_handed_over || ticket.request.id.is_none();
                }
            }
            true
        });
        self.relay();
        needs_proof
    }

    /// Passes the lock to a waiter of this process whose token is durably reserved, if all before it
    /// have gone and can have no fence that would have to be deleted first.
    pub(super) fn relay(&mut self) {
        let is_fresh = |view: &&CachedRecord| self.client.clock.now() < view.seen + RELAY_WINDOW;
        let Some(view) = self.view.as_ref().filter(|view| view.is_committed).filter(is_fresh)
        else {
            return;
        };
        let gone: HashSet<u64> =
            self.tickets.iter().filter(|own| own.left_no_fence).map(|own| own.id).collect();
        if let Some(next) = view.record.entries.iter().find(|entry| !gone.contains(&entry.ticket))
            && let Some(token) = next.reserved.filter(|_| !next.revoked)
            && let Some(ticket) = self.tickets.iter_mut().find(|own| own.id == next.ticket)
        {
            ticket.hand_over(token, Duration::from_micros(next.beat), &self.client.clock);
        }
    }
}
