//! The options that every command takes, and the store that they open.

use std::path::PathBuf;

use lockstead::{Environment, Error, ErrorKind, Service, ServiceName, Store, schema::Manifest};

use crate::error::CommandResult;

const DEFAULT_STORE: &str = "lockstead.db";
const DEFAULT_MANIFEST: &str = "lockstead.toml";

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Options {
    /// A path, file:PATH, memory:, mongodb[+srv]://… or couchbase[s]://… [default: lockstead.db]
    #[arg(
        long,
        global = true,
        env = "LOCKSTEAD_STORE",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub store: Option<String>,
    /// Declared storage [default: lockstead.toml, if present]
    #[arg(long, global = true, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// Which copy of each service's data to use
    #[arg(long, global = true, env = "LOCKSTEAD_ENV", default_value = "main", value_name = "NAME")]
    pub env: Environment,
    /// Print results, and errors, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Whether the command only looks, and so leaves its environment idle.
    #[arg(skip)]
    pub only_looks: bool,
    /// Whether `env` was typed, as opposed to taken from the variable.
    #[arg(skip)]
    pub has_env_flag: bool,
}

/// What a command runs with.
pub struct Context {
    pub store: Store,
    pub environment: Environment,
    pub is_json: bool,
}

impl Context {
    /// The services that the manifest declares, or without one, those that the store has.
    pub async fn services(&self) -> lockstead::Result<Vec<Service>> {
        match self.store.declared_services() {
            Ok(declared) => Ok(declared),
            Err(_no_manifest) => self.store.services().await,
        }
    }

    /// The declared services that are named, or all if none is.
    pub fn declared(&self, names: &[ServiceName]) -> lockstead::Result<Vec<Service>> {
        chosen(self.store.declared_services()?, names, "the manifest declares")
    }
}

/// Those of `known` that are named, or all if none is. `source` starts the sentence about a wrong name.
pub fn chosen(
    mut known: Vec<Service>,
    names: &[ServiceName],
    source: &str,
) -> lockstead::Result<Vec<Service>> {
    if let Some(name) = names.iter().find(|name| known.iter().all(|one| one.name() != *name)) {
        let nearest =
            lockstead::suggestion(name.as_str(), known.iter().map(|one| one.name().as_str()));
        return Err(Error::new(
            ErrorKind::NotFound,
            format!("{source} no service `{name}`{nearest}"),
        ));
    }
    known.retain(|one| names.is_empty() || names.contains(one.name()));
    Ok(known)
}

impl Options {
    pub fn store_url(&self) -> &str {
        self.store.as_deref().unwrap_or(DEFAULT_STORE)
    }

    pub fn manifest_path(&self) -> PathBuf {
        self.manifest.clone().unwrap_or(DEFAULT_MANIFEST.into())
    }

    /// The manifest, unless none was named and the default one is not there.
    pub async fn load_manifest(&self) -> lockstead::Result<Option<Manifest>> {
        match Manifest::load(self.manifest_path()).await {
            Err(error) if error.kind() == ErrorKind::NotFound && self.manifest.is_none() => {
                Ok(None)
            }
            loaded => loaded.map(Some),
        }
    }

    pub fn in_main(self) -> Self {
        Self { env: Environment::default(), ..self }
    }

    /// Opens the store, runs a command, and closes the store whatever happened.
    pub async fn with_store(
        self,
        command: impl AsyncFnOnce(&Context) -> CommandResult,
    ) -> CommandResult {
        let mut builder = Store::builder().environment(self.env.clone());
        if let Some(manifest) = self.load_manifest().await? {
            builder = builder.manifest(manifest);
        }
        if self.only_looks {
            builder = builder.only_looking();
        }
        let store = builder.open(self.store_url()).await?;
        let context = Context { store, environment: self.env, is_json: self.json };
        let outcome = command(&context).await;
        if let Err(error) = context.store.shutdown().await {
            tracing::warn!("{error}");
        }
        outcome
    }
}
