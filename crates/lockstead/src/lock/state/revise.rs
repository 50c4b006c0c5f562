//! The record as this process would like it, and the step that gets there.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use lockstead_core::Error;

use super::{CachedRecord, Intent, LockState, LockStep, Phase, Ticket, detached::Resumption};
use crate::{
    context::{micros, millis},
    lease::{Aftermath, LeaseId, Removal, next_removal},
    lock::{
        MAX_QUEUE, Mode, busy,
        record::{LockEntry, LockRecord},
    },
};

/// A revision in the making.
pub(super) struct Draft {
    pub record: LockRecord,
    /// Whether anybody's safety will rest on it: it makes a token, renews or revokes.
    pub needs_durability: bool,
    /// The clients that it grants to or revokes.
    pub concerned: BTreeSet<u64>,
    /// Whether it grants a free lock from this process's range, and so not by the clock.
    pub is_in_range: bool,
    pub now: Duration,
    pub wall: Duration,
}

impl Draft {
    fn grant(&mut self, before: &LockRecord) {
        let last_token = self.record.last_token;
        let token_time = if self.is_in_range { Duration::ZERO } else { self.wall };
        for place in self.record.grant(token_time, self.wall) {
            self.concerned.extend(self.record.entries.get(place).map(|entry| entry.client));
            self.needs_durability |=
                self.record.last_token != last_token || self.record.removals != before.removals;
        }
    }
}

/// What becomes of a ticket that has no entry.
enum Admission {
    Join,
    Watch,
    /// Wait briefly for this kept entry to go.
    Await(u64),
    Refuse(Error),
    Done,
}

fn in_the_way(entry: &LockEntry, wall: Duration) -> String {
    let LockEntry { host, pid, .. } = entry;
    match entry.placeholder_left(wall) {
        Some(left) => {
            let left = humantime::format_duration(Duration::from_secs(left.as_secs() + 1));
            format!("process {pid} on {host} had it, and its minimum hold ends within {left}")
        }
        None => format!("process {pid} on {host} has it"),
    }
}

impl LockState {
    /// The step that brings the record closer to what the tickets want, if it is not there yet.
    pub(super) fn revise(&mut self, now: Duration) -> Option<LockStep> {
        let is_in_doubt = self.is_in_doubt();
        let view = self.view.take()?;
        let assumed = self.assume_free(&view).filter(|_| !is_in_doubt);
        let step = self.revise_from(assumed.as_ref().unwrap_or(&view), is_in_doubt, now);
        self.view = Some(view);
        step
    }

    /// What to write upon without a read, if the lock was free when it was last seen or never was.
    fn assume_free(&self, view: &CachedRecord) -> Option<CachedRecord> {
        let is_newcomer = |ticket: &Ticket| {
            ticket.is_waiting()
                && ticket.request.intent != Intent::Reap
                && view.step <= ticket.after_step
        };
        let may_assume = view.record.entries.is_empty()
            && self.detached_ops.is_empty()
            && self.doubted_token == 0
            && self.tickets.iter().any(is_newcomer);
        may_assume.then(|| CachedRecord { record: view.record.clone(), is_assumed: true, ..*view })
    }

    fn revise_from(
        &mut self,
        view: &CachedRecord,
        is_in_doubt: bool,
        now: Duration,
    ) -> Option<LockStep> {
        let mut draft = Draft {
            record: view.record.clone(),
            needs_durability: false,
            concerned: BTreeSet::new(),
            is_in_range: false,
            now,
            wall: self.client.clock.wall(),
        };
        if let Some(first) = self.draft_detached_ops(&mut draft, view) {
            return Some(first);
        }
        if let Some(fence) = self.remove_departed(&mut draft) {
            return Some(LockStep::DeleteFence(fence));
        }
        if is_in_doubt {
            draft.record.last_token = draft.record.last_token.max(self.doubted_token);
        }
        self.replace_low_tokens(&mut draft);
        draft.grant(&view.record);
        if let Some(first) = self.admit_newcomers(&mut draft, view) {
            return Some(first);
        }
        self.draft_keeping(&mut draft);

        draft.needs_durability |=
            self.tickets.iter().any(|ticket| ticket.renew_at().is_some_and(|at| at <= now));
        if draft.record == view.record && !draft.needs_durability && !is_in_doubt {
            // Tickets that were turned away just now have yet to be cleared.
            return self
                .tickets
                .iter()
                .any(|t| t.is_leaving() && !t.was_sent)
                .then_some(LockStep::Sleep(now));
        }
        Some(self.write(draft, view, is_in_doubt))
    }

