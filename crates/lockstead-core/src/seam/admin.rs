//! Looking at storage and changing it, one step at a time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    CollectionName, Environment, IndexField, IndexShape, IndexSpec, Namespace, Result, ServiceName,
};

/// How far an index build has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Progress {
    /// Documents done.
    pub done: u64,
    /// Documents in all.
    pub total: u64,
}

/// Whether an index can answer queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexState {
    /// It can.
    Ready,
    /// The server is building it and will finish unaided.
    Building(Option<Progress>),
    /// It is defined, and gets built only while somebody applies [`Step::BuildIndex`].
    Unbuilt(Option<Progress>),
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
}

impl ObservedIndex {
    /// Whether this index does the job of a declared one.
    pub fn serves(&self, wanted: &IndexShape) -> bool {
        let paths = |shape: &IndexShape| -> Vec<_> {
            shape.fields.iter().map(IndexField::dotted).collect()
        };
        self.shape.as_ref().is_some_and(|shape| {
            shape == wanted
                || self.descends_arrays
                    && (shape.unique, &shape.unique_among) == (wanted.unique, &wanted.unique_among)
                    && paths(shape) == paths(wanted)
        })
    }
}

/// The collections of one namespace, with their indexes.
pub type Observed = BTreeMap<CollectionName, Vec<ObservedIndex>>;

/// One change to storage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Creates an empty collection.
    CreateCollection(CollectionName),
    /// Defines an index and builds it.
    CreateIndex(CollectionName, IndexSpec),
    /// Carries on with the build of an [unbuilt](IndexState::Unbuilt) index.
    BuildIndex(CollectionName, IndexSpec),
}

/// The management interface of a store.
#[async_trait::async_trait]
pub trait Admin: Send + Sync {
    /// The services that have anything stored in an environment.
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>>;

    /// What exists now: everything, or only the collections named.
    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed>;

    /// Takes one step. A step that somebody else has taken meanwhile is not an error, and neither
    /// is losing a race for an index's name: the next observation shows what is left to do.
    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()>;
}
