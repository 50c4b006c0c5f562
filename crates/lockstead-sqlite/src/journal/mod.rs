//! The journal: what each commit changed, stored in the same transaction as the change.
//!
//! This is the mechanism. `lockstead::replica` decides when to follow, promote and restore.

mod backup;
mod compare;
mod downstream;
pub(crate) mod entry;
mod feed;
pub(crate) mod log;
pub(crate) mod recorder;
mod replay;
mod schema_change;
mod snapshots;
pub(crate) mod staging;
pub(crate) mod standing;
mod working_copy;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{Error, ErrorKind, Result, Revision, time::Clock};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::{sync::watch, time::Instant};

pub use self::{
    compare::{Comparison, Difference},
    downstream::{Downstream, DownstreamKind, Progress},
    entry::{Entry, Hash, History, Operation},
    feed::Feed,
    schema_change::{IndexDefinition, SchemaChange},
    staging::file_error,
    standing::{DEFAULT_RETENTION, Following, Role, Standing},
    working_copy::WorkingCopy,
};
use self::{entry::micros, replay::Replay, standing::Local};
use crate::{anchor::Anchor, error::SqlResult, permissions, pool::Pool, readers::Readers, space};

/// SQLite cannot signal another process, so a wait looks at the journal's end this often.
const POLL: Duration = Duration::from_millis(10);

/// What a takeover makes of a record, given its key and value. `None` deletes it.
pub type Rewrite = fn(&str, &str) -> Option<String>;

/// The journal of an embedded store. Clones are cheap.
#[derive(Clone)]
pub struct Journal(Arc<Shared>);

impl std::fmt::Debug for Journal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Journal").field(&self.path()).finish()
    }
}

struct Shared {
    /// Held for writes that are not commits of this store's own, and so bypass its writer.
    writing: Mutex<()>,
    readers: Arc<Readers>,
    committed: watch::Receiver<()>,
}

/// How far a [replay](Journal::replay) got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replayed {
    /// The replica's position now.
    pub position: u64,
    /// Whether it stopped at an entry that does not continue its history.
    pub is_forked: bool,
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::outcome_unknown)?
}

fn transact<T>(
    connection: &Connection,
    begin: &str,
    work: impl FnOnce(&Connection) -> SqlResult<T>,
) -> SqlResult<T> {
    connection.execute_batch(begin)?;
    let value = work(connection)?;
    connection.execute_batch("COMMIT")?;
    Ok(value)
}

impl Journal {
    pub(crate) fn new(readers: Arc<Readers>, committed: watch::Receiver<()>) -> Self {
        Self(Arc::new(Shared { writing: Mutex::default(), readers, committed }))
    }

    /// The store's file.
    pub fn path(&self) -> &Path {
        &self.0.readers.pool.file.path
    }

    /// Takes the times of commits from this clock, and not from the system's. Only the first call counts.
    pub fn use_clock(&self, clock: Arc<dyn Clock>) {
        self.0.readers.pool.clock.get_or_init(|| clock);
    }

    /// Fails with [`Closed`](ErrorKind::Closed) if the store has been shut down, or if its file is no
    /// longer the one at its path.
    pub async fn check_open(&self) -> Result<()> {
        self.with_pool(|pool| pool.check()).await
    }

    /// Fails unless the store's disk has room for a write.
    pub async fn check_room(&self) -> Result<()> {
        self.with_pool(|pool| space::check_room(pool)).await
    }

    /// Takes away from the store's files whatever access the file `source` does not give. Without
    /// one, it takes away that of users outside their group.
    pub async fn restrict_to(&self, source: Option<PathBuf>) -> Result<()> {
        self.with_pool(move |pool| restrict(&pool.file.path, source.as_deref())).await
    }

    /// The store's role and position.
    pub async fn standing(&self) -> Result<Standing> {
        self.read(Standing::read).await
    }

