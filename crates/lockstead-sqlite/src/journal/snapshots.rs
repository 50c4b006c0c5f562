//! What a journal does with whole copies of its store.

use std::path::PathBuf;

use lockstead_core::{Error, ErrorKind, OnExistingData, Remedy, Result};
use rusqlite::Connection;

use super::{
    Comparison, Journal, Rewrite, Role, Standing,
    backup::{self, with_file},
    blocking, compare, log, not_a_replica,
    replay::Replay,
    restrict,
    staging::{self, Staging},
    standing::Local,
    take_over, transact,
};
use crate::{
    error::{SqlError, SqlResult},
    pool::Purpose,
};

impl Journal {
    /// Writes a consistent, checksummed copy of the store to `path`, while writers go on. The file
    /// appears whole or not at all, and replaces only an earlier backup.
    pub async fn backup(&self, path: impl Into<PathBuf>) -> Result<Standing> {
        let path = path.into();
        self.with_pool(move |pool| backup::write(pool, &path)).await
    }

    /// A backup that a replica can start from: nothing in it can be lost from this store.
    pub async fn snapshot(&self, path: impl Into<PathBuf>) -> Result<()> {
        let position = self.backup(path).await?.position;
        if self.read(log::last_synced).await? < position {
            self.write(log::mark_synced).await?;
        }
        Ok(())
    }

    /// Gives `work` a private folder beside the store, for snapshots, and removes it afterwards.
    pub async fn staged<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(PathBuf) -> F,
    ) -> Result<T> {
        let staging = self.with_pool(|pool| Staging::beside(&pool.file.path)).await?;
        let outcome = work(staging.folder().to_owned()).await;
        // Large files take long to delete.
        let _ = tokio::task::spawn_blocking(move || drop(staging)).await;
        outcome
    }

    /// Removes such folders as killed processes have left, as far as it can.
    pub async fn sweep_staging(&self) {
        let _ = self.with_pool(|pool| Ok(pool.file.path.parent().map(staging::sweep))).await;
    }

    /// Checks that a snapshot is whole and continues `source`, and makes it this replica's contents.
    /// The snapshot is used up.
    pub async fn install(&self, snapshot: PathBuf, source: Standing) -> Result<()> {
        let mut own = self.read(Local::read).await?;
        if let Role::Replica(following) = &mut own.role {
            following.divergence = None;
            following.was_primary = false;
        }
        self.with_pool(move |pool| {
            with_file(&snapshot, |staged| {
                // The next transfer may go better.
                let broken =
                    |failure: SqlError| Error::unavailable(failure.describe(&snapshot).to_string());
                backup::check(staged, &snapshot).map_err(broken)?;
                let found = Standing::read(staged)?;
                if found.history != source.history || found.shared_with(&source) < source.position {
                    return Err(Error::unavailable("the source changed during its snapshot").into());
                }
                Local { epochs: Local::read(staged)?.epochs, ..own }.write(staged)?;
                let is_still_replica = |target: &Connection| match Local::read(target)?.role {
                    Role::Replica(_) => Ok(()),
                    other => Err(not_a_replica(&other).into()),
                };
                Ok(backup::install(staged, pool, is_still_replica)?)
            })
        })
        .await
    }

    /// Checks a backup and makes it this store's contents, as a primary in an epoch of its own.
    pub async fn restore(
        &self,
        from: PathBuf,
        on_existing: OnExistingData,
        rewrite: Rewrite,
    ) -> Result<Standing> {
        self.with_pool(move |pool| {
            let file = &pool.file;
            let is_free = |target: &Connection| {
                if on_existing == OnExistingData::Replace || log::last_position(target)? == 0 {
                    return Ok(());
                }
                let fault = format!("{} holds data and was left as it is", file.path.display());
                Err(Error::new(ErrorKind::Conflict, fault).with_remedy(Remedy::Replace).into())
            };
            pool.read(Purpose::Read, is_free)?;
            let staging = Staging::beside(&file.path)?;
            let staged = staging.path("restored.db");
            with_file(&from, |backup| {
                backup::check(backup, &from)?;
                backup::copy(backup, &staged)
            })?;
            restrict(&file.path, Some(&from))?;
            with_file(&staged, |staged| {
                let standing =
                    transact(staged, "BEGIN", |staged| take_over(staged, rewrite, true))?;
                backup::install(staged, pool, is_free)?;
                Ok(standing)
            })
        })
        .await
    }

    /// Compares a snapshot of a replica with a later one of its source, after replaying the
    /// source's entries into it. The first is used up.
    pub async fn compare(replica: PathBuf, source: PathBuf) -> Result<Comparison> {
        blocking(move || {
            with_file(&replica, |ours| {
                let position = with_file(&source, |theirs| {
                    transact(ours, "BEGIN", |ours| catch_up(ours, theirs))
                })?;
                compare::compare(ours, &source, position)
            })
        })
        .await
    }
}

/// Brings a copy of a replica to its source's position.
fn catch_up(replica: &Connection, source: &Connection) -> SqlResult<u64> {
    let mut replay = Replay::begin(replica)?;
    let end = log::last_position(source)?;
    while replay.head.position < end {
        let entries = log::entries(source, replay.head.position, end)?;
        if entries.is_empty() {
            let fault =
                "the source's journal no longer reaches back to the replica; follow it first";
            return Err(Error::new(ErrorKind::NotFound, fault).into());
        }
        for entry in &entries {
            if !replay.follow(entry)? {
                break;
            }
        }
        if entries.last().is_some_and(|last| last.position != replay.head.position) {
            break;
        }
    }
    if log::hash_at(source, end)? != Some(replay.head.hash) {
        let fault = "the replica is not a prefix of the source";
        return Err(Error::new(ErrorKind::Conflict, fault).into());
    }
    Ok(end)
}
