//! What a store remembers of its replicas and archives, so that one that stops is missed.

use std::time::Duration;

use lockstead_core::{Error, Result};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::{Journal, Role, log, standing::SILENCE};
use crate::error::{SqlResult, damaged};

/// How many replicas and archives a store remembers.
const MAX_DOWNSTREAMS: usize = 1000;
const MAX_TEXT_BYTES: usize = 4096;

/// A replica or an archive that lacks a commit of this age is not keeping up.
const MAX_DELAY: Duration = Duration::from_secs(60);

/// What takes a store's commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DownstreamKind {
    /// Another store, through its follower.
    Replica,
    /// An archive, through its archiver.
    Archive,
}

impl DownstreamKind {
    /// `replica` or `archive`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Replica => "replica",
            Self::Archive => "archive",
        }
    }
}

/// What a follower or an archiver tells its source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Which of the two it is.
    pub kind: DownstreamKind,
    /// A replica's host and path, or an archive's folder or URL.
    pub name: String,
    /// The last commit that it has.
    pub position: u64,
    /// What keeps it from advancing.
    pub trouble: Option<String>,
    /// Whether it is meant to keep up. One that has only ever caught up once is not missed.
    pub is_continuous: bool,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    progress: Progress,
    /// When it was reported, as milliseconds since 1970.
    heard: u64,
}

/// How a replica or an archive stands, as its source sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Downstream {
    /// What it last reported.
    pub progress: Progress,
    /// How long ago that was.
    pub silence: Duration,
    /// How many commits it lacks.
    pub lag: u64,
    /// The age of the oldest of those that the journal has a time for.
    pub delay: Duration,
}

impl Downstream {
    /// Why it needs attention, if it does.
    pub fn complaint(&self) -> Option<String> {
        let Progress { kind, trouble, is_continuous, .. } = &self.progress;
        let process = match kind {
            DownstreamKind::Replica => "follower",
            DownstreamKind::Archive => "archiver",
        };
        if trouble.is_some() || !is_continuous {
            trouble.clone()
        } else if self.silence >= SILENCE {
            Some(format!("its {process} has stopped reporting"))
        } else {
            (self.delay >= MAX_DELAY).then(|| format!("its {process} is not keeping up"))
        }
    }
}

impl Journal {
    /// The replicas and archives that have reported to this store, and have not been forgotten.
    pub async fn downstreams(&self) -> Result<Vec<Downstream>> {
        let wall = self.0.readers.pool.wall();
        self.read(move |connection| read(connection, wall)).await
    }

    /// Notes how a replica or an archive stands. An empty store and a backup keep no such notes.
    pub async fn report(&self, progress: Progress) -> Result<()> {
        if progress.name.is_empty() || progress.name.len() > MAX_TEXT_BYTES {
            return Err(Error::invalid(format!("a name has 1 to {MAX_TEXT_BYTES} bytes")));
        }
        let standing = self.standing().await?;
        // A demoted primary's replicas have moved on, and one may be its successor.
        let has_left = progress.kind == DownstreamKind::Replica
            && matches!(standing.role, Role::Demoted { .. });
        if standing.position == 0 || matches!(standing.role, Role::Backup { .. }) || has_left {
            return Ok(());
        }
        let trouble = progress.trouble.map(|trouble| format!("{trouble:.MAX_TEXT_BYTES$}"));
        let heard = u64::try_from(self.0.readers.pool.wall().as_millis()).unwrap_or(u64::MAX);
        let mut stored = Stored { progress: Progress { trouble, ..progress }, heard };
        // The next report makes up for one that a power cut takes.
        self.write_with(false, move |connection| {
            // Only forgetting it ends the expectation that it keeps up.
            stored.progress.is_continuous |= was_continuous(connection, &stored.progress)?;
            write(connection, &stored)
        })
        .await
    }

    /// Stops missing the replica or archive of this name. Says whether there was one.
    pub async fn forget(&self, name: &str) -> Result<bool> {
        if !self.downstreams().await?.iter().any(|known| known.progress.name == name) {
            return Ok(false);
        }
        let keys = [DownstreamKind::Replica, DownstreamKind::Archive].map(|kind| key(kind, name));
        let delete = "DELETE FROM records WHERE namespace = '' AND key IN (?, ?)";
        self.write(move |connection| Ok(connection.execute(delete, keys)? > 0)).await
    }
}

fn key(kind: DownstreamKind, name: &str) -> String {
    format!("{}/{name}", kind.name())
}

