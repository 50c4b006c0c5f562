//! One service's storage: what this process wants of it, what the ledger says, and the loop that
//! brings the two together.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, stream::BoxStream};
use lockstead_core::{
    CollectionName, Error, ErrorKind, Namespace, Result, ServiceName,
    seam::{Durability, Notice, Version},
};
use tokio::sync::{Notify, watch};

use super::{
    BudgetScope, Cluster, Ledger, Manager, Readiness,
    ledger::{LEDGER_KEY, Need, needs},
    round::{Occasion, Outcome, Work},
    turn::Builds,
};
use crate::{
    environment::Presence,
    locked,
    schema::{CollectionSpec, Declarers, Provision},
    stored,
};

/// While something is under way, the pause between looks grows from the first to the second.
const POLLS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));

/// A process that has looked at a build this recently is taken to be still attending to it.
const ATTENTION: Duration = Duration::from_secs(6);

/// The first pause after this process has made everything ready. It doubles from there.
const FIRST_CHECK: Duration = Duration::from_secs(5);

/// A collection that this process needs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wanted {
    pub spec: CollectionSpec,
    /// With none, it may be declared elsewhere, and only its existence is this process's business.
    pub declarers: Declarers,
}

impl Wanted {
    fn with(&self, other: &Self) -> Option<Self> {
        let spec = self.spec.merged(&other.spec).ok()?;
        Some(Self { spec, declarers: self.declarers.and(other.declarers) })
    }
}

/// What callers ask about: declared against present.
#[derive(Default)]
struct Status {
    ledger: Ledger,
    refused: BTreeMap<CollectionName, Error>,
    /// Why the last pass failed. A transient error is here only if the store did not answer at all.
    trouble: Option<Error>,
}

pub(crate) struct Keeper {
    pub(super) name: ServiceName,
    pub(super) namespace: Namespace,
    pub(super) provision: Provision,
    pub(super) cluster: Arc<Cluster>,
    pub(super) presence: Arc<Presence>,
    pub(super) work: tokio::sync::Mutex<Work>,
    id: u64,
    manager: Manager,
    wanted: Mutex<Vec<Wanted>>,
    status: watch::Sender<Status>,
    changed: Notify,
    stopped: watch::Sender<bool>,
}

impl Keeper {
    pub(crate) fn new(
        name: ServiceName,
        provision: Provision,
        cluster: Arc<Cluster>,
        presence: Arc<Presence>,
        manager: Manager,
    ) -> Arc<Self> {
        let (namespace, id) = (presence.namespace().clone(), stored::random_id());
        let (work, wanted, status, changed, stopped) = Default::default();
        Arc::new(Self {
            name,
            namespace,
            provision,
            cluster,
            presence,
            work,
            id,
            manager,
            wanted,
            status,
            changed,
            stopped,
        })
    }

    pub(super) fn client(&self) -> u64 {
        self.id
    }

    pub(crate) fn stop(&self) {
        self.stopped.send_replace(true);
    }

    /// Starts to look after some collections, if it is not doing so already.
    pub(crate) fn want(self: &Arc<Self>, some: &[Wanted]) {
        let mut wanted = locked(&self.wanted);
        let (was_idle, mut is_new) = (wanted.is_empty(), false);
        for one in some {
            // An older handle must not narrow what has been declared since.
            let earlier = wanted.iter().find(|earlier| earlier.spec.name == one.spec.name);
            let one = earlier.and_then(|earlier| earlier.with(one)).unwrap_or_else(|| one.clone());
            if !wanted.contains(&one) {
                wanted.retain(|earlier| earlier.spec.name != one.spec.name);
                wanted.push(one);
                is_new = true;
            }
        }
        // A caller that comes after a failed pass gets a fresh attempt, not the old error.
        let is_troubled =
            !is_new && self.status.borrow().trouble.as_ref().is_some_and(Error::is_transient);
        if is_new || is_troubled {
            self.status.send_modify(|status| {
                status.trouble = None;
                status.refused.clear();
            });
            self.changed.notify_one();
        }
        if was_idle && is_new {
            let (keeper, mut stopped) = (Arc::clone(self), self.stopped.subscribe());
            // Taken here, so that a shutdown that comes before the first pass waits for it too.
            let pending = self.cluster.backend.lifecycle().dependent();
            let keep = async move {
                tokio::select! {
                    biased;
                    _ = stopped.wait_for(|stopped| *stopped) => {}
                    () = keeper.keep(Some(pending)) => {}
                }
            };
            if !self.manager.run(keep) {
                wanted.clear();
            }
        }
    }

