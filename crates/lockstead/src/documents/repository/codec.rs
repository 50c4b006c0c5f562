//! Between a value, which has its key inside, and a stored key and body.

use lockstead_core::{Body, Error, Key, Result, value};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Document, merge::merge};
use crate::documents::{Collection, json::exact};

pub(super) fn key<K: Serialize + ?Sized>(key: &K) -> Result<Key> {
    exact(key).and_then(Key::new).map_err(|e| e.context("the key"))
}

pub(super) fn decode<T: Document>(key: &Key, body: &Body) -> Result<T> {
    if let Some(value) = from_text(key, body) {
        return Ok(value);
    }
    let mut json = body.json()?.clone();
    if let Some(fields) = json.as_object_mut() {
        fields.insert(T::KEY_FIELD.to_owned(), key.value().clone());
    }
    serde_json::from_value(value::relaxed(json)).map_err(|e| {
        let name = T::COLLECTION;
        Error::invalid(format!("document {key} in `{name}` does not fit its type: {e}"))
    })
}

/// The common case, without a tree. It declines a document that spells out a 64-bit integer, has a
/// field of its own with the key's name, or does not fit.
fn from_text<T: Document>(key: &Key, body: &Body) -> Option<T> {
    let fields = body.as_str().strip_prefix('{')?;
    let mut text = Vec::with_capacity(fields.len() + key.as_bytes().len() + 64);
    text.push(b'{');
    serde_json::to_writer(&mut text, T::KEY_FIELD).ok()?;
    text.push(b':');
    serde_json::to_writer(&mut text, key.value()).ok()?;
    text.extend((fields != "}").then_some(b','));
    text.extend_from_slice(fields.as_bytes());
    let text = str::from_utf8(&text).ok().filter(|text| !text.contains("\"$numberLong\""))?;
    serde_json::from_str(text).ok()
}

/// A value without its key.
fn fields<T: Document>(value: &T) -> Result<Value> {
    let mut json = exact(value).map_err(|e| e.context("the document"))?;
    if let Some(fields) = json.as_object_mut() {
        fields.shift_remove(T::KEY_FIELD);
    }
    Ok(json)
}

fn normal_fields<T: Document>(value: &T) -> Result<Value> {
    let mut json = fields(value)?;
    value::normalize(&mut json).map(|()| json)
}

/// What to store for a value that has nothing to be merged with.
pub(super) fn fresh<T: Document>(collection: &Collection, value: &T) -> Result<(Key, Body)> {
    let key = key(value.key())?;
    let body = collection.body_of_json(&key, fields(value)?)?;
    Ok((key, body))
}

impl Collection {
    /// What to store so that `stored` gets only the changes that lead from `before` to `after`, where
    /// `before` is what some type makes of `stored`. Fields and BSON types that it does not know stay.
    pub fn merged(&self, stored: &Body, before: Value, after: Value) -> Result<Value> {
        let normal = |mut json| value::normalize(&mut json).map(|()| json);
        let is_bson = self.storage.backend().known_capabilities().has_bson_types;
        Ok(merge(stored.json()?, &normal(before)?, normal(after)?, None, is_bson))
    }
}

/// What to store for a value in place of `stored`.
pub(super) fn merged<T: Document>(
    collection: &Collection,
    key: &Key,
    stored: &Body,
    value: &T,
) -> Result<Body> {
    let new_key = self::key(value.key())?;
    if new_key != *key {
        return Err(Error::invalid(format!(
            "the key of document {key} was changed to {new_key}; insert a new document instead"
        )));
    }
    // If the document does not fit the type, all that the value has counts as changed.
    let base = decode::<T>(key, stored).and_then(|read| normal_fields(&read)).unwrap_or(json!({}));
    let is_bson = collection.storage.backend().known_capabilities().has_bson_types;
    let json = merge(stored.json()?, &base, normal_fields(value)?, Some(T::SHAPE), is_bson);
    let body = collection.body_of_json(key, json)?;
    // Kept fields can clash with new ones, as under an alias that the merge was not told of.
    decode::<T>(key, &body).map_err(|e| {
        e.context("not saved, since it could not be read back (a nested struct with serde aliases must derive `Fields`)")
    })?;
    Ok(body)
}
