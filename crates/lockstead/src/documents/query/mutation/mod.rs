//! `UPDATE` and `DELETE`.
//!
//! The matches are read in the order of their keys, which no write can change, so each is met once.
//! Each is then written only if it is still at the revision that was read.

mod edit;
mod run;

use lockstead_core::{MemoryAccount, Result, query::Mutation};
use serde_json::Value;

pub use self::run::{MutationRun, Progress};
use super::{Explanation, Selection, parse_row};
use crate::{documents::Collection, lease::Fence};

/// An `UPDATE` or a `DELETE` that is ready to run. Each method runs it afresh.
///
/// Each document changes atomically, only if it still matches, and at most once. The statement as a
/// whole is not atomic: if it stops, its error says how many documents it had changed.
#[derive(Clone, Debug)]
#[must_use = "nothing is changed until it is run"]
pub struct Mutator {
    collection: Collection,
    mutation: Mutation,
    memory: MemoryAccount,
}

impl Collection {
    /// Checks a [bound](Mutation::bind) `UPDATE` or `DELETE` against this collection.
    pub fn mutate(&self, mutation: Mutation) -> Result<Mutator> {
        self.select(mutation.query.clone())?;
        Ok(Mutator { collection: self.clone(), mutation, memory: MemoryAccount::default() })
    }
}

impl Mutator {
    /// The same statement, which stops with [`LockLost`](crate::ErrorKind::LockLost) once the lock
    /// behind `fence` has passed on. No document changes after that.
    pub fn fenced(self, fence: impl AsRef<Fence>) -> Self {
        Self { collection: self.collection.fenced(fence), ..self }
    }

    /// The same statement, which reserves the memory that it uses, and stops if that is refused.
    pub fn within(self, memory: MemoryAccount) -> Self {
        Self { memory, ..self }
    }

    /// How many documents it would match now.
    pub async fn count(&self) -> Result<u64> {
        let limit = self.mutation.query.window()?.1;
        Ok(self.matches()?.count().await?.min(limit.unwrap_or(u64::MAX)))
    }

    /// How its matches would be found now.
    pub async fn explain(&self) -> Result<Explanation> {
        self.matches()?.explain().await
    }

    fn matches(&self) -> Result<Selection> {
        Ok(self.collection.select(self.mutation.query.clone())?.within(self.memory.clone()))
    }

    /// Runs it to its end.
    pub async fn run(&self) -> Result<Progress> {
        self.start()?.finish().await
    }

    /// Runs it to its end, and returns the rows of its `RETURNING`.
    pub async fn all(&self) -> Result<Vec<Value>> {
        let mut run = self.start()?;
        let mut all = Vec::new();
        while let Some(rows) = run.next().await? {
            all.extend(rows);
        }
        all.iter().map(|row| parse_row(row)).collect()
    }

    /// A run that goes a step at a time, to stream its rows or to show its progress.
    pub fn start(&self) -> Result<MutationRun> {
        let Mutation { query, action } =
            self.mutation.clone().started_at(self.collection.storage.wall_millis())?;
        MutationRun::new(self.collection.select(query)?.within(self.memory.clone()), action)
    }
}
