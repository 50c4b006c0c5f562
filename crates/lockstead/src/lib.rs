//! Documents, queries, fenced locks, leader election and workflows on the database that you already run: an
//! embedded file, MongoDB or Couchbase.
//!
//! ```
//! use lockstead::{Store, json, query::Parameters};
//!
//! # #[tokio::main] async fn main() -> lockstead::Result<()> {
//! let store = Store::open("memory:").await?;
//! let catalog = store.service("catalog")?;
//! let datasets = catalog.collection("datasets")?;
//!
//! let guard = catalog.lock("quota/ada").acquire().await?;
//! let owned = catalog.query("SELECT * FROM datasets WHERE owner = $1", &Parameters::positional(["ada"]))?;
//! if owned.count().await? < 3 {
//!     // The store refuses this write if the lock has passed to somebody else meanwhile.
//!     datasets.fenced(&guard).insert("weather", json!({ "owner": "ada" })).await?;
//! }
//! guard.release().await?;
//! store.shutdown().await
//! # }
//! ```
//!
//! Start at [`Store`], and go on to [`Service`], [`Repository`], [`Collection`], [`lock`] and [`workflow`].

#![warn(missing_debug_implementations, unnameable_types)]

// The modules are layers, whose order is in `tests/library/layers.rs`.
mod context;
mod definition;
mod documents;
pub mod election;
mod grants;
mod lease;
pub mod lock;
pub mod monitor;
#[cfg(feature = "embedded")]
pub mod replica;
pub mod schema;
mod service;
mod storage;
mod store;
mod text;
pub mod transfer;
pub mod workflow;

pub use async_trait::async_trait;
pub use bson::{self, DateTime, oid::ObjectId};
#[doc(hidden)]
pub use lockstead_core::suggestion;
pub use lockstead_core::{
    Body, CollectionName, Document as StoredDocument, Environment, Error, ErrorKind, Key,
    MemoryAccount, MemoryPool, Namespace, OnExistingData, Remedy, Reservation, Result, Revision,
    ServiceName,
    seam::{self, Backend, Capabilities},
    time::{Clock, SystemClock},
};
pub use lockstead_derive::{Document, Fields, repository};
/// The MongoDB driver whose sessions [`Service::fence_transaction`] takes.
#[cfg(feature = "mongodb")]
pub use lockstead_mongodb::mongodb;
pub use serde_json::{Value, json};

pub use self::{
    context::Dependent,
    documents::{
        Batch, Collection, LockedDocument, Transaction, query, repository,
        repository::{Document, Fields, Repository, Stored},
    },
    lease::Lease,
    service::Service,
    storage::{EnvironmentStatus, OnInUse},
    store::{Counters, Store, StoreBuilder},
};
