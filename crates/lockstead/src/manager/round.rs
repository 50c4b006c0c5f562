//! What a keeper does in its turn: look, decide, act, and again while that gets somewhere.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use lockstead_core::{
    CollectionName, Error, ErrorKind, Result,
    seam::{Durability, NamespaceState, Password, RecordWrite, Step},
};
use tokio::task::JoinHandle;

use super::{
    Keeper, Ledger, Wanted,
    decide::{Look, Memory, Task},
    ledger::{Need, label, needs},
    turn::{Builds, Control},
};
use crate::schema::{Action, Item, Resource, State};

/// A step that the server has been working on for this long goes on after the turn.
const STEP_PATIENCE: Duration = Duration::from_millis(500);

/// Enough for a namespace, a collection, its indexes and their build, with a look after each.
const MAX_LOOKS: usize = 6;

/// Processes that find no control namespace at the same moment spread out over the time that the
/// budget allows for this many calls.
const JITTER_CALLS: f64 = 5.0;

/// A keeper's work between turns.
#[derive(Default)]
pub(super) struct Work {
    memory: Memory,
    running: Vec<Running>,
}

impl Work {
    /// Starts afresh on whatever has failed.
    pub(super) fn forgive(&mut self) {
        self.memory = Memory::default();
    }
}

struct Running(Task, JoinHandle<Result<()>>);

impl Drop for Running {
    fn drop(&mut self) {
        self.1.abort();
    }
}

/// Why a round is run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// Something is needed and not ready.
    Need,
    /// Everything was ready, and may no longer be.
    Check,
    /// Somebody has asked: try failures again, make public views as declared, and see to the user.
    Apply,
}

/// How a round left things.
#[derive(Default)]
pub(super) struct Outcome {
    /// The last look at each collection that was looked at.
    pub items: Vec<Item>,
    pub created: Vec<Item>,
    /// The public views that were declared elsewhere, and stay although the declaration has none.
    pub kept_views: Vec<Item>,
    /// The messages of the failures that this round recorded.
    pub given_up: Vec<String>,
    /// The collections that this store or these credentials cannot provide.
    pub refused: BTreeMap<CollectionName, Error>,
}

fn password(variable: &str) -> Result<Password> {
    let secret = std::env::var(variable).ok().filter(|secret| !secret.is_empty());
    secret.map(Password::new).ok_or_else(|| {
        Error::invalid(format!("set {variable} to the password of the service's database user"))
    })
}

impl Keeper {
    /// Refuses, before anything is created, what the store cannot do: all of it if somebody has
    /// asked, and otherwise the collections concerned.
    async fn vet(
        &self,
        items: &[Item],
        occasion: Occasion,
    ) -> Result<BTreeMap<CollectionName, Error>> {
        for item in items {
            if let Some(Action::GrantUser(variable)) = &item.action {
                password(variable)?;
            }
        }
        let refusal = match self.check(items.iter()).await {
            Err(error) if !error.is_transient() && occasion != Occasion::Apply => error,
            other => return other.map(|()| BTreeMap::new()),
        };
        let mut refused = BTreeMap::new();
        for source in
            BTreeSet::from_iter(items.iter().filter_map(|item| item.resource.collection()))
        {
            if let Err(error) = self
                .check(
                    items
                        .iter()
                        .filter(|item| item.resource.collection().is_none_or(|own| own == source)),
                )
                .await
            {
                refused.insert(source.clone(), error);
            }
        }
        if refused.is_empty() { Err(refusal) } else { Ok(refused) }
    }

    /// Creates the control namespace, which has to happen outside any turn. The step is idempotent.
    pub(super) async fn prepare_control(
        &self,
        control: &Control,
        wanted: &[Wanted],
        occasion: Occasion,
    ) -> Result<BTreeMap<CollectionName, Error>> {
        let spread = JITTER_CALLS / self.cluster.budget.calls_per_second.max(1) as f64;
        tokio::time::sleep(Duration::from_secs_f64(spread * rand::random::<f64>())).await;
        if !self.cluster.control(&self.namespace).await?.is_unprepared {
            return Ok(BTreeMap::new());
        }
        let refused = self
            .vet(&self.survey(wanted, true, occasion == Occasion::Apply).await?.0, occasion)
            .await?;
        if refused.is_empty() {
            let is_own = control.namespace.service == self.namespace.service;
            let step = Step::CreateNamespace(if is_own {
                self.provision.settings
            } else {
                Default::default()
            });
            self.cluster.backend.connected().await?.apply(&control.namespace, &step).await?;
        }
        Ok(refused)
    }

    pub(super) async fn round(
        &self,
        wanted: &[Wanted],
        occasion: Occasion,
        builds: &mut Builds,
    ) -> Result<Outcome> {
        let mut work = self.work.lock().await;
        let (version, mut ledger) = self.read_ledger().await?;
        let before = ledger.clone();
        let (mut outcome, mut can_record) = (Outcome::default(), version.is_some());
        let looked = self
            .look_and_act(
                (wanted, occasion),
                builds,
                &mut work,
                (&mut ledger, &mut can_record),
                &mut outcome,
            )
            .await;
        if can_record && ledger != before {
            self.write_ledger(version, ledger).await?;
            if version.is_none() || occasion == Occasion::Apply {
                self.presence.register().await;
            }
        }
        looked.map(|()| outcome)
    }

