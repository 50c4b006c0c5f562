//! Connections for reading, used on blocking threads.

use std::sync::{Arc, Mutex, PoisonError};

use lockstead_core::Result;
use rusqlite::Connection;
use tokio::sync::Semaphore;

use crate::{
    blocking,
    error::{Outcome, closed},
    file::StoreFile,
};

/// How many short reads run at once, and how many connections stay open.
const READS: usize = 8;

/// How many scans may be open. Each keeps a thread and a snapshot until its reader is done.
const SCANS: usize = 128;

pub(crate) struct Readers {
    idle: Mutex<Vec<Connection>>,
    file: Arc<StoreFile>,
    reads: Arc<Semaphore>,
    scans: Arc<Semaphore>,
}

impl Readers {
    pub(crate) fn new(file: Arc<StoreFile>) -> Self {
        let (reads, scans) = (Semaphore::new(READS).into(), Semaphore::new(SCANS).into());
        Self { idle: Mutex::default(), file, reads, scans }
    }

    /// Runs a short read. A store that has not been created yet gives the default.
    pub(crate) async fn read<T: Default + Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let permit = Arc::clone(&self.reads).acquire_owned().await.map_err(|_| closed())?;
        let readers = Arc::clone(self);
        blocking(move || {
            let _permit = permit;
            readers.with_connection(read)
        })
        .await
    }

    /// Starts a scan on a thread of its own.
    pub(crate) async fn spawn_scan(
        self: &Arc<Self>,
        scan: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<()> {
        let permit = Arc::clone(&self.scans).acquire_owned().await.map_err(|_| closed())?;
        let readers = Arc::clone(self);
        tokio::task::spawn_blocking(move || {
            let _permit = permit;
            scan(&readers);
        });
        Ok(())
    }

    /// Lends a connection to `read`. Blocks.
    pub(crate) fn with_connection<T: Default>(
        &self,
        read: impl FnOnce(&Connection) -> Outcome<T>,
    ) -> Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let run = || {
            let pooled = idle().pop();
            let Some(connection) =
                pooled.map_or_else(|| self.file.connect_existing(), |c| Ok(Some(c)))?
            else {
                return Ok(T::default());
            };
            let value = read(&connection)?;
            let mut idle = idle();
            if idle.len() < READS && !self.reads.is_closed() {
                idle.push(connection);
            }
            Outcome::Ok(value)
        };
        run().map_err(|failure| failure.describe(&self.file.path))
    }

    pub(crate) async fn close(self: &Arc<Self>) {
        self.reads.close();
        self.scans.close();
        let idle = std::mem::take(&mut *self.idle.lock().unwrap_or_else(PoisonError::into_inner));
        let _ = tokio::task::spawn_blocking(move || drop(idle)).await;
    }
}
