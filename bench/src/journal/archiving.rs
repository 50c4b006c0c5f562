//! What a running `lockstead replica archive` costs the primary, and how fast its archive restores.

use std::{
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lockstead::{OnExistingData, Store, query::Parameters, replica::Archive};

use super::commits::{Committer, Entries};

/// Commits a second.
pub struct Rates {
    pub archived: f64,
    pub unarchived: f64,
    pub restored: f64,
}

/// The command, which is stopped when this is dropped.
struct Archiver(Child);

impl Drop for Archiver {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn archive_command(store: &Path, archive: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name("lockstead"));
    command
        .arg("--store")
        .arg(store)
        .args(["replica", "archive"])
        .arg(archive)
        .stdout(Stdio::null());
    Ok(command)
}

/// The archiver works once a second, so a turn must last several. They go without, with, with, without.
pub async fn measure(turn: Duration) -> Result<Rates> {
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("archive");
    let mut primary = Committer::open(folder.path(), Entries::Stored).await?;
    let store = primary.path.clone();
    let catch_up = || {
        ensure!(archive_command(&store, &archive)?.arg("--once").status()?.success());
        Ok(())
    };
    // The archive's one snapshot is of the empty collection, so a restore replays every commit.
    catch_up()?;

    let mut commits = [0, 0];
    for is_archived in [false, true, true, false] {
        catch_up()?;
        let spawn = || anyhow::Ok(Archiver(archive_command(&store, &archive)?.spawn()?));
        let mut archiver = is_archived.then(spawn).transpose()?;
        let before = primary.commits;
        let began = Instant::now();
        while began.elapsed() < turn {
            primary.commit().await?;
        }
        commits[usize::from(is_archived)] += primary.commits - before;
        if let Some(Archiver(process)) = &mut archiver {
            ensure!(process.try_wait()?.is_none(), "the archiver ended");
        }
    }
    catch_up()?;

    let restored = Store::open(&folder.path().join("restored.db").display().to_string()).await?;
    let archive = Archive::open(&archive.display().to_string()).await?;
    let began = Instant::now();
    restored.restore_archive(&archive, None, OnExistingData::Refuse).await?;
    let restoring = began.elapsed();
    let all = restored.service("bench")?.query("SELECT * FROM items", &Parameters::new())?;
    ensure!(all.count().await? == u64::from(primary.commits), "the restored store differs");
    restored.shutdown().await?;

    let [unarchived, archived] = commits.map(|count| f64::from(count) / (2 * turn).as_secs_f64());
    Ok(Rates {
        archived,
        unarchived,
        restored: f64::from(primary.commits) / restoring.as_secs_f64(),
    })
}
