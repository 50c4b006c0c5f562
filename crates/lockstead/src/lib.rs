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

mod batch;
mod collection;
mod deadlines;
pub mod election;
mod environment;
mod grants;
mod json;
mod lifecycle;
mod location;
pub mod lock;
mod manager;
mod placement;
pub mod query;
#[cfg(feature = "embedded")]
pub mod replica;
pub mod repository;
pub mod schema;
mod service;
mod store;
mod stored;
mod transaction;
pub mod transfer;
pub mod workflow;

pub use batch::Batch;
pub use bson::{self, DateTime, oid::ObjectId};
pub use collection::Collection;
pub use environment::EnvironmentStatus;
pub use lifecycle::Dependent;
use lockstead_core::locked;
#[doc(hidden)]
pub use lockstead_core::suggestion;
pub use lockstead_core::{
    Body, CollectionName, Document as StoredDocument, Environment, Error, ErrorKind, Key,
    MemoryAccount, MemoryPool, Reservation, Result, Revision, ServiceName,
    seam::Backend,
    time::{Clock, SystemClock},
};
pub use lockstead_derive::{Document, Fields, repository};
pub use repository::{Document, Fields, Repository, Stored};
pub use serde_json::{Value, json};
pub use service::Service;
pub use store::{Counters, Store, StoreBuilder};
pub use transaction::{LockedDocument, Transaction};
