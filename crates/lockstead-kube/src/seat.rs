//! A Lease as a [`Seat`].

use std::sync::Arc;

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Result,
    seam::{Leader, Seat, Tenure},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    KubeLeaseBuilder,
    api::Api,
    campaign::{Candidacy, Memory},
    failure::Refusals,
    tenure::stopped,
    timing::within,
};

/// One candidate for a Kubernetes Lease. Its clones are the same candidate, and take turns to stand.
#[derive(Clone)]
pub struct KubeLease {
    api: Arc<Api>,
    identity: Arc<str>,
    memory: Arc<tokio::sync::Mutex<Memory>>,
    /// Absent until a read has worked, so that one who asks only once gets the true error.
    read_refusals: Arc<Mutex<Option<Refusals>>>,
}

impl std::fmt::Debug for KubeLease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KubeLease").finish_non_exhaustive()
    }
}

impl KubeLease {
    /// Starts to describe a candidate for the Lease of this name, which need not exist.
    pub fn builder(name: impl Into<String>) -> KubeLeaseBuilder {
        KubeLeaseBuilder::new(name.into())
    }

    pub(crate) fn new(api: Api, label: &str) -> Self {
        // Candidates with equal identities would both lead, and a restarted pod keeps its name.
        let identity = format!("{label}_{:016x}", rand::random::<u64>()).into();
        Self { api: Arc::new(api), identity, memory: Arc::default(), read_refusals: Arc::default() }
    }

    /// What this candidate writes as `holderIdentity`.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// Gives a campaign or a term that was dropped time to release the Lease, which it does in the
    /// background. Call it before the process exits.
    pub async fn flush(&self) {
        // A claim may be on its way, and then has to be released.
        within(&*self.api.clock, self.api.timing.call * 2, self.memory.lock()).await;
    }
}

#[async_trait::async_trait]
impl Seat for KubeLease {
    async fn campaign(&self) -> Result<Arc<dyn Tenure>> {
        let memory = Arc::clone(&self.memory).lock_owned().await;
        let api = Arc::clone(&self.api);
        let identity = Arc::clone(&self.identity);
        let (caller, outcome) = oneshot::channel();
        tokio::spawn(Candidacy { api, identity, memory, caller }.run());
        outcome.await.map_err(|_| stopped())?
    }

    async fn leader(&self) -> Result<Option<Leader>> {
        let read = self.api.read().await;
        let mut refusals = self.read_refusals.lock();
        match (read, &mut *refusals) {
            (Ok(record), refusals) => {
                *refusals = Some(Refusals::default());
                Ok(record.leader())
            }
            (Err(error), Some(refusals)) => Err(refusals.weigh(error, self.api.clock.now())),
            (Err(error), None) => Err(error),
        }
    }

    fn changes(&self) -> BoxStream<'static, ()> {
        let polls = stream::repeat(Arc::clone(&self.api)).then(async |api| api.pause().await);
        stream::select(self.api.hints(), polls).boxed()
    }
}
