//! Workers. The library claims, renews and reports, and its handlers pass each attempt to Java.

use async_channel::Receiver;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lockstead::{
    Error, Result, Store, Value,
    workflow::{Assignment, Attempt, Consequence, Failure, Graph, TaskType},
};
use serde::Deserialize;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{
    documents::Json,
    handles::{self, Handle, Kept},
    leases::{Held, KeptLease},
    reply::Reply,
    stores::{Nanos, ServiceRef},
};

/// Where the library's handler waits for Java's.
pub(crate) type EndingSender = oneshot::Sender<Result<Value, Failure>>;

pub(crate) struct RunningWorker {
    store: Handle<Store>,
    /// One for each type of task. They close when the worker has ended.
    attempts: Vec<Receiver<(Attempt, EndingSender)>>,
    stop: CancellationToken,
    ending: Shared<BoxFuture<'static, Result<()>>>,
}

impl Kept for RunningWorker {
    fn gone() -> Error {
        handles::closed("the worker")
    }
}

#[derive(Deserialize)]
struct Handled {
    kind: TaskType,
    concurrency: i32,
}

#[derive(Deserialize)]
pub(crate) struct StartWorker {
    service: ServiceRef,
    name: Option<String>,
    lease: Option<Nanos>,
    types: Vec<Handled>,
}

impl StartWorker {
    pub(crate) async fn run(self) -> Result<Reply> {
        // A Java thread cannot be dropped, and so gets the grace to answer its interruption.
        let mut worker = self.service.get()?.workflows().worker().cooperative();
        if let Some(name) = self.name {
            worker = worker.name(name);
        }
        if let Some(lease) = self.lease {
            worker = worker.lease(lease.into());
        }
        let mut attempts = Vec::new();
        for Handled { kind, concurrency } in self.types {
            let (to_java, receiver) = async_channel::bounded(1);
            let pass_on = move |attempt: Attempt, _: serde::de::IgnoredAny| {
                let to_java = to_java.clone();
                async move {
                    let (sender, ending) = oneshot::channel();
                    let _ = to_java.send((attempt, sender)).await;
                    ending.await.unwrap_or_else(|_| Err("its worker was closed".into()))
                }
            };
            worker = worker.handle(kind, usize::try_from(concurrency).unwrap_or(0), pass_on);
            attempts.push(receiver);
        }
        worker.check()?;
        let stop = CancellationToken::new();
        let task = tokio::spawn(worker.run_until(stop.clone().cancelled_owned()));
        let ending =
            task.map(|ended| ended.map_err(|e| Error::internal(format!("a worker: {e}")))?);
        let store = self.service.0;
        let running = RunningWorker { store, attempts, stop, ending: ending.boxed().shared() };
        Reply::of(Handle::new(running, Some(store)))
    }
}

/// Waits for an attempt of the type at `place`. There is none once the worker has ended.
#[derive(Deserialize)]
pub(crate) struct NextAttempt {
    worker: Handle<RunningWorker>,
    place: usize,
}

impl NextAttempt {
    pub(crate) async fn run(self) -> Result<Reply> {
        let Ok(worker) = self.worker.get() else { return Ok(Reply::empty()) };
        let attempts = worker.attempts.get(self.place).ok_or_else(RunningWorker::gone)?;
        while let Ok((attempt, ending)) = attempts.recv().await {
            // It may have been lost while every thread was busy.
            if !attempt.remaining().is_zero() {
                let assignment = Assignment::clone(&attempt);
                return Held::Task(attempt, ending).keep(Some(worker.store))?.and(assignment);
            }
            let _ = ending.send(Err(Failure::new(Consequence::NotStarted, "no thread was free")));
        }
        Ok(Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct ReportProgress {
    attempt: Handle<KeptLease>,
    percent: u8,
    note: String,
}

impl ReportProgress {
    pub(crate) async fn run(self) -> Result<Reply> {
        let attempt = self.attempt.attempt().await?;
        attempt.progress(self.percent, self.note).await.map(|()| Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct StartSubRun {
    attempt: Handle<KeptLease>,
    graph: Graph,
}

impl StartSubRun {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.attempt.attempt().await?.start_sub_run(&self.graph).await?.id())
    }
}

#[derive(Deserialize)]
enum Ending {
    Result(Json),
    Failure(Consequence, String),
}

#[derive(Deserialize)]
pub(crate) struct EndAttempt {
    attempt: Handle<KeptLease>,
    ending: Ending,
}

impl EndAttempt {
    pub(crate) async fn run(self) -> Result<Reply> {
        let unfit = |error: Error| Failure::new(Consequence::GiveUp, error.context("the result"));
        let ending = match self.ending {
            Ending::Result(result) => result.parse().map_err(unfit),
            Ending::Failure(consequence, message) => Err(Failure::new(consequence, message)),
        };
        if let Ok(Held::Task(_, sender)) = self.attempt.end().await {
            let _ = sender.send(ending);
        }
        Ok(Reply::empty())
    }
}

/// Makes a worker finish the tasks in hand, and take no more.
#[derive(Deserialize)]
pub(crate) struct StopWorker {
    worker: Handle<RunningWorker>,
}

impl StopWorker {
    pub(crate) async fn run(self) -> Result<Reply> {
        if let Ok(worker) = self.worker.get() {
            worker.stop.cancel();
        }
        Ok(Reply::empty())
    }
}

/// Waits until a worker has ended, and forgets it.
#[derive(Deserialize)]
pub(crate) struct AwaitWorker {
    worker: Handle<RunningWorker>,
}

impl AwaitWorker {
    pub(crate) async fn run(self) -> Result<Reply> {
        let ending = self.worker.get()?.ending.clone();
        let ended = ending.await;
        let _ = self.worker.take();
        ended.map(|()| Reply::empty())
    }
}
