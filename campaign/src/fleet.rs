//! The campaign's own processes: starting them, harming them, and being one.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use lockstead::{
    Service, Store,
    replica::{FileTransport, Follower},
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

use crate::{
    Sabotage,
    client::{self, Client},
    history::Log,
    network::{HOSTS, SERVERS, on_host},
};

pub const CLIENTS: usize = HOSTS - SERVERS;

#[derive(Serialize, Deserialize)]
pub enum Role {
    Client {
        name: String,
        url: String,
        epoch: u64,
        lease: Duration,
        log: PathBuf,
        sabotage: Option<Sabotage>,
        only_works: bool,
    },
    Follower {
        replica: String,
        source: String,
    },
}

pub async fn play(role: Role) -> Result<()> {
    match role {
        Role::Client { name, url, epoch, lease, log, sabotage, only_works } => {
            let client = Client {
                name,
                epoch,
                lease,
                log: Log::create(&log)?,
                service: connect(&url, sabotage).await?,
                reader: connect(&url, None).await?,
                bare_driver: match sabotage {
                    Some(Sabotage::Reads) => Some(mongodb::Client::with_uri_str(&url).await?),
                    _ => None,
                },
                serial: 0.into(),
            };
            if only_works { client.finish_runs().await } else { client.run().await }
        }
        Role::Follower { replica, source } => {
            Follower::new(&Store::open(&replica).await?, FileTransport::new(source)?)?
                .run()
                .await?;
        }
    }
    Ok(())
}

async fn connect(url: &str, sabotage: Option<Sabotage>) -> lockstead::Result<Service> {
    loop {
        match client::connect(url, sabotage).await {
            Err(error) if error.is_transient() => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            store => return store?.service(client::SERVICE),
        }
    }
}

/// A process that is killed when this is dropped.
pub struct Process(Child);

impl Process {
    /// Its output is added to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        Ok(Self(command.stdout(log.try_clone()?).stderr(log).spawn()?))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id().cast_signed()), signal)?)
    }

    pub fn check_alive(&mut self) -> Result<()> {
        match self.0.try_wait()? {
            Some(ending) => bail!("a process ended by itself ({ending}); --keep keeps its log"),
            None => Ok(()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Fleet {
    folder: PathBuf,
    faketime: String,
    lease: Duration,
    sabotage: Option<Sabotage>,
    /// Whether each client has a host of its own. The simulator listens only on the campaign's loopback.
    has_hosts: bool,
    started: usize,
    pub clients: [Option<Process>; CLIENTS],
}

impl Fleet {
    pub fn new(
        folder: &Path,
        lease: Duration,
        sabotage: Option<Sabotage>,
        has_hosts: bool,
    ) -> Result<Self> {
        fs::create_dir(folder.join("history"))?;
        // The wrapper knows where its library is.
        let preload =
            Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
        let faketime =
            String::from_utf8(preload.context("cannot run faketime")?.stdout)?.trim().to_owned();
        ensure!(!faketime.is_empty(), "faketime did not name its library");
        let fleet = Self {
            folder: folder.to_owned(),
            faketime,
            lease,
            sabotage,
            has_hosts,
            started: 0,
            clients: Default::default(),
        };
        (0..CLIENTS).try_for_each(|client| fleet.skew(client, 0))?;
        Ok(fleet)
    }

    fn clock(&self, client: usize) -> PathBuf {
        self.folder.join(format!("clock-{client}"))
    }

    /// Steps a client's wall clock to this many seconds from the truth, within a second.
    pub fn skew(&self, client: usize, seconds: i32) -> Result<()> {
        let draft = self.folder.join("clock");
        fs::write(&draft, format!("{seconds:+}\n"))?;
        Ok(fs::rename(draft, self.clock(client))?)
    }

    /// Starts each client that is not running.
    pub fn fill(&mut self, url: &str, epoch: u64, only_works: bool) -> Result<()> {
        for client in 0..CLIENTS {
            if let Some(process) = &mut self.clients[client] {
                process.check_alive()?;
                continue;
            }
            self.started += 1;
            let name = format!("{client}.{}", self.started);
            let log = self.folder.join("history").join(&name);
            let role = Role::Client {
                name,
                url: url.into(),
                epoch,
                lease: self.lease,
                log,
                sabotage: self.sabotage,
                only_works,
            };
            let mut command =
                if self.has_hosts { on_host(SERVERS + client, "env") } else { Command::new("env") };
            command.arg(format!("LD_PRELOAD={}", self.faketime)).arg(std::env::current_exe()?);
            command
                .arg("--role")
                .arg(serde_json::to_string(&role)?)
                .env("FAKETIME_TIMESTAMP_FILE", self.clock(client));
            command.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
            self.clients[client] = Some(Process::start(
                &mut command,
                &self.folder.join(format!("client-{client}.log")),
            )?);
        }
        Ok(())
    }
}
