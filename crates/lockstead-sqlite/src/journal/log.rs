//! The `journal` table: appending to it, pruning it and reading it.

use rusqlite::{Connection, OptionalExtension, params};

use super::{
    downstream,
    entry::{Entry, Hash, History, Payload, damaged},
    standing::Local,
};
use crate::error::SqlResult;

/// What a row costs beyond its entry, so that tiny entries are bounded too.
const ROW_BYTES: i64 = 64;

/// The journal grows to this many times its size rather than lose what an archive has yet to take.
const ARCHIVE_ALLOWANCE: i64 = 8;

/// One read returns no more once it has this many bytes.
const READ_BYTES: usize = 4 << 20;

/// The end of the journal.
pub(crate) struct Head {
    pub position: u64,
    pub hash: Hash,
    bytes_through: i64,
}

impl Head {
    pub(crate) fn read(connection: &Connection) -> SqlResult<Self> {
        let last = connection
            .prepare_cached(
                "SELECT position, hash, bytes_through FROM journal ORDER BY position DESC LIMIT 1",
            )?
            .query_row([], |row| {
                let position = row.get::<_, i64>(0)?.cast_unsigned();
                Ok(Self { position, hash: Hash(row.get(1)?), bytes_through: row.get(2)? })
            })
            .optional()?;
        match last {
            Some(last) => Ok(last),
            None => {
                Ok(Self { position: 0, hash: Hash::origin(history(connection)?), bytes_through: 0 })
            }
        }
    }

    /// Appends an encoded payload. `synced` says whether its transaction will wait for the disk.
    pub(crate) fn append(
        &mut self,
        connection: &Connection,
        local: &Local,
        (payload, bytes): (&Payload, &[u8]),
        synced: bool,
    ) -> SqlResult<()> {
        let before = self.bytes_through;
        self.position += 1;
        self.hash = self.hash.chain(self.position, bytes);
        self.bytes_through += bytes.len() as i64 + ROW_BYTES;
        let position = self.position.cast_signed();
        let through = self.bytes_through;
        connection
            .prepare_cached("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)")?
            .execute(params![position, through, synced, payload.notifies(), self.hash.0, bytes])?;

        // Pruning in small steps keeps any one commit from paying much for it.
        let retained = i64::try_from(local.retained_bytes).unwrap_or(i64::MAX);
        let step = (retained / 256).max(1);
        if through > retained && before / step != through / step {
            prune(connection, through, retained)?;
        }
        Ok(())
    }
}

/// Removes the entries that are older than the newest `retained` bytes, of `total`.
fn prune(connection: &Connection, total: i64, retained: i64) -> SqlResult<()> {
    let archived = downstream::archived(connection)?.unwrap_or(i64::MAX);
    let allowed = retained.saturating_mul(ARCHIVE_ALLOWANCE);
    // One row more stays, since an entry is served with the hash of the one before it.
    connection
        .prepare_cached(
            "DELETE FROM journal WHERE position < (
                 SELECT position - 1 FROM journal
                 WHERE bytes_through > ?1 OR (bytes_through > ?2 AND position > ?3)
                 ORDER BY position LIMIT 1)",
        )?
        .execute([total - retained, total - allowed, archived])?;
    Ok(())
}

pub(crate) fn history(connection: &Connection) -> SqlResult<History> {
    let mut select = connection.prepare_cached("SELECT history FROM store")?;
    Ok(History(select.query_row([], |row| row.get(0))?))
}

fn position(connection: &Connection, select: &str) -> SqlResult<u64> {
    let found = connection.prepare_cached(select)?.query_row([], |row| row.get(0)).optional()?;
    Ok(found.map_or(0, i64::cast_unsigned))
}

/// The position of the last entry.
pub(crate) fn last_position(connection: &Connection) -> SqlResult<u64> {
    position(connection, "SELECT position FROM journal ORDER BY position DESC LIMIT 1")
}

/// The earliest position that entries can be read after.
pub(crate) fn reaches_back_to(connection: &Connection) -> SqlResult<u64> {
    let first = position(connection, "SELECT position FROM journal ORDER BY position LIMIT 1")?;
    Ok(if first == 1 { 0 } else { first })
}

/// The last entry that a power cut cannot take back. A replica must get no later one.
pub(crate) fn last_synced(connection: &Connection) -> SqlResult<u64> {
    position(connection, "SELECT position FROM journal WHERE synced ORDER BY position DESC LIMIT 1")
}

