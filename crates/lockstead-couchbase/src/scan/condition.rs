//! From a filter to a SQL++ condition that keeps at least the same documents. Pure.
//!
//! To the server, Extended JSON such as `{"$numberLong": "5"}` is an object, and objects sort last.
//! So a condition also keeps every object. That is one more range of an index, and an empty one
//! where a field holds only plain values.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use lockstead_core::{
    FieldPath, IndexField, Key,
    seam::{Filter, Scan, SortField, Span, Subject},
    value::{self, Kind},
};
use serde_json::Value;

use crate::{
    keys,
    query::{Statement, quoted},
};

/// The variable of array indexes. Older servers match an `ANY` to an index by its name.
pub(crate) const ELEMENT: &str = "`v`";

/// From here on, the server may round an integer to compare it with a double.
const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;

/// Past this many spans, one range around them is kinder to the planner.
const MAX_RANGES: usize = 64;

pub(crate) fn path(path: &FieldPath) -> String {
    path.names().iter().map(|name| quoted(name)).collect::<Vec<_>>().join(".")
}

pub(crate) fn element(inner: Option<&FieldPath>) -> String {
    inner.map_or_else(|| ELEMENT.to_owned(), |inner| format!("{ELEMENT}.{}", path(inner)))
}

/// Compiles filters about the document `d`.
pub(super) struct Compiler<'a> {
    statement: &'a mut Statement,
    type_tag: Option<&'a FieldPath>,
    /// The documents are known to have no object in these fields.
    plain_in: &'a [SortField],
    /// Whether a condition must keep no other documents, of those that have no object in its fields.
    is_exact: bool,
    /// Whether that has proved impossible.
    has_widened: bool,
}

pub(super) fn joined(mut parts: Vec<String>, operator: &str) -> String {
    match parts.len() {
        0 => "FALSE".to_owned(),
        1 => parts.remove(0),
        _ => format!("({})", parts.join(operator)),
    }
}

pub(super) fn where_clause(tests: Vec<String>) -> String {
    if tests.is_empty() { String::new() } else { format!(" WHERE {}", tests.join(" AND ")) }
}

/// Conditions of which one holds if a field that a filter is about has an object.
pub(super) fn any_object(filter: &Filter, type_tag: Option<&FieldPath>) -> Vec<String> {
    match filter {
        Filter::All(filters) | Filter::Any(filters) => {
            filters.iter().flat_map(|filter| any_object(filter, type_tag)).collect()
        }
        Filter::Within(Subject::Key, _) => Vec::new(),
        _ if is_about_type(filter, type_tag) => Vec::new(),
        Filter::Within(Subject::Field(field), _) => {
            vec![on_field(field, |subject| format!("{subject} >= {{}}"))]
        }
    }
}

/// Whether a filter only picks some types by their tags.
pub(super) fn is_about_type(filter: &Filter, type_tag: Option<&FieldPath>) -> bool {
    let is_tag = |span: &Span| matches!(span, Span::Missing | Span::Point(Value::String(_)));
    matches!(filter, Filter::Within(Subject::Field(IndexField::Value(own)), spans) if Some(own) == type_tag && spans.iter().all(is_tag))
}

/// A test of a field, or of any of an array's elements.
fn on_field(field: &IndexField, test: impl FnOnce(&str) -> String) -> String {
    match field {
        IndexField::Value(own) => test(&format!("d.{}", path(own))),
        IndexField::Elements(array, inner) => {
            format!(
                "ANY {ELEMENT} IN d.{} SATISFIES {} END",
                path(array),
                test(&element(inner.as_ref()))
            )
        }
    }
}

impl<'a> Compiler<'a> {
    pub(super) fn wide(statement: &'a mut Statement, scan: &'a Scan) -> Self {
        Self {
            statement,
            type_tag: scan.type_tag.as_ref(),
            plain_in: &[],
            is_exact: false,
            has_widened: false,
        }
    }

    pub(super) fn plain_in(self, plain_in: &'a [SortField]) -> Self {
        Self { plain_in, ..self }
    }

    /// The conditions for just a scan's matches, among documents that fail [`any_object`], if there are such.
    pub(super) fn exactly(statement: &'a mut Statement, scan: &'a Scan) -> Option<Vec<String>> {
        let mut compiler = Self { is_exact: true, ..Self::wide(statement, scan) };
        let condition = compiler.compile(&scan.filter);
        (!compiler.has_widened).then(|| Vec::from_iter(condition))
    }
}

