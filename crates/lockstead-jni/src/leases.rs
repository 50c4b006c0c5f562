//! Whatever Java holds for a limited time: a lock, a document's lock, a term or a task.

use std::time::Duration;

use lockstead::{
    Error, ErrorKind, LockedDocument, Result, Store,
    bson::Uuid,
    election::{KubeLease, Leadership},
    lock::{Fence, Guard},
    workflow::Attempt,
};
use serde::Deserialize;
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use crate::{
    handles::{Handle, Kept},
    locks::OwnerInUse,
    reply::Reply,
    stores::ServiceRef,
    workers::EndingSender,
};

pub(crate) enum Held {
    Lock { guard: Guard, _owner: Option<OwnerInUse> },
    Document(LockedDocument),
    Term(Leadership, Option<KubeLease>),
    Task(Attempt, EndingSender),
}

/// Calls a method of [`lockstead::Lease`] on whichever kind is held.
macro_rules! on_lease {
    ($held:expr, $lease:ident => $call:expr) => {
        match $held {
            Held::Lock { guard: $lease, .. } => $call,
            Held::Document(locked) => {
                let $lease = locked.guard();
                $call
            }
            Held::Term(leadership, _) => {
                let $lease = &**leadership;
                $call
            }
            Held::Task($lease, _) => $call,
        }
    };
}

pub(crate) struct KeptLease {
    fence: Option<Fence>,
    /// Whoever waits for its loss borrows it until `is_ending`.
    held: RwLock<Option<Held>>,
    is_ending: CancellationToken,
}

impl Kept for KeptLease {
    fn gone() -> Error {
        let message = "the lock is no longer held: it has been released, or its store closed";
        Error::new(ErrorKind::LockLost, message)
    }
}

impl Held {
    /// Keeps it, and gives a reply with its handle and its token.
    pub(crate) fn keep(self, store: Option<Handle<Store>>) -> Result<Reply> {
        let token = on_lease!(&self, lease => lockstead::Lease::token(lease));
        let fence = on_lease!(&self, lease => lockstead::Lease::fence(lease).cloned());
        let lease = KeptLease { fence, held: Some(self).into(), is_ending: Default::default() };
        Reply::of((Handle::new(lease, store), token))
    }
}

impl Handle<KeptLease> {
    /// Takes it out of the table, and back from all who borrow it.
    pub(crate) async fn end(self) -> Result<Held> {
        let lease = self.take()?;
        lease.is_ending.cancel();
        let held = lease.held.write().await.take();
        held.ok_or_else(KeptLease::gone)
    }

    pub(crate) async fn attempt(self) -> Result<Attempt> {
        match &*self.get()?.held.read().await {
            Some(Held::Task(attempt, _)) => Ok(attempt.clone()),
            _ => Err(KeptLease::gone()),
        }
    }
}

/// A fence of this process, or one that came as text.
#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum FenceRef {
    Held(Handle<KeptLease>),
    Text(String),
}

impl FenceRef {
    pub(crate) fn get(&self) -> Result<Fence> {
        let none = || Error::invalid("an election without a store has no fence");
        match self {
            Self::Held(lease) => lease.get()?.fence.clone().ok_or_else(none),
            Self::Text(text) => text.parse(),
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Remaining {
    lease: Handle<KeptLease>,
}

impl Remaining {
    pub(crate) async fn run(self) -> Result<Reply> {
        let Ok(lease) = self.lease.get() else { return Reply::of(0) };
        let held = lease.held.read().await;
        let remaining = held.as_ref().map(|held| on_lease!(held, lease => lease.remaining()));
        Reply::of(remaining.unwrap_or(Duration::ZERO).as_nanos())
    }
}

/// Waits until the lease is lost or ended.
#[derive(Deserialize)]
pub(crate) struct Lost {
    lease: Handle<KeptLease>,
}

impl Lost {
    pub(crate) async fn run(self) -> Result<Reply> {
        if let Ok(lease) = self.lease.get()
            && let Some(held) = &*lease.held.read().await
        {
            let lost = async { on_lease!(held, lease => lease.lost().await) };
            lease.is_ending.run_until_cancelled(lost).await;
        }
        Ok(Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct FenceText {
    fence: FenceRef,
}

impl FenceText {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.fence.get()?.to_string())
    }
}

#[derive(Deserialize)]
pub(crate) struct DriverFence {
    service: ServiceRef,
    fence: FenceRef,
    session: String,
}

impl DriverFence {
    pub(crate) async fn run(self) -> Result<Reply> {
        let session = Uuid::parse_str(&self.session).map_err(|e| Error::invalid(e.to_string()))?;
        Reply::of(self.service.get()?.driver_fence(self.fence.get()?, session).await?)
    }
}

#[derive(Deserialize)]
pub(crate) struct Release {
    lease: Handle<KeptLease>,
}

impl Release {
    pub(crate) async fn run(self) -> Result<Reply> {
        match self.lease.end().await? {
            Held::Lock { guard, _owner } => guard.release().await?,
            Held::Document(locked) => locked.release().await?,
            Held::Term(leadership, seat) => {
                let resigned = leadership.resign().await;
                if let Some(seat) = seat {
                    seat.flush().await;
                }
                resigned?;
            }
            Held::Task(..) => {}
        }
        Ok(Reply::empty())
    }
}
