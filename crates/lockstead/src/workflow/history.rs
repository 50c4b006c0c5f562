//! Listing runs by state and by when they ended, at a cost that does not grow with their number.

use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use lockstead_core::{Error, ErrorKind, Result, seam::Record};
use serde::Serialize;

use super::{
    RunState, RunStatus, Workflows,
    engine::Engine,
    interest::LookAt,
    records::{ENDED_KEYS, Ended, RUN_FORMAT, RunRecord, parse_state_key},
    time::to_millis,
};
use crate::{
    context::{Format, decode, durable_write},
    lease::RUN_STATE_KEYS,
};

/// The most runs in a page.
pub const MAX_PAGE_RUNS: usize = 1000;

pub(super) const READS_AT_ONCE: usize = 8;

/// This record says that every ended run has one under it.
const HISTORY: &str = "workflow/history";

const ENDINGS: [RunState; 4] =
    [RunState::Succeeded, RunState::Failed, RunState::Parked, RunState::Cancelled];

/// A position starts with one of these, so that the runs that are going come first.
const GOING: char = 'a';
const ENDED: char = 'b';
const DAMAGED: char = 'c';

/// Which runs to list. The default is all.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunFilter {
    /// Only those in this state.
    pub state: Option<RunState>,
    /// Only those that ended at this time or later.
    pub ended_since: Option<SystemTime>,
    /// Only those that ended before this time.
    pub ended_before: Option<SystemTime>,
}

/// Some runs, the newest first.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunPage {
    /// The runs.
    pub runs: Vec<RunStatus>,
    /// What to ask for the next page with. The last has none.
    pub cursor: Option<String>,
}

/// Sorts the latest time first.
fn position(group: char, time: u64, live: u64) -> String {
    format!("{group}{:016x}{live:016x}", u64::MAX - time)
}

pub(super) fn history_key(run: &RunRecord, live: u64) -> String {
    format!("{HISTORY}/{}/{}", run.state(), position(ENDED, run.ended.unwrap_or_default(), live))
}

/// When a run ended, if its [key](history_key) lists it as failed or parked.
pub(super) fn time_of_failure(key: &str) -> Option<u64> {
    let mut states = [RunState::Failed, RunState::Parked].into_iter();
    let position = states.find_map(|state| key.strip_prefix(&format!("{HISTORY}/{state}/")))?;
    Some(u64::MAX - u64::from_str_radix(position.get(1..17)?, 16).ok()?)
}

/// A run that a page may show, if it is still as it was listed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub position: String,
    pub id: String,
}

impl Entry {
    fn of_listing(record: &Record) -> Option<Self> {
        let position =
            record.key.rsplit('/').next().filter(|text| text.len() == 33 && text.is_ascii())?;
        let Ended { id, .. } = decode(record).ok()?;
        Some(Self { position: position.to_owned(), id })
    }

    fn fits(&self, run: &RunStatus) -> bool {
        match run.ended_ms {
            // It may have ended since, and would not be on a later page.
            _ if self.position.starts_with(GOING) => true,
            Some(ended) => self.position[..17] == position(ENDED, ended, 0)[..17],
            None => run.state == RunState::Damaged,
        }
    }
}

impl RunFilter {
    fn takes(&self, state: RunState) -> bool {
        self.state.is_none_or(|wanted| wanted == state)
    }

    /// The positions that its runs lie strictly between.
    pub(super) fn bounds(&self, cursor: Option<&str>) -> [String; 2] {
        let just_after = |time| format!("{}~", position(ENDED, to_millis(time), u64::MAX));
        let first = match (self.ended_before, self.ended_since) {
            (Some(before), _) => just_after(before),
            (None, Some(_)) => ENDED.into(),
            (None, None) => String::new(),
        };
        [
            first.max(cursor.unwrap_or_default().to_owned()),
            self.ended_since.map_or(DAMAGED.into(), just_after),
        ]
    }
}

