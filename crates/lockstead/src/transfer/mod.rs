//! Import, export and copy. All stream, so memory does not grow with the data.

mod copy;
mod dump;
mod format;
mod import;
mod reader;
mod tally;

use std::collections::HashMap;

pub use copy::{Copied, CopiedCollection, CopyProgress};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
pub use import::{ImportFailure, ImportOptions, Imported, OnConflict};
use lockstead_core::{
    Document, Key, Result,
    seam::{Filter, Scan},
};

use crate::documents::Collection;

impl Collection {
    /// Every document as a line of Extended JSON, in key order. Importing the lines into any store
    /// gives the same keys, values and BSON types.
    pub async fn export(&self) -> Result<BoxStream<'static, Result<String>>> {
        let documents = self.select(self.query())?.documents().await?;
        Ok(documents.map(|document| document?.to_line()).boxed())
    }

    /// A digest of each stored document, of any type, that has one of some keys. The documents
    /// themselves may be far larger than the keys.
    async fn digests<'a, T>(
        &self,
        keys: impl Iterator<Item = &'a Key>,
        digest: impl Fn(&Document) -> T,
    ) -> Result<HashMap<Key, T>> {
        let storage = &self.storage;
        let source = &self.spec().source;
        let scan = Scan { filter: Filter::keys(keys), ..Scan::default() };
        let rows =
            storage.backend().read(|b| b.scan(storage.namespace(), source, scan.clone())).await?;
        let mut digests = HashMap::new();
        for mut run in storage.backend().each_batch(rows).runs {
            while let Some(found) = run.batches.try_next().await? {
                digests
                    .extend(found.iter().map(|document| (document.key.clone(), digest(document))));
            }
        }
        Ok(digests)
    }
}
