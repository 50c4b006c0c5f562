//! Reentrancy. Tasks move between threads and share them, so an owner is a value and not a thread.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use lockstead_core::{Error, Result};
use parking_lot::Mutex;

use super::{Intent, LockTable, Mode, busy, guard::Hold, lost, state::LockRequest, timed_out};
use crate::lease::LeaseId;

/// One lock's current hold. The mutex makes concurrent first acquisitions share one.
type Entered = tokio::sync::Mutex<Weak<Hold>>;

/// A lock, and the connection and service through which it is held.
type ClientLock = (u64, LeaseId);

/// Whoever may [re-enter](super::Lock::owner) the locks that it holds. Clones are the same owner.
#[derive(Clone, Debug, Default)]
pub struct Owner(Arc<Mutex<HashMap<ClientLock, Arc<Entered>>>>);

impl Owner {
    /// An owner that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The hold that this owner has on a lock, or else the one that `acquire` gets.
    pub(super) async fn enter(
        &self,
        table: &LockTable,
        id: &LeaseId,
        &LockRequest { mode, intent, timeout, .. }: &LockRequest,
        acquire: impl Future<Output = Result<Arc<Hold>>>,
    ) -> Result<Arc<Hold>> {
        let entered = self.entry((table.client.id, id.clone()));
        let mut entered = match intent {
            Intent::Try => {
                entered.try_lock().map_err(|_| busy(id, "its owner is still waiting for it"))?
            }
            _ => table
                .context
                .timer
                .until(table.context.timer.after(timeout), entered.lock())
                .await
                .ok_or_else(|| timed_out(id, timeout))?,
        };
        match entered.upgrade() {
            Some(hold) if hold.deadline.remaining().is_zero() => Err(lost(id)),
            Some(hold) if hold.mode == mode || hold.mode == Mode::Exclusive => Ok(hold),
            Some(hold) => Err(Error::invalid(format!(
                "this owner holds {id} as {}, and would wait for itself to have it as {mode}; release it first",
                hold.mode
            ))),
            None => acquire.await.inspect(|hold| *entered = Arc::downgrade(hold)),
        }
    }

    fn entry(&self, lock: ClientLock) -> Arc<Entered> {
        let mut locks = self.0.lock();
        // Clearing out only when the map is full keeps the cost constant on average.
        if locks.len() == locks.capacity() {
            let is_held =
                |entered: &Entered| entered.try_lock().is_ok_and(|hold| hold.strong_count() > 0);
            locks.retain(|_, entered| Arc::strong_count(entered) > 1 || is_held(entered));
            let in_use = locks.len();
            locks.reserve(in_use);
        }
        Arc::clone(locks.entry(lock).or_default())
    }
}
