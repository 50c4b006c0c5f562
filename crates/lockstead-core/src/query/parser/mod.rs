//! A recursive-descent parser. This file reads tokens, and the others have the grammar.

mod expression;
mod mutation;
mod primary;
mod select;

use std::str::FromStr;

use super::{
    Action, Mutation, Query, Statement,
    lexer::{self, Kind, Token},
};
use crate::{CollectionName, Error, Result};

/// The most bytes in a statement. Pass larger lists as parameters.
const MAX_STATEMENT_BYTES: usize = 1 << 20;

/// How deeply expressions may nest.
const MAX_NESTING: usize = 64;

impl FromStr for Statement {
    type Err = Error;

    fn from_str(statement: &str) -> Result<Self> {
        let mut parser = Parser::new(statement)?;
        if parser.eat("SELECT") {
            parser.select().map(Self::Query)
        } else if parser.eat("UPDATE") {
            parser.update().map(Self::Mutation)
        } else if parser.eat("DELETE") {
            parser.delete().map(Self::Mutation)
        } else {
            let found = parser.peek().text.to_ascii_uppercase();
            Err(parser.error(&match lexer::is_unsupported(&found) {
                true => format!(
                    "{found} is not supported; a statement is a SELECT, an UPDATE or a DELETE"
                ),
                false => "a statement starts with SELECT, UPDATE or DELETE".to_owned(),
            }))
        }
    }
}

impl FromStr for Query {
    type Err = Error;

    fn from_str(statement: &str) -> Result<Self> {
        statement.parse::<Statement>()?.try_into()
    }
}

impl FromStr for Mutation {
    type Err = Error;

    fn from_str(statement: &str) -> Result<Self> {
        statement.parse::<Statement>()?.try_into()
    }
}

impl TryFrom<Statement> for Query {
    type Error = Error;

    fn try_from(statement: Statement) -> Result<Self> {
        match statement {
            Statement::Query(query) => Ok(query),
            Statement::Mutation(mutation) => Err(Error::invalid(format!(
                "query: {} changes documents, and `query` only reads; use `mutate`",
                mutation.verb()
            ))),
        }
    }
}

impl TryFrom<Statement> for Mutation {
    type Error = Error;

    fn try_from(statement: Statement) -> Result<Self> {
        match statement {
            Statement::Mutation(mutation) => Ok(mutation),
            Statement::Query(_) => {
                Err(Error::invalid("query: SELECT changes nothing; use `query`"))
            }
        }
    }
}

impl Mutation {
    /// `UPDATE` or `DELETE`.
    pub fn verb(&self) -> &'static str {
        if self.action == Action::Delete { "DELETE" } else { "UPDATE" }
    }
}

impl Query {
    /// Parses what would follow `WHERE`, as a query for whole documents. It may start at
    /// `ORDER BY`, and every name in it is a field.
    pub fn parse_condition(collection: CollectionName, text: &str) -> Result<Self> {
        Parser::new(text)?.condition(collection)
    }
}

struct Parser<'a> {
    statement: &'a str,
    tokens: Vec<Token<'a>>,
    end: Token<'a>,
    position: usize,
    depth: usize,
    /// The lowest level that the operand being parsed reaches.
    deepest: usize,
    /// Where the last `FOR` is, or 0. After it, `FIRST` and `OBJECT` can only be fields.
    last_for: usize,
}

impl<'a> Parser<'a> {
    fn new(statement: &'a str) -> Result<Self> {
        if statement.len() > MAX_STATEMENT_BYTES {
            let limit = MAX_STATEMENT_BYTES >> 20;
            return Err(Error::invalid(format!("the query is over the limit of {limit} MiB")));
        }
        let end = Token { kind: Kind::End, text: "", span: statement.len()..statement.len() };
        let tokens = lexer::tokenize(statement)?;
        let last_for = tokens.iter().rposition(|token| token.text.eq_ignore_ascii_case("FOR"));
        let last_for = last_for.unwrap_or(0);
        Ok(Self { statement, tokens, end, position: 0, depth: 0, deepest: 0, last_for })
    }

    fn finish(&mut self) -> Result<()> {
        self.eat(";");
        match self.peek().kind {
            Kind::End => Ok(()),
            _ => Err(self.unexpected("the end of the statement")),
        }
    }

    /// What `parse` reads after a keyword, if that comes next.
    fn after<T>(&mut self, keyword: &str, parse: fn(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.eat(keyword).then(|| parse(self)).transpose()
    }

    fn alias(&mut self) -> Result<Option<String>> {
        (self.eat("AS") || self.at_name()).then(|| self.name("an alias")).transpose()
    }

    fn enclosed<T>(&mut self, close: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let items = if self.at(close) { Vec::new() } else { self.separated(item)? };
        self.expect(close).map(|()| items)
    }

    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn at_name(&self) -> bool {
        let token = self.peek();
        token.kind == Kind::QuotedName
            || token.kind == Kind::Word && !lexer::is_reserved(token.text)
    }

    fn name(&mut self, what: &str) -> Result<String> {
        if self.at_name() { self.take_text() } else { Err(self.unexpected(what)) }
    }

    /// Takes a word as it is, or a quoted token without its quotes.
    fn take_text(&mut self) -> Result<String> {
        let token = self.peek();
        let text = match token.kind {
            Kind::Word => token.text.to_owned(),
            _ => lexer::unquote(token.text)
                .ok_or_else(|| self.error("invalid escape; write a backslash as \\\\"))?,
        };
        self.position += 1;
        Ok(text)
    }

    fn peek(&self) -> &Token<'a> {
        self.ahead(0)
    }

    fn ahead(&self, tokens: usize) -> &Token<'a> {
        self.tokens.get(self.position + tokens).unwrap_or(&self.end)
    }

    fn at(&self, text: &str) -> bool {
        self.at_all(&[text])
    }

    fn at_all(&self, texts: &[&str]) -> bool {
        self.tokens.get(self.position..self.position + texts.len()).is_some_and(|tokens| {
            tokens.iter().zip(texts).all(|(token, text)| token.text.eq_ignore_ascii_case(text))
        })
    }

    fn eat(&mut self, text: &str) -> bool {
        self.eat_all(&[text])
    }

    fn eat_all(&mut self, texts: &[&str]) -> bool {
        let found = self.at_all(texts);
        self.position += if found { texts.len() } else { 0 };
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    fn error(&self, fault: &str) -> Error {
        lexer::error_at(self.statement, self.peek().span.start, fault)
    }

    fn unexpected(&self, wanted: &str) -> Error {
        let Token { kind, text, .. } = self.peek();
        let upper = text.to_ascii_uppercase();
        let as_field = format!("for a field of that name, write `{text:.40}` in backticks");
        let wants_name =
            ["an expression", "an alias", "a variable", "a collection"].contains(&wanted);
        self.error(&match (kind, upper.as_str()) {
            (Kind::End, _) => format!("expected {wanted}, but the statement ends"),
            (Kind::Word, "SELECT") if !wants_name || self.position > 1 => {
                "subqueries are not supported".to_owned()
            }
            (Kind::Word, word) if lexer::is_unsupported(word) && !wants_name => {
                format!("{word} is not supported")
            }
            (Kind::Word, word) if lexer::is_reserved(word) && wants_name => {
                format!("expected {wanted}, found the keyword {word} ({as_field})")
            }
            (Kind::Symbol, "?") => "? is not supported; write $1 or $name".to_owned(),
            _ => format!("expected {wanted}, found {text:.40}"),
        })
    }
}
