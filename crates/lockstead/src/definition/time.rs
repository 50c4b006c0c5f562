//! Points in time, as users write them and as records hold them.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use lockstead_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serializer};
use serde_json::Value;

use crate::context::millis;

/// Reads a time in RFC 3339, such as `2027-03-01T03:00:00+02:00`.
pub fn parse_time(text: &str) -> Result<SystemTime> {
    let time = text.trim().parse::<Timestamp>().ok().filter(|time| *time >= Timestamp::UNIX_EPOCH);
    time.and_then(|time| time.try_into().ok()).ok_or_else(|| {
        Error::invalid(format!(
            "{text:.100?} is no time since 1970 with an offset; write one such as 2027-03-01T03:00:00Z or 2027-03-01T05:00:00+02:00"
        ))
    })
}

pub(crate) fn to_millis(time: SystemTime) -> u64 {
    millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO))
}

pub(crate) fn timestamp(millis: u64) -> Timestamp {
    i64::try_from(millis)
        .ok()
        .and_then(|millis| Timestamp::from_millisecond(millis).ok())
        .unwrap_or(Timestamp::MAX)
}

/// A time as a part of a run's id.
pub(crate) fn compact(millis: u64) -> String {
    format!("{:.0}", timestamp(millis)).replace(['-', ':', 'Z'], "").replace('T', "-")
}

pub(crate) fn serialize<S: Serializer>(
    time: &Option<SystemTime>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => serializer.collect_str(&Timestamp::try_from(*time).unwrap_or(Timestamp::MAX)),
        None => serializer.serialize_none(),
    }
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<SystemTime>, D::Error> {
    let Some(value) = Option::<Value>::deserialize(deserializer)? else { return Ok(None) };
    // TOML gives a time without quotes as a table with its text.
    let inner = value.as_object().and_then(|table| table.values().next()).unwrap_or(&value);
    let text = inner.as_str().map_or_else(|| inner.to_string(), str::to_owned);
    parse_time(&text).map(Some).map_err(serde::de::Error::custom)
}
