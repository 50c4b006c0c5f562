//! Bulk loads, in order, stopping at the first document that is refused.

use std::sync::Arc;

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use lockstead_core::{
    Error, ErrorKind, Key, Result,
    seam::{Change, Loaded},
};
use mongodb::{Collection, Database, error::ErrorKind as Cause};

use crate::{
    commit::{self, Failure},
    convert, error, update,
};

/// Each insert waits for the journal, so there are few. The first is small, and the rest are
/// encoded on another thread while the server has it.
const FIRST_ROWS: usize = 1000;

const UPSERT_ROWS: usize = 2000;

const COMMAND_BYTES: usize = 8 << 20;

type Target = Collection<RawDocumentBuf>;

pub(crate) async fn insert(target: &Target, changes: Vec<Change>) -> Result<Loaded> {
    let changes: Arc<[Change]> = changes.into();
    let encode_from = |start: usize| {
        let (changes, rows) =
            (Arc::clone(&changes), if start == 0 { FIRST_ROWS } else { usize::MAX });
        tokio::task::spawn_blocking(move || encode(changes.iter().skip(start).take(rows)))
    };
    let (mut stored, mut encoding) = (0, encode_from(0));
    while stored < changes.len() {
        let encoded = match encoding.await.map_err(Error::outcome_unknown)? {
            Ok(encoded) => encoded,
            Err(error) => return stopped(stored, error),
        };
        encoding = encode_from(stored + encoded.len());
        if let Err(failure) = target.insert_many(&encoded).await {
            let place = match &*failure.kind {
                Cause::InsertMany(e) => {
                    e.write_errors.iter().flatten().next().map(|first| stored + first.index)
                }
                _ => None,
            };
            return match place.and_then(|place| Some((place, changes.get(place)?))) {
                Some((place, change)) => {
                    stopped(place, Failure::of_change(failure, change).of_write())
                }
                None => Err(error::of_write(failure)),
            };
        }
        stored += encoded.len();
    }
    Ok(Loaded { stored, refusal: None })
}

/// The longest run of changes, from the first on, that can be encoded, or why the first cannot.
fn encode<'a>(changes: impl Iterator<Item = &'a Change>) -> Result<Vec<RawDocumentBuf>> {
    let mut encoded = Vec::new();
    for (key, body) in changes.filter_map(|change| Some((&change.key, change.body.as_ref()?))) {
        match convert::to_raw(Some(key), body) {
            Ok(raw) => encoded.push(raw),
            Err(error) if encoded.is_empty() => return Err(error),
            Err(_) => break,
        }
    }
    Ok(encoded)
}

/// Upserts as many changes as one command takes. The one that it stops at is written alone, which
/// either works or says why not.
pub(crate) async fn replace(
    database: &Database,
    target: &Target,
    changes: &[Change],
) -> Result<Loaded> {
    let mut stored = 0;
    while stored < changes.len() {
        let (updates, count) = upserts(&changes[stored..])?;
        if count > 0 {
            stored += update::run(database, target.name(), updates, true)
                .await?
                .refused
                .map_or(count, |(place, _)| place);
        }
        if let Some(change) = changes.get(stored) {
            if let Err(failure) = commit::write(target, change, None).await {
                return stopped(stored, failure.of_write());
            }
            stored += 1;
        }
    }
    Ok(Loaded { stored, refusal: None })
}

fn upserts(changes: &[Change]) -> Result<(RawArrayBuf, usize)> {
    let (mut updates, mut count, mut bytes) = (RawArrayBuf::new(), 0, 0);
    for change in changes.iter().take(UPSERT_ROWS) {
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
    Ok((updates, count))
}

fn stopped(stored: usize, error: Error) -> Result<Loaded> {
    match error.kind() {
        ErrorKind::Conflict | ErrorKind::Duplicate | ErrorKind::Invalid => {
            Ok(Loaded { stored, refusal: Some(error) })
        }
        _ => Err(error),
    }
}
