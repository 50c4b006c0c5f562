//! Filters in MongoDB's language. Pure.
//!
//! MongoDB compares within one type and looks inside arrays, where SQL++ compares across types and
//! takes an array as a value. So a range becomes one arm for each type, and each arm rules arrays
//! in or out.

use std::ops::Bound;

use bson::{Bson, Document, doc};
use lockstead_core::{
    FieldPath, IndexField, KEY_FIELD, Key, Result,
    seam::{Band, Filter, Span, Subject},
    value::{self, Kind},
};

/// Alternatives: a document matches if it matches one.
pub(crate) type Arms = Vec<Document>;

/// Values that MongoDB sorts among themselves as SQL++ does, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// MISSING, numbers, strings, and BSON's scalars.
    Regular,
    /// Null and booleans.
    Flag,
    /// Arrays, objects, special values, and paths through arrays, which only the evaluator can sort.
    Stray,
}

impl Class {
    pub(crate) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Null | Kind::Boolean => Self::Flag,
            Kind::Array | Kind::Object | Kind::Other => Self::Stray,
            _ => Self::Regular,
        }
    }
}

pub(crate) fn type_names(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Null => &["null"],
        Kind::Boolean => &["bool"],
        Kind::Number => &["number"],
        Kind::String => &["string", "symbol"],
        Kind::Array => &["array"],
        Kind::Object => &["object"],
        Kind::Binary => &["binData"],
        Kind::ObjectId => &["objectId"],
        Kind::Date => &["date"],
        Kind::Timestamp => &["timestamp"],
        Kind::Other => &[
            "regex",
            "javascript",
            "javascriptWithScope",
            "dbPointer",
            "undefined",
            "minKey",
            "maxKey",
        ],
    }
}

/// Whether [`arms`] matches exactly the documents that the filter does.
pub(crate) fn is_exact(filter: &Filter) -> bool {
    match filter {
        Filter::All(filters) | Filter::Any(filters) => filters.iter().all(is_exact),
        // `$elemMatch` reads a nested array as an object with numbered fields.
        Filter::Within(subject, _) => {
            !matches!(subject, Subject::Field(IndexField::Elements(_, Some(_))))
        }
    }
}

pub(crate) fn arms(filter: &Filter) -> Result<Arms> {
    match filter {
        Filter::All(filters) => Ok(all_of(filters.iter().map(arms).collect::<Result<_>>()?)),
        Filter::Any(filters) => Ok(filters.iter().map(arms).collect::<Result<Vec<_>>>()?.concat()),
        Filter::Within(Subject::Key, spans) => {
            let tests = tests(spans, None)?.into_iter().filter(|test| *test != is_array());
            Ok(tests.map(|test| doc! { KEY_FIELD: test }).collect())
        }
        Filter::Within(Subject::Field(IndexField::Value(path)), spans) => {
            value_arms(path, spans, None)
        }
        Filter::Within(Subject::Field(IndexField::Elements(array, inner)), spans) => {
            let element_tests = match inner {
                Some(inner) => value_arms(inner, spans, None)?,
                None => tests(spans, None)?,
            };
            Ok(element_tests
                .into_iter()
                .map(|test| at(array, doc! { "$elemMatch": test }))
                .collect())
        }
    }
}

/// The arms for a field's spans, or for the part of them in one class.
pub(crate) fn value_arms(path: &FieldPath, spans: &[Span], class: Option<Class>) -> Result<Arms> {
    let mut arms = Arms::new();
    for mut test in tests(spans, class)? {
        if test != is_array() {
            test.insert("$not", is_array());
        }
        arms.push(at(path, test));
    }
    if spans.contains(&Span::Missing) {
        if class.is_none_or(|class| class == Class::Regular) {
            arms.push(at(path, doc! { "$exists": false }));
        }
        if class.is_none_or(|class| class == Class::Stray) {
            arms.extend(parents(path).map(|parent| doc! { parent: is_array() }));
        }
    }
    Ok(arms)
}

/// The keys after `key` in MongoDB's order of `_id`, which is Lockstead's order of keys.
pub(crate) fn keys_after(key: &Key, descending: bool) -> Result<Arms> {
    let own = value::key_prefix(Kind::of(key.value()));
    let kinds = [Kind::Null].into_iter().chain(Kind::VALUED).filter(|kind| *kind != Kind::Array);
    let later = kinds.filter(|kind| {
        value::key_prefix(*kind) != own && (value::key_prefix(*kind) < own) == descending
    });
    let types: Vec<_> = later.flat_map(type_names).copied().collect();
    let operator = if descending { "$lt" } else { "$gt" };
    let mut arms = vec![doc! { KEY_FIELD: { operator: value::to_bson(key.value())? } }];
    if !types.is_empty() {
        arms.push(doc! { KEY_FIELD: { "$type": types } });
    }
    Ok(arms)
}

