//! Running a query whose rows are not its documents. The work is done off the async runtime, a batch
//! at a time.

use std::{collections::VecDeque, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Body, Document, Key, Result, Revision,
    query::{Expr, Meter, PlacedRow, Query, Reducer, Reduction, Row},
    seam::{Position, Scan, Tallies, Tally},
    value,
};
use serde_json::Value;

use super::{Selection, evaluator::offload, execute::Window};

/// A query that streams gives out rows once their documents add up to this.
const STREAM_BYTES: usize = 64 << 10;

/// Documents that meet the query's condition, or still have to be checked, each with how many it stands for.
type Inputs = BoxStream<'static, Result<Vec<(Document, u64)>>>;

/// Where a result goes on.
#[derive(Clone, Default)]
pub(super) struct Resume {
    /// The place of the last row that was given.
    pub place: Option<Vec<u8>>,
    /// A key up to which no document has a later row, if the query streams.
    pub key: Option<Key>,
}

/// The rows of a reduction, one at a time.
pub(super) struct ReducedRows {
    selection: Arc<Selection>,
    streams: bool,
    condition: Arc<Option<Expr>>,
    inputs: Inputs,
    batch: VecDeque<(Document, u64)>,
    /// It is away during a step, and for good if that fails.
    reducer: Option<Box<Reducer>>,
    has_all_rows: bool,
    /// The key of the last document that was taken in, and what that was before the latest step.
    last_key: Option<Key>,
    key_before_step: Option<Key>,
    skip: u64,
    left: u64,
}

fn keyless(Tally { fields, count }: Tally) -> (Document, u64) {
    (Document { key: Key::stored(Value::Null), revision: Revision(0), body: fields }, count)
}

/// So many documents, none of whose fields matter.
fn blanks(count: u64) -> Inputs {
    let tally = (count > 0).then(|| Tally { fields: Body::stored("{}".into()), count });
    stream::iter([Ok(tally.into_iter().map(keyless).collect())]).boxed()
}

impl Selection {
    /// The query for the documents that a reduction takes in.
    pub(super) fn inputs_of(&self, plan: &Reduction) -> Self {
        let collection = self.query.collection.clone();
        let query = Query { collection, filter: plan.document_filter.clone(), ..Query::default() };
        Self { query: query.into(), reduction: None, ..self.clone() }
    }

    /// A window of a reduction's rows.
    pub(super) async fn reduced(
        &self,
        plan: &Arc<Reduction>,
        (offset, limit): Window,
        after: Resume,
    ) -> Result<ReducedRows> {
        let wanted = limit.map_or(u64::MAX, |limit| limit.saturating_add(offset));
        let wanted = usize::try_from(wanted).unwrap_or(usize::MAX);
        let (inputs, condition) = self.inputs_of(plan).read_for(plan, after.key.clone()).await?;
        Ok(ReducedRows {
            selection: Arc::new(self.clone()),
            streams: plan.streams(),
            condition: condition.into(),
            inputs,
            batch: VecDeque::new(),
            reducer: Some(
                Reducer::new(Arc::clone(plan), after.place, wanted, self.memory.empty()).into(),
            ),
            has_all_rows: false,
            last_key: after.key,
            key_before_step: None,
            skip: offset,
            left: limit.unwrap_or(u64::MAX),
        })
    }

    /// The matches in the cheapest form that serves a reduction, and the condition that is left to check.
    async fn read_for(
        &self,
        plan: &Reduction,
        after: Option<Key>,
    ) -> Result<(Inputs, Option<Expr>)> {
        let Some(collection) = &self.collection else {
            return Ok((blanks(1), self.query.filter.clone()));
        };
        if plan.fields(None).is_some_and(|fields| fields.is_empty()) {
            return Ok((blanks(self.count_documents().await?), None));
        }
        let after = after.map(|key| Position { values: Vec::new(), key });
        let (scan, residual) = self.scan((0, None), after);
        let scan = if plan.streams() { scan } else { Scan { order: None, ..scan } };
        if let Some(fields) = plan.fields(residual.as_ref()) {
            let storage = &self.storage;
            let source = &collection.spec().source;
            let tally =
                storage.backend().read(|b| b.tally(storage.namespace(), source, &scan, &fields));
            if let Some(Tallies(batches)) = tally.await? {
                let batches = storage.backend().each_item(batches);
                return Ok((
                    batches.map_ok(|batch| batch.into_iter().map(keyless).collect()).boxed(),
                    residual,
                ));
            }
        }
        let (runs, condition) = self.start(&scan, residual).await?;
        let batches = stream::iter(runs).flat_map(|run| run.batches);
        Ok((
            batches.map_ok(|batch| batch.into_iter().map(|one| (one, 1)).collect()).boxed(),
            condition,
        ))
    }
}

