//! The connection that a process keeps for as long as it has a store open. It stops SQLite from
//! deleting the log in between, and does the checkpoints.

use std::{
    fs::{self, File},
    time::{Duration, Instant},
};

use lockstead_core::{Error, ErrorKind};
use rusqlite::Connection;

use crate::{
    error::SqlResult,
    file::{self, BUSY_RETRY, StoreFile},
    identity::{Fate, Identity},
    journal::file_error,
};

/// How long a newcomer waits for the users of a replaced file to let go of it.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a checkpoint keeps writers waiting while it waits for readers.
const READER_TIMEOUT: Duration = Duration::from_millis(20);

/// How long a checkpoint waits for another process's to end.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(1);

/// Fields drop in order: other processes learn that this one has left only once it has.
pub(crate) struct Anchor {
    connection: Connection,
    pub identity: Identity,
    registration: Option<File>,
}

/// How far a checkpoint got, in frames of the log.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checkpoint {
    pub is_busy: bool,
    pub logged: i64,
    pub copied: i64,
}

impl Anchor {
    /// Opens the store. `None` if nothing has been written yet, unless this `creates` it.
    pub(crate) fn open(file: &StoreFile, creates: bool) -> SqlResult<Option<Self>> {
        let look = || Identity::at(&file.path).map_err(|error| file_error(&file.path, error));
        let began = Instant::now();
        loop {
            let before = look()?;
            if !before.exists() && !creates {
                return Ok(None);
            }
            if began.elapsed() > RIVAL_TIMEOUT {
                return Err(still_in_use(file).into());
            }
            if before.has_rivals() {
                std::thread::sleep(BUSY_RETRY * 10);
                continue;
            }
            let connection = match file.connect_existing()? {
                Some(connection) => connection,
                None if creates => file.create()?,
                None => return Ok(None),
            };
            let identity = look()?;
            // Otherwise the connection may be to a file that has gone since.
            if before.database == identity.database || !before.exists() && identity.exists() {
                connection.busy_timeout(READER_TIMEOUT)?;
                return Ok(Some(Self { connection, registration: identity.register(), identity }));
            }
        }
    }

    /// Copies what no reader still needs from the log into the file, and blocks nobody.
    pub(crate) fn checkpoint(&self) -> SqlResult<Checkpoint> {
        self.run_checkpoint("PRAGMA wal_checkpoint(PASSIVE)")
    }

    /// Copies all of the log into the file and empties it, unless a reader is in the way.
    pub(crate) fn truncate_log(&self) -> SqlResult<Checkpoint> {
        self.run_checkpoint("PRAGMA wal_checkpoint(TRUNCATE)")
    }

    fn run_checkpoint(&self, pragma: &str) -> SqlResult<Checkpoint> {
        Ok(self.connection.query_row(pragma, [], |row| {
            Ok(Checkpoint { is_busy: row.get(0)?, logged: row.get(1)?, copied: row.get(2)? })
        })?)
    }

    /// Repeats a checkpoint while it is busy, and says whether it ran.
    fn insist(&self, checkpoint: fn(&Self) -> SqlResult<Checkpoint>) -> bool {
        let began = Instant::now();
        loop {
            match checkpoint(self) {
                Ok(Checkpoint { is_busy: false, .. }) => return true,
                Ok(_) if began.elapsed() < CHECKPOINT_TIMEOUT => std::thread::sleep(BUSY_RETRY),
                _ => return false,
            }
        }
    }

    /// A checkpoint that begins after this call. Another process's may have begun before our last
    /// commit.
    pub(crate) fn fold_log(&self) {
        self.insist(Self::checkpoint);
    }

    /// Closes a store that is still at its path. SQLite leaves the last checkpoint to the last
    /// connection that closes, and of two that close together neither finds itself the last.
    pub(crate) fn close(self) {
        self.fold_log();
        let _ = file::tidy_on_close(&self.connection);
    }

    /// Closes a store that is no longer at its path, and leaves the path fit for a newcomer. Until
    /// the result is dropped, newcomers wait.
    ///
    /// The checkpoint goes through descriptors, and so into the old file wherever that is now. It
    /// saves the commits in a log that has been deleted.
    pub(crate) fn abandon(self) -> Option<File> {
        let Identity { database, log, log_index } = &self.identity;
        let is_own_database = database.fate() == Fate::Unchanged;
        // Another program may have gone on with the file under a log of its own.
        let is_taken_over = is_own_database && log.fate() == Fate::Replaced;
        let is_folded = !is_taken_over && self.insist(Self::truncate_log);
        if log.fate() == Fate::Unchanged {
            if is_folded {
                let _ = fs::remove_file(&log.path);
            } else if !is_own_database {
                let aside = log.path.with_added_extension(format!("{:08x}", rand::random::<u32>()));
                tracing::warn!("the old file's last commits are kept in {}", aside.display());
                let _ = fs::rename(&log.path, aside);
            }
        }
        if log_index.fate() == Fate::Unchanged {
            let _ = fs::remove_file(&log_index.path);
        }
        self.registration
    }
}

fn still_in_use(file: &StoreFile) -> Error {
    let fault =
        "was deleted or replaced, and a process still has the old one open; resume or end it";
    Error::new(ErrorKind::Unavailable, format!("{} {fault}", file.path.display()))
}
