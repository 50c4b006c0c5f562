//! The clauses of `SELECT`.

use std::collections::HashSet;

use super::{Kind, Parser};
use crate::{
    CollectionName, Error, Result,
    query::{Expr, OrderTerm, Projection, Query, Unnest, lexer, resolve::Scope},
};

/// The most `UNNEST`s in a query, and the most terms after `GROUP BY`.
const MAX_TERMS: usize = 64;

/// An item after `SELECT`, before it has its final name.
pub(super) enum Selected {
    Star,
    Fields(Expr),
    Raw(Expr),
    Value(Expr, Option<String>),
}

fn implied_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Variable(name) | Expr::Field(_, name) => Some(name.clone()),
        Expr::Key => Some("id".to_owned()),
        Expr::Revision => Some("cas".to_owned()),
        _ => None,
    }
}

/// Names each item as Couchbase does: by its alias, else by its last field, else `$1`, `$2`, ….
/// A `*` stands for each of `sources`.
pub(super) fn name_projection(
    items: Vec<Selected>,
    sources: &[&String],
) -> Result<Vec<Projection>> {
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
    let mut projection = Vec::new();
    for item in items {
        match item {
            Selected::Star if sources.is_empty() => {
                return Err(Error::invalid("query: SELECT * needs a FROM"));
            }
            Selected::Star => {
                for &source in sources {
                    let name = claim(Some(source.clone()))?;
                    projection.push(Projection::Named(name, Expr::Variable(source.clone())));
                }
            }
            Selected::Fields(expr) => projection.push(Projection::Fields(expr)),
            Selected::Raw(expr) => projection.push(Projection::Raw(expr)),
            Selected::Value(expr, name) => {
                let name = claim(name.or_else(|| implied_name(&expr)))?;
                projection.push(Projection::Named(name, expr));
            }
        }
    }
    Ok(projection)
}

