//! Making the rows of a query whose rows are not its documents: unnest, group, project, drop
//! duplicates, sort.
//!
//! Ties go by a group's keys, by a `DISTINCT` row's own value, or by document and then by element.

mod aggregate;
mod plan;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use serde_json::{Map, Value};

pub use self::plan::Reduction;
use self::{
    aggregate::{Accumulator, ENTRY_BYTES, keep_canonical},
    plan::Grouping,
};
use super::{Meter, Row, evaluate::Bindings};
use crate::{Document, Error, Reservation, Result, value};

/// The most that a query may hold of groups and rows.
const MAX_HELD_BYTES: usize = 2 << 30;

/// What an aggregate's state takes before it holds any value.
const ACCUMULATOR_BYTES: usize = 256;

/// One row of a result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedRow {
    /// Bytes that sort in the order of the result.
    pub place: Vec<u8>,
    /// The row as JSON.
    pub json: String,
}

struct Group {
    keys: Vec<Option<Value>>,
    accumulators: Vec<Accumulator>,
}

/// Takes in documents, and gives out the rows of a [`Reduction`].
pub struct Reducer {
    plan: Arc<Reduction>,
    groups: HashMap<Vec<u8>, Group>,
    /// The first place of each `DISTINCT` row, by its sort bytes.
    distinct: HashMap<Vec<u8>, PlacedRow>,
    rows: BTreeMap<Vec<u8>, String>,
    /// Rows up to this place are left out.
    after: Option<Vec<u8>>,
    /// How many rows are kept, from the first.
    wanted: usize,
    held: Reservation,
    failure: Option<Error>,
}

impl std::fmt::Debug for Reducer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reducer").finish_non_exhaustive()
    }
}

impl Reducer {
    /// Keeps the first `wanted` rows after a place. `held` grows to cover what it holds.
    pub fn new(
        plan: Arc<Reduction>,
        after: Option<Vec<u8>>,
        wanted: usize,
        held: Reservation,
    ) -> Self {
        let mut groups = HashMap::new();
        // Aggregates over nothing still make a row.
        if let Some(grouping) = plan.grouping.as_ref().filter(|_| plan.has_one_group()) {
            groups.insert(Vec::new(), Group::new(grouping, Vec::new()));
        }
        let distinct = HashMap::new();
        Self { plan, groups, distinct, rows: BTreeMap::new(), after, wanted, held, failure: None }
    }

