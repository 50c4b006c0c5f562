//! Reading and writing documents.

use std::collections::BTreeSet;

use lockstead_core::{
    Body, CollectionName, Document, FieldPath, Key, Namespace, Result, Revision,
    seam::{Change, Commit, Documents, Explanation, Loaded, OnExisting, Scan, ScanResult, Tallies},
};
use rusqlite::{OptionalExtension, Row, params};

use crate::{
    SqliteBackend,
    catalog::{Collection, namespace_key},
    entries,
    error::{SqlError, SqlResult, damaged},
    journal::Operation,
    scan,
    writer::{Needs, Transaction},
};

/// A load commits after this many documents, so that lock renewals get through, and so that its
/// journal entry can be replayed as one batch.
const LOAD_ROWS: usize = 1000;

#[async_trait::async_trait]
impl Documents for SqliteBackend {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        let place = (namespace_key(namespace), collection.clone(), key.as_bytes().to_vec());
        let read = self.readers.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT key_json, revision, body FROM documents
                 WHERE collection = (SELECT id FROM collections WHERE namespace = ? AND name = ?)
                 AND key = ?",
            )?;
            let mut rows = select.query(params![place.0, place.1.as_str(), place.2])?;
            rows.next()?.map(document).transpose()
        });
        read.await
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        let needs = Needs { undo: commit.changes.len() > 1, ..Needs::ATOMIC };
        let write = self.writer.write(namespace, needs, move |transaction| {
            for fence in &commit.fences {
                transaction.record_version(fence)?.ok_or_else(Commit::fence_refused)?;
            }
            commit.changes.iter().map(|change| transaction.change(change)).collect()
        });
        write.await
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let mut changes = on_existing.changes(collection, documents);
        let mut stored = 0;
        loop {
            let some: Vec<_> = changes.by_ref().take(LOAD_ROWS).collect();
            if some.is_empty() {
                return Ok(Loaded { stored, refusal: None });
            }
            let needs = Needs { undo: false, ..Needs::ATOMIC };
            let loaded =
                self.writer.write(namespace, needs, |transaction| transaction.load(some)).await?;
            stored += loaded.stored;
            if loaded.refusal.is_some() {
                return Ok(Loaded { stored, ..loaded });
            }
        }
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<ScanResult> {
        scan::start(&self.readers, namespace.clone(), collection.clone(), scan).await
    }

    async fn count(&self, _: &Namespace, _: &CollectionName, _: &Scan) -> Result<Option<u64>> {
        // An exact scan parses nothing and crosses no network, so it is about as quick.
        Ok(None)
    }

    async fn tally(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
        fields: &[FieldPath],
    ) -> Result<Option<Tallies>> {
        scan::tally(&self.readers, (namespace.clone(), collection.clone(), scan.clone()), fields)
            .await
    }

    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation> {
        let namespace = namespace.clone();
        let name = collection.clone();
        let found =
            self.readers.read(move |connection| Collection::find(connection, &namespace, &name));
        let indexes = found.await?.map(|collection| collection.indexes).unwrap_or_default();
        Ok(scan::explain(&indexes, &scan))
    }
}

/// The document in a row that starts with `key_json, revision, body`.
pub(crate) fn document(row: &Row<'_>) -> SqlResult<Document> {
    let key = row.get_ref(0)?.as_str().map_err(|e| damaged("a key", e))?;
    Ok(Document {
        key: parse_key(key)?,
        revision: revision(row.get(1)?),
        body: Body::stored(row.get(2)?),
    })
}

pub(crate) fn parse_key(json: &str) -> SqlResult<Key> {
    Ok(Key::stored(serde_json::from_str(json).map_err(|e| damaged("a key", e))?))
}

fn revision(stored: i64) -> Revision {
    Revision(stored.unsigned_abs().into())
}

impl Transaction<'_> {
    fn load(&mut self, changes: Vec<Change>) -> SqlResult<Loaded> {
        let total = changes.len();
        for (stored, change) in changes.into_iter().enumerate() {
            match self.change(&change) {
                Ok(_) => {}
                Err(SqlError::Refused(error)) => {
                    return Ok(Loaded { stored, refusal: Some(error) });
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(Loaded { stored: total, refusal: None })
    }

    /// Applies one change. If it is refused, it has written nothing.
    pub(crate) fn change(&mut self, change: &Change) -> SqlResult<Option<Revision>> {
        let connection = self.connection;
        let key = &change.key;
        let collection = self.collection(&change.collection)?;
        let old: Option<(i64, i64, Body)> = connection
            .prepare_cached("SELECT id, revision, iif(?, body, '') FROM documents WHERE collection = ? AND key = ?")?
            .query_row(params![!collection.indexes.is_empty(), collection.id, key.as_bytes()], |row| {
                Ok((row.get(0)?, row.get(1)?, Body::stored(row.get(2)?)))
            })
            .optional()?;
        change.check(old.as_ref().map(|(_, stored, _)| revision(*stored)))?;

        let indexed_part = |body: Option<&Body>| {
            let body = body.filter(|_| !collection.indexes.is_empty());
            body.map(|body| entries::indexed_part(&collection.indexes, body)).transpose()
        };
        let was = indexed_part(old.as_ref().map(|(.., body)| body))?;
        let new = indexed_part(change.body.as_ref())?;
        let mut differences = Vec::new();
        for index in collection.indexes.iter().filter(|_| was != new) {
            let values = |body: Option<&Body>| {
                body.map_or(Ok(BTreeSet::new()), |b| entries::of(&index.spec.shape, b.json()?))
            };
            let before = values(was.as_ref())?;
            let after = values(new.as_ref())?;
            if let Some(body) = &new {
                entries::check_unique(connection, (&collection, index), (key, body.json()?))?;
            }
            differences.push((index, before, after));
        }

        let key_json = key.to_string();
        let id = match (old.map(|(id, ..)| id), &change.body) {
            (None, None) => return Ok(None),
            (Some(id), None) => {
                connection.prepare_cached("DELETE FROM documents WHERE id = ?")?.execute([id])?;
                id
            }
            (Some(id), Some(body)) => {
                connection
                    .prepare_cached("UPDATE documents SET revision = ?, body = ? WHERE id = ?")?
                    .execute(params![self.revision, body.as_str(), id])?;
                id
            }
            (None, Some(body)) => connection
                .prepare_cached("INSERT INTO documents VALUES (NULL, ?, ?, ?, ?, ?)")?
                .insert(params![
                    collection.id,
                    key.as_bytes(),
                    key_json,
                    self.revision,
                    body.as_str()
                ])?,
        };
        for (index, before, after) in differences {
            before
                .difference(&after)
                .try_for_each(|values| entries::remove(connection, index, values, key))?;
            after
                .difference(&before)
                .try_for_each(|values| entries::insert(connection, index, values, key, id))?;
        }
        self.record(|| match &change.body {
            Some(body) => Operation::PutDocument {
                collection: change.collection.clone(),
                key: key_json,
                body: body.as_str().into(),
            },
            None => {
                Operation::DeleteDocument { collection: change.collection.clone(), key: key_json }
            }
        });
        Ok(change.body.is_some().then(|| revision(self.revision)))
    }
}
