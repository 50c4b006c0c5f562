//! What the record, as last seen, means for each ticket.

use std::{collections::HashMap, sync::Arc, time::Duration};

use lockstead_core::time::Deadline;

use super::{Contender, Grant, Phase, grace};
use crate::lock::record::Entry;

impl Contender {
    /// Hands out grants, extends and ends holds, and finishes releases. Says whether a grant is
    /// waiting to be proven durable.
    pub(super) fn settle(&mut self, now: Duration) -> bool {
        let Some(view) = &self.view else { return false };
        let own = view.record.entries.iter().filter(|entry| entry.client == self.client.id);
        let own: HashMap<u64, &Entry> = own.map(|entry| (entry.ticket, entry)).collect();
        let noticed = self.notice.as_ref().map(|(_, record)| record);
        let mut needs_proof = false;

        self.tickets.retain_mut(|ticket| {
            let entry = own.get(&ticket.id).copied();
            let held =
                entry.filter(|entry| !entry.revoked).and_then(|entry| Some((entry, entry.token?)));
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
            let lease = ticket.request.lease;
            let relied_on_until = |beat: Duration| beat + lease - grace(lease);
            match &ticket.phase {
                Phase::Leaving { .. } => return entry.is_some() || self.in_doubt.is_some(),
                Phase::Holding { deadline, .. } if held.is_none() => deadline.cut_short(),
                Phase::Holding { deadline, hold_ends } => {
                    if let Some((_, beat)) = proven {
                        deadline.extend_to(relied_on_until(beat).min(*hold_ends));
                        ticket.beat = ticket.beat.max(Some(beat));
                    }
                }
                Phase::Waiting(_) => {
                    ticket.beat = entry.map(|entry| Duration::from_micros(entry.beat));
                    needs_proof |= held.is_some() && proven.is_none();
                    // A grant that has little time left is renewed first.
                    if let Some((token, beat)) = proven.filter(|(_, beat)| now < *beat + lease / 2)
                    {
                        let hold_ends = ticket
                            .request
                            .max_hold
                            .map_or(Duration::MAX, |limit| now.saturating_add(limit));
                        let deadline = Arc::new(Deadline::new(
                            Arc::clone(&self.client.clock),
                            relied_on_until(beat).min(hold_ends),
                        ));
                        let holding = Phase::Holding { deadline: Arc::clone(&deadline), hold_ends };
                        ticket.beat = Some(beat);
                        if let Phase::Waiting(reply) = std::mem::replace(&mut ticket.phase, holding)
                        {
                            // A caller that has gone withdraws its ticket by itself.
                            let _ = reply.send(Ok(Grant { token, deadline }));
                        }
                    }
                }
            }
            true
        });
        needs_proof
    }
}
