//! Atomic commits. Every write of a document but a bulk load passes through here.

use std::{collections::HashSet, fmt, sync::Arc};

use lockstead_core::{
    Body, Error, ErrorKind, Key, Result, Revision,
    seam::{Change, Commit, Expect, Step},
};
use serde::Serialize;
use serde_json::Value;

use super::Collection;
use crate::{
    context::is_heavy,
    lease::{Fence, LeaseId},
    lock::{Guard, Guards},
    storage::Storage,
};

/// Writes to one service's documents that are applied together or not at all.
#[must_use = "nothing is written until `commit`"]
pub struct Batch {
    pub(crate) storage: Arc<Storage>,
    /// What a replayed entry did to the schema.
    pub(crate) steps: Vec<Step>,
    fences: Vec<Fence>,
    writes: Result<Vec<(Collection, Change)>>,
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let writes = self.writes.as_ref().map(Vec::len);
        f.debug_struct("Batch").field("writes", &writes).field("fences", &self.fences).finish()
    }
}

impl Batch {
    /// The most documents in a batch.
    pub const MAX_WRITES: usize = 1000;

    /// The most bytes of JSON in a batch.
    pub const MAX_BYTES: usize = 64 << 20;

    pub(crate) fn new(storage: &Arc<Storage>) -> Self {
        let storage = Arc::clone(storage);
        Self { storage, steps: Vec::new(), fences: Vec::new(), writes: Ok(Vec::new()) }
    }

    /// Makes the whole batch depend on a lock; see [`Collection::fenced`].
    pub fn fenced(mut self, fence: impl AsRef<Fence>) -> Self {
        if !self.fences.contains(fence.as_ref()) {
            self.fences.push(fence.as_ref().clone());
        }
        self
    }

    /// Adds an [insert](Collection::insert).
    pub fn insert(
        self,
        collection: &Collection,
        key: impl Into<Key>,
        document: impl Serialize,
    ) -> Self {
        self.put(collection, key.into(), Expect::Absent, document)
    }

    /// Adds an [upsert](Collection::upsert).
    pub fn upsert(
        self,
        collection: &Collection,
        key: impl Into<Key>,
        document: impl Serialize,
    ) -> Self {
        self.put(collection, key.into(), Expect::Anything, document)
    }

    /// Adds a [replacement](Collection::replace).
    pub fn replace(
        self,
        collection: &Collection,
        key: impl Into<Key>,
        document: impl Serialize,
        revision: Revision,
    ) -> Self {
        self.put(collection, key.into(), Expect::Revision(revision), document)
    }

    /// Adds the deletion of a document, if it exists.
    pub fn delete(self, collection: &Collection, key: impl Into<Key>) -> Self {
        self.push(collection, key.into(), Expect::Anything, None)
    }

    /// Adds a [conditional deletion](Collection::delete_at).
    pub fn delete_at(
        self,
        collection: &Collection,
        key: impl Into<Key>,
        revision: Revision,
    ) -> Self {
        self.push(collection, key.into(), Expect::Revision(revision), None)
    }

    pub(crate) fn put(
        self,
        collection: &Collection,
        key: Key,
        expect: Expect,
        document: impl Serialize,
    ) -> Self {
        match collection.body_of(&key, document) {
            Ok(body) => self.push(collection, key, expect, Some(body)),
            Err(error) => self.fail(error),
        }
    }

    /// Makes the commit fail, unless an earlier write already does.
    pub(crate) fn fail(self, error: Error) -> Self {
        Self { writes: self.writes.and(Err(error)), ..self }
    }

    pub(crate) fn push(
        mut self,
        collection: &Collection,
        key: Key,
        expect: Expect,
        body: Option<Body>,
    ) -> Self {
        if let Ok(writes) = &mut self.writes {
            let change = Change { collection: collection.spec().source.clone(), key, expect, body };
            writes.push((collection.clone(), change));
        }
        collection.fences.iter().fold(self, Self::fenced)
    }

