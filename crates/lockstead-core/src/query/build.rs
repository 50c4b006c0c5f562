//! Building queries in Rust.

use serde_json::Value;

use super::{
    Binding, Comparison, Expr, Function, Loop, LoopResult, OrderTerm, Projection, Quantifier,
    Query, Test,
};
use crate::{CollectionName, KEY_FIELD};

/// The field at a dotted path, such as `brewery.city`.
pub fn field(path: &str) -> Expr {
    if path == KEY_FIELD { Expr::Key } else { path.split('.').fold(Expr::Document, Expr::dot) }
}

/// The document's key: `META().id`.
pub fn key() -> Expr {
    Expr::Key
}

impl<T: Into<Value>> From<T> for Expr {
    fn from(value: T) -> Self {
        Self::Literal(value.into())
    }
}

impl std::ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        Self::Not(self.into())
    }
}

macro_rules! comparisons {
    ($($method:ident $op:ident $symbol:literal),*) => {$(
        #[doc = concat!("`self ", $symbol, " other`.")]
        pub fn $method(self, other: impl Into<Self>) -> Self {
            Self::Compare(Comparison::$op, self.into(), Box::new(other.into()))
        }
    )*};
}

impl Expr {
    comparisons!(
        eq Equal "=", ne NotEqual "!=", lt Less "<", le LessOrEqual "<=",
        gt Greater ">", ge GreaterOrEqual ">="
    );

    /// `self.name`, where the name is taken as it is, dots and all.
    pub fn dot(self, name: &str) -> Self {
        Self::Field(self.into(), name.to_owned())
    }

    /// `self[index]`. A negative index counts from the end.
    pub fn at(self, index: i64) -> Self {
        Self::Call(Function::Element, vec![self, index.into()])
    }

    /// `self AND other`.
    pub fn and(self, other: Self) -> Self {
        let mut operands = if let Self::And(operands) = self { operands } else { vec![self] };
        operands.push(other);
        Self::And(operands)
    }

    /// `self OR other`.
    pub fn or(self, other: Self) -> Self {
        let mut operands = if let Self::Or(operands) = self { operands } else { vec![self] };
        operands.push(other);
        Self::Or(operands)
    }

    /// `self BETWEEN low AND high`.
    pub fn between(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        Self::Call(Function::Between, vec![self, low.into(), high.into()])
    }

    /// `self IN array`.
    pub fn is_in(self, array: impl Into<Self>) -> Self {
        Self::Call(Function::In, vec![self, array.into()])
    }

    /// `self LIKE pattern`. Pass users' text through [`escape_like`](super::escape_like).
    pub fn like(self, pattern: impl Into<Self>) -> Self {
        Self::Call(Function::Like, vec![self, pattern.into()])
    }

    /// `self IS NULL`, which a missing field is not.
    pub fn is_null(self) -> Self {
        Self::Is(Test::Null, self.into())
    }

    /// `self IS MISSING`.
    pub fn is_missing(self) -> Self {
        Self::Is(Test::Missing, self.into())
    }

    /// `self IS VALUED`: neither null nor missing.
    pub fn is_valued(self) -> Self {
        Self::Is(Test::Valued, self.into())
    }

    /// `LOWER(self)`.
    pub fn lower(self) -> Self {
        Self::call("LOWER", vec![self])
    }

    /// `UPPER(self)`.
    pub fn upper(self) -> Self {
        Self::call("UPPER", vec![self])
    }

    /// `ARRAY_LENGTH(self)`.
    pub fn array_length(self) -> Self {
        Self::call("ARRAY_LENGTH", vec![self])
    }

    /// `ARRAY_CONTAINS(self, element)`.
    pub fn array_contains(self, element: impl Into<Self>) -> Self {
        Self::call("ARRAY_CONTAINS", vec![self, element.into()])
    }

    /// `ANY v IN self SATISFIES condition(v) END`.
    pub fn any(self, condition: impl FnOnce(Self) -> Self) -> Self {
        self.quantified(Quantifier::Any, condition)
    }

    /// `EVERY v IN self SATISFIES condition(v) END`, which an empty array satisfies.
    pub fn every(self, condition: impl FnOnce(Self) -> Self) -> Self {
        self.quantified(Quantifier::Every, condition)
    }

    /// `ANY AND EVERY v IN self SATISFIES condition(v) END`.
    pub fn any_and_every(self, condition: impl FnOnce(Self) -> Self) -> Self {
        self.quantified(Quantifier::AnyAndEvery, condition)
    }

    fn quantified(self, quantifier: Quantifier, condition: impl FnOnce(Self) -> Self) -> Self {
        use std::sync::atomic::{AtomicU64, Ordering};
        // A fresh name, so that a nested quantifier cannot hide an outer one's variable.
        static VARIABLES: AtomicU64 = AtomicU64::new(0);
        let variable = format!("v{}", VARIABLES.fetch_add(1, Ordering::Relaxed));
        let condition = condition(Self::Variable(variable.clone()));
        Self::over(self, variable, quantifier, condition)
    }

    /// `ANY variable IN array SATISFIES condition END`, or another quantifier.
    pub(super) fn over(
        array: Self,
        variable: String,
        quantifier: Quantifier,
        condition: Self,
    ) -> Self {
        let bindings =
            vec![Binding { name_variable: None, variable, source: array, descends: false }];
        Self::Loop(Loop { bindings, condition, result: LoopResult::Quantified(quantifier) }.into())
    }

    /// An order by this expression, least first.
    pub fn asc(self) -> OrderTerm {
        OrderTerm { expr: self, descending: false }
    }

    /// An order by this expression, greatest first.
    pub fn desc(self) -> OrderTerm {
        OrderTerm { expr: self, descending: true }
    }
}

impl From<CollectionName> for Query {
    /// Every document of a collection, whole, in key order.
    fn from(collection: CollectionName) -> Self {
        let projection = vec![Projection::Fields(Expr::Document)];
        Self { collection: Some(collection), projection, ..Self::default() }
    }
}

impl Query {
    /// Makes each row hold these named values instead of the whole document.
    #[must_use]
    pub fn select<'a>(mut self, results: impl IntoIterator<Item = (&'a str, Expr)>) -> Self {
        let named = |(name, expr): (&str, _)| Projection::Named(name.to_owned(), expr);
        self.projection = results.into_iter().map(named).collect();
        self
    }

    /// Keeps only the documents that also meet `condition`.
    #[must_use]
    pub fn filter(mut self, condition: Expr) -> Self {
        self.filter = self.filter.into_iter().chain([condition]).reduce(Expr::and);
        self
    }

    /// Adds a term to the order.
    #[must_use]
    pub fn order_by(mut self, term: OrderTerm) -> Self {
        self.order.push(term);
        self
    }

    /// Returns at most `rows` rows.
    #[must_use]
    pub fn limit(mut self, rows: u32) -> Self {
        self.limit = Some(rows.into());
        self
    }

    /// Skips the first `rows` rows.
    #[must_use]
    pub fn offset(mut self, rows: u32) -> Self {
        self.offset = Some(rows.into());
        self
    }
}