impl ReducedRows {
    pub(super) async fn next(&mut self) -> Result<Option<PlacedRow>> {
        while self.left > 0 {
            tokio::task::coop::consume_budget().await;
            let Some(reducer) = &mut self.reducer else { break };
            match (self.streams || self.has_all_rows).then(|| reducer.pop()).flatten() {
                Some(_) if self.skip > 0 => self.skip -= 1,
                Some(row) => {
                    self.left -= 1;
                    return Ok(Some(row));
                }
                None if self.has_all_rows => break,
                None => self.advance().await?,
            }
        }
        Ok(None)
    }

    /// Where the result goes on after the row that was given last.
    pub(super) fn resume_after(&self, place: Vec<u8>) -> Resume {
        Resume { place: Some(place), key: self.key_before_step.clone().filter(|_| self.streams) }
    }

    pub(super) fn into_json(self) -> BoxStream<'static, Result<String>> {
        let next = async |mut rows: Box<Self>| Ok(rows.next().await?.map(|row| (row.json, rows)));
        stream::try_unfold(Box::new(self), next).boxed()
    }

    /// Takes in some more documents, or finishes if there are none.
    async fn advance(&mut self) -> Result<()> {
        let Some(mut reducer) = self.reducer.take() else { return Ok(()) };
        let memory = self.selection.memory.clone();
        if self.batch.is_empty() {
            let Some(batch) = self.inputs.try_next().await? else {
                let finish = move |new_meter: &dyn Fn() -> Meter| {
                    reducer.finish(new_meter).map(|()| reducer)
                };
                self.reducer = Some(offload(&memory, finish).await?);
                self.has_all_rows = true;
                return Ok(());
            };
            self.batch = batch.into();
        }
        // The back end has had a copy, and has buffers of its own.
        let _batch_memory = memory.reserve(
            3 * self.batch.iter().map(|(one, _)| one.body.as_str().len()).sum::<usize>(),
        )?;
        let selection = Arc::clone(&self.selection);
        let condition = Arc::clone(&self.condition);
        let mut batch = std::mem::take(&mut self.batch);
        let mut room = if self.streams { STREAM_BYTES } else { usize::MAX };
        let mut last_key = self.last_key.clone();
        let work = move |new_meter: &dyn Fn() -> Meter| {
            while room > 0
                && let Some((document, times)) = batch.pop_front()
            {
                let meter = new_meter();
                selection.take_in(
                    &mut reducer,
                    &document,
                    times,
                    condition.as_ref().as_ref(),
                    &meter,
                )?;
                room = room.saturating_sub(document.body.as_str().len().max(meter.steps()));
                last_key = Some(document.key);
            }
            Ok((reducer, batch, last_key))
        };
        let (reducer, rest, last_key) = offload(&memory, work).await?;
        self.reducer = Some(reducer);
        self.batch = rest;
        self.key_before_step = std::mem::replace(&mut self.last_key, last_key);
        Ok(())
    }
}

impl Selection {
    fn take_in(
        &self,
        reducer: &mut Reducer,
        document: &Document,
        times: u64,
        condition: Option<&Expr>,
        meter: &Meter,
    ) -> Result<()> {
        meter.reserve(value::parsed_size(document.body.as_str().as_bytes()))?;
        // On the whole document, since the type tag may be internal.
        if let Some(condition) = condition
            && !Row::new(document)?.metered(meter).satisfies(condition)?
        {
            return Ok(());
        }
        match self.is_public {
            true => reducer.add(&self.visible(document, meter)?, times, meter),
            false => reducer.add(document, times, meter),
        }
    }
}
