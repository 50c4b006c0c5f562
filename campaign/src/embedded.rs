//! An embedded store with a replica, and their faults.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use lockstead::{
    Store,
    replica::{FileTransport, Follower},
};
use nix::sys::signal::Signal;

use crate::fleet::{Process, Role};

pub const FAULTS: [&str; 3] = ["kill the follower", "freeze the follower", "promote the replica"];

pub struct Pair {
    folder: PathBuf,
    /// How many promotions there have been. The two files take turns.
    pub epoch: u64,
    follower: Option<Process>,
}

impl Pair {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), epoch: 0, follower: None }
    }

    fn file(&self, epoch: u64) -> String {
        self.folder.join(format!("store-{}.db", epoch % 2)).display().to_string()
    }

    pub fn url(&self) -> String {
        self.file(self.epoch)
    }

    async fn on_replica<T>(
        &self,
        act: impl AsyncFnOnce(Follower) -> lockstead::Result<T>,
    ) -> Result<T> {
        let replica = Store::open(&self.file(self.epoch + 1)).await?;
        let follower = Follower::new(&replica, FileTransport::new(self.url())?)?;
        follower.catch_up().await?;
        let output = act(follower).await?;
        replica.shutdown().await?;
        Ok(output)
    }

    /// Causes one of [`FAULTS`].
    pub async fn harm(&mut self, fault: usize) -> Result<()> {
        self.follower.iter_mut().try_for_each(Process::check_alive)?;
        match (fault, &self.follower) {
            (1, Some(follower)) => return follower.signal(Signal::SIGSTOP),
            (2, _) => {
                self.on_replica(async |follower| follower.promote().await).await?;
                self.epoch += 1;
            }
            _ => {}
        }
        self.follower = None;
        Ok(())
    }

    pub fn heal(&mut self) -> Result<()> {
        if let Some(follower) = &mut self.follower {
            return follower.check_alive().and(follower.signal(Signal::SIGCONT));
        }
        let role = Role::Follower { replica: self.file(self.epoch + 1), source: self.url() };
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--role").arg(serde_json::to_string(&role)?);
        self.follower = Some(Process::start(&mut command, &self.folder.join("follower.log"))?);
        Ok(())
    }

    /// How the replica differs from the primary, once it has caught up.
    pub async fn differences(&self) -> Result<Vec<String>> {
        let found = self.on_replica(async |follower| follower.verify().await).await?;
        Ok(found.differences.iter().map(|one| format!("the replica is no prefix: {one}")).collect())
    }
}
