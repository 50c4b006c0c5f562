//! Reading and loading documents.

use bson::{RawDocumentBuf, rawdoc};
use lockstead_core::{
    Body, CollectionName, Document, Error, ErrorKind, Key, Namespace, Result, Revision,
    seam::{
        Change, Commit, Documents, Expect, Explanation, Filter, Loaded, OnExisting, Rows, Scan,
    },
};
use mongodb::{
    Collection,
    error::ErrorKind as Cause,
    options::{Collation, ReadConcern},
};

use crate::{
    MongoBackend,
    commit::{self, Failure},
    convert, error, filter,
    stalled::unblocked,
};

#[async_trait::async_trait]
impl Documents for MongoBackend {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        let collection = self.collection(namespace, collection.as_str());
        let found = collection.find_one(commit::selector(key)?).await.map_err(error::of_read)?;
        found.as_deref().map(convert::to_document).transpose()
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        unblocked(&self.client, self.apply_commit(namespace, &commit)).await?;
        Ok(commit
            .changes
            .iter()
            .map(|change| change.body.as_ref().map(convert::revision))
            .collect())
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let expect =
            if on_existing == OnExisting::Stop { Expect::Absent } else { Expect::Anything };
        let change =
            |(key, body)| Change { collection: collection.clone(), key, expect, body: Some(body) };
        let changes: Vec<_> = documents.into_iter().map(change).collect();
        let target = self.collection(namespace, collection.as_str());
        let load = async {
            let mut stored = 0;
            while stored < changes.len() {
                let rest = &changes[stored..];
                let step = match on_existing {
                    OnExisting::Stop => insert_in_order(&target, rest).await?,
                    OnExisting::Replace => self.replace_in_order(namespace, &target, rest).await?,
                };
                stored += step.stored;
                if step.refusal.is_some() {
                    return Ok(Loaded { stored, ..step });
                }
            }
            Ok(Loaded { stored, refusal: None })
        };
        unblocked(&self.client, load).await
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Rows> {
        self.run_scan(&self.collection(namespace, collection.as_str()), &scan).await
    }

    async fn count(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        filter: &Filter,
    ) -> Result<Option<u64>> {
        if !filter::is_exact(filter) {
            return Ok(None);
        }
        let collection = self.collection(namespace, collection.as_str());
        let count = collection.count_documents(filter::any_of(filter::arms(filter)?));
        let count = count
            .collation(Collation::builder().locale("simple").build())
            .read_concern(ReadConcern::snapshot());
        count.await.map(Some).map_err(error::of_read)
    }

    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation> {
        self.explain_scan(&self.collection(namespace, collection.as_str()), &scan).await
    }
}

/// The longest run of changes, from the first on, that can be encoded, or why the first cannot.
fn encode(changes: &[Change]) -> Result<Vec<RawDocumentBuf>> {
    let mut encoded = Vec::with_capacity(changes.len());
    for (key, body) in
        changes.iter().filter_map(|change| Some((&change.key, change.body.as_ref()?)))
    {
        match convert::to_raw(Some(key), body) {
            Ok(raw) => encoded.push(raw),
            Err(error) if encoded.is_empty() => return Err(error),
            Err(_) => break,
        }
    }
    Ok(encoded)
}

fn stopped(stored: usize, error: Error) -> Result<Loaded> {
    let is_about_the_document =
        matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Duplicate | ErrorKind::Invalid);
    if is_about_the_document { Ok(Loaded { stored, refusal: Some(error) }) } else { Err(error) }
}

async fn insert_in_order(
    target: &Collection<RawDocumentBuf>,
    changes: &[Change],
) -> Result<Loaded> {
    let encoded = match encode(changes) {
        Ok(encoded) => encoded,
        Err(error) => return stopped(0, error),
    };
    let Err(failure) = target.insert_many(&encoded).await else {
        return Ok(Loaded { stored: encoded.len(), refusal: None });
    };
    let place = match &*failure.kind {
        Cause::InsertMany(e) => e.write_errors.iter().flatten().next().map(|first| first.index),
        _ => None,
    };
    match place.and_then(|place| Some((place, changes.get(place)?))) {
        Some((place, change)) => stopped(place, Failure::of_change(failure, change).of_write()),
        None => Err(error::of_write(failure)),
    }
}

impl MongoBackend {
    /// Upserts as many changes as fit one command. Whichever that cannot take is written alone,
    /// which either works or says why not.
    async fn replace_in_order(
        &self,
        namespace: &Namespace,
        target: &Collection<RawDocumentBuf>,
        changes: &[Change],
    ) -> Result<Loaded> {
        const COMMAND_BYTES: usize = 8 << 20;
        let (mut updates, mut bytes) = (bson::RawArrayBuf::new(), 0);
        let mut count = 0;
        for change in changes {
            let Some(body) = &change.body else { break };
            let Ok(raw) = convert::to_raw(None, body) else { break };
            bytes += raw.as_bytes().len() + 2 * Key::MAX_BYTES;
            if bytes > COMMAND_BYTES || commit::has_dollar_field(body)? {
                break;
            }
            let selector = RawDocumentBuf::try_from(&commit::selector(&change.key)?)
                .map_err(convert::unreadable)?;
            updates.push(rawdoc! { "q": selector, "u": raw, "upsert": true });
            count += 1;
        }
        if count > 0 {
            let concern = rawdoc! { "w": "majority", "j": true };
            let command =
                rawdoc! { "update": target.name(), "updates": updates, "writeConcern": concern };
            let reply =
                self.database(namespace).run_raw_command(command).await.map_err(error::of_write)?;
            if reply.contains_key("writeConcernError") {
                return Err(Error::outcome_unknown(
                    "MongoDB: a majority did not confirm the write",
                ));
            }
            let first_error =
                reply.get_array("writeErrors").ok().and_then(|all| all.first()?.as_document());
            match first_error.and_then(|error| error.get_i32("index").ok()) {
                Some(0) => {}
                stop => {
                    return Ok(Loaded {
                        stored: stop.map_or(count, |place| place as usize),
                        refusal: None,
                    });
                }
            }
        }
        let Some(first) = changes.first() else { return Ok(Loaded { stored: 0, refusal: None }) };
        match commit::write(target, first, None).await {
            Ok(()) => Ok(Loaded { stored: 1, refusal: None }),
            Err(failure) => stopped(0, failure.of_write()),
        }
    }
}
