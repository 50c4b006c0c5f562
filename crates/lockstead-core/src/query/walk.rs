//! Walking the syntax tree, and recognising its common forms.

use super::{
    Action, Assignment, Binding, Expr, Function, Loop, LoopResult, Mutation, Projection,
    Quantifier, Query, Statement,
};
use crate::{CollectionName, Error, FieldPath, Result};

impl Expr {
    /// Calls `visit` on each direct subexpression, stopping at the first error.
    pub fn for_each_child(&mut self, mut visit: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let mut visit_pair = |(a, b): &mut (Self, Self)| visit(a).and_then(|()| visit(b));
        match self {
            Self::Field(inner, _)
            | Self::Is(_, inner)
            | Self::Not(inner)
            | Self::Aggregate(_, inner) => visit(inner),
            Self::Compare(_, a, b) => visit(a).and_then(|()| visit(b)),
            Self::Array(all) | Self::And(all) | Self::Or(all) | Self::Call(_, all) => {
                all.iter_mut().try_for_each(visit)
            }
            Self::Object(fields) => fields.iter_mut().try_for_each(visit_pair),
            Self::Case(case) => {
                case.arms.iter_mut().try_for_each(&mut visit_pair)?;
                case.subject.iter_mut().chain([&mut case.otherwise]).try_for_each(visit)
            }
            Self::Loop(each) => {
                let (bindings, body) = each.parts();
                bindings
                    .iter_mut()
                    .map(|binding| &mut binding.source)
                    .chain(body)
                    .try_for_each(visit)
            }
            _ => Ok(()),
        }
    }

    /// Calls `visit` on the expression and then on everything inside it.
    pub fn visit(&mut self, visit: &mut impl FnMut(&mut Self)) {
        visit(self);
        let _never_fails = self.for_each_child(|child| {
            child.visit(visit);
            Ok(())
        });
    }

    /// Whether the expression, or anything inside it, passes a test.
    pub fn contains(&mut self, test: impl Fn(&Self) -> bool) -> bool {
        let mut is_found = false;
        self.visit(&mut |part| is_found |= test(part));
        is_found
    }

    /// Whether its own value comes from a document.
    pub(super) fn is_from_document(&self) -> bool {
        matches!(self, Self::Document | Self::Key | Self::Revision)
    }

    /// The conditions that must each hold for it to hold.
    pub(super) fn conjuncts(&self) -> Vec<&Self> {
        match self {
            Self::And(operands) => operands.iter().flat_map(Self::conjuncts).collect(),
            single => vec![single],
        }
    }

    /// Splits `root.a.b` into its root and the names after it.
    pub fn root_and_names(&self) -> (&Self, Vec<String>) {
        let mut root = self;
        let mut names = Vec::new();
        while let Self::Field(parent, name) = root {
            names.push(name.clone());
            root = parent;
        }
        names.reverse();
        (root, names)
    }

    /// The path that this expression reads from the document, if that is all it does.
    pub fn as_path(&self) -> Option<FieldPath> {
        let (root, names) = self.root_and_names();
        (*root == Self::Document).then(|| FieldPath::new(names)).flatten()
    }

    /// The arguments, if it is a call of the function with this name.
    pub fn arguments_of(&self, name: &str) -> Option<&[Self]> {
        match self {
            Self::Call(Function::Named(own), arguments) if own.name() == name => Some(arguments),
            _ => None,
        }
    }

    /// The quantifier, variable, array and condition of a plain `ANY v IN a SATISFIES c END`.
    pub fn as_quantified(&self) -> Option<(Quantifier, &str, &Self, &Self)> {
        let Self::Loop(each) = self else { return None };
        match (&each.result, each.bindings.as_slice()) {
            (LoopResult::Quantified(quantifier), [binding]) if binding.is_plain() => {
                Some((*quantifier, &binding.variable, &binding.source, &each.condition))
            }
            _ => None,
        }
    }
}

impl Binding {
    /// Whether its variable is simply each element of an array.
    pub fn is_plain(&self) -> bool {
        self.name_variable.is_none() && !self.descends
    }

