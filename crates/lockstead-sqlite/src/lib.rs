//! Lockstead's embedded store: one SQLite file that several processes can use at once.
//!
//! Each process has one writer thread, which commits concurrent writes together and records every
//! one in the journal. Reads run on other threads. Nothing is created until the first write.

mod access;
mod admin;
mod catalog;
mod documents;
mod entries;
mod error;
mod file;
pub mod journal;
mod readers;
mod register;
mod scan;
mod writer;

use std::{path::Path, sync::Arc};

use lockstead_core::{Error, Result, seam::Backend};

pub use crate::writer::Recording;
use crate::{file::StoreFile, journal::Journal, readers::Readers, writer::Writer};

/// An embedded store.
pub struct SqliteBackend {
    journal: Journal,
    readers: Arc<Readers>,
    writer: Writer,
}

impl SqliteBackend {
    /// Opens the store at `path`, which need not exist yet. A file that is something else, or from
    /// a newer format, is refused and left as it is.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_to_measure(path, Recording::Stored).await
    }

    #[doc(hidden)]
    pub async fn open_to_measure(path: impl AsRef<Path>, recording: Recording) -> Result<Self> {
        let path = path.as_ref().to_owned();
        Self::start(move || StoreFile::at(&path), recording).await
    }

    /// Opens a private store that is deleted when it is dropped. It never waits for the disk.
    pub async fn scratch() -> Result<Self> {
        Self::start(StoreFile::scratch, Recording::Stored).await
    }

    /// The store's journal.
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    async fn start(
        locate: impl FnOnce() -> Result<StoreFile> + Send + 'static,
        recording: Recording,
    ) -> Result<Self> {
        let open = move || {
            let file = Arc::new(locate()?);
            let readers = Arc::new(Readers::start(Arc::clone(&file))?);
            let writer = Writer::start(Arc::clone(&file), recording)?;
            let journal = Journal::new(file, Arc::clone(&readers), writer.committed.clone());
            Ok(Self { journal, readers, writer })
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
    async fn close(&self) {
        self.journal.close().await;
        self.readers.close().await;
        self.writer.close().await;
        self.journal.fold_log().await;
    }
}
