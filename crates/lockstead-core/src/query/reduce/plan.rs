//! Splitting a query whose rows are not its documents into the stages that make those rows.

use std::collections::BTreeSet;

use crate::{
    Error, FieldPath, Result,
    query::{Aggregate, Expr, OrderTerm, Projection, Quantifier, Query, Unnest},
};

/// The most aggregates in a query.
const MAX_AGGREGATES: usize = 256;

/// How a query with `UNNEST`, aggregates, `GROUP BY` or `DISTINCT`, or without `FROM`, makes its rows.
#[derive(Clone, Debug)]
pub struct Reduction {
    /// The condition on whole documents, which is for the caller to check.
    pub document_filter: Option<Expr>,
    pub(super) unnests: Vec<Unnest>,
    /// The condition on each row that `UNNEST` makes.
    pub(super) row_filter: Option<Expr>,
    pub(super) grouping: Option<Grouping>,
    /// With a grouping, these two read a group.
    pub(super) projection: Vec<Projection>,
    pub(super) order: Vec<OrderTerm>,
    pub(super) is_distinct: bool,
}

/// A group reads like a document with a numbered field for each key and then for each aggregate.
#[derive(Clone, Debug)]
pub(super) struct Grouping {
    pub keys: Vec<Expr>,
    pub aggregates: Vec<(Aggregate, Expr)>,
    pub having: Option<Expr>,
}

impl Grouping {
    /// Makes an expression read a group in place of a row.
    fn rewrite(&mut self, expr: &mut Expr, unnests: &[Unnest]) -> Result<()> {
        let place = match (self.keys.iter().position(|key| key == expr), &*expr) {
            (Some(place), _) => place,
            (None, Expr::Aggregate(aggregate, argument)) => {
                self.keys.len() + self.place_of((*aggregate, Expr::clone(argument)))?
            }
            (None, _) if self.is_ungrouped(expr, unnests) => {
                let name = if *expr == Expr::Document {
                    "the whole document".to_owned()
                } else {
                    expr.to_string()
                };
                return Err(Error::invalid(format!(
                    "query: {name:.80} differs within a group; name it in GROUP BY, or put it in an aggregate"
                )));
            }
            (None, _) => return expr.for_each_child(|child| self.rewrite(child, unnests)),
        };
        *expr = Expr::Document.dot(&place.to_string());
        Ok(())
    }

    /// Whether an expression is a path from a row that passes through no key.
    fn is_ungrouped(&self, expr: &Expr, unnests: &[Unnest]) -> bool {
        match expr {
            Expr::Field(parent, _) => {
                !self.keys.contains(parent) && self.is_ungrouped(parent, unnests)
            }
            _ => expr.is_from_document() || is_element(expr, unnests),
        }
    }

    fn place_of(&mut self, aggregate: (Aggregate, Expr)) -> Result<usize> {
        if let Some(place) = self.aggregates.iter().position(|own| *own == aggregate) {
            return Ok(place);
        }
        if self.aggregates.len() == MAX_AGGREGATES {
            return Err(Error::invalid(format!(
                "query: a query has at most {MAX_AGGREGATES} aggregates"
            )));
        }
        self.aggregates.push(aggregate);
        Ok(self.aggregates.len() - 1)
    }
}

fn is_element(expr: &Expr, unnests: &[Unnest]) -> bool {
    matches!(expr, Expr::Variable(name) if unnests.iter().any(|unnest| unnest.alias == *name))
}