    /// The names that it gives.
    pub fn variables(&self) -> impl Iterator<Item = &String> {
        self.name_variable.iter().chain([&self.variable])
    }
}

impl Loop {
    /// Its bindings, and the expressions that can read their variables.
    pub fn parts(&mut self) -> (&mut [Binding], Vec<&mut Expr>) {
        let mut body = vec![&mut self.condition];
        match &mut self.result {
            LoopResult::Quantified(_) => {}
            LoopResult::Array(element) | LoopResult::First(element) => body.push(element),
            LoopResult::Object(name, value) => body.extend([name, value]),
        }
        (&mut self.bindings, body)
    }
}

impl Projection {
    /// Its expression.
    pub fn expr(&mut self) -> &mut Expr {
        let (Self::Named(_, expr) | Self::Fields(expr) | Self::Raw(expr)) = self;
        expr
    }
}

impl Query {
    /// Every top-level expression of the query, with the arrays of `UNNEST` first.
    pub fn expressions(&mut self) -> impl Iterator<Item = &mut Expr> {
        let unnested = self.unnests.iter_mut().map(|unnest| &mut unnest.array);
        unnested
            .chain(self.projection.iter_mut().map(Projection::expr))
            .chain(&mut self.filter)
            .chain(&mut self.group_by)
            .chain(&mut self.having)
            .chain(self.order.iter_mut().map(|term| &mut term.expr))
            .chain(&mut self.limit)
            .chain(&mut self.offset)
    }

    /// The collection, for a caller that needs one.
    pub fn require_collection(&self) -> Result<&CollectionName> {
        self.collection.as_ref().ok_or_else(|| Error::invalid("the query has no FROM"))
    }

    /// Whether each row is one whole document, with or without its collection's name around it.
    pub fn selects_documents(&self) -> bool {
        let is_whole = matches!(
            self.projection.as_slice(),
            [Projection::Fields(Expr::Document)
                | Projection::Raw(Expr::Document)
                | Projection::Named(_, Expr::Document)]
        );
        is_whole && !self.is_distinct && self.unnests.is_empty() && self.group_by.is_empty()
    }

    /// Whether ties go by descending key.
    pub fn descending_keys(&self) -> bool {
        self.order.last().is_some_and(|term| term.descending)
    }
}

impl Assignment {
    /// Its loops, and the expressions that can read their variables.
    pub fn parts(&mut self) -> (&mut [Vec<Binding>], [&mut Expr; 3]) {
        (&mut self.loops, [&mut self.target, &mut self.value, &mut self.condition])
    }
}

impl Action {
    /// Its assignments, of which a deletion has none.
    pub fn assignments(&mut self) -> &mut [Assignment] {
        match self {
            Self::Update(assignments) => assignments,
            Self::Delete => &mut [],
        }
    }
}

impl Mutation {
    /// Every top-level expression of the statement.
    pub fn expressions(&mut self) -> impl Iterator<Item = &mut Expr> {
        let assigned = self.action.assignments().iter_mut().flat_map(|assignment| {
            let (loops, body) = assignment.parts();
            loops.iter_mut().flatten().map(|binding| &mut binding.source).chain(body)
        });
        self.query.expressions().chain(assigned)
    }
}

impl Statement {
    /// The query, or the one that finds the documents to change.
    pub fn query(&self) -> &Query {
        let (Self::Query(query) | Self::Mutation(Mutation { query, .. })) = self;
        query
    }

    /// Its [query](Self::query) and its assignments, apart.
    pub fn parts(&mut self) -> (&mut Query, &mut [Assignment]) {
        match self {
            Self::Query(query) => (query, &mut []),
            Self::Mutation(Mutation { query, action }) => (query, action.assignments()),
        }
    }

    pub(super) fn expressions(&mut self) -> Vec<&mut Expr> {
        match self {
            Self::Query(query) => query.expressions().collect(),
            Self::Mutation(mutation) => mutation.expressions().collect(),
        }
    }
}