    /// What some collections need by now, since a later declaration may have added to them.
    fn current_needs(&self, some: &[Wanted]) -> Result<Vec<Need>> {
        let wanted = locked(&self.wanted);
        let current = |one: &Wanted| {
            wanted.iter().find(|kept| kept.spec.name == one.spec.name).unwrap_or(one).clone()
        };
        needs(&some.iter().map(current).collect::<Vec<_>>(), false)
    }

    fn judge(status: &Status, needs: &[Need]) -> Readiness {
        let refusal = needs.iter().find_map(|need| status.refused.get(&need.source));
        match (
            status.ledger.readiness(needs),
            refusal.or(status.trouble.as_ref().filter(|error| !error.is_transient())),
        ) {
            (Readiness::Reconciling, Some(error)) => Readiness::Failed(error.clone()),
            (readiness, _) => readiness,
        }
    }

    pub(crate) fn readiness(self: &Arc<Self>, some: &[Wanted]) -> Readiness {
        self.want(some);
        self.current_needs(some)
            .map_or_else(Readiness::Failed, |needs| Self::judge(&self.status.borrow(), &needs))
    }

    /// Waits until some collections are ready or have failed. Unless `is_patient`, a store that does
    /// not answer ends the wait too.
    pub(crate) async fn ready(self: &Arc<Self>, some: &[Wanted], is_patient: bool) -> Result<()> {
        self.want(some);
        let (mut status, mut stopped) = (self.status.subscribe(), self.stopped.subscribe());
        loop {
            status.mark_unchanged();
            let needs = self.current_needs(some)?;
            let verdict = {
                let status = status.borrow();
                match Self::judge(&status, &needs) {
                    Readiness::Ready => Some(Ok(())),
                    Readiness::Failed(error) => Some(Err(error)),
                    Readiness::Reconciling => {
                        status.trouble.clone().filter(|_| !is_patient).map(Err)
                    }
                }
            };
            if let Some(verdict) = verdict {
                return verdict;
            }
            tokio::select! {
                biased;
                _ = status.changed() => {}
                _ = stopped.wait_for(|stopped| *stopped) => return Err(Error::shut_down()),
            }
        }
    }

    async fn keep(&self, mut pending: Option<crate::Dependent>) {
        let (clock, longest) = (&self.cluster.locks.clock, self.cluster.budget.check_every);
        let (mut poll, mut pause, mut check) = (POLLS.0, longest, None);
        let mut notices: Option<BoxStream<'static, Notice>> = None;
        loop {
            let mut wanted = locked(&self.wanted).clone();
            wanted.retain(|one| !self.status.borrow().refused.contains_key(&one.spec.source));
            let passed = self.pass(&wanted, check.take(), &mut notices).await;
            if let Ok(Some(outcome)) = &passed {
                outcome.given_up.iter().for_each(|message| tracing::warn!("{message}"));
                self.status.send_modify(|status| status.refused.extend(outcome.refused.clone()));
                if !outcome.created.is_empty() {
                    (poll, pause) = (POLLS.0, FIRST_CHECK.min(longest));
                }
            }
            if let Err(error) = passed {
                tracing::debug!(service = %self.name, %error, "storage was not reconciled");
                self.status.send_modify(|status| {
                    status.trouble =
                        status.trouble.take().or((!error.is_transient()).then_some(error))
                });
            }

            let is_under_way = {
                let (status, needs) =
                    (self.status.borrow(), needs(&wanted, false).unwrap_or_default());
                let is_blocked = status.trouble.as_ref().is_some_and(|error| !error.is_transient());
                !is_blocked
                    && status
                        .ledger
                        .open(&needs)
                        .any(|need| !status.refused.contains_key(&need.source))
            };
            let is_answering = self.status.borrow().trouble.is_none();
            let lifecycle = self.cluster.backend.lifecycle();
            pending = (is_under_way && is_answering)
                .then(|| pending.take().unwrap_or_else(|| lifecycle.dependent()));
            notices = notices.filter(|_| is_under_way);
            tokio::select! {
                biased;
                () = self.changed.notified() => (poll, pause) = (POLLS.0, if is_under_way { FIRST_CHECK.min(longest) } else { pause }),
                () = next_notice(&mut notices) => {}
                () = tokio::time::sleep(poll), if is_under_way => poll = POLLS.1.min(poll * 2),
                () = clock.sleep_until(clock.now().saturating_add(pause)), if !is_under_way => {
                    (check, pause) = (Some(pause), longest.min(pause.saturating_mul(2)));
                    self.status.send_if_modified(|status| {
                        status.refused.clear();
                        false
                    });
                }
            }
        }
    }

