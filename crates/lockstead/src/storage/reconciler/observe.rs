//! Looking at the real store, and at what it would take to make it as wanted.

use futures_util::TryStreamExt;
use lockstead_core::{Namespace, Result, seam::Step};

use super::Reconciler;
use crate::{
    context::Freshness,
    storage::{
        Item, Wanted,
        ledger::needs,
        plan::{Action, Actual, VIEW_KEYS, lockable_key, plan, view_key},
    },
};

/// How much of a namespace a look covers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coverage {
    Wanted,
    Everything,
}

impl Reconciler {
    /// A fresh look at the store.
    pub(super) async fn observe(
        &self,
        wanted: &[Wanted],
        coverage: Coverage,
        with_user: bool,
    ) -> Result<Actual> {
        let backend = &self.cluster.backend;
        let namespace = self.namespace();
        let mut sources: Vec<_> = wanted.iter().map(|one| one.spec.source.clone()).collect();
        sources.sort();
        sources.dedup();
        let only = (coverage == Coverage::Wanted).then_some(&sources[..]);
        let mut actual = Actual {
            storage: backend.manage(|b| b.observe(namespace, only)).await?,
            capabilities: backend.capabilities().await?,
            ..Actual::default()
        };
        if with_user && self.provision.password_env.is_some() {
            actual.user = Some(backend.manage(|b| b.observe_user(namespace)).await?);
        }
        let mut records = Vec::new();
        for Wanted { spec, .. } in wanted.iter().filter(|one| one.declarers.any()) {
            if coverage == Coverage::Wanted {
                records
                    .extend(self.records().fetch(&view_key(&spec.name), Freshness::Latest).await?);
            }
            if spec.lockable {
                records.extend(
                    self.records().fetch(&lockable_key(&spec.source), Freshness::Latest).await?,
                );
            }
        }
        if coverage == Coverage::Everything {
            records.extend(self.records().between(VIEW_KEYS, 512).try_collect::<Vec<_>>().await?);
        }
        actual.records = records.into_iter().map(|record| (record.key.clone(), record)).collect();
        Ok(actual)
    }

    /// A fresh look at everything, with what the ledger knows about it.
    pub(crate) async fn plan(&self, wanted: &[Wanted]) -> Result<Vec<Item>> {
        let actual = self.observe(wanted, Coverage::Everything, true).await?;
        let mut items = plan(&self.provision, wanted, &actual)?;
        let needs = needs(wanted, actual.capabilities.narrows_indexes)?;
        let (_, ledger) = self.read_ledger().await?;
        ledger.annotate(&mut items, &needs, &self.cluster.budget, self.context.timer.wall());
        Ok(items)
    }

    /// The plan, and what has gone wrong under other declarations. Where no manifest says what
    /// there should be, the ledger does.
    pub(crate) async fn status(&self, wanted: &[Wanted], has_manifest: bool) -> Result<Vec<Item>> {
        let (_, before) = self.read_ledger().await?;
        let mut items = self.plan(wanted).await?;
        let mut ledger = self.status.borrow().ledger.clone();
        ledger.add_other_failures(&mut items, &needs(wanted, false)?);
        if !has_manifest {
            // One that was created during the look is not lost.
            ledger.ready.retain(|id| before.ready.contains(id));
            ledger.add_lost(&mut items);
        }
        Ok(items)
    }

    pub(crate) fn steps<'a>(
        &self,
        items: impl Iterator<Item = &'a Item>,
    ) -> Vec<(Namespace, Step)> {
        let step = |item: &Item| match &item.action {
            Some(Action::Step(step)) => Some((self.namespace().clone(), step.clone())),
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
