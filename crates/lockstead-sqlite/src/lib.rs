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
mod journal;
mod readers;
mod register;
mod scan;
mod writer;

use std::{path::Path, sync::Arc};

use lockstead_core::{Error, Result, seam::Backend};

use crate::{file::StoreFile, readers::Readers, writer::Writer};

/// An embedded store.
pub struct SqliteBackend {
    readers: Arc<Readers>,
    writer: Writer,
}

impl SqliteBackend {
    /// Opens the store at `path`, which need not exist yet. A file that is something else, or from
    /// a newer format, is refused and left as it is.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        Self::start(move || StoreFile::at(&path)).await
    }

    /// Opens a private store that is deleted when it is dropped. It never waits for the disk.
    pub async fn scratch() -> Result<Self> {
        Self::start(StoreFile::scratch).await
    }

    async fn start(locate: impl FnOnce() -> Result<StoreFile> + Send + 'static) -> Result<Self> {
        let open = move || {
            let file = Arc::new(locate()?);
            Ok(Self {
                readers: Readers::start(Arc::clone(&file))?.into(),
                writer: Writer::start(file)?,
            })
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
        self.readers.close().await;
        self.writer.close().await;
    }
}
