//! Decides what each bare name stands for, and checks where aggregates stand. The parser leaves
//! all names as variables.

use std::collections::HashMap;

use super::{Assignment, Binding, Expr, Function, Projection, Query, Reduction};
use crate::{Error, KEY_FIELD, Result};

/// Each use of an alias copies its expression, so their number is bounded.
const MAX_ALIAS_USES: usize = 64;

/// The most variables that an expression can read.
const MAX_VARIABLES: usize = 256;

/// The names that an expression can use.
#[derive(Default)]
pub(super) struct Scope<'a> {
    collection_alias: Option<&'a str>,
    has_collection: bool,
    /// The aliases of `UNNEST`.
    elements: Vec<String>,
    /// Names for whole expressions. They win over fields.
    aliases: HashMap<String, Expr>,
    alias_uses: usize,
    /// The variables of the enclosing loops.
    bound: Vec<String>,
    /// The clause, if it is one that has no aggregates.
    without_aggregates: Option<&'static str>,
}

fn refusal(fault: impl std::fmt::Display) -> Error {
    Error::invalid(format!("query: {fault}"))
}

impl<'a> Scope<'a> {
    pub(super) fn new(collection_alias: Option<&'a str>, has_collection: bool) -> Self {
        Self { collection_alias, has_collection, ..Self::default() }
    }

    /// `group_aliases` has the name, if any, that `AS` gave each term of `GROUP BY`.
    pub(super) fn query(
        &mut self,
        query: &mut Query,
        group_aliases: Vec<Option<String>>,
    ) -> Result<()> {
        for unnest in &mut query.unnests {
            self.plain("UNNEST", &mut unnest.array)?;
            self.check_unused(&unnest.alias)?;
            self.elements.push(unnest.alias.clone());
        }
        query.filter.iter_mut().try_for_each(|expr| self.plain("WHERE", expr))?;
        query.group_by.iter_mut().try_for_each(|expr| self.plain("GROUP BY", expr))?;
        for (alias, term) in group_aliases.into_iter().zip(&query.group_by) {
            self.aliases.extend(alias.map(|alias| (alias, term.clone())));
        }
        query.projection.iter_mut().try_for_each(|item| self.resolve(item.expr()))?;
        query.having.iter_mut().try_for_each(|expr| self.resolve(expr))?;

        // Only ORDER BY sees the results' names.
        for item in query.projection.iter().filter(|_| !query.order.is_empty()) {
            if let Projection::Named(name, expr) = item {
                self.aliases.insert(name.clone(), expr.clone());
            }
        }
        for term in &mut query.order {
            let place = if let Expr::Literal(n) = &term.expr { n.as_u64() } else { None };
            match place.and_then(|place| query.projection.get((place as usize).checked_sub(1)?)) {
                Some(Projection::Named(_, expr) | Projection::Raw(expr)) => {
                    self.count_alias_use()?;
                    term.expr = expr.clone();
                }
                _ => self.resolve(&mut term.expr)?,
            }
        }
        query.limit.iter_mut().try_for_each(|expr| Self::constant("LIMIT", expr))?;
        query.offset.iter_mut().try_for_each(|expr| Self::constant("OFFSET", expr))?;
        Reduction::of(query).map(drop)
    }

    pub(super) fn mutation(
        &mut self,
        query: &mut Query,
        assignments: &mut [Assignment],
    ) -> Result<()> {
        self.without_aggregates = Some("UPDATE or DELETE");
        for assignment in assignments {
            let (loops, body) = assignment.parts();
            loops.iter_mut().try_for_each(|bindings| self.bind(bindings))?;
            body.into_iter().try_for_each(|expr| self.resolve(expr))?;
            self.bound.clear();
            check_target(&assignment.target, assignment.value == Expr::Missing)?;
        }
        self.query(query, Vec::new())
    }

    /// Resolves an expression that may read no document.
    pub(super) fn constant(clause: &'static str, expr: &mut Expr) -> Result<()> {
        Scope::new(None, true).plain(clause, expr)?;
        match expr.contains(Expr::is_from_document) {
            true => {
                Err(refusal(format_args!("{clause} cannot read a document; for text, use quotes")))
            }
            false => Ok(()),
        }
    }

    /// Resolves an expression of a clause that has no aggregates.
    fn plain(&mut self, clause: &'static str, expr: &mut Expr) -> Result<()> {
        let outer = self.without_aggregates.replace(clause);
        self.resolve(expr)?;
        self.without_aggregates = outer;
        Ok(())
    }

