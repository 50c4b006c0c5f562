//! Asking about a service's storage, and asking for it. The manager does the work.

use std::time::Duration;

use lockstead_core::{CollectionName, Error, ErrorKind, Result, suggestion};

use super::{Item, plan::lockable_key};
use crate::{
    Collection, Service,
    manager::{Budget, BudgetScope, Readiness, StorageReport, Wanted},
    stored,
};

/// How long a first write waits for its collection's indexes.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(300);

/// What [`Service::apply`] reports as it goes.
#[derive(Clone, Copy, Debug)]
pub enum ApplyEvent<'a> {
    /// This has been created. An index may still have to be built.
    Created(&'a Item),
    /// These are not ready yet.
    Waiting(&'a [Item]),
}

impl Service {
    /// Whether all that is declared for this service can be used, without waiting. Asking sets the
    /// manager to work on it, for as long as the store is open.
    pub fn readiness(&self) -> Readiness {
        self.keeper().readiness(&self.declared())
    }

    /// Waits until all that is declared for this service can be used, or has failed. It waits out a
    /// busy or absent server, and makes no management call if the storage is known to be ready.
    pub async fn ready(&self) -> Result<()> {
        self.keeper().ready(&self.declared(), true).await
    }

    /// How every piece of this service's storage stands, from a fresh look at the store.
    pub async fn status(&self) -> Result<Vec<Item>> {
        self.keeper().status(&self.declared_or_shared().await?).await
    }

    /// The same as [`status`](Self::status), but fails if the store cannot do or hold what is
    /// declared. The [pending](Item::is_pending) items are what [`apply`](Self::apply) would do.
    pub async fn plan(&self) -> Result<Vec<Item>> {
        let items = self.status().await?;
        self.keeper().check(items.iter()).await.map(|()| items)
    }

    /// Looks at the real store, creates what is declared and missing, the service's user included,
    /// tries again what has failed, and waits until all is usable. After a timeout, calling it again
    /// carries on.
    pub async fn apply(
        &self,
        timeout: Duration,
        report: impl FnMut(ApplyEvent<'_>) + Send,
    ) -> Result<()> {
        self.placement().check().await?;
        self.keeper().apply(&self.declared_or_shared().await?, timeout, report).await?;
        self.placement().apply().await
    }

    /// Removes [undeclared](super::State::Undeclared) items of an earlier [`plan`](Self::plan), with
    /// their documents, and returns those that it removed. It touches nothing else.
    pub async fn prune(&self, doomed: &[Item]) -> Result<Vec<Item>> {
        self.keeper().prune(&self.declared_or_shared().await?, doomed).await
    }

    /// How the manager last found this service's storage, and how its budget has been spent. Unlike
    /// [`status`](Self::status) it makes no management call, and so suits a monitor.
    pub async fn storage_report(&self) -> Result<StorageReport> {
        self.keeper().report().await
    }

    /// The budget that this service's storage is looked after under, and who shares it.
    pub async fn budget(&self) -> Result<(Budget, BudgetScope)> {
        Ok((self.cluster().budget.clone(), self.keeper().budget_scope().await?))
    }
}

impl Collection {
    fn wanted(&self) -> [Wanted; 1] {
        [self.known.wanted()]
    }

    /// Whether this collection can be used; see [`Service::readiness`].
    pub fn readiness(&self) -> Readiness {
        self.service.keeper().readiness(&self.wanted())
    }

    /// Waits until this collection can be used, or has failed; see [`Service::ready`].
    pub async fn ready(&self) -> Result<()> {
        self.service.keeper().ready(&self.wanted(), true).await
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
        let keeper = self.service.keeper();
        let wanted = self.wanted();
        let not_ready = |why: &str| {
            Error::unavailable(format!(
                "{}/{} is not ready yet; {why}",
                self.service.name(),
                self.name()
            ))
        };
        self.service.placement().check().await?;
        // Each caller waits by itself, or the last would wait out the deadlines of all before it.
        let ready = async {
            loop {
                let limit = self.service.backend().limit();
                if let Ok(ready) = tokio::time::timeout(limit, keeper.ready(&wanted, false)).await {
                    return ready;
                }
                if let Some(setback) = keeper.setback(&wanted) {
                    return Err(not_ready(&setback));
                }
            }
        };
        let ready = tokio::time::timeout(PREPARE_TIMEOUT, ready).await;
        ready.map_err(|_| not_ready("`lockstead status` says why"))?
    }

    /// Refuses a kind of collection that can only be read.
    async fn check_writable(&self) -> Result<()> {
        let service = &self.service;
        let source = &self.spec().source;
        if !service.keeper().knows_as_read_only(source) {
            return Ok(());
        }
        // It may have been replaced since the manager looked.
        let only = Some(std::slice::from_ref(source));
        let observed = service.backend().manage(|b| b.observe(service.namespace(), only)).await?;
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
        let (service, key) = (&self.service, lockable_key(&self.spec().source));
        Ok(stored::fetch(service.backend(), service.namespace(), &key).await?.is_some())
    }

    /// Fails, suggesting the nearest name, unless the collection's storage exists. It asks the
    /// server only about a collection that is not known to be ready.
    pub async fn require(&self) -> Result<()> {
        let (service, name, source) = (&self.service, self.name(), &self.spec().source);
        if service.keeper().knows_of(source).await? {
            return Ok(());
        }
        let observe =
            async |only| service.backend().manage(|b| b.observe(service.namespace(), only)).await;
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
            format!("this store has no collection `{}/{name}`{advice}", service.name()),
        ))
    }
}
