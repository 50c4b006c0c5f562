//! The syntax tree of a query.

use std::cmp::Ordering;

use serde_json::Value;

use super::Builtin;
use crate::{CollectionName, value::arithmetic::Arithmetic};

/// A statement, parsed from text.
#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    /// `SELECT`.
    Query(Query),
    /// `UPDATE` or `DELETE`.
    Mutation(Mutation),
}

/// A `SELECT` over one collection, parsed from text or [built](Query::from).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    /// The collection to read. Without one there is a single row, with no fields.
    pub collection: Option<CollectionName>,
    /// The bucket and the scope that the collection's name was qualified with.
    pub qualifier: Option<[String; 2]>,
    /// The arrays whose elements each make a row.
    pub unnests: Vec<Unnest>,
    /// What each row holds.
    pub projection: Vec<Projection>,
    /// Whether equal rows count as one.
    pub is_distinct: bool,
    /// Which documents become rows. `USE KEYS` is part of it.
    pub filter: Option<Expr>,
    /// What the rows of a group have in common.
    pub group_by: Vec<Expr>,
    /// Which groups become rows.
    pub having: Option<Expr>,
    /// The order. Ties go by key, in the direction of the last term.
    pub order: Vec<OrderTerm>,
    /// The most rows to return: an expression that reads no document.
    pub limit: Option<Expr>,
    /// How many rows to skip first: an expression that reads no document.
    pub offset: Option<Expr>,
}

/// An `UPDATE` or a `DELETE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mutation {
    /// The documents to change. Its projection is what follows `RETURNING`, and may be empty.
    pub query: Query,
    /// What to do to each.
    pub action: Action,
}

/// What a [`Mutation`] does to a document.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Makes these assignments, in order.
    Update(Vec<Assignment>),
    /// Deletes it.
    Delete,
}

/// One item after `SET`. An item after `UNSET` assigns MISSING.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The path to write.
    pub target: Expr,
    /// What to write there.
    pub value: Expr,
    /// The bindings of each `FOR`, outermost first.
    pub loops: Vec<Vec<Binding>>,
    /// What follows `WHEN`.
    pub condition: Expr,
}

/// `[LEFT] UNNEST array AS alias`.
#[derive(Clone, Debug, PartialEq)]
pub struct Unnest {
    /// The array.
    pub array: Expr,
    /// The name of an element.
    pub alias: String,
    /// Whether a document without elements still makes a row.
    pub is_outer: bool,
}

/// One item after `SELECT`.
#[derive(Clone, Debug, PartialEq)]
pub enum Projection {
    /// A value under a name.
    Named(String, Expr),
    /// Every field of an object: `path.*`.
    Fields(Expr),
    /// `RAW value`, which is the whole row.
    Raw(Expr),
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
    /// `META().cas`: the document's revision, as text.
    Revision,
    /// `NOW_MILLIS()`, until the statement [starts](Query::started_at).
    Now,
    /// A name that a [`Binding`] or an [`Unnest`] has given.
    Variable(String),
    /// `object.name`.
    Field(Box<Expr>, String),
    /// `[a, b]`.
    Array(Vec<Expr>),
    /// `{"name": a}`.
    Object(Vec<(Expr, Expr)>),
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
    /// `CASE … END`.
    Case(Box<Case>),
    /// `ANY`, `EVERY`, `ARRAY`, `FIRST` or `OBJECT`, up to its `END`.
    Loop(Box<Loop>),
    /// `SUM(a)` and its like. `COUNT(*)` counts `TRUE`.
    Aggregate(Aggregate, Box<Expr>),
    /// A function or operator over its arguments.
    Call(Function, Vec<Expr>),
}

/// `CASE [subject] WHEN a THEN b … ELSE otherwise END`.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// What each `WHEN` is compared with. Without it, each is a condition.
    pub subject: Option<Expr>,
    /// Each `WHEN` and its `THEN`.
    pub arms: Vec<(Expr, Expr)>,
    /// The value if no arm applies.
    pub otherwise: Expr,
}

/// An expression that runs over the elements of arrays or objects.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    /// What it runs over. Several advance together, up to the end of the shortest.
    pub bindings: Vec<Binding>,
    /// What follows `SATISFIES` or `WHEN`.
    pub condition: Expr,
    /// What it makes of the elements that meet the condition.
    pub result: LoopResult,
}

/// `[name:] variable IN source`, or `WITHIN`.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    /// The variable for an element's index or a field's name.
    pub name_variable: Option<String>,
    /// The variable for its value.
    pub variable: String,
    /// The array or object.
    pub source: Expr,
    /// Whether it takes in what is nested at any depth: `WITHIN`.
    pub descends: bool,
}

/// What a [`Loop`] gives.
#[derive(Clone, Debug, PartialEq)]
pub enum LoopResult {
    /// Whether enough elements meet the condition.
    Quantified(Quantifier),
    /// An array of this for each.
    Array(Expr),
    /// This for the first.
    First(Expr),
    /// An object with a field of this name and value for each.
    Object(Expr, Expr),
}

/// A function over the rows of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aggregate {
    /// Which one.
    pub kind: AggregateKind,
    /// Whether equal values count once.
    pub is_distinct: bool,
}

/// What an [`Aggregate`] works out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AggregateKind {
    Count,
    Sum,
    Average,
    Minimum,
    Maximum,
    Array,
}

impl AggregateKind {
    pub(super) const NAMED: [(&str, Self); 6] = [
        ("COUNT", Self::Count),
        ("SUM", Self::Sum),
        ("AVG", Self::Average),
        ("MIN", Self::Minimum),
        ("MAX", Self::Maximum),
        ("ARRAY_AGG", Self::Array),
    ];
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

/// An operator, or a function that is called by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// `a[b]`.
    Element,
    /// `a.[b]`.
    Member,
    /// `a[b:c]` or `a[b:]`.
    Slice,
    /// `a BETWEEN b AND c`.
    Between,
    /// `a IN b`.
    In,
    /// `a WITHIN b`.
    Within,
    /// `a LIKE b`.
    Like,
    /// `EXISTS a`.
    Exists,
    /// `a + b` and its like.
    Arithmetic(Arithmetic),
    /// `-a`.
    Negate,
    /// `a || b || …`.
    Concatenate,
    /// `LOWER(a)` and its like.
    Named(&'static Builtin),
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
