//! JSON merge patches (RFC 7396).

use std::sync::Arc;

use lockstead_core::{
    Body, Document, Error, ErrorKind, KEY_FIELD, Key, MemoryAccount, Result, Revision,
    query::Meter,
    seam::Expect,
    value::{self, Kind},
};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Collection, attempts::Attempts, json::exact, query::offload};

impl Collection {
    /// Applies a JSON merge patch to a document, atomically, and returns the document as it now is.
    /// A null in the patch removes its field, and whatever the patch does not name stays as it is.
    ///
    /// Fails with [`NotFound`](ErrorKind::NotFound) if there is no such document, and with
    /// [`Conflict`](ErrorKind::Conflict) if it is not at `revision`, when one is given.
    pub async fn patch(
        &self,
        key: impl Into<Key>,
        patch: impl Serialize,
        revision: Option<Revision>,
    ) -> Result<Document> {
        self.patch_within(key, patch, revision, &MemoryAccount::default()).await
    }

    /// A [patch](Self::patch) that reserves the memory that it uses, and fails if that is refused.
    pub async fn patch_within(
        &self,
        key: impl Into<Key>,
        patch: impl Serialize,
        revision: Option<Revision>,
        memory: &MemoryAccount,
    ) -> Result<Document> {
        let key = key.into();
        let patch = Arc::new(checked(&key, exact(&patch)?).map_err(|e| e.context("the patch"))?);
        let has_bson_types = self.storage.backend().capabilities().await?.has_bson_types;
        let mut attempts = Attempts::up_to(Attempts::FOR_STATEMENTS);
        loop {
            let absent = || {
                Error::new(
                    ErrorKind::NotFound,
                    format!("document {key} in `{}` does not exist", self.name()),
                )
            };
            let place = (&self.storage.name, self.name());
            let current = memory.read_in_turn(place, self.get(&key)).await?.ok_or_else(absent)?;
            memory.note_size(place, current.body.as_str().len());
            let expect = Expect::Revision(revision.unwrap_or(current.revision));
            let collection = self.clone();
            let patch = Arc::clone(&patch);
            let apply = move |new_meter: &dyn Fn() -> Meter| {
                let meter = new_meter();
                meter.reserve(2 * value::parsed_size(current.body.as_str().as_bytes()))?;
                let mut fields = current.body.json()?.clone();
                merge(&mut fields, &patch, has_bson_types);
                Ok((collection.edited(fields)?, meter.into_reservation()))
            };
            let (body, _reserved) = offload(memory, apply).await?;
            match self.write(key.clone(), expect, body).await {
                Err(error) if revision.is_none() => attempts.pause_after(error).await?,
                result => return result,
            }
        }
    }

    /// The body for a stored document's fields after an edit, which adds nothing of its own.
    pub(super) fn edited(&self, mut fields: Value) -> Result<Body> {
        value::normalize(&mut fields)?;
        if Kind::of(&fields) != Kind::Object {
            return Err(Error::invalid("a document cannot have a field named like a BSON type"));
        }
        if let Some(tag) =
            self.spec().tag.as_ref().filter(|tag| !tag.admits(fields.get(&tag.field)))
        {
            let fault = format!(
                "`{}` says that a document is of `{}`, and cannot be changed",
                tag.field,
                self.name()
            );
            return Err(Error::invalid(fault));
        }
        let text = serde_json::to_string(&fields).map_err(|e| Error::invalid(e.to_string()))?;
        if text.len() > Body::MAX_BYTES { Err(Body::too_large()) } else { Ok(Body::stored(text)) }
    }
}

/// A patch in normal form, without the document's own key.
fn checked(key: &Key, mut patch: Value) -> Result<Value> {
    value::normalize(&mut patch)?;
    if Kind::of(&patch) != Kind::Object {
        return Err(Error::invalid(format!("it must be an object, and is {}", Kind::of(&patch))));
    }
    let own = patch.as_object_mut().and_then(|fields| fields.shift_remove(KEY_FIELD));
    match own.map(Key::stored) {
        Some(own) if own != *key => Err(Error::invalid("a document's key cannot be changed")),
        _ => Ok(patch),
    }
}

/// An Extended JSON value such as a date is replaced whole, and a 64-bit integer stays one.
fn merge(target: &mut Value, patch: &Value, has_bson_types: bool) {
    let Some(changes) = value::object(patch) else {
        *target = value::widened(patch.clone(), value::is_long(target, has_bson_types));
        return;
    };
    if value::object(target).is_none() {
        *target = Map::new().into();
    }
    let Value::Object(fields) = target else { return };
    fields.retain(|name, _| changes.get(name) != Some(&Value::Null));
    for (name, change) in changes.iter().filter(|(_, change)| !change.is_null()) {
        merge(fields.entry(name).or_insert(Value::Null), change, has_bson_types);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_merges_objects_and_replaces_everything_else() {
        let mut target = json!({
            "a": {"b": 1, "c": 2}, "list": [1, 2], "at": {"$date": "2020-01-01T00:00:00Z"},
            "n": {"$numberLong": "1"}, "text": "x",
        });
        let patch = json!({
            "a": {"b": null, "d": 3}, "list": [null], "at": {"day": 1}, "n": 2,
            "text": {"$oid": "000000000000000000000001"}, "new": {"gone": null},
        });
        merge(&mut target, &patch, true);
        let expected = json!({
            "a": {"c": 2, "d": 3}, "list": [null], "at": {"day": 1}, "n": {"$numberLong": "2"},
            "text": {"$oid": "000000000000000000000001"}, "new": {},
        });
        assert_eq!(target.to_string(), expected.to_string());
    }
}
