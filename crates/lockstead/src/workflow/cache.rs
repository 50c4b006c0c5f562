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
    claim::UnstartedClaim,
    interest::Interest,
    records::{Claim, RunPlan, RunRecord, Stage},
    transition::{Answer, Overdue, RunRequest},
};
use crate::{
    context::millis,
    lease::{Heartbeats, grace},
};

/// Up to this many runs, the graph of a new one is kept for its first claim.
const PLANS_AHEAD: usize = 1024;

/// A process without workers forgets a run that it has not touched for this long.
const IDLE: Duration = Duration::from_secs(3600);

/// A live record as last seen.
#[derive(Clone)]
pub(super) struct CachedState {
    pub version: Version,
    pub live: Arc<RunRecord>,
    /// Whether this process wrote it, and so probably has the run to itself.
    pub is_own: bool,
}

pub(super) enum RunReply {
    Answer(Answer),
    Claimed(UnstartedClaim),
}

pub(super) struct QueuedRequest {
    pub request: RunRequest,
    pub reply: Option<oneshot::Sender<Result<RunReply>>>,
}

impl QueuedRequest {
    /// The type that it asks for, if it is a claim.
    pub(super) fn claimed_type(&self) -> Option<&TaskType> {
        if let RunRequest::Claim(wanted) = &self.request { Some(&wanted.kind) } else { None }
    }
}

/// One live run.
#[derive(Default)]
pub(super) struct CachedRun {
    pub view: Option<CachedState>,
    pub plan: Option<Arc<RunPlan>>,
    /// Each has a caller waiting, but for at most one `Tick` and the claims being given back.
    pub queue: Vec<QueuedRequest>,
    pub is_driven: bool,
    /// It cannot be worked on, and offers nothing until the next scan.
    pub is_dormant: bool,
    pub was_reported: bool,
    /// The deadlines of this process's own attempts, which end when their claims go.
    pub held: HashMap<u64, Arc<Deadline>>,
    /// When somebody in this process last asked about it.
    pub asked: Duration,
    /// The last scan that began before it was seen.
    scan: u64,
    changed: Duration,
    heartbeats: Heartbeats,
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
pub(super) struct RunCache {
    pub runs: HashMap<u64, CachedRun>,
    /// It keeps these runs, and those that somebody asks about.
    pub interest: Interest,
    pub scans: u64,
    offers: HashMap<TaskType, BTreeSet<Offer>>,
}

impl CachedRun {
    /// Why a claim may be taken away, if it may.
    pub(super) fn overdue(&self, claim: &Claim, now: Duration) -> Option<Overdue> {
        let first_seen = self.heartbeats.first_seen(claim.token)?;
        let expiry = self.heartbeats.expiry(claim.token, claim.beat, claim.lease());
        if claim.is_void || expiry.is_some_and(|at| now >= at) {
            return Some(if claim.is_late { Overdue::Timeout } else { Overdue::Lease });
        }
        let limit = Duration::from_millis(claim.timeout_ms?) + grace(claim.lease());
        (now >= first_seen + limit).then_some(Overdue::Timeout)
    }

    /// How long the record has been seen to stay as it is.
    pub(super) fn unchanged_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.changed)
    }

    /// Whether time or other runs may have made a change due.
    pub(super) fn needs_tick(&self, now: Duration, wall: Duration) -> bool {
        self.view.as_ref().is_some_and(|CachedState { live, .. }| {
            live.ended.is_some()
                || live.has_stale_search_fields(wall)
                || live.tasks.iter().any(|slot| slot.stage == Stage::Joining)
                || live.claims().any(|(_, claim)| self.overdue(claim, now).is_some())
        })
    }
}

impl RunCache {
    pub(super) fn run(&mut self, live: u64) -> &mut CachedRun {
        let cached = self.runs.entry(live).or_default();
        cached.scan = self.scans;
        cached
    }

    /// Notes that a definition names a live record.
    pub(super) fn keep_plan(&mut self, live: u64, plan: RunPlan) {
        let has_room = self.runs.len() < PLANS_AHEAD;
        let cached = self.run(live);
        cached.is_dormant = false;
        cached.plan = cached.plan.take().or_else(|| has_room.then(|| plan.into()));
    }

    /// Has a deadline cut short when its claim goes. False if that has happened.
    pub(super) fn hold(&mut self, live: u64, token: u64, deadline: &Arc<Deadline>) -> bool {
        let cached = self.runs.get_mut(&live).filter(|cached| {
            cached.view.is_some() && cached.heartbeats.first_seen(token).is_some()
        });
        cached.map(|cached| cached.held.insert(token, Arc::clone(deadline))).is_some()
    }

    /// When a claim's time is up, counted from its first sight here. `None` if the claim has gone.
    pub(super) fn times_out(&self, live: u64, token: u64) -> Option<Duration> {
        let cached = self.runs.get(&live)?;
        let mut claims = cached.view.as_ref()?.live.claims();
        let (_, claim) = claims.find(|(_, claim)| claim.token == token && !claim.is_void)?;
        let limit = claim.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        Some(cached.heartbeats.first_seen(token)?.saturating_add(limit))
    }

