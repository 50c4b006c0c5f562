//! `lockstead status`.

use std::time::Duration;

use lockstead::{
    Environment, Error, ErrorKind, Service, ServiceName, Store, Value, json,
    monitor::{Coverage, Monitor},
    replica::{Downstream, DownstreamKind, Progress, Role},
    schema::{BudgetScope, State},
};

use crate::{
    context::{Context, chosen},
    error::{CommandError, CommandResult},
    output,
    plan_lines::Line,
};

#[derive(clap::Args)]
pub struct Args {
    /// [default: the manifest's, or without one, every service]
    #[arg(value_name = "SERVICE")]
    services: Vec<ServiceName>,
    /// Show the dashboard's alarms instead, and exit 1 if there is any
    #[arg(long)]
    check: bool,
    /// Cover every environment, and the services that only a branch has
    #[arg(long)]
    all_envs: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let services = self.services(context).await?;
        if self.check {
            return self.check(context, &services).await;
        }
        let (mut json, mut text) = describe(context, &services, self.services.is_empty()).await?;
        if self.all_envs {
            for service in other_environments(context, &services).await? {
                let (rows, section) = describe_elsewhere(&service).await?;
                json.extend(rows);
                text += &section;
            }
        }
        output::either(context.is_json, json, text).await
    }

    async fn services(&self, context: &Context) -> lockstead::Result<Vec<Service>> {
        let store = &context.store;
        let mut known = context.services().await?;
        if self.services.iter().any(|name| known.iter().all(|one| one.name() != name)) {
            known = store.services().await?;
        }
        if self.all_envs {
            let mut names = store.branch_only_services().await?;
            if store.manifest().is_none() {
                names.extend(store.services_in(&Environment::default()).await?);
            }
            for name in names {
                if known.iter().all(|one| *one.name() != name) {
                    known.push(store.service(name.as_str())?);
                }
            }
        }
        chosen(known, &self.services, "the store has")
    }

    async fn check(&self, context: &Context, services: &[Service]) -> CommandResult {
        // A mistyped store or environment must not pass.
        if services.is_empty() {
            let fault = format!("nothing is declared, or stored in {}", context.environment);
            return Err(Error::new(ErrorKind::NotFound, fault).into());
        }
        let coverage = Coverage {
            services: Some(services.iter().map(|service| service.name().clone()).collect()),
            own_environment_only: !self.all_envs,
            ..Coverage::default()
        };
        let survey = Monitor::new(&context.store, coverage).survey().await;
        if survey.alarms.is_empty() {
            let names: Vec<_> = services.iter().map(|service| service.name().as_str()).collect();
            let text = format!("Nothing needs attention in {}.", names.join(", "));
            return output::either(context.is_json, json!([]), text).await;
        }
        let lines: Vec<_> =
            survey.alarms.iter().map(|alarm| output::printable(&alarm.to_string())).collect();
        output::either(context.is_json, &survey.alarms, lines.join("\n")).await?;
        Err(CommandError::silent(1))
    }
}

/// Some services in each environment that they have, but for the command's own.
async fn other_environments(
    context: &Context,
    services: &[Service],
) -> lockstead::Result<Vec<Service>> {
    let mut others = Vec::new();
    for service in services {
        let branches = service.environments().await?.into_iter().map(|status| status.name);
        let all =
            branches.chain([Environment::default()]).filter(|name| *name != context.environment);
        others.extend(all.map(|name| context.store.inspect(service.name(), &name)));
    }
    others.sort_by_key(|service| service.environment().clone());
    Ok(others)
}

/// What a service has in another environment, whose manifest is not known here.
async fn describe_elsewhere(service: &Service) -> lockstead::Result<(Vec<Value>, String)> {
    let lines = Line::all(std::slice::from_ref(service), Service::status).await?;
    let row = |line: &Line| {
        let state =
            if line.item.state == State::Undeclared { "present".into() } else { line.state() };
        [line.place(), line.what(), state]
    };
    let table = match lines.is_empty() {
        true => "No collection.".to_owned(),
        false => output::table(&lines.iter().map(row).collect::<Vec<_>>()),
    };
    let section = format!("\n\n{} in {}:\n{table}", service.name(), service.environment());
    let json = |line: &Line| {
        let mut json = json!(line);
        json["environment"] = json!(service.environment());
        json
    };
    Ok((lines.iter().map(json).collect(), section))
}

/// The command's own environment, and the store as a whole.
async fn describe(
    context: &Context,
    services: &[Service],
    is_everything: bool,
) -> lockstead::Result<(Vec<Value>, String)> {
    let (lines, denied) = visible_lines(services).await?;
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
    if context.store.manifest().is_none() && is_everything {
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
    Ok((json, text))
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
    let lag = output::counted(own.lag, "commit");
    let verdict = match &complaint {
        None if !is_continuous => "It caught up then, and is not kept up to date.".to_owned(),
        None if own.lag == 0 => format!("Lag: {lag}. Healthy."),
        None => format!("Lag: {lag} and {}. Healthy.", whole_seconds(own.delay)),
        Some(why) => format!("Lag: {lag} and {}. Unhealthy: {why}", whole_seconds(own.delay)),
    };
    let heard = whole_seconds(own.silence);
    let text = format!("{title} {name}: at position {position}, as of {heard} ago. {verdict}");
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
