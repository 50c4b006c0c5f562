//! Holding a lock on behalf of a client that is somewhere else.
//!
//! The hold is in the store and nowhere else. Its holder renews it, through any process, so it ends
//! with its holder and outlives whichever process acquired it.

use std::time::Duration;

use lockstead_core::{Error, Result};

use super::{
    Fence, Intent, Lock,
    guard::Hold,
    state::{DetachedAction, LockRequest},
};
use crate::lease::LeaseId;

/// A grant that nothing renews by itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Detached {
    /// It names the grant, and has its token.
    pub fence: Fence,
    /// How long after the call began the grant can be relied on.
    pub valid_for: Duration,
}

/// What a record keeps of a client's text.
fn hash(text: &str) -> Result<String> {
    LeaseId::Named(text.to_owned()).check()?;
    Ok(format!("{:.24}", blake3::hash(text.as_bytes()).to_hex()))
}

fn request_hash(request: &str) -> Result<String> {
    hash(request).map_err(|e| e.context("the request's id"))
}

impl Lock {
    /// Acquires as [`acquire_within`](Self::acquire_within) does, and leaves it to the caller to
    /// [renew](Self::renew_detached) and [release](Self::release_detached).
    ///
    /// A call with the `request` id of one that still waits takes over its place in the queue, and
    /// one with the id of a holder gets that grant, renewed. So a request can be repeated anywhere.
    pub async fn acquire_detached(&self, request: &str, timeout: Duration) -> Result<Detached> {
        self.acquire_detached_as(request_hash(request)?, None, timeout).await
    }

    /// The same, and reentrant: while `owner` holds the lock, each new `request` gets the same grant
    /// at once, and the lock is released with the last of them. An owner waits in one request at a
    /// time, and a later one takes over its place.
    pub async fn acquire_detached_for(
        &self,
        owner: &str,
        request: &str,
        timeout: Duration,
    ) -> Result<Detached> {
        let owner = format!("owner:{}", hash(owner).map_err(|e| e.context("the owner"))?);
        self.acquire_detached_as(owner, Some(request_hash(request)?), timeout).await
    }

    async fn acquire_detached_as(
        &self,
        id: String,
        hold: Option<String>,
        timeout: Duration,
    ) -> Result<Detached> {
        if self.owner.is_some() {
            return Err(Error::invalid(
                "an `Owner` is of one process; name a detached grant's with `acquire_detached_for`",
            ));
        }
        let (intent, timeout) =
            if timeout.is_zero() { (Intent::Try, Duration::MAX) } else { (Intent::Wait, timeout) };
        let request = LockRequest { id: Some(id), hold, intent, timeout, ..self.request.clone() };
        let began = self.table.context.timer.now();
        self.id.check()?;
        request.check()?;
        let hold =
            Hold::acquire(&self.table, &self.id, &request, self.table.context.timer.after(timeout))
                .await?;
        Ok(Detached {
            fence: hold.fence.clone(),
            valid_for: hold.deadline.at().saturating_sub(began),
        })
    }

    /// Renews a detached grant, and says how long after this call began it can be relied on. Fails
    /// with [`LockLost`](crate::ErrorKind::LockLost) if it is no longer held.
    pub async fn renew_detached(&self, token: u64) -> Result<Duration> {
        self.run_detached_op(DetachedAction::Renew, token).await
    }

    /// Releases a detached grant. Fails with [`LockLost`](crate::ErrorKind::LockLost) if it is no
    /// longer held; a later holder is never affected. Of an owner's holds, it ends the latest.
    pub async fn release_detached(&self, token: u64) -> Result<()> {
        self.run_detached_op(DetachedAction::Release(None), token).await.map(drop)
    }

    /// The same for the hold that one `request` of an owner's got, so that repeating it ends no other.
    pub async fn release_detached_request(&self, token: u64, request: &str) -> Result<()> {
        let action = DetachedAction::Release(Some(request_hash(request)?));
        self.run_detached_op(action, token).await.map(drop)
    }

    async fn run_detached_op(&self, action: DetachedAction, token: u64) -> Result<Duration> {
        self.id.check()?;
        let answer = self.table.with_slot(&self.id, |slot| {
            slot.update(|lock| lock.queue_detached_op(action, token))
        })?;
        let context = &self.table.context;
        match tokio::time::timeout(context.timeout, context.tasks().wait_for(answer)).await {
            Ok(answer) => answer?.map_err(|_| Error::shut_down())?,
            Err(_) => Err(Error::unavailable("the store did not answer; it is safe to retry")),
        }
    }
}
