//! What the reconciler has left in the store, for monitoring. Reading it costs no management call.

use std::collections::BTreeMap;

use lockstead_core::{Namespace, Result};
use serde::Serialize;

use super::{BudgetScope, Storage, ledger::NeedId};

/// One collection, index or view of a service, as of the reconciler's last look.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ResourceStatus {
    /// The collection, and for an index its fields.
    pub name: String,
    /// `ready`, `pending` or `failed`.
    pub state: &'static str,
    /// How many documents its build has done.
    pub done: Option<u64>,
    /// Of how many.
    pub total: Option<u64>,
    /// How often it has been dropped and started again.
    pub heals: u32,
    /// Why it failed.
    pub cause: Option<String>,
}

/// How a service's storage and budget stand.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StorageReport {
    /// What has failed, then what is under way, then what is ready.
    pub resources: Vec<ResourceStatus>,
    /// Who shares its budget.
    pub scope: BudgetScope,
    /// Where they share it.
    pub control: Namespace,
    /// The budget's limit.
    pub calls_per_second: usize,
    /// All their management calls in the last minutes, by the second since 1970. A process reports
    /// its calls at the end of its turn.
    pub calls: BTreeMap<u64, u32>,
}

impl Storage {
    pub(crate) async fn report(&self) -> Result<StorageReport> {
        let ledger = self.reconciler.read_ledger().await?.1;
        let control = self.cluster.control(self.namespace()).await?;
        let resource = |id: &NeedId, state| ResourceStatus {
            name: if id.is_view() {
                format!("{} public view", id.collection())
            } else {
                id.as_str().to_owned()
            },
            state,
            done: ledger.pending.get(id).and_then(|pending| pending.done),
            total: ledger.pending.get(id).and_then(|pending| pending.total),
            heals: ledger.heals.get(id).copied().unwrap_or(0),
            cause: ledger.failed.get(id).map(|(_, cause)| cause.clone()),
        };
        let mut resources: Vec<_> = ledger.failed.keys().map(|id| resource(id, "failed")).collect();
        resources.extend(ledger.pending.keys().map(|id| resource(id, "pending")));
        resources.extend(ledger.ready.iter().map(|id| resource(id, "ready")));
        resources.dedup();
        let calls = self.cluster.recent_calls(&control).await?;
        let calls_per_second = self.cluster.budget.calls_per_second;
        Ok(StorageReport {
            resources,
            scope: control.scope,
            control: control.namespace,
            calls_per_second,
            calls,
        })
    }
}
