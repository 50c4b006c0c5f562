//! A change to storage as the journal stores it. Pure.
//!
//! These types mirror the seam's, so that the seam can change while the format stays. The order of
//! their variants and fields is part of the format.

use lockstead_core::{
    CollectionName, IndexField, IndexName, IndexShape, IndexSpec,
    seam::{NamespaceSettings, Step},
};
use serde::{Deserialize, Serialize};

/// One change to storage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SchemaChange {
    /// An empty collection was created.
    CreateCollection(CollectionName),
    /// An index was defined.
    CreateIndex(CollectionName, IndexDefinition),
    /// The named indexes were to be built.
    BuildIndexes(CollectionName, Vec<String>),
    /// The namespace was created.
    CreateNamespace {
        /// Its memory on each node, in MiB.
        ram_mb: Option<u32>,
        /// Its copies of each document besides the first.
        replicas: Option<u8>,
    },
    /// The named index was removed.
    DropIndex(CollectionName, String),
    /// A collection was removed, with its documents and indexes.
    DropCollection(CollectionName),
    /// Every collection and record of the namespace was removed.
    DropNamespace,
}

/// An index, as it was defined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexDefinition {
    /// Its name within the collection.
    pub name: IndexName,
    /// Its columns, each stored as text.
    pub fields: Vec<IndexField>,
    /// See [`IndexShape::unique`].
    pub unique: bool,
    /// See [`IndexShape::unique_among`].
    pub unique_among: Vec<String>,
}

impl From<Step> for SchemaChange {
    fn from(step: Step) -> Self {
        match step {
            Step::CreateCollection(collection) => Self::CreateCollection(collection),
            Step::CreateIndex(collection, IndexSpec { name, shape }) => {
                let IndexShape { fields, unique, unique_among } = shape;
                Self::CreateIndex(
                    collection,
                    IndexDefinition { name, fields, unique, unique_among },
                )
            }
            Step::BuildIndexes(collection, names) => Self::BuildIndexes(collection, names),
            Step::CreateNamespace(NamespaceSettings { ram_mb, replicas }) => {
                Self::CreateNamespace { ram_mb, replicas }
            }
            Step::DropIndex(collection, name) => Self::DropIndex(collection, name),
            Step::DropCollection(collection) => Self::DropCollection(collection),
            Step::DropNamespace => Self::DropNamespace,
        }
    }
}

impl From<SchemaChange> for Step {
    fn from(change: SchemaChange) -> Self {
        match change {
            SchemaChange::CreateCollection(collection) => Self::CreateCollection(collection),
            SchemaChange::CreateIndex(collection, index) => {
                let IndexDefinition { name, fields, unique, unique_among } = index;
                let shape = IndexShape { fields, unique, unique_among };
                Self::CreateIndex(collection, IndexSpec { name, shape })
            }
            SchemaChange::BuildIndexes(collection, names) => Self::BuildIndexes(collection, names),
            SchemaChange::CreateNamespace { ram_mb, replicas } => {
                Self::CreateNamespace(NamespaceSettings { ram_mb, replicas })
            }
            SchemaChange::DropIndex(collection, name) => Self::DropIndex(collection, name),
            SchemaChange::DropCollection(collection) => Self::DropCollection(collection),
            SchemaChange::DropNamespace => Self::DropNamespace,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_has_the_bytes_of_format_1() {
        let c = || "c".parse().unwrap();
        let shape = IndexShape::new(vec!["a[]".parse().unwrap()], false).unwrap();
        let index = IndexSpec { name: "i".parse().unwrap(), shape };
        let settings = NamespaceSettings { ram_mb: Some(100), replicas: None };
        for (step, bytes) in [
            (Step::CreateCollection(c()), &b"\x00\x01c"[..]),
            (Step::CreateIndex(c(), index), b"\x01\x01c\x01i\x01\x03a[]\x00\x00"),
            (Step::BuildIndexes(c(), vec!["i".into()]), b"\x02\x01c\x01\x01i"),
            (Step::CreateNamespace(settings), b"\x03\x01\x64\x00"),
            (Step::DropIndex(c(), "i".into()), b"\x04\x01c\x01i"),
            (Step::DropCollection(c()), b"\x05\x01c"),
            (Step::DropNamespace, b"\x06"),
        ] {
            assert_eq!(postcard::to_stdvec(&SchemaChange::from(step.clone())).unwrap(), bytes);
            assert_eq!(Step::from(postcard::from_bytes::<SchemaChange>(bytes).unwrap()), step);
        }
    }
}
