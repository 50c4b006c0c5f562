//! Writing documents, so that plain and transactional writes do not damage each other.
//!
//! A transaction stages each write with a CAS check, commits, and then overwrites the documents
//! whatever has happened to them since. So a plain write names the CAS of a state that is not
//! staged, and staging changes the CAS. [Creating](crate::create) takes more care. Only a batch or a
//! fenced write goes by transaction, which could overwrite another program's plain write.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use couchbase::options::kv_options::ReplaceOptions;
use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{
    Body, Error, Namespace, Result, Revision,
    seam::{Change, Commit, Expect, GroupOutcome},
    value,
};
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    CouchbaseBackend, keys,
    kv::{self, JSON_FLAGS, Kv, Stored},
    place::Place,
    query::Statement,
    transaction::{Setback, Transaction},
};

/// The most that Couchbase lets a transaction write to one document.
const MAX_STAGED_BYTES: usize = 10_000_000;

/// A statement takes no more documents once it has this much, to stay within a request's limit.
const STATEMENT_BYTES: usize = 4 << 20;

/// How many key-value operations one call has in flight.
pub(crate) const IN_FLIGHT: usize = 64;

/// How long to go on losing races before giving up.
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a plain write waits for a transaction on its document. One that takes longer may have
/// lost its node, and only another transaction can get past that.
const STAGING_PATIENCE: Duration = Duration::from_secs(1);

/// The revision of a write that was overwritten before it could be read back. No document has it.
const SUPERSEDED: Revision = Revision(0);

/// A write to a document that was found in a certain state.
pub(crate) struct Write<'a> {
    pub kv: Kv,
    pub id: String,
    pub found: Option<Revision>,
    pub body: Option<&'a Body>,
}

/// Pauses between the attempts at a write, longer each time and never in step with a rival's.
pub(crate) struct Attempts {
    began: Instant,
    pause: Duration,
}

impl Attempts {
    pub(crate) fn new() -> Self {
        Self { began: Instant::now(), pause: Duration::from_millis(2) }
    }

    /// Waits until the next attempt is due, if the setback allows one.
    pub(crate) async fn after(&mut self, setback: Setback) -> Result<()> {
        match setback {
            Setback::Retry(_) if self.began.elapsed() < RETRY_TIMEOUT => {
                tokio::time::sleep(self.pause.mul_f64(rand::random())).await;
                self.pause = (self.pause * 2).min(Duration::from_millis(250));
                Ok(())
            }
            Setback::Retry(error) => {
                Err(Error::unavailable(format!("{error}; nothing was written")))
            }
            setback => Err(setback.into()),
        }
    }
}

pub(crate) fn lost_race() -> Setback {
    Setback::Retry(Error::unavailable("Couchbase: other writers kept changing the documents"))
}

fn check_size(body: &Body) -> Result<()> {
    if body.as_str().len() <= MAX_STAGED_BYTES {
        return Ok(());
    }
    Err(Error::invalid(
        "the document is over Couchbase's limit of 10 MB for a transaction; split it",
    ))
}

/// Runs calls a few at a time, and returns their results in order.
pub(crate) async fn each<T, F: Future<Output = Result<T>>>(calls: Vec<F>) -> Result<Vec<T>> {
    stream::iter(calls).buffered(IN_FLIGHT).try_collect().await
}

impl CouchbaseBackend {
    pub(crate) async fn commit_changes(
        &self,
        namespace: &Namespace,
        commit: &Commit,
    ) -> Result<Vec<Option<Revision>>> {
        let mut attempts = Attempts::new();
        loop {
            match self.attempt(namespace, commit, attempts.began.elapsed()).await {
                Ok(revisions) => return Ok(revisions),
                Err(setback) => attempts.after(setback).await?,
            }
        }
    }

    /// Tries several commits as one transaction. Those that are better off alone are declined.
    pub(crate) async fn commit_group(
        &self,
        namespace: &Namespace,
        commits: &[Arc<Commit>],
    ) -> Result<GroupOutcome> {
        let is_plain = |commit: &Commit| commit.fences.is_empty() && commit.changes.len() == 1;
        let plain: Vec<_> = (0..commits.len()).filter(|place| is_plain(&commits[*place])).collect();
        if !plain.is_empty() {
            return Ok(GroupOutcome::Declined(plain));
        }
        match self.attempt(namespace, &Commit::merge(commits), Duration::ZERO).await {
            Err(Setback::Retry(_)) => Ok(GroupOutcome::Declined(Vec::new())),
            result => GroupOutcome::of_merged(result.map_err(Error::from)),
        }
    }

