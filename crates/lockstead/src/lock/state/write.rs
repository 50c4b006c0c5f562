//! How a draft goes to the store: durably or not, on what condition, and whom it notifies.

use std::collections::HashMap;

use lockstead_core::seam::{Durability, RecordWrite};

use super::{CachedRecord, LockState, LockStep, Ticket, revise::Draft};
use crate::{
    context::{micros, millis},
    lease::LeaseId,
    lock::record::{LockEntry, LockRecord, free_below, topic},
};

impl LockState {
    pub(super) fn write(
        &mut self,
        mut draft: Draft,
        view: &CachedRecord,
        is_in_doubt: bool,
    ) -> LockStep {
        // Observers of an election hear of every change of leader, a resignation included.
        let tokens =
            |record: &LockRecord| record.holders().map(|entry| entry.token).collect::<Vec<_>>();
        let announces = matches!(self.id, LeaseId::Election(_))
            && tokens(&draft.record) != tokens(&view.record);
        let is_provisional = self.mark_provisional(&draft, view);
        let is_durable = (draft.needs_durability || announces) && !is_provisional;

        // A durable write learns of a conflict only after the disk, so among rivals it looks first.
        // Rivals that release early write only in their turn.
        let is_rival = |entry: &LockEntry| entry.client != self.client.id && !entry.releases_early;
        let has_rivals = view.record.entries.iter().any(is_rival);
        if is_durable && has_rivals && !view.is_recent(self.steps, draft.now) {
            return LockStep::Peek;
        }

        if is_durable && self.id.is_relayed() {
            draft.record.reserve(draft.wall);
        }
        self.note_sent(&mut draft, is_durable);
        draft.record.writes += 1;
        let was_private = std::mem::take(&mut self.is_private);
        if let Some(version) = view.version
            && draft.record.entries.is_empty()
            && !(is_durable || is_in_doubt || self.doubted_token > 0)
            && (was_private
                || self.client.floor.lock().allow_deletion(draft.record.last_token, draft.now))
        {
            return LockStep::Discard(version, draft.record);
        }

        // An insert costs least, and suits a record that was probably deleted at its last release.
        let inserts = view.version.is_none() && (is_provisional || draft.is_in_range);
        let first_token = draft.record.entries.first().and_then(|entry| entry.token);
        let or_within = first_token.filter(|_| view.is_assumed && !inserts).map(free_below);
        self.is_private = is_provisional && inserts;
        draft.concerned.remove(&self.client.id);
        let topics = draft.concerned.into_iter().map(topic);
        let write = RecordWrite {
            key: self.id.key(),
            expect: view.version.filter(|_| or_within.is_none()),
            or_within,
            value: draft.record.encode(),
            durability: if is_durable { Durability::Durable } else { Durability::Relaxed },
            notify: topics.chain(announces.then(|| self.id.key())).collect(),
        };
        LockStep::Write(write, draft.record)
    }

    /// Says whether all that a draft does is to grant a free lock to one provisional request.
    fn mark_provisional(&mut self, draft: &Draft, view: &CachedRecord) -> bool {
        let ([], [entry]) = (&*view.record.entries, &*draft.record.entries) else { return false };
        let is_it = |own: &&mut Ticket| own.id == entry.ticket && own.request.is_provisional;
        let Some(ticket) = self.tickets.iter_mut().find(is_it) else { return false };
        ticket.log_epoch = self.log_epoch.filter(|_| entry.kept_through.is_none());
        ticket.log_epoch.is_some()
    }

    fn note_sent(&mut self, draft: &mut Draft, is_durable: bool) {
        let mut tickets: HashMap<u64, &mut Ticket> =
            self.tickets.iter_mut().map(|ticket| (ticket.id, ticket)).collect();
        for entry in &mut draft.record.entries {
            let Some(ticket) = tickets.get_mut(&entry.ticket) else { continue };
            ticket.was_sent = true;
            if entry.kept_through.is_none() {
                ticket.keeping_since = None;
            }
            // Renewing costs nothing extra in a write that waits for the disk anyway.
            if is_durable && ticket.renew_at().is_some() {
                entry.beat = micros(draft.now);
                entry.renewed = millis(draft.wall);
            }
        }
    }
}
