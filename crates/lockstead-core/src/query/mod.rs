//! SQL++ over one collection: the parser, the reference evaluator, and the split of a query into
//! the part that a back end can narrow and the rest.
//!
//! The evaluator defines what a query means. Back ends only make it faster.

mod ast;
mod build;
mod compare;
mod display;
mod evaluate;
mod lexer;
mod like;
mod meter;
mod parameters;
mod parser;
mod pushdown;
mod resolve;
mod spans;

pub use ast::{Comparison, Expr, Function, OrderTerm, Projection, Quantifier, Query, Test};
pub use build::{field, key};
pub use evaluate::Row;
pub use like::escape_like;
pub use meter::Meter;
pub use parameters::Parameters;
pub use pushdown::Pushdown;

#[cfg(test)]
mod tests;
