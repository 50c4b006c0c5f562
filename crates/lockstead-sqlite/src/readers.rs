//! Reading off the async runtime: short reads on a few threads, and long scans each on a thread of
//! its own.

use std::sync::Arc;

use lockstead_core::{Error, Result, seam::may_block};
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};

use crate::{
    error::SqlResult,
    handoff::{self, Handoff, Route},
    pool::{MAX_IDLE, Pool, Purpose},
};

/// How many short reads may queue before callers wait.
const QUEUE: usize = 256;

/// How many scans may be open. Each keeps a thread until its reader is done.
const SCANS: usize = 128;

type ReadJob = Box<dyn FnOnce(&Arc<Pool>) + Send>;

pub(crate) struct Readers {
    queue: Arc<Handoff<ReadJob>>,
    scans: Arc<Semaphore>,
    /// Limits the reads on callers' own threads to the connections that stay open.
    direct_reads: Semaphore,
    pub pool: Arc<Pool>,
}

impl Readers {
    /// Blocks, briefly.
    pub(crate) fn start(pool: Arc<Pool>) -> Result<Self> {
        let queue = Arc::new(Handoff::<ReadJob>::new(QUEUE));
        for _ in 0..std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8))
        {
            let jobs = Arc::clone(&queue);
            let pool = Arc::clone(&pool);
            let serve = move || {
                while let Some(job) = jobs.next() {
                    job(&pool);
                }
            };
            let started = std::thread::Builder::new().name("lockstead-reader".into()).spawn(serve);
            started.map_err(|e| {
                Error::unavailable(format!("cannot start the store's readers: {e}"))
            })?;
        }
        let direct_reads = Semaphore::new(MAX_IDLE);
        Ok(Self { queue, scans: Semaphore::new(SCANS).into(), direct_reads, pool })
    }

    /// Runs a short read. A store that has not been created yet gives the default.
    pub(crate) async fn read<T: Default + Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        if may_block()
            && let Ok(_permit) = self.direct_reads.try_acquire()
        {
            return self.pool.read(Purpose::Read, read);
        }
        let (reply, result) = oneshot::channel();
        let job: ReadJob = Box::new(move |pool| drop(reply.send(pool.read(Purpose::Read, read))));
        let route = self.queue.send(job).await?;
        handoff::answer(result, route == Route::Direct).await.ok_or_else(Error::shut_down)?
    }

    /// Starts a scan on a thread of its own.
    pub(crate) async fn spawn_scan(&self, scan: impl FnOnce() + Send + 'static) -> Result<()> {
        let permit =
            Arc::clone(&self.scans).acquire_owned().await.map_err(|_| Error::shut_down())?;
        tokio::task::spawn_blocking(move || {
            scan();
            drop(permit);
        });
        Ok(())
    }

    /// Refuses further reads, and lets the threads end.
    pub(crate) fn close(&self) {
        self.queue.close();
        self.scans.close();
        self.direct_reads.close();
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.queue.close();
    }
}