    /// Applies the writes, and returns each one's new revision (`None` for a deletion).
    #[tracing::instrument(level = "debug", skip_all, fields(service = %self.storage.name))]
    pub async fn commit(self) -> Result<Vec<Option<Revision>>> {
        let Self { storage, steps, fences, writes } = self;
        let writes = writes?;
        let _dependent = storage.dependent();
        check(&storage, &writes)?;
        // A heavy commit under the shared record would keep every other guard of the process waiting.
        let may_share = !storage.backend().known_capabilities().has_round_trips
            || !is_heavy(writes.iter().map(|(_, change)| change));
        // Before anything is created, so that a dead fence leaves no trace.
        storage.locks.fences.check(&fences, may_share).await?;
        if !steps.is_empty() {
            storage.reconciler.take_steps(&steps).await?;
        }

        let mut unlocked = Vec::new();
        for (collection, change) in &writes {
            let prepared = if change.body.is_some() {
                collection.prepare().await
            } else {
                collection.prepare_to_delete().await
            };
            if prepared? {
                let lock = LeaseId::document(&change.collection, &change.key);
                if !fences.iter().any(|fence| *fence.lease() == lock) {
                    unlocked.push(lock);
                }
            }
        }
        let send_under = async |fences: &[Fence]| {
            storage
                .locks
                .fences
                .under(fences, may_share, |commit| send(&storage, commit, &writes))
                .await
        };
        if unlocked.is_empty() {
            return send_under(&fences).await;
        }
        let send_locked = async || {
            let guards = Guards::of_documents(&storage.locks, unlocked.clone()).await?;
            let own = guards.iter().map(Guard::fence);
            let result = send_under(&fences.iter().chain(own).cloned().collect::<Vec<_>>()).await;
            // The commit's outcome is what matters; a lock that is not released expires.
            let _ = guards.release().await;
            result
        };
        match Box::pin(send_locked()).await {
            // A failover can take back a provisional grant, of which the caller knows nothing.
            Err(error) if error.kind() == ErrorKind::LockLost => Box::pin(send_locked()).await,
            result => result,
        }
    }
}

fn check(storage: &Arc<Storage>, writes: &[(Collection, Change)]) -> Result<()> {
    let bytes: usize =
        writes.iter().filter_map(|(_, change)| Some(change.body.as_ref()?.as_str().len())).sum();
    if writes.len() > Batch::MAX_WRITES || bytes > Batch::MAX_BYTES {
        let count = Batch::MAX_WRITES;
        let size = Batch::MAX_BYTES >> 20;
        return Err(Error::invalid(format!("a commit has at most {count} writes and {size} MiB")));
    }
    let mut seen = HashSet::new();
    for (collection, Change { collection: source, key, .. }) in writes {
        collection.check_in(storage)?;
        if writes.len() > 1 && !seen.insert((source, key)) {
            return Err(Error::invalid(format!(
                "the commit writes document {key} in `{source}` twice"
            )));
        }
    }
    Ok(())
}

/// Sends the writes under the fence records that `fenced` names.
async fn send(
    storage: &Storage,
    fenced: Commit,
    writes: &[(Collection, Change)],
) -> Result<Vec<Option<Revision>>> {
    /// How often to start again when a document changes between the look at its type and the write.
    const ATTEMPTS: usize = 32;
    // Writes that expect nothing in particular have no conflict to report, and so keep trying.
    let is_unconditional = writes
        .iter()
        .all(|(_, change)| matches!(change.expect, Expect::Anything | Expect::Present));
    let commits =
        if fenced.fences.is_empty() { &storage.plain_commits } else { &storage.fenced_commits };
    let began = tokio::time::Instant::now();
    let mut attempt = 0;
    loop {
        attempt += 1;
        let mut changes = Vec::with_capacity(writes.len());
        let mut pinned = false;
        for (collection, change) in writes {
            let own = within_type(collection, change).await?;
            pinned |= own.expect != change.expect;
            changes.push(own);
        }
        let commit = Arc::new(Commit { changes, ..fenced.clone() });
        let may_retry =
            attempt < ATTEMPTS || is_unconditional && began.elapsed() < storage.backend().limit();
        match commits.call(commit).await {
            Err(error) if pinned && error.kind() == ErrorKind::Conflict && may_retry => {}
            result => return result,
        }
    }
}

/// Where several types share a physical collection, makes an unconditional write conditional, so
/// that it cannot hit another type's document.
async fn within_type(collection: &Collection, change: &Change) -> Result<Change> {
    if collection.spec().tag.is_none()
        || !matches!(change.expect, Expect::Anything | Expect::Present)
    {
        return Ok(change.clone());
    }
    let expect = match collection.get_any_type(&change.key).await? {
        Some(current) if collection.spec().owns(&current.body)? => {
            Expect::Revision(current.revision)
        }
        current => {
            change.check(None)?;
            if current.is_some() {
                let key = &change.key;
                let source = &change.collection;
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("document {key} in `{source}` is of another type"),
                ));
            }
            Expect::Absent
        }
    };
    Ok(Change { expect, ..change.clone() })
}

impl Collection {
    /// What to store for a document: checked, normalised and tagged.
    pub(crate) fn body_of(&self, key: &Key, document: impl Serialize) -> Result<Body> {
        self.body_of_json(
            key,
            crate::documents::json::exact(&document).map_err(|e| e.context("the document"))?,
        )
    }

    pub(crate) fn body_of_json(&self, key: &Key, json: Value) -> Result<Body> {
        key.check_writable()?;
        Body::for_key(key, self.spec().tagged(json)?)
    }
}
