//! Whether a store may write to an archive, and how it goes on there. Pure.

use lockstead_core::{Error, ErrorKind, Result};

use super::{catalog::Catalog, record::Tip};
use crate::replica::{Feed, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// The store's journal leads on from the archive's last commit.
    Continue,
    /// The archive is ahead of this replica or former primary.
    Wait,
    /// The store has been restored or promoted, or its journal has moved past the archive.
    NewTimeline,
}

/// Refuses a store that is no source for any archive.
pub(super) fn check_role(role: &Role) -> Result<()> {
    match role {
        Role::Backup { .. } => Err(Error::invalid("this store is a backup; archive the primary")),
        Role::Replica(following) => following.divergence.as_ref().map_or(Ok(()), |why| {
            Err(Error::unavailable(format!("this store is an unhealthy replica: {why}")))
        }),
        Role::Primary | Role::Demoted { .. } => Ok(()),
    }
}

/// `feed` is what the store's journal has after the archive's last commit.
pub(super) fn admit(tip: &Tip, catalog: &Catalog, feed: &Feed) -> Result<Admission> {
    let archived = &tip.standing;
    let store = &feed.standing;
    let refuse = |fault: &str| Err(Error::new(ErrorKind::Conflict, fault));
    if store.position == 0 {
        return match store.role {
            Role::Replica(_) => Ok(Admission::Wait),
            _ => refuse(
                "this store is empty and the archive is not; restore the store from it first",
            ),
        };
    }
    if store.history != archived.history {
        return refuse(
            "the archive is that of an unrelated store, and was left as it is; archive this one to another destination",
        );
    }

    let epoch = store.epoch_ids().next_back().unwrap_or(0);
    let is_newcomer = epoch != 0
        && !archived.epoch_ids().chain(catalog.epochs.iter().copied()).any(|id| id == epoch);
    let shared = store.shared_with(archived);
    let hash = feed.entries.first().map(|next| next.previous());
    let hash = hash.or((store.position == archived.position).then_some(store.hash));
    match hash {
        Some(hash) if hash == archived.hash => Ok(Admission::Continue),
        // The store's journal no longer has the archive's last commit.
        None if shared == archived.position => Ok(Admission::NewTimeline),
        None if shared == store.position && store.role != Role::Primary => Ok(Admission::Wait),
        _ if is_newcomer => Ok(Admission::NewTimeline),
        _ if archived.epoch_ids().next_back() == Some(epoch) => refuse(
            "another copy of this store has written to the archive, which was left as it is; stop one of them, and archive this one to another destination",
        ),
        _ => refuse(
            "a store that was restored or promoted since has taken the archive over, which was left as it is; stop this one, or archive it to another destination",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::catalog::{Origin, tests::*},
        Admission::*,
        *,
    };
    use crate::replica::{Following, Standing};

    /// An archive at position 9, whose store was restored to 5 and then, again, to 7.
    fn judged(store: Standing) -> std::result::Result<Admission, String> {
        let story = Story::default().open(Origin::Empty, 0, &[]).commits(20);
        let story = story.open(Origin::Fork(1), 5, &[(5, 55)]).commits(1);
        let story = story.open(Origin::Fork(1), 7, &[(7, 77)]).commits(2);
        let feed = Feed { standing: store, entries: Vec::new() };
        admit(&story.tip, &story.catalog, &feed).map_err(|error| error.to_string())
    }

    #[test]
    fn the_owner_and_each_new_epoch_are_admitted() {
        assert_eq!(judged(standing(9, &[(7, 77)])), Ok(Continue));
        assert_eq!(judged(standing(99, &[(7, 77)])), Ok(NewTimeline));
        assert_eq!(judged(standing(4, &[(3, 33)])), Ok(NewTimeline));
        assert_eq!(judged(standing(19, &[(15, 33)])), Ok(NewTimeline));
    }

    #[test]
    fn a_replica_that_is_behind_waits() {
        for mut replica in [standing(8, &[(7, 77)]), standing(6, &[]), Standing::default()] {
            replica.role = Role::Replica(Following::default());
            assert_eq!(judged(replica), Ok(Wait));
        }
    }

    #[test]
    fn every_other_store_is_refused() {
        let mut unrelated = standing(9, &[(7, 77)]);
        unrelated.history = Standing::default().history;
        let mut twin = standing(9, &[(7, 77)]);
        twin.hash = standing(1, &[]).hash;
        for (store, words) in [
            (Standing::default(), "is empty"),
            (unrelated, "unrelated"),
            (twin, "another copy"),
            (standing(8, &[(7, 77)]), "another copy"),
            (standing(30, &[]), "taken the archive over"),
            (standing(30, &[(5, 55)]), "taken the archive over"),
        ] {
            assert!(judged(store).unwrap_err().contains(words), "{words}");
        }
    }
}