/// A conjunction. The first part with several arms is spread over the rest, because the planner
/// narrows an index only by an `$or` at the root.
pub(crate) fn all_of(mut parts: Vec<Arms>) -> Arms {
    /// Spreading copies the other parts, so it stops here.
    const MAX_SPREAD: usize = 8;
    if parts.iter().any(Vec::is_empty) {
        return Arms::new();
    }
    let spread = parts.iter().position(|arms| (2..=MAX_SPREAD).contains(&arms.len()));
    let spread = spread.map_or_else(|| vec![doc! {}], |place| parts.remove(place));
    let rest: Vec<_> = parts.into_iter().map(any_of).collect();
    let join = |arm| {
        let mut all: Vec<_> = rest.iter().cloned().chain([arm]).filter(|d| !d.is_empty()).collect();
        if all.len() > 1 {
            doc! { "$and": all }
        } else {
            all.pop().unwrap_or_default()
        }
    };
    spread.into_iter().map(join).collect()
}

pub(crate) fn any_of(mut arms: Arms) -> Document {
    match arms.len() {
        0 => doc! { KEY_FIELD: { "$in": [] } },
        1 => arms.remove(0),
        _ => doc! { "$or": arms },
    }
}

/// Tests of one value, which between them cover the spans. MISSING is left to the caller.
fn tests(spans: &[Span], class: Option<Class>) -> Result<Vec<Document>> {
    let wanted = |kind| class.is_none_or(|class| class == Class::of(kind));
    let mut tests = Vec::new();
    let mut points = Vec::new();
    let mut whole = Vec::new();
    for span in spans {
        match span {
            Span::Missing => {}
            // `$eq: null` would match a missing field too.
            Span::Point(point) if point.is_null() => whole.push(Kind::Null),
            Span::Point(point) if wanted(Kind::of(point)) => points.push(value::to_bson(point)?),
            Span::Point(_) => {}
            Span::Range(low, high) => {
                for band in Band::split(low, high).filter(|band| wanted(band.kind)) {
                    let mut test = Document::new();
                    for (bound, inclusive, exclusive) in
                        [(band.low, "$gte", "$gt"), (band.high, "$lte", "$lt")]
                    {
                        match bound {
                            Bound::Included(edge) => test.insert(inclusive, value::to_bson(edge)?),
                            Bound::Excluded(edge) => test.insert(exclusive, value::to_bson(edge)?),
                            Bound::Unbounded => None,
                        };
                    }
                    if test.is_empty() {
                        whole.push(band.kind);
                        continue;
                    }
                    // NaN sorts below every number, yet `$lt` does not match it.
                    if band.kind == Kind::Number && band.low == Bound::Unbounded {
                        points.push(Bson::Double(f64::NAN));
                    }
                    tests.push(test);
                }
            }
        }
    }
    match points.len() {
        0 => {}
        1 => tests.push(doc! { "$eq": points.remove(0) }),
        _ => tests.push(doc! { "$in": points }),
    }
    whole.retain(|kind| wanted(*kind));
    whole.sort_unstable();
    whole.dedup();
    let types: Vec<_> = whole
        .iter()
        .filter(|kind| **kind != Kind::Array)
        .flat_map(|kind| type_names(*kind))
        .copied()
        .collect();
    if !types.is_empty() {
        tests.push(doc! { "$type": types });
    }
    if whole.contains(&Kind::Array) {
        tests.push(is_array());
    }
    Ok(tests)
}

pub(crate) fn is_array() -> Document {
    doc! { "$type": "array" }
}

/// A test of the value at a path that passes through no array.
fn at(path: &FieldPath, test: Document) -> Document {
    let mut arm: Document =
        parents(path).map(|parent| (parent, doc! { "$not": is_array() }.into())).collect();
    arm.insert(path.to_string(), test);
    arm
}

/// `a` and `a.b`, for `a.b.c`.
pub(crate) fn parents(path: &FieldPath) -> impl Iterator<Item = String> {
    (1..path.names().len()).map(|end| path.names()[..end].join("."))
}
