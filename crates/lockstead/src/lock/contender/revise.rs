//! The record as this process would like it, and the step that gets there.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use lockstead_core::{
    Error,
    seam::{Durability, RecordWrite},
};

use super::{Contender, Intent, Phase, Step, Ticket, View};
use crate::{
    lock::{
        LockId, MAX_QUEUE, Mode, busy,
        record::{Entry, LockRecord, micros, millis, topic},
    },
    stored,
};

/// A revision in the making.
pub(super) struct Draft {
    pub record: LockRecord,
    /// Whether anybody's safety will rest on it: it grants, renews or revokes.
    pub is_weighty: bool,
    /// The clients that it grants to or revokes.
    concerned: BTreeSet<u64>,
    pub now: Duration,
    pub wall: Duration,
}

impl Draft {
    fn grant(&mut self) {
        for place in self.record.grant(self.wall) {
            self.is_weighty = true;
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

impl Contender {
    /// The step that brings the record closer to what the tickets want, if it is not there yet.
    pub(super) fn revise(&mut self, now: Duration) -> Option<Step> {
        let view = self.view.take()?;
        let step = self.revise_from(&view, now);
        self.view = Some(view);
        step
    }

    fn revise_from(&mut self, view: &View, now: Duration) -> Option<Step> {
        let wall = self.client.clock.wall();
        let mut draft = Draft {
            record: view.record.clone(),
            is_weighty: false,
            concerned: BTreeSet::new(),
            now,
            wall,
        };
        if let Err(first) = self.run_errands(&mut draft, view) {
            return Some(first.map_or(Step::Peek, Step::DeleteFence));
        }
        if let Some(fence) = self.remove_departed(&mut draft) {
            return Some(Step::DeleteFence(fence));
        }

        let wants_grant = self
            .tickets
            .iter()
            .any(|ticket| ticket.is_waiting() && ticket.request.intent != Intent::Reap);
        if wants_grant && view.version.is_some() && draft.record.last_token.is_none() {
            // Only a floor read after the record appeared covers every record swept before it.
            match self.floor.filter(|(version, _)| Some(*version) == view.version) {
                Some((_, floor)) => draft.record.last_token = Some(floor),
                None => return Some(Step::ReadFloor),
            }
        }
        draft.grant();
        if !self.admit_newcomers(&mut draft, view) {
            return Some(Step::Peek);
        }

        draft.is_weighty |=
            self.tickets.iter().any(|ticket| ticket.renew_at().is_some_and(|at| at <= now));
        let must_create = view.version.is_none() && self.tickets.iter().any(Ticket::is_waiting);
        if draft.record == view.record
            && !draft.is_weighty
            && !must_create
            && self.in_doubt.is_none()
        {
            // Tickets that were turned away just now have yet to be cleared.
            return self
                .tickets
                .iter()
                .any(|t| t.is_leaving() && !t.was_sent)
                .then_some(Step::Sleep(now));
        }
        Some(self.write(draft, view))
    }

    /// Drops the entries that have left or expired. One with a fence is first revoked, which stops
    /// its renewals, and then has the fence deleted; that fence is returned.
    fn remove_departed(&self, draft: &mut Draft) -> Option<u64> {
        let tickets: HashMap<u64, &Ticket> =
            self.tickets.iter().map(|ticket| (ticket.id, ticket)).collect();
        let seizes = self
            .tickets
            .iter()
            .any(|ticket| ticket.is_waiting() && ticket.request.intent == Intent::Seize);
        let mut fence_to_delete = None;
        draft.record.entries.retain_mut(|entry| {
            let is_detached = entry.request.is_some() && !tickets.contains_key(&entry.ticket);
            let is_own = entry.client == self.client.id && !is_detached;
            let has_departed = match tickets.get(&entry.ticket).map(|ticket| &ticket.phase) {
                _ if !is_own => seizes || self.expiry(entry).is_some_and(|at| at <= draft.now),
                None | Some(Phase::Leaving { .. }) => true,
                // Revoked before its caller heard of the grant, so it simply queues again.
                Some(Phase::Waiting(_)) => entry.revoked,
                Some(Phase::Holding { .. }) => false,
            };
            match entry.fence.filter(|fence| !self.deleted_fences.contains(fence)) {
                _ if !has_departed => {}
                None => return false,
                Some(fence) if is_own || entry.revoked => fence_to_delete = Some(fence),
                Some(_) => {
                    (entry.revoked, draft.is_weighty) = (true, true);
                    draft.concerned.insert(entry.client);
                }
            }
            true
        });
        fence_to_delete
    }

    /// Gives entries to the waiting tickets that lack one, or turns them away. False if that takes
    /// a fresher view.
    fn admit_newcomers(&mut self, draft: &mut Draft, view: &View) -> bool {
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
        let (entries, mode) = (&draft.record.entries, ticket.request.mode);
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
            Intent::Wait | Intent::Seize => Admission::Join,
            Intent::Try if draft.record.last_token.is_some() && mode.fits_beside(entries) => {
                Admission::Join
            }
            Intent::Try => match living().next().filter(|_| !mode.fits_beside(living())) {
                Some(Entry { host, pid, .. }) => Admission::Refuse(busy(
                    &self.id,
                    format_args!("process {pid} on {host} has it"),
                )),
                None => Admission::Watch,
            },
        }
    }

    fn entry_for(&self, ticket: &Ticket, draft: &Draft) -> Entry {
        Entry {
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

    fn write(&mut self, mut draft: Draft, view: &View) -> Step {
        // Observers of an election hear of every change of leader, a resignation included.
        let tokens =
            |record: &LockRecord| record.holders().map(|entry| entry.token).collect::<Vec<_>>();
        let announces =
            matches!(self.id, LockId::Election(_)) && tokens(&draft.record) != tokens(&view.record);
        let is_durable = draft.is_weighty || announces;

        // A durable write learns of a conflict only after the disk, so among rivals it looks first.
        let has_rivals = view.record.entries.iter().any(|entry| entry.client != self.client.id);
        if is_durable && has_rivals && !(view.was_read && view.step + 1 == self.steps) {
            return Step::Peek;
        }

        // Other kinds of lock always hand out their fence, and so are never relayed.
        if is_durable && matches!(self.id, LockId::Named(_)) {
            let is_local =
                |entry: &Entry| entry.client == self.client.id && entry.request.is_none();
            draft.record.reserve(is_local, draft.wall);
        }
        let mut tickets: HashMap<u64, &mut Ticket> =
            self.tickets.iter_mut().map(|ticket| (ticket.id, ticket)).collect();
        for entry in &mut draft.record.entries {
            let Some(ticket) = tickets.get_mut(&entry.ticket) else { continue };
            ticket.was_sent = true;
            // Renewing costs nothing extra in a write that waits for the disk anyway.
            if is_durable && ticket.renew_at().is_some() {
                (entry.beat, entry.renewed) = (micros(draft.now), millis(draft.wall));
            }
        }
        draft.record.writes += 1;
        draft.concerned.remove(&self.client.id);
        let write = RecordWrite {
            key: self.id.key(),
            expect: view.version,
            value: stored::encode(&draft.record),
            durability: if is_durable { Durability::Durable } else { Durability::Relaxed },
            notify: draft
                .concerned
                .into_iter()
                .map(topic)
                .chain(announces.then(|| self.id.key()))
                .collect(),
        };
        Step::Write(write, draft.record)
    }
}
