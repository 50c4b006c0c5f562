//! Where tasks' results are kept.

use lockstead_core::{Error, Result, seam::Record};
use serde::Serialize;
use serde_json::Value;

use super::{
    Workflows,
    engine::Engine,
    graph::check_depth,
    records::{StoredResult, TaskRecord, result_key},
    transition::deposed,
};
use crate::{
    context::{Format, Freshness, decode, encode},
    lease::Fence,
};

/// The most bytes of JSON in a task's result.
pub const MAX_RESULT_BYTES: usize = 1 << 20;

/// A longer result gets a record of its own, so as not to be written again with every change.
const INLINE_BYTES: usize = 128;

#[derive(Serialize, serde::Deserialize)]
struct ResultRecord {
    format: Format,
    result: Value,
}

impl Engine {
    /// Reads a record that never changes, so that any sight of it will do.
    pub(super) async fn read_immutable(&self, key: &str) -> Result<Option<Record>> {
        match self.context.records().fetch(key, Freshness::Peek).await? {
            None => self.read(key, true).await,
            found => Ok(found),
        }
    }

    /// A task's result, wherever it is kept.
    pub(super) async fn result(&self, root: u64, slot: &TaskRecord) -> Result<Option<Value>> {
        let key = match (&slot.result, slot.settled) {
            (Some(StoredResult::Here(result)), _) => return Ok(Some(result.clone())),
            (Some(StoredResult::Apart(size)), Some(token)) => result_key(root, token, *size),
            _ => return Ok(None),
        };
        let record = self.read_immutable(&key).await?;
        let record = record.ok_or_else(|| Error::incompatible("a task's result is missing"))?;
        let result = decode(&record).map(|ResultRecord { result, .. }| Some(result));
        // Decoding many in a row must leave room for renewals.
        tokio::task::yield_now().await;
        result
    }
}

impl Workflows {
    pub(super) async fn keep(&self, attempt: &Fence, result: &Value) -> Result<StoredResult> {
        check_depth("the result", result)?;
        let size = encode(result).len();
        if size <= INLINE_BYTES {
            return Ok(StoredResult::Here(result.clone()));
        } else if size > MAX_RESULT_BYTES {
            return Err(Error::invalid(format!(
                "the result is {size} bytes of JSON, over the limit of {} MiB; keep large data in documents",
                MAX_RESULT_BYTES >> 20
            )));
        }
        let engine = self.engine();
        let (id, live) = self.attempt_of(attempt)?;
        let known = engine
            .cache()
            .runs
            .get(&live)
            .and_then(|cached| Some(cached.plan.as_ref()?.definition.root));
        let root = match known {
            Some(root) => root,
            None => engine.plan_of(id, true).await?.ok_or_else(deposed)?.definition.root,
        };
        let key = result_key(root, attempt.token(), size);
        let record = ResultRecord { format: Format, result: result.clone() };
        // A conflict is this attempt's own earlier report, which stands.
        engine.context.records().create(&key, &record).await.map(|_| StoredResult::Apart(size))
    }
}
