//! Between times as text and milliseconds since 1970. A time without a zone is in UTC.

use serde_json::Value;

use super::Arguments;
use crate::{Error, Result, value};

/// The length of `2020-01-31`.
const DATE: usize = 10;

/// No time as text is longer.
const MAX_BYTES: usize = 64;

/// What reading or writing a time takes.
const STEPS: usize = 16;

pub(super) fn to_millis(arguments: Arguments<'_>) -> Option<Value> {
    arguments.meter.spend(STEPS)?;
    let time = arguments.value(0)?;
    let millis = match value::text(time) {
        Some(text) => value::instant(&completed(text)?.into()),
        None => value::instant(time),
    };
    millis.map(Value::from)
}

/// A date, or a date and a time, with what RFC 3339 needs filled in.
fn completed(text: &str) -> Option<String> {
    let (date, time) = text.split_at_checked(DATE).filter(|_| text.len() <= MAX_BYTES)?;
    let time = if time.is_empty() { "00:00:00" } else { time.strip_prefix(['T', ' '])? };
    let zone = if time.contains(['Z', 'z', '+', '-']) { "" } else { "Z" };
    Some(format!("{date}T{time}{zone}"))
}

pub(super) fn to_text(arguments: Arguments<'_>) -> Option<Value> {
    arguments.meter.spend(STEPS)?;
    let millis = value::approximate(arguments.value(0)?).filter(|millis| millis.is_finite())?;
    let text = value::instant_text(millis.floor() as i64)?;
    match arguments.values.len() {
        1 => arguments.new_text(&text),
        _ => arguments.new_text(&like_example(&text, arguments.text(1)?)?),
    }
}

pub(super) fn check_format(example: &str) -> Result<()> {
    like_example("1970-01-01T00:00:00Z", example).map(drop).ok_or_else(|| {
        Error::invalid(
            r#"query: give a time's format as an example, such as "1111-11-11", "11:11:11" or "1111-11-11T11:11:11Z""#,
        )
    })
}

/// RFC 3339 text in UTC, cut down to the parts that an example has.
fn like_example(text: &str, example: &str) -> Option<String> {
    let digit = |c: char| if c.is_ascii_digit() { '1' } else { c };
    let shape: String = example.chars().take(MAX_BYTES).map(digit).collect();
    let (date, time) = text.trim_end_matches('Z').split_once('T')?;
    let (start, rest) = match shape.as_str() {
        "1111-11-11" => return Some(date.to_owned()),
        _ if let Some(rest) = shape.strip_prefix("11:11:11") => (String::new(), rest),
        _ if let Some(rest) = shape.strip_prefix("1111-11-11 11:11:11") => {
            (format!("{date} "), rest)
        }
        _ => (format!("{date}T"), shape.strip_prefix("1111-11-11T11:11:11")?),
    };
    let zone = match rest.trim_start_matches(['.', '1']) {
        "" => "",
        "Z" | "Z11:11" | "+11:11" | "-11:11" => "Z",
        _ => return None,
    };
    Some(format!("{start}{time}{zone}"))
}
