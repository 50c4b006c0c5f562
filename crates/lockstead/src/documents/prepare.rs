//! Waiting for a collection's storage, which the reconciler makes.

use std::time::Duration;

use lockstead_core::{CollectionName, Error, ErrorKind, Result, suggestion};

use super::Collection;
use crate::storage::{Readiness, Wanted, lockable_key};

/// How long a first write waits for its collection's indexes.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(300);

impl Collection {
    fn wanted(&self) -> [Wanted; 1] {
        [self.known.wanted()]
    }

    /// Whether this collection can be used; see [`Service::readiness`](crate::Service::readiness).
    pub fn readiness(&self) -> Readiness {
        self.storage.reconciler.readiness(&self.wanted())
    }

    /// Waits until this collection can be used, or has failed; see [`Service::ready`](crate::Service::ready).
    pub async fn ready(&self) -> Result<()> {
        self.storage.reconciler.ready(&self.wanted(), true).await
    }

    /// Makes sure, once, that the collection's storage is ready. Says whether it is lockable, which
    /// another process may have declared.
    pub(crate) async fn prepare(&self) -> Result<bool> {
        if let Some(is_lockable) = self.known.lockable.get() {
            return Ok(*is_lockable);
        }
        let prepare = async {
            self.await_storage().await?;
            self.check_writable().await?;
            self.is_lockable().await
        };
        // Boxed, so that the rare path does not make every write's future large.
        Box::pin(prepare).await.inspect(|is_lockable| _ = self.known.lockable.set(*is_lockable))
    }

    /// Waits until the collection's storage is ready. A build gets minutes, and a store that keeps
    /// turning the work down gets a call's deadline.
    pub(crate) async fn await_storage(&self) -> Result<()> {
        let reconciler = &self.storage.reconciler;
        let wanted = self.wanted();
        let not_ready = |why: &str| {
            Error::unavailable(format!(
                "{}/{} is not ready yet; {why}",
                self.storage.name,
                self.name()
            ))
        };
        self.storage.placement.check().await?;
        // Each caller waits by itself, or the last would wait out the deadlines of all before it.
        let ready = async {
            loop {
                let limit = self.storage.backend().limit();
                if let Ok(ready) =
                    tokio::time::timeout(limit, reconciler.ready(&wanted, false)).await
                {
                    return ready;
                }
                if let Some(setback) = reconciler.setback(&wanted) {
                    return Err(not_ready(&setback));
                }
            }
        };
        let ready = tokio::time::timeout(PREPARE_TIMEOUT, ready).await;
        ready.map_err(|_| not_ready("`lockstead status` says why"))?
    }

    /// Refuses a kind of collection that can only be read.
    async fn check_writable(&self) -> Result<()> {
        let storage = &self.storage;
        let source = &self.spec().source;
        if !storage.reconciler.knows_as_read_only(source) {
            return Ok(());
        }
        // It may have been replaced since the reconciler looked.
        let only = Some(std::slice::from_ref(source));
        let observed = storage.backend().manage(|b| b.observe(storage.namespace(), only)).await?;
        let kind = observed.collections.get(source).and_then(|collection| collection.read_only);
        kind.map_or(Ok(()), |kind| Err(kind.refusal(source.as_str())))
    }

    /// The same as [`prepare`](Self::prepare) for a deletion, which is how the duplicates under a
    /// failed unique index go away.
    pub(crate) async fn prepare_to_delete(&self) -> Result<bool> {
        match self.prepare().await {
            Err(error) if error.kind() == ErrorKind::Duplicate => self.is_lockable().await,
            prepared => prepared,
        }
    }

    async fn is_lockable(&self) -> Result<bool> {
        self.storage.records().exists(&lockable_key(&self.spec().source)).await
    }

    /// Fails, suggesting the nearest name, unless the collection's storage exists. It asks the
    /// server only about a collection that is not known to be ready.
    pub async fn require(&self) -> Result<()> {
        let storage = &self.storage;
        let name = self.name();
        let source = &self.spec().source;
        if storage.reconciler.knows_of(source).await? {
            return Ok(());
        }
        let observe =
            async |only| storage.backend().manage(|b| b.observe(storage.namespace(), only)).await;
        if !observe(Some(std::slice::from_ref(source))).await?.collections.is_empty() {
            return Ok(());
        }
        let advice = if self.known.declarers.any() {
            "; it is declared, so `lockstead apply` creates it".to_owned()
        } else {
            suggestion(
                name.as_str(),
                observe(None).await?.collections.keys().map(CollectionName::as_str),
            )
        };
        Err(Error::new(
            ErrorKind::NotFound,
            format!("this store has no collection `{}/{name}`{advice}", storage.name),
        ))
    }
}
