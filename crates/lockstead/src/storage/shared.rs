//! Declarations that are kept in the store, for processes that were not started with them.

use std::sync::Arc;

use futures_util::TryStreamExt;
use lockstead_core::{CollectionName, Error, Result};
use serde::{Deserialize, Serialize};

use super::{CollectionSpec, Declarers, KnownCollection, Storage, Wanted};
use crate::context::{Edit, Format, Freshness, decode};

const KEYS: [&str; 2] = ["schema/declared/", "schema/declared0"];

#[derive(Serialize, Deserialize)]
struct Declaration {
    format: Format,
    spec: Option<CollectionSpec>,
}

pub(crate) fn declaration_key(collection: &CollectionName) -> String {
    format!("{}{collection}", KEYS[0])
}

impl CollectionSpec {
    /// Merges a later declaration. Documents may have been stored meanwhile, so it cannot name another source.
    pub(crate) fn extended(&self, later: &Self) -> Result<Self> {
        let merged = self.merged(later)?;
        if merged.source != self.source {
            return Err(Error::invalid(format!(
                "`{}` is stored in `{}`, and its source cannot change",
                self.name, self.source
            )));
        }
        Ok(merged)
    }
}

impl Storage {
    /// Merges a declaration into the shared one, and adopts the result.
    pub(crate) async fn declare_for_all(
        &self,
        spec: CollectionSpec,
    ) -> Result<Arc<KnownCollection>> {
        spec.check()?;
        let mut merged = spec.clone();
        let merge = |earlier: Option<Declaration>| {
            merged = match earlier.and_then(|earlier| earlier.spec) {
                Some(mut earlier) => {
                    if !spec.public.is_empty() {
                        earlier.public.clear();
                    }
                    earlier.extended(&spec)?
                }
                None => spec.clone(),
            };
            self.collections.over_manifest(&merged)?;
            Ok(Edit::Put(Declaration { format: Format, spec: Some(merged.clone()) }))
        };
        self.records().update(&declaration_key(&spec.name), Freshness::Latest, merge).await?;
        let collection = self.redeclare(&merged)?;
        self.reconciler.republish(&collection.spec, collection.declarers).await?;
        Ok(collection)
    }

    /// A collection, with its shared declaration if it has one.
    pub(crate) async fn adopt(&self, name: CollectionName) -> Result<Arc<KnownCollection>> {
        match self.records().get(&declaration_key(&name), Freshness::Latest).await? {
            Some(Declaration { spec: Some(spec), .. }) => self.redeclare(&spec),
            _ => self.collection(name),
        }
    }

    pub(crate) async fn adopt_all(&self) -> Result<()> {
        for spec in self.shared_declarations().await? {
            self.redeclare(&spec)?;
        }
        Ok(())
    }

    /// Removes a shared declaration, and says whether there was one.
    pub(crate) async fn withdraw_declaration(&self, name: &CollectionName) -> Result<bool> {
        let key = declaration_key(name);
        let existed = self.records().exists(&key).await?;
        if existed {
            self.records().delete(&key).await?;
        }
        Ok(existed)
    }

    async fn shared_declarations(&self) -> Result<Vec<CollectionSpec>> {
        let records = self.records().between(KEYS, 128);
        records
            .try_filter_map(async |record| Ok(decode::<Declaration>(&record)?.spec))
            .try_collect()
            .await
    }

    /// What this process declares together with what has been declared for all, which it does not
    /// adopt by this. Where the two disagree, this process's declaration counts.
    pub(crate) async fn declared_or_shared(&self) -> Result<Vec<Wanted>> {
        let mut wanted = self.collections.declared();
        for mut shared in self.shared_declarations().await? {
            let Some(own) = wanted.iter_mut().find(|own| own.spec.name == shared.name) else {
                wanted.push(Wanted { spec: shared, declarers: Declarers::SHARED });
                continue;
            };
            if !own.spec.public.is_empty() {
                shared.public.clear();
            }
            if let Ok(spec) = own.spec.extended(&shared) {
                *own = Wanted { spec, declarers: own.declarers.and(Declarers::SHARED) };
            }
        }
        Ok(wanted)
    }
}