/// In a durable transaction, this makes every entry survive a power cut.
pub(crate) fn mark_synced(connection: &Connection) -> SqlResult<()> {
    let update = "UPDATE journal SET synced = 1 WHERE position = (SELECT max(position) FROM journal) AND NOT synced";
    Ok(connection.execute(update, []).map(drop)?)
}

/// The hash at a position, unless that is pruned or yet to come.
pub(crate) fn hash_at(connection: &Connection, position: u64) -> SqlResult<Option<Hash>> {
    if position == 0 {
        return Ok(Some(Hash::origin(history(connection)?)));
    }
    let mut select = connection.prepare_cached("SELECT hash FROM journal WHERE position = ?")?;
    Ok(select.query_row([position.cast_signed()], |row| row.get(0)).optional()?.map(Hash))
}

/// The time of the entry at a position, if the journal has the entry and the entry has a time.
pub(crate) fn time_at(connection: &Connection, position: u64) -> SqlResult<Option<u64>> {
    let mut select = connection.prepare_cached("SELECT entry FROM journal WHERE position = ?")?;
    let bytes: Option<Vec<u8>> =
        select.query_row([position.cast_signed()], |row| row.get(0)).optional()?;
    // A damaged entry is for its readers to report, and must not stop every write.
    Ok(bytes.and_then(|bytes| Payload::decode(&bytes).ok()?.time))
}

/// The first few entries in `(after, through]`, or none if the journal does not reach back.
pub(crate) fn entries(connection: &Connection, after: u64, through: u64) -> SqlResult<Vec<Entry>> {
    let Some(mut previous) = hash_at(connection, after)? else { return Ok(Vec::new()) };
    if after < reaches_back_to(connection)? {
        return Ok(Vec::new());
    }
    let mut select = connection.prepare_cached(
        "SELECT hash, entry FROM journal WHERE position > ? AND position <= ? ORDER BY position",
    )?;
    let mut rows = select.query([after.cast_signed(), through.cast_signed()])?;
    let history = history(connection)?;
    let mut entries = Vec::new();
    let mut bytes = 0;
    while bytes < READ_BYTES
        && let Some(row) = rows.next()?
    {
        let position = after + 1 + entries.len() as u64;
        let entry = Entry::new(history, position, previous, row.get(1)?)?;
        if entry.hash != Hash(row.get(0)?) {
            return Err(damaged(format_args!("the one at {position} breaks the chain")).into());
        }
        previous = entry.hash;
        bytes += entry.footprint();
        entries.push(entry);
    }
    Ok(entries)
}

/// The entries in `(after, through]` that have anybody to notify, with their positions.
pub(crate) fn notifying(
    connection: &Connection,
    after: u64,
    through: u64,
) -> SqlResult<Vec<(u64, Payload)>> {
    let mut select = connection.prepare_cached(
        "SELECT position, entry FROM journal WHERE position > ? AND position <= ? AND notifies",
    )?;
    let rows = select.query_and_then([after.cast_signed(), through.cast_signed()], |row| {
        Ok((row.get::<_, i64>(0)?.cast_unsigned(), Payload::decode(&row.get::<_, Vec<u8>>(1)?)?))
    })?;
    rows.collect()
}

#[cfg(test)]
mod tests {
    use lockstead_core::Namespace;

    use super::*;
    use crate::file::StoreFile;

    #[test]
    fn old_entries_are_pruned_and_the_rest_stay_gapless() {
        let file = StoreFile::scratch().unwrap();
        let connection = file.create().unwrap();
        let mut head = Head::read(&connection).unwrap();
        let local = Local { retained_bytes: 10_000, ..Local::default() };
        let namespace = Namespace::main_of(&"shop".parse().unwrap());
        let payload = Payload { namespace, operations: vec![], time: None };
        let bytes = payload.encode().unwrap();
        (0..500).for_each(|_| head.append(&connection, &local, (&payload, &bytes), false).unwrap());

        let first = reaches_back_to(&connection).unwrap();
        assert!((340..400).contains(&first), "{first}");
        assert_eq!(entries(&connection, first, 500).unwrap().len() as u64, 500 - first);
        assert_eq!(entries(&connection, first - 1, 500).unwrap(), []);
        assert_eq!(entries(&connection, 0, 500).unwrap(), []);
    }
}
