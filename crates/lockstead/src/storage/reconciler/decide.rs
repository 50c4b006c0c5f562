//! From one look at the store to the ledger's new state and the steps to take. Pure.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use lockstead_core::{
    CollectionName, Error, ErrorKind, ServiceName,
    seam::{IndexState, KEY_INDEX, Step},
};

use crate::{
    context::millis,
    storage::{
        Budget, Item, Resource, State,
        ledger::{Ledger, MAX_HEALS, Need, NeedId, Pending, label},
        plan::Action,
    },
};

/// A step can lose a race, or take a moment to show. One that keeps coming back is being ignored.
const MAX_ATTEMPTS: u32 = 6;

/// Steps on one collection that are sent together.
#[derive(Clone, Debug, Default)]
pub(super) struct StepGroup {
    pub steps: Vec<Step>,
    /// The items that it works on.
    pub items: Vec<Item>,
    /// The labels of the indexes that it builds.
    pub builds: Vec<String>,
}

impl StepGroup {
    pub(super) fn collection(&self) -> Option<&CollectionName> {
        self.items.first()?.resource.collection()
    }

    fn add(&mut self, step: Step, item: &Item) {
        if let Step::CreateIndex(..) = step {
            self.builds.push(label(item));
        }
        self.steps.push(step);
        self.items.push(item.clone());
    }
}

/// What one process remembers from look to look, by label.
#[derive(Default)]
pub(super) struct BuildHistory {
    /// Each build's progress and count of heals, and since when this process has seen both so.
    observations: HashMap<String, ((u64, u32), Duration)>,
    /// How often a step has succeeded while its item stayed missing.
    pub attempts: HashMap<String, u32>,
    /// Indexes whose shared build failed, which only a build each can pin on one of them.
    pub apart: BTreeSet<String>,
}

/// One look at the store.
pub(super) struct StorageView {
    pub service: ServiceName,
    pub items: Vec<Item>,
    pub needs: Vec<Need>,
    pub budget: Budget,
    pub now: Duration,
    pub wall: Duration,
}

impl StorageView {
    fn ids<'a>(&'a self, label: &'a str) -> impl Iterator<Item = &'a NeedId> {
        self.needs.iter().filter(move |need| need.label == label).map(|need| &need.id)
    }

    pub(super) fn has_failed(&self, ledger: &Ledger, item: &Item) -> bool {
        self.ids(&label(item)).any(|id| ledger.failed.contains_key(id))
    }

    /// Records a failure that trying again would not mend, and returns its message.
    pub(super) fn fail(&self, ledger: &mut Ledger, item: &Item, error: &Error) -> String {
        let message = format!("cannot create {}: {error}", item.describe(self.service.as_str()));
        for id in self.ids(&label(item)) {
            ledger.pending.remove(id);
            ledger.failed.insert(id.clone(), (error.kind(), message.clone()));
        }
        message
    }

    /// Records why the latest attempt at some items failed for now, or that it did not.
    pub(super) fn set_back(&self, ledger: &mut Ledger, items: &[Item], error: Option<&Error>) {
        for label in items.iter().map(label) {
            for id in self.ids(&label) {
                if let Some(pending) = ledger.pending.get_mut(id) {
                    pending.setback = error.map(Error::to_string);
                }
            }
        }
    }

    /// Brings the ledger up to date. A need with no item is one that nothing has to be done for.
    pub(super) fn record(&self, ledger: &mut Ledger, client: u64) {
        let pending: HashMap<_, _> = self
            .items
            .iter()
            .filter(|item| item.is_pending())
            .map(|item| (label(item), item))
            .collect();
        for item in &self.items {
            if let Resource::Collection { collection } = &item.resource {
                match item.read_only {
                    Some(kind) => ledger.read_only.insert(collection.clone(), kind),
                    None => ledger.read_only.remove(collection),
                };
            }
        }
        for Need { id, label, source } in &self.needs {
            ledger.looked.insert(source.clone(), (millis(self.wall), client));
            let Some(item) = pending.get(label) else {
                ledger.ready.insert(id.clone());
                ledger.pending.remove(id);
                ledger.failed.remove(id);
                ledger.heals.remove(id);
                continue;
            };
            ledger.ready.remove(id);
            if !ledger.failed.contains_key(id)
                && ledger.pending.get(id).is_none_or(|earlier| earlier.done != item.done())
            {
                ledger.pending.insert(
                    id.clone(),
                    Pending {
                        done: item.done(),
                        total: item.progress().map(|so_far| so_far.total),
                        since: millis(self.wall),
                        setback: None,
                    },
                );
            }
        }
    }

