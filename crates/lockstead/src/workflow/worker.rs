//! Running tasks with async functions.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use lockstead_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};

use super::{Attempt, Claimant, Consequence, Failure, TaskType, Workflows, transition::timed_out};
use crate::lock::{DEFAULT_LEASE, process_name};

/// The most tasks of one type that a worker does at once.
pub const MAX_CONCURRENCY: usize = 4096;

/// How long a worker waits before it asks a failing store again.
const RETRY: Duration = Duration::from_millis(500);

/// How long a worker waits after it could not start a task.
const NOT_STARTED_PAUSE: Duration = Duration::from_secs(1);

type Ending = Result<Value, Failure>;
type Handler = Arc<dyn Fn(Attempt) -> BoxFuture<'static, Ending> + Send + Sync>;

/// Does the tasks of some types. Any number may run, in any processes, and none leads.
#[must_use = "a worker does nothing until it runs"]
pub struct Worker {
    workflows: Workflows,
    name: String,
    lease: Duration,
    is_cooperative: bool,
    handlers: Vec<(TaskType, usize, Handler)>,
}

impl Workflows {
    /// A worker that has no handlers yet.
    pub fn worker(&self) -> Worker {
        let (workflows, name) = (self.clone(), process_name());
        Worker {
            workflows,
            name,
            lease: DEFAULT_LEASE,
            is_cooperative: false,
            handlers: Vec::new(),
        }
    }
}

impl Worker {
    /// What a run's status calls it; by default, its host and process id.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How long its tasks wait for it if it dies; see [`DEFAULT_LEASE`]. It renews by itself.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Gives a handler whose attempt is [lost](Attempt::lost) most of the [grace](Attempt::grace) to
    /// stop by itself, instead of dropping it at once.
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    /// Does up to `concurrency` tasks of a type at once. The handler gets the task's input, and
    /// returns its result. One that panics has failed its attempt.
    pub fn handle<I, O, F>(
        mut self,
        kind: impl Into<TaskType>,
        concurrency: usize,
        handler: impl Fn(Attempt, I) -> F + Send + Sync + 'static,
    ) -> Self
    where
        I: DeserializeOwned + Send,
        O: Serialize,
        F: Future<Output = Result<O, Failure>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        let typed = move |attempt: Attempt| {
            let handler = Arc::clone(&handler);
            let give_up = |fault| Failure::new(Consequence::GiveUp, fault);
            let work = async move {
                let input = <I as Deserialize>::deserialize(&attempt.input)
                    .map_err(|e| give_up(format!("the input does not fit its type: {e}")))?;
                let result = handler(attempt, input).await?;
                crate::json::exact(&result).map_err(|e| give_up(format!("the result: {e}")))
            };
            work.boxed()
        };
        self.handlers.push((kind.into(), concurrency, Arc::new(typed)));
        self
    }

    /// Works until the store shuts down, through any outage, and then finishes the tasks in hand.
    pub async fn run(self) -> Result<()> {
        self.run_until(std::future::pending()).await
    }

    /// Like [`run`](Self::run), but it also drains and returns once `stop` resolves. Dropping the
    /// future drops the tasks in hand, which others take over after a lease.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (dependent, draining) = (self.workflows.0.dependent(), watch::Sender::new(false));
        let mut hands = JoinSet::new();
        for (kind, concurrency, handler) in self.handlers {
            let claimant = Claimant { kind, name: self.name.clone(), lease: self.lease };
            claimant.check()?;
            if !(1..=MAX_CONCURRENCY).contains(&concurrency) {
                return Err(Error::invalid(format!(
                    "a concurrency is from 1 to {MAX_CONCURRENCY}"
                )));
            }
            let (workflows, is_cooperative) = (self.workflows.clone(), self.is_cooperative);
            let hand = Hand {
                workflows,
                claimant,
                handler,
                is_cooperative,
                draining: draining.subscribe(),
            };
            (0..concurrency).for_each(|_| drop(hands.spawn(hand.clone().work())));
        }
        let mut ending = tokio::select! {
            () = stop => Ok(()),
            () = dependent.stopping() => Ok(()),
            error = self.workflows.0.backend().failure() => Err(error),
            Some(Ok(failed)) = hands.join_next() => failed,
        };
        draining.send_replace(true);
        while let Some(drained) = hands.join_next().await {
            ending = ending.and(drained.unwrap_or(Ok(())));
        }
        ending
    }
}

