//! Running and explaining scans.

mod plan;

use bson::{Bson, Document, RawDocumentBuf, Timestamp, doc};
use futures_util::{StreamExt, stream};
use lockstead_core::{
    Error, IndexShape, Result,
    seam::{Explanation, Filter, Rows, Run, Scan, Sorted},
    value,
};
use mongodb::{Collection, Database, raw_batch_cursor::RawBatch};

use self::plan::Find;
use crate::{
    MongoBackend, convert, error, filter, index, observe,
    side_index::{self, Probe},
};

/// Keeps the decoding of one batch short, since it runs on the async runtime.
const BATCH_ROWS: u32 = 1000;

type Target = Collection<RawDocumentBuf>;

impl MongoBackend {
    pub(crate) async fn run_scan(&self, target: &Target, scan: &Scan) -> Result<Rows> {
        let mut snapshot = self.regular_snapshot(target, scan).await?;
        let mut runs = Vec::new();
        for find in plan::finds(scan, snapshot.is_some())? {
            let mut command = command(target, scan, &find);
            // A snapshot lasts only minutes. A walk over every key does without, since no write
            // can move a key past it.
            let walks_keys =
                scan.filter == Filter::default() && find.sort.is_some() && !find.is_by_field;
            command.insert(
                "readConcern",
                if walks_keys {
                    doc! { "level": "majority" }
                } else {
                    read_at(snapshot)
                },
            );
            let database = self.database_of(target);
            let mut cursor = database
                .run_cursor_command(command)
                .batch_size(BATCH_ROWS)
                .batch()
                .await
                .map_err(error::of_read)?;
            let first = cursor.next().await.transpose().map_err(error::of_read)?;
            snapshot = snapshot.or(first.as_ref().and_then(cluster_time));
            let batches = stream::iter(first.map(Ok))
                .chain(cursor)
                .map(|batch| decode(&batch.map_err(error::of_read)?));
            runs.push(Run { batches: batches.boxed(), sorted: find.sorted });
        }
        Ok(Rows { runs, exact: filter::is_exact(&scan.filter) })
    }

    pub(crate) async fn explain_scan(&self, target: &Target, scan: &Scan) -> Result<Explanation> {
        let finds = plan::finds(scan, self.regular_snapshot(target, scan).await?.is_some())?;
        let commands: Vec<_> = finds.iter().map(|find| command(target, scan, find)).collect();
        let explain = doc! { "explain": commands.first(), "verbosity": "queryPlanner" };
        let reply = self.database_of(target).run_command(explain).await.map_err(error::of_read)?;
        let winner =
            reply.get_document("queryPlanner").ok().and_then(|planner| planner.get("winningPlan"));
        let mut used = Vec::new();
        winner.inspect(|plan| collect_indexes(plan, &mut used));
        let indexes = observe::list_indexes(&self.database_of(target), target.name())
            .await?
            .unwrap_or_default();
        let describe = |name: &&str| {
            let is_twin = |shape: &IndexShape| shape.unique && index::twin_name(shape) == *name;
            let found = indexes
                .iter()
                .find(|index| index.name == *name || index.shape.as_ref().is_some_and(is_twin))?;
            Some(
                found
                    .shape
                    .as_ref()
                    .map_or_else(|| found.name.clone(), |shape| format!("{} {shape}", found.name)),
            )
        };
        let index = used.iter().find_map(describe);
        let native: Vec<_> = commands
            .into_iter()
            .map(|command| value::relaxed(value::from_bson(command.into())).to_string())
            .collect();
        let sorted = finds.iter().map(|find| find.sorted).min().unwrap_or(Sorted::Fully);
        Ok(Explanation {
            index,
            native: native.join("\n"),
            exact: filter::is_exact(&scan.filter),
            sorted,
        })
    }

    fn database_of(&self, target: &Target) -> Database {
        self.client.database(&target.namespace().db)
    }

    /// A current snapshot at which the server's sort can be trusted for this scan, if there is one.
    async fn regular_snapshot(&self, target: &Target, scan: &Scan) -> Result<Probe> {
        let Some((_, term)) = plan::sort_term(scan) else { return Ok(None) };
        let index = format!("{} {}", target.namespace(), term.path);
        let command = doc! {
            "find": target.name(), "hint": side_index::name(&term.path), "limit": 1,
            "singleBatch": true, "returnKey": true, "readConcern": read_at(None),
        };
        self.probes.share(index, Self::probe(self.database_of(target), command)).await
    }

    async fn probe(database: Database, command: Document) -> Result<Probe> {
        match database.run_command(command).await {
            Err(e) if error::code(&e) == Some(error::BAD_VALUE) => Ok(None),
            reply => {
                let reply = reply.map_err(error::of_read)?;
                let cursor = reply.get_document("cursor").map_err(convert::unreadable)?;
                let is_empty = cursor.get_array("firstBatch").is_ok_and(Vec::is_empty);
                Ok(cursor.get_timestamp("atClusterTime").ok().filter(|_| is_empty))
            }
        }
    }
}

fn command(target: &Target, scan: &Scan, find: &Find) -> Document {
    // Strings compare by their bytes, whatever collation the collection was created with.
    let mut command = doc! { "find": target.name(), "filter": find.filter.clone(), "collation": { "locale": "simple" } };
    if let Some(sort) = &find.sort {
        command.extend(doc! { "sort": sort, "allowDiskUse": true });
    }
    let wanted = scan.wanted.map(|rows| i64::try_from(rows).unwrap_or(i64::MAX).max(1));
    if let Some(rows) = wanted.filter(|_| find.may_stop) {
        command.insert("limit", rows);
    }
    // One more than the limit, so that the server sees the end and closes the cursor itself.
    command.insert(
        "batchSize",
        wanted.map_or(BATCH_ROWS.into(), |rows| rows.saturating_add(1).min(BATCH_ROWS.into())),
    );
    command
}

fn read_at(snapshot: Option<Timestamp>) -> Document {
    let mut concern = doc! { "level": "snapshot" };
    concern.extend(snapshot.map(|time| ("atClusterTime".to_owned(), Bson::from(time))));
    concern
}

fn cluster_time(batch: &RawBatch) -> Option<Timestamp> {
    batch.as_raw_document().get_document("cursor").ok()?.get_timestamp("atClusterTime").ok()
}

fn decode(batch: &RawBatch) -> Result<Vec<lockstead_core::Document>> {
    let decode = |item: bson::error::Result<bson::RawBsonRef<'_>>| {
        let raw = item.map_err(convert::unreadable)?.as_document();
        convert::to_document(
            raw.ok_or_else(|| Error::incompatible("MongoDB returned a row that is no document"))?,
        )
    };
    batch.doc_slices().map_err(error::of_read)?.into_iter().map(decode).collect()
}

/// Gathers the names of the indexes that a plan reads.
fn collect_indexes<'a>(plan: &'a Bson, names: &mut Vec<&'a str>) {
    match plan {
        Bson::Array(stages) => stages.iter().for_each(|stage| collect_indexes(stage, names)),
        Bson::Document(stage) => {
            names.extend(stage.get_str("indexName"));
            stage
                .iter()
                .filter(|(name, _)| !matches!(name.as_str(), "filter" | "rejectedPlans"))
                .for_each(|(_, child)| collect_indexes(child, names));
        }
        _ => {}
    }
}
