//! One of the demo's worker processes: it adds a dataset if its team is under the quota.

use std::time::Duration;

use lockstead::{ErrorKind, Result, Service, Store, json, lock::Lock, query::field};
use tokio::io::AsyncReadExt;

use crate::{error::CommandResult, output};

pub const WORKER_COMMAND: &str = "internal-demo-worker";

pub(super) const SERVICE: &str = "catalog";
pub(super) const QUOTA: u64 = 3;
pub(super) const SHORT_LEASE: Duration = Duration::from_secs(1);

/// Stands for whatever a real service does between its check and its write.
const PROVISIONING: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Role {
    /// Takes no lock.
    Careless,
    /// Checks and writes under the lock.
    Careful,
    /// Checks under the lock, and writes only when told to.
    Stalling,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    file: String,
    role: Role,
    team: String,
}

pub(super) fn quota_lock(catalog: &Service, team: &str) -> Lock {
    catalog.lock(format!("quota/{team}"))
}

pub(super) async fn count_datasets(catalog: &Service, team: &str) -> Result<u64> {
    catalog.collection("datasets")?.find(field("team").eq(team))?.count().await
}

async fn announce_and_wait(line: &str) -> CommandResult {
    output::line(line).await?;
    Ok(tokio::io::stdin().read_to_end(&mut Vec::new()).await.map(drop)?)
}

impl WorkerArgs {
    pub async fn run(self) -> CommandResult {
        let store = Store::open(&format!("file:{}", self.file)).await?;
        let catalog = store.service(SERVICE)?;
        let pid = std::process::id();
        if self.role != Role::Stalling {
            announce_and_wait("ready").await?;
        }
        let guard = match self.role {
            Role::Careless => None,
            Role::Careful => Some(quota_lock(&catalog, &self.team).acquire().await?),
            Role::Stalling => {
                Some(quota_lock(&catalog, &self.team).lease(SHORT_LEASE).acquire().await?)
            }
        };
        let token =
            guard.iter().map(|guard| format!("token {}: ", guard.token())).collect::<String>();
        let count = count_datasets(&catalog, &self.team).await?;
        let check = format!("{token}process {pid} counts {count}");
        if count >= QUOTA {
            output::line(format!("{check} and stands back")).await?;
            return Ok(store.shutdown().await?);
        }
        match self.role {
            Role::Stalling => announce_and_wait(&format!("{check} and decides to add one")).await?,
            _ => tokio::time::sleep(PROVISIONING).await,
        }
        let datasets = guard
            .iter()
            .fold(catalog.collection("datasets")?, |datasets, guard| datasets.fenced(guard));
        match datasets.insert(format!("{}-{pid}", self.team), json!({ "team": self.team })).await {
            Ok(_) => output::line(format!("{check} and adds one")).await?,
            Err(refusal) if refusal.kind() == ErrorKind::LockLost => output::line(refusal).await?,
            Err(error) => return Err(error.into()),
        }
        Ok(store.shutdown().await?)
    }
}
