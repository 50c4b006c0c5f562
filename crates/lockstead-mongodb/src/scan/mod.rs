//! Running and explaining scans.

mod plan;
mod probe;
mod tally;

use bson::{Bson, Document, RawDocumentBuf, Timestamp, doc};
use futures_util::{StreamExt, stream};
use lockstead_core::{
    IndexShape, Result,
    seam::{Explanation, Filter, Scan, ScanResult, Sorted, SortedRun},
    value,
};
use mongodb::raw_batch_cursor::RawBatch;

pub(crate) use self::probe::Probes;
use self::{
    plan::Find,
    probe::{Empty, Probe, snapshot_of},
};
use crate::{
    MongoBackend, Target, convert, database_of, error, filter, index,
    link::{Cursor, Level, first_batch},
    observe,
};

/// Keeps the decoding of one batch short, since it runs on the async runtime.
const BATCH_ROWS: u32 = 1000;

impl MongoBackend {
    pub(crate) async fn run_scan(&self, target: &Target, scan: &Scan) -> Result<ScanResult> {
        let runs = match self.probe_for(target, scan) {
            Some(probe) => self.read_sorted(scan, &probe).await?,
            None => self.read_runs(target, scan, false, None).await?.0,
        };
        Ok(ScanResult { runs, exact: filter::is_exact(&scan.filter) })
    }

    /// Reads a scan that the server can sort alone if no document has an odd value.
    async fn read_sorted(&self, scan: &Scan, probe: &Probe) -> Result<Vec<SortedRun>> {
        let mut last = self.probes.last(probe);
        if let Some(last) = &mut last
            && let Some(empty) = last.take()
            && let Some((runs, at)) = self.read_optimistically(scan, probe, empty).await?
        {
            **last = Some(Empty { at, is_quiet: at == empty.at });
            return Ok(runs);
        }
        let snapshot = self.probes.current(probe).await?;
        if let Some(mut last) = last {
            *last = snapshot.map(|at| Empty { at, is_quiet: false });
        }
        Ok(self.read_runs(&probe.target, scan, snapshot.is_some(), snapshot).await?.0)
    }

    /// Reads as if the side index were still empty, and then makes sure that it was at the snapshot
    /// that was read. That mostly takes one round trip in place of two.
    async fn read_optimistically(
        &self,
        scan: &Scan,
        probe: &Probe,
        last: Empty,
    ) -> Result<Option<(Vec<SortedRun>, Timestamp)>> {
        let known = async {
            if last.is_quiet { Ok(Some(last.at)) } else { probe.empty_at(Level::Snapshot).await }
        };
        let ((runs, snapshot), known) =
            tokio::try_join!(self.read_runs(&probe.target, scan, true, None), known)?;
        let Some(at) = snapshot else { return Ok(None) };
        let is_empty = known == snapshot || probe.empty_at(Level::SnapshotAt(at)).await?.is_some();
        Ok(is_empty.then_some((runs, at)))
    }

    /// Starts a scan's runs at one snapshot, the given one or the current, and returns that too.
    async fn read_runs(
        &self,
        target: &Target,
        scan: &Scan,
        all_regular: bool,
        mut snapshot: Option<Timestamp>,
    ) -> Result<(Vec<SortedRun>, Option<Timestamp>)> {
        let mut runs = Vec::new();
        for find in plan::finds(scan, all_regular)? {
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
            snapshot = snapshot.or(snapshot_of(first.as_raw_document()));
            let batches = stream::iter([Ok(first)]).chain(stream::try_unfold(rest, Cursor::next));
            let batches = batches.map(|batch| decode(&batch?)).boxed();
            runs.push(SortedRun { batches, sorted: find.sorted });
        }
        Ok((runs, snapshot))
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
        let all_regular = match self.probe_for(target, scan) {
            Some(probe) => self.probes.current(&probe).await?.is_some(),
            None => false,
        };
        let finds = plan::finds(scan, all_regular)?;
        let commands: Vec<_> = finds.iter().map(|find| command(target, scan, find)).collect();
        let explain = doc! { "explain": commands.first(), "verbosity": "queryPlanner" };
        let reply = self.link.command(&database_of(target), explain).await?;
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

    /// The side index of the field that the server could sort this scan by.
    fn probe_for(&self, target: &Target, scan: &Scan) -> Option<Probe> {
        let (_, term) = plan::sort_term(scan)?;
        Some(Probe { link: self.link.clone(), target: target.clone(), path: term.path.clone() })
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