    async fn look_and_act(
        &self,
        (wanted, occasion): (&[Wanted], Occasion),
        builds: &mut Builds,
        work: &mut Work,
        (ledger, can_record): (&mut Ledger, &mut bool),
        outcome: &mut Outcome,
    ) -> Result<()> {
        let (mut wanted, mut taken) = (wanted.to_vec(), Vec::<Vec<Step>>::new());
        for number in 0..MAX_LOOKS {
            if number > 0 || occasion == Occasion::Need {
                let all = needs(&wanted, false)?;
                let open: BTreeSet<_> = ledger.open(&all).map(|need| &need.source).collect();
                wanted.retain(|one| {
                    open.contains(&one.spec.source)
                        && !outcome.refused.contains_key(&one.spec.source)
                });
            }
            let wants_user = occasion == Occasion::Apply && self.provision.password_env.is_some();
            if wanted.is_empty() && !wants_user {
                break;
            }
            // Collected first, so that the look shows what they did.
            let finished: Vec<_> =
                work.running.extract_if(.., |running| running.1.is_finished()).collect();
            let (mut items, observed) = self.survey(&wanted, true, wants_user).await?;
            let needs = needs(&wanted, observed.narrows_indexes)?;
            *can_record |= observed.namespace == NamespaceState::Ready;
            if occasion == Occasion::Apply && number == 0 {
                outcome.kept_views =
                    items.iter().filter(|item| is_kept_view(item)).cloned().collect();
            }
            items.retain(|item| {
                item.state != State::Undeclared
                    && (occasion == Occasion::Apply || !is_superseded(item, &needs, ledger))
            });
            let (clock, budget) = (&self.cluster.locks.clock, &self.cluster.budget);
            let look = Look {
                service: self.name.as_str(),
                items: &items,
                needs: &needs,
                budget,
                now: clock.now(),
                wall: clock.wall(),
            };

            for mut running in finished {
                let result = (&mut running.1)
                    .await
                    .unwrap_or_else(|e| Err(Error::unavailable(e.to_string())));
                self.conclude(&running.0, result, &look, (ledger, &mut work.memory), outcome)?;
            }
            look.record(ledger, self.client());
            // A build can be ready before its call returns, and then no later round would free it.
            let pending: BTreeSet<_> =
                items.iter().filter(|item| item.is_pending()).map(label).collect();
            let started = work.running.iter().flat_map(|running| running.0.builds.clone());
            let in_flight: BTreeSet<_> =
                look.builds().chain(started.filter(|build| pending.contains(build))).collect();
            needs.iter().for_each(|need| {
                builds.set(&self.namespace, &need.label, in_flight.contains(&need.label))
            });
            if number == 0 {
                outcome.refused = self.vet(&items, occasion).await?;
            }

            let (tasks, given_up) = look.tasks(ledger, &mut work.memory);
            outcome.given_up.extend(given_up);
            let mut has_acted = false;
            let mut held_up: BTreeSet<_> = outcome.refused.keys().cloned().map(Some).collect();
            held_up.extend(
                work.running
                    .iter()
                    .filter(|running| !is_ailing(&running.0, &tasks))
                    .map(|running| running.0.collection().cloned()),
            );
            for task in tasks
                .iter()
                .filter(|task| !taken.contains(&task.steps))
                .cloned()
                .collect::<Vec<_>>()
            {
                let has_room =
                    task.builds.is_empty() || builds.count() + task.builds.len() <= budget.builds;
                // A collection's later tasks may rest on its earlier ones.
                if held_up.contains(&task.collection().cloned()) || !has_room {
                    held_up.insert(task.collection().cloned());
                    continue;
                }
                taken.push(task.steps.clone());
                let mut running = self.start(task);
                let result = self.await_briefly(&mut running).await?;
                let is_in_flight = match &result {
                    None => true,
                    Some(result) => {
                        result.is_ok() && matches!(running.0.steps[..], [Step::BuildIndexes(..)])
                    }
                };
                running
                    .0
                    .builds
                    .iter()
                    .for_each(|label| builds.set(&self.namespace, label, is_in_flight));
                held_up.extend(
                    (!matches!(result, Some(Ok(())))).then(|| running.0.collection().cloned()),
                );
                match result {
                    Some(result) => {
                        has_acted |= self.conclude(
                            &running.0,
                            result,
                            &look,
                            (ledger, &mut work.memory),
                            outcome,
                        )?
                    }
                    None => work.running.push(running),
                }
            }
            has_acted |= self.finish_records(&look, ledger, has_acted, outcome).await?;

            outcome.items.retain(|earlier| {
                earlier.resource.collection().is_some()
                    && needs.iter().all(|need| need.label != label(earlier))
            });
            outcome.items.extend(items.iter().cloned());
            if !has_acted {
                break;
            }
        }
        Ok(())
    }

