//! What locks and task claims have in common: a grant that lasts while it is renewed, and a fence.
//!
//! Exclusion rests on two rules. A holder relies on a renewal for less than one lease from when it
//! *sent* it (`timing.rs`). Others remove it only after they have *seen* that renewal unchanged for a
//! whole lease (`heartbeats.rs`), and delete its fence first (`removal.rs`).

mod driver_fence;
mod fence;
mod fence_records;
mod heartbeats;
mod id;
mod removal;
mod shared_fence;
mod timing;

use std::time::Duration;

pub use self::{
    fence::Fence,
    id::MAX_NAME_BYTES,
    timing::{DEFAULT_LEASE, MAX_LEASE, MIN_LEASE},
};
pub(crate) use self::{
    fence::{Aftermath, SharedFence},
    fence_records::{DecodeGrants, FENCE_KEYS, FenceRecords, GrantRecord},
    heartbeats::Heartbeats,
    id::{LOCK_KEYS, LeaseId, RUN_STATE_KEYS, run_state_key},
    removal::{Removal, next_removal},
    shared_fence::CurrentFence,
    timing::{
        check_lease, grace, is_fit_to_start, renew_every, retry_renewal_every, token_after,
        valid_for,
    },
};

/// Something that is held for a limited time and renews itself: a lock's [`Guard`](crate::lock::Guard),
/// a leader's [`Term`](crate::election::Term) or a task's [`Attempt`](crate::workflow::Attempt).
///
/// ```
/// /// Runs `work` under any kind of lease, and drops it if that is lost.
/// async fn under<T>(lease: &impl lockstead::Lease, work: impl Future<Output = T>) -> Option<T> {
///     tokio::select! {
///         biased;
///         () = lease.lost() => None,
///         output = work => Some(output),
///     }
/// }
/// ```
pub trait Lease {
    /// A number that is higher than that of every earlier holder.
    fn token(&self) -> u64;

    /// What makes the store refuse writes once the lease has passed on. Only the term of an election
    /// without a store has none.
    fn fence(&self) -> Option<&Fence>;

    /// How long it is sure to be held even if no renewal succeeds.
    fn remaining(&self) -> Duration;

    /// How long work has to stop after it is [lost](Self::lost), before another may get it.
    fn grace(&self) -> Duration;

    /// Resolves when it is lost, which is before anybody else gets it.
    fn lost(&self) -> impl Future<Output = ()> + Send;
}
