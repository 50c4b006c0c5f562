//! Lockstead's own records as JSON. Each carries a format number, so that an older version leaves
//! a newer one's records alone.

use std::time::Duration;

use lockstead_core::{Error, Result, seam::Record};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The `format` field of a record, whose type reads every format up to the one that it writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub(crate) struct Format<const CURRENT: u32 = 1>;

impl<const CURRENT: u32> From<Format<CURRENT>> for u32 {
    fn from(_: Format<CURRENT>) -> Self {
        CURRENT
    }
}

impl<const CURRENT: u32> TryFrom<u32> for Format<CURRENT> {
    type Error = String;

    fn try_from(format: u32) -> Result<Self, String> {
        if (1..=CURRENT).contains(&format) {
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
            .with_source(e)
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

/// A time as records hold it.
pub(crate) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn micros(time: Duration) -> u64 {
    u64::try_from(time.as_micros()).unwrap_or(u64::MAX)
}

pub(crate) fn random_id() -> u64 {
    id_from(rand::random())
}

/// 53 bits, so that any JSON tool can show a record exactly.
pub(crate) fn id_from(random: u64) -> u64 {
    random >> 11
}
