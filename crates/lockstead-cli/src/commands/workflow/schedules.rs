//! `lockstead workflow schedules`.

use lockstead::{ServiceName, workflow::ScheduleStatus};

use super::list::time;
use crate::{context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    service: ServiceName,
    /// Stop a schedule's ticks
    #[arg(long, value_name = "NAME", group = "change")]
    pause: Option<String>,
    /// Have a schedule go on from its next tick
    #[arg(long, value_name = "NAME", group = "change")]
    resume: Option<String>,
    /// Remove a schedule, and leave its runs
    #[arg(long, value_name = "NAME", group = "change")]
    remove: Option<String>,
}

impl Args {
    pub fn only_looks(&self) -> bool {
        self.pause.is_none() && self.resume.is_none() && self.remove.is_none()
    }

    pub async fn run(self, context: &Context) -> CommandResult {
        let workflows = context.store.service(self.service.as_str())?.workflows();
        match (self.pause, self.resume, self.remove) {
            (Some(name), ..) => workflows.schedule(name).pause().await?,
            (_, Some(name), _) => workflows.schedule(name).resume().await?,
            (.., Some(name)) => workflows.schedule(name).remove().await?,
            _ => {}
        }
        let schedules = workflows.schedules().await?;
        let mut rows = vec![
            ["SCHEDULE", "CRON", "ZONE", "LAST RUN", "STATE", "SKIPPED", "NEXT"].map(String::from),
        ];
        rows.extend(schedules.iter().map(row));
        let text = match schedules.is_empty() {
            true => "No schedules. Those of a manifest appear once it is applied, or a worker starts with it.".to_owned(),
            false => output::table(&rows),
        };
        output::either(context.is_json, &schedules, text).await
    }
}

fn row(schedule: &ScheduleStatus) -> [String; 7] {
    let next = match schedule.next_ms {
        _ if schedule.paused => "paused".to_owned(),
        None => "not in this environment".to_owned(),
        next => time(next),
    };
    [
        output::printable(&schedule.name),
        output::printable(&schedule.cron),
        output::printable(&schedule.zone),
        output::printable(schedule.last_run.as_deref().unwrap_or("none")),
        schedule.last_state.map(|state| state.to_string()).unwrap_or_default(),
        schedule.skipped.to_string(),
        next,
    ]
}
