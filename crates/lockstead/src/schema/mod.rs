//! Declared storage: say what a service needs, see what is missing, and create it.
//!
//! Declarations come from a [`Manifest`], a repository or
//! [`Service::declare`](crate::Service::declare). Only [`Service::prune`](crate::Service::prune) removes anything.

mod apply;
mod draft;
mod inventory;
mod manifest;
mod plan;
mod shared;
mod spec;

pub use crate::manager::{Budget, BudgetScope, Piece, Readiness, StorageReport};
pub use apply::ApplyEvent;
pub(crate) use inventory::StoredCollection;
pub use lockstead_core::{FieldPath, IndexField, IndexShape, IndexSpec, seam::Progress};
pub use manifest::Manifest;
pub(crate) use manifest::{Provision, ServiceSpec, line_at, reworded};
pub(crate) use plan::{Action, Actual, PublishedView, VIEW_KEYS, lockable_key, plan, view_key};
pub use plan::{Item, Resource, State};
pub(crate) use shared::declaration_key;
pub(crate) use spec::Declarers;
pub use spec::{CollectionSpec, TypeTag};
