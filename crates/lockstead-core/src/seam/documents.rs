//! Users' documents.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::try_join_all;

use super::{Explanation, Scan, ScanResult, Skipped, Tallies};
use crate::{
    Body, CollectionName, Document, Error, ErrorKind, FieldPath, Key, Namespace, Result, Revision,
};

/// What a write requires of the document that it changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expect {
    /// Nothing.
    Anything,
    /// That it does not exist.
    Absent,
    /// That it exists.
    Present,
    /// That it is unchanged since this revision was read.
    Revision(Revision),
}

/// A write to one document.
#[derive(Clone, Debug)]
pub struct Change {
    /// Where the document lives.
    pub collection: CollectionName,
    /// Which document.
    pub key: Key,
    /// What must hold beforehand.
    pub expect: Expect,
    /// The new body, or `None` to delete.
    pub body: Option<Body>,
}

impl Change {
    /// Decides whether the change may go ahead, given the document's current revision.
    pub fn check(&self, current: Option<Revision>) -> Result<()> {
        let (kind, fault) = match (self.expect, current) {
            (Expect::Absent, Some(_)) => return Err(self.already_exists()),
            (Expect::Present, None) => (ErrorKind::NotFound, "does not exist"),
            (Expect::Revision(_), None) => (ErrorKind::Conflict, "was deleted since it was read"),
            (Expect::Revision(read), Some(current)) if read != current => {
                (ErrorKind::Conflict, "has changed since it was read; read it again")
            }
            _ => return Ok(()),
        };
        Err(self.refusal(kind, fault))
    }

    /// The error for an insert whose key is taken.
    pub fn already_exists(&self) -> Error {
        self.refusal(ErrorKind::Conflict, "already exists")
    }

    fn refusal(&self, kind: ErrorKind, fault: &str) -> Error {
        Error::new(kind, format!("document {} in `{}` {fault}", self.key, self.collection))
    }
}

/// Writes that are applied together or not at all.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    /// Keys of [records](super::Register) that must still exist at the instant of the commit.
    pub fences: Vec<String>,
    /// The [epoch](super::Register::log_epoch) of the relaxed writes that it rests on. In any other
    /// it is refused, as if a fence had gone. A commit with one has a fence.
    pub log_epoch: Option<u64>,
    /// The writes, in order, at most one to a document.
    pub changes: Vec<Change>,
}

impl Commit {
    /// A commit that depends on no record.
    pub fn unfenced(changes: Vec<Change>) -> Self {
        Self { changes, ..Self::default() }
    }

    /// One commit that does what all of these do. They must not differ in their epochs.
    pub fn merge(commits: &[Arc<Self>]) -> Self {
        let fences: BTreeSet<_> = commits.iter().flat_map(|commit| &commit.fences).collect();
        Self {
            fences: fences.into_iter().cloned().collect(),
            log_epoch: commits.iter().find_map(|commit| commit.log_epoch),
            changes: commits.iter().flat_map(|commit| &commit.changes).cloned().collect(),
        }
    }

    /// The error for a commit whose fence record is gone.
    pub fn fence_refused() -> Error {
        let message =
            "the store refused the fence: its lock is no longer held; nothing was written";
        Error::new(ErrorKind::LockLost, message)
    }
}

/// The statement that makes a MongoDB transaction depend on a lock. It goes first in the transaction.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct DriverFence {
    /// The database to run it on.
    pub database: String,
    /// The command, as plain JSON.
    pub command: serde_json::Value,
    /// The code that it fails with once the lock has passed on.
    pub refusal_code: i32,
}

/// How one attempt at [several commits](Documents::commit_together) ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupOutcome {
    /// All were applied. These are the new revisions of all their changes, in order.
    Applied(Vec<Option<Revision>>),
    /// Nothing was written, because of the commits at these places. There are none if the back end
    /// cannot tell which.
    Declined(Vec<usize>),
}

impl GroupOutcome {
    /// The outcome of a [merged](Commit::merge) commit.
    pub fn of_merged(result: Result<Vec<Option<Revision>>>) -> Result<Self> {
        match result {
            Ok(revisions) => Ok(Self::Applied(revisions)),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(Self::Declined(Vec::new())),
        }
    }
}

/// The answer for one key of [several](Documents::get_each).
#[derive(Clone, Debug)]
pub enum Lookup {
    /// What a [get](Documents::get) would give.
    Done(Option<Document>),
    /// It takes a get of its own, as a large document does that would hold up the others.
    Declined,
}

/// What a bulk load does with a key that is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnExisting {
    /// Stops there with a [`Conflict`](ErrorKind::Conflict).
    Stop,
    /// Overwrites the document.
    Replace,
}

impl OnExisting {
    /// The documents of a load, as the changes that store them.
    pub fn changes(
        self,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
    ) -> impl Iterator<Item = Change> {
        let expect = if self == Self::Stop { Expect::Absent } else { Expect::Anything };
        documents.into_iter().map(move |(key, body)| Change {
            collection: collection.clone(),
            key,
            expect,
            body: Some(body),
        })
    }
}

/// How far a bulk load got.
#[derive(Clone, Debug)]
pub struct Loaded {
    /// How many documents, from the first on, are durably stored. The rest were not written, but for
    /// a few that were on their way when another writer took the refused one's key.
    pub stored: usize,
    /// Why the next document was refused, if one was.
    pub refusal: Option<Error>,
}

/// Collections of JSON documents by key.
///
/// A collection that does not exist reads as empty, and reading creates nothing. The caller
/// creates a collection before it writes there.
#[async_trait::async_trait]
pub trait Documents: Send + Sync {
    /// One document, reflecting every write acknowledged before the call.
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>>;

    /// Applies a commit durably, and returns each change's new revision (`None` for a delete).
    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>>;

    /// [Gets](Self::get) several documents.
    async fn get_each(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        keys: &[Key],
    ) -> Result<Vec<Lookup>> {
        let get = async |key| self.get(namespace, collection, key).await.map(Lookup::Done);
        try_join_all(keys.iter().map(get)).await
    }

    /// Makes one attempt to apply several commits at once, and waits for no other writer. No two
    /// change one document or differ in their epochs. An error holds for all of them.
    async fn commit_together(
        &self,
        namespace: &Namespace,
        commits: &[Arc<Commit>],
    ) -> Result<GroupOutcome> {
        GroupOutcome::of_merged(self.commit(namespace, Commit::merge(commits)).await)
    }

    /// Stores documents in order until one is refused. Not atomic, and faster than commits. After an
    /// error, any number of them may have been stored.
    ///
    /// To end in good time, it may stop without a refusal once it has stored at least one.
    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded>;

    /// Streams at least the documents that match, each once.
    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<ScanResult>;

    /// How many documents match, if the back end can tell exactly and sooner than a scan.
    async fn count(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
    ) -> Result<Option<u64>>;

    /// Passes over the first `rows` matches in a scan's order, if the back end can do so exactly and
    /// sooner than by reading them.
    async fn skip(
        &self,
        _namespace: &Namespace,
        _collection: &CollectionName,
        _scan: &Scan,
        _rows: u64,
    ) -> Result<Option<Skipped>> {
        Ok(None)
    }

    /// Streams the documents that match, cut down to some fields, with those that then look alike
    /// counted together. `None` says that a [scan](Self::scan) is as quick.
    async fn tally(
        &self,
        _namespace: &Namespace,
        _collection: &CollectionName,
        _scan: &Scan,
        _fields: &[FieldPath],
    ) -> Result<Option<Tallies>> {
        Ok(None)
    }

    /// How [`scan`](Self::scan) would go about it.
    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation>;
}
