//! Asking about a service's storage, and asking for it.

use std::time::Duration;

use lockstead_core::{Environment, Result};

use super::Service;
use crate::storage::{
    ApplyEvent, Budget, BudgetScope, EnvironmentStatus, Item, OnInUse, Readiness, Resource, State,
    StorageReport,
};

impl Service {
    /// Whether all that is declared for this service can be used, without waiting. Asking sets the
    /// manager to work on it, for as long as the store is open.
    pub fn readiness(&self) -> Readiness {
        self.storage().reconciler.readiness(&self.storage().collections.declared())
    }

    /// Waits until all that is declared for this service can be used, or has failed. It waits out a
    /// busy or absent server, and makes no management call if the storage is known to be ready.
    pub async fn ready(&self) -> Result<()> {
        self.storage().reconciler.ready(&self.storage().collections.declared(), true).await
    }

    /// How every resource of this service's storage stands, from a fresh look at the store. It has
    /// the failures of other processes' declarations too.
    pub async fn status(&self) -> Result<Vec<Item>> {
        let storage = self.storage();
        let declared = storage.declared_or_shared().await?;
        let mut items = storage.reconciler.status(&declared, storage.is_in_manifest()).await?;
        items.extend(self.workflows().planned_schedules().await?);
        Ok(items)
    }

    /// The [status](Self::status) as this process's declarations alone have it. It fails if the store
    /// cannot do or hold what is declared. The [pending](Item::is_pending) items are what
    /// [`apply`](Self::apply) would do.
    pub async fn plan(&self) -> Result<Vec<Item>> {
        let storage = self.storage();
        let mut items = storage.reconciler.plan(&storage.declared_or_shared().await?).await?;
        items.extend(self.workflows().planned_schedules().await?);
        storage.reconciler.check(items.iter()).await.map(|()| items)
    }

    /// Looks at the real store, creates what is declared and missing, the service's user included,
    /// tries again what has failed, and waits until all is usable. After a timeout, calling it again
    /// carries on.
    #[tracing::instrument(level = "debug", skip_all, fields(service = %self.name()))]
    pub async fn apply(
        &self,
        timeout: Duration,
        mut report: impl FnMut(ApplyEvent<'_>) + Send,
    ) -> Result<()> {
        self.storage().placement.check().await?;
        self.storage()
            .reconciler
            .apply(&self.storage().declared_or_shared().await?, timeout, &mut report)
            .await?;
        self.storage().placement.apply().await?;
        let schedules = self.workflows().planned_schedules().await?;
        self.workflows().declare_manifest().await?;
        if !schedules.is_empty() {
            self.storage().register_environment().await;
        }
        schedules
            .iter()
            .filter(|item| item.is_pending())
            .for_each(|item| report(ApplyEvent::Created(item)));
        Ok(())
    }

    /// Removes [undeclared](crate::schema::State::Undeclared) items of an earlier [`plan`](Self::plan), with
    /// their documents, and returns those that it removed. It touches nothing else, but stops
    /// missing undeclared storage that is gone.
    pub async fn prune(&self, to_remove: &[Item]) -> Result<Vec<Item>> {
        let declared = self.storage().declared_or_shared().await?;
        let mut removed = self.storage().reconciler.prune(&declared, to_remove).await?;
        for item in self.workflows().planned_schedules().await? {
            if let (Resource::Schedule { name }, State::Undeclared) = (&item.resource, item.state)
                && to_remove.contains(&item)
            {
                self.workflows().schedule(name).remove().await?;
                removed.push(item);
            }
        }
        Ok(removed)
    }

    /// How the reconciler last found this service's storage, and how its budget has been spent. Unlike
    /// [`status`](Self::status) it makes no management call, and so suits a monitor.
    pub async fn storage_report(&self) -> Result<StorageReport> {
        self.storage().report().await
    }

    /// The budget that this service's storage is looked after under, and who shares it.
    pub async fn budget(&self) -> Result<(Budget, BudgetScope)> {
        Ok((self.storage().cluster.budget.clone(), self.storage().reconciler.budget_scope().await?))
    }

    /// This service's environments other than `main`, whichever one this store was opened on.
    pub async fn environments(&self) -> Result<Vec<EnvironmentStatus>> {
        self.storage().environments().await
    }

    /// Removes an environment with all its documents and locks. It refuses `main`.
    pub async fn drop_environment(&self, name: &Environment, on_in_use: OnInUse) -> Result<()> {
        self.storage().drop_environment(name, on_in_use).await
    }
}
