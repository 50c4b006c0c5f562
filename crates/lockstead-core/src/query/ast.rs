//! The syntax tree of a query.

use std::cmp::Ordering;

use serde_json::Value;

use crate::{CollectionName, FieldPath, Result};

/// A `SELECT` over one collection, parsed from text or [built](Query::from).
#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    /// The collection to read.
    pub collection: CollectionName,
    /// What each row holds.
    pub projection: Vec<Projection>,
    /// Which documents become rows.
    pub filter: Option<Expr>,
    /// The order. Ties go by key, in the direction of the last term.
    pub order: Vec<OrderTerm>,
    /// The most rows to return: an expression that reads no document.
    pub limit: Option<Expr>,
    /// How many rows to skip first: an expression that reads no document.
    pub offset: Option<Expr>,
}

/// One item after `SELECT`.
#[derive(Clone, Debug, PartialEq)]
pub enum Projection {
    /// A value under a name.
    Named(String, Expr),
    /// Every field of an object: `path.*`.
    Fields(Expr),
    /// `COUNT(*)` under a name, which makes the query return one row.
    Count(String),
}

/// One item after `ORDER BY`.
#[derive(Clone, Debug, PartialEq)]
pub struct OrderTerm {
    /// What to sort by.
    pub expr: Expr,
    /// Whether the greatest comes first.
    pub descending: bool,
}

/// An expression.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    /// `MISSING`.
    Missing,
    /// A value in [normal form](crate::value::normalize).
    Literal(Value),
    /// `$1` or `$name`, without the `$`.
    Parameter(String),
    /// The whole body of the document.
    Document,
    /// `META().id`.
    Key,
    /// A name bound by an enclosing quantifier.
    Variable(String),
    /// `object.name`.
    Field(Box<Expr>, String),
    /// `[a, b]`.
    Array(Vec<Expr>),
    /// `{"name": a}`.
    Object(Vec<(String, Expr)>),
    /// `a < b` and its like.
    Compare(Comparison, Box<Expr>, Box<Expr>),
    /// `a IS NULL` and its like.
    Is(Test, Box<Expr>),
    /// `NOT a`.
    Not(Box<Expr>),
    /// `a AND b AND …`.
    And(Vec<Expr>),
    /// `a OR b OR …`.
    Or(Vec<Expr>),
    /// `ANY variable IN array SATISFIES condition END` and its like.
    #[allow(missing_docs)]
    Quantified { quantifier: Quantifier, variable: String, array: Box<Expr>, condition: Box<Expr> },
    /// A function or operator over its arguments.
    Call(Function, Vec<Expr>),
}

/// A comparison operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// What follows `IS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Test {
    Null,
    Missing,
    Valued,
}

/// How many elements must satisfy a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Quantifier {
    Any,
    Every,
    AnyAndEvery,
}

/// The operations that give MISSING if any argument is MISSING.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// `a[b]`.
    Element,
    /// `a BETWEEN b AND c`.
    Between,
    /// `a IN b`.
    In,
    /// `a LIKE b`.
    Like,
    /// `LOWER(a)`.
    Lower,
    /// `UPPER(a)`.
    Upper,
    /// `ARRAY_LENGTH(a)`.
    ArrayLength,
    /// `ARRAY_CONTAINS(a, b)`.
    ArrayContains,
}

impl Function {
    /// The functions that are called by name, with the number of arguments that each takes.
    pub(super) const NAMED: [(&str, Self, usize); 4] = [
        ("LOWER", Self::Lower, 1),
        ("UPPER", Self::Upper, 1),
        ("ARRAY_LENGTH", Self::ArrayLength, 1),
        ("ARRAY_CONTAINS", Self::ArrayContains, 2),
    ];
}

impl Comparison {
    pub(super) fn holds(self, order: Ordering) -> bool {
        match self {
            Self::Equal => order.is_eq(),
            Self::NotEqual => order.is_ne(),
            Self::Less => order.is_lt(),
            Self::LessOrEqual => order.is_le(),
            Self::Greater => order.is_gt(),
            Self::GreaterOrEqual => order.is_ge(),
        }
    }

    /// The operator that says the same with its operands swapped.
    pub(super) fn mirrored(self) -> Self {
        match self {
            Self::Less => Self::Greater,
            Self::LessOrEqual => Self::GreaterOrEqual,
            Self::Greater => Self::Less,
            Self::GreaterOrEqual => Self::LessOrEqual,
            symmetric => symmetric,
        }
    }

    pub(super) fn negated(self) -> Self {
        match self {
            Self::Equal => Self::NotEqual,
            Self::NotEqual => Self::Equal,
            Self::Less => Self::GreaterOrEqual,
            Self::LessOrEqual => Self::Greater,
            Self::Greater => Self::LessOrEqual,
            Self::GreaterOrEqual => Self::Less,
        }
    }
}

impl Expr {
    /// Calls `visit` on each direct subexpression, stopping at the first error.
    pub fn for_each_child(&mut self, mut visit: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        match self {
            Self::Field(inner, _) | Self::Is(_, inner) | Self::Not(inner) => visit(inner),
            Self::Compare(_, a, b) | Self::Quantified { array: a, condition: b, .. } => {
                visit(a).and_then(|()| visit(b))
            }
            Self::Array(all) | Self::And(all) | Self::Or(all) | Self::Call(_, all) => {
                all.iter_mut().try_for_each(visit)
            }
            Self::Object(fields) => fields.iter_mut().try_for_each(|(_, field)| visit(field)),
            _ => Ok(()),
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
}

impl Query {
    /// Every top-level expression of the query.
    pub fn expressions(&mut self) -> impl Iterator<Item = &mut Expr> {
        let selected = self.projection.iter_mut().filter_map(|item| match item {
            Projection::Named(_, expr) | Projection::Fields(expr) => Some(expr),
            Projection::Count(_) => None,
        });
        let sorted = self.order.iter_mut().map(|term| &mut term.expr);
        selected
            .chain(&mut self.filter)
            .chain(sorted)
            .chain(&mut self.limit)
            .chain(&mut self.offset)
    }

    /// Whether the query returns one row that counts the matches.
    pub fn is_count(&self) -> bool {
        self.projection.iter().any(|item| matches!(item, Projection::Count(_)))
    }

    /// Whether ties go by descending key.
    pub fn descending_keys(&self) -> bool {
        self.order.last().is_some_and(|term| term.descending)
    }
}
