//! `lockstead env`.

use std::time::Duration;

use lockstead::{
    Environment, EnvironmentStatus, Error, ErrorKind, OnInUse, Service, ServiceName, Value, json,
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
    /// Remove one environment of one service, or of all, with its documents
    #[command(
        allow_missing_positional = true,
        override_usage = "lockstead env drop [OPTIONS] <SERVICE> <NAME>\n       lockstead env drop [OPTIONS] --all-services <NAME>"
    )]
    Drop(DropArgs),
    /// Remove every environment that has been idle for long; never main, one in use, or that of $LOCKSTEAD_ENV
    Prune(PruneArgs),
}

#[derive(clap::Args)]
pub struct PruneArgs {
    /// For how long, such as 14d
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    idle: Duration,
    /// Of every service in the store, and not only of the manifest's and those that its branches added
    #[arg(long)]
    all_services: bool,
    /// Only show them
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct DropArgs {
    service: Option<ServiceName>,
    name: Environment,
    /// Of every service in the store that has it
    #[arg(long, conflicts_with = "service", required_unless_present = "service")]
    all_services: bool,
    /// Succeed if there is no such environment
    #[arg(long)]
    if_exists: bool,
    /// Even if a process has it open
    #[arg(long)]
    force: bool,
}

impl Command {
    pub fn ignores(&self, options: &Options) -> Ignored {
        match self {
            Self::List => Ignored::flags(&[Global::Env], "it shows every environment"),
            Self::Drop(args) if args.name == options.env => Ignored::NONE,
            Self::Drop(_) => {
                Ignored::new(&[Global::Env], "it removes the environment that it names")
            }
            // It spares the environment that it runs in, but the flag would seem to choose that one.
            Self::Prune(_) => Ignored::flags(&[Global::Env], "it acts on every idle environment"),
        }
    }

    pub async fn run(self, context: &Context, current: &Environment) -> CommandResult {
        match self {
            Self::List => {
                let all = environments(context, context.store.services().await?).await?;
                show(context, &all, "", "There is only main.").await
            }
            Self::Drop(args) => args.run(context).await,
            Self::Prune(args) => args.run(context, current).await,
        }
    }
}

impl DropArgs {
    async fn run(self, context: &Context) -> CommandResult {
        let name = &self.name;
        let on_in_use = if self.force { OnInUse::Drop } else { OnInUse::Refuse };
        let services = match &self.service {
            Some(service) => vec![context.store.service(service.as_str())?],
            None => self.services_with_it(context).await?,
        };
        let mut has_dropped = false;
        for service in services {
            match service.drop_environment(name, on_in_use).await {
                Err(gone)
                    if gone.kind() == ErrorKind::NotFound
                        && (self.if_exists || self.all_services) =>
                {
                    continue;
                }
                dropped => dropped?,
            }
            has_dropped = true;
            let service = service.name();
            let json = json!({ "service": service, "dropped": name });
            output::either(context.is_json, json, format!("Dropped {name} of {service}.")).await?;
        }
        if has_dropped {
            Ok(())
        } else if self.if_exists {
            let text = format!("There is no environment {name}, so nothing was dropped.");
            output::either(
                context.is_json,
                json!({ "service": self.service, "dropped": null }),
                text,
            )
            .await
        } else {
            let fault = format!("no service has an environment {:?}", name.as_str());
            Err(Error::new(ErrorKind::NotFound, fault).into())
        }
    }

    /// Those where it is in use come first, so that their refusal comes before anything is dropped.
    async fn services_with_it(&self, context: &Context) -> CommandResult<Vec<Service>> {
        if self.name == Environment::default() {
            return Err(Error::invalid("`main` is never dropped").into());
        }
        let mut all = environments(context, context.store.services().await?).await?;
        all.retain(|(_, status)| status.name == self.name);
        all.sort_by_key(|(_, status)| !status.is_in_use);
        Ok(all.into_iter().map(|(service, _)| service).collect())
    }
}

impl PruneArgs {
    /// With a manifest, others on the same server are not this team's to prune. A service that a
    /// branch has added is, if that branch's manifest had one of ours too.
    async fn candidates(
        &self,
        context: &Context,
        current: &Environment,
    ) -> CommandResult<Vec<(Service, EnvironmentStatus)>> {
        let store = &context.store;
        let is_idle = |status: &EnvironmentStatus| {
            !status.is_in_use && status.idle >= self.idle && status.name != *current
        };
        let Some(ours) = store.declared_services().ok().filter(|_| !self.all_services) else {
            let mut all = environments(context, store.services().await?).await?;
            all.retain(|(_, status)| is_idle(status));
            return Ok(all);
        };
        let mut services = ours.clone();
        for name in store.branch_only_services().await? {
            services.push(store.service(name.as_str())?);
        }
        let is_ours = |name: &ServiceName| ours.iter().any(|own| own.name() == name);
        let mut all = environments(context, services).await?;
        all.retain(|(_, status)| is_idle(status));
        let (own, unclear): (Vec<_>, Vec<_>) = all.into_iter().partition(|(service, status)| {
            is_ours(service.name()) || status.declared_with.iter().any(is_ours)
        });
        for (service, status) in unclear {
            tracing::warn!(
                "{} of {} is that idle too, but may be another team's; `env drop` or --all-services removes it",
                status.name,
                service.name()
            );
        }
        Ok(own)
    }

    async fn run(self, context: &Context, current: &Environment) -> CommandResult {
        let dry_run = self.dry_run;
        let candidates = self.candidates(context, current).await?;
        let mut pruned = Vec::new();
        let mut outcome = Ok(());
        for (service, status) in candidates {
            let dropped = match dry_run {
                true => Ok(()),
                false => service.drop_environment(&status.name, OnInUse::Refuse).await,
            };
            match dropped {
                Ok(()) => pruned.push((service, status)),
                // It has been opened or dropped since it was listed.
                Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        let verb = if dry_run { "would drop " } else { "dropped " };
        show(context, &pruned, verb, "No environment is that idle.").await?;
        Ok(outcome?)
    }
}

/// The environments of some services. One that the manifest lacks may be closed to this user.
async fn environments(
    context: &Context,
    services: Vec<Service>,
) -> CommandResult<Vec<(Service, EnvironmentStatus)>> {
    let declared = context.store.declared_services().unwrap_or_default();
    let mut all = Vec::new();
    for service in services {
        let is_declared = declared.iter().any(|one| one.name() == service.name());
        match service.environments().await {
            Err(error) if error.kind() == ErrorKind::Denied && !is_declared => {
                tracing::warn!("the service {} is left out: {error}", service.name())
            }
            own => all.extend(own?.into_iter().map(|status| (service.clone(), status))),
        }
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
