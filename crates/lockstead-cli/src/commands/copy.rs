//! `lockstead copy`.

use lockstead::{
    Error, ErrorKind, Service, ServiceName, Store, json,
    transfer::{Copied, CopyProgress},
};

use crate::{
    context::{Context, Options},
    failure::Outcome,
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
    /// Overwrite or delete what the target has in those collections that the source does not
    #[arg(long)]
    replace: bool,
}

impl Args {
    pub async fn run(self, options: Options) -> Outcome {
        let mut target = Store::builder().environment(options.env.clone());
        if let Some(manifest) = options.load_manifest().await? {
            target = target.manifest(manifest.on_one_cluster());
        }
        let copy = async |context: &Context| {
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
            [] if known.is_empty() => Err(Error::new(ErrorKind::NotFound, "the store is empty")),
            [] => Ok(known),
            names => names.iter().map(find).collect(),
        }
    }

    async fn copy(&self, context: &Context, services: &[Service], target: &Store) -> Outcome {
        for service in services {
            let (name, bar) = (service.name(), output::progress(None, "{spinner} {msg}"));
            let report = |CopyProgress { phase, collection, documents, .. }: CopyProgress<'_>| {
                let documents = output::counted(documents, "document");
                bar.set_message(format!("{phase} {name}/{collection}: {documents}"));
            };
            let copied =
                service.copy_to(&target.service(name.as_str())?, self.replace, report).await;
            bar.finish_and_clear();
            let copied = copied?;
            for thing in &copied.left_out {
                tracing::warn!(
                    "{name}: left out {}, which Lockstead cannot declare",
                    output::printable(thing)
                );
            }
            let json = json!({ "service": name, "copied": copied });
            output::either(context.is_json, json, describe(name, &copied)).await?;
        }
        Ok(())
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
