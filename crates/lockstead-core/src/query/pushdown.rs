//! Turns as much of a condition as possible into ranges of values.

use std::{
    collections::HashMap,
    ops::Bound::{Excluded, Included, Unbounded},
};

use serde_json::Value;

use super::{
    Comparison, Expr, Function, Quantifier, Test, like,
    spans::{self, Bias},
};
use crate::{
    FieldPath, IndexField,
    seam::{Filter, Span, Subject},
};

/// A condition, split between a back end and the evaluator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pushdown {
    /// Matches every document that the condition keeps, and maybe more.
    pub filter: Filter,
    /// What must still be checked of a document that matches the filter.
    pub residual: Option<Expr>,
}

impl Pushdown {
    /// Splits the condition of a [bound](super::Query::bind) query.
    pub fn of(condition: &Expr) -> Self {
        Self::with(condition, Bias::Superset)
    }

    /// A filter that matches only documents which the condition keeps, if all that stands between
    /// the condition and an exact filter is that dates may be stored as text.
    pub fn subset(condition: &Expr) -> Option<Filter> {
        let Self { filter, residual } = Self::with(condition, Bias::Subset);
        residual.is_none().then_some(filter)
    }

    fn with(condition: &Expr, bias: Bias) -> Self {
        let mut filters = Vec::new();
        let mut residual = Vec::new();
        for conjunct in condition.conjuncts() {
            let narrowed = narrow(conjunct, false, None, bias);
            if !narrowed.exact {
                residual.push(conjunct.clone());
            }
            filters.push(narrowed.filter);
        }
        Self { filter: all(filters), residual: residual.into_iter().reduce(Expr::and) }
    }
}

#[derive(Default)]
struct Narrowed {
    filter: Filter,
    exact: bool,
}

/// The variable of an enclosing `ANY`, and the array that it runs over.
type Element<'a> = Option<(&'a str, &'a FieldPath)>;

/// A filter for the documents where `expr` is true or, if `negated`, false. NULL and MISSING are
/// neither, so negation cannot simply take the complement.
fn narrow(expr: &Expr, negated: bool, element: Element<'_>, bias: Bias) -> Narrowed {
    match expr {
        Expr::Not(inner) => narrow(inner, !negated, element, bias),
        Expr::And(operands) | Expr::Or(operands) => {
            let parts: Vec<_> =
                operands.iter().map(|e| narrow(e, negated, element, bias)).collect();
            let is_conjunction = matches!(expr, Expr::And(_)) != negated;
            // Conditions on one element, once apart, could each be met by a different element.
            let separable = !is_conjunction || element.is_none();
            let exact = separable && parts.iter().all(|part| part.exact);
            let filters = parts.into_iter().map(|part| part.filter).collect();
            Narrowed { filter: if is_conjunction { all(filters) } else { any(filters) }, exact }
        }
        _ if element.is_some() || negated => leaf(expr, negated, element, bias).unwrap_or_default(),
        _ if let Some((quantifier, variable, array, condition)) = expr.as_quantified() => {
            match (quantifier, array.as_path()) {
                (Quantifier::Every, _) | (_, None) => Narrowed::default(),
                (_, Some(array)) => {
                    let Narrowed { filter, exact } =
                        narrow(condition, false, Some((variable, &array)), bias);
                    Narrowed { filter, exact: exact && quantifier == Quantifier::Any }
                }
            }
        }
        _ if let Some([array, wanted]) = expr.arguments_of("ARRAY_CONTAINS") => {
            let contains = || {
                let subject = Subject::Field(IndexField::Elements(array.as_path()?, None));
                let wanted = scalar(wanted)?;
                let spans = spans::comparing(Comparison::Equal, wanted, bias);
                let exact = bias == Bias::Subset || spans::are_exact(wanted);
                Some(Narrowed { filter: Filter::Within(subject, spans), exact })
            };
            contains().unwrap_or_default()
        }
        _ => leaf(expr, negated, element, bias).unwrap_or_default(),
    }
}

