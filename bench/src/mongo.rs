//! The MongoDB server, and the bare driver's connection to it.

use anyhow::{Result, ensure};
use lockstead_testkit::{mongod::Mongod, server::find_program};
use mongodb::{
    Client,
    options::{ClientOptions, ReadConcern, WriteConcern},
};

/// Starts a one-node replica set.
pub async fn start() -> Result<Mongod> {
    ensure!(
        find_program("mongod").is_some(),
        "`mongod` is not on PATH; bench/run installs it if it finds micromamba, mamba or conda"
    );
    Ok(tokio::task::spawn_blocking(Mongod::replica_set).await?)
}

/// An empty store of either kind, which goes when this is dropped.
pub struct Site {
    pub url: String,
    _place: (tempfile::TempDir, Option<Mongod>),
}

impl Site {
    pub const KINDS: [&str; 2] = ["embedded", "mongodb"];

    pub async fn new(kind: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mongod = if kind == "mongodb" { Some(start().await?) } else { None };
        let file = || folder.path().join("store.db").display().to_string();
        Ok(Self { url: mongod.as_ref().map_or_else(file, Mongod::url), _place: (folder, mongod) })
    }
}

/// A client that is as durable as Lockstead's.
pub async fn bare_client(url: &str) -> Result<Client> {
    let mut options = ClientOptions::parse(url).await?;
    let mut durable = WriteConcern::majority();
    durable.journal = Some(true);
    options.write_concern = Some(durable);
    options.read_concern = Some(ReadConcern::majority());
    // As Lockstead's. With the default of 10, most of 64 tasks would wait for a connection.
    options.max_pool_size = Some(500);
    Ok(Client::with_options(options)?)
}