    async fn attempt(
        &self,
        namespace: &Namespace,
        commit: &Commit,
        waited: Duration,
    ) -> Result<Vec<Option<Revision>>, Setback> {
        // Given up between attempts, so that a commit that has to wait holds up no other.
        let _turns = self.fence_turns.take(&commit.fences).await;
        let records = self.layout.records(namespace);
        let mut fences = Vec::new();
        // A deposed holder must hear that it is, whatever else is wrong with its write.
        for fence in commit.fences.iter().map(|fence| keys::fitted(fence)) {
            let kv = self.open(&records).await?.ok_or_else(Commit::fence_refused)?;
            kv.read(&fence).await?.ok_or_else(Commit::fence_refused)?;
            if !fences.contains(&fence) {
                fences.push(fence);
            }
        }
        let mut collections = BTreeMap::new();
        for Change { collection, .. } in &commit.changes {
            if !collections.contains_key(collection) {
                let place = self.layout.place(namespace, collection);
                collections
                    .insert(collection, self.open(&place).await?.ok_or_else(|| place.missing())?);
            }
        }
        let finds =
            commit.changes.iter().map(|change| self.find(&collections[&change.collection], change));
        let found: Vec<_> = each(finds.collect())
            .await?
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(|| Setback::Retry(kv::locked()))?;
        let (writes, staged): (Vec<_>, Vec<_>) = found.into_iter().unzip();

        if let ([write], []) = (&*writes, &*fences) {
            let written = match (write.body, write.found) {
                _ if staged == [true] => None,
                (Some(body), None) => {
                    self.create_plainly(&write.kv, &write.id, body.as_str()).await?.map(Some)
                }
                _ => Some(write.plainly().await?),
            };
            match written {
                Some(revision) => return Ok(vec![revision]),
                None if waited < STAGING_PATIENCE => return Err(lost_race()),
                None => {}
            }
        }
        writes.iter().filter_map(|write| write.body).try_for_each(check_size)?;
        self.transact(&records, &fences, &writes).await?;
        Ok(each(writes.iter().map(Write::finish).collect()).await?)
    }

