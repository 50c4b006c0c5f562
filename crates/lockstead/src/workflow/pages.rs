//! Keeping a live record short, however many tasks its run has.
//!
//! A task that has succeeded never changes, so such tasks move to *pages*, which are written once.
//! In the live record, equal tasks that are next to each other are stored once.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{
    MAX_TASKS,
    engine::Engine,
    records::{RunRecord, Stage, TaskRecord, results_key},
};
use crate::context::{Format, decode, random_id};

/// A page is written once this many tasks can move to it.
const PAGE_TASKS: usize = 24;

#[derive(Serialize, Deserialize)]
struct Page {
    format: Format,
    /// By their places in the graph.
    tasks: BTreeMap<usize, TaskRecord>,
}

/// Among the run's results, so as to be removed with them.
fn page_key(root: u64, page: u64) -> String {
    format!("{}/page-{page:x}", results_key(root))
}

pub(super) fn serialize<S: Serializer>(
    tasks: &[TaskRecord],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let stretches = tasks.chunk_by(PartialEq::eq);
    serializer.collect_seq(
        stretches.map(|equal| TaskRecord { repeats: equal.len() - 1, ..equal[0].clone() }),
    )
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<TaskRecord>, D::Error> {
    let mut tasks = Vec::new();
    for stretch in Vec::<TaskRecord>::deserialize(deserializer)? {
        if stretch.repeats.saturating_add(tasks.len()) >= MAX_TASKS {
            return Err(D::Error::custom("it has too many tasks"));
        }
        tasks.extend(std::iter::repeat_n(
            TaskRecord { repeats: 0, ..stretch.clone() },
            stretch.repeats + 1,
        ));
    }
    Ok(tasks)
}

impl Engine {
    /// Moves the tasks that had succeeded `before` a change out of its draft, if there are enough.
    pub(super) async fn write_page(&self, before: &RunRecord, draft: &mut RunRecord) -> Result<()> {
        // Its sub-runs are still needed when the run ends.
        let can_move = |slot: &TaskRecord| {
            slot.page.is_none() && slot.stage == Stage::Succeeded && slot.sub_runs.is_empty()
        };
        let places: Vec<_> =
            (0..before.tasks.len()).filter(|place| can_move(&before.tasks[*place])).collect();
        if places.len() < PAGE_TASKS {
            return Ok(());
        }
        let page = random_id();
        let mut tasks = BTreeMap::new();
        for place in places {
            let moved =
                TaskRecord { stage: Stage::Succeeded, page: Some(page), ..TaskRecord::default() };
            let task = std::mem::replace(&mut draft.tasks[place], moved);
            draft.paged_bytes += task.result.as_ref().map_or(0, |result| result.bytes_apart());
            tasks.insert(place, task);
        }
        self.create_ahead(&page_key(draft.root, page), &Page { format: Format, tasks })
            .await
            .map(drop)
    }

    /// The whole records of some of a run's tasks.
    pub(super) async fn tasks_of(
        &self,
        run: &RunRecord,
        places: &[usize],
    ) -> Result<Vec<TaskRecord>> {
        let pages: BTreeSet<_> = places.iter().filter_map(|place| run.tasks[*place].page).collect();
        let reads = pages.into_iter().map(|page| async move {
            let record = self.read_immutable(&page_key(run.root, page)).await?;
            record.as_ref().map(decode::<Page>).transpose()
        });
        let pages: Vec<_> =
            stream::iter(reads.collect::<Vec<_>>()).buffered(16).try_collect().await?;
        let mut paged: BTreeMap<_, _> =
            pages.into_iter().flatten().flat_map(|page| page.tasks).collect();
        let whole = |place: &usize| match &run.tasks[*place] {
            TaskRecord { page: Some(_), .. } => paged
                .remove(place)
                .ok_or_else(|| Error::incompatible("a page of its tasks is missing")),
            slot => Ok(slot.clone()),
        };
        places.iter().map(whole).collect()
    }

    /// A state with every task back in it.
    pub(super) async fn with_pages(&self, run: RunRecord) -> Result<RunRecord> {
        if run.tasks.iter().all(|slot| slot.page.is_none()) {
            return Ok(run);
        }
        let tasks = self.tasks_of(&run, &Vec::from_iter(0..run.tasks.len())).await?;
        Ok(RunRecord { tasks, paged_bytes: 0, ..run })
    }
}
