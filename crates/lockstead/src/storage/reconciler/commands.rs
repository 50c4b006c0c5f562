//! What somebody asks for outright: to apply, and to remove. Both look at the real store, and both
//! take their turn like everything else.

use std::{collections::BTreeSet, time::Duration};

use lockstead_core::{Error, Namespace, Result, seam::Step};

use super::{
    Reconciler,
    decide::BuildHistory,
    observe::Coverage,
    round::{RoundReport, Trigger},
};
use crate::{
    context::{Edit, Freshness, encode},
    storage::{
        CollectionSpec, Declarers, Item, Readiness, Resource, State, Wanted,
        cluster::Builds,
        ledger::{NeedId, needs},
        plan::{PublishedView, lockable_key, plan, view_key},
        shared::declaration_key,
    },
};

const POLL: Duration = Duration::from_millis(250);

/// How long a step is tried again. Others wait for the turn meanwhile.
const STEP_PATIENCE: Duration = Duration::from_secs(5);

/// What [`Service::apply`](crate::Service::apply) reports as it goes.
#[derive(Clone, Copy, Debug)]
pub enum ApplyEvent<'a> {
    /// This has been created. An index may still have to be built.
    Created(&'a Item),
    /// These are not ready yet.
    Waiting(&'a [Item]),
}

impl Reconciler {
    async fn take_turn<T>(
        &self,
        wanted: &[Wanted],
        work: impl AsyncFnOnce(&mut Builds) -> Result<T>,
    ) -> Result<T> {
        let control = self.cluster.control(self.namespace()).await?;
        if control.is_unprepared {
            self.prepare_control(&control, wanted, Trigger::Apply).await?;
        } else {
            // A wait for the turn would keep quiet about why the store is unavailable.
            self.cluster.recent_calls(&control).await?;
        }
        let guard = self.cluster.turn_lock(&control)?.acquire().await?;
        self.cluster.in_turn(&control, guard, work).await
    }

    /// Takes a step that no later round would repeat. A busy server may turn it down for a moment.
    async fn take_step(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        let began = tokio::time::Instant::now();
        loop {
            match self.cluster.backend.manage(|b| b.apply(namespace, step)).await {
                Err(error) if error.is_transient() && began.elapsed() < STEP_PATIENCE => {
                    tokio::time::sleep(POLL).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs a look that nobody waits for in a turn, so that it counts against the shared budget.
    pub(crate) async fn look_in_turn<T>(&self, look: impl Future<Output = Result<T>>) -> Result<T> {
        let control = self.cluster.control(self.namespace()).await?;
        if control.is_unprepared {
            // Looking creates no bucket.
            return look.await;
        }
        let guard = self.cluster.turn_lock(&control)?.acquire().await?;
        self.cluster.in_turn(&control, guard, async |_| look.await).await
    }

    pub(crate) async fn apply(
        &self,
        wanted: &[Wanted],
        timeout: Duration,
        mut report: impl FnMut(ApplyEvent<'_>) + Send,
    ) -> Result<()> {
        let needs = needs(wanted, false)?;
        let mut unready = Vec::<Item>::new();
        let mut last_error = None;
        let rounds = async {
            let mut wanted = wanted.to_vec();
            let mut created = Vec::<Resource>::new();
            let mut is_first = true;
            let mut warned = BTreeSet::new();
            loop {
                let round = self.take_turn(&wanted, async |builds| {
                    if is_first {
                        self.reset_failures(&wanted).await?;
                        is_first = false;
                    }
                    self.round(&wanted, Trigger::Apply, builds).await
                });
                match round.await {
                    Err(error) if error.is_transient() => last_error = Some(error.to_string()),
                    outcome => {
                        let RoundReport { items, created: fresh, kept_views, .. } = outcome?;
                        for item in fresh {
                            if !created.contains(&item.resource) {
                                report(ApplyEvent::Created(&item));
                                created.push(item.resource);
                            }
                        }
                        let service = self.name.as_str();
                        let kept = kept_views.iter().map(|view| {
                            format!(
                                "{} is not declared here, and stays public until it is pruned",
                                view.describe(service)
                            )
                        });
                        for warning in
                            items.iter().flat_map(|item| item.warnings(service)).chain(kept)
                        {
                            if warned.insert(warning.clone()) {
                                tracing::warn!("{warning}");
                            }
                        }
                        let ledger = self.read_ledger().await?.1;
                        let open: Vec<_> = ledger.open(&needs).map(|need| &need.source).collect();
                        wanted.retain(|one| open.contains(&&one.spec.source));
                        let is_open = |item: &Item| {
                            item.is_pending()
                                && item.resource.collection().is_none_or(|at| open.contains(&at))
                        };
                        unready = items.into_iter().filter(is_open).collect();
                        last_error = ledger.setback(&needs).map(str::to_owned);
                        if open.is_empty() && unready.is_empty() {
                            return match ledger.readiness(&needs) {
                                Readiness::Failed(error) => Err(error),
                                _ => Ok(()),
                            };
                        }
                        report(ApplyEvent::Waiting(&unready));
                    }
                }
                if let Some(last_error) = &last_error
                    && warned.insert(last_error.clone())
                {
                    tracing::warn!("still trying: {last_error}");
                }
                tokio::time::sleep(POLL).await;
            }
        };
        if let Ok(result) = tokio::time::timeout(timeout, rounds).await {
            return result;
        }
        let unready: Vec<_> =
            unready.iter().map(|item| item.describe(self.name.as_str())).collect();
        let unready = if unready.is_empty() { self.name.to_string() } else { unready.join(", ") };
        let last_error = last_error.map(|error| format!(" ({error})")).unwrap_or_default();
        Err(Error::unavailable(format!(
            "not ready in time: {unready}{last_error}; apply again to carry on"
        )))
    }

    /// Lets what has failed be tried again.
    async fn reset_failures(&self, wanted: &[Wanted]) -> Result<()> {
        self.in_progress.lock().await.history = BuildHistory::default();
        let (version, mut ledger) = self.read_ledger().await?;
        let before = ledger.clone();
        // By collection, so that the failure of an index that is no longer declared goes too.
        let needs = needs(wanted, false)?;
        let is_wanted =
            |id: &NeedId| needs.iter().any(|need| need.id.collection() == id.collection());
        for (id, _) in ledger.failed.extract_if(.., |id, _| is_wanted(id)) {
            ledger.heals.remove(&id);
        }
        if ledger == before { Ok(()) } else { self.write_ledger(version, &ledger).await }
    }

    /// Removes those of `to_remove` that are still there and still undeclared, and returns them.
    pub(crate) async fn prune(&self, wanted: &[Wanted], to_remove: &[Item]) -> Result<Vec<Item>> {
        let namespace = self.namespace();
        let prune = async |_: &mut Builds| {
            let actual = self.observe(wanted, Coverage::Everything, false).await?;
            let mut items = plan(&self.provision, wanted, &actual)?;
            let (version, mut ledger) = self.read_ledger().await?;
            let before = ledger.clone();
            for (id, _) in ledger.lost(&items) {
                ledger.ready.remove(&id);
            }
            items.retain(|item| {
                item.state == State::Undeclared
                    && to_remove.iter().any(|one| one.resource == item.resource)
            });
            // First, so that no process trusts the ledger about what is half gone.
            items.iter().for_each(|item| ledger.forget(&item.resource));
            if ledger != before {
                self.write_ledger(version, &ledger).await?;
            }
            let mut dropped = None;
            for item in &items {
                let step = match &item.resource {
                    Resource::Collection { collection } => {
                        for key in
                            [view_key, lockable_key, declaration_key].map(|key| key(collection))
                        {
                            self.records().delete(&key).await?;
                        }
                        Step::DropCollection(dropped.insert(collection.clone()).clone())
                    }
                    Resource::Index { collection, name, .. }
                        if dropped.as_ref() != Some(collection) =>
                    {
                        Step::DropIndex(collection.clone(), name.clone())
                    }
                    Resource::PublicView { collection, .. } => {
                        self.republish(&CollectionSpec::new(collection.clone()), Declarers::NONE)
                            .await?;
                        continue;
                    }
                    _ => continue,
                };
                self.take_step(namespace, &step).await?;
            }
            Ok(items)
        };
        self.take_turn(wanted, prune).await
    }

    /// Replaces a collection's public view, if one is published. The reconciler never does that for a
    /// view that it has published before, lest an old version bring its own back.
    pub(crate) async fn republish(&self, spec: &CollectionSpec, by: Declarers) -> Result<()> {
        let replace = |published: Option<PublishedView>| {
            let view = PublishedView::of(spec, by);
            let differs = published.is_some_and(|published| encode(&published) != encode(&view));
            Ok(if differs { Edit::Put(view) } else { Edit::Keep })
        };
        self.records().update(&view_key(&spec.name), Freshness::Linearizable, replace).await
    }

    /// Takes steps that somebody else has decided on.
    pub(crate) async fn take_steps(&self, steps: &[Step]) -> Result<()> {
        let backend = &self.cluster.backend;
        let namespace = self.namespace();
        let take = async |_: &mut Builds| {
            if backend.capabilities().await?.needs_namespaces {
                let create = Step::CreateNamespace(self.provision.settings);
                self.take_step(namespace, &create).await?;
            }
            for step in steps {
                if let Step::DropCollection(collection) | Step::DropIndex(collection, _) = step {
                    let (version, mut ledger) = self.read_ledger().await?;
                    ledger.forget(&Resource::Collection { collection: collection.clone() });
                    self.write_ledger(version, &ledger).await?;
                }
                self.take_step(namespace, step).await?;
            }
            Ok(())
        };
        Box::pin(self.take_turn(&[], take)).await
    }

    /// Removes one of this service's environments, whole, if `last_check` passes once the turn has
    /// come, which can be long after it was asked for.
    pub(crate) async fn drop_namespace(
        &self,
        namespace: &Namespace,
        last_check: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.take_turn(&[], async |_| {
            last_check.await?;
            self.take_step(namespace, &Step::DropNamespace).await
        })
        .await
    }
}