    fn start(&self, task: Task) -> Running {
        let (cluster, namespace, steps) =
            (Arc::clone(&self.cluster), self.namespace.clone(), task.steps.clone());
        // A build takes as long as it takes, so it has no deadline; one that stands still is healed.
        Running(
            task,
            tokio::spawn(async move {
                cluster.backend.connected().await?.apply_together(&namespace, &steps).await
            }),
        )
    }

    /// The task's result, or `None` once it has stopped making calls and is only waiting.
    async fn await_briefly(&self, running: &mut Running) -> Result<Option<Result<()>>> {
        let throttle = self.cluster.backend.connected().await?.throttle();
        loop {
            match tokio::time::timeout(STEP_PATIENCE, &mut running.1).await {
                Ok(ended) => {
                    return Ok(Some(
                        ended.unwrap_or_else(|e| Err(Error::unavailable(e.to_string()))),
                    ));
                }
                Err(_)
                    if throttle
                        .is_some_and(|throttle| throttle.was_active_within(STEP_PATIENCE)) => {}
                Err(_) => return Ok(None),
            }
        }
    }

    /// Takes in a task's result, and says whether another look is worth it at once.
    fn conclude(
        &self,
        task: &Task,
        result: Result<()>,
        look: &Look<'_>,
        (ledger, memory): (&mut Ledger, &mut Memory),
        outcome: &mut Outcome,
    ) -> Result<bool> {
        look.set_back(ledger, &task.items, result.as_ref().err().filter(|e| e.is_transient()));
        match (result, task.items.as_slice()) {
            (Ok(()), items) => {
                for item in items.iter().filter(|item| item.state == State::Missing) {
                    *memory.attempts.entry(label(item)).or_default() += 1;
                    outcome.created.push(item.clone());
                }
            }
            // It may come from one of several indexes, which must not keep the others waiting.
            (Err(error), items @ [_, _, ..]) if error.kind() == ErrorKind::Internal => {
                memory.apart.extend(items.iter().map(label));
            }
            // A busy server means wait.
            (Err(error), _) if error.is_transient() => return Ok(false),
            // Other credentials may do better, so this is not for the ledger.
            (Err(error), _) if error.kind() == ErrorKind::Denied || task.collection().is_none() => {
                return Err(error);
            }
            (Err(error), [item]) => outcome.given_up.push(look.fail(ledger, item, &error)),
            (Err(_), items) => memory.apart.extend(items.iter().map(label)),
        }
        Ok(true)
    }

    /// Publishes the records that are due and, last of all, sees to the user. Says whether it did.
    async fn finish_records(
        &self,
        look: &Look<'_>,
        ledger: &Ledger,
        is_busy: bool,
        outcome: &mut Outcome,
    ) -> Result<bool> {
        let (backend, namespace, before) =
            (&self.cluster.backend, &self.namespace, outcome.created.len());
        let is_open = |item: &&Item| item.is_pending() && !look.has_failed(ledger, item);
        for item in look.items.iter().take_while(|item| item.resource != Resource::Namespace) {
            match &item.action {
                _ if item
                    .resource
                    .collection()
                    .is_some_and(|source| outcome.refused.contains_key(source)) =>
                {
                    continue;
                }
                Some(Action::Publish { key, value, over }) => {
                    let expect = over.as_ref().map(|record| record.version);
                    let write = RecordWrite {
                        key: key.clone(),
                        expect,
                        value: value.clone(),
                        durability: Durability::Durable,
                        notify: Vec::new(),
                    };
                    let _ = backend.write(|b| b.put_record(namespace, write)).await?;
                }
                Some(Action::GrantUser(variable))
                    if !is_busy && look.items.iter().filter(is_open).count() == 1 =>
                {
                    let password = password(variable)?;
                    backend.read(|b| b.grant_user(namespace, &password)).await?;
                }
                _ => continue,
            }
            outcome.created.push(item.clone());
        }
        Ok(outcome.created.len() > before)
    }
}

fn is_kept_view(item: &Item) -> bool {
    item.state == State::Undeclared && matches!(item.resource, Resource::PublicView { .. })
}

/// Whether a view has been published before and replaced since, as by a newer version.
fn is_superseded(item: &Item, needs: &[Need], ledger: &Ledger) -> bool {
    matches!(item.action, Some(Action::Publish { over: Some(_), .. }))
        && needs.iter().any(|need| need.label == label(item) && ledger.ready.contains(&need.id))
}

/// Whether a running task's collection has an index to be dropped, which must not wait for it.
fn is_ailing(running: &Task, tasks: &[Task]) -> bool {
    tasks.iter().any(|task| {
        task.collection() == running.collection() && matches!(task.steps[..], [Step::DropIndex(..)])
    })
}
