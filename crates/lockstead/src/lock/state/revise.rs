//! The record as this process would like it, and the step that gets there.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use lockstead_core::{
    Error,
    seam::{Durability, RecordWrite},
};

use super::{CachedRecord, Intent, LockState, LockStep, Phase, Ticket};
use crate::{
    context::{encode, micros, millis},
    lease::{LeaseId, Removal, next_removal},
    lock::{
        MAX_QUEUE, Mode, busy,
        record::{LockEntry, LockRecord, topic},
    },
};

/// A revision in the making.
pub(super) struct Draft {
    pub record: LockRecord,
    /// Whether anybody's safety will rest on it: it grants, renews or revokes.
    pub needs_durability: bool,
    /// The clients that it grants to or revokes.
    concerned: BTreeSet<u64>,
    pub now: Duration,
    pub wall: Duration,
}

impl Draft {
    fn grant(&mut self) {
        for place in self.record.grant(self.wall) {
            self.needs_durability = true;
            self.concerned.extend(self.record.entries.get(place).map(|entry| entry.client));
        }
    }
}

/// What becomes of a ticket that has no entry.
enum Admission {
    Join,
    Watch,
    Refuse(Error),
    Done,
}

impl LockState {
    /// The step that brings the record closer to what the tickets want, if it is not there yet.
    pub(super) fn revise(&mut self, now: Duration) -> Option<LockStep> {
        let view = self.view.take()?;
        let step = self.revise_from(&view, now);
        self.view = Some(view);
        step
    }

    fn revise_from(&mut self, view: &CachedRecord, now: Duration) -> Option<LockStep> {
        let wall = self.client.clock.wall();
        let mut draft = Draft {
            record: view.record.clone(),
            needs_durability: false,
            concerned: BTreeSet::new(),
            now,
            wall,
        };
        if let Some(first) = self.draft_detached_ops(&mut draft, view) {
            return Some(first);
        }
        if let Some(fence) = self.remove_departed(&mut draft) {
            return Some(LockStep::DeleteFence(fence));
        }

        let wants_grant = self
            .tickets
            .iter()
            .any(|ticket| ticket.is_waiting() && ticket.request.intent != Intent::Reap);
        if wants_grant && view.version.is_some() && draft.record.last_token.is_none() {
            // Only a floor read after the record appeared covers every record swept before it.
            match self.floor.filter(|(version, _)| Some(*version) == view.version) {
                Some((_, floor)) => draft.record.last_token = Some(floor),
                None => return Some(LockStep::ReadFloor),
            }
        }
        draft.grant();
        if !self.admit_newcomers(&mut draft, view) {
            return Some(LockStep::Peek);
        }

        draft.needs_durability |=
            self.tickets.iter().any(|ticket| ticket.renew_at().is_some_and(|at| at <= now));
        let must_create = view.version.is_none() && self.tickets.iter().any(Ticket::is_waiting);
        if draft.record == view.record
            && !draft.needs_durability
            && !must_create
            && self.in_doubt.is_none()
        {
            // Tickets that were turned away just now have yet to be cleared.
            return self
                .tickets
                .iter()
                .any(|t| t.is_leaving() && !t.was_sent)
                .then_some(LockStep::Sleep(now));
        }
        Some(self.write(draft, view))
    }

    /// Drops the entries that have left or expired. Returns a fence that must be deleted first.
    fn remove_departed(&self, draft: &mut Draft) -> Option<u64> {
        let tickets: HashMap<u64, &Ticket> =
            self.tickets.iter().map(|ticket| (ticket.id, ticket)).collect();
        let preempts = self
            .tickets
            .iter()
            .any(|ticket| ticket.is_waiting() && ticket.request.intent == Intent::Preempt);
        let mut fence_to_delete = None;
        draft.record.entries.retain_mut(|entry| {
            let is_detached = entry.request.is_some() && !tickets.contains_key(&entry.ticket);
            let is_own = entry.client == self.client.id && !is_detached;
            let has_departed = match tickets.get(&entry.ticket).map(|ticket| &ticket.phase) {
                _ if !is_own => preempts || self.expiry(entry).is_some_and(|at| at <= draft.now),
                None | Some(Phase::Leaving { .. }) => true,
                // Revoked before its caller heard of the grant, so it simply queues again.
                Some(Phase::Waiting(_)) => entry.revoked,
                Some(Phase::Holding { .. }) => false,
            };
            if !has_departed {
                return true;
            }
            let fence = entry.fence.filter(|fence| !self.deleted_fences.contains(fence));
            match next_removal(fence, !is_own && !entry.revoked) {
                Removal::Revoke => {
                    entry.revoked = true;
                    draft.needs_durability = true;
                    draft.concerned.insert(entry.client);
                }
                Removal::DeleteFence(fence) => fence_to_delete = Some(fence),
                Removal::Remove => return false,
            }
            true
        });
        fence_to_delete
    }

