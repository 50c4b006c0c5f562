//! `lockstead workflow submit`.

use std::{path::PathBuf, time::SystemTime};

use lockstead::{
    Error, ServiceName, json,
    lock::Fence,
    workflow::{Graph, RunState, parse_time},
};

use crate::{
    context::Context,
    error::{CommandError, CommandResult},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    service: ServiceName,
    /// The graph, or - for standard input
    file: PathBuf,
    /// The run's id. Submitting the same graph under it again changes nothing
    #[arg(long, value_name = "RUN")]
    id: Option<String>,
    /// Start no task before this time, in RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<SystemTime>,
    /// Wait until the run ends and show it; the exit code is 0 only if it succeeded
    #[arg(long)]
    wait: bool,
    /// From a worker's command, with $LOCKSTEAD_FENCE: start a sub-run that its task waits for
    #[arg(long, value_name = "FENCE", conflicts_with = "id")]
    parent: Option<Fence>,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let workflows = context.store.service(self.service.as_str())?.workflows();
        let file = self.file;
        let read = move || {
            let graph = match file.to_str() {
                Some("-") => Graph::read(std::io::stdin()),
                _ => std::fs::File::open(&file)
                    .map_err(|e| Error::invalid(e.to_string()))
                    .and_then(Graph::read),
            };
            graph.map_err(|error| error.context(file.display()))
        };
        let mut graph = tokio::task::spawn_blocking(read)
            .await
            .map_err(|e| CommandError::new(e.to_string()))??;
        graph.start_at = self.at.or(graph.start_at);
        let run = match (self.id, &self.parent) {
            (Some(id), _) => workflows.submit_as(id, &graph).await?,
            (None, Some(parent)) => workflows.submit_under(parent, &graph).await?,
            (None, None) => workflows.submit(&graph).await?,
        };
        if !self.wait {
            return output::either(context.is_json, json!({ "id": run.id() }), run.id()).await;
        }
        let bar = output::progress(None, "{spinner} {msg}");
        bar.set_message(format!("waiting for {}/{}", self.service, run.id()));
        let ended = run.wait().await;
        bar.finish_and_clear();
        let ended = ended?;
        let state = ended.state;
        super::show::print(context, &run, Some(ended)).await?;
        match state {
            RunState::Succeeded => Ok(()),
            _ => Err(CommandError::new(format!("the run {:?} ended as {state}", run.id()))),
        }
    }
}
