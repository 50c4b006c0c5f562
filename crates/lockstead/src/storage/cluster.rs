//! Taking turns at a server's management interface. One lock in the control namespace orders all
//! processes, and one record beside it carries what outlives a turn.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use lockstead_core::{
    Error, ErrorKind, Namespace, Result,
    seam::{Durability, RecordWrite},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Budget, BudgetScope};
use crate::{
    context::{Connection, Context, Format, Freshness, HandleMap, Timer, durable_write, millis},
    lease::LeaseId,
    lock::{Guard, Lock, LockSettings, LockTable},
};

const SPENDING_KEY: &str = "budget";

/// Short, because everybody waits this long for a process that dies in its turn.
const TURN_LEASE: Duration = Duration::from_secs(10);

/// A build that nobody has vouched for in this time no longer counts.
const BUILD_MEMORY: Duration = Duration::from_secs(30);

const HISTORY: Duration = Duration::from_secs(300);

/// One connection to one database server, and the budget that it is used under.
pub(crate) struct Cluster {
    pub backend: Connection,
    pub budget: Budget,
    pub locks: LockSettings,
    pub timer: Timer,
    controls: Mutex<HandleMap<Namespace, Arc<LockTable>>>,
}

/// The namespace through which a service shares its budget.
pub(super) struct Control {
    pub scope: BudgetScope,
    pub namespace: Namespace,
    /// Whether it has yet to be created, in a store where that takes management calls.
    pub is_unprepared: bool,
}

/// The budget that has been used. Times are by wall clock, which can only make a process gentler
/// or less so.
#[derive(Default, Serialize, Deserialize)]
struct Spending {
    format: Format,
    calls: Vec<u64>,
    builds: BTreeMap<String, u64>,
    /// Calls by the second, only for people to look at.
    #[serde(default)]
    history: BTreeMap<u64, u32>,
}

impl Cluster {
    pub(crate) fn new(
        backend: Connection,
        budget: Budget,
        locks: LockSettings,
        timer: Timer,
    ) -> Arc<Self> {
        Arc::new(Self { backend, budget, locks, timer, controls: Mutex::default() })
    }

    pub(crate) fn control_tables(&self) -> Vec<Arc<LockTable>> {
        self.controls.lock().values().cloned().collect()
    }

    /// The widest control namespace that these credentials reach.
    pub(super) async fn control(&self, own: &Namespace) -> Result<Control> {
        let is_costly = self.backend.capabilities().await?.needs_namespaces;
        let reach = async |scope: BudgetScope, namespace: Namespace| {
            let found =
                self.backend.records(&namespace).fetch(SPENDING_KEY, Freshness::Peek).await?;
            Ok::<_, Error>(Control {
                scope,
                is_unprepared: found.is_none() && is_costly,
                namespace,
            })
        };
        // There, even looking for a control namespace is a management call.
        let shared = (!is_costly || self.budget.is_control_required)
            .then_some((BudgetScope::Shared, &self.budget.control));
        for (scope, service) in shared.into_iter().chain([(BudgetScope::Service, &own.service)]) {
            match reach(scope, Namespace::main_of(service)).await {
                Err(error) if error.kind() == ErrorKind::Denied => {}
                control => return control,
            }
        }
        reach(BudgetScope::Environment, own.clone()).await
    }

    pub(super) async fn recent_calls(&self, control: &Control) -> Result<BTreeMap<u64, u32>> {
        let (_, spending): (_, Spending) =
            self.backend.records(&control.namespace).versioned(SPENDING_KEY).await?;
        Ok(spending.history)
    }

    pub(super) fn turn_lock(&self, control: &Control) -> Result<Lock> {
        let turn = |table: &Arc<LockTable>| {
            table.lock(LeaseId::Turn(SPENDING_KEY.into())).lease(TURN_LEASE)
        };
        let mut controls = self.controls.lock();
        if let Some(table) = controls.get(&control.namespace) {
            return Ok(turn(table));
        }
        let context =
            Context::new(self.backend.clone(), control.namespace.clone(), self.timer.clone());
        let table = LockTable::new(&context, &self.locks);
        let lock = turn(&table);
        controls.insert(context.namespace, table, |table| Arc::strong_count(table) == 1)?;
        Ok(lock)
    }

    /// Runs `work` in a turn that has been granted, and then passes the turn on.
    pub(super) async fn in_turn<T>(
        &self,
        control: &Control,
        guard: Guard,
        work: impl AsyncFnOnce(&mut Builds) -> Result<T>,
    ) -> Result<T> {
        let records = self.backend.records(&control.namespace);
        let wall = || millis(self.timer.wall());
        let (version, spending) = records.versioned::<Spending>(SPENDING_KEY).await?;
        let throttle = self.backend.connected().await?.throttle();
        let ages =
            spending.calls.iter().map(|at| Duration::from_millis(wall().saturating_sub(*at)));
        throttle.inspect(|throttle| throttle.take_over(ages));
        let mut builds = Builds { in_flight: spending.builds, wall: wall() };
        builds.in_flight.retain(|_, seen| seen.abs_diff(wall()) < millis(BUILD_MEMORY));

        let result = guard
            .protect(work(&mut builds))
            .await
            .unwrap_or_else(|lost| Err(Error::unavailable(lost.to_string())));

        let calls = throttle
            .iter()
            .flat_map(|throttle| throttle.pass_on())
            .map(|age| wall().saturating_sub(millis(age)));
        let mut history = spending.history;
        for age in throttle.iter().flat_map(|throttle| throttle.report()) {
            *history.entry(wall().saturating_sub(millis(age)) / 1000).or_default() += 1;
        }
        history.retain(|second, _| second.abs_diff(wall() / 1000) < HISTORY.as_secs());
        let spending =
            Spending { format: Format, calls: calls.collect(), builds: builds.in_flight, history };
        // Losing either write costs the next turn a little accuracy or one lease, and no more.
        let write = durable_write(SPENDING_KEY, version, &spending);
        let _ = records.write(RecordWrite { durability: Durability::Relaxed, ..write }).await;
        let _ = guard.release().await;
        result
    }
}

/// The index builds of every service that shares the budget.
pub(super) struct Builds {
    in_flight: BTreeMap<String, u64>,
    wall: u64,
}

impl Builds {
    pub(super) fn count(&self) -> usize {
        self.in_flight.len()
    }

    pub(super) fn set(&mut self, namespace: &Namespace, label: &str, is_in_flight: bool) {
        let key = format!("{namespace}: {label}");
        if is_in_flight {
            self.in_flight.insert(key, self.wall);
        } else {
            self.in_flight.remove(&key);
        }
    }
}
