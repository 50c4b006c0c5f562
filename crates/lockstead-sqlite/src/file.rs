//! Recognising, creating and connecting to a store's file.

use std::{
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use lockstead_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};
use tempfile::TempDir;

use crate::{
    error::{SqlError, SqlResult, not_a_store},
    permissions::PRIVATE,
    space::INCREMENTAL,
};

/// "LKST", in the header field that SQLite sets aside for this.
const APPLICATION_ID: i32 = 0x4c4b_5354;
const FORMAT: i32 = 1;

/// SQLite's own backoff grows to 100 ms, which would miss every gap that a busy writer leaves.
pub(crate) const BUSY_RETRY: Duration = Duration::from_micros(500);
/// Most transactions are over sooner than that, so the first retries come quickly.
const QUICK_RETRIES: i32 = 8;
const BUSY_RETRIES: i32 = 30_000;

/// Closing a descriptor of our own drops SQLite's locks on the file, in the whole process. So no
/// connection opens while a file is being created.
static CREATING: Mutex<()> = Mutex::new(());

pub(crate) struct StoreFile {
    pub path: PathBuf,
    scratch: Option<TempDir>,
}

/// Builds a temporary folder that no other user can enter.
pub(crate) fn private_folder<'a>() -> tempfile::Builder<'a, 'a> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    builder
}

impl StoreFile {
    pub(crate) fn at(path: &Path) -> Result<Self> {
        // Absolute, so that SQLite reads it neither as a URI nor as `:memory:`.
        let path = std::path::absolute(path)
            .map_err(|e| Error::invalid(format!("the store's path is not usable: {e}")))?;
        Ok(Self { path, scratch: None })
    }

    pub(crate) fn scratch() -> Result<Self> {
        let folder = private_folder().prefix("lockstead-").tempdir();
        let folder = folder.map_err(|e| Error::unavailable(format!("no scratch folder: {e}")))?;
        Ok(Self { path: folder.path().join("scratch.db"), scratch: Some(folder) })
    }

    /// The `synchronous` setting for a transaction.
    pub(crate) fn synchronous(&self, durable: bool) -> &'static str {
        match (&self.scratch, durable) {
            (Some(_), _) => "OFF",
            (None, true) => "FULL",
            (None, false) => "NORMAL",
        }
    }

    /// A connection, or `None` if nothing has been written yet.
    pub(crate) fn connect_existing(&self) -> SqlResult<Option<Connection>> {
        // Only metadata: closing a descriptor of our own would drop SQLite's locks on the file.
        match std::fs::metadata(&self.path) {
            Err(e) if e.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(e) => {
                let message = format!("{}: {e}", self.path.display());
                return Err(Error::new(ErrorKind::Denied, message).into());
            }
            // SQLite would take a one-byte file for an empty one and overwrite it.
            Ok(found) if !found.is_file() || found.len() == 1 => {
                return Err(not_a_store(&self.path).into());
            }
            Ok(_) => {}
        }
        let connection = self.connect()?;
        match self.is_initialized(&connection) {
            Ok(true) => Ok(Some(connection)),
            other => {
                // Reading its header may have made a log beside somebody else's file.
                tidy_on_close(&connection)?;
                other.map(|_| None)
            }
        }
    }

    /// Creates the store, and connects to it. Processes may race to do so.
    pub(crate) fn create(&self) -> SqlResult<Connection> {
        {
            let _creating = CREATING.lock();
            if !self.path.exists() {
                // SQLite would let everybody read it. If this fails, so does connecting.
                let _ = File::options().append(true).create(true).mode(PRIVATE).open(&self.path);
            }
        }
        let connection = self.connect()?;
        // Changing the mode reports a busy file at once, without calling the busy handler.
        let set_up = || {
            connection.pragma_update(None, "auto_vacuum", INCREMENTAL)?;
            connection.pragma_update(None, "journal_mode", "WAL")
        };
        for attempt in 0.. {
            match set_up() {
                Err(e)
                    if e.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && retry(attempt) => {
                }
                result => {
                    result?;
                    break;
                }
            }
        }
        connection.execute_batch("BEGIN IMMEDIATE")?;
        if !self.is_initialized(&connection)? {
            connection.execute_batch(include_str!("schema.sql"))?;
            connection.pragma_update(None, "application_id", APPLICATION_ID)?;
            connection.pragma_update(None, "user_version", FORMAT)?;
        }
        connection.execute_batch("COMMIT")?;
        Ok(connection)
    }

    /// A file on the store's disk that has no name, and so goes when it is dropped.
    pub(crate) fn temporary(&self) -> io::Result<File> {
        let resolved = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
        tempfile::tempfile_in(resolved.parent().unwrap_or(&resolved))
    }

    /// Turns a failure into an error that names this file.
    pub(crate) fn blame(&self) -> impl Fn(SqlError) -> Error {
        |failure| failure.describe(&self.path)
    }

    fn connect(&self) -> SqlResult<Connection> {
        drop(CREATING.lock());
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let mut connection = Connection::open_with_flags(&self.path, flags)?;
        // By the time that it closes, the log at the path may be another file's.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.busy_handler(Some(retry))?;
        connection.set_prepared_statement_cache_capacity(64);
        // Otherwise SQLite compiles a range query again for each set of values.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        // On macOS a plain fsync stops at the drive's cache.
        connection.pragma_update(None, "fullfsync", true)?;
        Ok(connection)
    }

    fn is_initialized(&self, connection: &Connection) -> SqlResult<bool> {
        let header = connection.query_row(
            "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_schema)
             FROM pragma_application_id, pragma_user_version",
            [],
            |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
        )?;
        match header {
            (0, 0, false) => Ok(false),
            (APPLICATION_ID, FORMAT, _) => Ok(true),
            (APPLICATION_ID, format, _) if format > FORMAT => Err(Error::incompatible(format!(
                "{} has format {format}, and this version of Lockstead reads up to {FORMAT}; upgrade Lockstead",
                self.path.display()
            ))
            .into()),
            _ => Err(not_a_store(&self.path).into()),
        }
    }
}

/// Lets a connection fold and delete the log if it is the last to close.
pub(crate) fn tidy_on_close(connection: &Connection) -> SqlResult<()> {
    Ok(connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map(drop)?)
}

fn retry(attempt: i32) -> bool {
    std::thread::sleep(if attempt < QUICK_RETRIES { BUSY_RETRY / 10 } else { BUSY_RETRY });
    attempt < BUSY_RETRIES
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::journal::staging::Staging;

    #[test]
    fn no_other_user_can_enter_a_temporary_folder() {
        let scratch = StoreFile::scratch().unwrap();
        let staging = Staging::beside(&scratch.path).unwrap();
        for file in [&scratch.path, &staging.path("snapshot")] {
            assert_eq!(file.parent().unwrap().metadata().unwrap().mode() & 0o077, 0);
        }
    }
}
