//! Reading a `mongodump`'s `.bson` file: documents one after another, each led by its length.

use std::io::Read;

use bson::{Bson, RawBsonRef, RawDocument};
use lockstead_core::{Body, Error, Result, Split, value};
use serde_json::{Map, Value};

use super::format::unreadable;

/// The most bytes in a document: MongoDB's limit, and the little that it allows itself beyond.
const MAX_BYTES: usize = (16 << 20) + (16 << 10);

/// The length of the document that starts with these bytes, if one can.
pub(super) fn declared_length(start: &[u8]) -> Option<usize> {
    let length = u32::from_le_bytes(*start.first_chunk()?) as usize;
    (5..=MAX_BYTES).contains(&length).then_some(length)
}

/// Whether some bytes start with one whole document.
pub(super) fn starts_with_document(bytes: &[u8]) -> bool {
    let document = declared_length(bytes)
        .and_then(|length| RawDocument::from_bytes(bytes.get(..length)?).ok());
    document.is_some_and(|document| document.iter().all(|field| field.is_ok()))
}

/// The next document, or `None` at the end of the input.
pub(super) fn next(input: &mut impl Read) -> Result<Option<Split>> {
    let mut bytes = Vec::new();
    let mut read = |bytes: &mut Vec<u8>, length: usize| {
        input.by_ref().take(length as u64).read_to_end(bytes).map_err(unreadable)
    };
    if read(&mut bytes, 4)? == 0 {
        return Ok(None);
    }
    let length = declared_length(&bytes).ok_or_else(|| broken("no document has that length"))?;
    if read(&mut bytes, length - 4)? < length - 4 {
        return Err(broken("the file ends inside the document"));
    }
    let document = RawDocument::from_bytes(&bytes).map_err(broken)?;
    let (key, body) = Body::split(json(RawBsonRef::Document(document), 1)?)?;
    Ok(Some(Split { key, body }))
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("broken BSON: {cause}"))
}

/// The crate's own conversion has no limit of depth, and keeps only one of two fields of a name.
fn json(raw: RawBsonRef<'_>, depth: usize) -> Result<Value> {
    match raw {
        RawBsonRef::Document(_) | RawBsonRef::Array(_) if depth > value::MAX_DEPTH => {
            let limit = value::MAX_DEPTH;
            Err(Error::invalid(format!("values nest deeper than the limit of {limit} levels")))
        }
        RawBsonRef::Document(document) => {
            let mut fields = Map::new();
            for field in document {
                let (name, raw) = field.map_err(broken)?;
                if fields.insert(name.as_str().to_owned(), json(raw, depth + 1)?).is_some() {
                    let name = name.as_str();
                    return Err(Error::invalid(format!(
                        "the field {name:?} appears twice in one object"
                    )));
                }
            }
            Ok(fields.into())
        }
        RawBsonRef::Array(items) => {
            items.into_iter().map(|item| json(item.map_err(broken)?, depth + 1)).collect()
        }
        scalar => {
            if let RawBsonRef::JavaScriptCodeWithScope(code) = scalar {
                json(RawBsonRef::Document(code.scope), depth + 1)?;
            }
            Ok(value::from_bson(Bson::try_from(scalar).map_err(broken)?))
        }
    }
}
