//! Removing runs, when asked to or when their time is up.

use std::sync::Arc;

use futures_util::TryStreamExt;
use lockstead_core::{Error, ErrorKind, Result, seam::Outcome};

use super::{
    engine::Engine,
    lifecycle::Snapshot,
    records::{
        Definition, ENDED_KEYS, Ended, LIVE_KEYS, Live, Plan, ended_key, parse_live_key,
        results_key, run_key,
    },
};
use crate::{
    lock::{LockId, delete_fences_of},
    stored::{self, Format, millis},
};

impl Engine {
    /// Removes a run that has ended or whose definition is damaged, with its results.
    pub(super) async fn remove(self: &Arc<Self>, id: &str) -> Result<()> {
        let snapshot = match self.require(id, true).await {
            Err(error) if error.kind() == ErrorKind::Incompatible => {
                return self.remove_damaged(id).await;
            }
            plan => {
                self.snapshot_of(id, plan?, true).await.map_err(|e| e.context("cancel it first"))?
            }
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
        let ended = Ended { format: Format, id: id.to_owned(), root, live };
        self.purge(&ended_key(state.expires(graph), live), &ended, false).await.map(drop)
    }

    /// Removes a definition that cannot be read, and what its live record leads to. If it has ended
    /// instead, its listing leads to its results when their time is up.
    async fn remove_damaged(&self, id: &str) -> Result<()> {
        self.delete(&run_key(id)).await?;
        let mut records = self.records(LIVE_KEYS, 128);
        while let Some(record) = records.try_next().await? {
            let state = stored::decode::<Live>(&record).ok().filter(|state| state.id == id);
            if let Some((Live { id, root, .. }, live)) = state.zip(parse_live_key(&record.key)) {
                delete_fences_of(&self.table, &LockId::Task(id.clone(), live)).await?;
                self.purge(&record.key, &Ended { format: Format, id, root, live }, false).await?;
            }
        }
        Ok(())
    }

    /// Removes the runs whose time is up, and returns how many.
    pub(super) async fn clean(&self) -> Result<u64> {
        let (now, mut removed) = (ended_key(millis(self.wall()) + 1, u64::MAX), 0);
        let mut expired = self.records([&now, ENDED_KEYS[1]], 128);
        while let Some(record) = expired.try_next().await? {
            let purged = async { self.purge(&record.key, &stored::decode(&record)?, true).await };
            match purged.await {
                Err(error) if error.kind() == ErrorKind::Incompatible => {}
                purged => removed += u64::from(purged?),
            }
        }
        Ok(removed)
    }

    /// The listing goes last, so that an interrupted removal is finished by the next clean-up.
    async fn purge(&self, listing: &str, ended: &Ended, spares_awaited: bool) -> Result<bool> {
        let plan =
            self.plan_of(&ended.id, true).await?.filter(|plan| plan.definition.root == ended.root);
        let is_removed = plan.is_some();
        if let Some(Plan { version, definition, .. }) = plan {
            // It has been retried, and is listed again when it ends.
            if definition.live != ended.live {
                return self.delete(listing).await.map(|()| false);
            }
            let is_awaited = match definition.parent.filter(|_| spares_awaited) {
                Some((parent, _)) => self
                    .plan_of(&parent, true)
                    .await?
                    .is_some_and(|p| p.definition.outcome.is_none()),
                None => false,
            };
            let (table, key) = (&self.table, run_key(&ended.id));
            if is_awaited
                || definition.outcome.is_none()
                || table
                    .backend
                    .write(|b| b.delete_record(&table.namespace, &key, Some(version)))
                    .await?
                    == Outcome::Conflict
            {
                return Ok(false);
            }
        }
        let [first, last] = ["/", "0"].map(|end| results_key(ended.root) + end);
        let mut results = self.records([&first, &last], 16);
        while let Some(result) = results.try_next().await? {
            self.delete(&result.key).await?;
        }
        self.delete(listing).await.map(|()| is_removed)
    }
}
