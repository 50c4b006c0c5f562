//! Where things are on a cluster: a service is a bucket, and an environment a scope.

use std::{fmt, sync::Arc};

use lockstead_core::{CollectionName, Environment, Error, ErrorKind, Namespace, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::{query::quoted, rest::Rest};

pub(crate) const DEFAULT: &str = "_default";

/// Lockstead's own collection. No user's collection has a `%` in its name.
pub(crate) const RECORDS: &str = "lockstead%records";

/// What `_default` is called outside the default scope, where that name is not allowed.
const DEFAULT_ELSEWHERE: &str = "lockstead%default";

/// One collection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub bucket: String,
    pub scope: String,
    pub collection: String,
}

pub(crate) fn scope_name(environment: &Environment) -> String {
    environment.tag().unwrap_or_else(|| DEFAULT.to_owned())
}

/// The name that Lockstead knows a collection by, unless it is not a user's.
pub(crate) fn collection_name(stored: &str) -> Option<CollectionName> {
    if stored == DEFAULT_ELSEWHERE { DEFAULT } else { stored }.parse().ok()
}

impl Place {
    pub(crate) fn records(namespace: &Namespace) -> Self {
        Self {
            bucket: namespace.service.to_string(),
            scope: scope_name(&namespace.environment),
            collection: RECORDS.to_owned(),
        }
    }

    pub(crate) fn of(namespace: &Namespace, name: &CollectionName) -> Self {
        let records = Self::records(namespace);
        let is_displaced = name.as_str() == DEFAULT && records.scope != DEFAULT;
        records.beside(if is_displaced { DEFAULT_ELSEWHERE } else { name.as_str() })
    }

    /// Another collection of the same scope.
    pub(crate) fn beside(&self, collection: &str) -> Self {
        Self { collection: collection.to_owned(), ..self.clone() }
    }

    /// Its name in SQL++.
    pub(crate) fn keyspace(&self) -> String {
        [&self.bucket, &self.scope, &self.collection].map(|name| quoted(name)).join(".")
    }

    pub(crate) fn bucket_path(&self) -> String {
        format!("/pools/default/buckets/{}", self.bucket)
    }

    pub(crate) fn scope_path(&self) -> String {
        format!("{}/scopes/{}", self.bucket_path(), self.scope)
    }

    pub(crate) fn collection_path(&self) -> String {
        format!(
            "{}/collections/{}",
            self.scope_path(),
            utf8_percent_encode(&self.collection, NON_ALPHANUMERIC)
        )
    }

    /// The error for a write to a collection that is not there.
    pub(crate) fn missing(&self) -> Error {
        Error::new(
            ErrorKind::NotFound,
            format!("Couchbase has no collection {self}; `lockstead apply` creates it"),
        )
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.keyspace())
    }
}

/// The scopes and collections of a bucket.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct Manifest {
    pub scopes: Vec<Scope>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Scope {
    pub name: String,
    #[serde(default)]
    pub collections: Vec<Named>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Named {
    pub name: String,
}

impl Manifest {
    pub(crate) fn has_scope(&self, scope: &str) -> bool {
        self.scopes.iter().any(|own| own.name == scope)
    }

    pub(crate) fn collections(&self, scope: &str) -> Vec<&str> {
        let scopes = self.scopes.iter().filter(|own| own.name == scope);
        scopes.flat_map(|scope| &scope.collections).map(|collection| &*collection.name).collect()
    }

    pub(crate) fn has(&self, place: &Place) -> bool {
        self.collections(&place.scope).contains(&&*place.collection)
    }
}

impl Rest {
    /// What a bucket holds, or `None` if there is no such bucket.
    pub(crate) async fn manifest(&self, bucket: &str) -> Result<Option<Manifest>> {
        let bucket = utf8_percent_encode(bucket, NON_ALPHANUMERIC);
        self.get(&format!("/pools/default/buckets/{bucket}/scopes")).await
    }

    /// Whether a collection exists, in one call for all who ask at once.
    pub(crate) async fn has(self: &Arc<Self>, place: &Place) -> Result<bool> {
        let rest = Arc::clone(self);
        let wanted = place.clone();
        let look = async move {
            Ok(rest.manifest(&wanted.bucket).await?.is_some_and(|manifest| manifest.has(&wanted)))
        };
        self.existence.share(place.clone(), look).await
    }
}
