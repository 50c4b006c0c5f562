//! Reading several documents by key with one command.

use std::collections::HashMap;

use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};
use lockstead_core::{Key, Result, seam::Lookup};

use crate::{
    MongoBackend, Target, convert, error,
    link::{Level, first_batch},
};

/// What the documents of one reply add up to at most. That keeps it quick, and in one batch.
const REPLY_BYTES: usize = 4 << 20;

/// A larger document is left out, however few the keys.
const DOCUMENT_BYTES: usize = 256 << 10;

/// The command that reads documents, and gives only the key of one that is large.
pub(crate) fn find<'a>(
    collection: &str,
    keys: impl ExactSizeIterator<Item = &'a Key>,
) -> Result<RawDocumentBuf> {
    let rows = keys.len().max(1);
    let most_bytes = DOCUMENT_BYTES.min(REPLY_BYTES / rows) as i64;
    let keys: RawArrayBuf = keys.map(convert::key_to_raw).collect::<Result<_>>()?;
    let is_small = rawdoc! { "$lte": [{ "$bsonSize": "$$ROOT" }, most_bytes] };
    Ok(rawdoc! {
        "find": collection, "filter": { "_id": { "$in": keys } },
        "projection": { "whole": { "$cond": [is_small, "$$ROOT", "$$REMOVE"] } },
        "batchSize": rows as i64, "singleBatch": true,
    })
}

/// What the reply to a [`find`] has, by the keys as they are stored.
pub(crate) fn found(reply: &RawDocument) -> Result<HashMap<Key, Lookup>> {
    let read = |row: &RawDocument| {
        let whole = row.get_document("whole").ok().and_then(|raw| convert::to_document(raw).ok());
        Ok(match whole {
            Some(document) => (document.key.clone(), Lookup::Done(Some(document))),
            None => (convert::key_of(row)?, Lookup::Declined),
        })
    };
    first_batch(reply)?.into_iter().map(read).collect()
}

impl MongoBackend {
    pub(crate) async fn look_up(&self, target: &Target, keys: &[Key]) -> Result<Vec<Lookup>> {
        let read = async |keys: Vec<&Key>| {
            let command = find(target.name(), keys.into_iter())?;
            found(&self.link.read(target, Level::Majority, command).await?.map_err(error::of_read)?)
        };
        let documents = read(keys.iter().collect()).await?;
        let missing: Vec<_> = keys.iter().filter(|key| !documents.contains_key(key)).collect();
        // Under a collation, a key may have matched a document that spells it differently.
        let are_absent =
            missing.is_empty() || documents.is_empty() || read(missing).await?.is_empty();
        let unmatched = if are_absent { Lookup::Done(None) } else { Lookup::Declined };
        Ok(keys.iter().map(|key| documents.get(key).unwrap_or(&unmatched).clone()).collect())
    }
}
