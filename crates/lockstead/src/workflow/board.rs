//! What one process knows of a service's live runs, and which of their tasks it may claim. No I/O.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use lockstead_core::{Result, seam::Version, time::Deadline};
use tokio::sync::oneshot;

use super::{
    TaskType,
    claim::Grant,
    records::{Claim, Live, Plan, Stage},
    transition::{Answer, Request},
};
use crate::{lock::grace, stored::millis};

/// Up to this many runs, the graph of a new one is kept for its first claim.
const PLANS_AHEAD: usize = 1024;

/// A process without workers forgets a run that it has not touched for this long.
const IDLE: Duration = Duration::from_secs(3600);

/// A live record as last seen.
#[derive(Clone)]
pub(super) struct View {
    pub version: Version,
    pub live: Arc<Live>,
    /// Whether this process wrote it, and so probably has the run to itself.
    pub is_own: bool,
}

pub(super) enum Reply {
    Answer(Answer),
    Grant(Grant),
}

pub(super) struct Pending {
    pub request: Request,
    pub reply: Option<oneshot::Sender<Result<Reply>>>,
}

impl Pending {
    /// The type that it asks for, if it is a claim.
    pub(super) fn wished(&self) -> Option<&TaskType> {
        if let Request::Claim(wish) = &self.request { Some(&wish.kind) } else { None }
    }
}

/// When a claim was first seen, and first seen with its present beat, on this process's clock.
struct Sighting {
    beat: u64,
    since: Duration,
    first: Duration,
}

/// One live run.
#[derive(Default)]
pub(super) struct Cell {
    pub view: Option<View>,
    pub plan: Option<Arc<Plan>>,
    /// Each has a caller waiting, but for at most one `Tend` and the claims being given back.
    pub queue: Vec<Pending>,
    pub is_driven: bool,
    /// It cannot be worked on, and offers nothing until the next scan.
    pub is_dormant: bool,
    pub was_reported: bool,
    /// The deadlines of this process's own attempts, which end when their claims go.
    pub held: HashMap<u64, Arc<Deadline>>,
    /// The last scan that began before it was seen.
    scan: u64,
    changed: Duration,
    sightings: HashMap<u64, Sighting>,
    offers: Vec<(TaskType, Offer)>,
}

/// A ready task. The least is the best: by priority, then those that were never delayed, then the
/// oldest run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    priority: Reverse<i32>,
    /// 0 once it is due.
    due: u64,
    created: u64,
    live: u64,
    place: usize,
}

#[derive(Default)]
pub(super) struct Board {
    pub cells: HashMap<u64, Cell>,
    /// Whether it keeps every live run, as a worker needs, or only those that somebody asks about.
    pub is_mirror: bool,
    pub scans: u64,
    offers: HashMap<TaskType, BTreeSet<Offer>>,
}

impl Cell {
    /// Whether a claim may be taken away, and if so, whether for its timeout.
    pub(super) fn overdue(&self, claim: &Claim, now: Duration) -> Option<bool> {
        let sighting = self.sightings.get(&claim.token)?;
        let limit =
            claim.timeout_ms.map(|limit| Duration::from_millis(limit) + grace(claim.lease()));
        if claim.is_void || sighting.beat == claim.beat && now >= sighting.since + claim.lease() {
            Some(claim.is_late)
        } else {
            limit.is_some_and(|limit| now >= sighting.first + limit).then_some(true)
        }
    }

    /// Whether time or other runs may have made a change due.
    pub(super) fn needs_tending(&self, now: Duration) -> bool {
        self.view.as_ref().is_some_and(|View { live, .. }| {
            live.ended.is_some()
                || live.tasks.iter().any(|slot| slot.stage == Stage::Joining)
                || live.claims().any(|(_, claim)| self.overdue(claim, now).is_some())
        })
    }
}

impl Board {
    pub(super) fn cell(&mut self, live: u64) -> &mut Cell {
        let cell = self.cells.entry(live).or_default();
        cell.scan = self.scans;
        cell
    }

    /// Notes that a definition names a live record.
    pub(super) fn keep_plan(&mut self, live: u64, plan: Plan) {
        let has_room = self.cells.len() < PLANS_AHEAD;
        let cell = self.cell(live);
        cell.is_dormant = false;
        cell.plan = cell.plan.take().or_else(|| has_room.then(|| plan.into()));
    }

    /// Has a deadline cut short when its claim goes. False if that has happened.
    pub(super) fn hold(&mut self, live: u64, token: u64, deadline: &Arc<Deadline>) -> bool {
        let cell = self
            .cells
            .get_mut(&live)
            .filter(|cell| cell.view.is_some() && cell.sightings.contains_key(&token));
        cell.map(|cell| cell.held.insert(token, Arc::clone(deadline))).is_some()
    }

    /// When a claim's time is up, counted from its first sight here. `None` if the claim has gone.
    pub(super) fn times_out(&self, live: u64, token: u64) -> Option<Duration> {
        let cell = self.cells.get(&live)?;
        let mut claims = cell.view.as_ref()?.live.claims();
        let (_, claim) = claims.find(|(_, claim)| claim.token == token && !claim.is_void)?;
        let limit = claim.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        Some(cell.sightings.get(&token)?.first.saturating_add(limit))
    }