impl Parser<'_> {
    /// What follows `SELECT`.
    pub(super) fn select(&mut self) -> Result<Query> {
        let is_distinct = !self.eat("ALL") && self.eat("DISTINCT");
        let mut query = Query { is_distinct, ..Query::default() };
        let results = self.results()?;
        let mut alias = None;
        if self.eat("FROM") {
            alias = Some(self.source(&mut query)?);
            self.unnests(&mut query)?;
        }
        let sources: Vec<_> = alias.iter().chain(query.unnests.iter().map(|u| &u.alias)).collect();
        query.projection = name_projection(results, &sources)?;
        let mut query = self.filtered(query)?;
        let group_aliases = self.grouping(&mut query)?;
        self.tail(&mut query)?;
        Scope::new(alias.as_deref(), alias.is_some()).query(&mut query, group_aliases)?;
        Ok(query)
    }

    pub(super) fn condition(&mut self, collection: CollectionName) -> Result<Query> {
        let mut query = Query::from(collection);
        query.filter = (!self.at("ORDER")).then(|| self.expression()).transpose()?;
        self.tail(&mut query)?;
        Scope::new(None, true).query(&mut query, Vec::new())?;
        Ok(query)
    }

    /// What follows `SELECT` or `RETURNING`.
    pub(super) fn results(&mut self) -> Result<Vec<Selected>> {
        // Fields may have these two names, and be followed by an operator or an index.
        let is_synonym = (self.at("VALUE") || self.at("ELEMENT"))
            && self.starts_expression(1)
            && !["[", "-", "NOT"].iter().any(|next| self.ahead(1).text.eq_ignore_ascii_case(next));
        if !is_synonym && !self.at("RAW") {
            return self.separated(Self::selected);
        }
        self.position += 1;
        let expr = self.expression()?;
        self.alias()?;
        match self.at(",") {
            true => Err(self.error("RAW takes one result")),
            false => Ok(vec![Selected::Raw(expr)]),
        }
    }

    fn selected(&mut self) -> Result<Selected> {
        if self.eat("*") {
            return Ok(Selected::Star);
        }
        let expr = self.expression()?;
        if self.eat_all(&[".", "*"]) {
            return Ok(Selected::Fields(expr));
        }
        Ok(Selected::Value(expr, self.alias()?))
    }

    /// A collection with its `USE` clause. Returns its alias.
    pub(super) fn source(&mut self, query: &mut Query) -> Result<String> {
        if self.at_all(&["(", "SELECT"]) {
            return Err(self.error("subqueries are not supported"));
        }
        if self.ahead(1).text == ":" && self.peek().text.trim_matches('`') == "default" {
            self.position += 2;
        }
        let start = self.peek().span.start;
        let at_start = |parser: &Self, fault: &str| lexer::error_at(parser.statement, start, fault);
        let mut names = vec![self.name("a collection")?];
        while self.eat(".") {
            names.push(self.name("a collection")?);
        }
        let name = names.pop().unwrap_or_default();
        if self.at("-") || !matches!(names.len(), 0 | 2) {
            let fault = "name a collection or bucket.scope.collection, and put a name that has `-` or `.` in backticks";
            return Err(at_start(self, fault));
        }
        query.qualifier = names.try_into().ok();
        query.collection = Some(name.parse().map_err(|e: Error| at_start(self, &e.to_string()))?);
        let is_mutation =
            !self.tokens.first().is_some_and(|t| t.text.eq_ignore_ascii_case("SELECT"));
        let is_clause =
            is_mutation && ["SET", "UNSET", "RETURNING"].iter().any(|word| self.at(word));
        let alias = if is_clause { None } else { self.alias()? };
        if self.eat("USE") {
            query.filter = self.hints()?;
        }
        Ok(alias.unwrap_or(name))
    }

    /// What follows `USE`, and the condition that it amounts to.
    fn hints(&mut self) -> Result<Option<Expr>> {
        if self.eat_all(&["INDEX", "("]) {
            // Each store chooses its own index.
            while !self.eat(")") {
                if self.peek().kind == Kind::End {
                    return Err(self.unexpected("`)`"));
                }
                self.position += 1;
            }
            return Ok(None);
        }
        if !self.eat("KEYS") && !self.eat_all(&["PRIMARY", "KEYS"]) {
            return Err(self.unexpected("KEYS or INDEX"));
        }
        let mut keys = self.expression()?;
        Scope::constant("USE KEYS", &mut keys)?;
        Ok(Some(Expr::Key.is_in(Expr::call("TO_ARRAY", vec![keys]))))
    }

    fn unnests(&mut self, query: &mut Query) -> Result<()> {
        loop {
            let is_outer = self.eat_all(&["LEFT", "OUTER"]) || self.eat("LEFT");
            let has_prefix = is_outer || self.eat("INNER");
            if [",", "JOIN", "RIGHT", "NEST"].iter().any(|word| self.at(word)) {
                return Err(
                    self.error("a query reads one collection: JOIN and NEST are not supported")
                );
            }
            if !has_prefix && !self.at("UNNEST") {
                return Ok(());
            }
            if query.unnests.len() == MAX_TERMS {
                return Err(self.error(&format!("a query has at most {MAX_TERMS} UNNESTs")));
            }
            self.expect("UNNEST")?;
            let array = self.expression()?;
            let alias = self.alias()?.or_else(|| implied_name(&array));
            let alias = alias.ok_or_else(|| self.unexpected("AS and a name for the elements"))?;
            query.unnests.push(Unnest { array, alias, is_outer });
        }
    }

    pub(super) fn filtered(&mut self, query: Query) -> Result<Query> {
        Ok(self.after("WHERE", Self::expression)?.into_iter().fold(query, Query::filter))
    }

    /// `GROUP BY` and `HAVING`. Returns the alias of each term.
    fn grouping(&mut self, query: &mut Query) -> Result<Vec<Option<String>>> {
        let mut aliases = Vec::new();
        if self.eat("GROUP") {
            self.expect("BY")?;
            let terms = self.separated(|parser| Ok((parser.expression()?, parser.alias()?)))?;
            if terms.len() > MAX_TERMS {
                return Err(self.error(&format!("GROUP BY has at most {MAX_TERMS} terms")));
            }
            (query.group_by, aliases) = terms.into_iter().unzip();
        }
        query.having = self.after("HAVING", Self::expression)?;
        Ok(aliases)
    }

    /// `ORDER BY`, `LIMIT`, `OFFSET` and the end of the statement.
    fn tail(&mut self, query: &mut Query) -> Result<()> {
        if self.eat("ORDER") {
            self.expect("BY")?;
            query.order = self.separated(Self::order_term)?;
        }
        query.limit = self.after("LIMIT", Self::sum)?;
        query.offset = self.after("OFFSET", Self::sum)?;
        if query.limit.is_none() {
            query.limit = self.after("LIMIT", Self::sum)?;
        }
        self.finish()
    }

    fn order_term(&mut self) -> Result<OrderTerm> {
        let expr = self.expression()?;
        Ok(OrderTerm { expr, descending: !self.eat("ASC") && self.eat("DESC") })
    }
}
