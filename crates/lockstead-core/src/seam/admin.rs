//! Looking at storage and changing it, one step at a time.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::Throttle;
use crate::{
    CollectionName, Environment, Error, IndexField, IndexShape, IndexSpec, Namespace, Result,
    ServiceName,
};

/// How far an index build has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct BuildProgress {
    /// Documents done.
    pub done: u64,
    /// Documents in all.
    pub total: u64,
}

/// Whether an index can answer queries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IndexState {
    /// It can.
    Ready,
    /// The server is building it and will finish unaided.
    Building(Option<BuildProgress>),
    /// It is defined, and gets built only while somebody applies [`Step::BuildIndexes`].
    Unbuilt(Option<BuildProgress>),
    /// It is queued, or the server is busy. However long that lasts, dropping it would not help.
    Waiting,
    /// The server reports this error, and may or may not try again.
    Erring(String, Option<BuildProgress>),
    /// The server has given up on it, for this reason. It must be dropped and created again.
    Failed(String),
}

/// An index that exists, whoever made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObservedIndex {
    /// Its name in the store.
    pub name: String,
    /// What it indexes, or `None` for a kind that Lockstead cannot declare, such as a text index.
    pub shape: Option<IndexShape>,
    /// Whether it indexes the elements of any array on its paths, as MongoDB's indexes do.
    pub descends_arrays: bool,
    /// Whether it can answer queries.
    pub state: IndexState,
    /// How it differs from an index that is declared with its shape, in words.
    pub differences: Vec<String>,
}

impl ObservedIndex {
    /// An index that is just as a declaration of its shape would make it.
    pub fn new(name: String, shape: Option<IndexShape>, state: IndexState) -> Self {
        Self { name, shape, descends_arrays: false, state, differences: Vec::new() }
    }

    /// Whether this index does the job of a declared one.
    pub fn serves(&self, wanted: &IndexShape) -> bool {
        let paths = |shape: &IndexShape| -> Vec<_> {
            shape.fields.iter().map(IndexField::dotted).collect()
        };
        self.shape.as_ref().is_some_and(|shape| {
            shape == wanted
                // An index of every type does the job of a partial one.
                || !shape.unique && !wanted.unique && shape.unique_among.is_empty() && shape.fields == wanted.fields
                || self.descends_arrays
                    && (shape.unique, &shape.unique_among) == (wanted.unique, &wanted.unique_among)
                    && paths(shape) == paths(wanted)
        })
    }
}

/// The name by which [`Step::DropIndex`] removes a collection's index of keys.
pub const KEY_INDEX: &str = "#primary";

/// A kind of collection whose writes could not keep Lockstead's promises, and which it only reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadOnlyKind {
    /// A stored query over another collection.
    View,
    /// One of fixed size.
    Capped,
    /// One that stores measurements by their time.
    TimeSeries,
}

impl ReadOnlyKind {
    /// The error for a write to a collection of this kind.
    pub fn refusal(self, collection: &str) -> Error {
        let advice = "Lockstead only reads it, so write to an ordinary collection";
        Error::invalid(format!("`{collection}` is {self}; {advice}"))
    }
}

impl fmt::Display for ReadOnlyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::View => "a view, which has no documents of its own",
            Self::Capped => "a capped collection, which drops old documents and takes no fence",
            Self::TimeSeries => "a time-series collection, whose keys need not be unique",
        })
    }
}

/// A collection that exists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ObservedCollection {
    /// The index of its keys, which any scan can fall back on, or `None` if it has none.
    ///
    /// [`Step::CreateCollection`] defines one that is missing or has failed, and any
    /// [`Step::BuildIndexes`] builds it.
    pub key_index: Option<IndexState>,
    /// Its other indexes.
    pub indexes: Vec<ObservedIndex>,
    /// Its kind, unless it is an ordinary collection.
    pub read_only: Option<ReadOnlyKind>,
    /// Whether the store needs it, and never drops it.
    pub is_permanent: bool,
    /// What else it has that no declaration can say, such as a validator, in words.
    pub differences: Vec<String>,
}

impl ObservedCollection {
    /// A collection of a store that keeps documents in key order anyway.
    pub fn keyed(indexes: Vec<ObservedIndex>) -> Self {
        Self { key_index: Some(IndexState::Ready), indexes, ..Self::default() }
    }

    /// All that sets it apart from a declared collection, each as the end of a sentence about it.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let kind = self.read_only.map(|kind| format!("is {kind}"));
        kind.into_iter().chain(self.differences.iter().cloned())
    }
}

