//! The collections and indexes that the file defines.

use std::{collections::HashMap, rc::Rc};

use lockstead_core::{CollectionName, Error, ErrorKind, IndexSpec, Namespace};
use rusqlite::{Connection, OptionalExtension};

use crate::{
    error::{SqlResult, damaged},
    writer::Transaction,
};

/// A namespace as the tables store it. A service's name has no slash.
pub(crate) fn namespace_key(namespace: &Namespace) -> String {
    [namespace.service.as_str(), namespace.environment.as_str()].join("/")
}

pub(crate) fn parse_namespace(key: &str) -> SqlResult<Namespace> {
    let (service, environment) = key.split_once('/').unwrap_or_default();
    Ok(Namespace { service: service.parse()?, environment: environment.parse()? })
}

pub(crate) struct Collection {
    pub id: i64,
    pub name: CollectionName,
    pub indexes: Vec<Index>,
}

pub(crate) struct Index {
    pub id: i64,
    pub spec: IndexSpec,
    /// The last key that an unfinished build has reached; `None` once the index is ready.
    pub built_through: Option<Vec<u8>>,
}

impl Collection {
    pub(crate) fn find(
        connection: &Connection,
        namespace: &Namespace,
        name: &CollectionName,
    ) -> SqlResult<Option<Self>> {
        let id = connection
            .prepare_cached("SELECT id FROM collections WHERE namespace = ? AND name = ?")?
            .query_row([&namespace_key(namespace), name.as_str()], |row| row.get(0))
            .optional()?;
        let Some(id) = id else { return Ok(None) };
        let indexes = connection
            .prepare_cached("SELECT id, name, shape, built_through FROM indexes WHERE collection = ? ORDER BY name")?
            .query_and_then([id], |row| {
                let shape = serde_json::from_str(&row.get::<_, String>(2)?);
                let shape = shape.map_err(|e| damaged("an index definition", e))?;
                let spec = IndexSpec { name: row.get::<_, String>(1)?.parse()?, shape };
                Ok(Index { id: row.get(0)?, spec, built_through: row.get(3)? })
            })?
            .collect::<SqlResult<_>>()?;
        Ok(Some(Self { id, name: name.clone(), indexes }))
    }
}

/// The collections that one transaction has looked up. Another process may change them between
/// transactions, so it lives no longer.
#[derive(Default)]
pub(crate) struct Catalog(HashMap<(Namespace, CollectionName), Rc<Collection>>);

impl Transaction<'_> {
    pub(crate) fn collection(&mut self, name: &CollectionName) -> SqlResult<Rc<Collection>> {
        let place = (self.namespace.clone(), name.clone());
        if let Some(collection) = self.catalog.0.get(&place) {
            return Ok(Rc::clone(collection));
        }
        let found = Collection::find(self.connection, self.namespace, name)?.ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("{} has no collection `{name}`", self.namespace),
            )
        })?;
        Ok(Rc::clone(self.catalog.0.entry(place).or_insert(found.into())))
    }
}
