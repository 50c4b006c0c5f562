//! Three MongoDB nodes, each on a host of its own, and their faults.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::Client;
use nix::sys::signal::Signal;

use crate::{
    fleet::Process,
    network::{Network, SERVERS, address, on_host},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Kill,
    Freeze,
    StepDown,
    CutFromPeers,
    CutOffWithClient,
    CutOffAndReplace,
    CutOffSecondary,
}

pub const FAULTS: [(Fault, &str); 7] = [
    (Fault::Kill, "kill the primary, and lose what it had in flight"),
    (Fault::Freeze, "freeze the primary"),
    (Fault::StepDown, "step the primary down"),
    (Fault::CutFromPeers, "cut the primary from its peers"),
    (Fault::CutOffWithClient, "cut off the primary with one client"),
    (Fault::CutOffAndReplace, "cut off the primary with one client, and force a step-up"),
    (Fault::CutOffSecondary, "cut off a secondary"),
];

pub struct ReplicaSet {
    folder: PathBuf,
    nodes: [Option<Process>; SERVERS],
    /// The campaign's own connections, which no partition cuts.
    admins: Vec<Client>,
}

impl ReplicaSet {
    pub async fn start(folder: &Path, has_default_timing: bool) -> Result<Self> {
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
        let quick = doc! { "electionTimeoutMillis": 1500, "heartbeatIntervalMillis": 300, "catchUpTimeoutMillis": 1000 };
        let settings = if has_default_timing {
            doc! {}
        } else {
            quick
        };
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
        format!("mongodb://{}/?replicaSet=rs0", hosts.join(","))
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

    pub async fn harm(
        &mut self,
        fault: Fault,
        client_host: usize,
        network: &Network,
    ) -> Result<()> {
        let primary = self.primary().await?;
        let secondaries = [1, 2].map(|next| (primary + next) % SERVERS);
        match fault {
            Fault::Kill => {
                network.links.lose(primary);
                self.nodes[primary] = None;
            }
            Fault::Freeze => {
                self.nodes[primary].iter().try_for_each(|node| node.signal(Signal::SIGSTOP))?
            }
            Fault::StepDown => {
                // It may just have stepped down by itself.
                let step_down =
                    doc! { "replSetStepDown": 2, "secondaryCatchUpPeriodSecs": 0, "force": true };
                let _ = self.command(primary, step_down).await;
            }
            Fault::CutFromPeers => network.links.isolate(primary),
            Fault::CutOffWithClient => network.isolate(primary, &[client_host])?,
            Fault::CutOffAndReplace => {
                network.isolate(primary, &[client_host])?;
                self.step_up_one_of(secondaries).await;
            }
            Fault::CutOffSecondary => network.isolate(secondaries[0], &[])?,
        }
        Ok(())
    }

    /// Elects a primary before the old one can have noticed anything. One that is behind loses.
    async fn step_up_one_of(&self, nodes: [usize; 2]) {
        for node in nodes {
            let election = self.command(node, doc! { "replSetStepUp": 1 });
            if let Ok(Ok(_)) = tokio::time::timeout(Duration::from_secs(1), election).await {
                // It would wait to hear from the old primary.
                let _ = self.command(node, doc! { "replSetAbortPrimaryCatchUp": 1 }).await;
                return;
            }
        }
    }

    /// Resumes each node, or starts it if it is not running.
    pub fn heal(&mut self) -> Result<()> {
        for (node, process) in self.nodes.iter_mut().enumerate() {
            if let Some(process) = process {
                process.check_alive()?;
                process.signal(Signal::SIGCONT)?;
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