impl Reduction {
    /// The stages of a query, or `None` if each of its rows is simply a document. Fails if a result
    /// is not the same throughout a group.
    pub fn of(query: &mut Query) -> Result<Option<Self>> {
        let is_grouped = !query.group_by.is_empty()
            || query.having.is_some()
            || query
                .expressions()
                .any(|expr| expr.contains(|part| matches!(part, Expr::Aggregate(..))));
        if !is_grouped
            && !query.is_distinct
            && query.unnests.is_empty()
            && query.collection.is_some()
        {
            return Ok(None);
        }
        let Query {
            unnests,
            mut projection,
            is_distinct,
            filter,
            group_by,
            mut having,
            mut order,
            ..
        } = query.clone();
        let mut grouping =
            is_grouped.then(|| Grouping { keys: group_by, aggregates: Vec::new(), having: None });
        if let Some(grouping) = &mut grouping {
            let results = projection.iter_mut().map(Projection::expr);
            let sorted = order.iter_mut().map(|term| &mut term.expr);
            results
                .chain(&mut having)
                .chain(sorted)
                .try_for_each(|expr| grouping.rewrite(expr, &unnests))?;
            grouping.having = having;
        }
        let (document_filter, row_filter) = split(filter.as_ref(), &unnests);
        Ok(Some(Self {
            document_filter,
            unnests,
            row_filter,
            grouping,
            projection,
            order,
            is_distinct,
        }))
    }

    /// Whether rows are final as soon as they are made, if documents come in the order of their keys.
    pub fn streams(&self) -> bool {
        !self.merges_rows() && self.order.is_empty()
    }

    /// Whether all rows make one group.
    pub fn has_one_group(&self) -> bool {
        self.grouping.as_ref().is_some_and(|grouping| grouping.keys.is_empty())
    }

    fn merges_rows(&self) -> bool {
        self.grouping.is_some() || self.is_distinct
    }

    /// The only fields that matter to the result, and to `condition`, if documents that agree in them
    /// can be counted together. None of them lies inside another.
    pub fn fields(&self, condition: Option<&Expr>) -> Option<Vec<FieldPath>> {
        let mut read: Vec<Expr> = self.unnests.iter().map(|unnest| unnest.array.clone()).collect();
        read.extend(condition.into_iter().chain(&self.row_filter).cloned());
        match &self.grouping {
            Some(Grouping { keys, aggregates, .. }) => {
                read.extend(
                    keys.iter().chain(aggregates.iter().map(|(_, argument)| argument)).cloned(),
                );
            }
            None if self.is_distinct => {
                read.extend(self.projection.clone().iter_mut().map(|item| item.expr().clone()));
                read.extend(self.order.iter().map(|term| term.expr.clone()));
            }
            None => return None,
        }
        let mut paths = BTreeSet::new();
        read.iter_mut().try_for_each(|expr| collect_paths(expr, &mut paths)).ok()?;
        let mut paths = Vec::from_iter(paths);
        paths.dedup_by(|inner, outer| inner.names().starts_with(outer.names()));
        Some(paths)
    }
}

/// Fails on a read of anything but a path.
fn collect_paths(expr: &mut Expr, paths: &mut BTreeSet<FieldPath>) -> Result<()> {
    match expr.as_path() {
        Some(path) => _ = paths.insert(path),
        None if expr.is_from_document() => return Err(Error::invalid("it is no path")),
        None => expr.for_each_child(|child| collect_paths(child, paths))?,
    }
    Ok(())
}

/// A condition's part for documents and its part for unnested rows.
fn split(condition: Option<&Expr>, unnests: &[Unnest]) -> (Option<Expr>, Option<Expr>) {
    let mut on_documents = Vec::new();
    let mut on_rows = Vec::new();
    for mut conjunct in condition.into_iter().flat_map(Expr::conjuncts).cloned() {
        if !conjunct.contains(|part| is_element(part, unnests)) {
            on_documents.push(conjunct);
            continue;
        }
        // Some element must meet it, which an index on the array can tell.
        if let [first @ Unnest { is_outer: false, .. }, rest @ ..] = unnests
            && first.array.as_path().is_some()
            && !conjunct.contains(|part| is_element(part, rest))
        {
            let Unnest { array, alias, .. } = first.clone();
            on_documents.push(Expr::over(array, alias, Quantifier::Any, conjunct.clone()));
        }
        on_rows.push(conjunct);
    }
    (on_documents.into_iter().reduce(Expr::and), on_rows.into_iter().reduce(Expr::and))
}
