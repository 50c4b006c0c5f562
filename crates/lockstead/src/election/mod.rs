//! Leader election: on a lock in the store, or on any other [`Seat`], such as a Kubernetes Lease.
//!
//! ```
//! # #[tokio::main] async fn main() -> lockstead::Result<()> {
//! # let service = lockstead::Store::open("memory:").await?.service("catalog")?;
//! let election = service.election("compactor");
//! let identity = election.run(|term| async move {
//!     // Only the leader gets here, and this is dropped if it stops being the leader.
//!     term.leader().identity
//! }).await?;
//! println!("{identity} led");
//! # Ok(()) }
//! ```

mod term;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{Error, Result};
pub use lockstead_core::{
    seam::{Leader, Seat, Tenure},
    time::Deadline,
};
#[cfg(feature = "kubernetes")]
#[doc(inline)]
pub use lockstead_kube::{self as kubernetes, KubeLease};
use parking_lot::Mutex;

use self::term::StoreTenure;
pub use self::term::{Leadership, Term};
use crate::{
    context::{Backoff, Context, process_name},
    lease::{DEFAULT_LEASE, LeaseId},
    lock::{Intent, Lock},
    storage::Storage,
};

/// How long an attempt on a [`Seat`] goes without failing before the candidate counts as a healthy
/// follower. A seat's calls time out well within it.
const RECOVERY: Duration = Duration::from_secs(30);

/// One candidate in an election. Making one does no I/O.
#[derive(Clone)]
#[must_use = "a candidate does not stand until it campaigns"]
pub struct Election {
    held_on: HeldOn,
    health: Arc<Mutex<Result<()>>>,
    /// A setting that was made, and that only the seat can have.
    misplaced_setting: Option<&'static str>,
}

/// What an election is held on.
#[derive(Clone)]
enum HeldOn {
    Store { storage: Arc<Storage>, id: LeaseId, identity: String, lease: Duration },
    Seat { seat: Arc<dyn Seat>, fence: Option<Lock> },
}

impl fmt::Debug for Election {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.held_on {
            HeldOn::Store { id, identity, .. } => write!(f, "Election({id}, as {identity:?})"),
            HeldOn::Seat { .. } => f.write_str("Election(on a seat)"),
        }
    }
}

impl Election {
    /// A candidate in an election that is held on `seat`, without a store and so without a fence.
    pub fn on(seat: impl Seat) -> Self {
        Self::on_seat(seat, None)
    }

    pub(crate) fn on_seat(seat: impl Seat, fence: Option<Lock>) -> Self {
        Self::at(HeldOn::Seat { seat: Arc::new(seat), fence })
    }

    pub(crate) fn in_store(storage: &Arc<Storage>, name: String) -> Self {
        Self::at(HeldOn::Store {
            storage: Arc::clone(storage),
            id: LeaseId::Election(name),
            identity: process_name(),
            lease: DEFAULT_LEASE,
        })
    }

    fn at(held_on: HeldOn) -> Self {
        Self { held_on, health: Arc::new(Mutex::new(Ok(()))), misplaced_setting: None }
    }

    /// How observers see this candidate; by default, its host and process id. A [`Seat`] has a
    /// setting of its own for this, and a campaign there fails if this one is made.
    pub fn identity(mut self, name: impl Into<String>) -> Self {
        match &mut self.held_on {
            HeldOn::Store { identity, .. } => *identity = name.into(),
            HeldOn::Seat { .. } => self.misplaced_setting = Some("identity"),
        }
        self
    }

    /// How long a leader that has died goes unreplaced; see [`DEFAULT_LEASE`]. A [`Seat`] has a
    /// setting of its own for this, and a campaign there fails if this one is made.
    pub fn lease(mut self, duration: Duration) -> Self {
        match &mut self.held_on {
            HeldOn::Store { lease, .. } => *lease = duration,
            HeldOn::Seat { .. } => self.misplaced_setting = Some("lease"),
        }
        self
    }

