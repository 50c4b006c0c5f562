//! Events, worked out from the differences between one sight of a run and the next.

use std::collections::{HashMap, VecDeque};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{Error, ErrorKind, Result};
use serde::Serialize;
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::{Progress, Run, RunState, RunStatus, TaskState, Workflows};

/// How many runs that have ended are remembered, so that a late notification repeats nothing.
const REMEMBERED: usize = 4096;

/// Something that has happened to a run.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Event {
    /// It was submitted or retried.
    RunStarted { run: String },
    /// A worker claimed a task.
    TaskStarted { run: String, task: String, attempt: u32 },
    /// A task said how far it has come.
    TaskProgressed { run: String, task: String, progress: Progress },
    /// A task reached a [final](TaskState::is_final) state.
    TaskEnded { run: String, task: String, state: TaskState, error: Option<String> },
    /// The run ended.
    RunEnded { run: String, state: RunState },
}

/// What has been reported of a run.
#[derive(Default)]
struct Seen {
    ending: Option<(RunState, Option<u64>)>,
    tasks: Vec<(u32, Option<TaskState>, Option<Progress>)>,
}

impl Seen {
    fn advance(&mut self, status: &RunStatus) -> Vec<Event> {
        let run = || status.id.clone();
        let mut events = Vec::new();
        let ending = (status.state != RunState::Running).then_some((status.state, status.ended_ms));
        if self.ending.is_some() && self.ending == ending {
            return events;
        }
        if status.state != RunState::Damaged && (self.tasks.is_empty() || self.ending.is_some()) {
            events.push(Event::RunStarted { run: run() });
        }
        self.tasks.resize(status.tasks.len(), Default::default());
        for (now, (attempts, end, progress)) in status.tasks.iter().zip(&mut self.tasks) {
            let task = || now.id.clone();
            let state = now.state;
            let started = |attempt| Event::TaskStarted { run: run(), task: task(), attempt };
            events.extend((*attempts..now.attempts).map(|before| started(before + 1)));
            if let Some(progress) = now.progress.clone().filter(|_| now.progress != *progress) {
                events.push(Event::TaskProgressed { run: run(), task: task(), progress });
            }
            if state.is_final() && (*end != Some(state) || *attempts < now.attempts) {
                events.push(Event::TaskEnded {
                    run: run(),
                    task: task(),
                    state,
                    error: now.error.clone(),
                });
            }
            *attempts = now.attempts;
            *end = state.is_final().then_some(state);
            *progress = now.progress.clone();
        }
        self.ending = ending;
        events.extend(ending.map(|(state, _)| Event::RunEnded { run: run(), state }));
        events
    }
}

impl Run {
    /// Everything that has happened to the run, and then what happens, until it ends. Events that
    /// are seen together come in the order of the graph.
    pub fn events(&self) -> BoxStream<'static, Result<Event>> {
        let changes = self.workflows.engine().changed.subscribe();
        let start = (self.clone(), changes, Seen::default());
        let batches = stream::try_unfold(start, async |(run, mut changes, mut seen)| {
            while seen.ending.is_none() {
                let events =
                    run.look().await?.map(|status| seen.advance(&status)).unwrap_or_default();
                if !events.is_empty() {
                    return Ok(Some((stream::iter(events).map(Ok), (run, changes, seen))));
                }
                let changed =
                    async { while changes.recv().await.is_ok_and(|id| id != run.id()) {} };
                tokio::select! {
                    () = changed => {}
                    () = run.workflows.engine().context.timer.next_poll() => {}
                }
            }
            Ok::<_, Error>(None)
        });
        batches.try_flatten().boxed()
    }
}

struct Observer {
    workflows: Workflows,
    changes: Receiver<String>,
    seen: HashMap<String, Seen>,
    ended: VecDeque<String>,
    unchecked: Vec<String>,
}

impl Workflows {
    /// What happens to any run from when this returns. It is a view and no log: a run that starts
    /// and ends while notifications are lost or the reader is slow can be missed.
    pub async fn events(&self) -> Result<BoxStream<'static, Result<Event>>> {
        let engine = self.engine();
        let changes = engine.changed.subscribe();
        engine.follow(None).await?;
        let workflows = self.clone();
        let (seen, ended) = Default::default();
        let mut observer =
            Observer { workflows, changes, seen, ended, unchecked: engine.cache().ids() };
        while !observer.unchecked.is_empty() {
            observer.next().await?;
        }
        let batches = stream::try_unfold(observer, async |mut observer| {
            Ok::<_, Error>(Some((stream::iter(observer.next().await?).map(Ok), observer)))
        });
        Ok(batches.try_flatten().boxed())
    }
}

impl Observer {
    async fn next(&mut self) -> Result<Vec<Event>> {
        let engine = self.workflows.engine();
        let Some(id) = self.unchecked.pop() else {
            let change = tokio::select! {
                biased;
                change = self.changes.recv() => change,
                () = engine.context.closed.cancelled() => return Err(Error::shut_down()),
                error = engine.context.backend.failure() => return Err(error),
            };
            match change {
                Ok(id) => self.unchecked.push(id),
                Err(RecvError::Lagged(_) | RecvError::Closed) => {
                    self.unchecked = engine.cache().ids();
                    let open = self.seen.iter().filter(|(_, seen)| seen.ending.is_none());
                    self.unchecked.extend(open.map(|(id, _)| id.clone()));
                }
            }
            return Ok(Vec::new());
        };
        let status = match self.workflows.run(&id).status().await {
            Err(error) if error.is_transient() => {
                self.unchecked.push(id);
                engine.context.timer.next_poll().await;
                return Ok(Vec::new());
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.seen.remove(&id);
                return Ok(Vec::new());
            }
            status => status?,
        };
        let events = self.seen.entry(id.clone()).or_default().advance(&status);
        if let Some(Event::RunEnded { .. }) = events.last() {
            self.ended.push_back(id);
        }
        if self.ended.len() > REMEMBERED
            && let Some(oldest) = self.ended.pop_front()
            && self.seen.get(&oldest).is_some_and(|seen| seen.ending.is_some())
        {
            self.seen.remove(&oldest);
        }
        Ok(events)
    }
}
