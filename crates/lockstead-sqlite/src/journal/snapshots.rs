//! What a journal does with whole copies of its store.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use lockstead_core::{Error, ErrorKind, OnExistingData, Remedy, Result};
use rusqlite::Connection;

use super::{
    Comparison, Journal, Rewrite, Role, Standing, WorkingCopy,
    backup::{self, with_file},
    blocking, compare,
    entry::micros,
    file_error, log, not_a_replica,
    replay::Replay,
    restrict,
    staging::{self, Staging},
    standing::Local,
    take_over, transact,
};
use crate::{
    error::{SqlError, SqlResult},
    permissions::PRIVATE,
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
        self.sync_through(self.backup(path).await?.position).await
    }

    /// The same with only the journal's last entry, and with no checksum, for a caller that keeps both.
    pub async fn bare_snapshot(&self, path: PathBuf) -> Result<WorkingCopy> {
        let to = path.clone();
        self.with_pool(move |pool| backup::copy_store(pool, &to)).await?;
        let copy = WorkingCopy::open(path).await?;
        let trim = copy.with(|copy| {
            // Pages of zeros take no room once they are compressed.
            copy.pragma_update(None, "secure_delete", true)?;
            let last = log::last_position(copy)?;
            copy.execute("DELETE FROM journal WHERE position < ?", [last.cast_signed()])?;
            log::mark_synced(copy)?;
            Local { role: Role::Primary, ..Local::read(copy)? }.write(copy).map(|()| last)
        });
        self.sync_through(trim.await?).await.map(|()| copy)
    }

    async fn sync_through(&self, position: u64) -> Result<()> {
        if self.read(log::last_synced).await? < position {
            self.write(log::mark_synced).await?;
        }
        Ok(())
    }

    /// Makes a backup of a store that is elsewhere. `fetch` writes a snapshot to the path that it is
    /// given. That is checked, and then replaces only an earlier backup at `path`.
    pub async fn fetch_backup<F: Future<Output = Result<()>>>(
        path: PathBuf,
        fetch: impl FnOnce(PathBuf) -> F,
    ) -> Result<Standing> {
        let target = path.clone();
        let prepare =
            move || backup::check_replaceable(&target).and_then(|()| Staging::beside(&target));
        let staging = blocking(prepare).await?;
        let fetched = fetch(staging.path("backup.db")).await;
        blocking(move || {
            fetched?;
            let staged = staging.path("backup.db");
            let standing = with_file(&staged, |copy| {
                backup::check(copy, "the source's snapshot".as_ref())?;
                backup::seal(copy)
            })?;
            fs::set_permissions(&staged, Permissions::from_mode(PRIVATE))
                .map_err(|error| file_error(&path, error))?;
            staging::publish(&staged, &path).map(|()| standing)
        })
        .await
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

    /// Fails if a restore would, because the store holds data.
    pub async fn check_restorable(&self, on_existing: OnExistingData) -> Result<()> {
        let path = self.path().to_owned();
        self.read(move |store| check_free(store, &path, on_existing)).await
    }

    /// Makes a working copy this store's contents, as a primary in an epoch of its own. The store
    /// becomes no more open than the file `source`; see [`restrict_to`](Self::restrict_to).
    pub async fn restore(
        &self,
        copy: WorkingCopy,
        source: Option<PathBuf>,
        on_existing: OnExistingData,
        rewrite: Rewrite,
    ) -> Result<Standing> {
        self.with_pool(move |pool| {
            let path = &pool.file.path;
            restrict(path, source.as_deref())?;
            let now = micros(pool.wall());
            copy.run(|copy| {
                let standing = transact(copy, "BEGIN", |copy| take_over(copy, rewrite, true, now))?;
                backup::install(copy, pool, |store| check_free(store, path, on_existing))?;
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

fn check_free(store: &Connection, path: &Path, on_existing: OnExistingData) -> SqlResult<()> {
    if on_existing == OnExistingData::Replace || log::last_position(store)? == 0 {
        return Ok(());
    }
    let fault = format!("{} holds data and was left as it is", path.display());
    Err(Error::new(ErrorKind::Conflict, fault).with_remedy(Remedy::Replace).into())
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
