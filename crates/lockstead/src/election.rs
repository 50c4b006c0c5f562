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

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, stream, stream::BoxStream};
pub use lockstead_core::seam::{Leader, Seat, Tenure};
use lockstead_core::{Error, Result, time::Deadline};
#[cfg(feature = "kubernetes")]
#[doc(inline)]
pub use lockstead_kube::{self as kubernetes, KubeLease};

use crate::{
    Service,
    lock::{DEFAULT_LEASE, Fence, Guard, Intent, Lock, LockId, process_name},
    locked,
};

/// How long a candidate waits before it stands again after a failure.
const RETRY: Duration = Duration::from_millis(500);

/// How long an attempt on a [`Seat`] goes without failing before the candidate counts as a healthy
/// follower. A seat's calls time out well within it.
const RECOVERY: Duration = Duration::from_secs(30);

/// One candidate in an election. Making one does no I/O.
#[derive(Clone)]
#[must_use = "a candidate does not stand until it campaigns"]
pub struct Election {
    venue: Venue,
    health: Arc<Mutex<Result<()>>>,
}

#[derive(Clone)]
enum Venue {
    Store { service: Service, name: String, identity: String, lease: Duration },
    Outside { seat: Arc<dyn Seat>, fence: Option<Lock> },
}

impl Service {
    /// A candidate in the election of this name, which needs no declaration.
    pub fn election(&self, name: impl Into<String>) -> Election {
        Election::at(Venue::Store {
            service: self.clone(),
            name: name.into(),
            identity: process_name(),
            lease: DEFAULT_LEASE,
        })
    }

    /// The lock that the election of this name is, for standing on behalf of a client elsewhere. Its
    /// [label](Lock::label) is the candidate's identity.
    pub fn election_lock(&self, name: impl Into<String>) -> Lock {
        self.lock_on(LockId::Election(name.into()))
    }

    /// A candidate in an election that is held on `seat`, whose terms also fence writes to this
    /// service. Every candidate must give the same `name`.
    pub fn election_on(&self, name: impl Into<String>, seat: impl Seat) -> Election {
        Election::at(Venue::Outside {
            seat: Arc::new(seat),
            fence: Some(self.lock_on(LockId::Seat(name.into()))),
        })
    }
}

impl Election {
    /// A candidate in an election that is held on `seat`, without a store and so without a fence.
    pub fn on(seat: impl Seat) -> Self {
        Self::at(Venue::Outside { seat: Arc::new(seat), fence: None })
    }

    fn at(venue: Venue) -> Self {
        Self { venue, health: Arc::new(Mutex::new(Ok(()))) }
    }

    /// How observers see this candidate; by default, its host and process id. A [`Seat`] has a
    /// setting of its own for this.
    pub fn identity(mut self, name: impl Into<String>) -> Self {
        if let Venue::Store { identity, .. } = &mut self.venue {
            *identity = name.into();
        }
        self
    }

    /// How long a leader that has died goes unreplaced; see [`DEFAULT_LEASE`]. A [`Seat`] has a
    /// setting of its own for this.
    pub fn lease(mut self, duration: Duration) -> Self {
        if let Venue::Store { lease, .. } = &mut self.venue {
            *lease = duration;
        }
        self
    }

