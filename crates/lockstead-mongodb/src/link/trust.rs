//! When a primary can be trusted to have every acknowledged write. Pure.
//!
//! A deposed primary does not know that it is one, and a new primary answers from its old commit
//! point until it has committed something itself. Two rules close both holes:
//!
//! 1. A reader trusts a server for [`READ_LEASE`] from when it *sent* something there that a
//!    majority then confirmed. No later primary had been elected at that moment.
//! 2. A writer acknowledges nothing in a term until it has known that term for longer than
//!    [`READ_LEASE`]. By then, every reader's trust in an earlier primary has run out.
//!
//! Each rule measures a duration on one machine's monotonic clock. No two clocks are compared.

use std::time::Duration;

use bson::{Timestamp, oid::ObjectId};
use mongodb::options::ServerAddress;

/// All versions that share a store must agree on this. A longer one would need fewer confirmations,
/// and delay the first write of every process by more.
const READ_LEASE: Duration = Duration::from_millis(100);

/// The lease, and a margin for clocks that run at different rates.
const NEW_TERM_WAIT: Duration = Duration::from_millis(105);

/// A read this late in a lease starts the next one, so that a busy reader never waits.
const RENEW_AFTER: Duration = Duration::from_millis(70);

/// One primary's time in office, by its `electionId`.
pub(super) type Term = ObjectId;

/// Why a request will see every write that was acknowledged before its call began.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Proof {
    /// It will, if this server answers it.
    Server(ServerAddress),
    /// It will, if it waits for this cluster time. This is the way through routers.
    After(Timestamp),
}

#[derive(Default)]
pub(super) struct Trust {
    /// The server that was last confirmed, and when the confirmed request was sent.
    lease: Option<(ServerAddress, Duration)>,
    /// The term that was last met, and when.
    term: Option<(Term, Duration)>,
    /// How often another term has been met.
    pub epoch: u64,
}

impl Trust {
    /// Takes in that a majority has confirmed a request to `server` that was sent at `sent`.
    pub(super) fn confirm(&mut self, server: ServerAddress, sent: Duration) {
        if self.lease.as_ref().is_none_or(|(_, earlier)| *earlier < sent) {
            self.lease = Some((server, sent));
        }
    }

    /// Gives up on a server that requests no longer go to.
    pub(super) fn distrust(&mut self, server: &ServerAddress) {
        self.lease.take_if(|(trusted, _)| trusted == server);
    }

    /// The proof for a call that began at `began`, if a lease covers that moment.
    pub(super) fn proof(&self, began: Duration) -> Option<Proof> {
        let (server, sent) = self.lease.as_ref()?;
        (began < *sent + READ_LEASE).then(|| Proof::Server(server.clone()))
    }

    pub(super) fn is_due_for_renewal(&self, now: Duration) -> bool {
        self.lease.as_ref().is_none_or(|(_, sent)| now >= *sent + RENEW_AFTER)
    }

    /// Takes in a primary's term, and returns when it was first met.
    pub(super) fn meet(&mut self, term: Term, now: Duration) -> Duration {
        if self.term.take_if(|(known, _)| *known != term).is_some() {
            self.epoch += 1;
        }
        self.term.get_or_insert((term, now)).1
    }

    /// From when a write may be acknowledged that a primary has just confirmed, in `term` if known.
    pub(super) fn acknowledge_at(&mut self, term: Option<Term>, now: Duration) -> Duration {
        term.map_or(now, |term| self.meet(term, now)) + NEW_TERM_WAIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn server(name: &str) -> ServerAddress {
        name.parse().unwrap()
    }

    #[test]
    fn no_write_of_a_new_term_is_acknowledged_while_a_reader_trusts_the_old_primary() {
        let [old, new] = [[1; 12], [2; 12]].map(Term::from_bytes);
        // The election comes after the reader's request was sent, and before the writer meets it.
        let sent = 1000 * MS;
        let mut reader = Trust::default();
        reader.confirm(server("old"), sent);
        assert!(reader.proof(sent + 99 * MS).is_some());
        for term in [Some(new), None] {
            let mut writer = Trust::default();
            writer.meet(old, Duration::ZERO);
            assert_eq!(reader.proof(writer.acknowledge_at(term, sent)), None);
        }
    }

    #[test]
    fn only_the_first_writes_of_a_term_wait() {
        let mut writer = Trust::default();
        let term = Term::from_bytes([1; 12]);
        writer.meet(term, Duration::ZERO);
        assert!(writer.acknowledge_at(Some(term), 200 * MS) < 200 * MS);
    }

    #[test]
    fn a_late_confirmation_does_not_bring_an_old_primary_back() {
        let mut reader = Trust::default();
        reader.confirm(server("new"), 50 * MS);
        reader.confirm(server("old"), 10 * MS);
        reader.distrust(&server("old"));
        assert_eq!(reader.proof(60 * MS), Some(Proof::Server(server("new"))));
        reader.distrust(&server("new"));
        assert_eq!(reader.proof(60 * MS), None);
    }
}
