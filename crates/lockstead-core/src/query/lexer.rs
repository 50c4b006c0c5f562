//! From text to tokens.

use std::ops::Range;

use logos::Logos;

use crate::{Error, Result};

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"[\s\u{feff}]+")]
#[logos(skip(r"--[^\n]*", allow_greedy = true))]
#[logos(skip r"/\*([^*]|\*+[^*/])*\*+/")]
pub(super) enum Kind {
    #[regex(r"[\p{XID_Start}_][\p{XID_Continue}$]*")]
    Word,
    #[regex(r"`([^`\\]|``|\\.)*`")]
    QuotedName,
    #[regex(r#""([^"\\]|\\.)*""#)]
    #[regex(r"'([^'\\]|''|\\.)*'")]
    Text,
    #[regex(r"[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")]
    Number,
    #[regex(r"\$[A-Za-z0-9_]+")]
    Parameter,
    #[regex(r"==|!=|<>|<=|>=|\|\||[-+*/%^=<>()\[\]{},.:;?]")]
    Symbol,
    End,
}

#[derive(Clone, Debug)]
pub(super) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub span: Range<usize>,
}

/// The tokens of a statement, without the end.
pub(super) fn tokenize(statement: &str) -> Result<Vec<Token<'_>>> {
    let tokens = Kind::lexer(statement).spanned().map(|(kind, span)| match kind {
        Ok(kind) => Ok(Token { kind, text: &statement[span.clone()], span }),
        Err(()) => {
            let found = statement.get(span.start..).and_then(|rest| rest.chars().next());
            let fault = match found.unwrap_or(' ') {
                quote @ ('"' | '\'' | '`') => format!("this {quote} is never closed"),
                '/' => "this comment is never closed".to_owned(),
                quote @ ('“' | '”' | '‘' | '’') => {
                    format!("{quote} is a typographic quote; use \" or '")
                }
                other => format!("unexpected character {other:?}"),
            };
            Err(error_at(statement, span.start, &fault))
        }
    });
    tokens.collect()
}

/// The content of a quoted token. A quote is escaped by doubling it or with a backslash, and the
/// other escapes are JSON's.
pub(super) fn unquote(token: &str) -> Option<String> {
    let mut chars = token.chars();
    let quote = chars.next()?;
    chars.next_back();
    let mut json = String::from('"');
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next()? {
                plain @ ('\'' | '`') => json.push(plain),
                escape => json.extend(['\\', escape]),
            },
            c if c == quote => json.push(chars.next()?),
            c if c == '"' || c < ' ' => json.push_str(&format!("\\u{:04x}", c as u32)),
            c => json.push(c),
        }
    }
    json.push('"');
    serde_json::from_str(&json).ok()
}

/// An error that names the line and column of a byte offset.
pub(super) fn error_at(statement: &str, offset: usize, fault: &str) -> Error {
    let before = statement.get(..offset).unwrap_or(statement);
    let line = before.matches('\n').count() + 1;
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    Error::invalid(format!("query, line {line}, column {column}: {fault}"))
}

/// Words that end or join expressions, and so need backticks to name a field. Others, such as `SET`
/// and `FIRST`, are keywords only where they could be nothing else.
const KEYWORDS: &str = "ALL AND ANY ARRAY AS ASC BETWEEN BY CASE DELETE DESC DISTINCT END EVERY \
    EXISTS FALSE FROM GROUP HAVING IN INNER IS LEFT LIKE LIMIT MISSING NOT NULL OFFSET OR ORDER RAW \
    SATISFIES SELECT SOME TRUE UNNEST UPDATE USE VALUED WHERE WITHIN";

/// Words that start a part of SQL++ that Lockstead does not have.
const UNSUPPORTED: &str = "CREATE DROP ESCAPE EXCEPT EXPLAIN INSERT INTERSECT JOIN LET LETTING \
    MERGE NEST NULLS RIGHT UNION UPSERT WINDOW WITH";

fn is_listed(list: &str, word: &str) -> bool {
    list.split_ascii_whitespace().any(|listed| listed.eq_ignore_ascii_case(word))
}

pub(super) fn is_unsupported(word: &str) -> bool {
    is_listed(UNSUPPORTED, word)
}

pub(super) fn is_reserved(word: &str) -> bool {
    is_listed(KEYWORDS, word) || is_unsupported(word)
}