    /// Takes in a document that meets the [filter](Reduction::document_filter). With `times` above
    /// 1, it stands for that many which agree in the [fields that matter](Reduction::fields).
    pub fn add(&mut self, document: &Document, times: u64, meter: &Meter) -> Result<()> {
        let plan = Arc::clone(&self.plan);
        let mut made = 0_u64;
        let mut take_row = |row: Bindings<'_>| match &plan.grouping {
            _ if plan.row_filter.as_ref().is_some_and(|filter| !row.satisfies(filter)) => Some(()),
            Some(grouping) => self.add_to_group(grouping, row, times),
            None => {
                made += 1;
                self.add_row(&plan, row, &[document.key.as_bytes(), &made.to_be_bytes()].concat())
            }
        };
        Row::new(document)?
            .metered(meter)
            .within_limit(|row| row.unnest(&plan.unnests, &mut take_row))?;
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Makes the rows that had to wait for the last document. Each group gets a meter of its own.
    pub fn finish(&mut self, new_meter: impl Fn() -> Meter) -> Result<()> {
        let plan = Arc::clone(&self.plan);
        if let Some(grouping) = &plan.grouping {
            for (identity, group) in std::mem::take(&mut self.groups) {
                let meter = new_meter();
                let fields =
                    meter.clause(|| group.into_fields(grouping, &meter))?.unwrap_or_default();
                Row::of_fields(&fields).metered(&meter).within_limit(|row| {
                    if grouping.having.as_ref().is_none_or(|having| row.satisfies(having)) {
                        self.add_row(&plan, row, &identity);
                    }
                })?;
                self.failure.take().map_or(Ok(()), Err)?;
            }
        }
        for row in std::mem::take(&mut self.distinct).into_values() {
            self.keep(row);
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Takes out the first row. Unless the query [streams](Reduction::streams), that is only right
    /// after [`finish`](Self::finish).
    pub fn pop(&mut self) -> Option<PlacedRow> {
        let (place, json) = self.rows.pop_first()?;
        self.held.shrink(ENTRY_BYTES + place.len() + json.len());
        Some(PlacedRow { place, json })
    }

    fn add_to_group(&mut self, grouping: &Grouping, row: Bindings<'_>, times: u64) -> Option<()> {
        let keys: Vec<_> = grouping.keys.iter().map(|key| row.evaluate(key)).collect();
        let mut identity = Vec::new();
        for key in &keys {
            identity.extend(row.meter.sort_bytes(key.as_deref())?);
        }
        let mut more = 0;
        let group = self.groups.entry(identity).or_insert_with_key(|identity| {
            let keys: Vec<_> = keys.iter().map(|key| key.as_deref().cloned()).collect();
            more += ENTRY_BYTES
                + identity.capacity()
                + keys.iter().flatten().map(value::size).sum::<usize>();
            more += ACCUMULATOR_BYTES * grouping.aggregates.len();
            Group::new(grouping, keys)
        });
        for (kept, key) in group.keys.iter_mut().flatten().zip(keys.iter().flatten()) {
            keep_canonical(kept, key);
        }
        for (accumulator, (aggregate, argument)) in
            group.accumulators.iter_mut().zip(&grouping.aggregates)
        {
            if let Some(value) = row.evaluate(argument) {
                more += accumulator.add(*aggregate, value, times, row.meter)?;
            }
        }
        self.hold(more)
    }

    fn add_row(&mut self, plan: &Reduction, row: Bindings<'_>, tie_breaker: &[u8]) -> Option<()> {
        let result = row.project(&plan.projection);
        let identity =
            if plan.is_distinct { Some(row.meter.sort_bytes(Some(&result))?) } else { None };
        let mut place = Vec::new();
        // No value's bytes are a prefix of another's, so inverting them reverses their order.
        let mut append = |bytes: &[u8], descending| {
            place.extend(bytes.iter().map(|byte| if descending { !byte } else { *byte }));
        };
        for term in &plan.order {
            append(&row.meter.sort_bytes(row.evaluate(&term.expr).as_deref())?, term.descending);
        }
        append(
            identity.as_deref().unwrap_or(tie_breaker),
            plan.order.last().is_some_and(|term| term.descending),
        );
        // Its text grows by doubling.
        row.meter.copy(value::size(&result))?;
        let new = PlacedRow { place, json: result.to_string() };

        let Some(identity) = identity else { return self.keep(new) };
        match self.distinct.get_mut(&identity) {
            Some(first) if (&new.place, &new.json) < (&first.place, &first.json) => *first = new,
            Some(_) => {}
            None => {
                self.hold(
                    ENTRY_BYTES + identity.capacity() + new.place.capacity() + new.json.capacity(),
                )?;
                self.distinct.insert(identity, new);
            }
        }
        Some(())
    }

    fn keep(&mut self, PlacedRow { place, mut json }: PlacedRow) -> Option<()> {
        if self.after.as_ref().is_some_and(|after| place <= *after) {
            return Some(());
        }
        self.hold(ENTRY_BYTES + place.len() + json.len())?;
        json.shrink_to_fit();
        self.rows.insert(place, json);
        if self.rows.len() > self.wanted
            && let Some((place, json)) = self.rows.pop_last()
        {
            self.held.shrink(ENTRY_BYTES + place.len() + json.len());
        }
        Some(())
    }

    fn hold(&mut self, bytes: usize) -> Option<()> {
        let held = match self.held.bytes().saturating_add(bytes) > MAX_HELD_BYTES {
            true => Err(Error::invalid(format!(
                "the query would hold over {} GiB of groups and rows; narrow it",
                MAX_HELD_BYTES >> 30
            ))),
            false => self.held.grow(bytes),
        };
        held.map_err(|error| self.failure = Some(error)).ok()
    }
}

impl Group {
    fn new(grouping: &Grouping, keys: Vec<Option<Value>>) -> Self {
        let accumulators =
            grouping.aggregates.iter().map(|(aggregate, _)| Accumulator::new(*aggregate));
        Self { keys, accumulators: accumulators.collect() }
    }

    fn into_fields(self, grouping: &Grouping, meter: &Meter) -> Option<Value> {
        let mut values = self.keys;
        for (accumulator, (aggregate, _)) in self.accumulators.into_iter().zip(&grouping.aggregates)
        {
            values.push(Some(accumulator.finish(*aggregate, meter)?));
        }
        let numbered = values.into_iter().enumerate();
        let fields: Map<_, _> =
            numbered.filter_map(|(place, value)| Some((place.to_string(), value?))).collect();
        Some(fields.into())
    }
}
