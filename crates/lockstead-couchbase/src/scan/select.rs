//! The statements that find a scan's ids, a page at a time. Pure.

use lockstead_core::{
    seam::{Position, Scan, SortField},
    value::{self, Kind},
};
use serde_json::Value;

use super::condition::{self, Compiler, joined};
use crate::{keys, place::Place, query::Statement};

/// A place in the server's order.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mark {
    /// One for each term; `None` stands for MISSING.
    pub values: Vec<Option<Value>>,
    pub id: String,
}

/// Whether the server sorts a value as Lockstead does. Arrays and objects may hold Extended JSON.
fn is_regular(value: Option<&Value>) -> bool {
    !matches!(value, Some(Value::Array(_) | Value::Object(_)))
}

/// Some of a scan's documents, in an order that the server can give.
#[derive(Clone, Debug, Default)]
pub(super) struct Walk {
    /// What it goes by before the id. It takes only documents whose values there are regular.
    pub terms: Vec<SortField>,
    /// If there are any, it takes only documents with a value that is not regular in one of these.
    pub irregular_in: Vec<SortField>,
}

fn subject(term: &SortField) -> String {
    format!("d.{}", condition::path(&term.path))
}

/// The condition that a value of some terms is not regular.
pub(super) fn any_irregular(terms: &[SortField]) -> Vec<String> {
    terms.iter().map(|term| format!("{} >= []", subject(term))).collect()
}

impl Mark {
    pub(super) fn of_row(row: &Value, terms: usize) -> Option<Self> {
        let values = (0..terms).map(|place| row.get(format!("s{place}")).cloned()).collect();
        Some(Self { values, id: row["id"].as_str()?.to_owned() })
    }

    /// The mark for a position, if the server's order agrees with Lockstead's around it.
    pub(super) fn of_position(place: &Place, position: &Position, terms: &[usize]) -> Option<Self> {
        let values = terms.iter().map(|term| position.values.get(*term).cloned());
        let values: Vec<_> =
            values.map(|value| Some(value?.map(value::relaxed))).collect::<Option<_>>()?;
        let id = keys::id(place, &position.key);
        (values.iter().all(|value| is_regular(value.as_ref())) && keys::is_ordered(&id))
            .then_some(Self { values, id })
    }

    /// Bytes that sort as the server does, except that ids which may not follow their keys are equal.
    pub(super) fn rank(&self, terms: &[SortField], descending_keys: bool) -> Vec<u8> {
        let id = Some(Value::from(hex::encode(keys::ordered_part(&self.id))));
        let directions = terms.iter().map(|term| term.descending).chain([descending_keys]);
        let mut rank = Vec::new();
        for (value, descending) in self.values.iter().chain([&id]).zip(directions) {
            let bytes = value::sort_bytes(value.as_ref());
            rank.extend(bytes.into_iter().map(|byte| if descending { !byte } else { byte }));
        }
        rank
    }
}

impl Walk {
    /// The statement for up to `rows` rows after a mark.
    pub(super) fn page(
        &self,
        place: &Place,
        scan: &Scan,
        after: Option<&Mark>,
        rows: usize,
    ) -> Statement {
        let mut statement = Statement::default();
        let mut compiler = Compiler::wide(&mut statement, scan).plain_in(&self.terms);
        let mut tests = Vec::from_iter(compiler.compile(&scan.filter));
        for (place, term) in self.terms.iter().enumerate() {
            // Spelt so that the planner sees one range. The mark's own condition may say it already.
            let is_past_a_value = after
                .is_some_and(|mark| mark.values[0].as_ref().is_some_and(|value| !value.is_null()));
            if place > 0 || !is_past_a_value {
                let subject = subject(term);
                tests
                    .push(format!("({subject} IS MISSING OR {subject} IS NULL OR {subject} < [])"));
            }
        }
        if !self.irregular_in.is_empty() {
            tests.push(joined(any_irregular(&self.irregular_in), " OR "));
        }
        tests.extend(after.map(|mark| self.after(mark, scan, &mut statement)));
        statement.text =
            format!("{} LIMIT {}", self.select(place, scan, tests), statement.bind(rows));
        statement.consistent()
    }

    /// `SELECT … ORDER BY …`, whose rows read as marks.
    pub(super) fn select(&self, place: &Place, scan: &Scan, tests: Vec<String>) -> String {
        let direction = |descending| if descending { " DESC" } else { "" };
        let mut results = String::new();
        let mut order = String::new();
        for (number, term) in self.terms.iter().enumerate() {
            results += &format!(", {} AS s{number}", subject(term));
            order += &format!("{}{}, ", subject(term), direction(term.descending));
        }
        let filter = condition::where_clause(tests);
        format!(
            "SELECT META(d).id{results} FROM {place} AS d{filter} ORDER BY {order}META(d).id{}",
            direction(scan.descending_keys)
        )
    }

    /// The condition that a document comes after a mark.
    fn after(&self, mark: &Mark, scan: &Scan, statement: &mut Statement) -> String {
        let past = if scan.descending_keys { "<" } else { ">" };
        let mut later = format!("META(d).id {past} {}", statement.bind(mark.id.as_str()));
        for (term, value) in self.terms.iter().zip(&mark.values).rev() {
            let subject = subject(term);
            let (tie, beyond) = match (value.as_ref().map(Kind::of), term.descending) {
                (None, false) => ("IS MISSING".to_owned(), format!("{subject} IS NOT MISSING")),
                (None, true) => ("IS MISSING".to_owned(), "FALSE".to_owned()),
                (Some(Kind::Null), false) => ("IS NULL".to_owned(), format!("{subject} IS VALUED")),
                (Some(Kind::Null), true) => ("IS NULL".to_owned(), format!("{subject} IS MISSING")),
                (Some(_), descending) => {
                    let value = statement.bind(value.clone());
                    let beyond = match descending {
                        true => format!(
                            "{subject} < {value} OR {subject} IS MISSING OR {subject} IS NULL"
                        ),
                        false => format!("({subject} > {value} AND {subject} < [])"),
                    };
                    (format!("= {value}"), beyond)
                }
            };
            later = format!("({beyond} OR ({subject} {tie} AND {later}))");
        }
        later
    }
}
