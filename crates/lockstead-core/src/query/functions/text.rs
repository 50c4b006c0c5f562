//! Functions of text. As in Couchbase, lengths and positions count UTF-8 bytes.

use std::collections::HashSet;

use serde_json::Value;

use super::Arguments;
use crate::query::evaluate::from_start;

pub(in crate::query) fn concatenate(arguments: Arguments<'_>) -> Option<Value> {
    let parts: Vec<_> =
        (0..arguments.values.len()).map(|at| arguments.text(at)).collect::<Option<_>>()?;
    arguments.meter.copy(parts.iter().map(|part| part.len()).sum())?;
    Some(parts.concat().into())
}

pub(super) fn lower(arguments: Arguments<'_>) -> Option<Value> {
    map_chars(arguments, |c| c.to_lowercase().next())
}

/// Character by character, as Couchbase does: `UPPER("ß")` stays "ß".
pub(super) fn upper(arguments: Arguments<'_>) -> Option<Value> {
    map_chars(arguments, |c| Some(c.to_uppercase()).filter(|u| u.len() == 1)?.next())
}

/// Text with each character replaced, where `replace` has a replacement.
fn map_chars(arguments: Arguments<'_>, replace: impl Fn(char) -> Option<char>) -> Option<Value> {
    let text = arguments.text(0)?;
    arguments.meter.spend(if text.is_ascii() { text.len() / 4 } else { text.len() / 2 })?;
    arguments.meter.copy(text.len())?;
    Some(text.chars().map(|c| replace(c).unwrap_or(c)).collect::<String>().into())
}

/// The first two arguments, with the work of searching one for the other counted.
fn search<'a>(arguments: Arguments<'a>) -> Option<(&'a str, &'a str)> {
    let text = arguments.text(0)?;
    let wanted = arguments.text(1)?;
    arguments.meter.spend((text.len() + wanted.len()) / 16).map(|()| (text, wanted))
}

pub(super) fn contains(arguments: Arguments<'_>) -> Option<Value> {
    search(arguments).map(|(text, wanted)| text.contains(wanted).into())
}

pub(super) fn position(arguments: Arguments<'_>) -> Option<Value> {
    search(arguments).map(|(text, wanted)| text.find(wanted).map_or((-1).into(), Value::from))
}

/// A character that the range would cut in two is left out.
pub(super) fn substring(arguments: Arguments<'_>) -> Option<Value> {
    let text = arguments.text(0)?;
    let start = from_start(arguments.whole_or(1, 0)?, text.len()).filter(|at| *at < text.len())?;
    let length = usize::try_from(arguments.whole_or(2, i64::from(i32::MAX))?).ok()?;
    let range =
        text.ceil_char_boundary(start)..text.floor_char_boundary(start.saturating_add(length));
    arguments.new_text(text.get(range).unwrap_or_default())
}

/// Trims the start, the end or both.
pub(super) fn trim<const START: bool, const END: bool>(arguments: Arguments<'_>) -> Option<Value> {
    let mut text = arguments.text(0)?;
    let chars = if arguments.values.len() > 1 { arguments.text(1)? } else { " \t\n\x0c\r" };
    arguments.meter.spend(chars.len())?;
    let chars: HashSet<_> = chars.chars().collect();
    let is_trimmed = |c| arguments.meter.spend(1).is_some() && chars.contains(&c);
    if START {
        text = text.trim_start_matches(is_trimmed);
    }
    if END {
        text = text.trim_end_matches(is_trimmed);
    }
    arguments.new_text(text)
}

pub(super) fn replace(arguments: Arguments<'_>) -> Option<Value> {
    let (text, old) = search(arguments)?;
    let new = arguments.text(2)?;
    let most = usize::try_from(arguments.whole_or(3, -1)?).unwrap_or(usize::MAX);
    let found =
        text.matches(old).take(most).take_while(|_| arguments.meter.spend(1).is_some()).count();
    // The result grows by doubling.
    arguments
        .meter
        .copy(found.saturating_mul(new.len()).saturating_add(text.len()).saturating_mul(2))?;
    Some(text.replacen(old, new, most).into())
}

pub(super) fn split(arguments: Arguments<'_>) -> Option<Value> {
    let piece = |piece| arguments.new_text(piece);
    if arguments.values.len() == 1 {
        let text = arguments.text(0)?;
        arguments.meter.spend(text.len() / 8)?;
        return text.split_whitespace().map(piece).collect();
    }
    match search(arguments)? {
        (text, "") => text.split_inclusive(|_| true).map(piece).collect(),
        (text, separator) => text.split(separator).map(piece).collect(),
    }
}
