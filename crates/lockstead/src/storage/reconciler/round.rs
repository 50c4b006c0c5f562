//! What the reconciler does in its turn: observe, decide, execute, and again while that gets somewhere.

use std::collections::{BTreeMap, BTreeSet};

use lockstead_core::{
    CollectionName, Error, Result,
    seam::{NamespaceState, Step},
};

use super::{
    Reconciler,
    decide::{BuildHistory, StepGroup, StorageView},
    execute::Running,
    observe::Coverage,
};
use crate::storage::{
    Item, Resource, State, Wanted,
    cluster::Builds,
    ledger::{Ledger, Need, label, needs},
    plan::{Action, plan},
};

/// Enough for a namespace, a collection, its indexes and their build, with a look after each.
const MAX_LOOKS: usize = 6;

/// What a reconciler keeps from one turn to the next.
#[derive(Default)]
pub(super) struct InProgress {
    pub history: BuildHistory,
    /// The steps that the server is still working on.
    pub running: Vec<Running>,
}

/// Why a round is run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Trigger {
    /// Something is needed and not ready.
    Need,
    /// Everything was ready, and may no longer be.
    Check,
    /// Somebody has asked: try failures again, make public views as declared, and see to the user.
    Apply,
}

/// How a round left things.
#[derive(Default)]
pub(super) struct RoundReport {
    /// The last look at each collection that was looked at.
    pub items: Vec<Item>,
    pub created: Vec<Item>,
    /// The public views that were declared elsewhere, and stay although the declaration has none.
    pub kept_views: Vec<Item>,
    /// The messages of the failures that this round recorded.
    pub given_up: Vec<String>,
    /// The collections that this store or these credentials cannot provide.
    pub refused: BTreeMap<CollectionName, Error>,
}

/// One round that is under way.
pub(super) struct Round<'a> {
    pub reconciler: &'a Reconciler,
    trigger: Trigger,
    /// What is still to be looked at.
    wanted: Vec<Wanted>,
    pub builds: &'a mut Builds,
    pub in_progress: &'a mut InProgress,
    pub ledger: Ledger,
    /// Whether the namespace is known to exist, so that it can take the ledger.
    can_record: bool,
    /// The groups of steps that have been taken, none of which is taken twice in a round.
    pub taken: Vec<Vec<Step>>,
    pub report: RoundReport,
}

impl Reconciler {
    #[tracing::instrument(level = "debug", skip_all, fields(service = %self.name, ?trigger))]
    pub(super) async fn round(
        &self,
        wanted: &[Wanted],
        trigger: Trigger,
        builds: &mut Builds,
    ) -> Result<RoundReport> {
        let mut in_progress = self.in_progress.lock().await;
        let (version, before) = self.read_ledger().await?;
        let mut round = Round {
            reconciler: self,
            trigger,
            wanted: wanted.to_vec(),
            builds,
            in_progress: &mut in_progress,
            ledger: before.clone(),
            can_record: version.is_some(),
            taken: Vec::new(),
            report: RoundReport::default(),
        };
        let ran = round.run().await;
        // What was learnt is recorded even if the round failed.
        if round.can_record && round.ledger != before {
            self.write_ledger(version, &round.ledger).await?;
            if version.is_none() || trigger == Trigger::Apply {
                self.heartbeat.register().await;
            }
        }
        ran.map(|()| round.report)
    }
}

