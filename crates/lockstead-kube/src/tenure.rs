//! Keeping a Lease that was won, and giving it up.

use std::{sync::Arc, time::Duration};

use lockstead_core::{
    Error, Result,
    seam::{Leader, Tenure},
    time::Deadline,
};
use tokio::sync::watch;

use crate::{api::Api, record::Record, timing::within};

/// How often a write is tried in a row while others change the Lease without taking it.
const ATTEMPTS: usize = 4;

/// The leader's end of a term.
struct LeaseTenure {
    leader: Leader,
    deadline: Arc<Deadline>,
    grace: Duration,
    is_abandoned: watch::Sender<bool>,
    ending: watch::Receiver<Option<Result<()>>>,
}

/// The end that talks to the API server.
pub(crate) struct Renewer {
    api: Arc<Api>,
    leader: Leader,
    record: Record,
    sent: Duration,
    deadline: Arc<Deadline>,
    is_abandoned: watch::Receiver<bool>,
    ending: watch::Sender<Option<Result<()>>>,
}

/// Starts the term of a claim that was sent at `sent`.
pub(crate) fn begin(
    api: Arc<Api>,
    identity: &str,
    record: Record,
    sent: Duration,
) -> (Arc<dyn Tenure>, Renewer) {
    let leader = Leader { identity: identity.to_owned(), term: record.transitions().into() };
    let deadline =
        Arc::new(Deadline::new(Arc::clone(&api.clock), sent + api.timing.renew_deadline));
    let (abandon, is_abandoned) = watch::channel(false);
    let (ending, ended) = watch::channel(None);
    let hold = LeaseTenure {
        leader: leader.clone(),
        deadline: Arc::clone(&deadline),
        grace: api.timing.grace(),
        is_abandoned: abandon,
        ending: ended,
    };
    (Arc::new(hold), Renewer { api, leader, record, sent, deadline, is_abandoned, ending })
}

impl Renewer {
    pub async fn run(mut self) {
        let api = Arc::clone(&self.api);
        let deadline = Arc::clone(&self.deadline);
        tokio::select! {
            biased;
            () = deadline.passed() => {}
            () = self.keep_renewing() => deadline.cut_short(),
        }
        // The leader's work may still be stopping, and a release would take away its grace.
        tokio::select! {
            _ = self.is_abandoned.wait_for(|is| *is) => {}
            () = api.clock.sleep_until(deadline.at() + api.timing.grace()) => {}
        }
        let released = release(&api, &self.leader.identity, Some(self.record)).await;
        self.ending.send_replace(Some(released));
    }

    /// Returns once the Lease is no longer this leader's.
    async fn keep_renewing(&mut self) {
        loop {
            self.api.clock.sleep_until(self.sent + self.api.timing.retry).await;
            match self.renew().await {
                Ok(true) => self.deadline.extend_to(self.sent + self.api.timing.renew_deadline),
                Ok(false) => return,
                Err(error) => tracing::warn!("the term ends unless a renewal succeeds: {error}"),
            }
        }
    }

    async fn renew(&mut self) -> Result<bool> {
        let api = &self.api;
        for _ in 0..ATTEMPTS {
            self.sent = api.clock.now();
            let renewal = self.record.renewed(&self.leader, api.timing.lease, api.clock.wall())?;
            if let Some(stored) = api.write(&renewal).await? {
                self.record = stored;
                return Ok(true);
            }
            // A label, a renewal whose reply was lost and a deletion all leave the term as it was.
            let found = api.read().await?;
            if found.is_stored() && found.holder() != Some(&self.leader.identity) {
                self.record = found;
                return Ok(false);
            }
            self.record = found;
        }
        Err(api.about("renew", contended()))
    }
}

/// Frees the Lease if `identity` holds it. `known` saves a read.
pub(crate) async fn release(api: &Api, identity: &str, mut known: Option<Record>) -> Result<()> {
    let attempts = async {
        for _ in 0..ATTEMPTS {
            let record = match known.take().filter(Record::is_stored) {
                Some(record) => record,
                None => api.read().await?,
            };
            if record.holder() != Some(identity)
                || api.write(&record.released(api.clock.wall())?).await?.is_some()
            {
                return Ok(());
            }
        }
        Err(api.about("release", contended()))
    };
    within(&*api.clock, api.timing.call, attempts).await.unwrap_or_else(|| {
        Err(api.about("release", Error::outcome_unknown("the API server did not answer in time")))
    })
}

fn contended() -> Error {
    Error::unavailable("something else keeps changing it")
}

#[async_trait::async_trait]
impl Tenure for LeaseTenure {
    fn leader(&self) -> Leader {
        self.leader.clone()
    }

    fn deadline(&self) -> &Deadline {
        &self.deadline
    }

    fn grace(&self) -> Duration {
        self.grace
    }

    fn abandon(&self) {
        self.deadline.cut_short();
        self.is_abandoned.send_replace(true);
    }

    async fn resign(&self) -> Result<()> {
        self.abandon();
        let mut ending = self.ending.clone();
        let ending = ending.wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone());
        ending.unwrap_or_else(|| Err(stopped()))
    }
}

impl Drop for LeaseTenure {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// The task behind a candidacy ends early only with its runtime.
pub(crate) fn stopped() -> Error {
    Error::unavailable("the async runtime that ran the election has shut down")
}
