//! `lockstead workflow`.

mod drawing;
mod list;
mod schedules;
mod show;
mod submit;
mod work;

use futures_util::TryStreamExt;
use lockstead::{
    ServiceName, json,
    lock::Fence,
    workflow::{Progress, Run},
};

use crate::{arguments::Qualified, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct RunPath {
    #[arg(value_name = "SERVICE/RUN")]
    run: Qualified<String>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a run from a TOML or JSON file, and print its id
    Submit(submit::Args),
    /// Do the tasks of one type with a command
    Work(work::Args),
    /// Show a service's runs
    List(list::Args),
    /// Show a service's schedules with their last and next runs, or pause, resume or remove one
    Schedules(schedules::Args),
    /// Draw a run's graph, with each task's state
    Show(RunPath),
    /// End a run, and stop its tasks
    Cancel(RunPath),
    /// Give new attempts to the tasks that kept a run from succeeding
    Retry(RunPath),
    /// Remove a run that has ended, before its time
    Remove(RunPath),
    /// Remove the runs whose time is up, as workers do every ten minutes
    Clean { service: ServiceName },
    /// Print what happens to one run until it ends, or to all, one JSON event a line
    Events { service: ServiceName, run: Option<String> },
    /// From a worker's command: say how far its task has come
    Progress {
        service: ServiceName,
        #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
        percent: u8,
        #[arg(default_value = "")]
        note: String,
        /// The task's fence
        #[arg(long, env = "LOCKSTEAD_FENCE", hide_env_values = true)]
        fence: Fence,
    },
}

impl RunPath {
    fn open(&self, context: &Context) -> lockstead::Result<Run> {
        Ok(self.run.service(&context.store)?.workflows().run(&self.run.name))
    }

    /// Acts on the run, and says how it stands then.
    async fn change(
        &self,
        context: &Context,
        act: impl AsyncFnOnce(&Run) -> lockstead::Result<()>,
    ) -> CommandResult {
        let run = self.open(context)?;
        act(&run).await?;
        let state = run.status().await?.state;
        let text = format!("{}: {state}.", output::printable(&self.run.to_string()));
        output::either(context.is_json, json!({ "id": run.id(), "state": state }), text).await
    }
}

impl Command {
    pub fn only_looks(&self) -> bool {
        match self {
            Self::List(_) | Self::Show(_) | Self::Events { .. } => true,
            Self::Schedules(args) => args.only_looks(),
            _ => false,
        }
    }

    pub async fn run(self, context: &Context) -> CommandResult {
        let workflows =
            |name: &ServiceName| context.store.service(name.as_str()).map(|s| s.workflows());
        match self {
            Self::Submit(args) => args.run(context).await,
            Self::Work(args) => args.run(context).await,
            Self::List(args) => args.run(context).await,
            Self::Schedules(args) => args.run(context).await,
            Self::Show(path) => show::print(context, &path.open(context)?, None).await,
            Self::Cancel(path) => path.change(context, Run::cancel).await,
            Self::Retry(path) => path.change(context, Run::retry).await,
            Self::Remove(path) => {
                path.open(context)?.remove().await?;
                let text = format!("Removed {}.", output::printable(&path.run.to_string()));
                output::either(context.is_json, json!({ "removed": path.run.name }), text).await
            }
            Self::Clean { service } => {
                let removed = workflows(&service)?.clean().await?;
                let text = format!("Removed {}.", output::counted(removed, "run"));
                output::either(context.is_json, json!({ "removed": removed }), text).await
            }
            Self::Events { service, run } => {
                let mut events = match run {
                    Some(id) => workflows(&service)?.run(id).events(),
                    None => workflows(&service)?.events().await?,
                };
                while let Some(event) = events.try_next().await? {
                    output::line(json!(event)).await?;
                }
                Ok(())
            }
            Self::Progress { service, percent, note, fence } => {
                workflows(&service)?.heartbeat(&fence, Some(Progress { percent, note })).await?;
                Ok(())
            }
        }
    }
}