impl Round<'_> {
    async fn run(&mut self) -> Result<()> {
        for look in 0..MAX_LOOKS {
            let is_first = look == 0;
            if !is_first || self.trigger == Trigger::Need {
                self.narrow_to_open()?;
            }
            if self.wanted.is_empty() && !self.wants_user() {
                break;
            }
            let view = self.observe(is_first).await?;
            let groups = self.decide(&view);
            let has_acted = self.execute(&view, groups).await?;
            self.report.add_look(view);
            if !has_acted {
                break;
            }
        }
        Ok(())
    }

    fn wants_user(&self) -> bool {
        self.trigger == Trigger::Apply && self.reconciler.provision.password_env.is_some()
    }

    /// Leaves out the collections that are ready, have failed or were refused.
    fn narrow_to_open(&mut self) -> Result<()> {
        let all = needs(&self.wanted, false)?;
        let open: BTreeSet<_> = self.ledger.open(&all).map(|need| &need.source).collect();
        self.wanted.retain(|one| {
            open.contains(&one.spec.source) && !self.report.refused.contains_key(&one.spec.source)
        });
        Ok(())
    }

    /// Looks at the store, and brings the ledger and the count of builds up to date.
    async fn observe(&mut self, is_first: bool) -> Result<StorageView> {
        let reconciler = self.reconciler;
        // Collected first, so that the look shows what they did.
        let finished: Vec<_> =
            self.in_progress.running.extract_if(.., |one| one.is_finished()).collect();
        let actual = reconciler.observe(&self.wanted, Coverage::Wanted, self.wants_user()).await?;
        let mut items = plan(&reconciler.provision, &self.wanted, &actual)?;
        let needs = needs(&self.wanted, actual.capabilities.narrows_indexes)?;
        self.can_record |= actual.storage.namespace == NamespaceState::Ready;
        let is_apply = self.trigger == Trigger::Apply;
        if is_apply && is_first {
            self.report.kept_views =
                items.iter().filter(|item| is_kept_view(item)).cloned().collect();
        }
        items.retain(|item| {
            item.state != State::Undeclared
                && (is_apply || !is_superseded(item, &needs, &self.ledger))
        });
        let view = StorageView {
            service: reconciler.name.clone(),
            items,
            needs,
            budget: reconciler.cluster.budget.clone(),
            now: reconciler.context.timer.now(),
            wall: reconciler.context.timer.wall(),
        };
        for mut running in finished {
            let result = running.result().await;
            self.conclude(&running.group, result, &view)?;
        }
        view.record(&mut self.ledger, reconciler.id);
        self.count_builds(&view);
        if is_first {
            self.report.refused = reconciler.check_supported(&view.items, self.trigger).await?;
        }
        Ok(view)
    }

    fn count_builds(&mut self, view: &StorageView) {
        // A build can be ready before its call returns, and then no later round would free it.
        let pending: BTreeSet<_> =
            view.items.iter().filter(|item| item.is_pending()).map(label).collect();
        let started = self.in_progress.running.iter().flat_map(|one| one.group.builds.clone());
        let in_flight: BTreeSet<_> =
            view.builds().chain(started.filter(|build| pending.contains(build))).collect();
        for Need { label, .. } in &view.needs {
            self.builds.set(self.reconciler.namespace(), label, in_flight.contains(label));
        }
    }

    fn decide(&mut self, view: &StorageView) -> Vec<StepGroup> {
        let heals_before = self.ledger.heals.clone();
        let (groups, given_up) = view.decide(&mut self.ledger, &mut self.in_progress.history);
        self.report.given_up.extend(given_up);
        for (id, heals) in &self.ledger.heals {
            if heals_before.get(id) != Some(heals) {
                let index = id.as_str();
                tracing::info!(service = %view.service, index, heals, "a failed or stuck index is started again");
            }
        }
        groups
    }
}

impl RoundReport {
    /// Replaces what earlier looks said about the same items.
    fn add_look(&mut self, view: StorageView) {
        self.items.retain(|earlier| {
            earlier.resource.collection().is_some()
                && view.needs.iter().all(|need| need.label != label(earlier))
        });
        self.items.extend(view.items);
    }
}

fn is_kept_view(item: &Item) -> bool {
    item.state == State::Undeclared && matches!(item.resource, Resource::PublicView { .. })
}

/// Whether a view has been published before and replaced since, as by a newer version.
fn is_superseded(item: &Item, needs: &[Need], ledger: &Ledger) -> bool {
    matches!(item.action, Some(Action::Publish { over: Some(_), .. }))
        && needs.iter().any(|need| need.label == label(item) && ledger.ready.contains(&need.id))
}
