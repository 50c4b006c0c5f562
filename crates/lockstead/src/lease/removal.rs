//! The order in which a holder is removed: revoke, delete the fence, remove. Pure.
//!
//! The fence must go before a successor is granted. The revocation comes first, or a renewal could
//! land after the fence has gone, and leave a holder that cannot write.

/// The next step in removing a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Removal {
    /// Durably mark it, so that it can neither renew nor arm a fence.
    Revoke,
    /// Delete this fence record.
    DeleteFence(u64),
    /// Take it out of the record.
    Remove,
}

/// `fence` is the holder's fence record, unless that is known to be gone.
pub(crate) fn next_removal(fence: Option<u64>, may_renew: bool) -> Removal {
    match fence {
        Some(_) if may_renew => Removal::Revoke,
        Some(fence) => Removal::DeleteFence(fence),
        None => Removal::Remove,
    }
}