    /// The labels of the builds that the server is working on or has queued.
    pub(super) fn builds(&self) -> impl Iterator<Item = String> {
        let is_building = |item: &&Item| {
            matches!(
                item.observed,
                Some(IndexState::Building(_) | IndexState::Waiting | IndexState::Erring(..))
            )
        };
        self.items.iter().filter(is_building).map(label)
    }

    /// The steps to take, in order, and the messages of what has been given up on just now.
    pub(super) fn decide(
        &self,
        ledger: &mut Ledger,
        history: &mut BuildHistory,
    ) -> (Vec<StepGroup>, Vec<String>) {
        let mut groups = Vec::<StepGroup>::new();
        let mut given_up = Vec::new();
        let mut open: BTreeMap<Option<&CollectionName>, usize> = BTreeMap::new();
        for item in &self.items {
            let label = label(item);
            if item.state != State::Missing {
                history.attempts.remove(&label);
            }
            if !item.is_pending() || self.has_failed(ledger, item) {
                history.observations.remove(&label);
                continue;
            }
            let step = match self.step(item, &label, ledger, history) {
                Ok(step) => step,
                Err(error) => {
                    given_up.push(self.fail(ledger, item, &error));
                    continue;
                }
            };
            let mut group = StepGroup::default();
            match step {
                None => {}
                Some(Step::BuildIndexes(collection, mut names)) => {
                    // The index of keys is built with the others, and is as much work as any.
                    let builds_keys = matches!(item.resource, Resource::Collection { .. });
                    names.truncate(self.budget.builds.saturating_sub(builds_keys.into()));
                    let is_named = |other: &&Item| matches!(&other.resource, Resource::Index { collection: at, name, .. } if *at == collection && names.contains(name));
                    group.builds = self.items.iter().filter(is_named).map(self::label).collect();
                    if builds_keys {
                        group.builds.push(label);
                    }
                    group.add(Step::BuildIndexes(collection, names), item);
                }
                Some(step) => {
                    // A unique index is the likeliest to fail, and must not take others with it.
                    let shares = match &step {
                        Step::CreateCollection(_) => true,
                        Step::CreateIndex(_, spec) => {
                            !spec.shape.unique && !history.apart.contains(&label)
                        }
                        _ => false,
                    };
                    let place = open.get(&item.resource.collection()).filter(|_| shares);
                    match place
                        .and_then(|place| groups.get_mut(*place))
                        .filter(|group| group.builds.len() < self.budget.builds)
                    {
                        Some(shared) => shared.add(step, item),
                        None => {
                            if shares {
                                open.insert(item.resource.collection(), groups.len());
                            }
                            group.add(step, item);
                        }
                    }
                }
            }
            if !group.steps.is_empty() {
                groups.push(group);
            }
            // Nothing else can be made before what holds it.
            if item.resource == Resource::Namespace {
                break;
            }
        }
        (groups, given_up)
    }