    fn resolve(&mut self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::Variable(name) if !self.bound.contains(name) => *expr = self.meaning(name)?,
            Expr::Key | Expr::Revision if !self.has_collection => {
                return Err(refusal("META() needs a FROM"));
            }
            Expr::Loop(each) => {
                let outer = self.bound.len();
                let (bindings, body) = each.parts();
                self.bind(bindings)?;
                body.into_iter().try_for_each(|part| self.resolve(part))?;
                self.bound.truncate(outer);
            }
            Expr::Aggregate(_, argument) => {
                self.check_aggregate()?;
                let is_bound =
                    |part: &Expr| matches!(part, Expr::Variable(v) if self.bound.contains(v));
                if argument.contains(is_bound) {
                    return Err(refusal(
                        "an aggregate runs over rows, and cannot read a variable of ANY or FOR; use ARRAY_SUM or its like",
                    ));
                }
                self.plain("another aggregate", argument)?;
            }
            _ => expr.for_each_child(|child| self.resolve(child))?,
        }
        if matches!(expr, Expr::Field(parent, name) if **parent == Expr::Document && name == KEY_FIELD)
        {
            *expr = Expr::Key;
        }
        Ok(())
    }

    fn bind(&mut self, bindings: &mut [Binding]) -> Result<()> {
        bindings.iter_mut().try_for_each(|binding| self.resolve(&mut binding.source))?;
        for variable in bindings.iter().flat_map(Binding::variables) {
            if self.elements.contains(variable) {
                return Err(refusal(format_args!(
                    "the variable `{variable}` is an alias of UNNEST too; rename one"
                )));
            }
            self.bound.push(variable.clone());
        }
        match self.bound.len() > MAX_VARIABLES {
            true => {
                Err(refusal(format_args!("over {MAX_VARIABLES} variables are in scope at once")))
            }
            false => Ok(()),
        }
    }

    fn check_unused(&self, alias: &String) -> Result<()> {
        match self.collection_alias == Some(alias) || self.elements.contains(alias) {
            true => {
                Err(refusal(format_args!("FROM names two things `{alias}`; rename one with AS")))
            }
            false => Ok(()),
        }
    }

    fn check_aggregate(&self) -> Result<()> {
        let Some(clause) = self.without_aggregates else { return Ok(()) };
        let advice = if clause == "WHERE" { "; use HAVING" } else { "" };
        Err(refusal(format_args!("an aggregate cannot stand in {clause}{advice}")))
    }

    fn count_alias_use(&mut self) -> Result<()> {
        self.alias_uses += 1;
        match self.alias_uses > MAX_ALIAS_USES {
            true => Err(refusal(format_args!("aliases are used more than {MAX_ALIAS_USES} times"))),
            false => Ok(()),
        }
    }

    fn meaning(&mut self, name: &String) -> Result<Expr> {
        // In `SUM(total) AS total … ORDER BY SUM(total)`, the argument is the field.
        if self.without_aggregates.is_none()
            && let Some(aliased) = self.aliases.get(name).cloned()
        {
            self.count_alias_use()?;
            Ok(aliased)
        } else if self.elements.contains(name) {
            Ok(Expr::Variable(name.clone()))
        } else if self.collection_alias == Some(name) {
            Ok(Expr::Document)
        } else if self.has_collection {
            Ok(Expr::Field(Expr::Document.into(), name.clone()))
        } else {
            Err(refusal(format_args!("`{name:.40}` names a field, and the query has no FROM")))
        }
    }
}

/// Refuses to assign to anything but a path into the document.
fn check_target(target: &Expr, is_removal: bool) -> Result<()> {
    fn is_path(expr: &Expr) -> bool {
        match expr {
            Expr::Document | Expr::Variable(_) => true,
            Expr::Field(parent, _) => is_path(parent),
            Expr::Call(Function::Element | Function::Member, parts) => {
                parts.first().is_some_and(is_path)
            }
            _ => false,
        }
    }
    match target {
        Expr::Key => Err(refusal("a document's key cannot be changed")),
        Expr::Document => Err(refusal("SET and UNSET take a field, and not the whole document")),
        Expr::Call(Function::Element, _) | Expr::Variable(_) if is_removal => Err(refusal(
            "UNSET removes a field; to drop an element, SET the array to ARRAY_REMOVE(…) or ARRAY … FOR",
        )),
        _ if is_path(target) => Ok(()),
        _ => Err(refusal(format_args!(
            "{:.60} is no path to a field, so it cannot be changed",
            target.to_string()
        ))),
    }
}
