//! `lockstead workflow list`.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead::{
    ServiceName, json,
    workflow::{MAX_PAGE_RUNS, RunFilter, RunState, RunStatus, TaskState, parse_time},
};
use tokio::io::AsyncWriteExt;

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
    /// Only those that ended since a time in RFC 3339, or since a while ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = past_time)]
    since: Option<SystemTime>,
    /// Only those that ended before such a time
    #[arg(long, value_name = "TIME", value_parser = past_time)]
    before: Option<SystemTime>,
    /// Show one page of this many, and say how to get the next
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_PAGE_RUNS as i64))]
    limit: Option<u16>,
    /// Where the page before ended
    #[arg(long)]
    cursor: Option<String>,
}

fn past_time(text: &str) -> lockstead::Result<SystemTime> {
    match humantime::parse_duration(text) {
        Ok(ago) => Ok(SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH)),
        Err(_) => parse_time(text),
    }
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let workflows = context.store.service(self.service.as_str())?.workflows();
        let state = self.state.and_then(|state| serde_json::from_value(state.into()).ok());
        let filter = RunFilter { state, ended_since: self.since, ended_before: self.before };
        let mut next = None;
        let runs = match self.limit {
            None if state.is_none()
                && self.since.or(self.before).is_none()
                && self.cursor.is_none() =>
            {
                workflows.list(None)
            }
            None => stream::try_unfold(Some(self.cursor), move |cursor| {
                let workflows = workflows.clone();
                async move {
                    let Some(cursor) = cursor else { return Ok::<_, lockstead::Error>(None) };
                    let page = workflows.page(&filter, 100, cursor.as_deref()).await?;
                    Ok(Some((stream::iter(page.runs).map(Ok), page.cursor.map(Some))))
                }
            })
            .try_flatten()
            .boxed(),
            Some(limit) => {
                let page = workflows.page(&filter, limit.into(), self.cursor.as_deref()).await?;
                next = page.cursor;
                stream::iter(page.runs).map(Ok).boxed()
            }
        };
        if context.is_json {
            output::lines(runs.map_ok(|run| json!(run)).boxed()).await?;
        } else {
            let mut rows =
                vec![["RUN", "STATE", "TASKS", "SUBMITTED", "TIME", "NOTE"].map(String::from)];
            rows.extend(runs.map_ok(|run| row(&run)).try_collect::<Vec<_>>().await?);
            output::line(if rows.len() == 1 {
                "No runs.".to_owned()
            } else {
                output::table(&rows)
            })
            .await?;
        }
        if let Some(cursor) = next {
            // Beside the rows, so that `--json` stays one run a line.
            let mut stderr = tokio::io::stderr();
            stderr
                .write_all(format!("For the next page, add --cursor {cursor}\n").as_bytes())
                .await?;
            stderr.flush().await?;
        }
        Ok(())
    }
}

pub(super) fn time(millis: Option<u64>) -> String {
    let time = millis
        .filter(|at| *at < YEAR_10000_MS)
        .map(|at| SystemTime::UNIX_EPOCH + Duration::from_millis(at));
    time.map(|at| humantime::format_rfc3339_seconds(at).to_string()).unwrap_or_default()
}

fn row(run: &RunStatus) -> [String; 6] {
    let done = run.tasks.iter().filter(|task| task.state == TaskState::Succeeded).count();
    let setback =
        run.tasks.iter().find_map(|task| Some(format!("{}: {}", task.id, task.error.as_ref()?)));
    let is_held_back =
        run.state == RunState::Running && run.tasks.iter().all(|task| task.attempts == 0);
    let start =
        run.scheduled_for_ms.filter(|_| is_held_back).map(|at| format!("for {}", time(Some(at))));
    [
        output::printable(&run.id),
        run.state.to_string(),
        format!("{done}/{}", run.tasks.len()),
        time(run.submitted_ms),
        elapsed(run),
        output::printable(&format!(
            "{:.100}",
            run.damage.clone().or(setback).or(start).unwrap_or_default()
        )),
    ]
}
