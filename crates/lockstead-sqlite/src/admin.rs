//! Creating collections and building indexes.

use lockstead_core::{
    CollectionName, Environment, Error, IndexSpec, Namespace, Result, ServiceName,
    seam::{Admin, IndexState, Observed, ObservedIndex, Progress, Step},
};
use rusqlite::{Connection, params};

use crate::{
    SqliteBackend,
    catalog::{Catalog, Collection, Index, namespace_key},
    documents::document,
    entries,
    error::{Failure, Outcome},
    journal::Operation,
    writer::{Needs, Transaction},
};

/// A build commits after this many documents or bytes, so that lock renewals get through.
const BUILD_ROWS: usize = 2000;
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
        let (namespace, only) = (namespace.clone(), only.map(<[_]>::to_vec));
        let read = self.readers.read(move |connection| {
            let names = match only {
                Some(names) => names,
                None => connection
                    .prepare_cached("SELECT name FROM collections WHERE namespace = ?")?
                    .query_and_then([namespace_key(&namespace)], |row| {
                        Ok(row.get::<_, String>(0)?.parse()?)
                    })?
                    .collect::<Outcome<_>>()?,
            };
            let mut observed = Observed::new();
            for name in names {
                if let Some(Collection { id, indexes, .. }) =
                    Collection::find(connection, &namespace, &name)?
                {
                    let indexes = indexes.into_iter().map(|index| describe(connection, id, index));
                    observed.insert(name, indexes.collect::<Outcome<_>>()?);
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
        let (Step::CreateIndex(collection, spec) | Step::BuildIndex(collection, spec)) = step
        else {
            return Ok(());
        };
        loop {
            let (collection, spec) = (collection.clone(), spec.clone());
            let build = self
                .writer
                .write(namespace, Needs::ATOMIC, move |t| t.build_some(&collection, &spec));
            match build.await? {
                Build::Unfinished => {}
                Build::Finished => return Ok(()),
                Build::Abandoned(cause) => return Err(cause),
            }
        }
    }
}

fn describe(connection: &Connection, collection: i64, index: Index) -> Outcome<ObservedIndex> {
    let state = match index.built_through {
        None => IndexState::Ready,
        Some(key) => IndexState::Unbuilt(Some(connection.query_row(
            "SELECT count(*) FILTER (WHERE key <= ?), count(*) FROM documents WHERE collection = ?",
            params![key, collection],
            |row| {
                Ok(Progress {
                    done: row.get::<_, i64>(0)?.unsigned_abs(),
                    total: row.get::<_, i64>(1)?.unsigned_abs(),
                })
            },
        )?)),
    };
    let IndexSpec { name, shape } = index.spec;
    Ok(ObservedIndex { name: name.into(), shape: Some(shape), descends_arrays: false, state })
}

enum Build {
    Unfinished,
    Finished,
    /// A document cannot be indexed, so the index was removed.
    Abandoned(Error),
}

impl Transaction<'_> {
    fn define(&mut self, step: Step) -> Outcome<()> {
        let created = match &step {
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
            Step::BuildIndex(..) => 0,
        };
        if created > 0 {
            *self.catalog = Catalog::default();
            self.operations.push(Operation::Schema(step));
        }
        Ok(())
    }

    /// Indexes the next few documents. Any process can carry on where another stopped.
    fn build_some(&mut self, collection: &CollectionName, spec: &IndexSpec) -> Outcome<Build> {
        let collection = self.collection(collection)?;
        *self.catalog = Catalog::default();
        let index = collection.indexes.iter().find(|index| index.spec == *spec);
        let Some((index, after)) =
            index.and_then(|index| Some((index, index.built_through.as_ref()?)))
        else {
            return Ok(Build::Finished);
        };
        match index_after(self.connection, &collection, index, after) {
            Ok(reached) => {
                self.connection.execute(
                    "UPDATE indexes SET built_through = ? WHERE id = ?",
                    params![reached, index.id],
                )?;
                Ok(if reached.is_some() { Build::Unfinished } else { Build::Finished })
            }
            Err(Failure::Refused(cause)) => {
                self.connection.execute("DELETE FROM entries WHERE idx = ?", [index.id])?;
                self.connection.execute("DELETE FROM indexes WHERE id = ?", [index.id])?;
                let (collection, name) = (collection.name.clone(), spec.name.clone());
                self.operations.push(Operation::AbandonIndex { collection, name });
                Ok(Build::Abandoned(cause))
            }
            Err(failure) => Err(failure),
        }
    }
}

/// Indexes documents past the key `after`, and returns the key reached unless that was the last.
fn index_after(
    connection: &Connection,
    collection: &Collection,
    index: &Index,
    after: &[u8],
) -> Outcome<Option<Vec<u8>>> {
    let mut select = connection.prepare_cached(
        "SELECT key_json, revision, body, id FROM documents WHERE collection = ? AND key > ? ORDER BY key",
    )?;
    let mut rows = select.query(params![collection.id, after])?;
    let (mut count, mut bytes) = (0, 0);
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
        (count, bytes) = (count + 1, bytes + document.body.as_str().len());
        if count >= BUILD_ROWS || bytes >= BUILD_BYTES {
            return Ok(Some(document.key.as_bytes().to_vec()));
        }
    }
    Ok(None)
}
