//! Between raw BSON and Lockstead's JSON, without an intermediate tree.

use bson::{Bson, RawBsonRef, RawDocument, RawDocumentBuf, Timestamp, raw::CStr};
use lockstead_core::{Body, Document, Error, KEY_FIELD, Key, Result, Revision, value};
use serde::{
    Serialize, Serializer,
    ser::{Error as _, SerializeMap, SerializeSeq},
};
use serde_json::Value;

/// MongoDB's limit. Arrays of small numbers are several times larger as BSON than as JSON.
const MAX_BSON_BYTES: usize = 16 << 20;

/// The normal form spells each BSON value one way, so its hash changes with any edit.
pub(crate) fn revision(body: &Body) -> Revision {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(body.as_str().as_bytes()).finalize_xof().fill(&mut bytes);
    Revision(u128::from_be_bytes(bytes))
}

pub(crate) fn to_document(raw: &RawDocument) -> Result<Document> {
    let id = raw.get(KEY_FIELD).map_err(unreadable)?.unwrap_or(RawBsonRef::Null);
    let key = Key::stored(serde_json::to_value(Json(id)).map_err(unreadable)?);
    let mut text = Vec::with_capacity(raw.as_bytes().len() + 64);
    let fields = Fields { raw, without: Some(KEY_FIELD) };
    serde_json::to_writer(&mut text, &fields).map_err(unreadable)?;
    let body = Body::stored(String::from_utf8(text).map_err(unreadable)?);
    Ok(Document { key, revision: revision(&body), body })
}

pub(crate) fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::incompatible(format!("MongoDB returned a document that cannot be read: {cause}"))
}

/// The document to store, with `_id` first if a key is given.
pub(crate) fn to_raw(key: Option<&Key>, body: &Body) -> Result<RawDocumentBuf> {
    let fields = body.json()?.as_object().into_iter().flatten();
    let id = key.map(|key| (KEY_FIELD, key.value()));
    let mut raw = RawDocumentBuf::new();
    for (name, field) in id.into_iter().chain(fields.map(|(name, field)| (name.as_str(), field))) {
        let name = <&CStr>::try_from(name).map_err(unreadable)?;
        match field {
            Value::String(text) => raw.append(name, text.as_str()),
            other => match value::to_bson(other)? {
                Bson::Timestamp(Timestamp { time: 0, increment: 0 }) => {
                    return Err(Error::invalid(format!(
                        "MongoDB would replace the zero timestamp in `{name}` with the current time"
                    )));
                }
                bson => raw.append(name, bson::RawBson::try_from(bson).map_err(unreadable)?),
            },
        }
    }
    if raw.as_bytes().len() > MAX_BSON_BYTES {
        return Err(Error::invalid("as BSON, the document is over MongoDB's limit of 16 MiB"));
    }
    Ok(raw)
}

/// Serialises as [`value::from_bson`] would convert.
struct Json<'a>(RawBsonRef<'a>);

struct Fields<'a> {
    raw: &'a RawDocument,
    without: Option<&'a str>,
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            RawBsonRef::String(text) => serializer.serialize_str(text),
            RawBsonRef::Document(raw) => Fields { raw, without: None }.serialize(serializer),
            RawBsonRef::Array(items) => {
                let mut array = serializer.serialize_seq(None)?;
                for item in items {
                    array.serialize_element(&Json(item.map_err(S::Error::custom)?))?;
                }
                array.end()
            }
            other => {
                value::from_bson(other.try_into().map_err(S::Error::custom)?).serialize(serializer)
            }
        }
    }
}

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        for field in self.raw {
            let (name, value) = field.map_err(S::Error::custom)?;
            if Some(name.as_str()) != self.without {
                object.serialize_entry(name.as_str(), &Json(value))?;
            }
        }
        object.end()
    }
}
