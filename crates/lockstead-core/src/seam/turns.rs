//! Keeping one process's commits out of each other's way.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

use tokio::sync::{Mutex, MutexGuard};

/// Transactions under one fence would only abort each other, so a process runs them in turn.
#[derive(Debug)]
pub struct FenceTurns {
    stripes: [Mutex<()>; 256],
    hasher: RandomState,
}

impl Default for FenceTurns {
    fn default() -> Self {
        Self { stripes: std::array::from_fn(|_| Mutex::new(())), hasher: RandomState::new() }
    }
}

impl FenceTurns {
    /// Waits for the turn under each of these fences, always in the same order.
    pub async fn take(&self, fences: &[String]) -> Vec<MutexGuard<'_, ()>> {
        let stripes: BTreeSet<_> =
            fences.iter().map(|fence| self.hasher.hash_one(fence) as u8).collect();
        let mut turns = Vec::new();
        for stripe in stripes {
            turns.push(self.stripes[usize::from(stripe)].lock().await);
        }
        turns
    }
}
