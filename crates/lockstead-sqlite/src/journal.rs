//! The journal: what each commit changed, stored in the same transaction as the change.

use lockstead_core::{CollectionName, IndexName, Namespace, seam::Step};
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::error::{Outcome, damaged};

/// How much of the journal is kept.
const RETAINED_BYTES: i64 = 128 << 20;

/// What a row costs beyond its entry, so that tiny entries are bounded too.
const ROW_BYTES: i64 = 64;

/// One commit. The order of fields and variants is part of the file format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub namespace: Namespace,
    pub operations: Vec<Operation>,
}

/// An after-image or a schema step. Revisions and versions are the entry's position.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Operation {
    PutDocument { collection: CollectionName, key: String, body: String },
    DeleteDocument { collection: CollectionName, key: String },
    PutRecord { key: String, value: String, notify: Vec<String> },
    DeleteRecord { key: String },
    Schema(Step),
    AbandonIndex { collection: CollectionName, name: IndexName },
}

impl Entry {
    fn notifies(&self) -> bool {
        let notifies =
            |op: &_| matches!(op, Operation::PutRecord { notify, .. } if !notify.is_empty());
        self.operations.iter().any(notifies)
    }
}

/// The end of the journal.
pub(crate) struct Head {
    pub position: i64,
    /// Whether an entry appended through this value has anybody to notify.
    pub notified: bool,
    bytes_through: i64,
    hash: Vec<u8>,
    retained_bytes: i64,
}

impl Head {
    pub(crate) fn read(connection: &Connection) -> Outcome<Self> {
        let last = connection
            .prepare_cached(
                "SELECT position, bytes_through, hash FROM journal ORDER BY position DESC LIMIT 1",
            )?
            .query_row([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))
            .optional()?;
        let (position, bytes_through, hash) = match last {
            Some(last) => last,
            None => {
                (0, 0, connection.query_row("SELECT history FROM store", [], |row| row.get(0))?)
            }
        };
        Ok(Self { position, bytes_through, hash, notified: false, retained_bytes: RETAINED_BYTES })
    }

    /// Appends an entry. `synced` says whether its transaction will wait for the disk.
    pub(crate) fn append(
        &mut self,
        connection: &Connection,
        entry: &Entry,
        synced: bool,
    ) -> Outcome<()> {
        let bytes = postcard::to_stdvec(entry).map_err(|e| damaged("a journal entry", e))?;
        let before = self.bytes_through;
        self.position += 1;
        self.bytes_through += bytes.len() as i64 + ROW_BYTES;
        self.hash = chain(&self.hash, self.position, &bytes);
        self.notified |= entry.notifies();
        connection.prepare_cached("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)")?.execute(
            params![self.position, self.bytes_through, synced, entry.notifies(), self.hash, bytes],
        )?;

        // Pruning in small steps keeps any one commit from paying much for it.
        let step = self.retained_bytes / 256;
        if self.bytes_through > self.retained_bytes && before / step != self.bytes_through / step {
            connection
                .prepare_cached(
                    "DELETE FROM journal WHERE position <
                     (SELECT position FROM journal WHERE bytes_through > ? ORDER BY position LIMIT 1)",
                )?
                .execute([self.bytes_through - self.retained_bytes])?;
        }
        Ok(())
    }
}

fn chain(previous: &[u8], position: i64, entry: &[u8]) -> Vec<u8> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(previous).update(&position.to_be_bytes()).update(entry);
    hasher.finalize().as_bytes().to_vec()
}

/// The position of the last entry.
pub(crate) fn last_position(connection: &Connection) -> Outcome<i64> {
    let mut last = connection.prepare_cached("SELECT coalesce(max(position), 0) FROM journal")?;
    Ok(last.query_row([], |row| row.get(0))?)
}

/// The entries in `(after, through]` that have anybody to notify, with their positions.
pub(crate) fn notifying(
    connection: &Connection,
    after: i64,
    through: i64,
) -> Outcome<Vec<(i64, Entry)>> {
    let mut select = connection.prepare_cached(
        "SELECT position, entry FROM journal WHERE position > ? AND position <= ? AND notifies",
    )?;
    let rows = select.query_and_then([after, through], |row| {
        let entry = postcard::from_bytes(&row.get::<_, Vec<u8>>(1)?);
        Ok((row.get(0)?, entry.map_err(|e| damaged("a journal entry", e))?))
    })?;
    rows.collect()
}

#[cfg(test)]
mod tests {
    use lockstead_core::{
        Body,
        seam::{Admin, Backend, Change, Commit, Documents, Expect},
    };

    use super::*;
    use crate::{SqliteBackend, file::StoreFile};

    fn namespace() -> Namespace {
        Namespace { service: "shop".parse().unwrap(), environment: Default::default() }
    }

    #[tokio::test]
    async fn every_applied_commit_and_no_refused_one_joins_the_chain() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("store.db");
        let backend = SqliteBackend::open(&path).await.unwrap();
        let collection: CollectionName = "items".parse().unwrap();
        let create = Step::CreateCollection(collection.clone());
        backend.apply(&namespace(), &create).await.unwrap();
        let insert = |key: &str| Change {
            collection: collection.clone(),
            key: key.into(),
            expect: Expect::Absent,
            body: Some(Body::stored("{}".into())),
        };
        let commit =
            async |changes| backend.commit(&namespace(), Commit { fences: vec![], changes }).await;
        commit(vec![insert("a")]).await.unwrap();
        commit(vec![insert("refused"), insert("a")]).await.unwrap_err();
        commit(vec![insert("b")]).await.unwrap();
        backend.close().await;

        let put = |key: &str| Operation::PutDocument {
            collection: collection.clone(),
            key: format!("{key:?}"),
            body: "{}".into(),
        };
        let file = Connection::open(&path).unwrap();
        let mut hash: Vec<u8> =
            file.query_row("SELECT history FROM store", [], |r| r.get(0)).unwrap();
        assert_eq!(last_position(&file).unwrap(), 3);
        for (position, operation) in (1..).zip([Operation::Schema(create), put("a"), put("b")]) {
            let select = "SELECT hash, entry FROM journal WHERE position = ?";
            let (stored, bytes): (Vec<u8>, Vec<u8>) =
                file.query_row(select, [position], |r| Ok((r.get(0)?, r.get(1)?))).unwrap();
            let expected = Entry { namespace: namespace(), operations: vec![operation] };
            assert_eq!(postcard::from_bytes::<Entry>(&bytes).unwrap(), expected);
            hash = chain(&hash, position, &bytes);
            assert_eq!(stored, hash);
        }
    }

    #[test]
    fn old_entries_are_pruned_and_the_rest_stay_gapless() {
        let file = StoreFile::scratch().unwrap();
        let connection = file.connect_or_create().unwrap();
        let mut head = Head { retained_bytes: 10_000, ..Head::read(&connection).unwrap() };
        let entry = Entry { namespace: namespace(), operations: vec![] };
        (0..500).for_each(|_| head.append(&connection, &entry, false).unwrap());

        let select = "SELECT count(*), min(position) FROM journal";
        let (count, first): (i64, i64) =
            connection.query_row(select, [], |r| Ok((r.get(0)?, r.get(1)?))).unwrap();
        assert!((100..160).contains(&count), "{count}");
        assert_eq!(first + count - 1, 500);
    }
}
