//! `lockstead workflow list`.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt};
use lockstead::{
    ServiceName, json,
    workflow::{RunStatus, TaskState},
};

use super::show::elapsed;
use crate::{context::Context, error::CommandResult, output};

/// Later times cannot be printed.
const YEAR_10000_MS: u64 = 253_402_300_800_000;

#[derive(clap::Args)]
pub struct Args {
    service: ServiceName,
    /// Only the runs in this state
    #[arg(long, value_parser = ["running", "succeeded", "failed", "parked", "cancelled", "damaged"])]
    state: Option<String>,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let runs = context.store.service(self.service.as_str())?.workflows().list(None);
        let is_wanted = |run: &RunStatus| {
            self.state.as_ref().is_none_or(|state| *state == run.state.to_string())
        };
        let runs = runs.try_filter(|run| std::future::ready(is_wanted(run)));
        if context.is_json {
            return output::lines(runs.map_ok(|run| json!(run)).boxed()).await;
        }
        let mut rows =
            vec![["RUN", "STATE", "TASKS", "SUBMITTED", "TIME", "NOTE"].map(String::from)];
        rows.extend(runs.map_ok(|run| row(&run)).try_collect::<Vec<_>>().await?);
        output::line(if rows.len() == 1 { "No runs.".to_owned() } else { output::table(&rows) })
            .await
    }
}

fn row(run: &RunStatus) -> [String; 6] {
    let done = run.tasks.iter().filter(|task| task.state == TaskState::Succeeded).count();
    let submitted = run
        .submitted_ms
        .filter(|at| *at < YEAR_10000_MS)
        .map(|at| SystemTime::UNIX_EPOCH + Duration::from_millis(at));
    let setback =
        run.tasks.iter().find_map(|task| Some(format!("{}: {}", task.id, task.error.as_ref()?)));
    [
        output::printable(&run.id),
        run.state.to_string(),
        format!("{done}/{}", run.tasks.len()),
        submitted.map(|at| humantime::format_rfc3339_seconds(at).to_string()).unwrap_or_default(),
        elapsed(run),
        output::printable(&format!("{:.100}", run.damage.clone().or(setback).unwrap_or_default())),
    ]
}
