//! Lockstead's own records as JSON. Each carries a format number, so that an older version leaves
//! a newer one's records alone.

use std::time::Duration;

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Durability, Outcome, Record, RecordWrite, Version},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::deadlines::Deadlines;

/// The `format` field of a record. Only the current format can be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub(crate) struct Format;

const CURRENT: u32 = 1;

impl From<Format> for u32 {
    fn from(_: Format) -> Self {
        CURRENT
    }
}

impl TryFrom<u32> for Format {
    type Error = String;

    fn try_from(format: u32) -> Result<Self, String> {
        if format == CURRENT {
            return Ok(Self);
        }
        Err(format!(
            "it has format {format}, and this version of Lockstead reads {CURRENT}; upgrade Lockstead"
        ))
    }
}

pub(crate) fn decode<T: DeserializeOwned>(record: &Record) -> Result<T> {
    serde_json::from_str(&record.value).map_err(|e| {
        Error::incompatible(format!("the record {:?} cannot be read: {e}", record.key))
    })
}

/// Our records are plain structs with text keys, which always serialise.
pub(crate) fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// For leaving a field out of a record.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Reads a record as of every acknowledged write.
pub(crate) async fn fetch(
    backend: &Deadlines,
    namespace: &Namespace,
    key: &str,
) -> Result<Option<Record>> {
    backend.read(|b| b.read_record(namespace, key)).await
}

/// The same, decoded and with its version, or the default if there is none.
pub(crate) async fn read<T: DeserializeOwned + Default>(
    backend: &Deadlines,
    namespace: &Namespace,
    key: &str,
) -> Result<(Option<Version>, T)> {
    match fetch(backend, namespace, key).await? {
        Some(record) => Ok((Some(record.version), decode(&record)?)),
        None => Ok((None, T::default())),
    }
}

/// The records whose keys lie between two bounds, `size` at a time.
pub(crate) fn pages<'a>(
    backend: &'a Deadlines,
    namespace: &'a Namespace,
    [after, before]: [&'a str; 2],
    size: usize,
) -> BoxStream<'a, Result<Vec<Record>>> {
    paged(after, size, move |after| async move {
        backend.read(|b| b.list_records(namespace, &after, before, size)).await
    })
}

/// The same for a poll, which can do with stale records.
pub(crate) fn peeked_pages<'a>(
    backend: &'a Deadlines,
    namespace: &'a Namespace,
    [after, before]: [&'a str; 2],
    size: usize,
) -> BoxStream<'a, Result<Vec<Record>>> {
    paged(after, size, move |after| async move {
        backend.read(|b| b.peek_records(namespace, &after, before, size)).await
    })
}

fn paged<'a, F>(
    after: &str,
    size: usize,
    page_after: impl Fn(String) -> F + Copy + Send + 'a,
) -> BoxStream<'a, Result<Vec<Record>>>
where
    F: Future<Output = Result<Vec<Record>>> + Send + 'a,
{
    let pages = stream::try_unfold(Some(after.to_owned()), move |after| async move {
        let Some(after) = after else { return Ok(None) };
        let page = page_after(after).await?;
        let next = page.last().filter(|_| page.len() == size).map(|last| last.key.clone());
        Ok(Some((page, next)))
    });
    pages.boxed()
}

/// Writes a record over the version that was read.
pub(crate) async fn write(
    backend: &Deadlines,
    namespace: &Namespace,
    (key, expect): (&str, Option<Version>),
    value: &(impl Serialize + Sync),
    durability: Durability,
    notify: &[&str],
) -> Result<Outcome<Version>> {
    let notify = notify.iter().map(ToString::to_string).collect();
    let write =
        RecordWrite { key: key.to_owned(), expect, value: encode(value), durability, notify };
    backend.write(|b| b.put_record(namespace, write)).await
}

/// A time as records hold it.
pub(crate) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

/// 53 bits, so that any JSON tool can show a record exactly.
pub(crate) fn random_id() -> u64 {
    rand::random::<u64>() >> 11
}
