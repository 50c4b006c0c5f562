//! `lockstead env`.

use std::time::Duration;

use lockstead::{
    Environment, EnvironmentStatus, ErrorKind, OnInUse, Service, ServiceName, Value, json,
};

use crate::{
    context::{Context, Options},
    error::CommandResult,
    global_options::{Global, Ignored},
    output,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each service's environments other than main
    List,
    /// Remove one environment of one service, with its documents
    Drop {
        service: ServiceName,
        name: Environment,
        /// Even if a process has it open
        #[arg(long)]
        force: bool,
    },
    /// Remove every environment that has been idle for long; never main, one in use, or that of $LOCKSTEAD_ENV
    Prune {
        /// For how long, such as 14d
        #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
        idle: Duration,
        /// Only show them
        #[arg(long)]
        dry_run: bool,
    },
}

impl Command {
    pub fn ignores(&self, options: &Options) -> Ignored {
        match self {
            Self::List => Ignored::flags(&[Global::Env], "it shows every environment"),
            Self::Drop { name, .. } if *name == options.env => Ignored::NONE,
            Self::Drop { .. } => {
                Ignored::new(&[Global::Env], "it removes the environment that it names")
            }
            // It spares the environment that it runs in, but the flag would seem to choose that one.
            Self::Prune { .. } => {
                Ignored::flags(&[Global::Env], "it acts on every idle environment")
            }
        }
    }

    pub async fn run(self, context: &Context, current: &Environment) -> CommandResult {
        match self {
            Self::List => show(context, &all(context).await?, "", "There is only main.").await,
            Self::Drop { service, name, force } => {
                let on_in_use = if force { OnInUse::Drop } else { OnInUse::Refuse };
                context.store.service(service.as_str())?.drop_environment(&name, on_in_use).await?;
                output::either(
                    context.is_json,
                    json!({ "service": service, "dropped": name }),
                    format!("Dropped {name} of {service}."),
                )
                .await
            }
            Self::Prune { idle, dry_run } => {
                let mut pruned = Vec::new();
                let mut outcome = Ok(());
                for (service, status) in all(context).await?.into_iter().filter(|(_, status)| {
                    !status.is_in_use && status.idle >= idle && status.name != *current
                }) {
                    match if dry_run {
                        Ok(())
                    } else {
                        service.drop_environment(&status.name, OnInUse::Refuse).await
                    } {
                        Ok(()) => pruned.push((service, status)),
                        // It has been opened or dropped since it was listed.
                        Err(error)
                            if matches!(
                                error.kind(),
                                ErrorKind::Conflict | ErrorKind::NotFound
                            ) => {}
                        Err(error) => outcome = outcome.and(Err(error)),
                    }
                }
                show(
                    context,
                    &pruned,
                    if dry_run { "would drop " } else { "dropped " },
                    "No environment is that idle.",
                )
                .await?;
                Ok(outcome?)
            }
        }
    }
}

/// With a manifest, only its services: others on the same server are not this team's to prune.
async fn all(context: &Context) -> CommandResult<Vec<(Service, EnvironmentStatus)>> {
    let mut all = Vec::new();
    for service in context.services().await? {
        all.extend(
            service.environments().await?.into_iter().map(|status| (service.clone(), status)),
        );
    }
    Ok(all)
}

async fn show(
    context: &Context,
    environments: &[(Service, EnvironmentStatus)],
    verb: &str,
    if_none: &str,
) -> CommandResult {
    let row = |(service, status): &(Service, EnvironmentStatus)| {
        let idle = format!(
            "idle for {}",
            humantime::format_duration(Duration::from_secs(status.idle.as_secs()))
        );
        [
            format!("{verb}{}", service.name()),
            status.name.to_string(),
            if status.is_in_use { "in use".to_owned() } else { idle },
        ]
    };
    let describe = |(service, status): &(Service, EnvironmentStatus)| json!({ "service": service.name(), "name": status.name, "idle_seconds": status.idle.as_secs(), "in_use": status.is_in_use });
    let rows: Vec<_> = environments.iter().map(row).collect();
    let text = if rows.is_empty() { if_none.to_owned() } else { output::table(&rows) };
    output::either(context.is_json, environments.iter().map(describe).collect::<Value>(), text)
        .await
}
