//! Declared storage: say what a service needs, see what is missing, and create it.
//!
//! Declarations come from a [`Manifest`], a repository or
//! [`Service::declare`](crate::Service::declare). Only [`Service::prune`](crate::Service::prune) removes anything.

pub use lockstead_core::{
    FieldPath, IndexField, IndexName, IndexShape, IndexSpec, seam::BuildProgress,
};

pub use crate::storage::{
    ApplyEvent, Budget, BudgetScope, CollectionSpec, Item, Manifest, Readiness, Resource,
    ResourceStatus, State, StorageReport, TypeTag,
};
