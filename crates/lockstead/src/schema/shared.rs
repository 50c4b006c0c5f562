//! Declarations that are kept in the store, for processes that were not started with them.

use futures_util::TryStreamExt;
use lockstead_core::{
    CollectionName, Error, Result,
    seam::{Durability, Outcome},
};
use serde::{Deserialize, Serialize};

use super::{CollectionSpec, Declarers};
use crate::{
    Collection, Service,
    manager::Wanted,
    stored::{self, Format},
};

const KEYS: [&str; 2] = ["schema/declared/", "schema/declared0"];

#[derive(Default, Serialize, Deserialize)]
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

impl Service {
    /// Declares a collection for every process that [adopts](Self::adopt) it, without waiting for its
    /// storage. It adds to an earlier such declaration, and may change only its public fields. It may
    /// not disagree with the manifest.
    pub async fn declare_for_all(&self, spec: CollectionSpec) -> Result<Collection> {
        spec.check()?;
        let key = declaration_key(&spec.name);
        loop {
            let (version, earlier): (_, Declaration) =
                stored::read(self.backend(), self.namespace(), &key).await?;
            let merged = match earlier.spec {
                Some(mut earlier) => {
                    earlier.public.retain(|_| spec.public.is_empty());
                    earlier.extended(&spec)?
                }
                None => spec.clone(),
            };
            let whole = self.over_manifest(&merged)?;
            let declaration = Declaration { format: Format, spec: Some(merged) };
            let place = (&*key, version);
            let write = stored::write(
                self.backend(),
                self.namespace(),
                place,
                &declaration,
                Durability::Durable,
                &[],
            );
            if let Outcome::Applied(_) = write.await? {
                let collection = self.redeclare(whole);
                self.keeper().republish(collection.spec(), collection.known.declarers).await?;
                return Ok(collection);
            }
        }
    }

    /// [Adopts](Self::adopt) every collection that has been declared for all.
    pub async fn adopt_all(&self) -> Result<()> {
        for spec in self.shared_declarations().await? {
            self.redeclare(self.over_manifest(&spec)?);
        }
        Ok(())
    }

    /// Withdraws a [declaration for all](Self::declare_for_all), and says whether there was one. Its
    /// storage stays until it is [pruned](Self::prune).
    pub async fn withdraw_declaration(&self, name: &str) -> Result<bool> {
        let key = declaration_key(&name.parse()?);
        let existed = stored::fetch(self.backend(), self.namespace(), &key).await?.is_some();
        if existed {
            let _ = self.backend().write(|b| b.delete_record(self.namespace(), &key, None)).await?;
        }
        Ok(existed)
    }

    async fn shared_declarations(&self) -> Result<Vec<CollectionSpec>> {
        let records: Vec<_> =
            stored::pages(self.backend(), self.namespace(), KEYS, 128).try_concat().await?;
        let specs = records.iter().map(|record| Ok(stored::decode::<Declaration>(record)?.spec));
        specs.filter_map(Result::transpose).collect()
    }

    /// What this process declares together with what has been declared for all, which it does not
    /// adopt by this. Where the two disagree, this process's declaration counts.
    pub(crate) async fn declared_or_shared(&self) -> Result<Vec<Wanted>> {
        let mut wanted = self.declared();
        for mut shared in self.shared_declarations().await? {
            let Some(own) = wanted.iter_mut().find(|own| own.spec.name == shared.name) else {
                wanted.push(Wanted { spec: shared, declarers: Declarers::SHARED });
                continue;
            };
            shared.public.retain(|_| own.spec.public.is_empty());
            if let Ok(spec) = own.spec.extended(&shared) {
                *own = Wanted { spec, declarers: own.declarers.and(Declarers::SHARED) };
            }
        }
        Ok(wanted)
    }

    /// A collection, with whatever has been [declared for all](Self::declare_for_all) about it.
    pub async fn adopt(&self, name: &str) -> Result<Collection> {
        let key = declaration_key(&name.parse()?);
        let (_, Declaration { spec, .. }) =
            stored::read(self.backend(), self.namespace(), &key).await?;
        match spec {
            Some(spec) => Ok(self.redeclare(self.over_manifest(&spec)?)),
            None => self.collection(name),
        }
    }
}
