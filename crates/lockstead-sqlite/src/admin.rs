//! Creating and dropping collections and indexes, and building indexes.

use lockstead_core::{
    CollectionName, Document, Environment, Error, IndexSpec, Namespace, Result, ServiceName,
    seam::{Admin, BuildProgress, IndexState, Observed, ObservedCollection, ObservedIndex, Step},
};
use rusqlite::{Connection, params};

use crate::{
    SqliteBackend,
    catalog::{Catalog, Collection, Index, namespace_key},
    documents::document,
    entries,
    error::{SqlError, SqlResult},
    journal::Operation,
    writer::{Needs, Transaction},
};

/// A build commits after this many documents or bytes, so that lock renewals get through. Each commit
/// rewrites every page that it touched, so in a large index smaller steps cost more.
const BUILD_ROWS: usize = 8000;
const BUILD_BYTES: usize = 4 << 20;

#[async_trait::async_trait]
impl Admin for SqliteBackend {
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let environment = environment.clone();
        let read = self.readers.read(move |connection| {
            let mut select = connection
                .prepare("SELECT namespace FROM collections UNION SELECT namespace FROM records")?;
            let keys = select
                .query_map([], |row| row.get(0))?
                .collect::<rusqlite::Result<Vec<String>>>()?;
            let here = keys
                .iter()
                .filter_map(|key| key.split_once('/'))
                .filter(|(_, e)| *e == environment.as_str());
            Ok(here.map(|(service, _)| service.parse()).collect::<Result<_>>()?)
        });
        read.await
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let namespace = namespace.clone();
        let only = only.map(<[_]>::to_vec);
        let read = self.readers.read(move |connection| {
            let names = match only {
                Some(names) => names,
                None => collection_names(connection, &namespace)?,
            };
            let mut observed = Observed::default();
            for name in names {
                if let Some(Collection { id, indexes, .. }) =
                    Collection::find(connection, &namespace, &name)?
                {
                    let indexes = indexes.into_iter().map(|index| describe(connection, id, index));
                    let indexes = indexes.collect::<SqlResult<_>>()?;
                    observed.collections.insert(name, ObservedCollection::keyed(indexes));
                }
            }
            Ok(observed)
        });
        read.await
    }

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        let definition = step.clone();
        self.writer
            .write(namespace, Needs::ATOMIC, move |transaction| transaction.define(definition))
            .await?;
        let (collection, names) = match step {
            Step::CreateIndex(collection, spec) => (collection, vec![spec.name.to_string()]),
            Step::BuildIndexes(collection, names) => (collection, names.clone()),
            Step::DropCollection(_) | Step::DropIndex(..) | Step::DropNamespace => {
                self.journal.reclaim_space().await;
                return Ok(());
            }
            Step::CreateCollection(_) | Step::CreateNamespace(_) => return Ok(()),
        };
        // One index that cannot be built need not hold up the others.
        let mut outcome = Ok(());
        for name in names {
            loop {
                let collection = collection.clone();
                let name = name.clone();
                let build = self
                    .writer
                    .write(namespace, Needs::ATOMIC, move |t| t.build_some(&collection, &name));
                match build.await? {
                    Build::Unfinished => continue,
                    Build::Finished => {}
                    Build::Abandoned(cause) => outcome = outcome.and(Err(cause)),
                }
                break;
            }
        }
        outcome
    }
}

fn collection_names(
    connection: &Connection,
    namespace: &Namespace,
) -> SqlResult<Vec<CollectionName>> {
    connection
        .prepare_cached("SELECT name FROM collections WHERE namespace = ?")?
        .query_and_then([namespace_key(namespace)], |row| Ok(row.get::<_, String>(0)?.parse()?))?
        .collect()
}

fn drop_index(connection: &Connection, index: &Index) -> SqlResult<usize> {
    connection.execute("DELETE FROM entries WHERE idx = ?", [index.id])?;
    Ok(connection.execute("DELETE FROM indexes WHERE id = ?", [index.id])?)
}

fn describe(connection: &Connection, collection: i64, index: Index) -> SqlResult<ObservedIndex> {
    let state = match index.built_through {
        None => IndexState::Ready,
        Some(key) => IndexState::Unbuilt(Some(connection.query_row(
            "SELECT count(*) FILTER (WHERE key <= ?), count(*) FROM documents WHERE collection = ?",
            params![key, collection],
            |row| {
                Ok(BuildProgress {
                    done: row.get::<_, i64>(0)?.unsigned_abs(),
                    total: row.get::<_, i64>(1)?.unsigned_abs(),
                })
            },
        )?)),
    };
    let IndexSpec { name, shape } = index.spec;
    Ok(ObservedIndex::new(name.into(), Some(shape), state))
}

enum Build {
    Unfinished,
    Finished,
    /// A document cannot be indexed, so the index was removed.
    Abandoned(Error),
}

