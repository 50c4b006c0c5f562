//! A recursive-descent parser: the clauses of a statement here, expressions next door.

mod expression;

use std::{collections::HashSet, str::FromStr};

use super::{
    Expr, Function, OrderTerm, Projection, Query,
    lexer::{self, Kind, Token},
    resolve::resolve,
};
use crate::{CollectionName, Error, Result};

/// The most bytes in a statement. Pass larger lists as parameters.
const MAX_STATEMENT_BYTES: usize = 1 << 20;

/// How deeply expressions may nest.
const MAX_NESTING: usize = 64;

impl FromStr for Query {
    type Err = Error;

    fn from_str(statement: &str) -> Result<Self> {
        let mut parser = Parser::new(statement)?;
        parser.expect("SELECT")?;
        let projection = parser.projection()?;
        parser.expect("FROM")?;
        let (collection, alias) = parser.source()?;
        let mut query = Self::from(collection);
        query.projection = name_projection(projection, &alias)?;
        query.filter = parser.eat("WHERE").then(|| parser.expression()).transpose()?;
        parser.tail(&mut query)?;
        resolve(&mut query, Some(&alias))?;
        Ok(query)
    }
}

impl Query {
    /// Parses what would follow `WHERE`, as a query for whole documents. It may start at
    /// `ORDER BY`, and every name in it is a field.
    pub fn parse_condition(collection: CollectionName, text: &str) -> Result<Self> {
        let mut parser = Parser::new(text)?;
        let mut query = Self::from(collection);
        query.filter = (!parser.at("ORDER")).then(|| parser.expression()).transpose()?;
        parser.tail(&mut query)?;
        resolve(&mut query, None)?;
        Ok(query)
    }
}

/// An item after `SELECT`, before it has its final name.
enum Selected {
    Star,
    Fields(Expr),
    Count(Option<String>),
    Value(Expr, Option<String>),
}

/// Names each item as Couchbase does: by its alias, else by its last field, else `$1`, `$2`, ….
fn name_projection(items: Vec<Selected>, alias: &str) -> Result<Vec<Projection>> {
    let mut unnamed = 0;
    let mut taken = HashSet::new();
    let mut claim = |name: Option<String>| {
        let name = name.unwrap_or_else(|| {
            unnamed += 1;
            format!("${unnamed}")
        });
        if taken.insert(name.clone()) {
            return Ok(name);
        }
        Err(Error::invalid(format!("query: two results are named `{name}`; rename one with AS")))
    };
    let named = items.into_iter().map(|item| {
        Ok(match item {
            Selected::Star => Projection::Named(claim(Some(alias.to_owned()))?, Expr::Document),
            Selected::Fields(expr) => Projection::Fields(expr),
            Selected::Count(name) => Projection::Count(claim(name)?),
            Selected::Value(expr, name) => {
                let implied = match &expr {
                    Expr::Variable(name) | Expr::Field(_, name) => Some(name.clone()),
                    Expr::Key => Some("id".to_owned()),
                    _ => None,
                };
                Projection::Named(claim(name.or(implied))?, expr)
            }
        })
    });
    named.collect()
}

struct Parser<'a> {
    statement: &'a str,
    tokens: Vec<Token<'a>>,
    end: Token<'a>,
    position: usize,
    depth: usize,
    /// The lowest level that the operand being parsed reaches.
    deepest: usize,
}

impl<'a> Parser<'a> {
    fn new(statement: &'a str) -> Result<Self> {
        if statement.len() > MAX_STATEMENT_BYTES {
            let limit = MAX_STATEMENT_BYTES >> 20;
            return Err(Error::invalid(format!("the query is over the limit of {limit} MiB")));
        }
        let end = Token { kind: Kind::End, text: "", span: statement.len()..statement.len() };
        Ok(Self {
            statement,
            tokens: lexer::tokenize(statement)?,
            end,
            position: 0,
            depth: 0,
            deepest: 0,
        })
    }

