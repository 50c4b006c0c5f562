//! The fault campaign. Start it with `scripts/campaign`; `docs/guarantees.md` has the method.

mod busy;
mod checker;
mod client;
mod couchbase;
mod embedded;
mod fleet;
mod history;
mod network;
mod reads;
mod replica_set;
mod schedule;
mod survey;

use std::{
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Mongodb,
    Embedded,
    /// The simulator
    Couchbase,
}

/// A way to break Lockstead on purpose, which the checker must report.
#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize, serde::Deserialize)]
enum Sabotage {
    /// Commits ignore their fences
    Fences,
    /// Each client has one commit acknowledged that is never sent
    Writes,
    /// Reads go to MongoDB's primary with no proof that it is still one
    Reads,
}

/// Runs real clients through faults drawn from a seed, and judges what they saw.
#[derive(Parser)]
#[command(bin_name = "scripts/campaign")]
struct Options {
    /// The stores to run on
    #[arg(default_values = ["mongodb", "embedded", "couchbase"])]
    stores: Vec<Kind>,
    /// It fixes the faults and their order, and not the timing of the processes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults, on each store
    #[arg(long, default_value_t = 100)]
    faults: usize,
    /// Default leases and MongoDB's default elections, which no lock may be lost to
    #[arg(long)]
    default_leases: bool,
    #[arg(long)]
    sabotage: Option<Sabotage>,
    /// Leave each store's data, logs and history in a new folder under this one
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
    /// Set once the process is in its namespaces
    #[arg(long, hide = true)]
    inside: bool,
    /// Be one of the campaign's own processes
    #[arg(long, hide = true)]
    role: Option<String>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if !options.inside && options.role.is_none() {
        // No packet can leave these namespaces, and no process outlives them.
        let namespaces = [
            "--map-root-user",
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ];
        let mut unshare = Command::new("unshare");
        unshare
            .args(namespaces)
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .arg("--inside");
        return Err(unshare.exec()).context("cannot run unshare");
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        if let Some(role) = &options.role {
            return fleet::play(serde_json::from_str(role)?).await.map(|()| ExitCode::SUCCESS);
        }
        let network = network::Network::build()?;
        let mut is_sound = true;
        for kind in &options.stores {
            let mut folder =
                options.keep.as_ref().map_or_else(tempfile::tempdir, tempfile::tempdir_in)?;
            folder.disable_cleanup(options.keep.is_some());
            is_sound &= schedule::run(*kind, &options, &network, folder.path()).await?;
        }
        Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}
