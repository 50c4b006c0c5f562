//! A service's locks, elections and workflows.

use std::sync::Arc;

use lockstead_core::{Error, Result};

use super::Service;
use crate::{
    election::{Election, Seat},
    lease::LeaseId,
    lock::{Lock, LockStatus, Participant},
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
