//! Disk space: giving back what dropped collections took, and noticing that none is left.

use std::{io::Write, sync::Arc};

use lockstead_core::Result;
use rusqlite::Connection;

use crate::{anchor::Anchor, error::SqlResult, file::BUSY_RETRY, journal::file_error, pool::Pool};

/// The `auto_vacuum` setting under which free pages can be given back a few at a time.
pub(crate) const INCREMENTAL: i64 = 2;

/// How many pages one transaction gives back. Renewals get through in between.
const PAGES_PER_STEP: i64 = 1024;

/// A file without that setting is rewritten whole, and writers wait. This much takes a few seconds.
const MAX_REWRITE_BYTES: i64 = 512 << 20;

/// A disk with less room than this counts as full.
const MIN_ROOM: usize = 256 << 10;

/// Shrinks the file by its free pages. The data is gone either way, so a failure is only logged.
pub(crate) fn reclaim(pool: &Arc<Pool>) {
    loop {
        let step = pool.write(|connection| {
            connection.set_durable(&pool.file, false)?;
            reclaim_some(connection)
        });
        match step {
            Ok(true) => std::thread::sleep(BUSY_RETRY * 4),
            Ok(false) => break,
            Err(error) => return tracing::warn!("free space was not given back: {error}"),
        }
    }
    // The file itself shrinks at a checkpoint.
    pool.with_anchor(Anchor::fold_log);
}

/// Says whether more is left.
fn reclaim_some(connection: &Connection) -> SqlResult<bool> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    let free = pragma("freelist_count")?;
    if pragma("auto_vacuum")? == INCREMENTAL {
        connection.pragma(None, "incremental_vacuum", PAGES_PER_STEP, |_| Ok(()))?;
        return Ok(free > PAGES_PER_STEP);
    }
    let used = pragma("page_count")? - free;
    if free < used / 10 {
        return Ok(false);
    }
    if used * pragma("page_size")? > MAX_REWRITE_BYTES {
        tracing::warn!(
            "the file is too large to shrink while in use, and will reuse its free space; a `copy` of it shrinks by itself"
        );
        return Ok(false);
    }
    connection.pragma_update(None, "auto_vacuum", INCREMENTAL)?;
    connection.execute_batch("PRAGMA temp_store = FILE; VACUUM; PRAGMA temp_store = MEMORY")?;
    Ok(false)
}

/// Fails unless the store's disk takes a write. Trying one also finds a quota that is used up.
pub(crate) fn check_room(pool: &Pool) -> Result<()> {
    let written = pool.file.temporary().and_then(|mut file| file.write_all(&vec![1; MIN_ROOM]));
    written.map_err(|error| file_error(&pool.file.path, error))
}
