//! What Java gets back: one byte that says how the call ended, and then JSON values, one a line.

use lockstead::{Body, Error, Key, Result, json};
use lockstead_core::{KEY_FIELD, value};
use serde::Serialize;

const SUCCEEDED: u8 = b'+';
const FAILED: u8 = b'!';
const CANCELLED: u8 = b'x';

pub(crate) struct Reply(Vec<u8>);

impl Reply {
    pub(crate) fn empty() -> Self {
        Self(vec![SUCCEEDED])
    }

    pub(crate) fn of(value: impl Serialize) -> Result<Self> {
        Self::empty().and(value)
    }

    pub(crate) fn failure(error: &Error) -> Self {
        let failure = json!({ "kind": error.kind(), "message": error.to_string() });
        Self(vec![FAILED]).and_text(&failure.to_string())
    }

    pub(crate) fn cancelled() -> Self {
        Self(vec![CANCELLED])
    }

    pub(crate) fn and(mut self, value: impl Serialize) -> Result<Self> {
        serde_json::to_writer(&mut self.0, &value)
            .map_err(|e| Error::internal(format!("a reply cannot be written: {e}")))?;
        self.0.push(b'\n');
        Ok(self)
    }

    /// Adds compact JSON, which has no line break.
    pub(crate) fn and_text(mut self, json: &str) -> Self {
        self.0.reserve(json.len() + 1);
        self.0.extend_from_slice(json.as_bytes());
        self.0.push(b'\n');
        self
    }

    /// Adds a document's fields, with 64-bit integers as plain numbers, and with its key if given.
    pub(crate) fn and_body(self, body: &Body, key: Option<&Key>) -> Result<Self> {
        if key.is_none() && !body.as_str().contains("\"$numberLong\"") {
            return Ok(self.and_text(body.as_str()));
        }
        let mut json = body.json()?.clone();
        if let Some((fields, key)) = json.as_object_mut().zip(key) {
            fields.insert(KEY_FIELD.to_owned(), key.value().clone());
        }
        self.and(value::relaxed(json))
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}