impl Workflows {
    /// Up to `limit` runs: those that are going, the latest to start first, and then those that have
    /// ended, the latest to end first. `cursor` is that of the page before.
    ///
    /// No list keeps the damaged runs, so asking for that state reads every run.
    pub async fn page(
        &self,
        filter: &RunFilter,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<RunPage> {
        if !(1..=MAX_PAGE_RUNS).contains(&limit) {
            return Err(Error::invalid(format!("a page has 1 to {MAX_PAGE_RUNS} runs")));
        }
        if filter.state == Some(RunState::Damaged) {
            if cursor.is_some_and(|text| !text.starts_with(DAMAGED)) {
                return Err(wrong_cursor());
            }
            let all = self.list(cursor.map(|text| &text[1..]));
            let damaged = all.try_filter(|run| std::future::ready(run.state == RunState::Damaged));
            let runs: Vec<_> = damaged.take(limit).try_collect().await?;
            return Ok(RunPage {
                cursor: runs.get(limit - 1).map(|last| format!("{DAMAGED}{}", last.id)),
                runs,
            });
        }
        let (runs, cursor) = page_of(std::slice::from_ref(self), filter, "", limit, cursor).await?;
        Ok(RunPage { runs: runs.into_iter().map(|(_, run)| run).collect(), cursor })
    }

    /// The run of an entry, if it is still as it was listed.
    pub(super) async fn listed(
        &self,
        entry: &Entry,
        filter: &RunFilter,
    ) -> Result<Option<RunStatus>> {
        match self.run(&entry.id).status().await {
            Err(removed) if removed.kind() == ErrorKind::NotFound => Ok(None),
            status => {
                status.map(|run| (entry.fits(&run) && filter.takes(run.state)).then_some(run))
            }
        }
    }
}

fn wrong_cursor() -> Error {
    Error::invalid("the cursor is not one that a page of these runs gave")
}

/// One [page](Workflows::page) of several services' runs, each with its service's place in
/// `services`, and the next cursor. It has only the runs with `text` in their ids, in any case.
pub(crate) async fn page_of(
    services: &[Workflows],
    filter: &RunFilter,
    text: &str,
    limit: usize,
    cursor: Option<&str>,
) -> Result<(Vec<(usize, RunStatus)>, Option<String>)> {
    let is_position = |text: &str| {
        text.starts_with([GOING, ENDED])
            && text.len() == 33
            && text.chars().all(|c| c.is_ascii_hexdigit())
    };
    if cursor.is_some_and(|text| !is_position(text)) {
        return Err(wrong_cursor());
    }
    let list = async |place: usize| {
        let entries =
            services[place].engine().entries(filter, text, filter.bounds(cursor), limit + 1);
        Ok::<_, Error>(Vec::from_iter(entries.await?.into_iter().map(|entry| (entry, place))))
    };
    let lists = stream::iter(Vec::from_iter((0..services.len()).map(list)));
    let mut entries: Vec<_> = lists.buffer_unordered(READS_AT_ONCE).try_concat().await?;
    entries.sort_unstable();
    let cursor = (entries.len() > limit).then(|| entries[limit - 1].0.position.clone());
    entries.truncate(limit);
    let look = async |(entry, place): (Entry, usize)| {
        Ok::<_, Error>(services[place].listed(&entry, filter).await?.map(|run| (place, run)))
    };
    let looks = stream::iter(Vec::from_iter(entries.into_iter().map(look)));
    let runs: Vec<_> = looks.buffered(READS_AT_ONCE).try_collect().await?;
    Ok((runs.into_iter().flatten().collect(), cursor))
}

impl Engine {
    /// The first `limit` entries between two positions that have `text` in their ids.
    pub(super) async fn entries(
        &self,
        filter: &RunFilter,
        text: &str,
        [after, before]: [String; 2],
        limit: usize,
    ) -> Result<Vec<Entry>> {
        let text = text.to_lowercase();
        let has_text = |id: &str| text.is_empty() || id.to_lowercase().contains(&text);
        self.complete_history().await?;
        let records = self.context.records();
        // First, since a run leaves its live record only once it is in the history.
        let ended_only = LookAt::AT_ONCE.or_earlier(RUN_FORMAT);
        let mut live = match filter.takes(RunState::Running) && !after.starts_with(ENDED) {
            true => records.between(RUN_STATE_KEYS, 128),
            false => records.search(RUN_STATE_KEYS, &ended_only, 128),
        };
        let mut entries = Vec::new();
        while let Some(record) = live.try_next().await? {
            let run = decode::<RunRecord>(&record).ok().filter(|run| filter.takes(run.state()));
            let Some((run, live)) = run.zip(parse_state_key(&record.key)) else { continue };
            let position = run
                .ended
                .map_or(position(GOING, run.created, live), |ended| position(ENDED, ended, live));
            if after < position && position < before && has_text(&run.id) {
                entries.push(Entry { position, id: run.id });
            }
        }
        let list = async |state: RunState| {
            let [first, last] =
                [&after, &before].map(|position| format!("{HISTORY}/{state}/{position}"));
            let page = if text.is_empty() { limit } else { MAX_PAGE_RUNS };
            let mut listings = records.between([&first, &last], page);
            let mut found = Vec::new();
            while found.len() < limit
                && let Some(record) = listings.try_next().await?
            {
                found.extend(Entry::of_listing(&record).filter(|entry| has_text(&entry.id)));
            }
            Ok::<_, Error>(found)
        };
        let states = ENDINGS.into_iter().filter(|state| filter.takes(*state));
        entries.extend(try_join_all(Vec::from_iter(states.map(list))).await?.into_iter().flatten());
        entries.sort_unstable();
        // One that ended between the two reads is there twice.
        let mut seen = std::collections::HashSet::new();
        entries.retain(|entry| seen.insert(entry.position[17..].to_owned()));
        entries.truncate(limit);
        Ok(entries)
    }

    /// Lists the runs that ended under format 1, unless that has been done.
    pub(super) async fn complete_history(&self) -> Result<()> {
        let records = self.context.records();
        if records.exists(HISTORY).await? {
            return Ok(());
        }
        let mut has_runs = false;
        let mut listings = records.between(ENDED_KEYS, 128);
        while let Some(record) = listings.try_next().await? {
            has_runs = true;
            let Ok(mut ended @ Ended { history: None, .. }) = decode(&record) else { continue };
            let plan = match self.plan_of(&ended.id, false).await {
                Err(error) if error.kind() == ErrorKind::Incompatible => None,
                plan => plan?.filter(|plan| plan.definition.live == ended.live),
            };
            let Some(outcome) = plan.and_then(|plan| plan.definition.outcome) else { continue };
            let key = history_key(&outcome, ended.live);
            ended.history = Some(key.clone());
            let _ = self.create_ahead(&key, &ended).await?;
            let _ = records.write(durable_write(&record.key, Some(record.version), &ended)).await?;
        }
        if has_runs {
            // A replica can do without the mark.
            let _ = records.create(HISTORY, &serde_json::json!({ "format": Format::<1> })).await;
        }
        Ok(())
    }
}
