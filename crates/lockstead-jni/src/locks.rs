//! Acquiring and breaking named locks.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::LazyLock,
};

use lockstead::{Result, lock::Owner};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::{
    leases::Held,
    reply::Reply,
    stores::{Nanos, ServiceRef},
};

/// Each of Java's owners that holds or awaits a lock, and how many it does.
static OWNERS: LazyLock<Mutex<HashMap<i64, (Owner, usize)>>> = LazyLock::new(Mutex::default);

/// Keeps an owner known, so that Java need not say when a thread has ended.
pub(crate) struct OwnerInUse {
    id: i64,
    owner: Owner,
}

impl OwnerInUse {
    fn new(id: i64) -> Self {
        let mut owners = OWNERS.lock();
        let (owner, uses) = owners.entry(id).or_default();
        *uses += 1;
        Self { id, owner: owner.clone() }
    }
}

impl Drop for OwnerInUse {
    fn drop(&mut self) {
        if let Entry::Occupied(mut known) = OWNERS.lock().entry(self.id) {
            known.get_mut().1 -= 1;
            if known.get().1 == 0 {
                known.remove();
            }
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Acquire {
    service: ServiceRef,
    name: String,
    within: Nanos,
    owner: Option<i64>,
    #[serde(default)]
    shared: bool,
    permits: Option<i32>,
    lease: Option<Nanos>,
    max_hold: Option<Nanos>,
    min_hold: Option<Nanos>,
    label: Option<String>,
}

impl Acquire {
    pub(crate) async fn run(self) -> Result<Reply> {
        let mut lock = self.service.get()?.lock(self.name);
        let owner = self.owner.map(OwnerInUse::new);
        if let Some(in_use) = &owner {
            lock = lock.owner(&in_use.owner);
        }
        if self.shared {
            lock = lock.shared();
        }
        if let Some(permits) = self.permits {
            lock = lock.permits(permits.max(0).unsigned_abs());
        }
        if let Some(lease) = self.lease {
            lock = lock.lease(lease.into());
        }
        if let Some(limit) = self.max_hold {
            lock = lock.max_hold(limit.into());
        }
        if let Some(minimum) = self.min_hold {
            lock = lock.min_hold(minimum.into());
        }
        if let Some(label) = self.label {
            lock = lock.label(label);
        }
        let guard = lock.acquire_within(self.within.into()).await?;
        Held::Lock { guard, _owner: owner }.keep(Some(self.service.0))
    }
}

#[derive(Deserialize)]
pub(crate) struct Revoke {
    service: ServiceRef,
    name: String,
}

impl Revoke {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.service.get()?.lock(self.name).revoke(None).await?.len())
    }
}
