//! Bulk loads, in order, stopping at the first document that is refused.

use std::sync::Arc;

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Change, Loaded},
};

use crate::{
    MongoBackend, Target, commit, convert,
    link::Link,
    statement::{self, KeySource},
};

/// Each insert waits for the journal, so there are few. The first is small, and the rest are
/// encoded on another thread while the server has it.
const FIRST_ROWS: usize = 1000;

const UPSERT_ROWS: usize = 2000;

/// A command has at most this much, or else one document.
const COMMAND_BYTES: usize = 8 << 20;

impl MongoBackend {
    /// Refuses a collection that would drop or repeat documents without a word. The manager knows
    /// of such a one only if it has looked since the collection was made.
    pub(crate) async fn check_loadable(&self, target: &Target) -> Result<()> {
        let namespace = Some(target.namespace());
        if *self.loadable.lock() != namespace {
            if let Some(kind) = self.read_only_kind(target).await? {
                return Err(kind.refusal(target.name()));
            }
            *self.loadable.lock() = namespace;
        }
        Ok(())
    }
}

pub(crate) async fn insert(link: &Link, target: &Target, changes: Vec<Change>) -> Result<Loaded> {
    let changes: Arc<[Change]> = changes.into();
    let encode_from = |start: usize| {
        let changes = Arc::clone(&changes);
        let rows = if start == 0 { FIRST_ROWS } else { usize::MAX };
        tokio::task::spawn_blocking(move || {
            let documents = changes.iter().skip(start).take(rows).filter_map(|change| {
                Some(convert::to_raw(Some(&change.key), change.body.as_ref()?))
            });
            batch(documents)
        })
    };
    let mut stored = 0;
    let mut encoding = encode_from(0);
    while let Some(first) = changes.get(stored) {
        let (documents, count) = match encoding.await.map_err(Error::outcome_unknown)? {
            Ok(encoded) => encoded,
            Err(error) => return stopped(stored, error),
        };
        encoding = encode_from(stored + count);
        let command = rawdoc! { "insert": target.name(), "documents": documents };
        if let Some(refusal) = link.write(target, &first.key, command).await?.refusal() {
            let place = stored + refusal.index;
            let change = changes.get(place).unwrap_or(first);
            return stopped(place, statement::refusal_of(change, refusal.code, &refusal.message));
        }
        stored += count;
    }
    Ok(Loaded { stored, refusal: None })
}

/// Upserts as many changes as one command takes. One that is refused is then written alone, which
/// either works or says why not.
pub(crate) async fn replace(link: &Link, target: &Target, changes: &[Change]) -> Result<Loaded> {
    let mut stored = 0;
    while let Some(first) = changes.get(stored) {
        let updates = changes.iter().skip(stored).take(UPSERT_ROWS).filter_map(|change| {
            Some(statement::update(change, change.body.as_ref()?, KeySource::Change))
        });
        let (updates, count) = match batch(updates) {
            Ok(encoded) => encoded,
            Err(error) => return stopped(stored, error),
        };
        let command = rawdoc! { "update": target.name(), "updates": updates };
        let written = link.write(target, &first.key, command).await?;
        stored += written.refusal().map_or(count, |refusal| refusal.index);
        if let Some(refused) = changes.get(stored).filter(|_| written.refusal().is_some()) {
            if let Err(error) = commit::write_alone(link, target, refused).await {
                return stopped(stored, error);
            }
            stored += 1;
        }
    }
    Ok(Loaded { stored, refusal: None })
}

/// As many of the first items as fit one command, and their count, or why not even the first does.
fn batch(items: impl Iterator<Item = Result<RawDocumentBuf>>) -> Result<(RawArrayBuf, usize)> {
    let mut batch = RawArrayBuf::new();
    let mut count = 0;
    for item in items {
        let fits = |item: &RawDocumentBuf| {
            count == 0 || batch.as_bytes().len() + item.as_bytes().len() <= COMMAND_BYTES
        };
        match item {
            Ok(item) if fits(&item) => batch.push(item),
            Err(error) if count == 0 => return Err(error),
            _ => break,
        }
        count += 1;
    }
    Ok((batch, count))
}

fn stopped(stored: usize, error: Error) -> Result<Loaded> {
    match error.kind() {
        ErrorKind::Conflict | ErrorKind::Duplicate | ErrorKind::Invalid => {
            Ok(Loaded { stored, refusal: Some(error) })
        }
        _ => Err(error),
    }
}
