//! Every connection that a process has to one store. None is lent once the files that they have
//! open are known to be no longer the ones at the store's path.

use std::{
    fs::File,
    ops::{Deref, DerefMut},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use lockstead_core::{
    Error, ErrorKind, Result,
    time::{Clock, SystemClock},
};
use parking_lot::{Condvar, Mutex};
use rusqlite::Connection;
use tokio::sync::watch;

use crate::{
    anchor::Anchor,
    error::{SqlResult, not_a_store},
    file::StoreFile,
    identity::{Fate, Identity},
    monitor::{self, LogLength},
};

/// How many connections of each purpose stay open between uses.
pub(crate) const MAX_IDLE: usize = 8;

/// How long closing waits for the connections that are lent.
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);

/// What a connection is for. Each purpose has its own, so that a scan leaves others' caches alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Read,
    Scan,
    Write,
}

/// What whoever keeps a connection for long must heed.
#[derive(Clone, Default)]
pub(crate) struct Status {
    pub log: LogLength,
    /// Why no connection is lent any more.
    pub closed: Option<Error>,
    /// Whether that is because the store's files were deleted or replaced.
    pub is_displaced: bool,
}

/// A lent connection.
pub(crate) struct Pooled {
    connection: Connection,
    synchronous: &'static str,
}

