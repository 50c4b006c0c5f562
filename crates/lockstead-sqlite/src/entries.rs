//! Index entries: a document's values as sort bytes, followed by its key.

use std::collections::BTreeSet;

use lockstead_core::{Body, Error, IndexField, IndexShape, Key, Result, value};
use rusqlite::{Connection, params};
use serde_json::Value;

use crate::{
    catalog::{Collection, Index},
    cut::cut_down,
    error::{SqlResult, damaged},
};

/// The most that one document may add to one index. A long array beside a long string multiplies.
const MAX_BYTES: usize = 64 << 20;

/// The part of a body that some indexes read.
pub(crate) fn indexed_part(indexes: &[Index], body: &Body) -> SqlResult<Body> {
    let outermost = indexes.iter().flat_map(|index| &index.spec.shape.fields).map(|field| {
        let (IndexField::Value(path) | IndexField::Elements(path, _)) = field;
        &path.names()[..1]
    });
    let mut text = String::new();
    cut_down(body.as_str(), &Vec::from_iter(outermost), &mut text)
        .map_err(|e| damaged("a document", e))?;
    Ok(Body::stored(text))
}

/// The distinct values that a body has in an index, as sort bytes.
pub(crate) fn of(shape: &IndexShape, json: &Value) -> Result<BTreeSet<Vec<u8>>> {
    let mut prefixes = vec![Vec::new()];
    for field in &shape.fields {
        let mut values = field.values(json);
        if values.is_empty() {
            // Without an entry, a query on the other fields would miss the document.
            values.push(None);
        }
        let mut extended = Vec::new();
        let mut bytes = 0;
        for (prefix, value) in prefixes.iter().flat_map(|p| values.iter().map(move |v| (p, v))) {
            let mut entry: Vec<u8> = Vec::clone(prefix);
            value::append_sort_bytes(*value, &mut entry);
            bytes += entry.len();
            if bytes > MAX_BYTES {
                let limit = MAX_BYTES >> 20;
                return Err(Error::invalid(format!(
                    "the document would add over {limit} MiB to the index on {shape}"
                )));
            }
            extended.push(entry);
        }
        prefixes = extended;
    }
    Ok(prefixes.into_iter().collect())
}

/// The least byte string above everything that starts with `prefix`, which ends on a whole value.
pub(crate) fn beyond(prefix: &[u8]) -> Vec<u8> {
    [prefix, &[0xFF]].concat()
}

/// Refuses a body whose values in a unique index are another document's.
pub(crate) fn check_unique(
    connection: &Connection,
    (collection, index): (&Collection, &Index),
    (key, json): (&Key, &Value),
) -> SqlResult<()> {
    let shape = &index.spec.shape;
    let Some(shown) = shape.unique.then(|| shape.unique_values(json)).flatten() else {
        return Ok(());
    };
    let bytes = value::sort_bytes;
    let unique: Vec<u8> =
        shape.unique_fields().iter().flat_map(|field| field.values(json)).flat_map(bytes).collect();
    let mut tags: Vec<_> =
        shape.unique_among.iter().map(|tag| bytes(Some(&tag.as_str().into()))).collect();
    if tags.is_empty() {
        tags.push(Vec::new());
    }
    let mut rivals = connection.prepare_cached(
        "SELECT entry FROM entries WHERE idx = ? AND entry > ? AND entry < ? AND entry != ?",
    )?;
    for values in tags.iter().map(|tag| [&tag[..], &unique].concat()) {
        if rivals.exists(params![
            index.id,
            values,
            beyond(&values),
            [&values, key.as_bytes()].concat()
        ])? {
            return Err(Error::duplicate(&collection.name, index.spec.name.as_str(), &shown).into());
        }
    }
    Ok(())
}

/// Adds one entry. A build and a write may both add the same one.
pub(crate) fn insert(
    connection: &Connection,
    index: &Index,
    values: &[u8],
    key: &Key,
    document: i64,
) -> SqlResult<()> {
    connection
        .prepare_cached("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)")?
        .execute(params![index.id, [values, key.as_bytes()].concat(), document])?;
    Ok(())
}

pub(crate) fn remove(
    connection: &Connection,
    index: &Index,
    values: &[u8],
    key: &Key,
) -> SqlResult<()> {
    connection
        .prepare_cached("DELETE FROM entries WHERE idx = ? AND entry = ?")?
        .execute(params![index.id, [values, key.as_bytes()].concat()])?;
    Ok(())
}
