//! SQL++ over one collection: the parser, the reference evaluator, and the split of a query into
//! the part that a back end can narrow and the rest.
//!
//! The evaluator defines what a statement means. Back ends only make it faster.

mod ast;
mod build;
mod compare;
mod display;
mod evaluate;
mod fold;
mod functions;
mod lexer;
mod like;
mod meter;
mod parameters;
mod parser;
mod pushdown;
mod reduce;
mod resolve;
mod spans;
mod walk;

pub use ast::{
    Action, Aggregate, AggregateKind, Assignment, Binding, Case, Comparison, Expr, Function, Loop,
    LoopResult, Mutation, OrderTerm, Projection, Quantifier, Query, Statement, Test, Unnest,
};
pub use build::{field, key};
pub use evaluate::Row;
pub use functions::Builtin;
pub use like::escape_like;
pub use meter::Meter;
pub use parameters::Parameters;
pub use pushdown::Pushdown;
pub use reduce::{PlacedRow, Reducer, Reduction};

pub use crate::value::arithmetic::Arithmetic;

#[cfg(test)]
mod tests;
