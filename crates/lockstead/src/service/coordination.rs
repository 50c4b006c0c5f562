//! A service's locks, elections and workflows.

use std::sync::Arc;

use lockstead_core::{Error, Result};

use super::Service;
use crate::{
    election::{Election, Seat},
    lease::LeaseId,
    lock::{DriverFence, Fence, Lock, LockStatus, Participant},
    workflow::{Engine, Workflows},
};

impl Service {
    /// The lock of this name. It needs no declaration.
    pub fn lock(&self, name: impl Into<String>) -> Lock {
        self.storage().locks.lock(LeaseId::Named(name.into()))
    }

    /// Every lock that somebody holds or waits for.
    pub async fn locks(&self) -> Result<Vec<LockStatus>> {
        self.storage().placement.check().await?;
        self.storage().locks.list().await
    }

    /// [Revokes](Lock::revoke) a lock of any [kind](LockStatus::kind), as [`locks`](Self::locks)
    /// names it.
    pub async fn revoke_lock(
        &self,
        kind: &str,
        name: &str,
        token: Option<u64>,
    ) -> Result<Vec<Participant>> {
        let id = LeaseId::from_parts(kind, name)
            .ok_or_else(|| Error::invalid(format!("{kind:?} is no kind of lock")))?;
        self.storage().locks.lock(id).revoke(token).await
    }

    /// Deletes the record of every lock that is not in use, and returns how many. It watches holders
    /// that look dead for one lease, to make sure.
    ///
    /// A process that uses locks does this by itself every few minutes.
    pub async fn sweep_locks(&self) -> Result<u64> {
        self.storage().locks.sweep().await
    }

    /// The statement that fences the next transaction of a session of any MongoDB driver, given that
    /// session's id. No transaction that starts with it commits after a successor is granted.
    pub async fn driver_fence(
        &self,
        fence: impl AsRef<Fence>,
        session: bson::Uuid,
    ) -> Result<DriverFence> {
        self.storage().locks.fences.for_driver(fence.as_ref(), session).await
    }

    /// Runs that [statement](Self::driver_fence) in a transaction of your own. Call it first in each
    /// attempt, and commit before you release the lock.
    ///
    /// The driver's errors keep their labels, so that its retries work. Lockstead's, such as
    /// [`LockLost`](crate::ErrorKind::LockLost), are in `error.get_custom::<lockstead::Error>()`.
    #[cfg(feature = "mongodb")]
    pub async fn fence_transaction(
        &self,
        fence: impl AsRef<Fence>,
        session: &mut lockstead_mongodb::mongodb::ClientSession,
    ) -> lockstead_mongodb::mongodb::error::Result<()> {
        let fence = fence.as_ref();
        lockstead_mongodb::fence_transaction(session, |id| self.driver_fence(fence, id)).await
    }

    /// A candidate in the election of this name, which needs no declaration.
    pub fn election(&self, name: impl Into<String>) -> Election {
        Election::in_store(self.storage(), name.into())
    }

    /// The lock that the election of this name is, for standing on behalf of a client elsewhere. Its
    /// [label](Lock::label) is the candidate's identity.
    pub fn election_lock(&self, name: impl Into<String>) -> Lock {
        self.storage().locks.lock(LeaseId::Election(name.into()))
    }

    /// A candidate in an election that is held on `seat`, whose terms also fence writes to this
    /// service. Every candidate must give the same `name`.
    pub fn election_on(&self, name: impl Into<String>, seat: impl Seat) -> Election {
        Election::on_seat(seat, Some(self.storage().locks.lock(LeaseId::Seat(name.into()))))
    }

    /// The service's runs.
    pub fn workflows(&self) -> Workflows {
        let engine = self.0.engine.get_or_init(|| Engine::new(self.storage()));
        Workflows::new(Arc::clone(self.storage()), Arc::clone(engine))
    }
}
