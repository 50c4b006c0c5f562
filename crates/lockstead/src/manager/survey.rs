//! Looking at the real store, and at what it would take to make it as wanted.

use futures_util::TryStreamExt;
use lockstead_core::{
    Namespace, Result,
    seam::{Observed, Step},
};

use super::{Keeper, Wanted, ledger::needs};
use crate::{
    schema::{Action, Actual, Item, VIEW_KEYS, lockable_key, plan, view_key},
    stored,
};

impl Keeper {
    /// A fresh look at the store: at everything, or `only` at what is wanted.
    pub(crate) async fn survey(
        &self,
        wanted: &[Wanted],
        only: bool,
        with_user: bool,
    ) -> Result<(Vec<Item>, Observed)> {
        let (backend, namespace) = (&self.cluster.backend, &self.namespace);
        let mut sources: Vec<_> = wanted.iter().map(|one| one.spec.source.clone()).collect();
        sources.sort();
        sources.dedup();
        let storage = backend.manage(|b| b.observe(namespace, only.then_some(&sources))).await?;
        let mut actual = Actual { storage, ..Actual::default() };
        if with_user && self.provision.password_env.is_some() {
            actual.user = Some(backend.manage(|b| b.observe_user(namespace)).await?);
        }
        for Wanted { spec, .. } in wanted.iter().filter(|one| one.declarers.any()) {
            // A look at everything lists the views below.
            let view = only.then(|| view_key(&spec.name));
            for key in view.into_iter().chain(spec.lockable.then(|| lockable_key(&spec.source))) {
                let record = stored::fetch(backend, namespace, &key).await?;
                actual.records.extend(record.map(|record| (key, record)));
            }
        }
        if !only {
            let views: Vec<_> =
                stored::pages(backend, namespace, VIEW_KEYS, 512).try_concat().await?;
            actual.records.extend(views.into_iter().map(|record| (record.key.clone(), record)));
        }
        Ok((plan(&self.provision, wanted, &actual)?, actual.storage))
    }

    /// A fresh look at everything, with what the ledger knows about it.
    pub(crate) async fn status(&self, wanted: &[Wanted]) -> Result<Vec<Item>> {
        let (mut items, observed) = self.survey(wanted, false, true).await?;
        let (needs, wall) =
            (needs(wanted, observed.narrows_indexes)?, self.cluster.locks.clock.wall());
        self.read_ledger().await?.1.annotate(&mut items, &needs, &self.cluster.budget, wall);
        Ok(items)
    }

    pub(crate) fn steps<'a>(
        &self,
        items: impl Iterator<Item = &'a Item>,
    ) -> Vec<(Namespace, Step)> {
        let step = |item: &Item| match &item.action {
            Some(Action::Step(step)) => Some((self.namespace.clone(), step.clone())),
            _ => None,
        };
        items.filter_map(step).collect()
    }

    pub(crate) async fn check<'a>(&self, items: impl Iterator<Item = &'a Item>) -> Result<()> {
        let steps = self.steps(items);
        if steps.is_empty() {
            Ok(())
        } else {
            self.cluster.backend.manage(|b| b.check(&steps)).await
        }
    }
}
