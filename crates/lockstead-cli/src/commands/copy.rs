//! `lockstead copy`.

use lockstead::{
    Error, ErrorKind, Service, ServiceName, Store, json,
    transfer::{Copied, CopyProgress},
};

use crate::{
    arguments::SourceHealth,
    context::{Context, Options},
    error::CommandResult,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The store to copy to
    #[arg(long, env = "LOCKSTEAD_TO", hide_env_values = true, value_name = "URL")]
    to: String,
    /// [default: every service]
    #[arg(value_name = "SERVICE")]
    services: Vec<ServiceName>,
    /// Overwrite or delete what the target has in those collections and among its runs that the source does not
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    health: SourceHealth,
}

impl Args {
    pub async fn run(self, options: Options) -> CommandResult {
        let mut target = Store::builder().environment(options.env.clone());
        if let Some(manifest) = options.load_manifest().await? {
            target = target.manifest(manifest.on_one_cluster());
        }
        let copy = async |context: &Context| {
            self.health.check(&context.store).await?;
            let services = self.services(context).await?;
            let target = target.open(&self.to).await.map_err(|error| error.context("--to"))?;
            let copied = self.copy(context, &services, &target).await;
            copied.and(target.shutdown().await.map_err(Into::into))
        };
        options.with_store(copy).await
    }

    async fn services(&self, context: &Context) -> lockstead::Result<Vec<Service>> {
        let known = context.store.services().await?;
        let find = |name: &ServiceName| {
            known.iter().find(|service| service.name() == name).cloned().ok_or_else(|| {
                let names = known.iter().map(|service| service.name().as_str());
                let nearest = lockstead::suggestion(name.as_str(), names);
                Error::new(
                    ErrorKind::NotFound,
                    format!("the store has no service `{name}`{nearest}"),
                )
            })
        };
        match self.services.as_slice() {
            [] if known.is_empty() => {
                let fault = format!(
                    "the store is empty in the environment {:?}",
                    context.environment.as_str()
                );
                Err(Error::new(ErrorKind::NotFound, fault))
            }
            [] => Ok(known),
            names => names.iter().map(find).collect(),
        }
    }

    /// A service that cannot be copied as it is stops no other, so that one run names all there is.
    async fn copy(&self, context: &Context, services: &[Service], target: &Store) -> CommandResult {
        let mut left_behind = Vec::new();
        let mut empty = Vec::new();
        if self.services.is_empty() {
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
                    output::either(context.is_json, json, describe(service.name(), &copied))
                        .await?;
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
        let copied = service
            .copy_to(&target.service(name.as_str())?, super::on_existing(self.replace), report)
            .await;
        bar.finish_and_clear();
        for difference in copied.iter().flat_map(|copied| &copied.left_out) {
            tracing::warn!("{name}: {}", output::printable(difference));
        }
        copied
    }
}

fn describe(service: &ServiceName, copied: &Copied) -> String {
    let rows: Vec<_> = copied
        .collections
        .iter()
        .map(|one| {
            [
                format!("{service}/{}", one.name),
                output::counted(one.documents, "document"),
                format!("{} written", one.written),
                format!("{} {}", one.indexes, if one.indexes == 1 { "index" } else { "indexes" }),
                format!("checksum {:.16}", one.checksum),
            ]
        })
        .collect();
    let records = output::counted(copied.records, "record");
    let verdict = format!(
        "Copied and verified {service}, with its token floor and {records} of runs and views."
    );
    format!("{}\n{verdict}", output::table(&rows)).trim_start().to_owned()
}
