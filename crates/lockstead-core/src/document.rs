//! A document: its key, its body and its revision.

use std::{
    cmp::Ordering,
    fmt,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Error, Result, value};

/// The field that carries a document's key in files.
pub const KEY_FIELD: &str = "_id";

/// What identifies a document in its collection: usually text, but any value that MongoDB accepts
/// as an `_id`.
///
/// Keys sort as MongoDB sorts `_id`, and equal numbers are one key.
#[derive(Clone, Debug)]
pub struct Key {
    value: Value,
    bytes: Vec<u8>,
}

impl Key {
    /// The most bytes in the text of a key that Lockstead writes.
    pub const MAX_BYTES: usize = 1024;

    /// The key for a JSON or Extended JSON value.
    pub fn new(mut value: Value) -> Result<Self> {
        value::normalize(&mut value)?;
        Ok(Self::stored(value))
    }

    /// The key for a value that is already in [normal form](value::normalize).
    #[doc(hidden)]
    pub fn stored(value: Value) -> Self {
        Self { bytes: value::key_bytes(&value), value }
    }

    /// Refuses a key that some back end could not store.
    #[doc(hidden)]
    pub fn check_writable(&self) -> Result<()> {
        fn has_dollar_name(value: &Value) -> bool {
            let fields =
                value.as_object().filter(|_| value::Kind::of(value) == value::Kind::Object);
            fields
                .into_iter()
                .flatten()
                .any(|(name, field)| name.starts_with('$') || has_dollar_name(field))
        }
        let size = self.as_str().map_or_else(|| self.value.to_string().len(), str::len);
        if matches!(value::Kind::of(&self.value), value::Kind::Array | value::Kind::Other)
            || has_dollar_name(&self.value)
        {
            Err(Error::invalid(
                "a key cannot be an array, a value such as a regex, or an object with a `$` name",
            ))
        } else if size == 0 || size > Self::MAX_BYTES {
            let limit = Self::MAX_BYTES;
            Err(Error::invalid(format!("a key has 1 to {limit} bytes, and this one has {size}")))
        } else {
            Ok(())
        }
    }

    /// Refuses to store a document under this key if its own `_id` is another.
    #[doc(hidden)]
    pub fn check_same(&self, own: Option<&Self>) -> Result<()> {
        own.filter(|own| *own != self).map_or(Ok(()), |own| {
            Err(Error::invalid(format!(
                "the document's `_id` is {own}, but it is being stored under the key {self}; remove or rename its `_id`"
            )))
        })
    }

    /// The key as Extended JSON.
    pub fn value(&self) -> &Value {
        &self.value
    }

    /// The key's text, if it is text.
    pub fn as_str(&self) -> Option<&str> {
        self.value.as_str()
    }

    /// Bytes that are equal, and sort, as the keys do.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self::stored(text.into())
    }
}

impl From<String> for Key {
    fn from(text: String) -> Self {
        Self::stored(text.into())
    }
}

impl From<&String> for Key {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<i64> for Key {
    fn from(number: i64) -> Self {
        Self::stored(number.into())
    }
}

impl From<bson::oid::ObjectId> for Key {
    fn from(id: bson::oid::ObjectId) -> Self {
        Self::stored(value::from_bson(id.into()))
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for Key {}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes.cmp(&other.bytes)
    }
}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.value)
    }
}

/// The fields of a document: a JSON object in [normal form](value::normalize), without the key.
///
/// It is kept as text and parsed on first use, so a read that only passes it on costs no parse.
#[derive(Clone, Debug)]
pub struct Body(Arc<Forms>);

#[derive(Debug)]
struct Forms {
    text: String,
    parsed: OnceLock<Value>,
}

impl Body {
    /// The most bytes of compact JSON in a body.
    pub const MAX_BYTES: usize = 16 << 20;

    /// Checks and normalises a JSON object, and takes its `_id` out as the key if it has one.
    #[doc(hidden)]
    pub fn split(json: Value) -> Result<(Option<Key>, Self)> {
        let Split { key, body } =
            Split::deserialize(json).map_err(|e| Error::invalid(e.to_string()))?;
        Ok((key, body))
    }

    /// The body of the document `key`. An `_id` in `json` must be that key.
    #[doc(hidden)]
    pub fn for_key(key: &Key, json: Value) -> Result<Self> {
        let (own, body) = Self::split(json)?;
        key.check_same(own.as_ref()).map(|()| body)
    }

