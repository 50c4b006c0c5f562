//! What every part of Lockstead agrees on: names, documents, errors, the query language and the
//! [`seam`] that a back end implements. Nothing here does I/O.
//!
//! Applications depend on `lockstead`, which re-exports what they need. Depend on this crate to
//! write a back end.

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
pub use error::{Error, ErrorKind, Result};
pub use index::{IndexField, IndexShape, IndexSpec};
pub use memory::{MemoryAccount, MemoryPool, Reservation};
pub use names::{CollectionName, Environment, IndexName, Namespace, ServiceName, suggestion};
pub use path::FieldPath;

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
