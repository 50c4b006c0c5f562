//! Removing runs, when asked to or when their time is up.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use lockstead_core::{Error, ErrorKind, Result};

use super::{
    engine::Engine,
    history::{history_key, time_of_failure},
    lifecycle::Snapshot,
    records::{
        Definition, ENDED_KEYS, Ended, RunPlan, RunRecord, ended_key, parse_state_key, results_key,
        run_key,
    },
};
use crate::{
    context::{Format, decode, millis},
    lease::{LeaseId, RUN_STATE_KEYS},
};

/// Which runs a clean-up removes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cleaning {
    /// All whose time is up.
    AsAsked,
    /// The same, but it spares recent failures, which nobody may have seen yet.
    Routine,
}

/// How long routine clean-ups leave a run that has failed or is parked, however short its `keep`.
const FAILURES_KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

impl Engine {
    /// Removes a run that has ended or whose definition is damaged, with its results.
    pub(super) async fn remove(self: &Arc<Self>, id: &str) -> Result<()> {
        let snapshot = match self.require(id, true).await {
            Err(error) if error.kind() == ErrorKind::Incompatible => {
                return self.remove_damaged(id).await;
            }
            plan => self
                .snapshot_without_pages(id, plan?, true)
                .await
                .map_err(|e| e.context("cancel it first"))?,
        };
        let Snapshot { plan, state, record } = snapshot;
        let Definition { root, live, ref graph, .. } = plan.definition;
        if state.ended.is_none() {
            let fault = format!("the run {id:?} is still running; cancel it first");
            return Err(Error::new(ErrorKind::Conflict, fault));
        }
        if record.is_some() {
            self.archive(&plan, &state).await?;
        }
        let ended = Ended {
            format: Format,
            id: id.to_owned(),
            root,
            live,
            history: Some(history_key(&state, live)),
        };
        self.purge(&ended_key(state.expires(graph), live), &ended, false).await.map(drop)
    }

    /// Removes a definition that cannot be read, and what its live record leads to. If it has ended
    /// instead, its listing leads to its results when their time is up.
    async fn remove_damaged(&self, id: &str) -> Result<()> {
        self.context.records().delete(&run_key(id)).await?;
        let mut records = self.context.records().between(RUN_STATE_KEYS, 128);
        while let Some(record) = records.try_next().await? {
            let state = decode::<RunRecord>(&record).ok().filter(|state| state.id == id);
            if let Some((RunRecord { id, root, .. }, live)) =
                state.zip(parse_state_key(&record.key))
            {
                self.fences.delete_all_of(&LeaseId::Task(id.clone(), live)).await?;
                self.purge(
                    &record.key,
                    &Ended { format: Format, id, root, live, history: None },
                    false,
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Removes the runs whose time is up, and returns how many.
    pub(super) async fn clean(&self, cleaning: Cleaning) -> Result<u64> {
        let now = ended_key(millis(self.wall()) + 1, u64::MAX);
        let mut removed = 0;
        let mut expired = self.context.records().between([&now, ENDED_KEYS[1]], 128);
        while let Some(record) = expired.try_next().await? {
            let purged = async {
                let ended: Ended = decode(&record)?;
                let failed_at = ended.history.as_deref().and_then(time_of_failure);
                let is_recent = failed_at
                    .is_some_and(|at| millis(self.wall()) < at + millis(FAILURES_KEPT_FOR));
                if cleaning == Cleaning::Routine && is_recent {
                    return Ok(false);
                }
                self.purge(&record.key, &ended, true).await
            };
            match purged.await {
                Err(error) if error.kind() == ErrorKind::Incompatible => {}
                purged => removed += u64::from(purged?),
            }
        }
        self.delete_stray_requests().await?;
        self.complete_history().await?;
        Ok(removed)
    }

    /// The listing goes last, so that an interrupted removal is finished by the next clean-up.
    async fn purge(&self, listing: &str, ended: &Ended, spares_awaited: bool) -> Result<bool> {
        let plan =
            self.plan_of(&ended.id, true).await?.filter(|plan| plan.definition.root == ended.root);
        let is_removed = plan.is_some();
        if let Some(RunPlan { version, definition, .. }) = plan {
            // It has been retried, and is listed again when it ends.
            if definition.live != ended.live {
                return self.unlist(listing, ended).await.map(|()| false);
            }
            let is_awaited = match definition.parent.filter(|_| spares_awaited) {
                Some((parent, _)) => self
                    .plan_of(&parent, true)
                    .await?
                    .is_some_and(|p| p.definition.outcome.is_none()),
                None => false,
            };
            if is_awaited
                || definition.outcome.is_none()
                || !self.context.records().delete_at(&run_key(&ended.id), version).await?
            {
                return Ok(false);
            }
        }
        let [first, last] = ["/", "0"].map(|end| results_key(ended.root) + end);
        let mut results = self.context.records().between([&first, &last], 16);
        while let Some(result) = results.try_next().await? {
            self.context.records().delete(&result.key).await?;
        }
        self.unlist(listing, ended).await.map(|()| is_removed)
    }

    async fn unlist(&self, listing: &str, ended: &Ended) -> Result<()> {
        if let Some(history) = &ended.history {
            self.context.records().delete(history).await?;
        }
        self.context.records().delete(listing).await
    }
}
