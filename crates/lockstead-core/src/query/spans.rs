//! The spans of values that compare in a given way with a constant.
//!
//! Values sort across all types, but a range comparison stays among the JSON types or within one
//! BSON type. Only dates and RFC 3339 text cross that line.

use std::ops::Bound::{Excluded, Included, Unbounded};

use serde_json::Value;

use super::Comparison;
use crate::{
    seam::Span,
    value::{self, Kind},
};

/// Text in any time zone is within this many milliseconds of the day that it starts with.
const ZONE_MARGIN: i64 = 3 * 24 * 60 * 60 * 1000;

/// Which way to err where spans cannot be exact: about stored text that is compared with a date.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bias {
    /// Take in all text that might match.
    Superset,
    /// Leave text out.
    Subset,
}

/// Whether the spans for a constant hold exactly the values that match.
pub(super) fn are_exact(constant: &Value) -> bool {
    Kind::of(constant) != Kind::Date
}

/// The values `v` for which `v op constant` holds.
pub(super) fn comparing(op: Comparison, constant: &Value, bias: Bias) -> Vec<Span> {
    let instant = value::instant(constant);
    let as_date = instant.filter(|_| Kind::of(constant) == Kind::String).map(value::date);
    let date_with_text = instant.filter(|_| !are_exact(constant));
    let spellings = [constant.clone()].into_iter().chain(as_date);
    if op == Comparison::NotEqual {
        // Leaving out all text would take more spans than it is worth.
        let is_given_up = date_with_text.is_some() && bias == Bias::Subset;
        return if is_given_up { Vec::new() } else { other_than(spellings) };
    }
    let text = date_with_text.filter(|_| bias == Bias::Superset).map(|at| text_near(op, at));
    text.into_iter().chain(spellings.map(|spelling| within_type(op, spelling))).collect()
}

/// The values that a range comparison with a constant is true or false of.
pub(super) fn comparable(constant: &Value, bias: Bias) -> Vec<Span> {
    [Comparison::Less, Comparison::GreaterOrEqual]
        .into_iter()
        .flat_map(|op| comparing(op, constant, bias))
        .collect()
}

/// The values that are in both sets of spans.
pub(super) fn both(a: &[Span], b: &[Span]) -> Vec<Span> {
    a.iter().flat_map(|a| b.iter().filter_map(|b| a.intersect(b))).collect()
}

/// Everything between and around some ascending values.
fn other_than(values: impl Iterator<Item = Value>) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut low = Unbounded;
    for value in values {
        spans.push(Span::Range(low, Excluded(value.clone())));
        low = Excluded(value);
    }
    spans.push(Span::Range(low, Unbounded));
    spans
}

fn within_type(op: Comparison, constant: Value) -> Span {
    let (start, end) = Kind::of(&constant).comparable_range();
    match op {
        Comparison::Less => Span::Range(start, Excluded(constant)),
        Comparison::LessOrEqual => Span::Range(start, Included(constant)),
        Comparison::Greater => Span::Range(Excluded(constant), end),
        Comparison::GreaterOrEqual => Span::Range(Included(constant), end),
        Comparison::Equal | Comparison::NotEqual => Span::Point(constant),
    }
}

/// All text that may spell an instant which compares so with this one.
fn text_near(op: Comparison, instant: i64) -> Span {
    use Comparison::{Greater, GreaterOrEqual, Less, LessOrEqual};
    let day = |margin| value::day(instant.saturating_add(margin));
    let low = day(-ZONE_MARGIN).filter(|_| !matches!(op, Less | LessOrEqual));
    let high = day(ZONE_MARGIN).filter(|_| !matches!(op, Greater | GreaterOrEqual));
    // A date starts with a digit, and the colon sorts right after those.
    Span::Range(
        Included(low.unwrap_or("0".into()).into()),
        Excluded(high.unwrap_or(":".into()).into()),
    )
}