    /// Replaces a granted token that has turned out not to be above the floor.
    fn replace_low_tokens(&mut self, draft: &mut Draft) {
        for place in 0..draft.record.holders().count() {
            let entry = &draft.record.entries[place];
            let is_its = |own: &&mut Ticket| own.id == entry.ticket && own.is_waiting();
            if let Some(ticket) = self.tickets.iter_mut().find(is_its)
                && let Some(least) =
                    ticket.least_token(entry).filter(|least| entry.token <= Some(*least))
            {
                // The entry may be from a write that landed late, so the floor is checked anew.
                ticket.queued_at = None;
                ticket.log_epoch = None;
                ticket.keeping_since = None;
                draft.record.replace_token(place, least, draft.wall);
                draft.needs_durability = true;
            }
        }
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
        let mut removals = 0;
        draft.record.entries.retain_mut(|entry| {
            let is_detached = entry.request.is_some() && !tickets.contains_key(&entry.ticket);
            let is_own = entry.client == self.client.id && !is_detached;
            let ticket = tickets.get(&entry.ticket).filter(|_| is_own);
            let has_departed = match ticket.map(|ticket| &ticket.phase) {
                _ if !is_own => preempts || self.expiry(entry).is_some_and(|at| at <= draft.now),
                None | Some(Phase::Leaving { .. }) => true,
                // Revoked before its caller heard of the grant, so it simply queues again.
                Some(Phase::Waiting(_)) => entry.revoked,
                Some(Phase::Holding { .. } | Phase::Kept { .. }) => false,
            };
            if !has_departed {
                return true;
            }
            let exists = |fence: &u64| !self.deleted_fences.contains(fence);
            let may_write = ticket.is_none_or(|ticket| ticket.aftermath == Aftermath::Unsettled);
            // A holder that renews after all can do without its shared record, so that needs no revocation.
            if let Some(shared) = entry.shared.filter(exists).filter(|_| may_write) {
                fence_to_delete = Some(shared);
                return true;
            }
            match next_removal(entry.fence.filter(exists), !is_own && !entry.revoked) {
                Removal::Revoke => {
                    entry.revoked = true;
                    draft.needs_durability = true;
                    draft.concerned.insert(entry.client);
                }
                Removal::DeleteFence(fence) => fence_to_delete = Some(fence),
                Removal::Remove => {
                    removals +=
                        u64::from(!ticket.is_some_and(|own| own.has_left_with(Aftermath::None)));
                    let granted = match ticket {
                        Some(own) => own.min_hold_from,
                        None => entry.token.map(|_| entry.since),
                    };
                    return granted.is_some_and(|at| entry.stay_as_placeholder(at, draft.wall));
                }
            }
            true
        });
        draft.record.removals += removals;
        fence_to_delete
    }

    /// Gives entries to the waiting tickets that lack one, or turns them away. Returns the step that
    /// must come first, if any.
    fn admit_newcomers(&mut self, draft: &mut Draft, view: &CachedRecord) -> Option<LockStep> {
        let present: HashSet<u64> = draft.record.entries.iter().map(|entry| entry.ticket).collect();
        for place in 0..self.tickets.len() {
            let ticket = &self.tickets[place];
            if !ticket.is_waiting() || present.contains(&ticket.id) {
                continue;
            }
            let admission = match self.resume(place, draft, view) {
                Some(Resumption::Done) => continue,
                Some(Resumption::NeedsFloor) => return Some(LockStep::ReadFloor),
                Some(Resumption::Refused(error)) => Admission::Refuse(error),
                None => self.admission(&self.tickets[place], draft),
            };
            let ticket = &mut self.tickets[place];
            ticket.is_borrowed = false;
            match admission {
                Admission::Join => {
                    // The turn to manage storage fences nothing.
                    if ticket.request.id.is_none() && !matches!(self.id, LeaseId::Turn(_)) {
                        ticket.shared_fence = self.client.shared_fence.get();
                        if ticket.shared_fence.is_none() {
                            return Some(LockStep::CreateSharedFence);
                        }
                    }
                    self.enter(place, draft);
                    draft.grant(&view.record);
                }
                _ if view.step <= ticket.after_step => return Some(LockStep::Peek),
                Admission::Await(entry) => ticket.awaited = Some(entry),
                Admission::Watch => ticket.awaited = None,
                Admission::Refuse(error) => ticket.fail(error, draft.now),
                Admission::Done => drop(ticket.leave(draft.now, None)),
            }
        }
        None
    }

    /// Puts a ticket at the end of the queue. What it knew of an earlier entry no longer counts.
    fn enter(&mut self, place: usize, draft: &mut Draft) {
        let ticket = &mut self.tickets[place];
        let mut floor = self.client.floor.lock();
        if draft.record.entries.is_empty() {
            draft.is_in_range = floor.has_room_above(draft.record.last_token, draft.now);
        }
        draft.record.last_token = draft.record.last_token.max(floor.lower_bound());
        ticket.floor = floor.reading;
        drop(floor);
        ticket.queued_at = None;
        ticket.proof = None;
        ticket.log_epoch = None;
        ticket.awaited = None;
        ticket.refuses_through = self.doubted_token;
        // Its token is reserved as it joins, so that its turn needs no flush.
        draft.needs_durability |= ticket.request.id.is_none() && self.id.is_relayed();
        draft.record.entries.push(self.entry_for(&self.tickets[place], draft));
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
            Intent::Try if mode.fits_beside(entries) => Admission::Join,
            // A kept entry that has come since the first look was granted during the call.
            Intent::Try
                if let [only] = entries.as_slice()
                    && self.may_be_released(only, draft.now)
                    && ticket.awaited.is_none_or(|awaited| awaited == only.ticket) =>
            {
                Admission::Await(only.ticket)
            }
            Intent::Try => match living().next().filter(|_| !mode.fits_beside(living())) {
                Some(entry) => Admission::Refuse(busy(&self.id, in_the_way(entry, draft.wall))),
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
            holds: Vec::from_iter(ticket.request.hold.clone()),
            min_hold_ms: ticket.request.min_hold.map(millis),
            is_placeholder: false,
            hold_ms: ticket.request.id.as_ref().and(ticket.request.max_hold).map(millis),
            mode: ticket.request.mode,
            lease_ms: millis(ticket.request.lease),
            beat: micros(draft.now),
            renewed: millis(draft.wall),
            since: millis(draft.wall),
            token: None,
            reserved: None,
            kept_through: None,
            releases_early: ticket.releases_early(draft.now),
            unchecked: ticket.request.id.is_some(),
            shared: ticket.shared_fence,
            fence: None,
            revoked: false,
        }
    }
}