/// Whether what holds a namespace's collections and records exists: on Couchbase, the bucket, the
/// scope and Lockstead's own collection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NamespaceState {
    /// Some of it is missing, and [`Step::CreateNamespace`] adds that. Collections may exist.
    Absent,
    /// The server is getting it ready unaided.
    Starting,
    /// It is usable. A store that needs no preparation always says so.
    #[default]
    Ready,
}

/// What one namespace holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observed {
    /// The namespace itself.
    pub namespace: NamespaceState,
    /// Its collections.
    pub collections: BTreeMap<CollectionName, ObservedCollection>,
    /// Collections whose names Lockstead cannot use. Only a look at everything finds them.
    pub unnameable: Vec<String>,
}

/// Where a service is, in a store that has buckets and scopes, if its name cannot say so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The bucket, whose name need not be one that a service could have.
    pub bucket: String,
    /// The scope of `main`, unless it is the default one.
    pub scope: Option<String>,
}

/// How to size a new namespace, in a store that asks. One that exists is never resized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NamespaceSettings {
    /// Memory on each node, in MiB.
    pub ram_mb: Option<u32>,
    /// Copies of each document besides the first.
    pub replicas: Option<u8>,
}

/// One change to storage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Creates an empty collection, or completes one that lacks its index of keys.
    CreateCollection(CollectionName),
    /// Defines an index. The store builds it, or else reports it as [`IndexState::Unbuilt`].
    CreateIndex(CollectionName, IndexSpec),
    /// Builds the named [unbuilt](IndexState::Unbuilt) indexes, and the index of keys, together.
    BuildIndexes(CollectionName, Vec<String>),
    /// Creates what is missing of the namespace.
    CreateNamespace(NamespaceSettings),
    /// Removes the index that was observed under this name.
    DropIndex(CollectionName, String),
    /// Removes a collection with its documents and indexes.
    DropCollection(CollectionName),
    /// Removes every collection and record of the namespace, and nothing of any other.
    DropNamespace,
}

/// How a service's confined user stands. It is named after [`Namespace::service`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserState {
    /// The store has no users.
    Unsupported,
    /// It does not exist.
    Absent,
    /// It exists and cannot use this namespace.
    WithoutAccess,
    /// It can use this namespace.
    Ready,
}

/// A secret that cannot be printed or serialised, and so is never part of a [`Step`].
#[derive(Clone)]
pub struct Password(String);

impl Password {
    /// Wraps a secret.
    pub fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    /// The secret, to send to the store.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(hidden)")
    }
}

/// The management interface of a store.
#[async_trait::async_trait]
pub trait Admin: Send + Sync {
    /// Puts a service somewhere, for every later call. A store without buckets and scopes ignores this.
    fn locate(&self, _service: &ServiceName, _location: &Location) {}

    /// Gives a service's name to each bucket and scope that [`services`](Self::services) leaves out,
    /// and [locates](Self::locate) it there.
    async fn name_other_locations(&self) -> Result<Vec<(ServiceName, Location)>> {
        Ok(Vec::new())
    }

    /// The services that have anything stored in an environment.
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>>;

    /// The databases that [`services`](Self::services) leaves out, because no service can have
    /// their names.
    async fn unnameable_databases(&self, _environment: &Environment) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// What exists now: everything, or only the collections named.
    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed>;

    /// Refuses, naming the way out, steps that the store cannot take or has no room for when they
    /// are taken together. It changes nothing.
    async fn check(&self, _steps: &[(Namespace, Step)]) -> Result<()> {
        Ok(())
    }

    /// Takes one step. A step that somebody else has taken meanwhile is not an error, and neither
    /// is losing a race for an index's name: the next observation shows what is left to do.
    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()>;

    /// Takes steps on one collection, in order, in as few requests as the store allows.
    async fn apply_together(&self, namespace: &Namespace, steps: &[Step]) -> Result<()> {
        for step in steps {
            self.apply(namespace, step).await?;
        }
        Ok(())
    }

    /// What every request to a server's management interface passes, if there is such an interface.
    fn throttle(&self) -> Option<&Throttle> {
        None
    }

    /// Whether the service's confined user can use a namespace.
    async fn observe_user(&self, _namespace: &Namespace) -> Result<UserState> {
        Ok(UserState::Unsupported)
    }

    /// Lets the service's confined user use a namespace that is ready. A new user gets `password`;
    /// an existing one keeps its password and what it could already do.
    async fn grant_user(&self, _namespace: &Namespace, _password: &Password) -> Result<()> {
        Ok(())
    }
}