    /// The entries after a position, up to where the journal ends when they are asked for. It fails
    /// with [`NotFound`](ErrorKind::NotFound) rather than skip one that is no longer kept.
    pub fn since(&self, position: u64) -> BoxStream<'static, Result<Entry>> {
        let pages = stream::try_unfold((self.clone(), position), async |(journal, after)| {
            let Feed { standing, entries } = journal.feed(after, Duration::ZERO).await?;
            if after < standing.reaches_back_to {
                let fault = format!(
                    "the journal reaches back to position {}, not to {after}; start from a backup",
                    standing.reaches_back_to
                );
                return Err(Error::new(ErrorKind::NotFound, fault));
            }
            let last = entries.last().map(Entry::position);
            Ok(last.map(|last| (stream::iter(entries).map(Ok), (journal, last))))
        });
        pages.try_flatten().boxed()
    }

    /// The entry of the commit that returned a revision, while the journal keeps it.
    pub async fn entry_of(&self, revision: Revision) -> Result<Option<Entry>> {
        let find = self.read(move |connection| {
            let local = Local::read(connection)?;
            match u64::try_from(revision.0).ok().and_then(|number| local.position_of(number)) {
                Some(position @ 1..) => Ok(log::entries(connection, position - 1, position)?.pop()),
                _ => Ok(None),
            }
        });
        find.await
    }

    /// The hash at a position, if the journal has it.
    pub async fn hash_at(&self, position: u64) -> Result<Option<Hash>> {
        self.read(move |connection| log::hash_at(connection, position)).await
    }

    /// What a follower at `after` needs. If the journal ends there, it waits up to `wait` for more.
    pub async fn feed(&self, after: u64, wait: Duration) -> Result<Feed> {
        let began = Instant::now();
        let mut committed = self.0.committed.clone();
        committed.mark_unchanged();
        while began.elapsed() < wait && self.read(log::last_position).await? == after {
            let _ = tokio::time::timeout(POLL, committed.changed()).await;
        }
        let read = move |connection: &Connection| {
            let entries = log::entries(connection, after, log::last_synced(connection)?)?;
            Ok(Feed { standing: Standing::read(connection)?, entries })
        };
        let feed = self.read(read).await?;
        let Standing { reaches_back_to, position, .. } = feed.standing;
        if !feed.entries.is_empty() || !(reaches_back_to..position).contains(&after) {
            return Ok(feed);
        }
        // All that is left was committed without waiting for the disk.
        self.write(log::mark_synced).await?;
        self.read(read).await
    }

    /// Keeps about this many bytes of the newest entries from now on, in every process.
    pub async fn retain(&self, bytes: u64) -> Result<()> {
        let write = self.write(move |connection| {
            Local { retained_bytes: bytes, ..Local::read(connection)? }.write(connection)
        });
        write.await
    }

    /// Gives the store the role that `decide` picks, with no write in between. Only
    /// [`take_over`](Self::take_over) makes a primary.
    pub async fn change_role(
        &self,
        decide: impl FnOnce(&Standing) -> Result<Role> + Send + 'static,
    ) -> Result<Standing> {
        let write = self.write(move |connection| {
            let role = decide(&Standing::read(connection)?)?;
            if role == Role::Primary {
                return Err(Error::invalid("only a promotion makes a primary").into());
            }
            let local = Local::read(connection)?;
            if matches!(
                (&local.role, &role),
                (Role::Primary | Role::Demoted { .. }, Role::Replica(_))
            ) {
                downstream::forget_replicas(connection)?;
            }
            Local { role, ..local }.write(connection)?;
            Standing::read(connection)
        });
        write.await
    }

    /// Applies those entries that follow the replica's position without a gap, in one transaction
    /// with that position and with what `note` makes of the outcome.
    pub async fn replay(
        &self,
        entries: impl IntoIterator<Item: AsRef<Entry>> + Send + 'static,
        note: impl FnOnce(&mut Following, Replayed) + Send + 'static,
    ) -> Result<Replayed> {
        let write = self.write(move |connection| {
            let mut replay = Replay::begin(connection)?;
            let Role::Replica(mut following) = replay.local.role.clone() else {
                return Err(not_a_replica(&replay.local.role).into());
            };
            let mut is_forked = false;
            let mut has_dropped = false;
            for entry in entries {
                let entry = entry.as_ref();
                let position = replay.head.position;
                if is_forked || entry.position > position + 1 {
                    break;
                }
                is_forked = if entry.position <= position {
                    log::hash_at(connection, entry.position)?.is_some_and(|own| own != entry.hash)
                } else {
                    has_dropped |= entry.operations().iter().any(is_drop);
                    !replay.follow(entry)?
                };
            }
            let replayed = Replayed { position: replay.head.position, is_forked };
            note(&mut following, replayed);
            replay.local.role = Role::Replica(following);
            replay.finish().map(|()| (replayed, has_dropped))
        });
        let (replayed, has_dropped) = write.await?;
        if has_dropped {
            self.reclaim_space().await;
        }
        Ok(replayed)
    }

    /// Makes the store a primary in an epoch of its own, if `permit` agrees. Returns the last
    /// position of the epoch before.
    pub async fn take_over(
        &self,
        rewrite: Rewrite,
        permit: impl FnOnce(&Standing) -> Result<()> + Send + 'static,
    ) -> Result<u64> {
        let now = micros(self.0.readers.pool.wall());
        let write = self.write(move |connection| {
            let before = Standing::read(connection)?;
            permit(&before)?;
            take_over(connection, rewrite, false, now).map(|_| before.position)
        });
        write.await
    }

    /// Moves what it can from SQLite's log into the store's file, so that once nobody uses the store
    /// the file alone holds it. Whatever is left stays safe in the log.
    pub async fn fold_log(&self) {
        let _ = self.with_pool(|pool| Ok(pool.with_anchor(Anchor::fold_log))).await;
    }

    pub(crate) async fn reclaim_space(&self) {
        let reclaim = |pool: &Arc<Pool>| {
            space::reclaim(pool);
            Ok(())
        };
        let _ = self.with_pool(reclaim).await;
    }

    pub(crate) async fn close(&self) {
        let shared = Arc::clone(&self.0);
        let close = move || {
            let _writing = shared.writing.lock();
            shared.readers.pool.close();
        };
        let _ = tokio::task::spawn_blocking(close).await;
    }

    /// Runs work that blocks.
    async fn with_pool<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Pool>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = Arc::clone(&self.0.readers.pool);
        blocking(move || work(&pool)).await
    }

    /// Reads one snapshot. A store that has not been created yet gives the default.
    async fn read<T: Default + Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        self.0.readers.read(|connection| transact(connection, "BEGIN", read)).await
    }

    async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&Connection) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        self.write_with(true, write).await
    }

    async fn write_with<T: Send + 'static>(
        &self,
        is_durable: bool,
        write: impl FnOnce(&Connection) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        let shared = Arc::clone(&self.0);
        self.with_pool(move |pool| {
            let _writing = shared.writing.lock();
            pool.write(|connection| {
                connection.set_durable(&pool.file, is_durable)?;
                transact(connection, "BEGIN IMMEDIATE", write)
            })
        })
        .await
    }
}

fn is_drop(operation: &Operation) -> bool {
    use SchemaChange::{DropCollection, DropIndex, DropNamespace};
    matches!(operation, Operation::Schema(DropCollection(_) | DropIndex(..) | DropNamespace))
}

fn restrict(store: &Path, source: Option<&Path>) -> Result<()> {
    permissions::restrict(store, source).map_err(|error| {
        file_error(store, error).context("the store cannot be made as private as its source")
    })
}

impl AsRef<Self> for Entry {
    fn as_ref(&self) -> &Self {
        self
    }
}

fn not_a_replica(role: &Role) -> Error {
    Error::new(ErrorKind::Denied, format!("this store is no replica: its role is {}", role.name()))
}

fn take_over(
    connection: &Connection,
    rewrite: Rewrite,
    is_restore: bool,
    now: u64,
) -> SqlResult<Standing> {
    let mut replay = Replay::begin(connection)?;
    replay.take_over(rewrite, is_restore, now)?;
    replay.finish()?;
    Standing::read(connection)
}