    /// Reads the ledger and, if that calls for it, takes a turn. `check` asks for a look at whatever
    /// nobody has looked at for that long.
    async fn pass(
        &self,
        wanted: &[Wanted],
        check: Option<Duration>,
        notices: &mut Option<BoxStream<'static, Notice>>,
    ) -> Result<Option<Outcome>> {
        let needs = needs(wanted, false)?;
        let occasion = async || {
            let ledger = self
                .read_ledger()
                .await
                .inspect_err(|e| {
                    self.status.send_modify(|status| status.trouble = Some(e.clone()))
                })?
                .1;
            let wall = self.cluster.locks.clock.wall();
            let is_attended = |need: &Need| {
                ledger.pending.contains_key(&need.id)
                    && ledger
                        .looked_within(&need.source, ATTENTION, wall)
                        .is_some_and(|by| by != self.id)
            };
            let is_stale = |need: &Need| {
                check.is_some_and(|pause| {
                    ledger.looked_within(&need.source, pause * 9 / 10, wall).is_none()
                })
            };
            Ok::<_, Error>(match ledger.open(&needs).collect::<Vec<_>>() {
                open if open.is_empty() => {
                    (false, needs.iter().any(is_stale).then_some(Occasion::Check))
                }
                open => (true, (!open.into_iter().all(is_attended)).then_some(Occasion::Need)),
            })
        };
        let (is_open, first) = occasion().await?;
        if is_open && notices.is_none() {
            *notices = Some(self.cluster.backend.watch(&self.namespace, LEDGER_KEY));
        }
        let Some(first) = first else { return Ok(None) };
        let control = self.cluster.control(&self.namespace).await?;
        if control.is_unprepared {
            let refused = self.prepare_control(&control, wanted, first).await?;
            if !refused.is_empty() {
                return Ok(Some(Outcome { refused, ..Outcome::default() }));
            }
        }

        // A routine check never queues, and so never delays a process that is starting.
        let lock = self.cluster.turn_lock(&control);
        let patience = if first == Occasion::Check { Duration::ZERO } else { Duration::MAX };
        let done_by_another = async {
            loop {
                next_notice(notices).await;
                if occasion().await?.1.is_none() {
                    return Ok(None);
                }
            }
        };
        let guard = tokio::select! {
            biased;
            guard = lock.acquire_within(patience) => match guard {
                Err(busy) if busy.kind() == ErrorKind::Busy => return Ok(None),
                guard => guard?,
            },
            nothing = done_by_another => return nothing,
        };
        let Some(occasion) = occasion().await?.1 else { return Ok(None) };
        let round = async |builds: &mut Builds| self.round(wanted, occasion, builds).await;
        let outcome = self.cluster.in_turn(&control, guard, round).await;
        // Callers wake only now, so that one that exits at once does not take the turn with it.
        self.read_ledger().await?;
        outcome.map(Some)
    }

    pub(crate) async fn read_ledger(&self) -> Result<(Option<Version>, Ledger)> {
        let (version, ledger): (_, Ledger) =
            stored::read(&self.cluster.backend, &self.namespace, LEDGER_KEY).await?;
        self.status.send_modify(|status| (status.ledger, status.trouble) = (ledger.clone(), None));
        Ok((version, ledger))
    }

    /// A conflict means that another budget's turn got in between; the next pass makes up for it.
    pub(super) async fn write_ledger(&self, over: Option<Version>, ledger: Ledger) -> Result<()> {
        let (backend, place) = (&self.cluster.backend, (LEDGER_KEY, over));
        stored::write(backend, &self.namespace, place, &ledger, Durability::Durable, &[LEDGER_KEY])
            .await
            .map(drop)
    }

    /// Whether the ledger has this physical collection as ready.
    pub(crate) async fn knows_of(&self, source: &CollectionName) -> Result<bool> {
        Ok(self.read_ledger().await?.1.ready.contains(source.as_str()))
    }

    /// Whether the ledger, as last read, has this physical collection as one that can only be read.
    pub(crate) fn knows_as_read_only(&self, source: &CollectionName) -> bool {
        self.status.borrow().ledger.read_only.contains_key(source)
    }

    /// Why the latest attempt at some collections failed, if it did and will be repeated.
    pub(crate) fn setback(&self, some: &[Wanted]) -> Option<String> {
        let needs = self.current_needs(some).ok()?;
        self.status.borrow().ledger.setback(&needs).map(str::to_owned)
    }

    pub(crate) async fn budget_scope(&self) -> Result<BudgetScope> {
        Ok(self.cluster.control(&self.namespace).await?.scope)
    }
}

async fn next_notice(notices: &mut Option<BoxStream<'static, Notice>>) {
    if let Some(notices) = notices
        && notices.next().await.is_some()
    {
        return;
    }
    std::future::pending().await
}