    /// The ids of the runs.
    pub(super) fn ids(&self) -> Vec<String> {
        self.runs
            .values()
            .filter_map(|cached| Some(cached.view.as_ref()?.live.id.clone()))
            .collect()
    }

    /// Takes in a sight of a record, and says whether it is news. One that looks older than the
    /// last counts only if it `is_current`, as it is after a restore.
    pub(super) fn observe(
        &mut self,
        live: u64,
        view: CachedState,
        is_current: bool,
        now: Duration,
    ) -> bool {
        // Without scans nothing says that a run has gone, so the map is cleared out when it is full.
        if !self.interest.is_following() && self.runs.len() == self.runs.capacity() {
            self.runs.retain(|_, cached| cached.is_driven || now < cached.changed + IDLE);
            self.runs.reserve(self.runs.len());
        }
        let cached = self.run(live);
        let is_known = |known: &CachedState| {
            known.version == view.version || !is_current && known.live.writes >= view.live.writes
        };
        if cached.view.as_ref().is_some_and(is_known) {
            return false;
        }
        cached
            .heartbeats
            .observe(view.live.claims().map(|(_, claim)| (claim.token, claim.beat)), now);
        cached.held.retain(|token, deadline| {
            let is_held =
                view.live.claims().any(|(_, claim)| claim.token == *token && !claim.is_void);
            if !is_held {
                deadline.cut_short();
            }
            is_held
        });
        cached.view = Some(view);
        cached.changed = now;
        true
    }

    /// Lists a run's ready tasks afresh, but for those that queued claims are about to take. Says
    /// whether it has any.
    pub(super) fn reoffer(&mut self, live: u64, wall: Duration) -> bool {
        let Some(cached) = self.runs.get_mut(&live) else { return false };
        for (kind, offer) in cached.offers.drain(..) {
            if self.offers.get_mut(&kind).is_some_and(|set| set.remove(&offer) && set.is_empty()) {
                self.offers.remove(&kind);
            }
        }
        let Some(view) =
            cached.view.as_ref().filter(|_| self.interest.is_following() && !cached.is_dormant)
        else {
            return false;
        };
        let mut claimed_type: Vec<_> =
            cached.queue.iter().filter_map(QueuedRequest::claimed_type).collect();
        for (place, slot) in view.live.tasks.iter().enumerate() {
            if let Stage::Ready { kind, priority, due } = &slot.stage {
                if let Some(claim) =
                    claimed_type.iter().position(|claimed_type| *claimed_type == kind)
                {
                    claimed_type.swap_remove(claim);
                    continue;
                }
                let due = if *due > millis(wall) { *due } else { 0 };
                let priority = Reverse(*priority);
                let created = view.live.created;
                let offer = Offer { priority, due, created, live, place };
                self.offers.entry(kind.clone()).or_default().insert(offer);
                cached.offers.push((kind.clone(), offer));
            }
        }
        !cached.offers.is_empty()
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

    /// How long it is until the first delayed task is due.
    pub(super) fn next_due_in(&self, kind: &TaskType, wall: Duration) -> Option<Duration> {
        let soonest = self.heads(kind).map(|head| head.due).min()?;
        Some(Duration::from_millis(soonest.saturating_sub(millis(wall))))
    }

    /// The run with the best task that is due, which no other local worker is then sent to.
    pub(super) fn take(&mut self, kind: &TaskType, wall: Duration) -> Option<u64> {
        let best = self.heads(kind).find(|head| head.due <= millis(wall))?;
        if self.offers.get_mut(kind).is_some_and(|set| set.remove(&best) && set.is_empty()) {
            self.offers.remove(kind);
        }
        Some(best.live)
    }

    /// Forgets a run whose live record has gone, and returns its id.
    pub(super) fn clear(&mut self, live: u64) -> Option<String> {
        let cached = self.runs.get_mut(&live)?;
        cached.was_reported = false;
        cached.held.drain().for_each(|(_, deadline)| deadline.cut_short());
        let view = cached.view.take();
        let is_driven = cached.is_driven;
        self.reoffer(live, Duration::ZERO);
        if !is_driven {
            self.runs.remove(&live);
        }
        view.map(|view| view.live.id.clone())
    }

    /// After a scan, forgets the runs that it rightly did not find, and returns those that it should have.
    pub(super) fn missed_by(&mut self, scan: u64, now: Duration, wall: Duration) -> Vec<u64> {
        let mut missed = Vec::new();
        let mut unwanted = Vec::new();
        for (live, cached) in self.runs.iter().filter(|(_, cached)| cached.scan < scan) {
            match &cached.view {
                Some(view) if cached.held.is_empty() && !self.interest.covers(&view.live, wall) => {
                    // Whoever waits for it or renews a claim through this process will ask again.
                    let kept_for = view.live.claims().map(|(_, claim)| 2 * claim.lease()).max();
                    if !cached.is_driven && now >= cached.asked + kept_for.unwrap_or_default() {
                        unwanted.push(*live);
                    }
                }
                _ => missed.push(*live),
            }
        }
        for live in unwanted {
            self.clear(live);
        }
        missed
    }
}
