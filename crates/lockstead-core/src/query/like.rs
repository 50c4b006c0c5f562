//! `LIKE` patterns: `%` is any text, `_` any character, and a backslash escapes the next one.

use std::collections::HashMap;

use super::meter::{BYTES_PER_STEP, Meter};
use crate::{Error, Result};

/// The most characters in a pattern, which bounds the cost of matching.
const MAX_PATTERN_CHARS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum PatternPart {
    Char(char),
    AnyChar,
    AnyText,
}

impl PatternPart {
    fn literal(self) -> Option<char> {
        if let Self::Char(c) = self { Some(c) } else { None }
    }

    /// Whether it matches the next character, if there is one.
    fn admits(self, next: Option<char>) -> bool {
        next.is_some_and(|next| self.literal().is_none_or(|own| own == next))
    }
}

fn pieces(pattern: &str) -> Option<Vec<PatternPart>> {
    let mut chars = pattern.chars();
    let mut pieces = Vec::new();
    while let Some(c) = chars.next() {
        pieces.push(match c {
            '\\' => PatternPart::Char(chars.next()?),
            '%' => PatternPart::AnyText,
            '_' => PatternPart::AnyChar,
            c => PatternPart::Char(c),
        });
        if pieces.len() > MAX_PATTERN_CHARS {
            return None;
        }
    }
    Some(pieces)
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
    pieces(pattern).into_iter().flatten().map_while(PatternPart::literal).collect()
}

/// Whether `text` matches, or `None` if the pattern is malformed or the meter says stop.
///
/// What lies between two `%` is taken at its first occurrence, which leaves the most for the rest.
/// So no part of the text is searched twice.
pub(super) fn matches(text: &str, pattern: &str, meter: &Meter) -> Option<bool> {
    meter.spend(pattern.len().min(4 * MAX_PATTERN_CHARS) / 2)?;
    let pieces = pieces(pattern)?;
    let mut segments = pieces.split(|piece| *piece == PatternPart::AnyText);
    let mut chars = text.chars();
    if !segments.next()?.iter().all(|piece| piece.admits(chars.next())) {
        return Some(false);
    }
    let Some(last) = segments.next_back() else { return Some(chars.next().is_none()) };
    if !last.iter().rev().all(|piece| piece.admits(chars.next_back())) {
        return Some(false);
    }
    let mut rest = chars.as_str();
    for segment in segments.filter(|segment| !segment.is_empty()) {
        let literal: Option<String> = segment.iter().map(|piece| piece.literal()).collect();
        let after = match literal {
            Some(literal) => rest.split_once(&literal).map(|(_, after)| after),
            None => after_wildcards(rest, segment, meter),
        };
        meter.spend(4 * (rest.len() - after.map_or(0, str::len)) / BYTES_PER_STEP)?;
        match after {
            Some(after) => rest = after,
            None => return Some(false),
        }
    }
    Some(true)
}

/// What follows the first occurrence of a segment that has `_` in it.
///
/// This is the shift-and algorithm: bit `n` of the state says whether the segment's first `n + 1`
/// pieces match the text that ends here.
fn after_wildcards<'a>(text: &'a str, segment: &[PatternPart], meter: &Meter) -> Option<&'a str> {
    let words = segment.len().div_ceil(64);
    meter.spend(segment.len() * (2 + words / 8))?;
    let set = |mask: &mut [u64], place: usize| mask[place / 64] |= 1 << (place % 64);
    let mut wildcards = vec![0; words];
    for (place, _) in
        segment.iter().enumerate().filter(|(_, piece)| **piece == PatternPart::AnyChar)
    {
        set(&mut wildcards, place);
    }
    let mut masks = HashMap::new();
    for (place, piece) in segment.iter().enumerate() {
        if let Some(c) = piece.literal() {
            set(masks.entry(c).or_insert_with(|| wildcards.clone()), place);
        }
    }

    let last = segment.len() - 1;
    let mut state = vec![0_u64; words];
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        meter.spend(1 + words / 16)?;
        let mut carry = 1;
        for (word, mask) in state.iter_mut().zip(masks.get(&c).unwrap_or(&wildcards)) {
            let shifted = (*word << 1) | carry;
            carry = *word >> 63;
            *word = shifted & mask;
        }
        if state[last / 64] & (1 << (last % 64)) != 0 {
            return Some(chars.as_str());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    /// The definition, in exponential time.
    fn by_definition(text: &[char], pattern: &[char]) -> bool {
        match (pattern, text) {
            ([], _) => text.is_empty(),
            (['%', rest @ ..], _) => (0..=text.len()).any(|n| by_definition(&text[n..], rest)),
            ([p, rest @ ..], [t, text @ ..]) => (*p == '_' || p == t) && by_definition(text, rest),
            (_, []) => false,
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Config::default() })]
        #[test]
        fn it_agrees_with_the_definition(text in "[aé]{0,9}", pattern in "[aé%%_]{0,7}") {
            let chars = |text: &str| text.chars().collect::<Vec<_>>();
            let expected = by_definition(&chars(&text), &chars(&pattern));
            prop_assert_eq!(matches(&text, &pattern, &Meter::default()), Some(expected));
        }
    }

    #[test]
    fn the_work_grows_with_the_text_alone() {
        let text = "a".repeat(200_000);
        let run = "a".repeat(4000);
        for pattern in [format!("%{run}b"), format!("%{run}b%"), format!("%{run}_b%")] {
            let meter = Meter::default();
            assert_eq!(matches(&text, &pattern, &meter), Some(false));
            assert!(meter.steps() < 6 * text.len(), "{}", meter.steps());
            assert_eq!(matches(&format!("{text}b"), &pattern, &meter), Some(true));
        }
    }
}
