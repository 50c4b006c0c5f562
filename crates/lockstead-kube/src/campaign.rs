//! One candidacy, from standing to release. It is a task of its own, so that a caller who goes away
//! cannot interrupt a write and leave the Lease held.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use lockstead_core::{Error, Result, seam::Tenure};
use tokio::sync::{OwnedMutexGuard, oneshot};

use crate::{api::Api, failure::Refusals, observation::Observation, record::Record, tenure};

/// What one candidacy leaves to the next, so that an error restarts no wait.
#[derive(Default)]
pub(crate) struct Memory {
    observation: Observation,
    refusals: Refusals,
}

pub(crate) struct Candidacy {
    pub api: Arc<Api>,
    pub identity: Arc<str>,
    /// Held to the end, so that a record with this identity is never another live term's.
    pub memory: OwnedMutexGuard<Memory>,
    pub caller: oneshot::Sender<Result<Arc<dyn Tenure>>>,
}

enum Ending {
    Won { record: Record, sent: Duration },
    Failed { error: Error, may_hold: bool },
    Withdrawn,
}

impl Candidacy {
    pub async fn run(mut self) {
        let ending = self.stand().await;
        let Self { api, identity, mut memory, caller } = self;
        match ending {
            Ending::Withdrawn => {}
            Ending::Won { record, sent } => {
                *memory = Memory::default();
                let (tenure, renewer) = tenure::begin(api, &identity, record, sent);
                // If the caller has gone, this drops the tenure, which abandons it.
                drop(caller.send(Ok(tenure)));
                renewer.run().await;
            }
            Ending::Failed { error, may_hold } => {
                drop(caller.send(Err(memory.refusals.weigh(error, api.clock.now()))));
                if may_hold && let Err(error) = tenure::release(&api, &identity, None).await {
                    tracing::debug!("a claim that may have been stored has to run out: {error}");
                }
            }
        }
    }

    async fn stand(&mut self) -> Ending {
        let api = Arc::clone(&self.api);
        let mut hints = self.api.hints();
        loop {
            let read = tokio::select! {
                biased;
                () = self.caller.closed() => return Ending::Withdrawn,
                read = api.read() => read,
            };
            let record = match read {
                Ok(record) => record,
                Err(error) => return Ending::Failed { error, may_hold: false },
            };
            let now = api.clock.now();
            let free_at =
                self.memory.observation.free_at(&record, &self.identity, api.timing.lease, now);
            let mut next_look = now + api.timing.retry;
            if now < free_at {
                next_look = next_look.min(free_at);
            } else {
                match self.claim(&record).await {
                    Ok(Some(record)) => return Ending::Won { record, sent: now },
                    Ok(None) => {}
                    Err(error) => return Ending::Failed { may_hold: error.is_transient(), error },
                }
            }
            self.memory.refusals.end();
            tokio::select! {
                biased;
                () = self.caller.closed() => return Ending::Withdrawn,
                _ = hints.next() => {}
                () = api.clock.sleep_until(next_look) => {}
            }
        }
    }

    async fn claim(&self, record: &Record) -> Result<Option<Record>> {
        let claim = record.claimed(&self.identity, self.api.timing.lease, self.api.clock.wall())?;
        self.api.write(&claim).await
    }
}
