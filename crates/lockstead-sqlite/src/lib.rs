//! Lockstead's embedded store: one SQLite file that several processes can use at once.
//!
//! Each process has one writer thread, which commits concurrent writes together and records every
//! one in the journal. Reads run on other threads. Nothing is created until the first write.

#![warn(missing_debug_implementations, unnameable_types)]

mod access;
mod admin;
mod anchor;
mod catalog;
mod cut;
mod documents;
mod entries;
mod error;
mod file;
mod handoff;
mod identity;
pub mod journal;
mod monitor;
mod network;
mod pager;
mod permissions;
mod pool;
mod readers;
mod register;
mod scan;
mod space;
mod spool;
mod tally;
mod wake;
mod watch;
mod writer;

use std::{path::Path, sync::Arc};

use futures_util::future::BoxFuture;
use lockstead_core::{
    Error, Result,
    seam::{Backend, Capabilities},
};

use crate::{
    file::StoreFile, journal::Journal, pool::Pool, readers::Readers, watch::Watches, writer::Writer,
};

/// An embedded store.
pub struct SqliteBackend {
    journal: Journal,
    readers: Arc<Readers>,
    watches: Watches,
    writer: Writer,
}

impl std::fmt::Debug for SqliteBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SqliteBackend").finish_non_exhaustive()
    }
}

impl SqliteBackend {
    /// Opens the store at `path`, which need not exist yet. A file that is something else, or from
    /// a newer format, or on a network file system, is refused and left as it is.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let locate = move || {
            let file = StoreFile::at(&path)?;
            network::check(&file.path).map(|()| file)
        };
        Self::start(locate).await
    }

    /// Opens a private store that is deleted when it is dropped. It never waits for the disk.
    pub async fn scratch() -> Result<Self> {
        Self::start(StoreFile::scratch).await
    }

    /// The store's journal.
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    async fn start(locate: impl FnOnce() -> Result<StoreFile> + Send + 'static) -> Result<Self> {
        let open = move || {
            let pool = Pool::new(locate()?);
            let readers = Arc::new(Readers::start(Arc::clone(&pool))?);
            let writer = Writer::start(Arc::clone(&pool))?;
            let watches = Watches::new(pool, writer.notified.clone());
            let journal = Journal::new(Arc::clone(&readers), writer.committed.clone());
            Ok(Self { journal, readers, watches, writer })
        };
        let opened: Result<Self> = tokio::task::spawn_blocking(open)
            .await
            .map_err(|e| Error::unavailable(e.to_string()))?;
        let backend = opened?;
        // Connecting checks what the file is.
        backend.readers.read(|_| Ok(())).await?;
        Ok(backend)
    }
}

#[async_trait::async_trait]
impl Backend for SqliteBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            has_management_api: false,
            has_round_trips: false,
            ..Capabilities::default()
        }
    }

    async fn close(&self) {
        self.readers.close();
        self.writer.close().await;
        self.journal.close().await;
    }

    fn failure(&self) -> BoxFuture<'static, Error> {
        let mut status = self.readers.pool.status.subscribe();
        Box::pin(async move {
            let displaced = status.wait_for(|status| status.is_displaced).await;
            match displaced.ok().and_then(|status| status.closed.clone()) {
                Some(cause) => cause,
                None => std::future::pending().await,
            }
        })
    }
}
