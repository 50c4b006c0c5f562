//! Taking the steps that have been decided on, as far as the budget allows.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use lockstead_core::{
    CollectionName, Error, ErrorKind, Result,
    seam::{Durability, Password, RecordWrite, Step},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Reconciler,
    decide::{StepGroup, StorageView},
    observe::Coverage,
    round::{Round, Trigger},
};
use crate::storage::{
    Item, Resource, State, Wanted,
    cluster::Control,
    ledger::label,
    plan::{Action, plan},
};

/// A step that the server has been working on for this long goes on after the turn.
const STEP_WAIT: Duration = Duration::from_millis(500);

/// A call that takes steps may wait for a whole build. After this long it is given up, and the next
/// look shows how far it came. A build that stands still is healed much sooner.
const STEP_LIMIT: Duration = Duration::from_secs(3600);

/// Processes that find no control namespace at the same moment spread out over the time that the
/// budget allows for this many calls.
const JITTER_CALLS: f64 = 5.0;

/// Steps that have been sent.
pub(super) struct Running {
    pub group: StepGroup,
    call: AbortOnDropHandle<Result<()>>,
}

impl Running {
    pub(super) fn is_finished(&self) -> bool {
        self.call.is_finished()
    }

    pub(super) async fn result(&mut self) -> Result<()> {
        (&mut self.call).await.unwrap_or_else(|e| Err(Error::unavailable(e.to_string())))
    }
}

impl Round<'_> {
    /// Says whether another look is worth it at once.
    pub(super) async fn execute(
        &mut self,
        view: &StorageView,
        mut groups: Vec<StepGroup>,
    ) -> Result<bool> {
        // The collections, or with `None` the namespace, that get no further step for now.
        let mut held_up: BTreeSet<_> = self.report.refused.keys().cloned().map(Some).collect();
        for Running { group, .. } in &self.in_progress.running {
            if !drops_an_index(&groups, group.collection()) {
                held_up.insert(group.collection().cloned());
            }
        }
        groups.retain(|group| !self.taken.contains(&group.steps));
        let mut has_acted = false;
        for group in groups {
            let collection = group.collection().cloned();
            let has_room = group.builds.is_empty()
                || self.builds.count() + group.builds.len() <= view.budget.builds;
            // A collection's later steps may rest on its earlier ones.
            if held_up.contains(&collection) || !has_room {
                held_up.insert(collection);
                continue;
            }
            self.taken.push(group.steps.clone());
            let mut running = self.reconciler.start(group)?;
            let result = self.reconciler.await_briefly(&mut running).await?;
            let has_succeeded = matches!(result, Some(Ok(())));
            let is_in_flight = result.is_none()
                || has_succeeded && matches!(running.group.steps[..], [Step::BuildIndexes(..)]);
            for label in &running.group.builds {
                self.builds.set(self.reconciler.namespace(), label, is_in_flight);
            }
            if !has_succeeded {
                held_up.insert(collection);
            }
            match result {
                Some(result) => has_acted |= self.conclude(&running.group, result, view)?,
                None => self.in_progress.running.push(running),
            }
        }
        Ok(self.finish_records(view, has_acted).await? || has_acted)
    }

    /// Takes in the result of some steps, and says whether another look is worth it at once.
    pub(super) fn conclude(
        &mut self,
        group: &StepGroup,
        result: Result<()>,
        view: &StorageView,
    ) -> Result<bool> {
        let history = &mut self.in_progress.history;
        let setback = result.as_ref().err().filter(|error| error.is_transient());
        view.set_back(&mut self.ledger, &group.items, setback);
        match (result, group.items.as_slice()) {
            (Ok(()), items) => {
                for item in items.iter().filter(|item| item.state == State::Missing) {
                    *history.attempts.entry(label(item)).or_default() += 1;
                    self.report.created.push(item.clone());
                }
            }
            // It may come from one of several indexes, which must not keep the others waiting.
            (Err(error), items @ [_, _, ..]) if error.kind() == ErrorKind::Internal => {
                history.apart.extend(items.iter().map(label));
            }
            // A busy server means wait.
            (Err(error), _) if error.is_transient() => return Ok(false),
            // Other credentials may do better, so this is not for the ledger.
            (Err(error), _)
                if error.kind() == ErrorKind::Denied || group.collection().is_none() =>
            {
                return Err(error);
            }
            (Err(error), [item]) => {
                self.report.given_up.push(view.fail(&mut self.ledger, item, &error))
            }
            (Err(_), items) => history.apart.extend(items.iter().map(label)),
        }
        Ok(true)
    }

    /// Publishes the records that are due and, last of all, sees to the user. Says whether it did.
    async fn finish_records(&mut self, view: &StorageView, is_busy: bool) -> Result<bool> {
        let reconciler = self.reconciler;
        let is_open = |item: &&Item| item.is_pending() && !view.has_failed(&self.ledger, item);
        let is_user_last = !is_busy && view.items.iter().filter(is_open).count() == 1;
        let before = self.report.created.len();
        for item in view.items.iter().take_while(|item| item.resource != Resource::Namespace) {
            if item.resource.collection().is_some_and(|at| self.report.refused.contains_key(at)) {
                continue;
            }
            match &item.action {
                Some(Action::Publish { key, value, over }) => {
                    let write = RecordWrite {
                        or_within: None,
                        key: key.clone(),
                        expect: over.as_ref().map(|record| record.version),
                        value: value.clone(),
                        durability: Durability::Durable,
                        notify: Vec::new(),
                    };
                    let _ = reconciler.records().write(write).await?;
                }
                Some(Action::GrantUser(variable)) if is_user_last => {
                    let password = password(variable)?;
                    let backend = &reconciler.cluster.backend;
                    backend.read(|b| b.grant_user(reconciler.namespace(), &password)).await?;
                }
                _ => continue,
            }
            self.report.created.push(item.clone());
        }
        Ok(self.report.created.len() > before)
    }
}

