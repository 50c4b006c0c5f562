//! Running tasks with async functions.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use lockstead_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};

use super::{
    Attempt, ClaimOptions, Consequence, Failure, TaskType, Workflows, transition::timed_out,
};
use crate::{
    context::{Backoff, process_name},
    lease::{DEFAULT_LEASE, renew_every, retry_renewal_every},
};

/// The most tasks of one type that a worker does at once.
pub const MAX_CONCURRENCY: usize = 4096;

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

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types: Vec<_> = self.handlers.iter().map(|(kind, ..)| kind).collect();
        f.debug_struct("Worker")
            .field("name", &self.name)
            .field("types", &types)
            .finish_non_exhaustive()
    }
}

impl Workflows {
    /// A worker that has no handlers yet.
    pub fn worker(&self) -> Worker {
        let workflows = self.clone();
        let name = process_name();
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
                crate::documents::json::exact(&result)
                    .map_err(|e| give_up(format!("the result: {e}")))
            };
            work.boxed()
        };
        self.handlers.push((kind.into(), concurrency, Arc::new(typed)));
        self
    }

    /// Refuses the settings that [`run`](Self::run) would refuse.
    pub fn check(&self) -> Result<()> {
        for (kind, concurrency, _) in &self.handlers {
            ClaimOptions { kind: kind.clone(), name: self.name.clone(), lease: self.lease }
                .check()?;
            if !(1..=MAX_CONCURRENCY).contains(concurrency) {
                let fault = format!("a concurrency is from 1 to {MAX_CONCURRENCY}");
                return Err(Error::invalid(fault));
            }
        }
        Ok(())
    }

    /// Works until the store shuts down, through any outage, and then finishes the tasks in hand.
    pub async fn run(self) -> Result<()> {
        self.run_until(std::future::pending()).await
    }

    /// Like [`run`](Self::run), but it also drains and returns once `stop` resolves. Dropping the
    /// future drops the tasks in hand, which others take over after a lease.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Result<()> {
        self.check()?;
        let dependent = self.workflows.storage.dependent();
        let draining = watch::Sender::new(false);
        let mut loops = JoinSet::new();
        for (kind, concurrency, handler) in self.handlers {
            let options = ClaimOptions { kind, name: self.name.clone(), lease: self.lease };
            let workflows = self.workflows.clone();
            let is_cooperative = self.is_cooperative;
            let worker_loop = WorkerLoop {
                workflows,
                options,
                handler,
                is_cooperative,
                draining: draining.subscribe(),
            };
            for _ in 0..concurrency {
                loops.spawn(worker_loop.clone().work());
            }
        }
        let mut ending = tokio::select! {
            () = stop => Ok(()),
            () = dependent.stopping() => Ok(()),
            error = self.workflows.storage.backend().failure() => Err(error),
            Some(Ok(failed)) = loops.join_next() => failed,
        };
        draining.send_replace(true);
        while let Some(drained) = loops.join_next().await {
            ending = ending.and(drained.unwrap_or(Ok(())));
        }
        ending
    }
}

/// Does one task at a time.
#[derive(Clone)]
struct WorkerLoop {
    workflows: Workflows,
    options: ClaimOptions,
    handler: Handler,
    is_cooperative: bool,
    draining: watch::Receiver<bool>,
}

impl WorkerLoop {
    async fn work(mut self) -> Result<()> {
        let mut backoff = Backoff::after_failure();
        loop {
            let claimed = tokio::select! {
                biased;
                _ = self.draining.wait_for(|is_draining| *is_draining) => return Ok(()),
                claimed = self.workflows.claim(&self.options, Duration::MAX) => claimed,
            };
            let mut next = match claimed {
                Err(error) if error.is_transient() => {
                    self.pause(&error, &mut backoff).await;
                    continue;
                }
                claimed => claimed?,
            };
            backoff.reset();
            while let Some(attempt) = next.take() {
                match self.execute(&attempt).await {
                    Some(Err(failure)) if failure.consequence == Consequence::NotStarted => {
                        tracing::warn!("{}; the task is given back", failure.message);
                        self.report(&attempt, Err(failure), false).await?;
                        // Other workers get a chance at it.
                        self.workflows.engine().context.timer.sleep(NOT_STARTED_PAUSE).await;
                    }
                    Some(ending) => next = self.report(&attempt, ending, true).await?,
                    None => {}
                }
            }
        }
    }

    async fn pause(&self, error: &Error, backoff: &mut Backoff) {
        tracing::warn!("{error}; the worker will try again");
        self.workflows.engine().context.timer.sleep(backoff.next_pause()).await;
    }

    /// How the handler ended, unless the attempt was lost first.
    async fn execute(&self, attempt: &Attempt) -> Option<Ending> {
        let context = &self.workflows.engine().context;
        let timer = &context.timer;
        let shared = &attempt.0;
        // A task of its own, so that neither a panic nor a busy handler stops the renewals.
        let mut work = JoinSet::new();
        work.spawn((self.handler)(attempt.clone()));
        let renew = async {
            let mut backoff = Backoff::after_failure();
            loop {
                timer.sleep(renew_every(shared.lease)).await;
                while attempt.renew(None).await.is_err() {
                    timer.sleep(backoff.next_pause().min(retry_renewal_every(shared.lease))).await;
                }
                backoff.reset();
            }
        };
        let ended = tokio::select! {
            biased;
            () = attempt.lost() => None,
            _ = context.backend.failure() => {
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
            timer.until(timer.after(attempt.grace() * 3 / 4), work.join_next()).await;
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
        let mut backoff = Backoff::after_failure();
        loop {
            let next = (wants_next && !*self.draining.borrow()).then_some(&self.options);
            match self.workflows.complete_and_claim(attempt.fence(), &ending, next).await {
                Err(error) if error.is_transient() => self.pause(&error, &mut backoff).await,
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
