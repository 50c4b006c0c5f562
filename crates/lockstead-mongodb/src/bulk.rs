//! One command that changes a fence record and a document, on servers that have `bulkWrite` (8.0 and
//! later). It saves a fenced write one round trip of three. Pure.

use bson::{RawDocument, RawDocumentBuf, oid::ObjectId, rawdoc};
use lockstead_core::{Result, seam::Change};
use serde::Deserialize;

use crate::{
    convert,
    link::{Refusal, Written},
    register,
    statement::{self, KeySource, Verb},
};

/// The command, which goes to the database `admin`.
pub(crate) fn command(database: &str, fence: &str, change: &Change) -> Result<RawDocumentBuf> {
    let touch =
        rawdoc! { "update": 0, "filter": { "_id": fence }, "updateMods": register::count_commit() };
    let write = match (&change.body, Verb::of(change)) {
        (None, _) => rawdoc! { "delete": 1, "filter": statement::selector(&change.key)? },
        (Some(body), Verb::Insert) => {
            rawdoc! { "insert": 1, "document": convert::to_raw(Some(&change.key), body)? }
        }
        (Some(body), _) => rawdoc! {
            "update": 1, "filter": statement::selector(&change.key)?,
            "updateMods": statement::replacement(change, body, KeySource::Change)?,
            "upsert": statement::may_create(change),
        },
    };
    let [records, documents] = [register::COLLECTION, change.collection.as_str()]
        .map(|collection| rawdoc! { "ns": format!("{database}.{collection}") });
    Ok(rawdoc! { "bulkWrite": 1, "ops": [touch, write], "nsInfo": [records, documents] })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    cursor: Cursor,
    election_id: Option<ObjectId>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cursor {
    first_batch: Vec<Outcome>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    #[serde(default)]
    n: usize,
    n_modified: Option<usize>,
    upserted: Option<serde::de::IgnoredAny>,
    code: Option<i32>,
    #[serde(default)]
    errmsg: String,
}

/// What commands of their own would have answered, up to the first that was refused.
pub(crate) fn replies(reply: &RawDocument) -> Result<Vec<Written>> {
    let Reply { cursor, election_id } =
        bson::deserialize_from_slice(reply.as_bytes()).map_err(convert::unreadable)?;
    let written = |Outcome { n, n_modified, upserted, code, errmsg }| Written {
        count: n,
        n_modified,
        upserted: Vec::from_iter(upserted),
        election_id,
        write_errors: Vec::from_iter(code.map(|code| Refusal { index: 0, code, message: errmsg })),
        write_concern_error: None,
    };
    Ok(cursor.first_batch.into_iter().map(written).collect())
}
