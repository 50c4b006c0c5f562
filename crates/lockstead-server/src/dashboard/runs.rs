//! The view of runs, which reads the page that is asked for.

use std::{collections::BTreeMap, time::Duration};

use lockstead::{
    Error, ErrorKind, Result, Value, json,
    monitor::{Monitor, ServiceSurvey},
    workflow::{RunFilter, RunStatus, TaskState, TaskStatus},
};

use super::overview::{Gaps, PAGE_ROWS, Selection};

/// The page is for when things go wrong, so it waits for nothing for long.
const TIMEOUT: Duration = Duration::from_secs(8);

/// A larger graph is no help as a picture.
const MAX_DRAWN_TASKS: usize = 150;

pub(super) async fn view(
    selection: &Selection,
    services: &[&ServiceSurvey],
    gaps: &mut Gaps,
) -> Result<Value> {
    services.iter().filter_map(|place| place.runs_error()).for_each(|error| gaps.add(error, None));
    let answering: Vec<_> =
        services.iter().copied().filter(|place| place.runs_error().is_none()).collect();
    let read = async {
        match &selection.name {
            Some(id) => one(selection, &answering, id).await,
            None => list(selection, &answering).await,
        }
    };
    let no_answer = |_| Err(Error::unavailable("the store does not answer"));
    match tokio::time::timeout(TIMEOUT, read).await.unwrap_or_else(no_answer) {
        Err(error) if error.kind() != ErrorKind::Invalid => {
            gaps.add(&error, None);
            Ok(json!({ "rows": [] }))
        }
        reply => reply,
    }
}

async fn list(selection: &Selection, services: &[&ServiceSurvey]) -> Result<Value> {
    let filter = RunFilter { state: selection.state, ..RunFilter::default() };
    let cursor = selection.cursor.as_deref();
    let found = Monitor::runs(services, &filter, selection.q.trim(), PAGE_ROWS, cursor).await?;
    let rows = found
        .runs
        .iter()
        .map(|(service, environment, run)| heading(service.as_str(), environment.as_str(), run));
    Ok(json!({ "rows": rows.collect::<Value>(), "cursor": found.cursor }))
}

fn heading(service: &str, environment: &str, run: &RunStatus) -> Value {
    let mut counts = BTreeMap::<_, usize>::new();
    run.tasks.iter().for_each(|task| *counts.entry(task.state.to_string()).or_default() += 1);
    json!({
        "service": service, "environment": environment, "id": run.id, "state": run.state,
        "submitted_ms": run.submitted_ms, "ended_ms": run.ended_ms, "parent": run.parent,
        "schedule": run.schedule, "damage": run.damage, "counts": counts, "culprit": run.culprit(),
    })
}

/// One run, with a page of its tasks. Those with errors come first.
async fn one(selection: &Selection, services: &[&ServiceSurvey], id: &str) -> Result<Value> {
    for ServiceSurvey { service, .. } in services {
        let run = match service.workflows().run(id).status().await {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            run => run?,
        };
        let mut tasks: Vec<_> = run.tasks.iter().collect();
        tasks.sort_by_key(|task| {
            (!task.stopped_run, task.state != TaskState::Parked, task.error.is_none())
        });
        let mut reply = selection.page(tasks, |task| json!(task));
        reply["run"] = heading(service.name().as_str(), service.environment().as_str(), &run);
        if run.tasks.len() <= MAX_DRAWN_TASKS {
            let node = |task: &TaskStatus| json!({ "id": task.id, "after": task.after, "state": task.state });
            reply["graph"] = run.tasks.iter().map(node).collect();
        }
        return Ok(reply);
    }
    Ok(json!({ "rows": [] }))
}
