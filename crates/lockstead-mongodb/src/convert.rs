//! Between raw BSON and Lockstead's JSON, without an intermediate tree.

use bson::{
    RawArray, RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, Timestamp,
    raw::{CStr, cstr},
};
use lockstead_core::{Body, Document, Error, KEY_FIELD, Key, Result, Revision, value};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
    ser::{Error as _, SerializeMap, SerializeSeq},
};
use serde_json::Map;

/// MongoDB's limit. Arrays of small numbers are several times larger as BSON than as JSON.
const MAX_BSON_BYTES: usize = 16 << 20;

/// The normal form spells each BSON value one way, so its hash changes with any edit.
pub(crate) fn revision(body: &Body) -> Revision {
    let mut bytes = [0; 16];
    blake3::Hasher::new().update(body.as_str().as_bytes()).finalize_xof().fill(&mut bytes);
    Revision(u128::from_be_bytes(bytes))
}

pub(crate) fn key_of(raw: &RawDocument) -> Result<Key> {
    let id = raw.get(KEY_FIELD).map_err(unreadable)?.unwrap_or(RawBsonRef::Null);
    to_json(id).map(Key::stored)
}

/// A value in normal form.
pub(crate) fn to_json(value: RawBsonRef<'_>) -> Result<serde_json::Value> {
    serde_json::to_value(Json(value)).map_err(unreadable)
}

pub(crate) fn to_document(raw: &RawDocument) -> Result<Document> {
    let key = key_of(raw)?;
    let mut text = Vec::with_capacity(raw.as_bytes().len() + 64);
    let fields = Fields { raw, without: Some(KEY_FIELD) };
    serde_json::to_writer(&mut text, &fields)
        .map_err(|e| unreadable(format_args!("{key}: {e}")))?;
    let body = Body::stored(String::from_utf8(text).map_err(unreadable)?);
    Ok(Document { key, revision: revision(&body), body })
}

pub(crate) fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::incompatible(format!("MongoDB returned a document that cannot be read: {cause}"))
}

/// The documents of one batch of a cursor.
pub(crate) fn rows(batch: &RawArray) -> Result<Vec<&RawDocument>> {
    let row = |item: bson::error::Result<_>| match item.map_err(unreadable)? {
        RawBsonRef::Document(row) => Ok(row),
        _ => Err(unreadable("it is no object")),
    };
    batch.into_iter().map(row).collect()
}

pub(crate) fn key_to_raw(key: &Key) -> Result<RawBson> {
    Encode(None).deserialize(key.value()).map_err(unreadable)
}

/// The document to store, with `_id` first if a key is given.
pub(crate) fn to_raw(key: Option<&Key>, body: &Body) -> Result<RawDocumentBuf> {
    // An empty document, with room for what is to come.
    let mut empty = Vec::with_capacity(body.as_str().len() + 128);
    empty.extend([5, 0, 0, 0, 0]);
    let mut start = RawDocumentBuf::from_bytes(empty).map_err(unreadable)?;
    if let Some(key) = key {
        start.append(cstr!("_id"), key_to_raw(key)?);
    }
    let encoded =
        Encode(Some(start)).deserialize(&mut serde_json::Deserializer::from_str(body.as_str()));
    let RawBson::Document(raw) = encoded.map_err(unreadable)? else {
        return Err(unreadable("it is no object"));
    };
    if raw.as_bytes().len() > MAX_BSON_BYTES {
        return Err(Error::invalid("as BSON, the document is over MongoDB's limit of 16 MiB"));
    }
    let is_zero =
        |value: &RawBsonRef<'_>| value.as_timestamp() == Some(Timestamp { time: 0, increment: 0 });
    if body.as_str().contains("$timestamp")
        && let Some((name, _)) = raw.iter().flatten().find(|(_, value)| is_zero(value))
    {
        return Err(Error::invalid(format!(
            "MongoDB would replace the zero timestamp in `{name}` with the current time"
        )));
    }
    Ok(raw)
}

/// Reads JSON in normal form as [`value::to_bson`] would convert it. An object's fields are
/// appended to the given document, if any.
struct Encode(Option<RawDocumentBuf>);

impl<'de> DeserializeSeed<'de> for Encode {
    type Value = RawBson;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<RawBson, D::Error> {
        json.deserialize_any(self)
    }
}

struct Encoded(RawBson);

impl<'de> Deserialize<'de> for Encoded {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        Encode(None).deserialize(json).map(Self)
    }
}

impl<'de> Visitor<'de> for Encode {
    type Value = RawBson;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<RawBson, E> {
        Ok(RawBson::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<RawBson, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<RawBson, E> {
        Ok(i32::try_from(number).map_or(RawBson::Int64(number), RawBson::Int32))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<RawBson, E> {
        self.visit_i64(number.try_into().map_err(E::custom)?)
    }

    fn visit_f64<E>(self, number: f64) -> Result<RawBson, E> {
        Ok(number.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<RawBson, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<RawBson, A::Error> {
        let mut array = RawArrayBuf::new();
        while let Some(Encoded(item)) = items.next_element()? {
            array.push(item);
        }
        Ok(array.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<RawBson, A::Error> {
        let mut document = self.0.unwrap_or_default();
        while let Some(value::Name(name)) = fields.next_key()? {
            if value::is_marker(&name) {
                let mut whole = Map::from_iter([(name.into_owned(), fields.next_value()?)]);
                whole.extend(Map::deserialize(MapAccessDeserializer::new(fields))?);
                let bson = value::to_bson(&whole.into()).map_err(de::Error::custom)?;
                return bson.try_into().map_err(de::Error::custom);
            }
            let name = <&CStr>::try_from(&*name).map_err(de::Error::custom)?;
            document.append(name, fields.next_value::<Encoded>()?.0);
        }
        Ok(document.into())
    }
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
            if value::is_marker(name.as_str()) {
                let fault = format!(
                    "it has an ordinary field named `{name}`, which Extended JSON cannot tell from a BSON type; rename it"
                );
                return Err(S::Error::custom(fault));
            }
            if Some(name.as_str()) != self.without {
                object.serialize_entry(name.as_str(), &Json(value))?;
            }
        }
        object.end()
    }
}
