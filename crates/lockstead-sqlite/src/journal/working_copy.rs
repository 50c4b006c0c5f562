//! A private copy of a store, which commits are replayed into before it is restored.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use lockstead_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rusqlite::Connection;

use super::{
    Entry, Standing,
    backup::{self, no_store, with_file},
    blocking, downstream,
    entry::system_time,
    log,
    replay::Replay,
    transact,
};
use crate::{
    error::SqlResult,
    file::{self, StoreFile},
};

const CACHE_KIB: i64 = 32 << 10;

/// A store's file that nobody else uses. It is of no use after a crash or a failed call, so its
/// writes never wait for the disk.
#[derive(Clone, Debug)]
pub struct WorkingCopy {
    path: PathBuf,
    connection: Arc<Mutex<Connection>>,
}

impl WorkingCopy {
    /// Makes an empty store in a new file.
    pub async fn empty(path: PathBuf) -> Result<Self> {
        blocking(move || Self::connect(path, StoreFile::create)).await
    }

    /// Takes over a file that the caller has made, such as a snapshot.
    pub async fn open(path: PathBuf) -> Result<Self> {
        blocking(move || Self::existing(path)).await
    }

    /// Checks a backup, and copies it to a new file.
    pub async fn of_backup(from: PathBuf, path: PathBuf) -> Result<Self> {
        blocking(move || {
            with_file(&from, |backup| {
                backup::check(backup, &from)?;
                backup::copy(backup, &path)
            })?;
            Self::existing(path)
        })
        .await
    }

    fn existing(path: PathBuf) -> Result<Self> {
        Self::connect(path, |file| {
            Ok(file.connect_existing()?.ok_or_else(|| no_store(&file.path))?)
        })
    }

    fn connect(
        path: PathBuf,
        connect: impl FnOnce(&StoreFile) -> SqlResult<Connection>,
    ) -> Result<Self> {
        let file = StoreFile::at(&path)?;
        let set_up = || {
            let connection = connect(&file)?;
            file::tidy_on_close(&connection)?;
            connection.pragma_update(None, "journal_mode", "OFF")?;
            connection.pragma_update(None, "synchronous", "OFF")?;
            connection.pragma_update(None, "cache_size", -CACHE_KIB)?;
            downstream::clear(&connection)?;
            Ok(connection)
        };
        let connection = Arc::new(Mutex::new(set_up().map_err(file.blame())?));
        Ok(Self { path, connection })
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where it stands.
    pub async fn standing(&self) -> Result<Standing> {
        self.with(Standing::read).await
    }

    /// The time of its last commit, if that has one.
    pub async fn time(&self) -> Result<Option<SystemTime>> {
        let time = self.with(|copy| log::time_at(copy, log::last_position(copy)?));
        Ok(time.await?.map(system_time))
    }

    /// Applies the commits that come next. One that does not continue its history is a
    /// [`Conflict`](ErrorKind::Conflict).
    pub async fn apply(&self, entries: Vec<Entry>) -> Result<()> {
        let apply = move |copy: &Connection| {
            let mut replay = Replay::begin(copy)?;
            for entry in &entries {
                if !replay.follow(entry)? {
                    let fault = format!("commit {} is of another history", entry.position);
                    return Err(Error::new(ErrorKind::Conflict, fault).into());
                }
            }
            replay.finish()
        };
        self.with(|copy| transact(copy, "BEGIN", apply)).await
    }

    /// Blocks.
    pub(super) fn run<T>(&self, work: impl FnOnce(&Connection) -> SqlResult<T>) -> Result<T> {
        work(&self.connection.lock()).map_err(|failure| failure.describe(&self.path))
    }

    pub(super) async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        let copy = self.clone();
        blocking(move || copy.run(work)).await
    }
}