    /// The error for a document past [`Self::MAX_BYTES`].
    #[doc(hidden)]
    pub fn too_large() -> Error {
        Error::invalid(format!("the document is over the limit of {} MiB", Self::MAX_BYTES >> 20))
    }

    /// A body from the compact text of an object that is already in normal form.
    #[doc(hidden)]
    pub fn stored(text: String) -> Self {
        Self(Arc::new(Forms { text, parsed: OnceLock::new() }))
    }

    /// A copy that shares no parsed form, which takes several times the memory of the text.
    #[doc(hidden)]
    pub fn unparsed(&self) -> Self {
        Self::stored(self.0.text.clone())
    }

    /// The body as compact Extended JSON.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// The body as a JSON object. Fails only if the stored text is damaged.
    pub fn json(&self) -> Result<&Value> {
        if let Some(json) = self.0.parsed.get() {
            return Ok(json);
        }
        let fields: Map<_, _> = serde_json::from_str(&self.0.text)
            .map_err(|e| Error::incompatible(format!("a stored document cannot be read: {e}")))?;
        Ok(self.0.parsed.get_or_init(|| fields.into()))
    }

    /// Reads the body into a type. A 64-bit integer reads as a number whatever its spelling.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        let result = if self.0.text.contains("\"$numberLong\"") {
            serde_json::from_value(value::relaxed(self.json()?.clone()))
        } else {
            serde_json::from_str(&self.0.text)
        };
        result.map_err(|e| Error::invalid(format!("the document does not fit its type: {e}")))
    }
}

impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        self.0.text == other.0.text
    }
}

/// A document as a file has it. Deserialising one checks and normalises it.
#[derive(Debug)]
pub struct Split {
    /// Its `_id`, if it has one.
    pub key: Option<Key>,
    /// The rest.
    pub body: Body,
}

impl<'de> Deserialize<'de> for Split {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        let (text, key) = value::rewrite(json)?;
        let check = || {
            if text.len() > Body::MAX_BYTES {
                return Err(Body::too_large());
            }
            if !text.starts_with('{') || text.starts_with("{\"$") {
                let kind = value::Kind::of(&text.parse().unwrap_or_default());
                if kind != value::Kind::Object {
                    return Err(Error::invalid(format!("a document is a JSON object, not {kind}")));
                }
            }
            Ok(Self { key: key.map(Key::new).transpose()?, body: Body::stored(text) })
        };
        check().map_err(serde::de::Error::custom)
    }
}

/// The state of a document at one time. Opaque, compared only for equality, valid in one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Revision(pub u128);

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl FromStr for Revision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        u128::from_str_radix(text, 16)
            .map(Self)
            .map_err(|_| Error::invalid("that is not a revision: pass one that a read returned"))
    }
}

/// A document as it was read.
#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    /// What identifies it.
    pub key: Key,
    /// What a conditional write must name.
    pub revision: Revision,
    /// Its fields.
    pub body: Body,
}

impl Document {
    /// The document as files hold it: one line of Extended JSON, with the key first as `_id`.
    ///
    /// Fails if another program gave the document an `_id` field that is not its key.
    pub fn to_line(&self) -> Result<String> {
        let rest = self.without_own_id()?;
        let fields = rest.as_deref().unwrap_or(self.body.as_str()).strip_prefix('{').unwrap_or("}");
        let comma = if fields == "}" { "" } else { "," };
        Ok(format!("{{\"{KEY_FIELD}\":{}{comma}{fields}", self.key))
    }

    /// The body's other fields, if it has an `_id`, which a reader would take for the key.
    fn without_own_id(&self) -> Result<Option<String>> {
        // Most bodies need no parse.
        if !self.body.as_str().contains("\"_id\"") {
            return Ok(None);
        }
        let json = self.body.json()?;
        let Some(own) = json.get(KEY_FIELD) else { return Ok(None) };
        if !Key::new(own.clone()).is_ok_and(|own| own == self.key) {
            return Err(Error::incompatible(format!(
                "document {} has an `_id` field that is not its key, and a line has room for only one `_id`; rename or remove the field",
                self.key
            )));
        }
        let mut fields = json.as_object().cloned().unwrap_or_default();
        fields.shift_remove(KEY_FIELD);
        Ok(Some(Value::Object(fields).to_string()))
    }
}
