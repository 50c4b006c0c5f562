//! Running and explaining scans.

mod plan;

use bson::{Bson, Document, RawDocumentBuf, Timestamp, doc, rawdoc};
use futures_util::{StreamExt, stream};
use lockstead_core::{
    IndexShape, Result,
    seam::{Explanation, Filter, Rows, Run, Scan, Sorted},
    value,
};
use mongodb::raw_batch_cursor::RawBatch;

use self::plan::Find;
use crate::{
    MongoBackend, Target, convert, database_of, error, filter, index,
    link::{Cursor, Level, Link, first_batch},
    observe,
    side_index::{self, Probe},
};

/// Keeps the decoding of one batch short, since it runs on the async runtime.
const BATCH_ROWS: u32 = 1000;

impl MongoBackend {
    pub(crate) async fn run_scan(&self, target: &Target, scan: &Scan) -> Result<Rows> {
        let mut snapshot = self.regular_snapshot(target, scan).await?;
        let mut runs = Vec::new();
        for find in plan::finds(scan, snapshot.is_some())? {
            // A snapshot lasts only minutes. A walk over every key does without, since no write
            // can move a key past it.
            let walks_keys =
                scan.filter == Filter::default() && find.sort.is_some() && !find.is_by_field;
            let level = match snapshot {
                _ if walks_keys => Level::Majority,
                Some(time) => Level::SnapshotAt(time),
                None => Level::Snapshot,
            };
            let (first, rest) = self.query(target, level, &command(target, scan, &find)).await?;
            snapshot = snapshot.or(cluster_time(first.as_raw_document()));
            let batches = stream::iter([Ok(first)]).chain(stream::try_unfold(rest, Cursor::next));
            runs.push(Run {
                batches: batches.map(|batch| decode(&batch?)).boxed(),
                sorted: find.sorted,
            });
        }
        Ok(Rows { runs, exact: filter::is_exact(&scan.filter) })
    }

    pub(crate) async fn run_count(&self, target: &Target, filter: &Filter) -> Result<u64> {
        let pipeline =
            vec![doc! { "$match": filter::any_of(filter::arms(filter)?) }, doc! { "$count": "n" }];
        let command = doc! {
            "aggregate": target.name(), "pipeline": pipeline, "cursor": {},
            "collation": { "locale": "simple" },
        };
        #[derive(serde::Deserialize)]
        struct Count {
            n: u64,
        }
        let (reply, _) = self.query(target, Level::Snapshot, &command).await?;
        let Some(row) = first_batch(reply.as_raw_document())?.pop() else { return Ok(0) };
        let Count { n } =
            bson::deserialize_from_slice(row.as_bytes()).map_err(convert::unreadable)?;
        Ok(n)
    }

    async fn query(
        &self,
        target: &Target,
        level: Level,
        command: &Document,
    ) -> Result<(RawBatch, Cursor)> {
        let command = RawDocumentBuf::try_from(command).map_err(convert::unreadable)?;
        self.link.query(target, level, command, BATCH_ROWS).await?.map_err(error::of_read)
    }

    pub(crate) async fn explain_scan(&self, target: &Target, scan: &Scan) -> Result<Explanation> {
        let finds = plan::finds(scan, self.regular_snapshot(target, scan).await?.is_some())?;
        let commands: Vec<_> = finds.iter().map(|find| command(target, scan, find)).collect();
        let explain = doc! { "explain": commands.first(), "verbosity": "queryPlanner" };
        let reply = self.link.repeat(|| {
            let (database, explain) = (database_of(target), explain.clone());
            async move { database.run_command(explain).await }
        });
        let reply = reply.await?.map_err(error::of_read)?;
        let winner =
            reply.get_document("queryPlanner").ok().and_then(|planner| planner.get("winningPlan"));
        let mut used = Vec::new();
        winner.inspect(|plan| collect_indexes(plan, &mut used));
        let listed = self.list_indexes(target).await?.unwrap_or_default();
        let indexes: Vec<_> = listed.iter().filter_map(observe::describe).collect();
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

    /// A current snapshot at which the server's sort can be trusted for this scan, if there is one.
    async fn regular_snapshot(&self, target: &Target, scan: &Scan) -> Result<Probe> {
        let Some((_, term)) = plan::sort_term(scan) else { return Ok(None) };
        let index = format!("{} {}", target.namespace(), term.path);
        let command = rawdoc! {
            "find": target.name(), "hint": side_index::name(&term.path), "limit": 1,
            "singleBatch": true, "returnKey": true,
        };
        self.probes.share(index, probe(self.link.clone(), target.clone(), command)).await
    }
}

async fn probe(link: Link, target: Target, command: RawDocumentBuf) -> Result<Probe> {
    match link.read(&target, Level::Snapshot, command).await? {
        Err(e) if error::code(&e) == Some(error::BAD_VALUE) => Ok(None),
        reply => {
            let reply = reply.map_err(error::of_read)?;
            let is_empty = first_batch(&reply)?.is_empty();
            Ok(cluster_time(&reply).filter(|_| is_empty))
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

fn cluster_time(reply: &bson::RawDocument) -> Option<Timestamp> {
    reply.get_document("cursor").ok()?.get_timestamp("atClusterTime").ok()
}

fn decode(batch: &RawBatch) -> Result<Vec<lockstead_core::Document>> {
    let rows = convert::rows(batch.doc_slices().map_err(error::of_read)?)?;
    rows.into_iter().map(convert::to_document).collect()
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
