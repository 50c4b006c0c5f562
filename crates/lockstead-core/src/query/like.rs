//! `LIKE` patterns: `%` is any text, `_` any character, and a backslash escapes the next one.

use crate::{Error, Result};

/// The most characters in a pattern, which bounds the cost of matching.
const MAX_PATTERN_CHARS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    Char(char),
    AnyChar,
    AnyText,
}

fn pieces(pattern: &str) -> Option<Vec<Piece>> {
    let (mut chars, mut pieces) = (pattern.chars(), Vec::new());
    while let Some(c) = chars.next() {
        pieces.push(match c {
            '\\' => Piece::Char(chars.next()?),
            '%' => Piece::AnyText,
            '_' => Piece::AnyChar,
            c => Piece::Char(c),
        });
    }
    (pieces.len() <= MAX_PATTERN_CHARS).then_some(pieces)
}

/// A pattern that matches exactly `text`.
pub fn escape_like(text: &str) -> String {
    text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_")
}

pub(super) fn check(pattern: &str) -> Result<()> {
    pieces(pattern).map(drop).ok_or_else(|| {
        Error::invalid(format!(
            "query: a LIKE pattern has at most {MAX_PATTERN_CHARS} characters and does not end in a lone backslash"
        ))
    })
}

/// The text that every match starts with.
pub(super) fn prefix(pattern: &str) -> String {
    let literal = |piece| if let Piece::Char(c) = piece { Some(c) } else { None };
    pieces(pattern).into_iter().flatten().map_while(literal).collect()
}

/// Whether `text` matches, or `None` if the pattern is malformed.
pub(super) fn matches(text: &str, pattern: &str) -> Option<bool> {
    let pieces = pieces(pattern)?;
    let (mut rest, mut next) = (text.chars(), 0);
    // On a mismatch only the latest `%` need swallow one more character.
    let mut retry = None;
    loop {
        if pieces.get(next) == Some(&Piece::AnyText) {
            next += 1;
            retry = Some((rest.clone(), next));
            continue;
        }
        match (pieces.get(next), rest.next()) {
            (None, None) => return Some(true),
            (Some(Piece::AnyChar), Some(_)) => next += 1,
            (Some(Piece::Char(wanted)), Some(found)) if *wanted == found => next += 1,
            _ => {
                let Some((from, after)) = &mut retry else { return Some(false) };
                if from.next().is_none() {
                    return Some(false);
                }
                (rest, next) = (from.clone(), *after);
            }
        }
    }
}
