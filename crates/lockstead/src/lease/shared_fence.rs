//! The one fence record that all of a process's guards in a namespace share.
//!
//! A grant's own write names it, so a fenced write needs nothing more. Whoever removes the holder
//! deletes it first. The holder's process does so only if one of the grant's commits may yet land.
//!
//! Deleting it is always safe. The process's other guards then arm records of their own, and its
//! next grant names a new one.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use futures_util::future::try_join_all;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Commit, Record, WriteOutcome},
};
use serde::{Deserialize, Serialize};

use super::{
    Fence, FenceRecords,
    fence::SharedUse,
    fence_records::{id_of, key},
};
use crate::context::{Format, decode, durable_write, millis, process_name};

/// The id of the shared record that new grants name, if there is one.
#[derive(Default)]
pub(crate) struct CurrentFence(AtomicU64);

impl CurrentFence {
    pub(crate) fn get(&self) -> Option<u64> {
        Some(self.0.load(Ordering::Acquire)).filter(|id| *id != 0)
    }

    pub(crate) fn set(&self, id: u64) {
        self.0.store(id, Ordering::Release);
    }

    /// Stops using a record, if it is the current one.
    pub(super) fn retire(&self, id: u64) {
        let _ = self.0.compare_exchange(id, 0, Ordering::AcqRel, Ordering::Acquire);
    }
}

#[derive(Serialize, Deserialize)]
struct SharedRecord {
    format: Format<2>,
    process: String,
    /// The wall clock, in milliseconds.
    created: u64,
}

/// Whether a record is a shared one that no grant names, and too old to be waiting for its first.
pub(super) fn is_unused(
    record: &Record,
    named: &HashSet<u64>,
    wall: Duration,
    idle: Duration,
) -> bool {
    decode(record).is_ok_and(|SharedRecord { created, .. }| {
        created.abs_diff(millis(wall)) >= millis(idle)
            && id_of(&record.key).is_some_and(|id| !named.contains(&id))
    })
}

impl FenceRecords {
    /// Makes sure that there is a shared record. It must exist before a grant names it, or it could
    /// come into being after its deletion.
    pub(crate) async fn create_shared(&self) -> Result<()> {
        let _creating = self.creating.lock().await;
        while self.current.get().is_none() {
            let id = self.new_id();
            let created = millis(self.context.timer.wall());
            let record = SharedRecord { format: Format, process: process_name(), created };
            let write = durable_write(&key(id), None, &record);
            if self.context.records().write(write).await? != WriteOutcome::Conflict {
                self.current.set(id);
            }
        }
        Ok(())
    }

    /// Deletes the shared record, for a process that is done with it.
    pub(crate) async fn delete_shared(&self) -> Result<()> {
        match self.current.get() {
            Some(id) => self.delete(id).await,
            None => Ok(()),
        }
    }

    pub(super) fn check_namespace(&self, fences: &[Fence]) -> Result<()> {
        let here = &self.context.namespace;
        match fences.iter().find(|fence| fence.namespace() != here) {
            None => Ok(()),
            Some(foreign) => Err(Error::invalid(format!(
                "the fence is from a lock of {}, so it cannot guard a write to {here}",
                foreign.namespace()
            ))),
        }
    }

    /// Fails if one of the fences is known to be refused. It arms those that need it.
    pub(crate) async fn check(&self, fences: &[Fence], may_share: bool) -> Result<()> {
        self.under(fences, may_share, |_| async { Ok(()) }).await
    }

    /// Has `send` make a commit under the fences. It is given one that names their records, and has
    /// no changes yet. Unless it `may_share`, each fence gets a record of its own.
    pub(crate) async fn under<T, F: Future<Output = Result<T>>>(
        &self,
        fences: &[Fence],
        mut may_share: bool,
        send: impl Fn(Commit) -> F,
    ) -> Result<T> {
        self.check_namespace(fences)?;
        loop {
            let mut uses = Vec::new();
            let mut unshared = Vec::new();
            for fence in fences {
                match may_share.then(|| fence.use_shared()).flatten() {
                    Some(shared) => uses.push(shared),
                    None => unshared.push(fence),
                }
            }
            let shared: Vec<_> = uses.iter().map(|one| one.record).collect();
            let armed = try_join_all(unshared.into_iter().map(|fence| self.arm(fence))).await;
            let result = match armed {
                Ok(mut keys) => {
                    keys.extend(shared.iter().map(|shared| key(shared.id)));
                    keys.dedup();
                    let log_epoch = shared.iter().filter_map(|shared| shared.log_epoch).min();
                    send(Commit { fences: keys, log_epoch, changes: Vec::new() }).await
                }
                Err(error) => Err(error),
            };
            if !result.as_ref().is_err_and(Error::is_in_doubt) {
                uses.into_iter().for_each(SharedUse::settle);
            }
            let is_refused = result.as_ref().is_err_and(|e| e.kind() == ErrorKind::LockLost);
            if !is_refused || shared.is_empty() {
                return result;
            }
            // The record may have gone for the sake of another lock, so each grant is asked after.
            for shared in shared {
                if self.batched.peek(key(shared.id)).await.is_ok_and(|found| found.is_none()) {
                    shared.current.retire(shared.id);
                }
            }
            may_share = false;
        }
    }
}
