//! Declarations that are kept in the store, for processes that were not started with them.

use futures_util::TryStreamExt;
use lockstead_core::{
    CollectionName, Error, Result,
    seam::{Durability, Outcome},
};
use serde::{Deserialize, Serialize};

use super::CollectionSpec;
use crate::{
    Collection, Service,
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
                self.keeper().republish(collection.spec()).await?;
                return Ok(collection);
            }
        }
    }

    /// [Adopts](Self::adopt) every collection that has been declared for all.
    pub async fn adopt_all(&self) -> Result<()> {
        let mut pages = stored::pages(self.backend(), self.namespace(), KEYS, 128);
        while let Some(page) = pages.try_next().await? {
            for record in page {
                if let Declaration { spec: Some(spec), .. } = stored::decode(&record)? {
                    self.redeclare(self.over_manifest(&spec)?);
                }
            }
        }
        Ok(())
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
