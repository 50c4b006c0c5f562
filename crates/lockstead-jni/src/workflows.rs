//! Submitting runs, and looking after them.

use std::path::PathBuf;

use lockstead::{
    Error, ErrorKind, Result,
    workflow::{Graph, Run, RunFilter, RunState, Schedule, parse_time},
};
use serde::Deserialize;

use crate::{reply::Reply, stores::ServiceRef};

/// Checks a file or a text, and replies with its graph.
#[derive(Deserialize)]
pub(crate) struct ReadGraph {
    file: Option<PathBuf>,
    #[serde(default)]
    text: String,
}

impl ReadGraph {
    pub(crate) async fn run(self) -> Result<Reply> {
        let read = move || match self.file {
            None => Graph::read(self.text.as_bytes()),
            Some(path) => std::fs::File::open(&path)
                .map_err(|cause| Error::new(ErrorKind::NotFound, cause.to_string()))
                .and_then(Graph::read)
                .map_err(|error| error.context(path.display())),
        };
        let graph = tokio::task::spawn_blocking(read).await;
        Reply::of(graph.map_err(|cause| Error::internal(format!("a graph: {cause}")))??)
    }
}

#[derive(Deserialize)]
pub(crate) struct Submit {
    service: ServiceRef,
    id: Option<String>,
    graph: Graph,
}

impl Submit {
    pub(crate) async fn run(self) -> Result<Reply> {
        let workflows = self.service.get()?.workflows();
        let run = match self.id {
            Some(id) => workflows.submit_as(id, &self.graph).await?,
            None => workflows.submit(&self.graph).await?,
        };
        Reply::of(run.id())
    }
}

#[derive(Deserialize)]
struct RunRef(ServiceRef, String);

impl RunRef {
    fn get(self) -> Result<Run> {
        Ok(self.0.get()?.workflows().run(self.1))
    }
}

#[derive(Deserialize)]
pub(crate) struct GetRun {
    run: RunRef,
    once_ended: bool,
}

impl GetRun {
    pub(crate) async fn run(self) -> Result<Reply> {
        let run = self.run.get()?;
        Reply::of(if self.once_ended { run.wait().await? } else { run.status().await? })
    }
}

#[derive(Deserialize)]
pub(crate) struct GetResult {
    run: RunRef,
    task: String,
}

impl GetResult {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.run.get()?.result(&self.task).await?)
    }
}

#[derive(Deserialize)]
enum Change {
    Cancel,
    Retry,
    Remove,
}

#[derive(Deserialize)]
pub(crate) struct ChangeRun {
    run: RunRef,
    change: Change,
}

impl ChangeRun {
    pub(crate) async fn run(self) -> Result<Reply> {
        let run = self.run.get()?;
        match self.change {
            Change::Cancel => run.cancel().await?,
            Change::Retry => run.retry().await?,
            Change::Remove => run.remove().await?,
        }
        Ok(Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct ListRuns {
    service: ServiceRef,
    state: Option<RunState>,
    since: Option<String>,
    before: Option<String>,
    limit: usize,
    cursor: Option<String>,
}

impl ListRuns {
    pub(crate) async fn run(self) -> Result<Reply> {
        let time = |text: Option<String>| text.as_deref().map(parse_time).transpose();
        let filter = RunFilter {
            state: self.state,
            ended_since: time(self.since)?,
            ended_before: time(self.before)?,
        };
        Reply::of(
            self.service
                .get()?
                .workflows()
                .page(&filter, self.limit, self.cursor.as_deref())
                .await?,
        )
    }
}

#[derive(Deserialize)]
pub(crate) struct DeclareSchedule {
    service: ServiceRef,
    name: String,
    schedule: Schedule,
}

impl DeclareSchedule {
    pub(crate) async fn run(self) -> Result<Reply> {
        let schedule = self.service.get()?.workflows().schedule(self.name);
        schedule.declare(&self.schedule).await.map(|()| Reply::empty())
    }
}

#[derive(Deserialize)]
enum ScheduleChange {
    Pause,
    Resume,
    Remove,
}

#[derive(Deserialize)]
pub(crate) struct ChangeSchedule {
    service: ServiceRef,
    name: String,
    change: ScheduleChange,
}

impl ChangeSchedule {
    pub(crate) async fn run(self) -> Result<Reply> {
        let schedule = self.service.get()?.workflows().schedule(self.name);
        match self.change {
            ScheduleChange::Pause => schedule.pause().await?,
            ScheduleChange::Resume => schedule.resume().await?,
            ScheduleChange::Remove => schedule.remove().await?,
        }
        Ok(Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct ListSchedules {
    service: ServiceRef,
}

impl ListSchedules {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.service.get()?.workflows().schedules().await?)
    }
}