    /// The step for one pending item, healing included, or why there will be none.
    fn step(
        &self,
        item: &Item,
        label: &str,
        ledger: &mut Ledger,
        history: &mut BuildHistory,
    ) -> Result<Option<Step>, Error> {
        let heals =
            self.ids(label).filter_map(|id| ledger.heals.get(id)).max().copied().unwrap_or(0);
        let mut is_stuck_at = |done| {
            let state = (done, heals);
            let observation =
                history.observations.entry(label.to_owned()).or_insert((state, self.now));
            if observation.0 != state {
                *observation = (state, self.now);
            }
            self.now >= observation.1 + self.budget.stuck_after
        };
        let fault = match &item.observed {
            Some(IndexState::Failed(cause)) => Some(format!("the store gave up on it: {cause}")),
            // A build whose progress cannot be seen may be queued, or somebody else's.
            Some(IndexState::Building(Some(progress))) => {
                is_stuck_at(progress.done).then(|| "its build stopped advancing".to_owned())
            }
            Some(IndexState::Erring(cause, _)) => is_stuck_at(item.done().unwrap_or(0))
                .then(|| format!("its build keeps failing: {cause}")),
            _ => {
                history.observations.remove(label);
                None
            }
        };
        let repair = match (&item.resource, &item.action) {
            (Resource::Index { collection, name, .. }, _) if item.is_own => {
                Some(Step::DropIndex(collection.clone(), name.clone()))
            }
            (Resource::Collection { .. }, Some(Action::Step(step @ Step::CreateCollection(_)))) => {
                Some(step.clone())
            }
            (Resource::Collection { collection }, _) => {
                Some(Step::DropIndex(collection.clone(), KEY_INDEX.to_owned()))
            }
            _ => None,
        };
        match (fault, repair, &item.action) {
            (Some(fault), Some(repair), _) => {
                if heals >= MAX_HEALS {
                    return Err(Error::unavailable(format!(
                        "{fault}, and it has been started again {heals} times"
                    )));
                }
                ledger.heals.extend(self.ids(label).map(|id| (id.clone(), heals + 1)));
                Ok(Some(repair))
            }
            (Some(fault), ..) if item.state == State::Failed || item.cause.is_some() => {
                Err(Error::unavailable(format!(
                    "{fault}; Lockstead did not name it, so drop it yourself"
                )))
            }
            _ if history.attempts.get(label).is_some_and(|attempts| *attempts >= MAX_ATTEMPTS) => {
                Err(Error::new(
                    ErrorKind::Conflict,
                    "the store has an index with the same keys and other options; change or drop that",
                ))
            }
            (_, _, Some(Action::Step(step))) => Ok(Some(step.clone())),
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use lockstead_core::seam::{BuildProgress, ObservedCollection, ObservedIndex};

    use super::*;
    use crate::storage::{
        CollectionSpec, Wanted,
        ledger::needs,
        manifest::Provision,
        plan::{Actual, plan},
    };

    #[derive(Default)]
    struct Process {
        ledger: Ledger,
        history: BuildHistory,
    }

    impl Process {
        /// The steps for a declared index `a`, given one of that shape called `name`.
        fn look(&mut self, seconds: u64, name: &str, state: IndexState) -> Vec<Step> {
            let spec = CollectionSpec::new("c".parse().unwrap()).index("a", &["a"]).unwrap();
            let index = ObservedIndex::new(name.into(), Some(spec.indexes[0].shape.clone()), state);
            let mut actual = Actual::default();
            actual
                .storage
                .collections
                .insert(spec.name.clone(), ObservedCollection::keyed(vec![index]));
            self.steps(seconds, spec, &actual).concat()
        }

        fn steps(&mut self, seconds: u64, spec: CollectionSpec, actual: &Actual) -> Vec<Vec<Step>> {
            let items = plan(
                &Provision::default(),
                &[Wanted { spec: spec.clone(), declarers: Default::default() }],
                actual,
            )
            .unwrap();
            let needs = needs(&[Wanted { spec, declarers: Default::default() }], false).unwrap();
            let now = Duration::from_secs(seconds);
            let look = StorageView {
                service: "s".parse().unwrap(),
                items,
                needs,
                budget: Budget::default(),
                now,
                wall: now,
            };
            look.record(&mut self.ledger, 0);
            look.decide(&mut self.ledger, &mut self.history)
                .0
                .into_iter()
                .map(|group| group.steps)
                .collect()
        }
    }

    fn building(done: u64) -> IndexState {
        IndexState::Building(Some(BuildProgress { done, total: 1000 }))
    }

    #[test]
    fn a_stuck_build_is_started_again_a_bounded_number_of_times() {
        let mut process = Process::default();
        let drops: Vec<_> =
            (0..600).filter(|second| !process.look(*second, "a", building(7)).is_empty()).collect();
        assert_eq!(drops, [30, 61, 92]);
        assert!(
            process.ledger.failed["c (a)"]
                .1
                .contains("stopped advancing, and it has been started again 3 times")
        );

        process.look(600, "a", IndexState::Ready);
        assert!(process.ledger.failed.is_empty() && process.ledger.ready.contains("c (a)"));
    }

    #[test]
    fn a_build_that_advances_waits_or_is_not_ours_is_left_alone() {
        type AtSecond = fn(u64) -> (&'static str, IndexState);
        let states: [AtSecond; 5] = [
            |second| ("a", building(second / 29)),
            |_| ("a", IndexState::Waiting),
            |_| ("a", IndexState::Building(None)),
            |_| ("theirs", building(7)),
            |_| ("theirs", IndexState::Failed("no".into())),
        ];
        for state in states {
            let mut process = Process::default();
            assert!(
                (0..600).all(|second| process
                    .look(second, state(second).0, state(second).1)
                    .is_empty())
            );
        }
    }

    #[test]
    fn indexes_share_a_step_up_to_the_cap_and_unique_ones_go_alone() {
        let mut spec = CollectionSpec::new("c".parse().unwrap()).unique_index("u", &["u"]).unwrap();
        for field in ["a", "b", "c", "d", "e", "f"] {
            spec = spec.index(field, &[field]).unwrap();
        }
        let sizes: Vec<_> =
            Process::default().steps(0, spec, &Actual::default()).iter().map(Vec::len).collect();
        assert_eq!(sizes, [6, 1, 1]);
    }
}
