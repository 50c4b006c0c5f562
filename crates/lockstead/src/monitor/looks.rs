//! When a monitor looks at real storage. On a server that takes management calls, so a polled monitor
//! does it in the background, in turns, and with a small share of the budget.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use lockstead_core::Error;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Monitor,
    gather::{Pace, Watched},
};
use crate::storage::{Resource, ResourceStatus};

/// The shortest pause between looks at the store's own environment, and at another.
const OWN_PERIOD: Duration = Duration::from_secs(10);
const OTHER_PERIOD: Duration = Duration::from_secs(5 * 60);

/// The shortest pause before a look at storage that the storage manager says has changed.
const CHANGE_PERIOD: Duration = Duration::from_secs(2);

/// Each kind of routine look takes at most one in this many of the budget's calls.
const BUDGET_SHARE: u32 = 10;

/// How long a survey waits for the looks that it has started.
const WAIT: Duration = Duration::from_secs(1);

/// How long one look may take, with its wait for the turn.
const LOOK_LIMIT: Duration = Duration::from_secs(120);

/// The last look at one service's storage.
pub(super) struct Look {
    at: Duration,
    /// What the storage manager had recorded before it.
    recorded: Vec<ResourceStatus>,
    has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// There is no look, or none that says anything about now.
    Unknown,
    Due,
    Fresh,
}

fn urgency(age: Duration, has_changed: bool, cost: Duration, period: Duration) -> Urgency {
    if age > 3 * period + LOOK_LIMIT {
        Urgency::Unknown
    } else if age >= period || has_changed && age >= CHANGE_PERIOD.max(2 * cost) {
        Urgency::Due
    } else {
        Urgency::Fresh
    }
}

impl Watched {
    fn recorded(&self) -> Vec<ResourceStatus> {
        let found = self.found.lock();
        found.report.value.as_ref().map(|report| report.resources.clone()).unwrap_or_default()
    }

    /// About how much of the budget's time a look takes: a call for each collection, and two more.
    fn cost(&self) -> Duration {
        let found = self.found.lock();
        let is_collection = |resource: &Resource| matches!(resource, Resource::Collection { .. });
        let calls =
            2 + found.storage.items().iter().filter(|item| is_collection(&item.resource)).count();
        let rate = self.service.storage().cluster.budget.calls_per_second.max(1);
        Duration::from_secs_f64(calls as f64 / rate as f64)
    }

    fn is_costly(&self) -> bool {
        self.service.storage().backend().known_capabilities().has_management_api
    }
}

impl Monitor {
    /// Brings the looks up to date, as far as the pace allows. Says how long it waited for others.
    pub(super) async fn look_at_storage(&self, watched: &[Arc<Watched>], pace: Pace) -> Duration {
        let answering = watched.iter().filter(|one| one.found.lock().report.error.is_none());
        let (later, now): (Vec<_>, Vec<_>) =
            answering.cloned().partition(|one| pace == Pace::Polled && one.is_costly());
        for one in now {
            let items = pace.within(LOOK_LIMIT, one.service.status()).await;
            one.found.lock().storage.update(items, self.wall_ms());
        }

        let due = self.due(later);
        if due.is_empty() || self.0.is_looking.swap(true, Ordering::AcqRel) {
            return Duration::ZERO;
        }
        let (done, all_done) = oneshot::channel::<()>();
        let monitor = self.clone();
        self.spawn("look at storage", async move {
            for one in due {
                monitor.look_in_turn(&one).await;
            }
            monitor.0.is_looking.store(false, Ordering::Release);
            drop(done);
        });
        let began = Instant::now();
        let _ = tokio::time::timeout(WAIT, all_done).await;
        began.elapsed()
    }

    /// Those that need a look, the most urgent first. It marks those whose last look says nothing.
    fn due(&self, watched: Vec<Arc<Watched>>) -> Vec<Arc<Watched>> {
        let now = self.0.store.clock().now();
        let (own, others): (Vec<_>, Vec<_>) = watched
            .into_iter()
            .partition(|one| one.service.environment() == self.0.store.environment());
        let mut due = Vec::new();
        for (group, shortest) in [(own, OWN_PERIOD), (others, OTHER_PERIOD)] {
            let cost: Duration = group.iter().map(|one| one.cost()).sum();
            let period = shortest.max(BUDGET_SHARE * cost);
            for one in group {
                let urgency = one.look.lock().as_ref().map_or(Urgency::Unknown, |look| {
                    let has_changed = look.has_failed || look.recorded != one.recorded();
                    urgency(now.saturating_sub(look.at), has_changed, one.cost(), period)
                });
                if urgency == Urgency::Unknown {
                    let waiting = Error::unavailable("a look at it is under way");
                    one.found.lock().storage.error.get_or_insert(waiting);
                }
                due.extend((urgency != Urgency::Fresh).then_some((urgency, one)));
            }
        }
        due.sort_by_key(|(urgency, _)| *urgency);
        due.into_iter().map(|(_, one)| one).collect()
    }

    async fn look_in_turn(&self, watched: &Watched) {
        let service = &watched.service;
        let recorded = watched.recorded();
        let look = service.storage().reconciler.look_in_turn(service.status());
        let items = Pace::Polled.within(LOOK_LIMIT, Box::pin(look)).await;
        let at = self.0.store.clock().now();
        *watched.look.lock() = Some(Look { at, recorded, has_failed: items.is_err() });
        watched.found.lock().storage.update(items, self.wall_ms());
    }
}

#[cfg(test)]
mod tests {
    use super::{Urgency::*, *};

    #[test]
    fn a_change_brings_a_look_forward_as_far_as_its_cost_allows() {
        let seconds = Duration::from_secs;
        for (age, has_changed, cost, expected) in [
            (59, false, 1, Fresh),
            (60, false, 1, Due),
            (1, true, 1, Fresh),
            (2, true, 1, Due),
            (9, true, 5, Fresh),
            (301, false, 1, Unknown),
        ] {
            assert_eq!(urgency(seconds(age), has_changed, seconds(cost), seconds(60)), expected);
        }
    }
}
