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