fn leaf(expr: &Expr, negated: bool, element: Element<'_>, bias: Bias) -> Option<Narrowed> {
    let mut exact = true;
    let mut comparing = |op, constant: &Value| {
        exact &= bias == Bias::Subset || spans::are_exact(constant);
        spans::comparing(op, constant, bias)
    };
    let (operand, spans) = match expr {
        Expr::Compare(op, left, right) => {
            let op = if negated { op.negated() } else { *op };
            match scalar(right) {
                Some(value) => (&**left, comparing(op, value)),
                None => (&**right, comparing(op.mirrored(), scalar(left)?)),
            }
        }
        Expr::Is(test, operand) => (&**operand, test_spans(*test, negated)),
        Expr::Call(function, arguments) => match (function, arguments.as_slice(), negated) {
            (Function::Between, [operand, low, high], false) => {
                let from = comparing(Comparison::GreaterOrEqual, scalar(low)?);
                (operand, spans::both(&from, &comparing(Comparison::LessOrEqual, scalar(high)?)))
            }
            (Function::Between, [operand, low, high], true) => {
                // A value that does not compare with both ends gives NULL.
                let low = scalar(low)?;
                let high = scalar(high)?;
                let below = comparing(Comparison::Less, low);
                let above = comparing(Comparison::Greater, high);
                let below = spans::both(&below, &spans::comparable(high, bias));
                let above = spans::both(&above, &spans::comparable(low, bias));
                (operand, [below, above].concat())
            }
            (Function::In, [operand, Expr::Literal(Value::Array(items))], false) => {
                let mut points = Vec::with_capacity(items.len());
                for item in items.iter().filter(|item| !item.is_null()) {
                    Span::can_bound(item).then_some(())?;
                    points.extend(comparing(Comparison::Equal, item));
                }
                (operand, points)
            }
            (Function::Like, [operand, Expr::Literal(Value::String(pattern))], false) => {
                exact = false;
                (operand, vec![prefix_span(&like::prefix(pattern))?])
            }
            _ => return None,
        },
        _ => return None,
    };
    let subject = subject(operand, element)?;
    // An index cannot tell an element that lacks a field from an array that lacks elements.
    let is_expressible = element.is_none() || !spans.contains(&Span::Missing);
    is_expressible.then_some(Narrowed { filter: Filter::Within(subject, spans), exact })
}

fn test_spans(test: Test, negated: bool) -> Vec<Span> {
    let null = Span::Point(Value::Null);
    let valued = Span::Range(Unbounded, Unbounded);
    match (test, negated) {
        (Test::Null, false) => vec![null],
        (Test::Null, true) | (Test::Valued, false) => vec![valued],
        (Test::Missing, false) => vec![Span::Missing],
        (Test::Missing, true) => vec![null, valued],
        (Test::Valued, true) => vec![Span::Missing, null],
    }
}

/// The strings that start with `prefix`.
fn prefix_span(prefix: &str) -> Option<Span> {
    let mut end = prefix.to_owned();
    let successor = (end.pop()?..=char::MAX).nth(1)?;
    end.push(successor);
    Some(Span::Range(Included(prefix.into()), Excluded(end.into())))
}

fn subject(operand: &Expr, element: Element<'_>) -> Option<Subject> {
    let Some((variable, array)) = element else {
        return match operand {
            Expr::Key => Some(Subject::Key),
            _ => Some(Subject::Field(IndexField::Value(operand.as_path()?))),
        };
    };
    let (Expr::Variable(root), names) = operand.root_and_names() else { return None };
    let inner = if names.is_empty() { None } else { Some(FieldPath::new(names)?) };
    (root == variable).then(|| Subject::Field(IndexField::Elements(array.clone(), inner)))
}

fn scalar(expr: &Expr) -> Option<&Value> {
    match expr {
        Expr::Literal(value) if Span::can_bound(value) => Some(value),
        _ => None,
    }
}

/// Joins filters, and intersects those on one single-valued subject so that both ends of a range
/// reach the index.
fn all(filters: Vec<Filter>) -> Filter {
    /// Past this many pairs of spans, conditions stay apart.
    const MAX_PAIRS: usize = 64;
    let mut joined: Vec<Filter> = Vec::new();
    let mut places: HashMap<Subject, usize> = HashMap::new();
    for filter in filters.iter().flat_map(Filter::conjuncts) {
        if let Filter::Within(subject, spans) = filter
            && !matches!(subject, Subject::Field(field) if field.is_array())
        {
            let place = *places.entry(subject.clone()).or_insert(joined.len());
            if let Some(Filter::Within(_, earlier)) = joined.get_mut(place)
                && earlier.len() * spans.len() <= MAX_PAIRS
            {
                *earlier = spans::both(earlier, spans);
                continue;
            }
        }
        joined.push(filter.clone());
    }
    if joined.len() == 1 { joined.remove(0) } else { Filter::All(joined) }
}

fn any(filters: Vec<Filter>) -> Filter {
    if filters.contains(&Filter::default()) {
        return Filter::default();
    }
    let mut joined: Vec<Filter> = Vec::new();
    for filter in filters {
        match (joined.last_mut(), filter) {
            (Some(Filter::Within(last, all)), Filter::Within(subject, spans))
                if *last == subject =>
            {
                all.extend(spans);
            }
            (_, filter) => joined.push(filter),
        }
    }
    if joined.len() == 1 { joined.remove(0) } else { Filter::Any(joined) }
}
