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

/// Elections within a few seconds, so that a short fault is a whole failover.
const QUICK_ELECTION_MILLIS: i32 = 1500;
const DEFAULT_ELECTION_MILLIS: i32 = 10_000;

/// How long a primary that has been replaced goes on beside its successor, at the least.
const TWO_PRIMARIES: Duration = Duration::from_millis(1500);

pub struct ReplicaSet {
    has_default_timing: bool,
    folder: PathBuf,
    nodes: [Option<Process>; SERVERS],
    /// The campaign's own connections, which no partition cuts.
    admins: Vec<Client>,
}

impl ReplicaSet {
    pub async fn start(folder: &Path, has_default_timing: bool) -> Result<Self> {
        let mut set = Self {
            has_default_timing,
            folder: folder.to_owned(),
            nodes: Default::default(),
            admins: Vec::new(),
        };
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
        let quick = doc! { "electionTimeoutMillis": QUICK_ELECTION_MILLIS, "heartbeatIntervalMillis": 300, "catchUpTimeoutMillis": 1000 };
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
        // The same timeout makes a primary that is cut off step down, and this one should stay.
        let is_patient = self.has_default_timing || fault == Fault::CutOffAndReplace;
        let millis = if is_patient { DEFAULT_ELECTION_MILLIS } else { QUICK_ELECTION_MILLIS };
        // It fails if an election is under way, and the fault then has the other timing.
        let _ = self.set_election_timeout(primary, millis).await;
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
                // Or the other secondary would wait for it for longer than it stays the primary.
                network.links.lose(primary);
                self.step_up_one_of(secondaries).await;
                tokio::time::sleep(TWO_PRIMARIES).await;
            }
            Fault::CutOffSecondary => network.isolate(secondaries[0], &[])?,
        }
        Ok(())
    }

    async fn set_election_timeout(&self, primary: usize, millis: i32) -> Result<()> {
        let mut reply = self.command(primary, doc! { "replSetGetConfig": 1 }).await?;
        let config = reply.get_document_mut("config")?;
        let earlier = config.get_document_mut("settings")?.insert("electionTimeoutMillis", millis);
        if earlier != Some(millis.into()) {
            config.insert("version", config.get_i32("version")? + 1);
            config.remove("term");
            self.command(primary, doc! { "replSetReconfig": config.clone(), "maxTimeMS": 3000 })
                .await?;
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
