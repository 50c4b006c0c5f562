//! When the reconciler reads the ledger, and when it queues for a turn.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use lockstead_core::{ErrorKind, Result, seam::Notice};

use super::{
    Reconciler,
    observe::Coverage,
    round::{RoundReport, Trigger},
};
use crate::{
    context::Dependent,
    storage::{
        Item, Readiness, Wanted,
        cluster::Builds,
        ledger::{LEDGER_KEY, Need, needs},
        plan::plan,
    },
};

/// While something is under way, the pause between passes grows from this.
const FIRST_POLL: Duration = Duration::from_millis(100);
const LONGEST_POLL: Duration = Duration::from_secs(2);

/// A process that has looked at a build this recently is taken to be still attending to it.
const ATTENTION: Duration = Duration::from_secs(6);

/// The first pause after this process has made everything ready. It doubles from there.
const FIRST_CHECK: Duration = Duration::from_secs(5);

/// Changes of the ledger, while they are being watched.
type Notices = Option<BoxStream<'static, Notice>>;

/// What the ledger calls for.
struct Due {
    /// Whether anything is neither ready nor given up on.
    is_open: bool,
    /// Why this process should run a round, if it should.
    trigger: Option<Trigger>,
}

impl Reconciler {
    /// `dependent` keeps a shutdown waiting while storage is under way.
    pub(super) async fn run(self: Arc<Self>, dependent: Dependent) {
        let longest = self.cluster.budget.check_every;
        let first_check = FIRST_CHECK.min(longest);
        let mut dependent = Some(dependent);
        let mut poll = FIRST_POLL;
        let mut pause = longest;
        let mut check = None;
        let mut notices = None;
        loop {
            let mut wanted = self.wanted.lock().clone();
            wanted.retain(|one| !self.status.borrow().refused.contains_key(&one.spec.source));
            let passed = self.pass(&wanted, check.take(), &mut notices).await;
            if passed.as_ref().is_ok_and(|report| !report.created.is_empty()) {
                poll = FIRST_POLL;
                pause = first_check;
            }
            self.publish(passed);

            let is_under_way = self.is_under_way(&wanted);
            if is_under_way && self.status.borrow().last_error.is_none() {
                dependent.get_or_insert_with(|| self.context.dependent());
            } else {
                dependent = None;
            }
            if !is_under_way {
                notices = None;
            }
            tokio::select! {
                biased;
                () = self.changed.notified() => {
                    poll = FIRST_POLL;
                    if is_under_way {
                        pause = first_check;
                    }
                }
                () = next_notice(&mut notices) => {}
                () = tokio::time::sleep(poll), if is_under_way => poll = LONGEST_POLL.min(poll * 2),
                () = self.context.timer.sleep(pause), if !is_under_way => {
                    check = Some(pause);
                    pause = longest.min(pause.saturating_mul(2));
                    self.status.send_if_modified(|status| {
                        status.refused.clear();
                        false
                    });
                }
            }
        }
    }

    /// Tells those who wait how a pass went.
    fn publish(&self, passed: Result<RoundReport>) {
        match passed {
            Ok(RoundReport { given_up, refused, .. }) => {
                given_up.iter().for_each(|message| tracing::warn!("{message}"));
                self.status.send_modify(|status| status.refused.extend(refused));
            }
            Err(error) => {
                tracing::debug!(service = %self.name, %error, "storage was not reconciled");
                self.status.send_modify(|status| {
                    if !error.is_transient() {
                        status.last_error.get_or_insert(error);
                    }
                });
            }
        }
    }

    /// Whether something that is wanted is not ready, and may yet be.
    fn is_under_way(&self, wanted: &[Wanted]) -> bool {
        let status = self.status.borrow();
        let needs = needs(wanted, false).unwrap_or_default();
        let is_blocked = status.last_error.as_ref().is_some_and(|error| !error.is_transient());
        !is_blocked
            && status.ledger.open(&needs).any(|need| !status.refused.contains_key(&need.source))
    }

    /// Reads the ledger. `check` asks for a look at whatever nobody has looked at for that long.
    async fn due(&self, needs: &[Need], check: Option<Duration>) -> Result<Due> {
        let (_, ledger) = self.read_ledger().await.inspect_err(|error| {
            self.status.send_modify(|status| status.last_error = Some(error.clone()));
        })?;
        let wall = self.context.timer.wall();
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
        let is_open = ledger.open(needs).next().is_some();
        let trigger = if is_open {
            (!ledger.open(needs).all(is_attended)).then_some(Trigger::Need)
        } else {
            needs.iter().any(is_stale).then_some(Trigger::Check)
        };
        Ok(Due { is_open, trigger })
    }

    /// Whether a look that costs nothing finds all ready, as the ledger has it. That needs no turn,
    /// so an idle embedded store commits nothing for its replicas and archives to fetch.
    async fn is_as_recorded(&self, wanted: &[Wanted], needs: &[Need]) -> Result<bool> {
        if self.cluster.backend.capabilities().await?.has_management_api
            || self.status.borrow().ledger.readiness(needs) != Readiness::Ready
        {
            return Ok(false);
        }
        let actual = self.observe(wanted, Coverage::Wanted, false).await?;
        Ok(!plan(&self.provision, wanted, &actual)?.iter().any(Item::is_pending))
    }

    /// Reads the ledger and, if that calls for it, takes a turn.
    async fn pass(
        &self,
        wanted: &[Wanted],
        check: Option<Duration>,
        notices: &mut Notices,
    ) -> Result<RoundReport> {
        let needs = needs(wanted, false)?;
        let nothing_done = || Ok(RoundReport::default());
        let Due { is_open, trigger } = self.due(&needs, check).await?;
        if is_open && notices.is_none() {
            *notices = Some(self.cluster.backend.watch(self.namespace(), LEDGER_KEY));
        }
        let Some(trigger) = trigger else { return nothing_done() };
        if trigger == Trigger::Check && self.is_as_recorded(wanted, &needs).await? {
            return nothing_done();
        }
        let control = self.cluster.control(self.namespace()).await?;
        if control.is_unprepared {
            let refused = self.prepare_control(&control, wanted, trigger).await?;
            if !refused.is_empty() {
                return Ok(RoundReport { refused, ..RoundReport::default() });
            }
        }

        // A routine check never queues, and so never delays a process that is starting.
        let lock = self.cluster.turn_lock(&control)?;
        let timeout = if trigger == Trigger::Check { Duration::ZERO } else { Duration::MAX };
        let done_by_another = async {
            loop {
                next_notice(notices).await;
                if self.due(&needs, check).await?.trigger.is_none() {
                    return nothing_done();
                }
            }
        };
        let guard = tokio::select! {
            biased;
            guard = lock.acquire_within(timeout) => match guard {
                Err(busy) if busy.kind() == ErrorKind::Busy => return nothing_done(),
                guard => guard?,
            },
            nothing = done_by_another => return nothing,
        };
        let Some(trigger) = self.due(&needs, check).await?.trigger else { return nothing_done() };
        let round = async |builds: &mut Builds| self.round(wanted, trigger, builds).await;
        let report = self.cluster.in_turn(&control, guard, round).await;
        // Callers wake only now, so that one that exits at once does not take the turn with it.
        self.read_ledger().await?;
        report
    }
}

async fn next_notice(notices: &mut Notices) {
    if let Some(notices) = notices
        && notices.next().await.is_some()
    {
        return;
    }
    std::future::pending().await
}
