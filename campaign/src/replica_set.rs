//! Three MongoDB nodes, each on a host of its own, and their faults.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::Client;

use crate::{
    fleet::Process,
    network::{HOSTS, Network, SERVERS, address, on_host},
};

pub const FAULTS: [&str; 5] = [
    "kill the primary",
    "step the primary down",
    "cut the primary from its peers",
    "cut off the primary with one client",
    "cut off a secondary",
];

pub struct ReplicaSet {
    folder: PathBuf,
    nodes: [Option<Process>; SERVERS],
    /// The campaign's own connections, which no partition cuts.
    admins: Vec<Client>,
}

impl ReplicaSet {
    pub async fn start(folder: &Path) -> Result<Self> {
        let mut set =
            Self { folder: folder.to_owned(), nodes: Default::default(), admins: Vec::new() };
        set.heal()?;
        for node in 0..SERVERS {
            let url = format!(
                "mongodb://{}/?directConnection=true&heartbeatFrequencyMS=500",
                address(node)
            );
            set.admins.push(Client::with_uri_str(url).await?);
            set.command(node, doc! { "ping": 1 }).await?;
        }
        let members: Vec<_> =
            (0..SERVERS).map(|node| doc! { "_id": node as i32, "host": address(node) }).collect();
        // Elections within a few seconds, so that a short fault is a whole failover.
        let settings = doc! { "electionTimeoutMillis": 1500, "heartbeatIntervalMillis": 300, "catchUpTimeoutMillis": 1000 };
        set.command(
            0,
            doc! { "replSetInitiate": { "_id": "rs0", "members": members, "settings": settings } },
        )
        .await?;
        set.primary().await?;
        Ok(set)
    }

    pub fn url(&self) -> String {
        let hosts: Vec<_> = (0..SERVERS).map(address).collect();
        format!("mongodb://{}/?replicaSet=rs0&heartbeatFrequencyMS=500", hosts.join(","))
    }

    async fn command(&self, node: usize, command: Document) -> Result<Document> {
        Ok(self.admins[node].database("admin").run_command(command).await?)
    }

    /// Waits until there is one.
    pub async fn primary(&self) -> Result<usize> {
        let find = async {
            for node in (0..SERVERS).cycle() {
                let hello = tokio::time::timeout(
                    Duration::from_millis(300),
                    self.command(node, doc! { "hello": 1 }),
                )
                .await;
                if matches!(hello, Ok(Ok(hello)) if hello.get_bool("isWritablePrimary").unwrap_or(false))
                {
                    return Some(node);
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            None
        };
        tokio::time::timeout(Duration::from_secs(90), find)
            .await
            .ok()
            .flatten()
            .context("no node became the primary")
    }

    /// Causes one of [`FAULTS`].
    pub async fn harm(
        &mut self,
        fault: usize,
        client_host: usize,
        network: &Network,
    ) -> Result<()> {
        let primary = self.primary().await?;
        let all_but = |some: &[usize], hosts| {
            (0..hosts).filter(|host| !some.contains(host)).collect::<Vec<_>>()
        };
        let (side, hosts) = match fault {
            0 => {
                self.nodes[primary] = None;
                return Ok(());
            }
            1 => {
                // It may just have stepped down by itself.
                let step_down =
                    doc! { "replSetStepDown": 2, "secondaryCatchUpPeriodSecs": 0, "force": true };
                let _ = self.command(primary, step_down).await;
                return Ok(());
            }
            2 => (vec![primary], SERVERS),
            3 => (vec![primary, client_host], HOSTS),
            _ => (vec![(primary + 1) % SERVERS], HOSTS),
        };
        network.cut(&side, &all_but(&side, hosts))
    }

    /// Starts each node that is not running.
    pub fn heal(&mut self) -> Result<()> {
        for (node, process) in self.nodes.iter_mut().enumerate() {
            if let Some(process) = process {
                process.check_alive()?;
                continue;
            }
            let data = self.folder.join(format!("node-{node}"));
            std::fs::create_dir_all(&data)?;
            let mut mongod = on_host(node, "mongod");
            mongod.args([
                "--replSet",
                "rs0",
                "--nounixsocket",
                "--wiredTigerCacheSizeGB",
                "0.5",
                "--bind_ip",
                &address(node),
            ]);
            *process = Some(Process::start(
                mongod.arg("--dbpath").arg(&data),
                &data.with_extension("log"),
            )?);
        }
        Ok(())
    }

    /// How many elections there have been.
    pub async fn term(&self) -> Result<i64> {
        Ok(self
            .command(self.primary().await?, doc! { "replSetGetStatus": 1 })
            .await?
            .get_i64("term")?)
    }
}
