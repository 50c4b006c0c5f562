//! Regular expressions, in the syntax of RE2, which Couchbase has. Matching never backtracks.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use regex_automata::meta::Regex;
use serde_json::Value;

use super::Arguments;
use crate::{Error, Result};

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_COMPILED_BYTES: usize = 256 << 10;

/// What compiling the largest pattern takes.
const COMPILE_STEPS: usize = 1 << 16;

/// Past this many compiled patterns, all are forgotten.
const MAX_REMEMBERED: usize = 64;

/// How much of the text must match.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    Whole,
    Part,
}

/// A pattern's compiled form, or why it has none.
type Compiled = Result<Arc<Regex>, String>;

/// By extent, and then by pattern.
static REMEMBERED: LazyLock<[Mutex<HashMap<String, Compiled>>; 2]> =
    LazyLock::new(Default::default);

pub(super) fn check(pattern: &str, extent: Extent) -> Result<()> {
    let compiled = remembered(pattern, extent).unwrap_or_else(|| remember(pattern, extent));
    compiled
        .map(drop)
        .map_err(|fault| Error::invalid(format!("query: the regular expression {fault}")))
}

/// A pattern that comes from a document and is not valid gives NULL.
pub(super) fn matches(arguments: Arguments<'_>, extent: Extent) -> Option<Value> {
    let text = arguments.text(0)?;
    let pattern = arguments.text(1)?;
    let compile = || arguments.meter.spend(COMPILE_STEPS).map(|()| remember(pattern, extent));
    let regex = remembered(pattern, extent).or_else(compile)?.ok()?;
    // At worst, each byte is tried in each state of the pattern.
    arguments.meter.spend(8 + text.len() * (1 + regex.memory_usage() / 2048) / 4)?;
    Some(regex.is_match(text).into())
}

fn remembered(pattern: &str, extent: Extent) -> Option<Compiled> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Some(Err(format!("is over the limit of {MAX_PATTERN_BYTES} bytes")));
    }
    REMEMBERED[extent as usize].lock().get(pattern).cloned()
}

fn remember(pattern: &str, extent: Extent) -> Compiled {
    let compiled = compile(pattern, extent);
    let mut remembered = REMEMBERED[extent as usize].lock();
    if remembered.len() == MAX_REMEMBERED {
        remembered.clear();
    }
    remembered.insert(pattern.to_owned(), compiled.clone());
    compiled
}

fn compile(pattern: &str, extent: Extent) -> Compiled {
    let config = Regex::config()
        .nfa_size_limit(Some(MAX_COMPILED_BYTES))
        .hybrid_cache_capacity(MAX_COMPILED_BYTES)
        .onepass(false)
        .dfa(false);
    let build = |text: &str| {
        Regex::builder().configure(config.clone()).build(text).map_err(|error| {
            // The last line of a syntax error is its cause, and the others quote the pattern.
            let cause = error.syntax_error().map(ToString::to_string);
            let cause = cause.as_deref().and_then(|cause| cause.rsplit("error: ").next());
            cause.map_or("is too large once compiled".to_owned(), |cause| {
                format!("is not valid: {cause}")
            })
        })
    };
    let pattern = with_ascii_classes(pattern);
    // By itself first, or a stray `)` could close the group around it.
    let part = build(&pattern)?;
    match extent {
        Extent::Whole => build(&format!(r"\A(?:{pattern})\z")).map(Arc::new),
        Extent::Part => Ok(part.into()),
    }
}

/// In RE2, `\d`, `\s`, `\w` and `\b` know only ASCII.
fn with_ascii_classes(pattern: &str) -> String {
    let mut translated = String::with_capacity(pattern.len());
    let mut chars = pattern.chars();
    while let Some(c) = chars.next() {
        match (c == '\\').then(|| chars.next()).flatten() {
            None => translated.push(c),
            Some('d') => translated.push_str("[0-9]"),
            Some('D') => translated.push_str("[^0-9]"),
            Some('s') => translated.push_str(r"[\t\n\f\r\x20]"),
            Some('S') => translated.push_str(r"[^\t\n\f\r\x20]"),
            Some('w') => translated.push_str("[[:word:]]"),
            Some('W') => translated.push_str("[[:^word:]]"),
            Some('b') => translated.push_str(r"(?-u:\b)"),
            Some('B') => translated.push_str(r"(?-u:\B)"),
            // Plain characters there, and boundaries of a word here.
            Some(bracket @ ('<' | '>')) => translated.push(bracket),
            Some(other) => translated.extend(['\\', other]),
        }
    }
    translated
}
