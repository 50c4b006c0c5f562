//! Writing several records with few commands.
//!
//! The server takes several times longer over a statement for each record than over one statement
//! for all, and an insert costs least. But one statement says only how many records it changed, so
//! if that is not all of them, they are read back.

use std::{collections::BTreeMap, time::Duration};

use bson::{RawArrayBuf, RawDocumentBuf, raw::cstr, rawdoc};
use futures_util::future::join_all;
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Durability, Record, RecordWrite, Register, Version, WriteOutcome},
};

use crate::{
    MongoBackend, database_of, error,
    register::{self, COLLECTION},
};

/// How long a deletion of several records waits for a transaction that has one of them.
const BLOCKED_AFTER: Duration = Duration::from_millis(50);

/// The kind of command that carries a write.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Method {
    Insert,
    /// A statement for each, which fails on a duplicate key unless the record is as expected.
    Upsert,
    /// One statement for all.
    Replace,
    /// A command of its own. A change stream carries the whole record only for a plain replacement.
    ReplaceAlone(usize),
}

impl Method {
    fn of(write: &RecordWrite, place: usize) -> Self {
        match (write.expect, &write.or_within) {
            (None, None) => Self::Insert,
            (None, Some(_)) => Self::Upsert,
            (Some(_), _) if write.notify.is_empty() => Self::Replace,
            (Some(_), _) => Self::ReplaceAlone(place),
        }
    }
}

/// A write, and the version that it stores.
struct Put {
    place: usize,
    write: RecordWrite,
    version: Version,
}

impl Put {
    fn document(&self) -> RawDocumentBuf {
        register::encode(&self.write, self.version)
    }

    fn upsert(&self) -> RawDocumentBuf {
        let mut selector = rawdoc! { "_id": &*self.write.key };
        if let Some(range) = &self.write.or_within {
            selector.append(cstr!("value"), rawdoc! { "$gte": &*range.start, "$lt": &*range.end });
        }
        rawdoc! { "q": selector, "u": self.document(), "upsert": true }
    }
}

fn array<'a>(texts: impl IntoIterator<Item = &'a String>) -> RawArrayBuf {
    texts.into_iter().map(String::as_str).collect()
}

/// Matches records at their versions. Versions are random, so none has another's.
fn at_versions(records: &[(&String, Version)]) -> RawDocumentBuf {
    if let [(key, version)] = records {
        return rawdoc! { "_id": key.as_str(), "version": version.0.cast_signed() };
    }
    let keys = array(records.iter().map(|(key, _)| *key));
    let versions = RawArrayBuf::from_iter(records.iter().map(|(_, one)| one.0.cast_signed()));
    rawdoc! { "_id": { "$in": keys }, "version": { "$in": versions } }
}

fn command(method: Method, puts: &[Put]) -> RawDocumentBuf {
    let documents = || RawArrayBuf::from_iter(puts.iter().map(Put::document));
    let updates = match method {
        Method::Insert => {
            return rawdoc! { "insert": COLLECTION, "documents": documents(), "ordered": false };
        }
        Method::Upsert => puts.iter().map(Put::upsert).collect(),
        Method::Replace | Method::ReplaceAlone(_) => {
            let expected = puts.iter().filter_map(|put| Some((&put.write.key, put.write.expect?)));
            let selector = at_versions(&expected.collect::<Vec<_>>());
            RawArrayBuf::from_iter([match puts {
                [only] => rawdoc! { "q": selector, "u": only.document() },
                _ => {
                    let keys = array(puts.iter().map(|put| &put.write.key));
                    let place = rawdoc! { "$indexOfArray": [{ "$literal": keys }, "$_id"] };
                    let own = rawdoc! { "$arrayElemAt": [{ "$literal": documents() }, place] };
                    rawdoc! { "q": selector, "u": [{ "$replaceWith": own }], "multi": true }
                }
            }])
        }
    };
    rawdoc! { "update": COLLECTION, "updates": updates, "ordered": false }
}

/// Whether each of a statement's writes was applied, given how many were and which look so.
fn attribute(applied: usize, looks_applied: Vec<bool>) -> Vec<Result<bool>> {
    let is_clear = looks_applied.iter().filter(|looks| **looks).count() == applied;
    let unclear = || Error::outcome_unknown("MongoDB: the record has changed again since");
    looks_applied.into_iter().map(|looks| is_clear.then_some(looks).ok_or_else(unclear)).collect()
}

fn outcome<T>(is_applied: bool, value: T) -> WriteOutcome<T> {
    if is_applied { WriteOutcome::Applied(value) } else { WriteOutcome::Conflict }
}