    /// Waits until this candidate leads, standing again after any outage. Dropping the future
    /// withdraws it.
    pub async fn campaign(&self) -> Result<Leadership> {
        loop {
            let attempt = self.stand().await;
            let health = attempt.as_ref().map(drop).map_err(Error::clone);
            let before = std::mem::replace(&mut *locked(&self.health), health);
            match attempt {
                Ok(leadership) if leadership.is_leader() => return Ok(leadership),
                Ok(_already_over) => {}
                Err(error) if error.is_transient() => {
                    if before.as_ref() != Err(&error) {
                        tracing::warn!("cannot stand for election, and will try again: {error}");
                    }
                    match &self.venue {
                        Venue::Store { service, .. } => service.table().sleep(RETRY).await,
                        Venue::Outside { .. } => tokio::time::sleep(RETRY).await,
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn stand(&self) -> Result<Leadership> {
        match &self.venue {
            Venue::Store { service, name, identity, lease } => {
                let lock = service.election_lock(name).label(identity);
                let tenure = Arc::new(StoreTenure {
                    guard: lock.lease(*lease).acquire().await?,
                    identity: identity.clone(),
                });
                Ok(Leadership(Term {
                    fence: Some(tenure.guard.fence().clone()),
                    tenure,
                    seized: None,
                }))
            }
            Venue::Outside { seat, fence } => {
                let mut campaign = seat.campaign();
                let tenure = match tokio::time::timeout(RECOVERY, &mut campaign).await {
                    Ok(tenure) => tenure?,
                    Err(_still_following) => {
                        *locked(&self.health) = Ok(());
                        campaign.await?
                    }
                };
                let mut leadership = Leadership(Term { tenure, fence: None, seized: None });
                if let Some(lock) = fence {
                    // The seat ensures one leader, so its predecessor's fence can go at once.
                    let lock = lock.clone().label(leadership.leader().identity);
                    let guard = tokio::select! {
                        biased;
                        () = leadership.lost() => return Ok(leadership),
                        guard = lock.acquire_as(Intent::Seize) => guard?,
                    };
                    (leadership.0.fence, leadership.0.seized) =
                        (Some(guard.fence().clone()), Some(guard.into()));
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
        let dependent = match &self.venue {
            Venue::Store { service, .. } => Some(service.dependent()),
            Venue::Outside { fence, .. } => fence.as_ref().map(Lock::dependent),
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
        locked(&self.health).clone()
    }

    /// Who leads, according to the record. One that has died is named until it is replaced.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        match &self.venue {
            Venue::Outside { seat, .. } => seat.leader().await,
            Venue::Store { service, name, .. } => {
                let status = service.election_lock(name).status().await?;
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
        let changes = match &self.venue {
            Venue::Outside { seat, .. } => seat.changes(),
            Venue::Store { service, name, .. } => {
                let notices =
                    service.table().watch(&LockId::Election(name.clone()).key()).map(drop);
                let polls = stream::repeat(Arc::clone(service.table()))
                    .then(async |table| table.next_poll().await);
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

/// One stretch of leading, as the leader's work sees it. Holding one keeps nothing held.
#[derive(Clone)]
pub struct Term {
    tenure: Arc<dyn Tenure>,
    fence: Option<Fence>,
    /// The lock behind the fence, if the seat is outside the store.
    seized: Option<Arc<Guard>>,
}

impl Term {
    /// This leader, as observers see it.
    pub fn leader(&self) -> Leader {
        self.tenure.leader()
    }

    /// What makes the store refuse this leader's writes once it has a successor. Only an election
    /// [without a store](Election::on) has none.
    pub fn fence(&self) -> Option<&Fence> {
        self.fence.as_ref()
    }

    /// Whether the term goes on. Once false, it stays false.
    pub fn is_leader(&self) -> bool {
        !self.remaining().is_zero()
    }

    /// How long the term is sure to last even if no renewal succeeds.
    pub fn remaining(&self) -> Duration {
        self.seized
            .iter()
            .map(|guard| guard.remaining())
            .fold(self.tenure.deadline().remaining(), Duration::min)
    }

    /// How long work has to stop after the term is [lost](Self::lost), before a successor starts.
    pub fn grace(&self) -> Duration {
        self.tenure.grace()
    }

    /// Resolves when the term ends, which is before a successor's begins.
    pub async fn lost(&self) {
        match &self.seized {
            None => self.tenure.deadline().passed().await,
            Some(guard) => tokio::select! {
                () = self.tenure.deadline().passed() => {}
                () = guard.lost() => {}
            },
        }
    }
}

/// A won election. The term ends with [`resign`](Self::resign) or, in the background, when this is
/// dropped.
#[must_use = "dropping it resigns"]
pub struct Leadership(Term);

impl Leadership {
    /// Ends the term and hands over at once.
    pub async fn resign(self) -> Result<()> {
        let unfenced = match &self.seized {
            Some(guard) => guard.withdraw().await,
            None => Ok(()),
        };
        self.tenure.resign().await.and(unfenced)
    }
}

impl std::ops::Deref for Leadership {
    type Target = Term;

    fn deref(&self) -> &Term {
        &self.0
    }
}

impl Drop for Leadership {
    fn drop(&mut self) {
        self.seized.iter().for_each(|guard| guard.abandon());
        self.tenure.abandon();
    }
}

struct StoreTenure {
    guard: Guard,
    identity: String,
}

#[async_trait::async_trait]
impl Tenure for StoreTenure {
    fn leader(&self) -> Leader {
        Leader { identity: self.identity.clone(), term: self.guard.token() }
    }

    fn deadline(&self) -> &Deadline {
        self.guard.deadline()
    }

    fn grace(&self) -> Duration {
        self.guard.grace()
    }

    fn abandon(&self) {
        self.guard.abandon();
    }

    async fn resign(&self) -> Result<()> {
        self.guard.withdraw().await
    }
}
