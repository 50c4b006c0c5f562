//! Finding the runs that need somebody, without reading those that do not.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Error, Result, seam::ValueFilter};
use parking_lot::Mutex;

use super::{
    RunFilter, RunState, RunStatus, Workflows,
    history::{Entry, READS_AT_ONCE},
    interest::LookAt,
    records::{RUN_FORMAT, RunRecord, Stage},
    transition::shortened,
};
use crate::{
    context::{decode, millis},
    lease::RUN_STATE_KEYS,
};

/// How many runs of a service each search names.
const MAX_NAMED: usize = 1000;

/// How many of the runs that have work are asked whether workers come. Their keys are random.
const SAMPLE: usize = 200;

/// How long a run may have a ready task and none running.
const MAX_UNCLAIMED: Duration = Duration::from_secs(10 * 60);

/// A live worker takes over a dead one's task within about this long of the lease's end.
const TAKEOVER: Duration = Duration::from_secs(10);

/// How long an ended run is taken to be as it was read. A crash in a retry can leave its listing.
const ENDINGS_FRESH_FOR: Duration = Duration::from_secs(5 * 60);

/// What is wrong with a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Failed,
    Parked,
    Damaged,
    /// Its worker stopped renewing, and no other has taken over.
    WorkerLost,
    /// No worker takes its task of this type. It stands for all such runs.
    Unclaimed(String),
    /// More runs have ended in this state than are named.
    More(RunState),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RunTrouble {
    pub id: Option<String>,
    pub fault: Fault,
    pub since_ms: Option<u64>,
    pub cause: Option<String>,
}

/// The ended runs that have been read, by position, each with the time of that.
#[derive(Default)]
pub(crate) struct KnownEndings(Mutex<HashMap<String, (Duration, Option<RunTrouble>)>>);

impl Workflows {
    /// Every run that has failed, is parked or is stuck.
    pub(crate) async fn troubles(&self, known: &KnownEndings) -> Result<Vec<RunTrouble>> {
        let (mut ended, going) = tokio::try_join!(self.ended_badly(known), self.stuck())?;
        ended.extend(going);
        Ok(ended)
    }

    async fn ended_badly(&self, known: &KnownEndings) -> Result<Vec<RunTrouble>> {
        let mut troubles = Vec::new();
        let mut entries = Vec::new();
        for state in [RunState::Failed, RunState::Parked] {
            let filter = RunFilter { state: Some(state), ..RunFilter::default() };
            let listed =
                self.engine().entries(&filter, "", filter.bounds(None), MAX_NAMED + 1).await?;
            if listed.len() > MAX_NAMED {
                let fault = Fault::More(state);
                troubles.push(RunTrouble { id: None, fault, since_ms: None, cause: None });
            }
            entries.extend(listed.into_iter().take(MAX_NAMED));
        }

        let now = self.engine().now();
        let positions: HashSet<_> = entries.iter().map(|entry| entry.position.clone()).collect();
        known.0.lock().retain(|position, (read, _)| {
            positions.contains(position) && now < *read + ENDINGS_FRESH_FOR
        });
        let look = async |entry: Entry| {
            if let Some((_, trouble)) = known.0.lock().get(&entry.position) {
                return Ok::<_, Error>(trouble.clone());
            }
            let run = self.listed(&entry, &RunFilter::default()).await?;
            let trouble = run.as_ref().and_then(of_ended);
            known.0.lock().insert(entry.position, (now, trouble.clone()));
            Ok(trouble)
        };
        let looks = stream::iter(Vec::from_iter(entries.into_iter().map(look)));
        let found: Vec<_> = looks.buffered(READS_AT_ONCE).try_collect().await?;
        troubles.extend(found.into_iter().flatten());
        Ok(troubles)
    }

    async fn stuck(&self) -> Result<Vec<RunTrouble>> {
        let records = self.engine().context.records();
        let now = millis(self.engine().wall());
        let overdue_or_parked =
            ValueFilter { words: vec!["parked".into()], ..LookAt(now).or_earlier(RUN_FORMAT) };
        let with_work = ValueFilter { below: String::new(), words: vec!["tags".into()] };
        let mut live = records
            .search(RUN_STATE_KEYS, &overdue_or_parked, SAMPLE)
            .take(MAX_NAMED)
            .chain(records.search(RUN_STATE_KEYS, &with_work, SAMPLE).take(SAMPLE));

        let mut seen = HashSet::new();
        let mut troubles = Vec::new();
        let mut unclaimed = BTreeMap::<String, RunTrouble>::new();
        while let Some(record) = live.try_next().await? {
            if !seen.insert(record.key.clone()) {
                continue;
            }
            let trouble = match decode(&record) {
                Ok(run) => of_going(&run, now),
                Err(error) => {
                    let cause = Some(error.to_string());
                    Some(RunTrouble { id: None, fault: Fault::Damaged, since_ms: None, cause })
                }
            };
            let Some(trouble) = trouble else { continue };
            match &trouble.fault {
                Fault::Unclaimed(kind) => {
                    if unclaimed.get(kind).is_none_or(|oldest| trouble.since_ms < oldest.since_ms) {
                        unclaimed.insert(kind.clone(), trouble);
                    }
                }
                _ => troubles.push(trouble),
            }
        }
        troubles.extend(unclaimed.into_values());
        Ok(troubles)
    }
}

fn of_ended(run: &RunStatus) -> Option<RunTrouble> {
    let fault = match run.state {
        RunState::Failed => Fault::Failed,
        RunState::Parked => Fault::Parked,
        RunState::Damaged => Fault::Damaged,
        _ => return None,
    };
    let blame = run.culprit().map(|task| {
        format!("{}: {}", task.id, shortened(task.error.as_deref().unwrap_or("it gave no error")))
    });
    let cause = blame.or(run.damage.clone());
    Some(RunTrouble { id: Some(run.id.clone()), fault, since_ms: run.ended_ms, cause })
}

fn of_going(run: &RunRecord, now: u64) -> Option<RunTrouble> {
    let trouble = |fault, since_ms, cause| {
        Some(RunTrouble { id: Some(run.id.clone()), fault, since_ms: Some(since_ms), cause })
    };
    if run.ended.is_some() {
        return None;
    }
    let ends = run.tasks.iter().filter_map(|slot| Some(slot.started? + slot.took?));
    // A token is about the time of its claim, in microseconds.
    let last_active = ends.chain([run.created, run.last_token / 1000]).max()?;
    if let Some(parked) = run.tasks.iter().find(|slot| slot.stage == Stage::Parked) {
        let since =
            parked.started.zip(parked.took).map_or(last_active, |(start, took)| start + took);
        return trouble(Fault::Parked, since, parked.error.clone());
    }
    if let Some((_, claim)) = run.claims().next() {
        // Each write sets `look_at` to the end of a lease. Format 1 has none.
        let is_lost = run.look_at != LookAt::AT_ONCE && run.look_at.0 + millis(TAKEOVER) < now;
        let cause = Some(format!("it was {}", claim.worker));
        return trouble(Fault::WorkerLost, run.look_at.0, cause).filter(|_| is_lost);
    }
    let ready = run.tasks.iter().filter_map(|slot| match &slot.stage {
        Stage::Ready { kind, due, .. } => Some((last_active.max(*due), &kind.0)),
        _ => None,
    });
    let (since, kind) = ready.min().filter(|(since, _)| since + millis(MAX_UNCLAIMED) < now)?;
    trouble(Fault::Unclaimed(kind.clone()), since, None)
}