    /// Checks a change against its document, and says whether that is staged. It gives `None` while
    /// the document is locked, which hides whether it has changed.
    async fn find<'a>(&self, kv: &Kv, change: &'a Change) -> Result<Option<(Write<'a>, bool)>> {
        let id = keys::id(kv.place(), &change.key);
        let stored = self.read_committed(kv, &id).await?;
        let found = stored.as_ref().map(Stored::revision);
        match (&stored, change.expect) {
            (Some(_), Expect::Absent) => return Err(change.already_exists()),
            (Some(stored), _) if stored.is_locked() => return Ok(None),
            (Some(stored), Expect::Revision(expected)) if stored.is_at(expected) => {}
            _ => change.check(found)?,
        }
        if found.is_none() && change.body.is_some() {
            self.note_spelling(kv.place(), &id, &change.key).await?;
        }
        let is_staged = stored.is_some_and(|stored| stored.is_staged);
        Ok(Some((Write { kv: kv.clone(), id, found, body: change.body.as_ref() }, is_staged)))
    }

    /// Applies writes together, if their documents are still as found and the fences still exist.
    pub(crate) async fn transact(
        &self,
        records: &Place,
        fences: &[String],
        writes: &[Write<'_>],
    ) -> Result<(), Setback> {
        let transaction = Transaction::begin(&self.rest, records).await?;
        let prepared = async {
            self.prepare(&transaction, records, fences, writes).await?;
            Ok(self.announce(records, writes).await?)
        };
        match prepared.await {
            Ok(announced) => {
                let committed = transaction.commit().await;
                if !matches!(&committed, Err(Setback::Final(error)) if error.is_in_doubt()) {
                    announced.close(committed.is_ok()).await;
                }
                committed
            }
            Err(setback) => {
                transaction.roll_back().await;
                Err(setback)
            }
        }
    }

    async fn prepare(
        &self,
        transaction: &Transaction<'_>,
        records: &Place,
        fences: &[String],
        writes: &[Write<'_>],
    ) -> Result<(), Setback> {
        for statement in statements(writes)? {
            transaction.run(statement).await?;
        }
        // The statements read each document afresh, and `COMMIT` requires what they saw. A revision
        // never recurs, so if it is still the one that was checked, that is the one they saw.
        let now =
            each(writes.iter().map(|write| self.read_committed(&write.kv, &write.id)).collect())
                .await?;
        if writes
            .iter()
            .zip(now)
            .any(|(write, now)| write.found != now.as_ref().map(Stored::revision))
        {
            return Err(lost_race());
        }
        if !fences.is_empty() {
            // Only a change conflicts with the record's deletion; a read would not.
            let update = Statement::new(format!(
                "UPDATE {records} AS d USE KEYS $keys SET d.`used` = $used"
            ));
            let update = update.with("$keys", fences).with("$used", rand::random::<u32>());
            if transaction.run(update).await?.metrics["mutationCount"] != fences.len() {
                return Err(Commit::fence_refused().into());
            }
        }
        Ok(())
    }
}

/// The fewest statements of modest size that make the writes.
fn statements(writes: &[Write<'_>]) -> Result<Vec<Statement>> {
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    writes.iter().for_each(|write| by_place.entry(write.kv.place()).or_default().push(write));
    let mut statements = Vec::new();
    for (place, writes) in by_place {
        let doomed = writes.iter().filter(|write| write.body.is_none() && write.found.is_some());
        let doomed: Vec<_> = doomed.map(|write| write.id.as_str()).collect();
        if !doomed.is_empty() {
            statements.push(
                Statement::new(format!("DELETE FROM {place} USE KEYS $keys")).with("$keys", doomed),
            );
        }
        let mut puts = writes.iter().filter_map(|write| Some((&write.id, write.body?))).peekable();
        while puts.peek().is_some() {
            let mut statement = Statement::default();
            let mut rows = Vec::new();
            let mut bytes = 0;
            while let Some((id, body)) = puts.next_if(|_| bytes < STATEMENT_BYTES) {
                bytes += body.as_str().len();
                rows.push(format!(
                    "VALUES ({}, {})",
                    statement.bind(id.as_str()),
                    statement.bind(body.json()?.clone())
                ));
            }
            statement.text = format!("UPSERT INTO {place} (KEY, VALUE) {}", rows.join(", "));
            statements.push(statement);
        }
    }
    Ok(statements)
}

impl Write<'_> {
    async fn plainly(&self) -> Result<Option<Revision>, Setback> {
        // Only the revision of a document that is not staged is a bare CAS.
        let found =
            self.found.map(|found| u64::try_from(found.0)).transpose().map_err(|_| lost_race())?;
        let revision = match (self.body, found) {
            (Some(body), found) => {
                Some(self.kv.put(&self.id, found, body.as_str()).await?.ok_or_else(lost_race)?)
            }
            (None, Some(cas)) if !self.kv.remove(&self.id, cas).await? => return Err(lost_race()),
            (None, _) => None,
        };
        Ok(revision.map(|cas| Revision(cas.into())))
    }

    /// Learns the revision of a committed write, which a transaction does not report.
    ///
    /// The query service sorts fields and writes `1.0` as `1`, so the text is then put back as it
    /// was given. That need not be durable: losing it leaves an equal document.
    pub(crate) async fn finish(&self) -> Result<Option<Revision>> {
        let Some(body) = self.body else { return Ok(None) };
        let Ok(Some(now @ Stored { is_staged: false, .. })) = self.kv.read(&self.id).await else {
            return Ok(Some(SUPERSEDED));
        };
        if now.bytes == body.as_str().as_bytes() {
            return Ok(Some(now.revision()));
        }
        let stored: Value = serde_json::from_slice(&now.bytes).unwrap_or_default();
        if now.is_locked() || !is_rewriting_of(&stored, body.json()?) {
            return Ok(Some(SUPERSEDED));
        }
        let options = ReplaceOptions::new().cas(now.cas).preserve_expiry(true);
        let replace =
            self.kv.sdk().replace_raw(&self.id, body.as_str().as_bytes(), JSON_FLAGS, options);
        let written = self.kv.run(true, Box::pin(replace)).await;
        Ok(Some(written.map_or(SUPERSEDED, |written| Revision(written.cas().into()))))
    }
}

/// Whether `stored` differs from `ours` only as the query service rewrites JSON. A value that merely
/// compares equal, such as a decimal, is a rival's.
fn is_rewriting_of(stored: &Value, ours: &Value) -> bool {
    match (stored, ours) {
        (Value::Object(stored), Value::Object(ours)) => {
            stored.len() == ours.len()
                && ours.iter().all(|(name, ours)| {
                    stored.get(name).is_some_and(|stored| is_rewriting_of(stored, ours))
                })
        }
        (Value::Array(stored), Value::Array(ours)) => {
            stored.len() == ours.len()
                && stored.iter().zip(ours).all(|(stored, ours)| is_rewriting_of(stored, ours))
        }
        (Value::Number(_), _) if ours.is_f64() => value::compare(stored, ours).is_eq(),
        _ => stored == ours,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_field_order_and_whole_doubles_may_differ_in_our_own_write() {
        let ours = json!({"z": [1.0, -0.0, {"b": 0.5, "a": null}], "n": 1});
        assert!(is_rewriting_of(&json!({"n": 1, "z": [1, 0, {"a": null, "b": 0.5}]}), &ours));
        for (rival, ours) in [
            (json!({"$numberDecimal": "1.00"}), json!(1)),
            (json!({"$numberLong": "1"}), json!(1.0)),
            (json!(1), json!({"$numberLong": "1"})),
            (json!(1.0), json!(1)),
            (json!(9_007_199_254_740_993_i64), json!(9_007_199_254_740_992.0)),
            (json!([1, 2]), json!([1])),
            (json!({"a": 1, "b": 2}), json!({"a": 1})),
        ] {
            assert!(!is_rewriting_of(&json!({ "n": rival }), &json!({ "n": ours })), "{rival}");
        }
    }
}
