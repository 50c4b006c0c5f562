//! Lockstead's own records as JSON. Each carries a format number, so that an older version leaves
//! a newer one's records alone.

use lockstead_core::{Error, Result, seam::Record};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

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
