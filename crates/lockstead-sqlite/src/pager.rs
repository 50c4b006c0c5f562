//! Handing a scan's documents from its thread to its reader, a batch at a time.
//!
//! The next batch is read only when it is asked for. But a snapshot keeps the log from starting over,
//! so once the log is long the rest of the scan goes into a [`Spool`] at full speed.

use std::sync::Arc;

use lockstead_core::{Result, seam::Sorted};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};

use crate::{
    monitor::LogLength,
    pool::Pool,
    spool::{Paged, Spool},
};

pub(crate) const BATCH_ROWS: usize = 256;
pub(crate) const BATCH_BYTES: usize = 1 << 20;

/// One batch.
pub(crate) struct ScanBatch<T> {
    pub items: Vec<T>,
    pub exact: bool,
    pub sorted: Sorted,
    pub is_last: bool,
}

/// Where a reader waits for a batch. It gets `None` if the scan should begin again later.
pub(crate) type PageRequest<T> = oneshot::Sender<Result<Option<ScanBatch<T>>>>;

pub(crate) struct Pager<T> {
    pool: Arc<Pool>,
    runtime: Handle,
    requests: mpsc::Receiver<PageRequest<T>>,
    /// The request that the next batch answers.
    request: Option<PageRequest<T>>,
    /// Whether it may still be put off, which is until the first batch has gone.
    may_wait: bool,
    spool: Option<Spool>,
    items: Vec<T>,
    bytes: usize,
    rows: usize,
    pub exact: bool,
    pub sorted: Sorted,
}

impl<T: Paged> Pager<T> {
    /// `rows` is the size of the first batch.
    pub(crate) fn new(
        pool: Arc<Pool>,
        first: PageRequest<T>,
        requests: mpsc::Receiver<PageRequest<T>>,
        rows: usize,
        may_wait: bool,
    ) -> Self {
        Self {
            pool,
            runtime: Handle::current(),
            requests,
            request: Some(first),
            may_wait,
            spool: None,
            items: Vec::new(),
            bytes: 0,
            rows,
            exact: true,
            sorted: Sorted::Fully,
        }
    }

    /// Adds an item, and says whether to go on. If that fills a batch, it may wait for the reader.
    pub(crate) fn push(&mut self, item: T) -> Result<bool> {
        self.bytes += item.bytes();
        self.items.push(item);
        if self.items.len() < self.rows && self.bytes < BATCH_BYTES {
            return Ok(true);
        }
        self.flush()
    }

    /// Hands over what there is as a batch, and says whether to go on.
    pub(crate) fn flush(&mut self) -> Result<bool> {
        let batch = std::mem::take(&mut self.items);
        // A scan that wants only a few documents is probably over with them.
        let is_long = self.rows == BATCH_ROWS || self.bytes >= BATCH_BYTES;
        self.bytes = 0;
        self.rows = (self.rows * 2).min(BATCH_ROWS);
        if std::mem::take(&mut self.may_wait) && is_long && self.log() == LogLength::Draining {
            self.answer(Ok(None));
            self.requests.close();
            return Ok(false);
        }
        match &mut self.spool {
            Some(spool) => {
                spool.push(&batch)?;
                self.pool.check()?;
                self.request = self.request.take().or_else(|| self.requests.try_recv().ok());
                if self.request.is_some() {
                    let oldest = spool.pop()?;
                    self.send(oldest, false);
                }
            }
            None => {
                self.send(batch, false);
                self.await_request(true)?;
                if self.request.is_none() && !self.requests.is_closed() {
                    self.spool = Some(Spool::beside(&self.pool.file)?);
                }
            }
        }
        Ok(!self.requests.is_closed())
    }

    /// Hands over what is left, once the snapshot has ended.
    pub(crate) fn finish(mut self, scanned: Result<()>) {
        if let Err(error) = scanned.and_then(|()| self.drain()) {
            self.request = self.request.take().or_else(|| self.requests.blocking_recv());
            self.answer(Err(error));
        }
    }

    fn drain(&mut self) -> Result<()> {
        let last = std::mem::take(&mut self.items);
        let mut spool = self.spool.take();
        loop {
            self.await_request(false)?;
            match spool.as_mut().filter(|spool| !spool.is_empty() && self.request.is_some()) {
                Some(spool) => self.send(spool.pop()?, false),
                None => {
                    self.send(last, true);
                    return Ok(());
                }
            }
        }
    }

    /// Waits until there is a request, the reader has gone or, if that `heeds_log`, the log is long.
    fn await_request(&mut self, heeds_log: bool) -> Result<()> {
        if self.request.is_some() {
            return Ok(());
        }
        let mut status = self.pool.status.subscribe();
        let interruption = async {
            let changed = status
                .wait_for(|now| now.closed.is_some() || heeds_log && now.log != LogLength::Short);
            changed.await.ok().and_then(|now| now.closed.clone()).map_or(Ok(None), Err)
        };
        self.request = self.runtime.block_on(async {
            tokio::select! {
                biased;
                interrupted = interruption => interrupted,
                request = self.requests.recv() => Ok(request),
            }
        })?;
        Ok(())
    }

    fn log(&self) -> LogLength {
        self.pool.status.borrow().log
    }

    fn send(&mut self, items: Vec<T>, is_last: bool) {
        self.answer(Ok(Some(ScanBatch { items, exact: self.exact, sorted: self.sorted, is_last })));
    }

    fn answer(&mut self, answer: Result<Option<ScanBatch<T>>>) {
        if let Some(request) = self.request.take() {
            let _ = request.send(answer);
        }
    }
}
