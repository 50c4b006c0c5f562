//! Collections, and whether they exist.

use std::{fmt, sync::Arc};

use lockstead_core::{CollectionName, Error, ErrorKind, Result};
use serde::Deserialize;

use crate::{
    query::{Statement, quoted},
    rest::Rest,
};

pub(crate) const DEFAULT: &str = "_default";

/// Lockstead's own collection. No user's collection has a `%` in its name.
pub(crate) const RECORDS: &str = "lockstead%records";

/// What `_default` is called outside the default scope, where that name is not allowed.
pub(crate) const DEFAULT_ELSEWHERE: &str = "lockstead%default";

/// One collection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub bucket: String,
    pub scope: String,
    pub collection: String,
}

/// A name as part of a path. Of what names may have, only `%` means something there.
fn encoded(name: &str) -> String {
    name.replace('%', "%25")
}

fn bucket_path(bucket: &str) -> String {
    format!("/pools/default/buckets/{}", encoded(bucket))
}

/// The name that Lockstead knows a collection by, unless it is not a user's.
pub(crate) fn collection_name(stored: &str) -> Option<CollectionName> {
    if stored == DEFAULT_ELSEWHERE { DEFAULT } else { stored }.parse().ok()
}

impl Place {
    /// Whether it is `_default._default`, which transactions need, and which cannot be made again.
    pub(crate) fn is_default(&self) -> bool {
        self.scope == DEFAULT && self.collection == DEFAULT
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
        bucket_path(&self.bucket)
    }

    pub(crate) fn scope_path(&self) -> String {
        format!("{}/scopes/{}", self.bucket_path(), encoded(&self.scope))
    }

    pub(crate) fn collection_path(&self) -> String {
        format!("{}/collections/{}", self.scope_path(), encoded(&self.collection))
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
        self.get(&format!("{}/scopes", bucket_path(bucket))).await
    }

    /// Whether a collection exists, in one call for all who ask at once.
    pub(crate) async fn has(self: &Arc<Self>, place: &Place) -> Result<bool> {
        let rest = Arc::clone(self);
        let wanted = place.clone();
        let look = async move {
            match rest.manifest(&wanted.bucket).await {
                Err(error) if error.kind() == ErrorKind::Denied => rest.has_unlisted(&wanted).await,
                // The list leaves out the scopes whose indexes this user may not manage.
                Ok(Some(manifest)) if !manifest.has_scope(&wanted.scope) => {
                    rest.has_unlisted(&wanted).await
                }
                manifest => Ok(manifest?.is_some_and(|manifest| manifest.has(&wanted))),
            }
        };
        self.existence.share(place.clone(), look).await
    }

    /// The same for an application's user, who may not list collections. Only a plain denial that
    /// the collection exists counts: otherwise the data service is left to answer.
    async fn has_unlisted(&self, place: &Place) -> Result<bool> {
        if self.get::<serde::de::IgnoredAny>(&place.bucket_path()).await?.is_none() {
            return Ok(false);
        }
        let select = Statement::new(format!("SELECT RAW 1 FROM {place} AS d USE KEYS $keys"));
        match self.query_anywhere(&select.with("$keys", Vec::<String>::new())).await {
            Err(failure) if failure.lacks_keyspace() => Ok(false),
            Err(failure) if failure.code().is_none() => Err(failure.into()),
            _ => Ok(true),
        }
    }
}