    /// The ids of the runs.
    pub(super) fn ids(&self) -> Vec<String> {
        self.cells.values().filter_map(|cell| Some(cell.view.as_ref()?.live.id.clone())).collect()
    }

    /// Takes in a sight of a record, and says whether it is news. One that looks older than the
    /// last counts only if it `is_current`, as it is after a restore.
    pub(super) fn observe(
        &mut self,
        live: u64,
        view: View,
        is_current: bool,
        now: Duration,
    ) -> bool {
        // Without scans nothing says that a run has gone, so the map is cleared out when it is full.
        if !self.is_mirror && self.cells.len() == self.cells.capacity() {
            self.cells.retain(|_, cell| cell.is_driven || now < cell.changed + IDLE);
            self.cells.reserve(self.cells.len());
        }
        let cell = self.cell(live);
        let is_known = |known: &View| {
            known.version == view.version || !is_current && known.live.writes >= view.live.writes
        };
        if cell.view.as_ref().is_some_and(is_known) {
            return false;
        }
        let mut earlier = std::mem::take(&mut cell.sightings);
        for (_, &Claim { token, beat, .. }) in view.live.claims() {
            let sighting = match earlier.remove(&token) {
                Some(same) if same.beat == beat => same,
                other => Sighting { beat, since: now, first: other.map_or(now, |o| o.first) },
            };
            cell.sightings.insert(token, sighting);
        }
        cell.held.retain(|token, deadline| {
            let is_held =
                view.live.claims().any(|(_, claim)| claim.token == *token && !claim.is_void);
            if !is_held {
                deadline.cut_short();
            }
            is_held
        });
        (cell.view, cell.changed) = (Some(view), now);
        true
    }

    /// Lists a run's ready tasks afresh, but for those that queued claims are about to take. Says
    /// whether it has any.
    pub(super) fn reoffer(&mut self, live: u64, wall: Duration) -> bool {
        let Some(cell) = self.cells.get_mut(&live) else { return false };
        for (kind, offer) in cell.offers.drain(..) {
            if self.offers.get_mut(&kind).is_some_and(|set| set.remove(&offer) && set.is_empty()) {
                self.offers.remove(&kind);
            }
        }
        let Some(view) = cell.view.as_ref().filter(|_| self.is_mirror && !cell.is_dormant) else {
            return false;
        };
        let mut wished: Vec<_> = cell.queue.iter().filter_map(Pending::wished).collect();
        for (place, slot) in view.live.tasks.iter().enumerate() {
            if let Stage::Ready { kind, priority, due } = &slot.stage {
                if let Some(claim) = wished.iter().position(|wished| *wished == kind) {
                    wished.swap_remove(claim);
                    continue;
                }
                let due = if *due > millis(wall) { *due } else { 0 };
                let (priority, created) = (Reverse(*priority), view.live.created);
                let offer = Offer { priority, due, created, live, place };
                self.offers.entry(kind.clone()).or_default().insert(offer);
                cell.offers.push((kind.clone(), offer));
            }
        }
        !cell.offers.is_empty()
    }

    /// The first offer of each priority, the highest first.
    fn heads(&self, kind: &TaskType) -> impl Iterator<Item = Offer> {
        let offers = self.offers.get(kind);
        std::iter::successors(offers.and_then(BTreeSet::first), move |head| {
            let last = Offer {
                due: u64::MAX,
                created: u64::MAX,
                live: u64::MAX,
                place: usize::MAX,
                ..**head
            };
            offers?.range(last..).next()
        })
        .copied()
    }

    /// The priority of the best task that is due.
    pub(super) fn best_priority(&self, kind: &TaskType, wall: Duration) -> Option<i32> {
        self.heads(kind).find(|head| head.due <= millis(wall)).map(|head| head.priority.0)
    }

    /// The run with the best task that is due, which no other local claimant is then sent to. If
    /// there is none, how long it is until a delayed one is due.
    pub(super) fn take(
        &mut self,
        kind: &TaskType,
        wall: Duration,
    ) -> Result<u64, Option<Duration>> {
        let Some(best) = self.heads(kind).find(|head| head.due <= millis(wall)) else {
            let soonest = self.heads(kind).map(|head| head.due).min();
            return Err(soonest.map(|due| Duration::from_millis(due - millis(wall))));
        };
        if self.offers.get_mut(kind).is_some_and(|set| set.remove(&best) && set.is_empty()) {
            self.offers.remove(kind);
        }
        Ok(best.live)
    }

    /// Forgets a run whose live record has gone, and returns its id.
    pub(super) fn clear(&mut self, live: u64) -> Option<String> {
        let cell = self.cells.get_mut(&live)?;
        cell.was_reported = false;
        cell.held.drain().for_each(|(_, deadline)| deadline.cut_short());
        let (view, is_driven) = (cell.view.take(), cell.is_driven);
        self.reoffer(live, Duration::ZERO);
        if !is_driven {
            self.cells.remove(&live);
        }
        view.map(|view| view.live.id.clone())
    }

    /// The runs that have not been seen since before a scan began.
    pub(super) fn unseen_since(&self, scan: u64) -> Vec<u64> {
        self.cells.iter().filter(|(_, cell)| cell.scan < scan).map(|(live, _)| *live).collect()
    }
}