/// Does one task at a time.
#[derive(Clone)]
struct Hand {
    workflows: Workflows,
    claimant: Claimant,
    handler: Handler,
    is_cooperative: bool,
    draining: watch::Receiver<bool>,
}

impl Hand {
    async fn work(mut self) -> Result<()> {
        loop {
            let claimed = tokio::select! {
                biased;
                _ = self.draining.wait_for(|is_draining| *is_draining) => return Ok(()),
                claimed = self.workflows.claim(&self.claimant, Duration::MAX) => claimed,
            };
            let mut next = match claimed {
                Err(error) if error.is_transient() => self.pause(&error).await,
                claimed => claimed?,
            };
            while let Some(attempt) = next.take() {
                match self.execute(&attempt).await {
                    Some(Err(failure)) if failure.consequence == Consequence::NotStarted => {
                        tracing::warn!("{}; the task is given back", failure.message);
                        self.report(&attempt, Err(failure), false).await?;
                        // Other workers get a chance at it.
                        self.workflows.engine().table.sleep(NOT_STARTED_PAUSE).await;
                    }
                    Some(ending) => next = self.report(&attempt, ending, true).await?,
                    None => {}
                }
            }
        }
    }

    async fn pause(&self, error: &Error) -> Option<Attempt> {
        tracing::warn!("{error}; the worker will try again");
        self.workflows.engine().table.sleep(RETRY).await;
        None
    }

    /// How the handler ended, unless the attempt was lost first.
    async fn execute(&self, attempt: &Attempt) -> Option<Ending> {
        let (table, shared) = (&self.workflows.engine().table, &attempt.0);
        // A task of its own, so that neither a panic nor a busy handler stops the renewals.
        let mut work = JoinSet::new();
        work.spawn((self.handler)(attempt.clone()));
        let renew = async {
            let mut pause = shared.lease / 4;
            loop {
                table.sleep(pause).await;
                let is_renewed = attempt.renew(None).await.is_ok();
                pause = if is_renewed { shared.lease / 4 } else { RETRY.min(shared.lease / 8) };
            }
        };
        let ended = tokio::select! {
            biased;
            () = attempt.lost() => None,
            _ = table.backend.failure() => {
                shared.deadline.cut_short();
                None
            }
            ended = work.join_next() => ended,
            never = renew => never,
        };
        // A handler that has noticed its timeout first ends with an error of its own.
        let is_late = attempt.time_left() == Some(Duration::ZERO);
        if let Some(ended) = ended.filter(|_| !is_late) {
            return Some(ended.unwrap_or_else(|panic| Err(panic.into())));
        }
        let ending = is_late.then(|| Err(timed_out(&shared.task).into()));
        if self.is_cooperative {
            table.until(table.after(attempt.grace() * 3 / 4), work.join_next()).await;
        }
        work.shutdown().await;
        if ending.is_none() {
            tracing::warn!(
                "task {:?} of run {:?} was cancelled or lost, and is stopped",
                attempt.id,
                attempt.run
            );
        }
        ending
    }

    /// Records an ending, however long the store is away. Returns the next attempt, if that came with it.
    async fn report(
        &self,
        attempt: &Attempt,
        mut ending: Ending,
        wants_next: bool,
    ) -> Result<Option<Attempt>> {
        loop {
            let next = (wants_next && !*self.draining.borrow()).then_some(&self.claimant);
            match self.workflows.complete_and_claim(attempt.fence(), &ending, next).await {
                Err(error) if error.is_transient() => drop(self.pause(&error).await),
                Err(error) if error.kind() == ErrorKind::Invalid && ending.is_ok() => {
                    ending = Err(Failure::new(Consequence::GiveUp, error));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::LockLost | ErrorKind::Incompatible) =>
                {
                    tracing::warn!(
                        "the result of task {:?} of run {:?} was refused: {error}",
                        attempt.id,
                        attempt.run
                    );
                    return Ok(None);
                }
                reported => return reported,
            }
        }
    }
}
