//! Users' documents: collections, batches, transactions, queries and typed repositories.

mod attempts;
mod batch;
mod collection;
pub(crate) mod json;
mod patch;
mod prepare;
pub mod query;
pub mod repository;
mod transaction;

pub use self::{
    batch::Batch,
    collection::Collection,
    transaction::{LockedDocument, Transaction},
};