impl Compiler<'_> {
    /// The condition, or `None` if it would keep everything.
    pub(super) fn compile(&mut self, filter: &Filter) -> Option<String> {
        if !narrows(filter) {
            self.has_widened |= !filter.conjuncts().is_empty();
            return None;
        }
        Some(match filter {
            Filter::All(filters) => {
                joined(filters.iter().filter_map(|f| self.compile(f)).collect(), " AND ")
            }
            Filter::Any(filters) => {
                joined(filters.iter().filter_map(|f| self.compile(f)).collect(), " OR ")
            }
            Filter::Within(Subject::Key, spans) => self.keys(spans),
            Filter::Within(Subject::Field(field), spans) => {
                let is_tag = matches!(field, IndexField::Value(own) if self.type_tag == Some(own));
                let is_plain = matches!(field, IndexField::Value(own) if self.plain_in.iter().any(|term| term.path == *own));
                on_field(field, |subject| match self.is_exact {
                    true => self.exact_values(subject, spans),
                    false => self.values(subject, spans, is_tag, is_plain),
                })
            }
        })
    }

    fn keys(&mut self, spans: &[Span]) -> String {
        let mut arms = Vec::new();
        let mut points = Vec::new();
        self.has_widened = true;
        for span in spans {
            match span {
                Span::Missing => {}
                Span::Point(key) => points.extend(keys::common_id(&Key::stored(key.clone()))),
                Span::Range(low, high) => {
                    let mut tests = Vec::new();
                    tests.extend(
                        id_bound(low)
                            .map(|id| format!("META(d).id >= {}", self.statement.bind(id))),
                    );
                    if let Some(id) = id_bound(high) {
                        tests.push(format!("META(d).id <= {}", self.statement.bind(id)));
                        // A boolean is less than any text, and as a key comes after it.
                        arms.push(format!(
                            "META(d).id >= {}",
                            self.statement.bind(keys::HIGH.to_string())
                        ));
                    }
                    arms.push(joined(tests, " AND "));
                }
            }
        }
        if !points.is_empty() {
            arms.push(format!("META(d).id IN {}", self.statement.bind(points)));
        }
        joined(arms, " OR ")
    }

    fn exact_values(&mut self, subject: &str, spans: &[Span]) -> String {
        let is_bson = |value: &Value| Kind::of(value) > Kind::String;
        let mut arms = Vec::new();
        let mut points = Vec::new();
        for span in spans {
            match span {
                Span::Missing => arms.push(format!("{subject} IS MISSING")),
                Span::Point(Value::Null) => arms.push(format!("{subject} IS NULL")),
                Span::Point(point) if is_bson(point) => {}
                Span::Point(point) => points.push(self.exact_value(point)),
                Span::Range(low, _) if edge(low).is_some_and(is_bson) => {}
                Span::Range(low, high) => {
                    let low = match low {
                        Unbounded => Included(&Value::Bool(false)),
                        bound => bound.as_ref(),
                    };
                    let mut tests = Vec::new();
                    for (bound, operators) in [(low, [">=", ">"]), (high.as_ref(), ["<=", "<"])] {
                        let (Included(edge) | Excluded(edge)) = bound else { continue };
                        if !is_bson(edge) {
                            let operator = operators[usize::from(matches!(bound, Excluded(_)))];
                            let edge = self.exact_value(edge);
                            tests.push(format!(
                                "{subject} {operator} {}",
                                self.statement.bind(edge)
                            ));
                        }
                    }
                    arms.push(joined(tests, " AND "));
                }
            }
        }
        self.has_widened |= arms.len() > MAX_RANGES;
        arms.extend(self.among(subject, points));
        joined(arms, " OR ")
    }

    fn exact_value(&mut self, given: &Value) -> Value {
        let given = value::relaxed(given.clone());
        self.has_widened |=
            given.is_object() || plain(&given, f64::next_up).as_ref() != Some(&given);
        given
    }

    fn among(&mut self, subject: &str, mut points: Vec<Value>) -> Option<String> {
        match points.len() {
            0 => None,
            1 => Some(format!("{subject} = {}", self.statement.bind(points.remove(0)))),
            _ => Some(format!("{subject} IN {}", self.statement.bind(points))),
        }
    }

    /// `is_tag` spares a type tag the objects, which its partial indexes do not hold.
    fn values(&mut self, subject: &str, spans: &[Span], is_tag: bool, is_plain: bool) -> String {
        let mut arms = Vec::new();
        let mut points = Vec::new();
        let mut ranges = Vec::new();
        let mut keeps_objects = false;
        for span in spans {
            match span {
                Span::Missing => arms.push(format!("{subject} IS MISSING")),
                Span::Point(Value::Null) => arms.push(format!("{subject} IS NULL")),
                Span::Point(point) => {
                    keeps_objects |= !(point.is_boolean() || is_tag && point.is_string());
                    match (plain(point, f64::next_down), plain(point, f64::next_up)) {
                        (Some(low), Some(high)) if low == high => points.push(low),
                        (None, None) if Kind::of(point) > Kind::String => {}
                        bounds => ranges.push(bounds),
                    }
                }
                Span::Range(low, high) => {
                    keeps_objects = true;
                    if edge(low).is_none_or(|low| Kind::of(low) <= Kind::String) {
                        ranges.push((
                            edge(low).and_then(|v| plain(v, f64::next_down)),
                            edge(high).and_then(|v| plain(v, f64::next_up)),
                        ));
                    }
                }
            }
        }
        if ranges.len() > MAX_RANGES {
            ranges = vec![(None, None)];
        }
        arms.extend(self.among(subject, points));
        for (low, high) in ranges {
            let mut tests =
                vec![format!("{subject} >= {}", self.statement.bind(low.unwrap_or(false.into())))];
            tests.extend(high.map(|high| format!("{subject} <= {}", self.statement.bind(high))));
            arms.push(joined(tests, " AND "));
        }
        if keeps_objects && !is_plain {
            arms.push(format!("{subject} >= {{}}"));
        }
        joined(arms, " OR ")
    }
}

