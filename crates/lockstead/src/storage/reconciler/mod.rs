//! The reconciler: one task for each service, which makes declared storage exist and keeps it so.
//!
//! It learns what is ready from the service's ledger, which costs no management call. When something
//! is not, it waits for the turn that all processes share, and runs a round (`round.rs`): it observes
//! the store (`observe.rs`), decides (`decide.rs`), and takes the steps that the budget allows (`execute.rs`).

mod commands;
mod control_loop;
mod decide;
mod execute;
mod observe;
mod round;

use std::{
    collections::BTreeMap,
    sync::{Arc, Once},
};

use lockstead_core::{
    CollectionName, Error, Namespace, Result, ServiceName,
    seam::{RecordWrite, Version},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub use self::commands::ApplyEvent;
use self::round::InProgress;
use super::{
    Cluster, Readiness, Wanted,
    environment::EnvironmentHeartbeat,
    ledger::{LEDGER_KEY, Ledger, Need, needs},
    manifest::Provision,
};
use crate::context::{Context, Records, durable_write, random_id};

/// What callers ask about: declared against present.
#[derive(Default)]
struct Status {
    ledger: Ledger,
    refused: BTreeMap<CollectionName, Error>,
    /// Why the last pass failed. A transient error is here only if the store did not answer at all.
    last_error: Option<Error>,
}

pub(crate) struct Reconciler {
    /// Tells this process from others in the ledger.
    id: u64,
    name: ServiceName,
    context: Context,
    cluster: Arc<Cluster>,
    provision: Provision,
    heartbeat: Arc<EnvironmentHeartbeat>,
    in_progress: tokio::sync::Mutex<InProgress>,
    wanted: Mutex<Vec<Wanted>>,
    status: watch::Sender<Status>,
    changed: Notify,
    started: Once,
}

impl Reconciler {
    pub(super) fn new(
        name: &ServiceName,
        context: &Context,
        cluster: &Arc<Cluster>,
        provision: Provision,
        heartbeat: &Arc<EnvironmentHeartbeat>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id: random_id(),
            name: name.clone(),
            // Its callers check the placement, and a placement's note may need the storage first.
            context: Context { backend: cluster.backend.clone(), ..context.clone() },
            cluster: Arc::clone(cluster),
            provision,
            heartbeat: Arc::clone(heartbeat),
            in_progress: tokio::sync::Mutex::default(),
            wanted: Mutex::default(),
            status: watch::Sender::default(),
            changed: Notify::new(),
            started: Once::new(),
        })
    }

    fn namespace(&self) -> &Namespace {
        &self.context.namespace
    }

    fn records(&self) -> Records<'_> {
        self.context.records()
    }

    /// Starts to look after some collections, if it is not doing so already.
    pub(crate) fn want(self: &Arc<Self>, some: &[Wanted]) {
        let mut wanted = self.wanted.lock();
        let mut is_new = false;
        for one in some {
            // An older handle must not narrow what has been declared since.
            let earlier = wanted.iter().find(|earlier| earlier.spec.name == one.spec.name);
            let one = earlier.and_then(|earlier| earlier.with(one)).unwrap_or_else(|| one.clone());
            if !wanted.contains(&one) {
                wanted.retain(|earlier| earlier.spec.name != one.spec.name);
                wanted.push(one);
                is_new = true;
            }
        }
        // A caller that comes after a failed pass gets a fresh attempt, not the old error.
        let has_failed =
            !is_new && self.status.borrow().last_error.as_ref().is_some_and(Error::is_transient);
        if is_new || has_failed {
            self.status.send_modify(|status| {
                status.last_error = None;
                status.refused.clear();
            });
            self.changed.notify_one();
        }
        if is_new {
            self.started.call_once(|| {
                // Taken here, so that a shutdown that comes before the first pass waits for it too.
                let pending = self.context.dependent();
                self.context.spawn_until_closed("reconciler", Arc::clone(self).run(pending));
            });
        }
    }

    /// Stops looking after some collections, whose names are in order.
    pub(super) fn forget(&self, names: &[CollectionName]) {
        if !names.is_empty() {
            self.wanted.lock().retain(|one| names.binary_search(&one.spec.name).is_err());
        }
    }

    /// What some collections need by now, since a later declaration may have added to them.
    fn current_needs(&self, some: &[Wanted]) -> Result<Vec<Need>> {
        let wanted = self.wanted.lock();
        let current = |one: &Wanted| {
            wanted.iter().find(|kept| kept.spec.name == one.spec.name).unwrap_or(one).clone()
        };
        needs(&some.iter().map(current).collect::<Vec<_>>(), false)
    }

    fn readiness_of(status: &Status, needs: &[Need]) -> Readiness {
        let refusal = needs.iter().find_map(|need| status.refused.get(&need.source));
        match (
            status.ledger.readiness(needs),
            refusal.or(status.last_error.as_ref().filter(|error| !error.is_transient())),
        ) {
            (Readiness::Reconciling, Some(error)) => Readiness::Failed(error.clone()),
            (readiness, _) => readiness,
        }
    }

    pub(crate) fn readiness(self: &Arc<Self>, some: &[Wanted]) -> Readiness {
        self.want(some);
        let needs = self.context.check_open().and_then(|()| self.current_needs(some));
        needs.map_or_else(Readiness::Failed, |needs| {
            Self::readiness_of(&self.status.borrow(), &needs)
        })
    }

    /// Waits until some collections are ready or have failed. Unless `waits_out_outages`, a store that does
    /// not answer ends the wait too.
    pub(crate) async fn ready(
        self: &Arc<Self>,
        some: &[Wanted],
        waits_out_outages: bool,
    ) -> Result<()> {
        self.want(some);
        let mut status = self.status.subscribe();
        loop {
            self.context.check_open()?;
            status.mark_unchanged();
            let needs = self.current_needs(some)?;
            let verdict = {
                let status = status.borrow();
                match Self::readiness_of(&status, &needs) {
                    Readiness::Ready => Some(Ok(())),
                    Readiness::Failed(error) => Some(Err(error)),
                    Readiness::Reconciling => {
                        status.last_error.clone().filter(|_| !waits_out_outages).map(Err)
                    }
                }
            };
            if let Some(verdict) = verdict {
                return verdict;
            }
            tokio::select! {
                biased;
                _ = status.changed() => {}
                () = self.context.closed.cancelled() => return Err(Error::shut_down()),
                error = self.context.tasks().failure() => return Err(error),
            }
        }
    }

    pub(super) async fn read_ledger(&self) -> Result<(Option<Version>, Ledger)> {
        let (version, ledger) = self.records().versioned::<Ledger>(LEDGER_KEY).await?;
        self.status.send_modify(|status| {
            status.ledger = ledger.clone();
            status.last_error = None;
        });
        Ok((version, ledger))
    }

    /// A conflict means that another budget's turn got in between; the next pass makes up for it.
    async fn write_ledger(&self, over: Option<Version>, ledger: &Ledger) -> Result<()> {
        let notify = vec![LEDGER_KEY.to_owned()];
        let write = RecordWrite { notify, ..durable_write(LEDGER_KEY, over, ledger) };
        self.records().write(write).await.map(drop)
    }

    /// Whether the ledger has this physical collection as ready.
    pub(crate) async fn knows_of(&self, source: &CollectionName) -> Result<bool> {
        Ok(self.read_ledger().await?.1.ready.contains(source.as_str()))
    }

    /// Whether the ledger, as last read, has this physical collection as one that can only be read.
    pub(crate) fn knows_as_read_only(&self, source: &CollectionName) -> bool {
        self.status.borrow().ledger.read_only.contains_key(source)
    }

    /// Why the latest attempt at some collections failed, if it did and will be repeated.
    pub(crate) fn setback(&self, some: &[Wanted]) -> Option<String> {
        let needs = self.current_needs(some).ok()?;
        self.status.borrow().ledger.setback(&needs).map(str::to_owned)
    }

    pub(crate) async fn budget_scope(&self) -> Result<super::BudgetScope> {
        Ok(self.cluster.control(self.namespace()).await?.scope)
    }
}
