//! Users' documents: reading them, and bulk loads.

use std::{collections::HashSet, time::Duration};

use lockstead_core::{
    Body, CollectionName, Document, Error, ErrorKind, Key, Namespace, Result, Revision,
    seam::{Change, Commit, Documents, Explanation, Filter, Loaded, OnExisting, Rows, Scan},
    value,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    CouchbaseBackend,
    commit::{Attempts, STATEMENT_BYTES, Write, check_size, each},
    keys::{self, Reading},
    kv::{Kv, Stored},
    place::{Place, RECORDS},
    transaction::Setback,
};

/// The most documents that a load puts in one transaction.
const LOAD_CHUNK: usize = 250;

/// A load begins no transaction after this long, since its caller has one deadline for them all.
const LOAD_TIME: Duration = Duration::from_secs(5);

#[async_trait::async_trait]
impl Documents for CouchbaseBackend {
    fn has_bson_types(&self) -> bool {
        false
    }

    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        let (place, id) = (Place::of(namespace, collection), keys::id(key));
        let Some(kv) = self.open(&place).await? else { return Ok(None) };
        let Some(stored) = self.read_committed(&kv, &id).await? else { return Ok(None) };
        let document = document(self.key_of(&place, &id).await?, &stored);
        let fault = || {
            Error::incompatible(format!("document {key} in `{collection}` is not a JSON object"))
        };
        document.ok_or_else(fault).map(Some)
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        self.commit_changes(namespace, &commit).await
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let place = Place::of(namespace, collection);
        let kv = self.open(&place).await?.ok_or_else(|| place.missing())?;
        let changes: Vec<_> = on_existing.changes(collection, documents).collect();
        let (mut stored, mut attempts, began) = (0, Attempts::new(), Instant::now());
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
            (stored, attempts) = (stored + loaded.stored, Attempts::new());
            if loaded.refusal.is_some() {
                return Ok(Loaded { stored, refusal: loaded.refusal });
            }
        }
        Ok(Loaded { stored, refusal: None })
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Rows> {
        self.rows(Place::of(namespace, collection), scan).await
    }

    /// The server's conditions are wider than ours, so only the documents themselves can tell.
    async fn count(&self, _: &Namespace, _: &CollectionName, _: &Filter) -> Result<Option<u64>> {
        Ok(None)
    }

    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation> {
        self.explanation(&Place::of(namespace, collection), &scan).await
    }
}

/// The first few changes, no two of them to one document.
fn chunk(changes: &[Change]) -> &[Change] {
    let (mut seen, mut bytes) = (HashSet::new(), 0);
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

/// A stored value as a document, unless it is something else, such as a counter.
pub(crate) fn document(key: Key, stored: &Stored) -> Option<Document> {
    let mut json = serde_json::from_slice::<Value>(&stored.bytes).ok().filter(Value::is_object)?;
    // What another program wrote may have no normal form, and is then passed on as it is.
    if stored.bytes.contains(&b'$') {
        let mut normal = json.clone();
        if value::normalize(&mut normal).is_ok() && normal.is_object() {
            json = normal;
        }
    }
    Some(Document { key, revision: stored.revision(), body: Body::stored(json.to_string()) })
}

/// The id of the record that spells a key which its own id cannot.
fn spelling_id(place: &Place, id: &str) -> String {
    format!("%key/{:.32}", blake3::hash(format!("{}/{id}", place.collection).as_bytes()).to_hex())
}

impl CouchbaseBackend {
    /// Stores, in one transaction, the changes before the first that is refused.
    async fn load_some(&self, kv: &Kv, changes: &[Change]) -> Result<Loaded, Setback> {
        let ids: Vec<_> = changes.iter().map(|change| keys::id(&change.key)).collect();
        let found = each(ids.iter().map(|id| self.read_committed(kv, id)).collect()).await?;
        let (mut writes, mut refusal) = (Vec::new(), None);
        for ((change, id), stored) in changes.iter().zip(ids).zip(found) {
            let (found, body) = (stored.as_ref().map(Stored::revision), change.body.as_ref());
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
            let commit = Commit { fences: Vec::new(), changes: vec![change.clone()] };
            match self.commit_changes(namespace, &commit).await {
                Ok(_) => {}
                Err(error) => return cut_short(stored, error),
            }
        }
        Ok(Loaded { stored: changes.len(), refusal: None })
    }

    /// The key that a document was created under.
    pub(crate) async fn key_of(&self, place: &Place, id: &str) -> Result<Key> {
        let usual = match keys::read(id) {
            Reading::Exactly(key) => return Ok(key),
            Reading::Unless(key) => key,
        };
        let Some(records) = self.open(&place.beside(RECORDS)).await? else { return Ok(usual) };
        let record = records.read(&spelling_id(place, id)).await?;
        let spelt = || {
            serde_json::from_str(
                serde_json::from_slice::<Value>(&record?.bytes).ok()?["spelling"].as_str()?,
            )
            .ok()
        };
        Ok(spelt().map_or(usual, Key::stored))
    }

    /// Makes sure, before a document is created, that its id will read back as its key.
    pub(crate) async fn note_spelling(&self, place: &Place, id: &str, key: &Key) -> Result<()> {
        if matches!(keys::read(id), Reading::Exactly(_))
            || self.key_of(place, id).await?.to_string() == key.to_string()
        {
            return Ok(());
        }
        let records = place.beside(RECORDS);
        let kv = self.open(&records).await?.ok_or_else(|| records.missing())?;
        let noted = kv
            .overwrite(&spelling_id(place, id), &json!({ "spelling": key.to_string() }).to_string())
            .await;
        noted.map_err(|error| {
            if error.is_transient() {
                Error::unavailable("Couchbase did not answer; nothing was written")
            } else {
                error
            }
        })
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
