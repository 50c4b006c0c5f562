//! Declared storage: say what a service needs, see what is missing, and create it.
//!
//! Declarations come from a [`Manifest`] or from [`Service::declare`](crate::Service::declare).
//! Nothing here ever removes a collection or an index.

mod apply;
mod manifest;
mod plan;
mod spec;

pub use lockstead_core::{FieldPath, IndexField, IndexShape, IndexSpec, seam::Progress};
pub use manifest::Manifest;
pub(crate) use manifest::Provision;
pub use plan::{Item, Resource, State};
pub(crate) use plan::{PublishedView, view_key};
pub use spec::{CollectionSpec, TypeTag};
