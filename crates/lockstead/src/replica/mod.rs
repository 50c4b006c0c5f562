//! Replicas, backups and archives of an embedded store.
//!
//! Every commit records an [`Entry`] in the store's [`Journal`]. A [`Transport`] carries entries,
//! and a [`JournalBuffer`] replays them in order. A [`Follower`] drives both.
//!
//! ```
//! use lockstead::{Store, json, replica::{Follower, LocalTransport}};
//!
//! # #[tokio::main] async fn main() -> lockstead::Result<()> {
//! let (primary, standby) = (Store::open("memory:").await?, Store::open("memory:").await?);
//! primary.service("pub")?.collection("beers")?.insert("night", json!({ "abv": 7.5 })).await?;
//!
//! Follower::new(&standby, LocalTransport::new(&primary)?)?.catch_up().await?;
//! assert!(standby.service("pub")?.collection("beers")?.get("night").await?.is_some());
//! # Ok(()) }
//! ```
//!
//! A replica is a prefix of its primary, or its [`Standing`] says that it is not.

#[cfg(feature = "archive")]
mod archive;
mod buffer;
mod commits;
mod follower;
mod fork;
mod judge;
mod logical;
mod moment;
mod promote;
mod reports;
mod restore;
mod transport;

use std::{path::Path, time::Duration};

use lockstead_core::{Error, ErrorKind, Result};
pub use lockstead_sqlite::journal::{
    Comparison, DEFAULT_RETENTION, Difference, Downstream, DownstreamKind, Entry, Feed, Following,
    Hash, History, IndexDefinition, Journal, Operation, Progress, Replayed, Rewrite, Role,
    SchemaChange, Standing, WorkingCopy,
};

#[cfg(feature = "archive")]
pub use self::archive::{Archive, ArchivedCommit, Archiver, object_store};
pub use self::{
    buffer::{Flushed, JournalBuffer, Verdict},
    commits::commits,
    follower::Follower,
    moment::Moment,
    promote::Promotion,
    restore::Restored,
    transport::{FileTransport, LocalTransport, Transport},
};
use crate::store::Store;

impl Store {
    /// The journal of an embedded store. Other stores replicate by themselves, and have none.
    pub fn journal(&self) -> Result<Journal> {
        self.home_backend().journal().cloned().ok_or_else(|| {
            Error::invalid(
                "only an embedded store has a journal; use the database's own replication and backups, or `copy`",
            )
        })
    }

    /// Fails with [`Conflict`](ErrorKind::Conflict) if this store's data may be stale or wrong: if it
    /// is an unhealthy replica, or a primary that has been demoted.
    pub async fn check_current(&self) -> Result<()> {
        let Ok(journal) = self.journal() else { return Ok(()) };
        check_current(&journal.standing().await?, self.clock().wall())
    }

    /// Writes a consistent, checksummed copy of an embedded store while writers go on. The file
    /// appears whole or not at all, and replaces only an earlier backup.
    ///
    /// A store that is not [current](Self::check_current) is refused. [`Journal::backup`] takes any.
    pub async fn backup(&self, file: impl AsRef<Path>) -> Result<Standing> {
        self.check_current().await?;
        self.journal()?.backup(file.as_ref()).await
    }
}

/// Fails with [`Conflict`](ErrorKind::Conflict) if the data of a store that stands so, at a time on
/// the wall clock, may be stale or wrong: if it is an unhealthy replica, or a demoted primary.
pub fn check_current(standing: &Standing, wall: Duration) -> Result<()> {
    let fault = match &standing.role {
        Role::Replica(following) => following
            .complaint(wall)
            .map(|why| format!("this store is an unhealthy replica: {why}")),
        Role::Demoted { .. } => {
            Some("this store was demoted, and lacks its successor's commits".into())
        }
        Role::Primary | Role::Backup { .. } => None,
    };
    fault.map_or(Ok(()), |fault| Err(Error::new(ErrorKind::Conflict, fault)))
}