    /// Waits until this candidate leads, standing again after any outage. Dropping the future
    /// withdraws it.
    #[tracing::instrument(level = "debug", skip_all, fields(election = ?self))]
    pub async fn campaign(&self) -> Result<Leadership> {
        if let Some(setting) = self.misplaced_setting {
            return Err(Error::invalid(format!(
                "`Election::{setting}` has no effect on a seat such as a Kubernetes Lease; set `{setting}` on the seat's builder"
            )));
        }
        let mut backoff = Backoff::after_failure();
        loop {
            let attempt = self.stand().await;
            let health = attempt.as_ref().map(drop).map_err(Error::clone);
            let before = std::mem::replace(&mut *self.health.lock(), health);
            match attempt {
                Ok(leadership) if leadership.is_leader() => return Ok(leadership),
                Ok(_already_over) => {}
                Err(error) if error.is_transient() => {
                    if before.as_ref() != Err(&error) {
                        tracing::warn!("cannot stand for election, and will try again: {error}");
                    }
                    let pause = backoff.next_pause();
                    match &self.held_on {
                        HeldOn::Store { storage, .. } => storage.context.timer.sleep(pause).await,
                        HeldOn::Seat { .. } => tokio::time::sleep(pause).await,
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn stand(&self) -> Result<Leadership> {
        match &self.held_on {
            HeldOn::Store { storage, id, identity, lease } => {
                let lock = storage.locks.lock(id.clone()).label(identity);
                let tenure = Arc::new(StoreTenure {
                    guard: lock.lease(*lease).acquire().await?,
                    identity: identity.clone(),
                });
                Ok(Leadership(Term {
                    fence: Some(tenure.guard.fence().clone()),
                    tenure,
                    fence_guard: None,
                }))
            }
            HeldOn::Seat { seat, fence } => {
                let mut campaign = seat.campaign();
                let tenure = match tokio::time::timeout(RECOVERY, &mut campaign).await {
                    Ok(tenure) => tenure?,
                    Err(_still_following) => {
                        *self.health.lock() = Ok(());
                        campaign.await?
                    }
                };
                let mut leadership = Leadership(Term { tenure, fence: None, fence_guard: None });
                if let Some(lock) = fence {
                    // The seat ensures one leader, so its predecessor's fence can go at once.
                    let lock = lock.clone().label(leadership.leader().identity);
                    let guard = tokio::select! {
                        biased;
                        () = leadership.lost() => return Ok(leadership),
                        guard = lock.acquire_as(Intent::Preempt) => guard?,
                    };
                    leadership.0.fence = Some(guard.fence().clone());
                    leadership.0.fence_guard = Some(guard.into());
                }
                Ok(leadership)
            }
        }
    }

    /// Runs `work` whenever this candidate leads. When a term is lost, its work is dropped and the
    /// candidate stands again, so no two runs ever overlap. When `work` finishes, this resigns and
    /// returns its output.
    pub async fn run<F: Future>(&self, mut work: impl FnMut(Term) -> F) -> Result<F::Output> {
        let output = self.run_until(std::future::pending(), &mut work).await?;
        output.ok_or_else(Error::shut_down)
    }

    /// Like [`run`](Self::run), but once `stop` resolves or the store shuts down, it drops the work, resigns, and returns
    /// `None`. A follower that is stopped never starts the work.
    pub async fn run_until<F: Future>(
        &self,
        stop: impl Future<Output = ()>,
        mut work: impl FnMut(Term) -> F,
    ) -> Result<Option<F::Output>> {
        let dependent = match &self.held_on {
            HeldOn::Store { storage, .. } => Some(storage.dependent()),
            HeldOn::Seat { fence, .. } => fence.as_ref().map(Lock::dependent),
        };
        let mut stop = std::pin::pin!(async {
            match &dependent {
                None => stop.await,
                Some(dependent) => tokio::select! {
                    () = stop => {}
                    () = dependent.stopping() => {}
                },
            }
        });
        loop {
            let leadership = tokio::select! {
                biased;
                () = &mut stop => return Ok(None),
                leadership = self.campaign() => leadership?,
            };
            let term = Term::clone(&leadership);
            let ending = tokio::select! {
                biased;
                () = &mut stop => Some(None),
                () = leadership.lost() => None,
                output = async { work(term).await } => Some(Some(output)),
            };
            if let Some(output) = ending {
                if let Err(error) = leadership.resign().await {
                    tracing::warn!("cannot resign, so the term has to run out: {error}");
                }
                return Ok(output);
            }
        }
    }

    /// Why this candidate's last attempt to stand failed, if it did. On a [`Seat`], the error is
    /// cleared when the candidate wins, or has followed for 30 s without another.
    pub fn health(&self) -> Result<()> {
        self.health.lock().clone()
    }

    /// Who leads, according to the record. One that has died is named until it is replaced.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        match &self.held_on {
            HeldOn::Seat { seat, .. } => seat.leader().await,
            HeldOn::Store { storage, id, .. } => {
                let status = storage.locks.lock(id.clone()).status().await?;
                let holder = status.holders.into_iter().find(|holder| !holder.is_revoked);
                Ok(holder.and_then(|holder| {
                    Some(Leader { identity: holder.identity, term: holder.token? })
                }))
            }
        }
    }

    /// Yields who leads now, and again whenever that changes. It may skip a very short term. It
    /// rides out outages, and ends after any other error.
    pub fn observe(&self) -> BoxStream<'static, Result<Option<Leader>>> {
        let changes = match &self.held_on {
            HeldOn::Seat { seat, .. } => seat.changes(),
            HeldOn::Store { storage, id, .. } => {
                let Context { backend, namespace, timer, .. } = &storage.context;
                let notices = backend.watch(namespace, &id.key()).map(drop);
                let polls =
                    stream::repeat(timer.clone()).then(async |timer| timer.next_poll().await);
                stream::select(notices, polls).boxed()
            }
        };
        let state = (self.clone(), stream::iter([()]).chain(changes), None);
        let leaders = stream::try_unfold(state, async |(election, mut changes, last)| {
            while changes.next().await.is_some() {
                match election.leader().await {
                    Ok(leader) if last.as_ref() != Some(&leader) => {
                        return Ok(Some((leader.clone(), (election, changes, Some(leader)))));
                    }
                    Err(error) if !error.is_transient() => return Err(error),
                    _ => {}
                }
            }
            Ok(None)
        });
        leaders.boxed()
    }
}
