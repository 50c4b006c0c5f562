//! `lockstead copy`.

use lockstead::{
    Environment, Error, ErrorKind, Service, ServiceName, Store, json,
    transfer::{Copied, CopyProgress},
};

use crate::{
    arguments::SourceHealth,
    context::{Context, Options, chosen},
    error::CommandResult,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The store to copy to
    #[arg(
        long,
        env = "LOCKSTEAD_TO",
        hide_env_values = true,
        value_name = "URL",
        required_unless_present = "to_env"
    )]
    to: Option<String>,
    /// Seed this environment with the documents, indexes and views of main, or of --env, which may stay in use
    #[arg(long, value_name = "NAME")]
    to_env: Option<Environment>,
    /// [default: every service; with --to-env, those of the manifest]
    #[arg(value_name = "SERVICE")]
    services: Vec<ServiceName>,
    /// Overwrite or delete what the target has in those collections and among its runs that the source does not
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    health: SourceHealth,
}

impl Args {
    pub async fn run(self, mut options: Options) -> CommandResult {
        if self.to.is_none() && self.to_env == Some(Environment::default()) {
            return Err(Error::invalid("--to-env seeds a branch, and never `main`").into());
        }
        // A pipeline has its branch in the variable, and that is not what it seeds from.
        if self.to_env.is_some() && !options.has_env_flag {
            options = options.in_main();
        }
        let mut target =
            Store::builder().environment(self.to_env.clone().unwrap_or(options.env.clone()));
        if let Some(manifest) = options.load_manifest().await? {
            target = target.manifest(if self.to.is_some() {
                manifest.on_one_cluster()
            } else {
                manifest
            });
        }
        let url = self.to.as_deref().unwrap_or(options.store_url()).to_owned();
        let copy = async |context: &Context| {
            self.health.check(&context.store).await?;
            let services = self.services(context).await?;
            let flag = if self.to.is_some() { "--to" } else { "--to-env" };
            let target = target.open(&url).await.map_err(|error| error.context(flag))?;
            let copied = self.copy(context, &services, &target).await;
            copied.and(target.shutdown().await.map_err(Into::into))
        };
        options.with_store(copy).await
    }

    async fn services(&self, context: &Context) -> lockstead::Result<Vec<Service>> {
        // Other teams' databases on the same server are no part of a branch.
        let known = match self.to_env.is_some() && self.services.is_empty() {
            true => context.services().await?,
            false => context.store.services().await?,
        };
        if known.is_empty() && self.services.is_empty() {
            let fault =
                format!("the store is empty in the environment {:?}", context.environment.as_str());
            return Err(Error::new(ErrorKind::NotFound, fault));
        }
        chosen(known, &self.services, "the store has")
    }

    /// A service that cannot be copied as it is stops no other, so that one run names all there is.
    async fn copy(&self, context: &Context, services: &[Service], target: &Store) -> CommandResult {
        let mut left_behind = Vec::new();
        let mut empty = Vec::new();
        if self.services.is_empty() && self.to_env.is_none() {
            for name in context.store.unnameable_databases().await? {
                let advice = "rename it, or name the services to copy";
                left_behind.push(format!(
                    "the database {name:?} was not copied, since Lockstead cannot use its name; {advice}"
                ));
            }
        }
        for service in services {
            match self.copy_service(service, target).await {
                Ok(copied) => {
                    let json = json!({ "service": service.name(), "copied": copied });
                    output::either(context.is_json, json, self.describe(service, &copied)).await?;
                }
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    left_behind.push(error.to_string())
                }
                Err(error) if error.kind() == ErrorKind::NotFound => empty.push(error.to_string()),
                Err(error) => return Err(error.into()),
            }
        }
        // A manifest may declare a service that has yet to store anything, but hardly only such.
        if self.services.is_empty() && empty.len() < services.len() {
            empty.iter().for_each(|message| tracing::warn!("{message}"));
        } else if !empty.is_empty() {
            let message = [empty, left_behind].concat().join("\n");
            return Err(Error::new(ErrorKind::NotFound, message).into());
        }
        if left_behind.is_empty() {
            Ok(())
        } else {
            Err(Error::invalid(left_behind.join("\n")).into())
        }
    }

    async fn copy_service(&self, service: &Service, target: &Store) -> lockstead::Result<Copied> {
        let name = service.name();
        let bar = output::progress(None, "{spinner} {msg}");
        let report = |CopyProgress { phase, collection, documents, .. }: CopyProgress<'_>| {
            let documents = output::counted(documents, "document");
            bar.set_message(format!("{phase} {name}/{collection}: {documents}"));
        };
        let target = target.service(name.as_str())?;
        let on_existing = super::on_existing(self.replace);
        let copied = match self.to_env {
            Some(_) => service.seed(&target, on_existing, report).await,
            None => service.copy_to(&target, on_existing, report).await,
        };
        bar.finish_and_clear();
        for difference in copied.iter().flat_map(|copied| &copied.left_out) {
            tracing::warn!("{name}: {}", output::printable(difference));
        }
        copied
    }

    fn describe(&self, service: &Service, copied: &Copied) -> String {
        let source = service.environment();
        let service = service.name();
        let rows: Vec<_> = copied
            .collections
            .iter()
            .map(|one| {
                [
                    format!("{service}/{}", one.name),
                    output::counted(one.documents, "document"),
                    format!("{} written", one.written),
                    format!(
                        "{} {}",
                        one.indexes,
                        if one.indexes == 1 { "index" } else { "indexes" }
                    ),
                    format!("checksum {:.16}", one.checksum),
                ]
            })
            .collect();
        let records = output::counted(copied.records, "record");
        let verdict = match &self.to_env {
            None => format!(
                "Copied and verified {service}, with its token floor and {records} of runs and views."
            ),
            Some(branch) if copied.has_source_changed => {
                format!(
                    "Seeded {service} in {branch} from {source}. The source was in use, so this is no snapshot of one moment."
                )
            }
            Some(branch) => format!("Seeded and verified {service} in {branch} from {source}."),
        };
        format!("{}\n{verdict}", output::table(&rows)).trim_start().to_owned()
    }
}
