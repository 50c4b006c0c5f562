//! What the query service can answer by itself: counts, tallies and offsets.
//!
//! Its answer is exact unless a document that might match has an object, and so perhaps Extended
//! JSON, in a field that matters. One query looks for such a document first.

use futures_util::{StreamExt, stream};
use lockstead_core::{
    FieldPath, Key, Result,
    seam::{Filter, Position, Scan, Skipped, SortField, Tallies, Tally},
    value,
};
use serde_json::{Value, json};

use super::{
    condition::{self, Compiler, joined, where_clause},
    named_ids,
    select::{Mark, Walk, any_irregular},
};
use crate::{CouchbaseBackend, keys, place::Place, query::Statement};

/// Tallies come in one reply. With more than this many, the documents are read instead.
const MAX_TALLIES: usize = 100_000;

/// A statement with its parameters but no text yet, and the conditions for exactly a scan's matches.
type Exact = (Statement, Vec<String>);

/// The server gives a whole double as an integer. From 2^53 on, the two add up differently.
fn has_doubtful_number(json: &Value) -> bool {
    match json {
        Value::Number(number) => {
            number.as_i64().is_some_and(|whole| whole.unsigned_abs() >= (1 << 53) - 1)
        }
        Value::Array(items) => items.iter().any(has_doubtful_number),
        Value::Object(fields) => fields.values().any(has_doubtful_number),
        _ => false,
    }
}

impl CouchbaseBackend {
    async fn exact(
        &self,
        place: &Place,
        scan: &Scan,
        sorted_by: &[SortField],
    ) -> Result<Option<Exact>> {
        let mut statement = Statement::default();
        let Some(mut tests) = Compiler::exactly(&mut statement, scan) else { return Ok(None) };
        if named_ids(place, scan).is_some() || self.open(place).await?.is_none() {
            return Ok(None);
        }
        // A stored value that is no object, such as a counter, is no document.
        if condition::matches(&scan.filter, &Key::from(""), &json!({})) {
            tests.push("IS_OBJECT(d)".to_owned());
        }
        let type_tag = scan.type_tag.as_ref();
        let doubts =
            [condition::any_object(&scan.filter, type_tag), any_irregular(sorted_by)].concat();
        if !doubts.is_empty() {
            let mut probe = Statement::default();
            // An index finds one field's objects at once, unless another range of that field gets in the way.
            let mut narrowing = scan.filter.conjuncts().to_vec();
            narrowing
                .retain(|filter| doubts.len() > 1 || condition::is_about_type(filter, type_tag));
            let wide = Compiler::wide(&mut probe, scan).compile(&Filter::All(narrowing));
            let filter = where_clause(wide.into_iter().chain([joined(doubts, " OR ")]).collect());
            probe.text = format!("SELECT META(d).id FROM {place} AS d{filter} LIMIT 1");
            if !self.select_indexed(place, &probe.consistent()).await?.is_empty() {
                return Ok(None);
            }
        }
        Ok(Some((statement.consistent(), tests)))
    }

    pub(crate) async fn count_matches(&self, place: &Place, scan: &Scan) -> Result<Option<u64>> {
        let Some((mut statement, tests)) = self.exact(place, scan, &[]).await? else {
            return Ok(None);
        };
        statement.text = format!("SELECT RAW COUNT(*) FROM {place} AS d{}", where_clause(tests));
        Ok(self.select_indexed(place, &statement).await?.first().and_then(Value::as_u64))
    }

    pub(crate) async fn tally_matches(
        &self,
        place: &Place,
        scan: &Scan,
        fields: &[FieldPath],
    ) -> Result<Option<Tallies>> {
        let Some((mut statement, tests)) = self.exact(place, scan, &[]).await? else {
            return Ok(None);
        };
        let subjects: Vec<_> =
            fields.iter().map(|path| format!("d.{}", condition::path(path))).collect();
        let results: String = subjects
            .iter()
            .enumerate()
            .map(|(number, subject)| format!("{subject} AS f{number}, "))
            .collect();
        statement.text = format!(
            "SELECT {results}COUNT(*) AS n FROM {place} AS d{} GROUP BY {} LIMIT {}",
            where_clause(tests),
            subjects.join(", "),
            MAX_TALLIES + 1
        );
        let rows = self.select_indexed(place, &statement).await?;
        if rows.len() > MAX_TALLIES || rows.iter().any(has_doubtful_number) {
            return Ok(None);
        }
        let tally = |mut row: Value| {
            // The server has put the fields of Extended JSON in an order of its own.
            value::normalize(&mut row).ok()?;
            let values = (0..fields.len()).map(|number| row.get(format!("f{number}")).cloned());
            Some(Tally::new(fields, values, row["n"].as_u64()?))
        };
        let tallies: Option<Vec<_>> = rows.into_iter().map(tally).collect();
        Ok(tallies.map(|tallies| Tallies(stream::iter([Ok(tallies)]).boxed())))
    }

    pub(crate) async fn skip_matches(
        &self,
        place: &Place,
        scan: &Scan,
        rows: u64,
    ) -> Result<Option<Skipped>> {
        let Some(terms) = scan.order.clone() else { return Ok(None) };
        let Some((mut statement, tests)) = self.exact(place, scan, &terms).await? else {
            return Ok(None);
        };
        let walk = Walk { terms, ..Walk::default() };
        let offset = statement.bind(rows.saturating_sub(1).min(i64::MAX.unsigned_abs()));
        statement.text = format!("{} LIMIT 1 OFFSET {offset}", walk.select(place, scan, tests));
        let Some(row) = self.select_indexed(place, &statement).await?.pop() else {
            return Ok(Some(Skipped::All));
        };
        Ok(match Mark::of_row(&row, walk.terms.len()).filter(|mark| keys::is_ordered(&mark.id)) {
            Some(Mark { values, id }) => {
                Some(Skipped::Through(Position { values, key: self.key_of(place, &id).await? }))
            }
            None => None,
        })
    }
}
