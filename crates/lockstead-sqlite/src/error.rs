//! SQLite's failures, by what the caller should do.

use std::path::Path;

use lockstead_core::{Error, ErrorKind};
use rusqlite::ErrorCode;

/// Why work on a connection stopped.
#[derive(Debug)]
pub(crate) enum SqlError {
    /// The request was turned down, and the transaction can go on.
    Refused(Error),
    /// SQLite failed, and may have rolled the transaction back.
    Sqlite(rusqlite::Error),
}

pub(crate) type SqlResult<T> = Result<T, SqlError>;

impl From<Error> for SqlError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<rusqlite::Error> for SqlError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl SqlError {
    pub(crate) fn describe(self, path: &Path) -> Error {
        let error = match self {
            Self::Refused(error) => return error,
            Self::Sqlite(error) => error,
        };
        let (kind, advice) = match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase) => return not_a_store(path),
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
                (ErrorKind::Unavailable, "another process is stalled in a write; resume or end it")
            }
            Some(ErrorCode::DiskFull) => (ErrorKind::Unavailable, "free some space and retry"),
            Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => {
                (ErrorKind::Denied, "check that its folder exists and that you may write to both")
            }
            Some(ErrorCode::DatabaseCorrupt) | None => {
                (ErrorKind::Incompatible, "the file is damaged; restore it from a backup")
            }
            Some(_) => (ErrorKind::Unavailable, "check the disk and retry"),
        };
        Error::new(kind, format!("{}: {error}; {advice}", path.display())).with_source(error)
    }
}

pub(crate) fn not_a_store(path: &Path) -> Error {
    let path = path.display();
    Error::incompatible(format!(
        "{path} is not a Lockstead store and was left as it is; name another path"
    ))
}

pub(crate) fn damaged(what: &str, cause: impl std::fmt::Display) -> Error {
    Error::incompatible(format!("{what} in the store's file is damaged: {cause}"))
}
