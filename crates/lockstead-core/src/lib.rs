//! What every part of Lockstead agrees on: names, documents, errors, the query language and the
//! [`seam`] that a back end implements. Nothing here does I/O.
//!
//! Applications depend on `lockstead`, which re-exports what they need. Depend on this crate to
//! write a back end.

#![warn(missing_debug_implementations, unnameable_types)]

mod document;
mod error;
mod index;
mod memory;
mod names;
mod path;
pub mod query;
pub mod seam;
pub mod time;
pub mod value;

pub use document::{Body, Document, KEY_FIELD, Key, Revision, Split};
pub use error::{Error, ErrorKind, Remedy, Result};
pub use index::{IndexField, IndexShape, IndexSpec};
pub use memory::{MemoryAccount, MemoryPool, Reservation};
pub use names::{CollectionName, Environment, IndexName, Namespace, ServiceName, suggestion};
pub use path::FieldPath;

/// What a restore or a copy does about data that is in its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnExistingData {
    /// Fail with [`Conflict`](ErrorKind::Conflict), and change nothing.
    Refuse,
    /// Overwrite or delete it.
    Replace,
}
