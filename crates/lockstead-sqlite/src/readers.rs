//! Reading off the async runtime: short reads on a few threads that keep their connections, and
//! long scans each on a thread of its own.

use std::sync::{Arc, Mutex};

use lockstead_core::{Error, Result, locked};
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot, watch};

use crate::{
    error::{Outcome, closed},
    file::StoreFile,
};

/// How many short reads may queue before callers wait.
const QUEUE: usize = 256;

/// How many scans may be open. Each keeps a thread and a snapshot until its reader is done.
const SCANS: usize = 128;

/// How many connections stay open between scans.
const IDLE_SCANNERS: usize = 16;

type Job = Box<dyn FnOnce(&mut Reader) + Send>;

/// A connection, opened once the store exists. It closes before a scratch file goes.
pub(crate) struct Reader {
    connection: Option<Connection>,
    file: Arc<StoreFile>,
}

impl Reader {
    /// Lends the connection to `read`. A store that has not been created yet gives the default.
    pub(crate) fn with<T: Default>(
        &mut self,
        read: impl FnOnce(&Connection) -> Outcome<T>,
    ) -> Result<T> {
        let run = || {
            let connection = self
                .connection
                .take()
                .map_or_else(|| self.file.connect_existing(), |c| Ok(Some(c)))?;
            let Some(connection) = connection else { return Ok(T::default()) };
            // After a failure the connection is dropped, and with it any open transaction.
            let value = read(&connection)?;
            self.connection = Some(connection);
            Outcome::Ok(value)
        };
        run().map_err(|failure| failure.describe(&self.file.path))
    }
}

pub(crate) struct Readers {
    queue: async_channel::Sender<Job>,
    /// Each thread holds a receiver until it has closed its connection.
    threads: watch::Sender<()>,
    scans: Arc<Semaphore>,
    idle_scanners: Mutex<Vec<Reader>>,
    file: Arc<StoreFile>,
}

impl Readers {
    /// Blocks, briefly.
    pub(crate) fn start(file: Arc<StoreFile>) -> Result<Self> {
        let ((queue, jobs), threads) =
            (async_channel::bounded::<Job>(QUEUE), watch::Sender::new(()));
        for _ in 0..std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8))
        {
            let (jobs, file, running) = (jobs.clone(), Arc::clone(&file), threads.subscribe());
            let serve = move || {
                let _running = running;
                let mut reader = Reader { connection: None, file };
                while let Ok(job) = jobs.recv_blocking() {
                    job(&mut reader);
                }
            };
            let started = std::thread::Builder::new().name("lockstead-reader".into()).spawn(serve);
            started.map_err(|e| {
                Error::unavailable(format!("cannot start the store's readers: {e}"))
            })?;
        }
        Ok(Self {
            queue,
            threads,
            scans: Semaphore::new(SCANS).into(),
            idle_scanners: Mutex::default(),
            file,
        })
    }

    /// Runs a short read; see [`Reader::with`].
    pub(crate) async fn read<T: Default + Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let job: Job = Box::new(move |reader| drop(reply.send(reader.with(read))));
        self.queue.send(job).await.map_err(|_| closed())?;
        result.await.map_err(|_| closed())?
    }

    /// Starts a scan on a thread of its own.
    pub(crate) async fn spawn_scan(
        self: &Arc<Self>,
        scan: impl FnOnce(&mut Reader) + Send + 'static,
    ) -> Result<()> {
        let permit = Arc::clone(&self.scans).acquire_owned().await.map_err(|_| closed())?;
        let readers = Arc::clone(self);
        tokio::task::spawn_blocking(move || {
            let idle = || locked(&readers.idle_scanners);
            let kept = idle().pop();
            let mut reader = kept
                .unwrap_or_else(|| Reader { connection: None, file: Arc::clone(&readers.file) });
            scan(&mut reader);
            let mut idle = idle();
            if idle.len() < IDLE_SCANNERS && !permit.semaphore().is_closed() {
                idle.push(reader);
            }
        });
        Ok(())
    }

    pub(crate) async fn close(&self) {
        self.queue.close();
        self.scans.close();
        let idle = std::mem::take(&mut *locked(&self.idle_scanners));
        let _ = tokio::task::spawn_blocking(move || drop(idle)).await;
        self.threads.closed().await;
    }
}