    /// Gives entries to the waiting tickets that lack one, or turns them away. False if that takes
    /// a fresher view.
    fn admit_newcomers(&mut self, draft: &mut Draft, view: &CachedRecord) -> bool {
        let present: HashSet<u64> = draft.record.entries.iter().map(|entry| entry.ticket).collect();
        for place in 0..self.tickets.len() {
            let ticket = &self.tickets[place];
            if !ticket.is_waiting() || present.contains(&ticket.id) {
                continue;
            }
            let admission = match self.resume(place, draft) {
                Some(Ok(())) => continue,
                Some(Err(error)) => Admission::Refuse(error),
                None => self.admission(&self.tickets[place], draft),
            };
            self.tickets[place].is_borrowed = false;
            let ticket = &self.tickets[place];
            match admission {
                Admission::Join => {
                    draft.record.entries.push(self.entry_for(ticket, draft));
                    draft.grant();
                }
                _ if view.step <= ticket.after_step => return false,
                Admission::Watch => {}
                Admission::Refuse(error) => self.tickets[place].fail(error, draft.now),
                Admission::Done => drop(self.tickets[place].leave(draft.now, None)),
            }
        }
        true
    }

    fn admission(&self, ticket: &Ticket, draft: &Draft) -> Admission {
        let entries = &draft.record.entries;
        let mode = ticket.request.mode;
        let living = || entries.iter().filter(|entry| self.looks_alive(entry, draft.wall));
        if let Mode::Permits(wanted) = mode
            && let Some(Mode::Permits(in_use)) =
                living().map(|e| e.mode).find(|m| matches!(m, Mode::Permits(n) if *n != wanted))
        {
            let fault = format!(
                "{} is in use with {in_use} permits, not {wanted}; all its users must agree",
                self.id
            );
            return Admission::Refuse(Error::invalid(fault));
        }
        match ticket.request.intent {
            Intent::Reap if living().count() == entries.len() => Admission::Done,
            Intent::Reap => Admission::Watch,
            _ if entries.len() >= MAX_QUEUE && living().count() >= MAX_QUEUE => {
                Admission::Refuse(self.queue_full())
            }
            _ if entries.len() >= MAX_QUEUE => Admission::Watch,
            Intent::Wait | Intent::Preempt => Admission::Join,
            Intent::Try if draft.record.last_token.is_some() && mode.fits_beside(entries) => {
                Admission::Join
            }
            Intent::Try => match living().next().filter(|_| !mode.fits_beside(living())) {
                Some(LockEntry { host, pid, .. }) => Admission::Refuse(busy(
                    &self.id,
                    format_args!("process {pid} on {host} has it"),
                )),
                None => Admission::Watch,
            },
        }
    }

    fn entry_for(&self, ticket: &Ticket, draft: &Draft) -> LockEntry {
        LockEntry {
            ticket: ticket.id,
            client: self.client.id,
            host: self.client.host.clone(),
            pid: std::process::id(),
            label: ticket.request.label.clone(),
            request: ticket.request.id.clone(),
            hold_ms: ticket.request.id.as_ref().and(ticket.request.max_hold).map(millis),
            mode: ticket.request.mode,
            lease_ms: millis(ticket.request.lease),
            beat: micros(draft.now),
            renewed: millis(draft.wall),
            since: millis(draft.wall),
            token: None,
            reserved: None,
            fence: None,
            revoked: false,
        }
    }

    fn write(&mut self, mut draft: Draft, view: &CachedRecord) -> LockStep {
        // Observers of an election hear of every change of leader, a resignation included.
        let tokens =
            |record: &LockRecord| record.holders().map(|entry| entry.token).collect::<Vec<_>>();
        let announces = matches!(self.id, LeaseId::Election(_))
            && tokens(&draft.record) != tokens(&view.record);
        let is_durable = draft.needs_durability || announces;

        // A durable write learns of a conflict only after the disk, so among rivals it looks first.
        let has_rivals = view.record.entries.iter().any(|entry| entry.client != self.client.id);
        if is_durable && has_rivals && !(view.was_read && view.step + 1 == self.steps) {
            return LockStep::Peek;
        }

        // Other kinds of lock always hand out their fence, and so are never relayed.
        if is_durable && matches!(self.id, LeaseId::Named(_)) {
            let is_local =
                |entry: &LockEntry| entry.client == self.client.id && entry.request.is_none();
            draft.record.reserve(is_local, draft.wall);
        }
        let mut tickets: HashMap<u64, &mut Ticket> =
            self.tickets.iter_mut().map(|ticket| (ticket.id, ticket)).collect();
        for entry in &mut draft.record.entries {
            let Some(ticket) = tickets.get_mut(&entry.ticket) else { continue };
            ticket.was_sent = true;
            // Renewing costs nothing extra in a write that waits for the disk anyway.
            if is_durable && ticket.renew_at().is_some() {
                entry.beat = micros(draft.now);
                entry.renewed = millis(draft.wall);
            }
        }
        draft.record.writes += 1;
        draft.concerned.remove(&self.client.id);
        let write = RecordWrite {
            key: self.id.key(),
            expect: view.version,
            value: encode(&draft.record),
            durability: if is_durable { Durability::Durable } else { Durability::Relaxed },
            notify: draft
                .concerned
                .into_iter()
                .map(topic)
                .chain(announces.then(|| self.id.key()))
                .collect(),
        };
        LockStep::Write(write, draft.record)
    }
}
