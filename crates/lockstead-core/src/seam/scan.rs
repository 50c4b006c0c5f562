//! The part of a query that a back end sees: ranges of values, and an order.

use std::{
    cmp::Ordering,
    ops::Bound::{self, Excluded, Included, Unbounded},
};

use futures_util::stream::BoxStream;
use serde_json::Value;

use crate::{
    Body, Document, FieldPath, IndexField, Key, Result,
    value::{self, Kind},
};

/// A request for the documents of one collection.
#[derive(Clone, Debug, Default)]
pub struct Scan {
    /// Which documents must come back.
    pub filter: Filter,
    /// The order wanted, before ties are broken by key; `None` if any will do.
    pub order: Option<Vec<SortField>>,
    /// Whether ties go by descending key.
    pub descending_keys: bool,
    /// Documents up to and including this place in the order may be left out.
    pub after: Option<Position>,
    /// How many documents the caller wants, counting from the start of the order.
    pub wanted: Option<usize>,
    /// Whether the caller keeps every document that matches the filter. Only then may a fully
    /// sorted, exact run end after `wanted` documents.
    pub keeps_all: bool,
    /// The field that says which type a document is, if types share the collection. Only a plain
    /// string there names a type.
    pub type_tag: Option<FieldPath>,
}

impl Scan {
    /// The spans that the filter confines a subject to, if it does.
    pub fn spans_of(&self, wanted: &Subject) -> Option<&[Span]> {
        self.filter.conjuncts().iter().find_map(|filter| match filter {
            Filter::Within(subject, spans) if subject == wanted => Some(spans.as_slice()),
            _ => None,
        })
    }

    /// The terms of the order that can tell two matches apart, each with its place in the order.
    pub fn deciding_terms(&self) -> Vec<(usize, &SortField)> {
        let is_fixed = |term: &SortField| {
            let spans = self.spans_of(&Subject::Field(IndexField::Value(term.path.clone())));
            matches!(spans, Some([Span::Point(_) | Span::Missing]))
        };
        self.order.iter().flatten().enumerate().filter(|(_, term)| !is_fixed(term)).collect()
    }
}

/// One term of an order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SortField {
    /// The field to sort by.
    pub path: FieldPath,
    /// Whether the greatest comes first.
    pub descending: bool,
}

/// A place in an order.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    /// A value for each term of the order; `None` stands for MISSING.
    pub values: Vec<Option<Value>>,
    /// The key that breaks the tie.
    pub key: Key,
}

/// The answer to a [`Scan`].
#[derive(Debug)]
pub struct ScanResult {
    /// The documents, which the caller merges. A scan in key order alone must get one run, fully
    /// sorted, so that it streams.
    pub runs: Vec<SortedRun>,
    /// Whether every document matches the filter.
    pub exact: bool,
}

/// Some of the documents of a scan.
pub struct SortedRun {
    /// The documents, in batches of modest size. A batch may be empty.
    pub batches: BoxStream<'static, Result<Vec<Document>>>,
    /// How much of the order they follow.
    pub sorted: Sorted,
}

impl std::fmt::Debug for SortedRun {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SortedRun").finish_non_exhaustive()
    }
}

/// Where [skipping](super::Documents::skip) some matches ends.
#[derive(Clone, Debug, PartialEq)]
pub enum Skipped {
    /// At the place of the last one that was skipped.
    Through(Position),
    /// There are not that many.
    All,
}

/// The answer to a [tally](super::Documents::tally). Every document in it matches the filter.
pub struct Tallies(pub BoxStream<'static, Result<Vec<Tally>>>);

impl std::fmt::Debug for Tallies {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tallies").finish_non_exhaustive()
    }
}

/// Some documents that agree in the fields that were asked for. Other tallies may have the same fields.
#[derive(Clone, Debug)]
pub struct Tally {
    /// Those fields, and maybe more.
    pub fields: Body,
    /// How many documents.
    pub count: u64,
}

impl Tally {
    /// The tally of documents that have these values at these paths, none of which lies inside another.
    pub fn new(
        paths: &[FieldPath],
        values: impl IntoIterator<Item = Option<Value>>,
        count: u64,
    ) -> Self {
        let present = paths.iter().zip(values).filter_map(|(path, value)| Some((path, value?)));
        Self { fields: Body::stored(FieldPath::nest(present).to_string()), count }
    }
}

/// How much of a scan's order a run follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sorted {
    /// So many leading terms, possibly none.
    Leading(usize),
    /// Every term, and then the key.
    Fully,
}

/// How a back end answers a [`Scan`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    /// The index used, as its name and fields.
    pub index: Option<String>,
    /// The query in the back end's own language.
    pub native: String,
    /// See [`ScanResult::exact`].
    pub exact: bool,
    /// How much of the order the back end provides.
    pub sorted: Sorted,
}

