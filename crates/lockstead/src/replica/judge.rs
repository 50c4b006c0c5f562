//! How a store stands to a source, and so what its follower may do. Pure.

use std::time::Duration;

use lockstead_core::{Error, Result};

use super::{Feed, Role, Standing};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Relation {
    /// The store is a prefix of the source, whose journal leads on from there.
    Prefix,
    /// The same, but that part of the journal is gone.
    OutOfReach,
    /// The source is a prefix of the store.
    Ahead,
    /// Each has commits that the other lacks. They agree no further than this position.
    Forked(u64),
}

/// Why a source is no stand-in for the primary, if it is not. `bid` is the follower's own, if it
/// has asked to be promoted.
pub(super) fn trouble_of(source: &Standing, bid: Option<u64>, wall: Duration) -> Option<String> {
    match &source.role {
        Role::Primary => None,
        Role::Demoted { successor } if bid == Some(*successor) => {
            Some("its promotion is unfinished; run it again".to_owned())
        }
        Role::Demoted { .. } => {
            Some("its source has been demoted; follow the new primary".to_owned())
        }
        Role::Backup { .. } => Some("its source is a backup; follow the primary".to_owned()),
        Role::Replica(following) => following
            .complaint(wall)
            .map(|why| format!("its source is an unhealthy replica: {why:.300}")),
    }
}

pub(super) fn judge(own: &Standing, Feed { standing: source, entries }: &Feed) -> Result<Relation> {
    if own.position > 0 && own.history != source.history {
        let fault = if source.position == 0 { "is empty" } else { "is an unrelated store" };
        return Err(Error::invalid(format!(
            "the source {fault}, so this store was left as it is; check the source, or follow it into a new file"
        )));
    }
    let shared = own.shared_with(source);
    // Two copies of one file can differ within an epoch, which only their hashes show.
    let theirs = entries.iter().find(|entry| entry.position() == own.position + 1);
    let hash = theirs.map(|next| next.previous());
    let hash = hash.or((source.position == own.position).then_some(source.hash));
    Ok(if shared < own.position.min(source.position) {
        Relation::Forked(shared)
    } else if own.position > source.position {
        Relation::Ahead
    } else if own.position > 0 && hash.is_some_and(|hash| hash != own.hash) {
        Relation::Forked(own.position - 1)
    } else if own.position < source.reaches_back_to {
        Relation::OutOfReach
    } else {
        Relation::Prefix
    })
}

#[cfg(test)]
mod tests {
    use lockstead_core::ErrorKind;
    use serde_json::json;

    use super::*;
    use crate::replica::Following;

    /// A store of one history, whose hash follows from its position. Each of `promotions` is the
    /// last position that a new primary took over.
    fn at(position: u64, promotions: &[u64]) -> Standing {
        let epoch = |(number, after): (usize, &u64)| json!({ "number": number, "after": after, "offset": after, "is_restore": false });
        let epochs: Vec<_> = [0].iter().chain(promotions).enumerate().map(epoch).collect();
        let standing = json!({
            "role": "primary",
            "history": vec![1; 16],
            "position": position,
            "hash": vec![position; 32],
            "reaches_back_to": 0,
            "epochs": epochs,
        });
        serde_json::from_value(standing).unwrap()
    }

    fn relation(own: &Standing, source: Standing) -> Result<Relation> {
        judge(own, &Feed { standing: source, entries: Vec::new() })
    }

    #[test]
    fn positions_and_promotions_decide_the_relation() {
        for (own, source, expected) in [
            (Standing::default(), at(9, &[]), Relation::Prefix),
            (at(5, &[]), at(9, &[]), Relation::Prefix),
            (at(9, &[]), at(9, &[]), Relation::Prefix),
            (at(7, &[]), at(20, &[7]), Relation::Prefix),
            (at(9, &[]), at(5, &[]), Relation::Ahead),
            (at(9, &[]), at(20, &[7]), Relation::Forked(7)),
            (at(20, &[8]), at(9, &[7]), Relation::Forked(7)),
        ] {
            assert_eq!(relation(&own, source), Ok(expected), "{own:?}");
        }
    }

    #[test]
    fn a_replica_is_out_of_reach_once_its_next_entry_is_pruned() {
        for (reaches_back_to, expected) in [(5, Relation::Prefix), (6, Relation::OutOfReach)] {
            let mut source = at(9, &[]);
            source.reaches_back_to = reaches_back_to;
            assert_eq!(relation(&at(5, &[]), source), Ok(expected));
        }
    }

    #[test]
    fn two_copies_of_one_file_are_told_apart_by_their_hashes() {
        let mut source = at(9, &[]);
        source.hash = at(1, &[]).hash;
        assert_eq!(relation(&at(9, &[]), source), Ok(Relation::Forked(8)));
    }

    #[test]
    fn an_empty_or_unrelated_source_is_refused() {
        let mut unrelated = at(9, &[]);
        unrelated.history = Standing::default().history;
        for (source, words) in [(Standing::default(), "is empty"), (unrelated, "unrelated")] {
            let error = relation(&at(5, &[]), source).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn only_a_primary_or_a_healthy_replica_is_a_good_source() {
        let trouble = |role, wall_seconds| {
            let mut source = Standing::default();
            source.role = role;
            trouble_of(&source, Some(7), Duration::from_secs(wall_seconds))
        };
        let replica = Role::Replica(Following::default());
        assert_eq!(trouble(Role::Primary, 60), None);
        assert_eq!(trouble(replica.clone(), 1), None);
        for (role, words) in [
            (replica, "unhealthy replica"),
            (Role::Demoted { successor: 7 }, "unfinished"),
            (Role::Demoted { successor: 8 }, "follow the new primary"),
            (Role::Backup { checksum: String::new() }, "backup"),
        ] {
            assert!(trouble(role, 60).unwrap().contains(words), "{words}");
        }
    }
}
