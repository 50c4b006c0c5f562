//! Leading, once an election is won.

use std::{fmt, sync::Arc, time::Duration};

use lockstead_core::{
    Result,
    seam::{Leader, Tenure},
    time::Deadline,
};

use crate::{
    lease::{Fence, Lease},
    lock::Guard,
};

/// One stretch of leading, as the leader's work sees it. Holding one keeps nothing held.
#[derive(Clone)]
pub struct Term {
    pub(super) tenure: Arc<dyn Tenure>,
    pub(super) fence: Option<Fence>,
    /// The lock behind the fence, if the seat is outside the store.
    pub(super) fence_guard: Option<Arc<Guard>>,
}

impl Term {
    /// This leader, as observers see it.
    pub fn leader(&self) -> Leader {
        self.tenure.leader()
    }

    /// What makes the store refuse this leader's writes once it has a successor. Only an election
    /// [without a store](super::Election::on) has none.
    pub fn fence(&self) -> Option<&Fence> {
        self.fence.as_ref()
    }

    /// Whether the term goes on. Once false, it stays false.
    pub fn is_leader(&self) -> bool {
        !self.remaining().is_zero()
    }

    /// How long the term is sure to last even if no renewal succeeds.
    pub fn remaining(&self) -> Duration {
        self.fence_guard
            .iter()
            .map(|guard| guard.remaining())
            .fold(self.tenure.deadline().remaining(), Duration::min)
    }

    /// How long work has to stop after the term is [lost](Self::lost), before a successor starts.
    pub fn grace(&self) -> Duration {
        self.tenure.grace()
    }

    /// Resolves when the term ends, which is before a successor's begins.
    pub async fn lost(&self) {
        match &self.fence_guard {
            None => self.tenure.deadline().passed().await,
            Some(guard) => tokio::select! {
                () = self.tenure.deadline().passed() => {}
                () = guard.lost() => {}
            },
        }
    }
}

impl Lease for Term {
    fn token(&self) -> u64 {
        self.fence().map_or_else(|| self.leader().term, Fence::token)
    }

    fn fence(&self) -> Option<&Fence> {
        self.fence()
    }

    fn remaining(&self) -> Duration {
        self.remaining()
    }

    fn grace(&self) -> Duration {
        self.grace()
    }

    async fn lost(&self) {
        self.lost().await;
    }
}

impl fmt::Debug for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Term").field(&self.leader()).finish()
    }
}

/// A won election. The term ends with [`resign`](Self::resign) or, in the background, when this is
/// dropped.
#[derive(Debug)]
#[must_use = "dropping it resigns"]
pub struct Leadership(pub(super) Term);

impl Leadership {
    /// Ends the term and hands over at once.
    pub async fn resign(self) -> Result<()> {
        let unfenced = match &self.fence_guard {
            Some(guard) => guard.withdraw().await,
            None => Ok(()),
        };
        self.tenure.resign().await.and(unfenced)
    }
}

impl std::ops::Deref for Leadership {
    type Target = Term;

    fn deref(&self) -> &Term {
        &self.0
    }
}

impl Drop for Leadership {
    fn drop(&mut self) {
        self.fence_guard.iter().for_each(|guard| guard.abandon());
        self.tenure.abandon();
    }
}

/// A term that is a lock in the store.
pub(super) struct StoreTenure {
    pub guard: Guard,
    pub identity: String,
}

#[async_trait::async_trait]
impl Tenure for StoreTenure {
    fn leader(&self) -> Leader {
        Leader { identity: self.identity.clone(), term: self.guard.token() }
    }

    fn deadline(&self) -> &Deadline {
        self.guard.deadline()
    }

    fn grace(&self) -> Duration {
        self.guard.grace()
    }

    fn abandon(&self) {
        self.guard.abandon();
    }

    async fn resign(&self) -> Result<()> {
        self.guard.withdraw().await
    }
}