impl Deref for Pooled {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for Pooled {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}

impl Pooled {
    /// Says whether its next transactions wait for the disk.
    pub(crate) fn set_durable(&mut self, file: &StoreFile, is_durable: bool) -> SqlResult<()> {
        let synchronous = file.synchronous(is_durable);
        if self.synchronous != synchronous {
            self.connection.pragma_update(None, "synchronous", synchronous)?;
            self.synchronous = synchronous;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Connections {
    idle: [Vec<Pooled>; 3],
    lent: usize,
}

pub(crate) struct Pool {
    connections: Mutex<Connections>,
    returned: Condvar,
    /// There is none until the store exists, nor once it is closed.
    anchor: Mutex<Option<Anchor>>,
    identity: OnceLock<Identity>,
    /// Keeps newcomers from the path of a displaced store for a while.
    registration: Mutex<Option<File>>,
    has_written: AtomicBool,
    pub status: watch::Sender<Status>,
    pub file: StoreFile,
    /// The clock for the times of commits, if it is not the system's.
    pub clock: OnceLock<Arc<dyn Clock>>,
}

impl Pool {
    pub(crate) fn new(file: StoreFile) -> Arc<Self> {
        Arc::new(Self {
            connections: Mutex::default(),
            returned: Condvar::new(),
            anchor: Mutex::default(),
            identity: OnceLock::new(),
            registration: Mutex::default(),
            has_written: AtomicBool::new(false),
            status: watch::Sender::default(),
            file,
            clock: OnceLock::new(),
        })
    }

    /// The wall clock, as time since 1970.
    pub(crate) fn wall(&self) -> Duration {
        self.clock.get().map_or_else(|| SystemClock.wall(), |clock| clock.wall())
    }

    /// Lends a connection to read with. A store that has not been created yet gives the default.
    pub(crate) fn read<T: Default>(
        self: &Arc<Self>,
        purpose: Purpose,
        read: impl FnOnce(&Connection) -> SqlResult<T>,
    ) -> Result<T> {
        if self.attach(false)? { self.lend(purpose, |lent| read(lent)) } else { Ok(T::default()) }
    }

    /// Lends a connection to write with, and creates the store if need be.
    pub(crate) fn write<T>(
        self: &Arc<Self>,
        write: impl FnOnce(&mut Pooled) -> SqlResult<T>,
    ) -> Result<T> {
        self.has_written.store(true, Relaxed);
        self.attach(true)?;
        let value = self.lend(Purpose::Write, write)?;
        // What went into a file that has been deleted meanwhile must not be acknowledged.
        self.check_in_place().map_err(Error::outcome_unknown)?;
        Ok(value)
    }

    /// Fails if the store is closed, and closes it if its files have been deleted or replaced.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_not_closed()?;
        self.check_in_place()
    }

    fn check_not_closed(&self) -> Result<()> {
        self.status.borrow().closed.clone().map_or(Ok(()), Err)
    }

    fn check_in_place(&self) -> Result<()> {
        let (part, fate) = {
            let status = self.status.borrow();
            if let Some(closed) = &status.closed {
                return if status.is_displaced { Err(closed.clone()) } else { Ok(()) };
            }
            let Some(displaced) = self.identity.get().and_then(Identity::displaced) else {
                return Ok(());
            };
            displaced
        };
        let fate = if fate == Fate::Deleted { "deleted or moved" } else { "replaced" };
        let error = Error::new(
            ErrorKind::Closed,
            format!(
                "{} was {fate} while the store was open, so this process has stopped using the store; restart it",
                part.path.display()
            ),
        );
        if self.refuse_from_now_on(error.clone(), true) {
            tracing::error!("{error}");
        }
        Err(error)
    }

    /// Says whether this was the first refusal.
    fn refuse_from_now_on(&self, error: Error, is_displaced: bool) -> bool {
        self.status.send_if_modified(|status| {
            let is_first = status.closed.is_none();
            if is_first {
                status.closed = Some(error);
                status.is_displaced = is_displaced;
            }
            is_first
        })
    }

    /// Opens the anchor, unless that is done. Says whether the store exists.
    fn attach(self: &Arc<Self>, creates: bool) -> Result<bool> {
        if self.identity.get().is_some() {
            return Ok(true);
        }
        let mut anchor = self.anchor.lock();
        self.check()?;
        if anchor.is_none()
            && let Some(opened) = Anchor::open(&self.file, creates).map_err(self.file.blame())?
        {
            monitor::start(self, &opened.identity)?;
            self.identity.get_or_init(|| opened.identity.clone());
            *anchor = Some(opened);
        }
        Ok(anchor.is_some())
    }

    fn lend<T>(
        &self,
        purpose: Purpose,
        work: impl FnOnce(&mut Pooled) -> SqlResult<T>,
    ) -> Result<T> {
        let (idle, others) = {
            let mut connections = self.connections.lock();
            connections.lent += 1;
            (connections.idle[purpose as usize].pop(), connections.lent - 1)
        };
        // After a failure the connection is dropped, and with it any open transaction.
        let run = || {
            // A read need not look at the files: no newcomer writes until the monitor has let go.
            if purpose == Purpose::Write { self.check() } else { self.check_not_closed() }?;
            let mut connection = idle.map_or_else(|| self.connect(purpose, others), Ok)?;
            SqlResult::Ok((work(&mut connection)?, connection))
        };
        let (outcome, mut connection) = match run() {
            Ok((value, connection)) => (Ok(value), Some(connection)),
            Err(failure) => (Err(failure.describe(&self.file.path)), None),
        };
        let mut connections = self.connections.lock();
        let is_closed = self.status.borrow().closed.is_some();
        let idle = &mut connections.idle[purpose as usize];
        if !is_closed && idle.len() < MAX_IDLE {
            idle.extend(connection.take());
        }
        drop(connection);
        connections.lent -= 1;
        if is_closed {
            self.returned.notify_all();
        }
        outcome
    }

    fn connect(&self, purpose: Purpose, others_lent: usize) -> SqlResult<Pooled> {
        let connection = self.file.connect_existing();
        self.check()?;
        let connection = connection?.ok_or_else(|| not_a_store(&self.file.path))?;
        let cache_kib = match purpose {
            Purpose::Write => 32 << 10,
            // A hundred scans at once must not have a large cache each.
            Purpose::Scan if others_lent >= MAX_IDLE => 512,
            // Enough for the inner pages of a few million documents and their indexes.
            Purpose::Read | Purpose::Scan => 8 << 10,
        };
        connection.pragma_update(None, "cache_size", -cache_kib)?;
        if purpose == Purpose::Write {
            // Savepoints keep their undo pages in the temporary store.
            connection.pragma_update(None, "temp_store", "MEMORY")?;
            connection.pragma_update(None, "journal_size_limit", monitor::LOG_LIMIT as i64 / 2)?;
        }
        Ok(Pooled { connection, synchronous: "" })
    }

    /// Lends the anchor, if the store exists and is open.
    pub(crate) fn with_anchor<T>(&self, work: impl FnOnce(&Anchor) -> T) -> Option<T> {
        let anchor = self.anchor.lock();
        anchor.as_ref().filter(|_| self.check().is_ok()).map(work)
    }

    /// Closes every connection. After a displacement, newcomers wait until [`close`](Self::close).
    pub(crate) fn disconnect(&self) {
        let _ = self.check();
        self.refuse_from_now_on(Error::shut_down(), false);
        let mut anchor = self.anchor.lock();
        let Some(last) = anchor.take() else { return };
        let mut connections = self.connections.lock();
        connections.idle = Default::default();
        self.returned.wait_while_for(&mut connections, |all| all.lent > 0, RETURN_TIMEOUT);
        drop(connections);
        if self.status.borrow().is_displaced || last.identity.displaced().is_some() {
            *self.registration.lock() = last.abandon();
        } else {
            last.close();
        }
    }

    /// The device and inode of the store's file, once it exists.
    pub(crate) fn file_id(&self) -> Option<(u64, u64)> {
        self.identity.get()?.database.id
    }

    pub(crate) fn has_written(&self) -> bool {
        self.has_written.load(Relaxed)
    }

    /// Closes the store for good. It blocks.
    pub(crate) fn close(&self) {
        self.disconnect();
        *self.registration.lock() = None;
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}