fn stored(connection: &Connection) -> SqlResult<Vec<Stored>> {
    let mut select = connection.prepare_cached(
        "SELECT value FROM records
         WHERE namespace = '' AND (key GLOB 'archive/*' OR key GLOB 'replica/*') ORDER BY key",
    )?;
    let parse = |row: &rusqlite::Row<'_>| {
        let parsed = serde_json::from_str(&row.get::<_, String>(0)?);
        SqlResult::Ok(parsed.map_err(|e| damaged("the record of a replica or an archive", e))?)
    };
    select.query_and_then([], parse)?.collect()
}

fn was_continuous(connection: &Connection, progress: &Progress) -> SqlResult<bool> {
    let select =
        "SELECT 1 FROM records WHERE namespace = '' AND key = ? AND value ->> 'is_continuous'";
    Ok(connection.prepare_cached(select)?.exists([key(progress.kind, &progress.name)])?)
}

fn read(connection: &Connection, wall: Duration) -> SqlResult<Vec<Downstream>> {
    let position = log::last_position(connection)?;
    let first = log::reaches_back_to(connection)?;
    let describe = |Stored { progress, heard }| {
        let lag = position.saturating_sub(progress.position);
        let oldest = log::time_at(connection, progress.position.saturating_add(1).max(first))?;
        let delay = oldest.map(|time| wall.saturating_sub(Duration::from_micros(time)));
        // A clock that was set back must not hide a stop.
        let silence = wall.abs_diff(Duration::from_millis(heard));
        Ok(Downstream { progress, silence, lag, delay: delay.unwrap_or_default() })
    };
    stored(connection)?.into_iter().map(describe).collect()
}

fn write(connection: &Connection, stored: &Stored) -> SqlResult<()> {
    let Progress { kind, name, position, .. } = &stored.progress;
    let position = i64::try_from(*position).unwrap_or(i64::MAX);
    connection
        .prepare_cached(
            "INSERT INTO records VALUES ('', ?, ?, ?)
             ON CONFLICT DO UPDATE SET version = excluded.version, value = excluded.value",
        )?
        .execute(params![key(*kind, name), position, serde_json::json!(stored).to_string()])?;
    let count = "SELECT count(*) FROM records WHERE namespace = '' AND key != 'standing'";
    if connection.prepare_cached(count)?.query_row([], |row| row.get::<_, i64>(0))?
        > MAX_DOWNSTREAMS as i64
    {
        let fault =
            format!("a store remembers {MAX_DOWNSTREAMS} replicas and archives; forget some");
        return Err(Error::invalid(fault).into());
    }
    Ok(())
}

/// The lowest position that an archive has reached, if the store has any archive.
pub(super) fn archived(connection: &Connection) -> SqlResult<Option<i64>> {
    let select = "SELECT min(version) FROM records WHERE namespace = '' AND key GLOB 'archive/*'";
    Ok(connection.prepare_cached(select)?.query_row([], |row| row.get(0))?)
}

/// Removes what a copy has inherited, since the original's replicas and archives are not its own.
pub(super) fn clear(copy: &Connection) -> SqlResult<()> {
    Ok(copy
        .execute("DELETE FROM records WHERE namespace = '' AND key != 'standing'", [])
        .map(drop)?)
}

/// Gives a copy the notes of the store whose contents it is about to become.
pub(super) fn carry_over(store: &Connection, copy: &Connection) -> SqlResult<()> {
    stored(store)?.iter().try_for_each(|stored| write(copy, stored))
}

/// Forgets the replicas of a store that is stepping down. Those that stay with it report again.
pub(super) fn forget_replicas(connection: &Connection) -> SqlResult<()> {
    let delete = "DELETE FROM records WHERE namespace = '' AND key GLOB 'replica/*'";
    Ok(connection.execute(delete, []).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_and_delay_matter_only_for_one_that_is_meant_to_keep_up() {
        let complaint = |is_continuous, trouble: Option<&str>, silence, delay| {
            let kind = DownstreamKind::Archive;
            let trouble = trouble.map(str::to_owned);
            let progress = Progress { kind, name: "a".into(), position: 1, trouble, is_continuous };
            let [silence, delay] = [silence, delay].map(Duration::from_secs);
            Downstream { progress, silence, lag: 1, delay }.complaint()
        };
        assert_eq!(complaint(true, None, 9, 59), None);
        assert_eq!(complaint(true, None, 10, 0).unwrap(), "its archiver has stopped reporting");
        assert_eq!(complaint(true, None, 0, 60).unwrap(), "its archiver is not keeping up");
        assert_eq!(complaint(false, None, 999, 999), None);
        assert_eq!(complaint(false, Some("refused"), 0, 0).unwrap(), "refused");
    }
}
