//! Bulk loads: many documents to a transaction.

use std::{collections::HashSet, time::Duration};

use lockstead_core::{
    Body, CollectionName, Error, ErrorKind, Key, Namespace, Result,
    seam::{Change, Commit, Loaded, OnExisting},
};
use tokio::time::Instant;

use crate::{
    CouchbaseBackend,
    commit::{Attempts, STATEMENT_BYTES, Write, check_size, each},
    keys,
    kv::{Kv, Stored},
    place::{Place, RECORDS},
    transaction::Setback,
};

/// The most documents that a load puts in one transaction.
const LOAD_CHUNK: usize = 250;

/// A load begins no transaction after this long, since its caller has one deadline for them all.
const LOAD_TIME: Duration = Duration::from_secs(5);

impl CouchbaseBackend {
    pub(crate) async fn load_in_chunks(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let place = Place::of(namespace, collection);
        let kv = self.open(&place).await?.ok_or_else(|| place.missing())?;
        let changes: Vec<_> = on_existing.changes(collection, documents).collect();
        let mut stored = 0;
        let mut attempts = Attempts::new();
        let began = Instant::now();
        while stored < changes.len() && (stored == 0 || began.elapsed() < LOAD_TIME) {
            let chunk = chunk(&changes[stored..]);
            let loaded = match self.load_some(&kv, chunk).await {
                Err(Setback::Unsupported) => self.load_singly(namespace, chunk).await?,
                Err(setback) => match attempts.after(setback).await {
                    Ok(()) => continue,
                    Err(error) if stored == 0 => return Err(error),
                    Err(error) => return cut_short(stored, error),
                },
                Ok(loaded) => loaded,
            };
            stored += loaded.stored;
            attempts = Attempts::new();
            if loaded.refusal.is_some() {
                return Ok(Loaded { stored, refusal: loaded.refusal });
            }
        }
        Ok(Loaded { stored, refusal: None })
    }

    /// Stores, in one transaction, the changes before the first that is refused.
    async fn load_some(&self, kv: &Kv, changes: &[Change]) -> Result<Loaded, Setback> {
        let ids: Vec<_> = changes.iter().map(|change| keys::id(&change.key)).collect();
        let found = each(ids.iter().map(|id| self.read_committed(kv, id)).collect()).await?;
        let mut writes = Vec::new();
        let mut refusal = None;
        for ((change, id), stored) in changes.iter().zip(ids).zip(found) {
            let found = stored.as_ref().map(Stored::revision);
            let body = change.body.as_ref();
            refusal = change.check(found).and(body.map_or(Ok(()), check_size)).err();
            if refusal.is_some() {
                break;
            }
            writes.push(Write { kv: kv.clone(), id, found, body });
        }
        if !writes.is_empty() {
            let new = writes.iter().zip(changes).filter(|(write, _)| write.found.is_none());
            each(
                new.map(|(write, change)| self.note_spelling(kv.place(), &write.id, &change.key))
                    .collect(),
            )
            .await?;
            self.transact(&kv.place().beside(RECORDS), &[], &writes).await?;
            each(writes.iter().map(Write::finish).collect()).await?;
        }
        Ok(Loaded { stored: writes.len(), refusal })
    }

    async fn load_singly(&self, namespace: &Namespace, changes: &[Change]) -> Result<Loaded> {
        for (stored, change) in changes.iter().enumerate() {
            let commit = Commit::unfenced(vec![change.clone()]);
            match self.commit_changes(namespace, &commit).await {
                Ok(_) => {}
                Err(error) => return cut_short(stored, error),
            }
        }
        Ok(Loaded { stored: changes.len(), refusal: None })
    }
}

/// The first few changes, no two of them to one document.
fn chunk(changes: &[Change]) -> &[Change] {
    let mut seen = HashSet::new();
    let mut bytes = 0;
    let fits = |change: &&Change| {
        let has_room = bytes < STATEMENT_BYTES;
        bytes += change.body.as_ref().map_or(0, |body| body.as_str().len());
        has_room && seen.insert(change.key.as_bytes().to_vec())
    };
    &changes[..changes.iter().take(LOAD_CHUNK).take_while(fits).count()]
}

/// How a load ends on an error that speaks only of its last write.
fn cut_short(stored: usize, error: Error) -> Result<Loaded> {
    match error.kind() {
        ErrorKind::Unavailable => {
            Err(Error::outcome_unknown(error.to_string().replace("; nothing was written", "")))
        }
        ErrorKind::OutcomeUnknown => Err(error),
        _ => Ok(Loaded { stored, refusal: Some(error) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_that_fails_midway_does_not_say_that_nothing_was_written() {
        let unknown = Error::outcome_unknown("no answer");
        for error in [Error::unavailable("no answer; nothing was written"), unknown.clone()] {
            assert_eq!(cut_short(250, error).unwrap_err(), unknown);
        }
        let Loaded { stored, refusal } = cut_short(250, Error::invalid("no")).unwrap();
        assert_eq!((stored, refusal), (250, Some(Error::invalid("no"))));
    }
}
