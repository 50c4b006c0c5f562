//! What users read an archive for: restoring it, and listing its commits.

use std::path::PathBuf;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{Error, ErrorKind, OnExistingData, Result};
use lockstead_sqlite::journal::WorkingCopy;

use super::{
    Archive,
    object::Damage,
    plan::Leg,
    view::{Search, View},
};
use crate::{
    replica::{
        Entry, Moment, Restored,
        moment::describe,
        restore::{Page, check_reached, roll_forward},
    },
    store::Store,
};

/// A commit, and where an archive has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArchivedCommit {
    /// Its timeline, unless the archive has only ever had one.
    pub timeline: Option<u32>,
    /// The commit.
    pub entry: Entry,
}

impl Store {
    /// Makes this embedded store what the archived one was at a moment, or at the archive's end. It
    /// is exactly that, or else this fails and the store is untouched.
    ///
    /// As in any [restore](Self::restore), every grant is dropped and tokens go on rising.
    pub async fn restore_archive(
        &self,
        archive: &Archive,
        until: Option<Moment>,
        on_existing: OnExistingData,
    ) -> Result<Restored> {
        self.restore_rebuilt(|path| archive.rebuild(until, path), None, until, on_existing).await
    }
}

impl Archive {
    /// Writes the store as it was at a moment to a new file.
    pub(super) async fn rebuild(
        &self,
        until: Option<Moment>,
        path: PathBuf,
    ) -> Result<WorkingCopy> {
        let view = self.bucket.view(Search::Thorough).await?;
        check_before_damage(&view, until)?;
        let until = until.unwrap_or(Moment::Position(view.tip.position()));
        let plan = view.catalog.resolve(until)?;

        let copy = match &plan.snapshot {
            Some(snapshot) => self.bucket.download(snapshot, path).await?,
            None => WorkingCopy::empty(path).await?,
        };
        for Leg { records, until } in plan.legs {
            // A leg's first record holds nothing that the copy lacks.
            let records = self
                .bucket
                .records(view.tip.standing.history, records.start() + 1..=*records.end());
            let pages = records.map_ok(|record| Page {
                origin: format!("the archive's object {}", record.name()),
                entries: record.entries,
            });
            if let Err(error) = roll_forward(&copy, pages, until).await {
                let position = copy.standing().await?.position;
                return Err(with_last_intact(error, position, copy.time().await?));
            }
        }
        check_reached(&copy, Some(until)).await.map(|()| copy)
    }

    /// Its commits in the order that they were archived, from the one at `since` if that is given.
    /// A damaged object ends them with an error.
    pub async fn commits(
        &self,
        since: Option<Moment>,
    ) -> Result<BoxStream<'_, Result<ArchivedCommit>>> {
        let view = self.bucket.view(Search::Thorough).await?;
        let has_several = view.catalog.timelines.iter().any(|timeline| timeline.number > 1);
        let mut spans = Vec::new();
        for timeline in &view.catalog.timelines {
            let since = match since {
                Some(Moment::InTimeline { timeline: first, .. }) if timeline.number < first => {
                    continue;
                }
                Some(Moment::InTimeline { timeline: first, .. }) if timeline.number > first => None,
                since => since,
            };
            let (mut first, last) = view.records_of(timeline).into_inner();
            if let Some(since) = since {
                let is_far_enough =
                    |tip: &super::record::Tip| !since.follows(tip.position(), tip.time);
                first = self.bucket.first_record(&view, timeline, is_far_enough).await?;
            }
            spans.push((has_several.then_some(timeline.number), since, first..=last));
        }

        let history = view.tip.standing.history;
        let commits = stream::iter(spans).flat_map(move |(timeline, since, records)| {
            let entries = self
                .bucket
                .records(history, records)
                .map_ok(|record| stream::iter(record.entries).map(Ok));
            entries
                .try_flatten()
                .try_skip_while(move |entry| {
                    std::future::ready(Ok(since.is_some_and(|since| since.follows_entry(entry))))
                })
                .map_ok(move |entry| ArchivedCommit { timeline, entry })
        });
        Ok(commits.chain(stream::iter(view.damage.map(|damage| Err(damage.into())))).boxed())
    }
}

/// Fails if the end of the log is damaged, unless `until` comes before the damage.
fn check_before_damage(view: &View, until: Option<Moment>) -> Result<()> {
    let Some(damage) = view.damage.clone() else {
        if let Some(Moment::Position(position)) = until {
            for rival in view.catalog.rivals_at(position) {
                tracing::warn!(
                    "timeline {rival} has another commit at position {position}; for that one, write {rival}:{position}"
                );
            }
        }
        return Ok(());
    };
    let position = view.tip.position();
    let is_before = |until: Moment| {
        until.precedes(position, view.tip.time) || until.position() == Some(position)
    };
    if view.catalog.timelines.is_empty() {
        Err(damage.into())
    } else if until.is_some_and(is_before) {
        tracing::warn!("{damage}, which is after the moment that is restored");
        Ok(())
    } else {
        Err(with_last_intact(Damage::into(damage), position, view.tip.time))
    }
}

fn with_last_intact(error: Error, position: u64, time: Option<std::time::SystemTime>) -> Error {
    if error.kind() != ErrorKind::Incompatible || position == 0 {
        return error;
    }
    Error::incompatible(format!(
        "{error}; the last commit before it is at {}",
        describe(position, time)
    ))
}
