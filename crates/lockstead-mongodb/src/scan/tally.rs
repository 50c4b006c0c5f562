//! Counting on the server the documents that agree in some fields.
//!
//! The server's own sums, minimums and maximums are not used: it rounds, orders types and looks
//! into arrays in ways of its own.

use bson::{Bson, Document, RawDocument, doc};
use futures_util::{StreamExt, stream};
use lockstead_core::{
    FieldPath, Result,
    seam::{Filter, Tallies, Tally},
};
use mongodb::raw_batch_cursor::RawBatch;

use super::BATCH_ROWS;
use crate::{
    MongoBackend, Target, convert, error, filter,
    link::{Cursor, Level},
};

impl MongoBackend {
    pub(crate) async fn run_tally(
        &self,
        target: &Target,
        filter: &Filter,
        fields: &[FieldPath],
    ) -> Result<Tallies> {
        let command = doc! {
            "aggregate": target.name(),
            "pipeline": [{ "$match": filter::any_of(filter::arms(filter)?) }, { "$group": group(fields) }],
            "cursor": { "batchSize": BATCH_ROWS }, "allowDiskUse": true, "collation": { "locale": "simple" },
        };
        let (first, rest) = self.query(target, Level::Snapshot, &command).await?;
        let batches = stream::iter([Ok(first)]).chain(stream::try_unfold(rest, Cursor::next));
        let fields = fields.to_vec();
        Ok(Tallies(batches.map(move |batch| decode(&batch?, &fields)).boxed()))
    }
}

/// Each field goes into the group's key under its number.
fn group(fields: &[FieldPath]) -> Document {
    let mut key = Document::new();
    for (place, path) in fields.iter().enumerate() {
        key.insert(place.to_string(), value_at(path));
        // The server takes 1, 1.0 and a decimal 1 for one key, and their sums differ.
        key.insert(format!("type{place}"), doc! { "$type": format!("${path}") });
    }
    doc! { "_id": key, "count": { "$sum": 1_i64 } }
}

/// The value at a path, which is missing if the path passes through an array.
fn value_at(path: &FieldPath) -> Bson {
    let arrays: Vec<_> =
        filter::parents(path).map(|parent| doc! { "$isArray": format!("${parent}") }).collect();
    let value = format!("${path}");
    if arrays.is_empty() {
        value.into()
    } else {
        doc! { "$cond": [{ "$or": arrays }, "$$REMOVE", value] }.into()
    }
}

fn decode(batch: &RawBatch, fields: &[FieldPath]) -> Result<Vec<Tally>> {
    let tally = |row: &RawDocument| {
        let key = row.get_document("_id").map_err(convert::unreadable)?;
        let value = |place: usize| {
            key.get(place.to_string())
                .map_err(convert::unreadable)?
                .map(convert::to_json)
                .transpose()
        };
        let values = (0..fields.len()).map(value).collect::<Result<Vec<_>>>()?;
        Ok(Tally::new(
            fields,
            values,
            row.get_i64("count").map_err(convert::unreadable)?.unsigned_abs(),
        ))
    };
    convert::rows(batch.doc_slices().map_err(error::of_read)?)?.into_iter().map(tally).collect()
}