impl MongoBackend {
    pub(crate) async fn put_in_batches(
        &self,
        namespace: &Namespace,
        writes: Vec<RecordWrite>,
    ) -> Vec<Result<WriteOutcome<Version>>> {
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for (place, write) in writes.into_iter().enumerate() {
            let batch = batches.entry(Method::of(&write, place)).or_default();
            batch.push(Put { place, write, version: Version(rand::random()) });
        }
        let send = async |(method, puts): (Method, Vec<Put>)| {
            let applied = self.put_batch(namespace, method, &puts).await;
            let applied = applied.unwrap_or_else(|error| vec![Err(error); puts.len()]);
            puts.into_iter().zip(applied).map(|(put, is_applied)| {
                (put.place, is_applied.map(|is_applied| outcome(is_applied, put.version)))
            })
        };
        let answers = join_all(batches.into_iter().map(send)).await;
        answers.into_iter().flatten().collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Says of each write whether it was applied.
    async fn put_batch(
        &self,
        namespace: &Namespace,
        method: Method,
        puts: &[Put],
    ) -> Result<Vec<Result<bool>>> {
        let is_relaxed = puts.iter().all(|put| put.write.durability == Durability::Relaxed);
        let durability = if is_relaxed { Durability::Relaxed } else { Durability::Durable };
        let records = self.records(namespace);
        let written = self.link.write_once(&records, command(method, puts), durability).await?;
        if is_relaxed && puts.iter().any(|put| !put.write.notify.is_empty()) {
            self.link.flush_journal_soon(database_of(&records));
        }
        if let Method::Insert | Method::Upsert = method {
            let mut applied = vec![Ok(true); puts.len()];
            for refusal in &written.write_errors {
                if let Some(refused) = applied.get_mut(refusal.index) {
                    *refused = match refusal.code {
                        error::DUPLICATE_KEY => Ok(false),
                        code => Err(error::of_code(code, &refusal.message)),
                    };
                }
            }
            return Ok(applied);
        }
        let keys = puts.iter().map(|put| put.write.key.clone()).collect();
        let is_ours = |place: usize, found: Option<&Record>| {
            found.is_some_and(|record| record.version == puts[place].version)
        };
        self.find_applied(namespace, written.counted()?, keys, is_ours).await
    }

    /// Works out which of a statement's writes were the `applied` ones.
    async fn find_applied(
        &self,
        namespace: &Namespace,
        applied: usize,
        keys: Vec<String>,
        looks_applied: impl Fn(usize, Option<&Record>) -> bool,
    ) -> Result<Vec<Result<bool>>> {
        if applied == 0 || applied == keys.len() {
            return Ok(vec![Ok(applied > 0); keys.len()]);
        }
        let found = self.peek_each(namespace, &keys).await.map_err(Error::outcome_unknown)?;
        let looks = found.iter().enumerate().map(|(place, one)| looks_applied(place, one.as_ref()));
        Ok(attribute(applied, looks.collect()))
    }

    pub(crate) async fn discard_in_one_batch(
        &self,
        namespace: &Namespace,
        records: &[(String, Version)],
    ) -> Vec<Result<WriteOutcome<()>>> {
        let discard = async {
            let expected: Vec<_> = records.iter().map(|(key, version)| (key, *version)).collect();
            let command = delete(at_versions(&expected), expected.len());
            let target = self.records(namespace);
            let written = self.link.write_once(&target, command, Durability::Relaxed).await?;
            let keys = records.iter().map(|(key, _)| key.clone()).collect();
            self.find_applied(namespace, written.counted()?, keys, |_, found| found.is_none()).await
        };
        let applied = discard.await.unwrap_or_else(|error| vec![Err(error); records.len()]);
        applied.into_iter().map(|is_applied| Ok(outcome(is_applied?, ()))).collect()
    }

    /// Says whether it deleted them all. A record that is not there may be on a later primary.
    pub(crate) async fn delete_in_one_batch(
        &self,
        namespace: &Namespace,
        keys: &[String],
    ) -> Result<bool> {
        let command = delete(rawdoc! { "_id": { "$in": array(keys) } }, keys.len());
        let target = self.records(namespace);
        let all = self.link.write_once_within(&target, command, Durability::Durable, BLOCKED_AFTER);
        Ok(all.await?.counted()? == keys.len())
    }
}

fn delete(selector: RawDocumentBuf, records: usize) -> RawDocumentBuf {
    // 0 means all, for which the server makes a costlier plan.
    let limit = i32::from(records == 1);
    rawdoc! { "delete": COLLECTION, "deletes": [{ "q": selector, "limit": limit }] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_told_apart_only_if_the_records_account_for_the_count() {
        assert_eq!(attribute(1, vec![false, true]), [Ok(false), Ok(true)]);
        let unclear = attribute(2, vec![false, true, false]);
        assert!(unclear.iter().all(|one| one.as_ref().is_err_and(Error::is_in_doubt)));
    }
}