impl Reconciler {
    fn start(&self, group: StepGroup) -> Result<Running> {
        let backend = self.cluster.backend.clone();
        let namespace = self.namespace().clone();
        let steps = group.steps.clone();
        let call = self.context.tasks().spawn_owned(async move {
            let apply = backend.connected().await?.apply_together(&namespace, &steps);
            let applied = tokio::time::timeout(STEP_LIMIT, apply).await;
            applied
                .map_err(|_| Error::unavailable("the store has not finished the step in an hour"))?
        })?;
        Ok(Running { group, call })
    }

    /// The result of some steps, or `None` once they have stopped making calls and only wait.
    async fn await_briefly(&self, running: &mut Running) -> Result<Option<Result<()>>> {
        let throttle = self.cluster.backend.connected().await?.throttle();
        loop {
            if let Ok(result) = tokio::time::timeout(STEP_WAIT, running.result()).await {
                return Ok(Some(result));
            }
            if !throttle.is_some_and(|throttle| throttle.was_active_within(STEP_WAIT)) {
                return Ok(None);
            }
        }
    }

    /// Refuses, before anything is created, what the store cannot do: all of it if somebody has
    /// asked, and otherwise the collections concerned.
    pub(super) async fn check_supported(
        &self,
        items: &[Item],
        trigger: Trigger,
    ) -> Result<BTreeMap<CollectionName, Error>> {
        for item in items {
            if let Some(Action::GrantUser(variable)) = &item.action {
                password(variable)?;
            }
        }
        let refusal = match self.check(items.iter()).await {
            Err(error) if !error.is_transient() && trigger != Trigger::Apply => error,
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
        trigger: Trigger,
    ) -> Result<BTreeMap<CollectionName, Error>> {
        let spread = JITTER_CALLS / self.cluster.budget.calls_per_second.max(1) as f64;
        tokio::time::sleep(Duration::from_secs_f64(spread * rand::random::<f64>())).await;
        if !self.cluster.control(self.namespace()).await?.is_unprepared {
            return Ok(BTreeMap::new());
        }
        let actual = self.observe(wanted, Coverage::Wanted, trigger == Trigger::Apply).await?;
        let items = plan(&self.provision, wanted, &actual)?;
        let refused = self.check_supported(&items, trigger).await?;
        if refused.is_empty() {
            let is_own = control.namespace.service == self.namespace().service;
            let step = Step::CreateNamespace(if is_own {
                self.provision.settings
            } else {
                Default::default()
            });
            self.cluster.backend.manage(|b| b.apply(&control.namespace, &step)).await?;
        }
        Ok(refused)
    }
}

fn password(variable: &str) -> Result<Password> {
    let secret = std::env::var(variable).ok().filter(|secret| !secret.is_empty());
    secret.map(Password::new).ok_or_else(|| {
        Error::invalid(format!("set {variable} to the password of the service's database user"))
    })
}

/// Whether a collection has an index to be dropped, which must not wait for its running steps.
fn drops_an_index(groups: &[StepGroup], collection: Option<&CollectionName>) -> bool {
    groups.iter().any(|group| {
        group.collection() == collection && matches!(group.steps[..], [Step::DropIndex(..)])
    })
}
