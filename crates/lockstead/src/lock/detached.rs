//! Holding a lock on behalf of a client that is somewhere else.
//!
//! The hold is in the store and nowhere else. Its holder renews it, through any process, so it ends
//! with its holder and outlives whichever process acquired it.

use std::time::Duration;

use lockstead_core::{Error, Result};

use super::{
    Fence, Intent, Lock, LockId,
    contender::{Purpose, Request},
    guard::Hold,
};

/// A grant that nothing renews by itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Detached {
    /// It names the grant, and has its token.
    pub fence: Fence,
    /// How long after the call began the grant can be relied on.
    pub valid_for: Duration,
}

impl Lock {
    /// Acquires as [`acquire_within`](Self::acquire_within) does, and leaves it to the caller to
    /// [renew](Self::renew_detached) and [release](Self::release_detached).
    ///
    /// A call with the `request` id of one that still waits takes over its place in the queue, and
    /// one with the id of a holder gets that grant, renewed. So a request can be repeated anywhere.
    pub async fn acquire_detached(&self, request: &str, timeout: Duration) -> Result<Detached> {
        LockId::Named(request.to_owned()).check().map_err(|e| e.context("the request's id"))?;
        let id = Some(format!("{:.24}", blake3::hash(request.as_bytes()).to_hex()));
        let (intent, timeout) =
            if timeout.is_zero() { (Intent::Try, Duration::MAX) } else { (Intent::Wait, timeout) };
        let (request, began) =
            (Request { id, intent, timeout, ..self.request.clone() }, self.table.clock().now());
        self.id.check()?;
        request.check()?;
        let hold =
            Hold::acquire(&self.table, &self.id, &request, self.table.after(timeout)).await?;
        Ok(Detached {
            fence: hold.fence.clone(),
            valid_for: hold.deadline.at().saturating_sub(began),
        })
    }

    /// Renews a detached grant, and says how long after this call began it can be relied on. Fails
    /// with [`LockLost`](crate::ErrorKind::LockLost) if it is no longer held.
    pub async fn renew_detached(&self, token: u64) -> Result<Duration> {
        self.run_errand(Purpose::Renew, token).await
    }

    /// Releases a detached grant. Fails with [`LockLost`](crate::ErrorKind::LockLost) if it is no
    /// longer held; a later holder is never affected.
    pub async fn release_detached(&self, token: u64) -> Result<()> {
        self.run_errand(Purpose::Release, token).await.map(drop)
    }

    async fn run_errand(&self, purpose: Purpose, token: u64) -> Result<Duration> {
        self.id.check()?;
        let answer = self
            .table
            .with_slot(&self.id, |slot| slot.update(|lock| lock.send_errand(purpose, token)))?;
        match tokio::time::timeout(self.table.patience, answer).await {
            Ok(answer) => answer.map_err(|_| Error::shut_down())?,
            Err(_) => Err(Error::unavailable("the store did not answer; it is safe to retry")),
        }
    }
}