    fn projection(&mut self) -> Result<Vec<Selected>> {
        let start = self.position;
        let items = self.separated(Self::selected)?;
        let counts = items.iter().filter(|item| matches!(item, Selected::Count(_))).count();
        if counts > 0 && counts < items.len() {
            self.position = start;
            return Err(
                self.error("COUNT(*) beside other results needs GROUP BY, which is not supported")
            );
        }
        Ok(items)
    }

    fn selected(&mut self) -> Result<Selected> {
        if self.eat("*") {
            return Ok(Selected::Star);
        }
        if self.eat_all(&["COUNT", "(", "*", ")"]) {
            return Ok(Selected::Count(self.alias()?));
        }
        let expr = self.expression()?;
        if self.eat_all(&[".", "*"]) {
            return Ok(Selected::Fields(expr));
        }
        Ok(Selected::Value(expr, self.alias()?))
    }

    fn source(&mut self) -> Result<(CollectionName, String)> {
        self.eat_all(&["default", ":"]);
        let start = self.peek().span.start;
        let name = self.name("a collection")?;
        if self.at("-") || self.at(".") {
            return Err(self.error("put a collection name that has `-` or `.` in backticks"));
        }
        let collection = name
            .parse()
            .map_err(|e: Error| lexer::error_at(self.statement, start, &e.to_string()))?;
        let alias = self.alias()?.unwrap_or(name);
        if self.at(",") {
            return Err(self.error("a query reads one collection: joins are not supported"));
        }
        Ok((collection, alias))
    }

    /// `ORDER BY`, `LIMIT`, `OFFSET` and the end of the statement.
    fn tail(&mut self, query: &mut Query) -> Result<()> {
        if self.eat("ORDER") {
            self.expect("BY")?;
            query.order = self.separated(Self::order_term)?;
        }
        query.limit = self.count_after("LIMIT")?;
        query.offset = self.count_after("OFFSET")?;
        if query.limit.is_none() {
            query.limit = self.count_after("LIMIT")?;
        }
        self.eat(";");
        match self.peek().kind {
            Kind::End => Ok(()),
            _ => Err(self.unexpected("the end of the query")),
        }
    }

    fn order_term(&mut self) -> Result<OrderTerm> {
        if self.peek().kind == Kind::Number {
            return Err(self.error("ORDER BY a position is not supported; name the field"));
        }
        let expr = self.expression()?;
        Ok(OrderTerm { expr, descending: !self.eat("ASC") && self.eat("DESC") })
    }

    fn count_after(&mut self, keyword: &str) -> Result<Option<Expr>> {
        if !self.eat(keyword) {
            return Ok(None);
        }
        if !matches!(self.peek().kind, Kind::Number | Kind::Parameter) && !self.at("-") {
            return Err(self.unexpected("a number or a parameter"));
        }
        self.operand().map(Some)
    }

    fn alias(&mut self) -> Result<Option<String>> {
        (self.eat("AS") || self.at_name()).then(|| self.name("an alias")).transpose()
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
        self.tokens.get(self.position).unwrap_or(&self.end)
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
        self.error(&match (kind, *text) {
            (Kind::End, _) => format!("expected {wanted}, but the query ends"),
            (Kind::Word, word) if lexer::is_unsupported(word) => {
                let by = if upper == "GROUP" { " BY" } else { "" };
                format!("{upper}{by} is not supported (for a field of that name, write `{word}` in backticks)")
            }
            (Kind::Word, word) if lexer::is_reserved(word) => format!(
                "expected {wanted}, found the keyword {upper} (for a field of that name, write `{word}` in backticks)"
            ),
            (Kind::Symbol, "+" | "-" | "*" | "/" | "%" | "^") => {
                format!("arithmetic ({text}) is not supported")
            }
            (Kind::Symbol, "||") => "concatenation (||) is not supported".to_owned(),
            (Kind::Symbol, "?") => "? is not supported; write $1 or $name".to_owned(),
            _ => format!("expected {wanted}, found {text:.40}"),
        })
    }

    fn unknown_function(&self) -> Error {
        let names = Function::NAMED.map(|(name, ..)| name).join(", ");
        let name = self.peek().text.to_ascii_uppercase();
        self.error(&format!(
            "the function {name:.40} is not supported here; there are {names}, META().id and, as a result of its own, COUNT(*)"
        ))
    }
}
