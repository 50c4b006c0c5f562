//! Dates, and the text that stands for them.

use bson::{Bson, DateTime};
use serde_json::Value;

use super::{extended, from_bson};

/// The instant of a date or of RFC 3339 text, in milliseconds since 1970.
pub(crate) fn instant(value: &Value) -> Option<i64> {
    if let Some(text) = super::text(value) {
        return parse(text);
    }
    match extended::marker(value.as_object()?)? {
        ("$date", Value::String(text)) => parse(text),
        ("$date", long) => long.get("$numberLong")?.as_str()?.parse().ok(),
        _ => None,
    }
}

fn parse(text: &str) -> Option<i64> {
    // Most text is no date, and a failed parse allocates its error.
    let looks_like_one = text.len() <= 64 && text.as_bytes().get(4) == Some(&b'-');
    let parsed = looks_like_one.then(|| DateTime::parse_rfc3339_str(text).ok())??;
    Some(parsed.timestamp_millis())
}

/// The date at an instant, in normal form.
pub(crate) fn date(instant: i64) -> Value {
    from_bson(Bson::DateTime(DateTime::from_millis(instant)))
}

/// The day of an instant in UTC, such as `2020-01-31`, if its year has four digits.
pub(crate) fn day(instant: i64) -> Option<String> {
    Some(instant_text(instant)?.get(..10)?.to_owned())
}

/// An instant as RFC 3339 text in UTC, if its year has four digits.
pub(crate) fn instant_text(instant: i64) -> Option<String> {
    const YEARS_0_TO_9999: std::ops::Range<i64> = -62_167_219_200_000..253_402_300_800_000;
    let date = YEARS_0_TO_9999.contains(&instant).then(|| DateTime::from_millis(instant))?;
    date.try_to_rfc3339_string().ok()
}
