//! The command that carries out one change, and what its reply means. Pure.

use bson::{RawArrayBuf, RawBson, RawDocumentBuf, rawbson, rawdoc};
use lockstead_core::{
    Body, Error, Key, Result,
    seam::{Change, Expect},
    value::{self, Kind},
};

use crate::{
    convert,
    error::{self, Duplicate},
    link::Written,
};

/// Where a replacement's `_id` comes from. Only with one does the server see that a document is
/// unchanged, and then keep it out of change streams.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeySource {
    /// From the change, which is the quick way.
    Change,
    /// From the stored document, whose key a collation may allow to be spelt differently.
    Stored,
}

pub(crate) fn selector(key: &Key) -> Result<RawDocumentBuf> {
    // `$eq`, so that a key that looks like an operator or a regex stays a value.
    Ok(rawdoc! { "_id": { "$eq": convert::key_to_raw(key)? } })
}

/// The command that reads one document.
pub(crate) fn find(collection: &str, key: &Key) -> Result<RawDocumentBuf> {
    Ok(rawdoc! { "find": collection, "filter": selector(key)?, "limit": 1, "singleBatch": true })
}

/// The write command that carries out a change.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Insert,
    Update,
    Delete,
}

impl Verb {
    pub(crate) fn of(change: &Change) -> Self {
        match (&change.body, change.expect) {
            (None, _) => Self::Delete,
            (Some(_), Expect::Absent) => Self::Insert,
            (Some(_), _) => Self::Update,
        }
    }

    /// The command with these [statements](of).
    pub(crate) fn command(self, collection: &str, statements: RawArrayBuf) -> RawDocumentBuf {
        match self {
            Self::Insert => rawdoc! { "insert": collection, "documents": statements },
            Self::Update => rawdoc! { "update": collection, "updates": statements },
            Self::Delete => rawdoc! { "delete": collection, "deletes": statements },
        }
    }
}

/// A change's part of its command. An expected revision is for the caller to check.
pub(crate) fn of(change: &Change, key_source: KeySource) -> Result<RawDocumentBuf> {
    match (&change.body, Verb::of(change)) {
        (None, _) => Ok(rawdoc! { "q": selector(&change.key)?, "limit": 1 }),
        (Some(body), Verb::Insert) => convert::to_raw(Some(&change.key), body),
        (Some(body), _) => update(change, body, key_source),
    }
}

/// The command for one change.
pub(crate) fn command(change: &Change, key_source: KeySource) -> Result<RawDocumentBuf> {
    let statements = RawArrayBuf::from_iter([of(change, key_source)?]);
    Ok(Verb::of(change).command(change.collection.as_str(), statements))
}

/// The statement of an `update` command that stores `body`.
pub(crate) fn update(
    change: &Change,
    body: &Body,
    key_source: KeySource,
) -> Result<RawDocumentBuf> {
    let replacement = replacement(change, body, key_source)?;
    Ok(rawdoc! { "q": selector(&change.key)?, "u": replacement, "upsert": may_create(change) })
}

pub(crate) fn may_create(change: &Change) -> bool {
    change.expect != Expect::Present
}

/// The document, or the pipeline, that takes a stored document's place.
pub(crate) fn replacement(change: &Change, body: &Body, key_source: KeySource) -> Result<RawBson> {
    // Equal numbers are one key, and the stored one must keep its type.
    let may_differ = matches!(value::Kind::of(change.key.value()), Kind::Number | Kind::Object);
    // A replacement may not have a name such as `$schema` at its top, but a literal may.
    if key_source == KeySource::Change && !may_differ && !has_dollar_field(body)? {
        return Ok(convert::to_raw(Some(&change.key), body)?.into());
    }
    let fields = convert::to_raw(None, body)?;
    let whole = rawdoc! { "$mergeObjects": [{ "_id": "$_id" }, { "$literal": fields }] };
    Ok(rawbson!([{ "$replaceWith": whole }]))
}

fn has_dollar_field(body: &Body) -> Result<bool> {
    let is_dollar = |name: &String| name.starts_with('$');
    Ok(body.as_str().contains("\"$")
        && body.json()?.as_object().is_some_and(|fields| fields.keys().any(is_dollar)))
}

/// Whether the server refused the change's spelling of the key, so that the stored one must be used.
pub(crate) fn needs_stored_key(written: &Written, key_source: KeySource) -> bool {
    key_source == KeySource::Change
        && written.refusal().is_some_and(|refusal| refusal.code == error::IMMUTABLE_FIELD)
}

/// Whether the reply to a change's own command says that it was carried out.
pub(crate) fn check(change: &Change, written: &Written) -> Result<()> {
    match written.refusal() {
        Some(refusal) => Err(refusal_of(change, refusal.code, &refusal.message)),
        None if written.count == 0 && change.expect == Expect::Present => change.check(None),
        None => Ok(()),
    }
}

/// Names the document or the unique index, if that is what a refusal is about.
pub(crate) fn refusal_of(change: &Change, code: i32, message: &str) -> Error {
    match error::duplicate(code, message, &change.collection) {
        Some(Duplicate::Key) => change.already_exists(),
        Some(Duplicate::Indexed(duplicate)) => duplicate,
        None => error::of_code(code, message),
    }
}
