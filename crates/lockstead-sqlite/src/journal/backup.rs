//! Whole copies of a store: making one, checking one, and putting one in a store's place.

use std::{path::Path, sync::Arc};

use lockstead_core::{Error, ErrorKind, Result};
use rusqlite::{
    Connection,
    backup::{Backup, StepResult},
    types::ValueRef,
};

use super::{
    Standing, downstream, log,
    staging::{Staging, publish},
    standing::{Local, Role},
};
use crate::{
    error::{SqlError, SqlResult},
    file::{self, StoreFile},
    permissions,
    pool::{Pool, Purpose},
};

/// Every row but the file's own records, in an order that does not depend on how it was copied.
const CONTENTS: [&str; 7] = [
    "SELECT * FROM store",
    "SELECT * FROM collections ORDER BY id",
    "SELECT * FROM documents ORDER BY id",
    "SELECT * FROM indexes ORDER BY id",
    "SELECT * FROM entries ORDER BY idx, entry",
    "SELECT * FROM records WHERE namespace != '' ORDER BY namespace, key",
    "SELECT * FROM journal ORDER BY position",
];

/// Runs `work` on a store that must exist. A failure names the file.
pub(super) fn with_file<T>(
    path: &Path,
    work: impl FnOnce(&Connection) -> SqlResult<T>,
) -> Result<T> {
    let file = StoreFile::at(path)?;
    let run = || {
        let connection = file.connect_existing()?.ok_or_else(|| no_store(path))?;
        file::tidy_on_close(&connection)?;
        work(&connection)
    };
    run().map_err(|failure: SqlError| failure.describe(path))
}

pub(super) fn no_store(path: &Path) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no store at {}", path.display()))
}

/// Copies one snapshot of a store to a new file, while writers go on.
pub(super) fn copy(connection: &Connection, to: &Path) -> SqlResult<()> {
    // As text, the path would have to be UTF-8.
    let path = std::os::unix::ffi::OsStrExt::as_bytes(to.as_os_str());
    Ok(connection.execute("VACUUM INTO CAST(? AS TEXT)", [path]).map(drop)?)
}

fn checksum(connection: &Connection, local: &Local) -> SqlResult<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(serde_json::json!(local.epochs).to_string().as_bytes());
    for select in CONTENTS {
        let mut select = connection.prepare(select)?;
        let columns = select.column_count();
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            for column in 0..columns {
                match row.get_ref(column)? {
                    ValueRef::Null | ValueRef::Real(_) => hasher.update(b"n"),
                    ValueRef::Integer(number) => hasher.update(b"i").update(&number.to_be_bytes()),
                    ValueRef::Text(bytes) | ValueRef::Blob(bytes) => hasher
                        .update(b"b")
                        .update(&(bytes.len() as u64).to_be_bytes())
                        .update(bytes),
                };
            }
        }
        hasher.update(b".");
    }
    Ok(hasher.finalize().to_string())
}

/// Refuses a path at which there is anything but an earlier backup.
pub(super) fn check_replaceable(path: &Path) -> Result<()> {
    let is_backup = || {
        let role = with_file(path, |existing| Ok(Local::read(existing)?.role));
        matches!(role, Ok(Role::Backup { .. }))
    };
    if std::fs::metadata(path).is_ok_and(|found| found.len() > 0 || !found.is_file())
        && !is_backup()
    {
        let fault = "exists and is not a backup, so it was left as it is; name another file";
        return Err(Error::new(ErrorKind::Conflict, format!("{} {fault}", path.display())));
    }
    Ok(())
}

/// Copies one snapshot of an open store to a new file.
pub(super) fn copy_store(pool: &Arc<Pool>, to: &Path) -> Result<()> {
    let copied = pool.read(Purpose::Scan, |connection| copy(connection, to).map(Some))?;
    copied.ok_or_else(|| no_store(&pool.file.path))
}

/// Makes a backup of a copy.
pub(super) fn seal(copy: &Connection) -> SqlResult<Standing> {
    downstream::clear(copy)?;
    // Or else its first reader would, and so break the checksum.
    log::mark_synced(copy)?;
    let local = Local::read(copy)?;
    let role = Role::Backup { checksum: checksum(copy, &local)? };
    Local { role, ..local }.write(copy)?;
    Standing::read(copy)
}

/// Writes a backup. It replaces an earlier one, and nothing else.
pub(super) fn write(pool: &Arc<Pool>, path: &Path) -> Result<Standing> {
    check_replaceable(path)?;
    let staging = Staging::beside(path)?;
    let staged = staging.path("backup.db");
    copy_store(pool, &staged)?;
    let standing = with_file(&staged, seal)?;
    let inherited = permissions::inherit(&staged, &pool.file.path);
    inherited.map_err(|error| super::file_error(path, error))?;
    publish(&staged, path).map(|()| standing)
}

/// Refuses a file whose structure is damaged, or a backup whose contents have changed.
pub(super) fn check(connection: &Connection, path: &Path) -> SqlResult<()> {
    let verdict: String =
        connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    let local = Local::read(connection)?;
    let fault = match &local.role {
        _ if verdict != "ok" => verdict.replace('\n', " "),
        Role::Backup { checksum: sealed } if *sealed != checksum(connection, &local)? => {
            "its checksum is wrong".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::incompatible(format!("{} is damaged: {fault}", path.display())).into())
}

/// Replaces a store's contents in one transaction, so that processes that have it open see either
/// the old or the new. `permit` runs once no other write can come in between.
pub(super) fn install(
    staged: &Connection,
    target: &Arc<Pool>,
    permit: impl FnOnce(&Connection) -> SqlResult<()>,
) -> Result<()> {
    target.read(Purpose::Read, |own| downstream::carry_over(own, staged))?;
    target.write(|writing| {
        writing.set_durable(&target.file, true)?;
        let transfer = Backup::new(staged, writing)?;
        let step = |pages, expected| {
            if transfer.step(pages)? == expected {
                return SqlResult::Ok(());
            }
            Err(Error::unavailable("another process is stalled in a write; resume or end it")
                .into())
        };
        // A store has several pages, so this takes the write lock and commits nothing.
        step(1, StepResult::More)?;
        target.read(Purpose::Read, permit)?;
        step(-1, StepResult::Done)
    })
}