impl Transaction<'_> {
    pub(crate) fn define(&mut self, step: Step) -> SqlResult<()> {
        let changed = match &step {
            Step::CreateCollection(name) => self.connection.execute(
                "INSERT INTO collections (namespace, name) SELECT ?1, ?2
                 WHERE NOT EXISTS (SELECT 1 FROM collections WHERE namespace = ?1 AND name = ?2)",
                [&namespace_key(self.namespace), name.as_str()],
            )?,
            // From here on every write maintains the index; the build covers older documents.
            Step::CreateIndex(collection, IndexSpec { name, shape }) => self.connection.execute(
                "INSERT OR IGNORE INTO indexes VALUES (NULL, ?, ?, ?, x'')",
                params![
                    self.collection(collection)?.id,
                    name.as_str(),
                    serde_json::json!(shape).to_string()
                ],
            )?,
            Step::BuildIndexes(..) | Step::CreateNamespace(_) => 0,
            Step::DropIndex(collection, name) => {
                let found = Collection::find(self.connection, self.namespace, collection)?;
                let mut indexes = found.iter().flat_map(|collection| &collection.indexes);
                let index = indexes.find(|index| index.spec.name.as_str() == name);
                index.map_or(Ok(0), |index| drop_index(self.connection, index))?
            }
            Step::DropCollection(name) => self.drop_collection(name)?,
            Step::DropNamespace => {
                let key = namespace_key(self.namespace);
                let mut dropped =
                    self.connection.execute("DELETE FROM records WHERE namespace = ?", [key])?;
                for name in collection_names(self.connection, self.namespace)? {
                    dropped += self.drop_collection(&name)?;
                }
                dropped
            }
        };
        if changed > 0 {
            *self.catalog = Catalog::default();
            self.record(|| Operation::Schema(step.into()));
        }
        Ok(())
    }

    fn drop_collection(&self, name: &CollectionName) -> SqlResult<usize> {
        let Some(collection) = Collection::find(self.connection, self.namespace, name)? else {
            return Ok(0);
        };
        for index in &collection.indexes {
            drop_index(self.connection, index)?;
        }
        self.connection.execute("DELETE FROM documents WHERE collection = ?", [collection.id])?;
        Ok(self.connection.execute("DELETE FROM collections WHERE id = ?", [collection.id])?)
    }

    /// Indexes the next few documents. Any process can carry on where another stopped.
    fn build_some(&mut self, collection: &CollectionName, name: &str) -> SqlResult<Build> {
        let mut count = 0;
        let mut bytes = 0;
        let is_enough = |document: &Document| {
            count += 1;
            bytes += document.body.as_str().len();
            count >= BUILD_ROWS || bytes >= BUILD_BYTES
        };
        self.build(collection, name, is_enough)
    }

    /// Repeats a stretch of a build that the journal has.
    pub(crate) fn build_through(
        &mut self,
        collection: &CollectionName,
        name: &str,
        through: Option<&[u8]>,
    ) -> SqlResult<()> {
        let is_enough =
            |document: &Document| through.is_some_and(|end| document.key.as_bytes() >= end);
        match self.build(collection, name, is_enough)? {
            Build::Abandoned(cause) => Err(cause.into()),
            Build::Unfinished | Build::Finished => Ok(()),
        }
    }

    fn build(
        &mut self,
        collection: &CollectionName,
        name: &str,
        is_enough: impl FnMut(&Document) -> bool,
    ) -> SqlResult<Build> {
        let collection = self.collection(collection)?;
        *self.catalog = Catalog::default();
        let index = collection.indexes.iter().find(|index| index.spec.name.as_str() == name);
        let Some((index, after)) =
            index.and_then(|index| Some((index, index.built_through.as_ref()?)))
        else {
            return Ok(Build::Finished);
        };
        let reached = index_after(self.connection, (&collection, index), after, is_enough);
        let collection = collection.name.clone();
        let name = index.spec.name.clone();
        match reached {
            Ok(through) => {
                self.connection.execute(
                    "UPDATE indexes SET built_through = ? WHERE id = ?",
                    params![through, index.id],
                )?;
                let build = if through.is_some() { Build::Unfinished } else { Build::Finished };
                self.record(|| Operation::BuildIndex { collection, name, through });
                Ok(build)
            }
            Err(SqlError::Refused(cause)) => {
                drop_index(self.connection, index)?;
                self.record(|| Operation::AbandonIndex { collection, name });
                Ok(Build::Abandoned(cause))
            }
            Err(failure) => Err(failure),
        }
    }
}

/// Indexes documents past the key `after`, and returns the key reached unless that was the last.
fn index_after(
    connection: &Connection,
    (collection, index): (&Collection, &Index),
    after: &[u8],
    mut is_enough: impl FnMut(&Document) -> bool,
) -> SqlResult<Option<Vec<u8>>> {
    let mut select = connection.prepare_cached(
        "SELECT key_json, revision, body, id FROM documents WHERE collection = ? AND key > ? ORDER BY key",
    )?;
    let mut rows = select.query(params![collection.id, after])?;
    while let Some(row) = rows.next()? {
        let document = document(row)?;
        let values = entries::of(&index.spec.shape, document.body.json()?)?;
        entries::check_unique(
            connection,
            (collection, index),
            (&document.key, document.body.json()?),
        )?;
        for values in &values {
            entries::insert(connection, index, values, &document.key, row.get(3)?)?;
        }
        if is_enough(&document) {
            return Ok(Some(document.key.as_bytes().to_vec()));
        }
    }
    Ok(None)
}
