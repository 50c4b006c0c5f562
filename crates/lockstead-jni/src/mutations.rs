//! `UPDATE` and `DELETE`. Java asks for one step at a time, so that an interrupt falls between two.

use lockstead::{
    Error, Result,
    query::{Mutation, MutationRun},
};
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::{
    handles::{self, Handle, Kept},
    queries::{Statement, and_rows},
    reply::Reply,
};

pub(crate) struct Running(Mutex<MutationRun>);

impl Kept for Running {
    fn gone() -> Error {
        handles::closed("the statement")
    }
}

/// Replies with the handle of a run, which has changed nothing yet.
#[derive(Deserialize)]
pub(crate) struct StartMutation {
    statement: Statement,
}

impl StartMutation {
    pub(crate) async fn run(self) -> Result<Reply> {
        let Self { mut statement } = self;
        let mutation = statement.text.parse::<Mutation>()?.bind(&statement.take_parameters())?;
        let run = statement.collection(&mutation.query)?.mutate(mutation)?.start()?;
        Reply::of(Handle::new(Running(run.into()), Some(statement.service.0)))
    }
}

/// Replies with whether it took a step, the counts so far, and the step's rows.
#[derive(Deserialize)]
pub(crate) struct StepMutation {
    run: Handle<Running>,
}

impl StepMutation {
    pub(crate) async fn run(self) -> Result<Reply> {
        let running = self.run.get()?;
        let mut run = running.0.lock().await;
        let rows = run.next().await?;
        let reply =
            Reply::of(rows.is_some())?.and(run.progress().changed)?.and(run.progress().matched)?;
        Ok(and_rows(reply, &rows.unwrap_or_default()))
    }
}
