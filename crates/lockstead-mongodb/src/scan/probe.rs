//! Finding out whether a field's [side index](crate::side_index) is empty, so that the server's sort
//! on that field is right. The answer counts only for the snapshot that the query reads.

use std::{collections::HashMap, sync::Arc};

use bson::{RawDocument, Timestamp, rawdoc};
use lockstead_core::{FieldPath, Result, seam::SingleFlight};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::{
    Target, error,
    link::{Level, Link, first_batch},
    side_index,
};

/// Past this many indexes, what is known of them is forgotten.
const MAX_REMEMBERED: usize = 1024;

/// What the last query that sorted by a field found.
#[derive(Clone, Copy)]
pub(super) struct Empty {
    /// A snapshot at which the side index was empty.
    pub at: Timestamp,
    /// Whether the query before it read the same snapshot, since nothing had been written.
    pub is_quiet: bool,
}

/// The probes of all side indexes.
#[derive(Default)]
pub(crate) struct Probes {
    shared: SingleFlight<String, Option<Timestamp>>,
    last: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Empty>>>>>,
}

/// One side index.
#[derive(Clone)]
pub(super) struct Probe {
    pub link: Link,
    pub target: Target,
    pub path: FieldPath,
}

impl Probes {
    /// A current snapshot at which the side index is empty, if there is one. Callers that ask at
    /// the same moment share one request.
    pub(super) async fn current(&self, probe: &Probe) -> Result<Option<Timestamp>> {
        let own = probe.clone();
        self.shared.share(probe.name(), async move { own.empty_at(Level::Snapshot).await }).await
    }

    /// What the last query found, unless another caller is using that. Many callers at once do
    /// better to share a probe.
    pub(super) fn last(&self, probe: &Probe) -> Option<OwnedMutexGuard<Option<Empty>>> {
        let mut last = self.last.lock();
        if last.len() > MAX_REMEMBERED {
            last.clear();
        }
        Arc::clone(last.entry(probe.name()).or_default()).try_lock_owned().ok()
    }
}

impl Probe {
    fn name(&self) -> String {
        format!("{} {}", self.target.namespace(), self.path)
    }

    /// The snapshot that it read, if the side index exists and was empty there.
    pub(super) async fn empty_at(&self, level: Level) -> Result<Option<Timestamp>> {
        let command = rawdoc! {
            "find": self.target.name(), "hint": side_index::name(&self.path), "limit": 1,
            "singleBatch": true, "returnKey": true,
        };
        match self.link.read(&self.target, level, command).await? {
            Err(e) if error::code(&e) == Some(error::BAD_VALUE) => Ok(None),
            reply => {
                let reply = reply.map_err(error::of_read)?;
                let is_empty = first_batch(&reply)?.is_empty();
                Ok(snapshot_of(&reply).filter(|_| is_empty))
            }
        }
    }
}

/// The time of the snapshot that a reply was read from.
pub(super) fn snapshot_of(reply: &RawDocument) -> Option<Timestamp> {
    reply.get_document("cursor").ok()?.get_timestamp("atClusterTime").ok()
}
