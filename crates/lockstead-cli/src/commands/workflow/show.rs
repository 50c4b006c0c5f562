//! `lockstead workflow show`.

use std::{collections::HashMap, time::Duration};

use lockstead::{
    Clock, SystemClock, json,
    workflow::{Run, RunStatus, TaskStatus},
};

use super::drawing::{self, Row};
use crate::{
    context::Context,
    error::{CommandError, CommandResult},
    output,
};

pub async fn print(context: &Context, run: &Run, known: Option<RunStatus>) -> CommandResult {
    let status = match known {
        Some(status) => status,
        None => run.status().await?,
    };
    if let Some(damage) = &status.damage {
        return Err(CommandError::new(format!(
            "{}; cancel or remove it",
            output::printable(damage)
        )));
    }
    if !context.is_json {
        return output::line(describe(&status)).await;
    }
    let mut json = json!(status);
    json["results"] = json!(run.results().await?);
    output::line(json).await
}

fn time(millis: u64) -> String {
    match millis {
        ..1000 => format!("{millis}ms"),
        1000..60_000 => format!("{:.1}s", millis as f64 / 1000.0),
        _ => humantime::format_duration(Duration::from_secs(millis / 1000)).to_string(),
    }
}

/// How long a run took, or has taken so far.
pub fn elapsed(run: &RunStatus) -> String {
    let end = run.ended_ms.unwrap_or(SystemClock.wall().as_millis() as u64);
    run.submitted_ms.map(|start| time(end.saturating_sub(start))).unwrap_or_default()
}

fn note(task: &TaskStatus, names_parents: bool) -> String {
    let parents = match task.after.as_slice() {
        some @ [_, _, _, _, _, ..] => {
            format!("after {} and {} more", some[..3].join(", "), some.len() - 3)
        }
        few => format!("after {}", few.join(", ")),
    };
    let notes = [
        (names_parents && !task.after.is_empty()).then_some(parents),
        task.worker.as_ref().map(|worker| format!("on {worker}")),
        task.progress.as_ref().map(|p| format!("{}% {}", p.percent, p.note).trim().to_owned()),
        (!task.sub_runs.is_empty()).then(|| format!("started {}", task.sub_runs.join(", "))),
        task.error.clone(),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn describe(run: &RunStatus) -> String {
    let places: HashMap<_, _> =
        run.tasks.iter().zip(0..).map(|(task, place)| (&task.id, place)).collect();
    let parents_of =
        |task: &TaskStatus| task.after.iter().filter_map(|id| places.get(id).copied()).collect();
    let drawn = drawing::draw(&run.tasks.iter().map(parents_of).collect::<Vec<_>>());
    let mut rows = vec![["", "TASK", "TYPE", "STATE", "ATTEMPTS", "TIME", ""].map(String::from)];
    for (place, task) in run.tasks.iter().enumerate() {
        let Row { node, below } =
            drawn.as_ref().map(|rows| rows[place].clone()).unwrap_or_default();
        rows.push([
            node,
            output::printable(&task.id),
            output::printable(&task.kind),
            task.state.to_string(),
            task.attempts.to_string(),
            task.took_ms.map(time).unwrap_or_default(),
            output::printable(&note(task, drawn.is_none())),
        ]);
        if !below.is_empty() {
            rows.push([&*below, "", "", "", "", "", ""].map(String::from));
        }
    }
    let parent = run.parent.as_ref().map(|id| format!(", for the run {id}")).unwrap_or_default();
    let heading = format!("{}: {}, {}{parent}", run.id, run.state, elapsed(run));
    format!("{}\n{}", output::printable(&heading), output::table(&rows))
}
