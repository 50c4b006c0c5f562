//! `lockstead status`.

use std::time::Duration;

use lockstead::{
    Error, ErrorKind, Service, ServiceName, Store, Value, json,
    replica::{Downstream, DownstreamKind, Progress, Role},
    schema::BudgetScope,
};

use crate::{context::Context, error::CommandResult, output, plan_lines::Line};

pub async fn run(context: &Context) -> CommandResult {
    let services = context.services().await?;
    let (lines, denied) = visible_lines(&services).await?;
    let mut json: Vec<_> = lines.iter().map(|line| json!(line)).collect();
    let rows: Vec<_> = lines.iter().map(|line| [line.place(), line.what(), line.state()]).collect();
    let mut text = if rows.is_empty() {
        "Nothing is declared or stored.".to_owned()
    } else {
        output::table(&rows)
    };

    for (name, denial) in denied {
        text += &format!("\nThe service {name} is not shown: {denial}");
        json.push(json!({ "service": name, "kind": "service", "state": "denied", "cause": denial.to_string() }));
    }
    // A manifest says which services are of interest.
    if context.store.manifest().is_none() {
        for name in context.store.unnameable_databases().await? {
            text += &format!("\nThe database {name:?} is ignored: Lockstead cannot use its name.");
            json.push(json!({ "kind": "unnameable_database", "name": name, "state": "ignored" }));
        }
    }
    for service in services.iter().filter(|service| lines.iter().any(|line| line.is_of(service))) {
        let (budget, scope) = service.budget().await?;
        let name = service.name();
        let calls = budget.calls_per_second;
        let builds = budget.builds;
        let sharers = match scope {
            BudgetScope::Shared => "with other services",
            BudgetScope::Service => "only by its own environments",
            BudgetScope::Environment => "only within this environment",
        };
        text += &format!(
            "\nBudget of {name}: {calls} calls a second and {builds} builds, shared {sharers}."
        );
        json.push(json!({ "service": name, "kind": "budget", "scope": scope, "calls_per_second": calls, "builds": builds }));
    }
    if let Some((standing, sentence)) = replication(&context.store).await? {
        text += &format!("\n{}", output::printable(&sentence));
        json.push(standing);
    }
    if let Ok(journal) = context.store.journal() {
        for (row, sentence) in journal.downstreams().await?.iter().map(downstream) {
            text += &format!("\n{}", output::printable(&sentence));
            json.push(row);
        }
    }
    output::either(context.is_json, json, text).await
}

/// How one of the store's replicas or archives stands.
fn downstream(own: &Downstream) -> (Value, String) {
    let Progress { kind, name, position, is_continuous, .. } = &own.progress;
    let complaint = own.complaint();
    let whole_seconds =
        |time: Duration| humantime::format_duration(Duration::from_secs(time.as_secs()));
    let title = match kind {
        DownstreamKind::Replica => "Replica",
        DownstreamKind::Archive => "Archive",
    };
    let delay = match own.lag {
        0 => String::new(),
        _ => format!(" and {}", whole_seconds(own.delay)),
    };
    let verdict = match &complaint {
        Some(why) => format!("Unhealthy: {why}"),
        None if *is_continuous => "Healthy.".to_owned(),
        None => "It caught up once, and is not kept up to date.".to_owned(),
    };
    let text = format!(
        "{title} {name}: at position {position}, as of {} ago. Lag: {}{delay}. {verdict}",
        whole_seconds(own.silence),
        output::counted(own.lag, "commit"),
    );
    let json = json!({
        "kind": kind, "name": name, "position": position, "lag": own.lag,
        "lag_seconds": own.delay.as_secs_f64(), "heard_seconds_ago": own.silence.as_secs(),
        "continuous": is_continuous, "healthy": complaint.is_none(), "trouble": complaint,
    });
    (json, text)
}

/// The lines of the services that this user may see, and why it may not see the others. One
/// service's user sees only that service. It is an error to see none.
async fn visible_lines(
    services: &[Service],
) -> lockstead::Result<(Vec<Line>, Vec<(&ServiceName, Error)>)> {
    let mut lines = Vec::new();
    let mut denied = Vec::new();
    for service in services {
        match Line::all(std::slice::from_ref(service), Service::status).await {
            Ok(own) => lines.extend(own),
            Err(error)
                if error.kind() == ErrorKind::Denied && denied.len() + 1 < services.len() =>
            {
                denied.push((service.name(), error))
            }
            Err(error) => return Err(error),
        }
    }
    Ok((lines, denied))
}

/// The role of an embedded store that exists.
async fn replication(store: &Store) -> lockstead::Result<Option<(Value, String)>> {
    let Ok(journal) = store.journal() else { return Ok(None) };
    let standing = journal.standing().await?;
    let role = standing.role.name();
    let position = standing.position;
    let wall = store.clock().wall();
    let mut json = json!({ "kind": "replication", "role": role, "position": position, "epoch": standing.epoch() });
    let mut text = format!("Role: {role}, at position {position}.");
    if let Some((following, lag)) = standing.following().zip(standing.lag()) {
        let complaint = following.complaint(wall);
        let silence = following.silence(wall);
        text += &format!(
            " Lag: {} behind {}, as of {} ago. {}",
            output::counted(lag, "commit"),
            following.source.as_deref().unwrap_or("its source"),
            humantime::format_duration(silence),
            complaint.as_ref().map_or("Healthy.".to_owned(), |why| format!("Unhealthy: {why}")),
        );
        json["source"] = json!(following.source);
        json["lag"] = json!(lag);
        json["heard_seconds_ago"] = json!(silence.as_secs());
        json["healthy"] = json!(complaint.is_none());
        json["trouble"] = json!(complaint);
    }
    Ok((position > 0 || standing.role != Role::Primary).then_some((json, text)))
}