/// A condition that a back end may be able to narrow a scan by.
#[derive(Clone, Debug, PartialEq)]
pub enum Filter {
    /// Each of these holds.
    All(Vec<Filter>),
    /// One of these holds.
    Any(Vec<Filter>),
    /// A value of the subject lies in one of the spans, which may overlap.
    Within(Subject, Vec<Span>),
}

impl Default for Filter {
    fn default() -> Self {
        Self::All(Vec::new())
    }
}

impl Filter {
    /// The filter that matches the given keys.
    pub fn keys<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Self {
        let points = keys.into_iter().map(|key| Span::Point(key.value().clone()));
        Self::Within(Subject::Key, points.collect())
    }

    /// The conditions that must each hold.
    pub fn conjuncts(&self) -> &[Self] {
        match self {
            Self::All(filters) => filters,
            single => std::slice::from_ref(single),
        }
    }
}

/// What a condition is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// The document's key.
    Key,
    /// A field, or the elements of an array.
    Field(IndexField),
}

/// A stretch of the SQL++ order. Its values are scalars, except for points of keys.
#[derive(Clone, Debug, PartialEq)]
pub enum Span {
    /// No value at all.
    Missing,
    /// One value, possibly null.
    Point(Value),
    /// The values between two bounds, across types. Never null or MISSING.
    Range(Bound<Value>, Bound<Value>),
}

/// The part of a [`Span::Range`] that lies within one kind of value.
#[derive(Clone, Copy, Debug)]
pub struct Band<'a> {
    /// The kind.
    pub kind: Kind,
    /// The lower bound, of that kind.
    pub low: Bound<&'a Value>,
    /// The upper bound, of that kind.
    pub high: Bound<&'a Value>,
}

impl<'a> Band<'a> {
    /// Cuts a range into one band for each kind that it touches, in order.
    pub fn split(low: &'a Bound<Value>, high: &'a Bound<Value>) -> impl Iterator<Item = Self> {
        let clip = |bound: &'a Bound<Value>, kind: Kind, outside: Ordering| match bound {
            Included(v) | Excluded(v) if Kind::of(v) == kind => Some(bound.as_ref()),
            Included(v) | Excluded(v) if kind.cmp(&Kind::of(v)) == outside => None,
            _ => Some(Unbounded),
        };
        Kind::VALUED.into_iter().filter_map(move |kind| {
            let low = clip(low, kind, Ordering::Less)?;
            let high = clip(high, kind, Ordering::Greater)?;
            // A kind's least value marks only where that kind begins.
            match (low, high) {
                (_, Excluded(edge)) if kind.least() == Some(edge) => None,
                (Included(edge), _) if kind.least() == Some(edge) => {
                    Some(Self { kind, low: Unbounded, high })
                }
                _ => Some(Self { kind, low, high }),
            }
        })
    }
}

impl Span {
    /// Whether a value can bound a span. Only for these does comparing agree with sorting, and
    /// with every back end.
    pub fn can_bound(value: &Value) -> bool {
        !matches!(Kind::of(value), Kind::Null | Kind::Array | Kind::Object | Kind::Other)
            && !value::approximate(value).is_some_and(f64::is_nan)
    }

    /// Whether a value lies in the span; `None` stands for MISSING.
    pub fn contains(&self, candidate: Option<&Value>) -> bool {
        let passes = |candidate, bound: &Bound<Value>, inside| match bound {
            Included(edge) => value::compare(edge, candidate) != inside,
            Excluded(edge) => value::compare(candidate, edge) == inside,
            Unbounded => true,
        };
        match (self, candidate) {
            (Self::Missing, None) => true,
            (Self::Point(point), Some(v)) => value::compare(point, v).is_eq(),
            (Self::Range(low, high), Some(v)) => {
                !v.is_null() && passes(v, low, Ordering::Greater) && passes(v, high, Ordering::Less)
            }
            _ => false,
        }
    }

    /// The values in both spans, or `None` if there plainly are none.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let tighter = |a: &Bound<Value>, b: &Bound<Value>, inside| match (a, b) {
            (Unbounded, bound) | (bound, Unbounded) => bound.clone(),
            (Included(x) | Excluded(x), Included(y) | Excluded(y)) => match value::compare(x, y) {
                Ordering::Equal if matches!(a, Excluded(_)) => a.clone(),
                order if order == inside => a.clone(),
                _ => b.clone(),
            },
        };
        match (self, other) {
            (Self::Range(low, high), Self::Range(other_low, other_high)) => {
                let low = tighter(low, other_low, Ordering::Greater);
                let high = tighter(high, other_high, Ordering::Less);
                let is_empty = match (&low, &high) {
                    (Included(a) | Excluded(a), Included(b) | Excluded(b)) => {
                        value::compare(a, b).is_gt()
                    }
                    _ => false,
                };
                (!is_empty).then_some(Self::Range(low, high))
            }
            (point @ Self::Point(v), span) | (span, point @ Self::Point(v)) => {
                span.contains(Some(v)).then(|| point.clone())
            }
            _ => (self == other).then_some(Self::Missing),
        }
    }
}