/// Whether the server can rule any document out.
fn narrows(filter: &Filter) -> bool {
    match filter {
        Filter::All(filters) => filters.iter().any(narrows),
        Filter::Any(filters) => filters.iter().all(narrows),
        Filter::Within(Subject::Field(_), _) => true,
        Filter::Within(Subject::Key, spans) => spans.iter().all(|span| match span {
            Span::Range(low, high) => id_bound(low).or(id_bound(high)).is_some(),
            Span::Point(key) => keys::common_id(&Key::stored(key.clone())).is_some(),
            Span::Missing => true,
        }),
    }
}

fn edge(bound: &Bound<Value>) -> Option<&Value> {
    match bound {
        Included(edge) | Excluded(edge) => Some(edge),
        Unbounded => None,
    }
}

/// A bound on keys that is also one on ids.
fn id_bound(bound: &Bound<Value>) -> Option<&str> {
    edge(bound)?.as_str().filter(|text| {
        keys::is_ordered(text) && keys::common_id(&(*text).into()).as_deref() == Some(*text)
    })
}

/// A plain JSON value that is the given one or, for a number that JSON or the server would round,
/// one step `outward` of it.
fn plain(given: &Value, outward: fn(f64) -> f64) -> Option<Value> {
    match Kind::of(given) {
        Kind::Boolean => Some(given.clone()),
        Kind::String => value::text(given).map(Value::from),
        Kind::Number => {
            let nearest = value::approximate(given)?;
            match nearest.abs() < EXACT_INTEGERS {
                true if given.is_number() => Some(given.clone()),
                true => Some(nearest.into()),
                false if nearest.is_finite() => {
                    serde_json::Number::from_f64(outward(nearest)).map(Value::Number)
                }
                false => None,
            }
        }
        _ => None,
    }
}

/// Whether a document matches a filter exactly.
pub(super) fn matches(filter: &Filter, key: &Key, body: &Value) -> bool {
    match filter {
        Filter::All(filters) => filters.iter().all(|filter| matches(filter, key, body)),
        Filter::Any(filters) => filters.iter().any(|filter| matches(filter, key, body)),
        Filter::Within(subject, spans) => {
            let values = match subject {
                Subject::Key => vec![Some(key.value())],
                Subject::Field(field) => field.values(body),
            };
            values.into_iter().any(|value| spans.iter().any(|span| span.contains(value)))
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstead_core::query::{Parameters, Pushdown, Query};

    use super::*;

    fn compiled(condition: &str) -> (String, String) {
        let query = Query::parse_condition("c".parse().unwrap(), condition)
            .unwrap()
            .bind(&Parameters::new())
            .unwrap();
        let mut statement = Statement::default();
        let filter = Pushdown::of(&query.filter.unwrap()).filter;
        let scan = Scan { filter, type_tag: "_class".parse().ok(), ..Scan::default() };
        let text = Compiler::wide(&mut statement, &scan).compile(&scan.filter).unwrap_or_default();
        (text, Value::from(statement.fields).to_string())
    }

    #[test]
    fn names_are_quoted_and_values_are_parameters() {
        let (text, parameters) = compiled(r#"`a``\\` = "x' OR TRUE" AND _class IN ["t"]"#);
        assert_eq!(text, r"((d.`a``\\` = $p1 OR d.`a``\\` >= {}) AND d.`_class` = $p2)");
        assert_eq!(parameters, r#"{"$p1":"x' OR TRUE","$p2":"t"}"#);
    }

    #[test]
    fn what_the_server_would_round_or_misorder_is_widened() {
        assert_eq!(
            compiled("n = 9007199254740993").1,
            r#"{"$p1":9007199254740991.0,"$p2":9007199254740994.0}"#
        );
        assert_eq!(
            compiled(r#"at > {"$date": "2020-01-01T00:00:00Z"}"#).0,
            "((d.`at` >= $p1 AND d.`at` <= $p2) OR d.`at` >= {})"
        );
        assert_eq!(compiled("a = 1 OR META().id > 5").0, "");
    }
}
