//! The storage manager: one task for each store, which makes declared storage exist and keeps it so.
//!
//! Each service has a [`Keeper`]. It learns what is ready from the service's ledger, which costs no
//! management call. When something is not, it waits for the turn that all processes share, and in
//! that turn looks at the store, takes the steps that the budget allows, and updates the ledger.

mod asked;
mod budget;
mod decide;
mod keeper;
mod ledger;
mod report;
mod round;
mod survey;
mod turn;

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::Notify;

pub(crate) use self::{
    budget::BudgetTable,
    keeper::{Keeper, Wanted},
    ledger::{LEDGER_KEY, Ledger},
    turn::Cluster,
};
pub use self::{
    budget::{Budget, BudgetScope},
    ledger::Readiness,
    report::{Piece, StorageReport},
};
use crate::locked;

/// Runs a store's background work on one task, which exists only while there is any.
#[derive(Clone, Default)]
pub(crate) struct Manager(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Work that the task has yet to pick up, at most two pieces for each service; `None` while
    /// there is no task.
    arrivals: Mutex<Option<Vec<BoxFuture<'static, ()>>>>,
    arrived: Notify,
}

impl Manager {
    /// Does nothing outside a runtime, and says so.
    pub(crate) fn run(&self, work: impl Future<Output = ()> + Send + 'static) -> bool {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return false };
        let start = || {
            runtime.spawn(Arc::clone(&self.0).serve());
            Vec::new()
        };
        locked(&self.0.arrivals).get_or_insert_with(start).push(Box::pin(work));
        self.0.arrived.notify_one();
        true
    }
}

impl Shared {
    async fn serve(self: Arc<Self>) {
        let mut running = FuturesUnordered::new();
        loop {
            {
                let mut arrivals = locked(&self.arrivals);
                running.extend(arrivals.iter_mut().flat_map(std::mem::take));
                if running.is_empty() {
                    *arrivals = None;
                    return;
                }
            }
            tokio::select! {
                biased;
                _ = running.next() => {}
                () = self.arrived.notified() => {}
            }
        }
    }
}
