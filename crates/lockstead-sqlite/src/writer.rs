//! The one thread that writes. Whatever is queued when it gets the file's write lock goes into one
//! transaction, so concurrent commits share a sync.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use lockstead_core::{Error, Namespace, Result, seam::Durability};
use rusqlite::{Connection, ErrorCode};
use tokio::sync::{oneshot, watch};

use crate::{
    catalog::Catalog,
    error::{SqlError, SqlResult},
    file::BUSY_RETRY,
    handoff::{self, Handoff, Route},
    journal::{Operation, entry::micros, log::Head, recorder::Recorder, standing::Local},
    pool::{Pool, Pooled},
    wake::Waker,
};

/// How many writes may queue before callers wait, and so the most in one transaction.
const QUEUE: usize = 256;

/// After writing for this long without a break, the writer lets other processes in.
const TURN: Duration = Duration::from_millis(50);

/// One write's view of the open transaction.
pub(crate) struct Transaction<'a> {
    pub connection: &'a Connection,
    pub namespace: &'a Namespace,
    /// The revision or version of whatever this write stores.
    pub revision: i64,
    pub catalog: &'a mut Catalog,
    /// What the write has changed so far. A replay has `None`, since its entry exists already.
    pub operations: Option<Vec<Operation>>,
}

impl Transaction<'_> {
    pub(crate) fn record(&mut self, operation: impl FnOnce() -> Operation) {
        if let Some(operations) = &mut self.operations {
            operations.push(operation());
        }
    }
}

/// What a write needs from its transaction.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub durability: Durability,
    /// Whether it may be refused after it has changed something, and so needs a savepoint.
    pub undo: bool,
}

impl Needs {
    /// A durable write that may be refused half way.
    pub(crate) const ATOMIC: Self = Self { durability: Durability::Durable, undo: true };
}

trait Work: Send {
    /// Runs the write and keeps its result. `Ok(false)` means that it was refused.
    fn run(&mut self, transaction: &mut Transaction<'_>) -> rusqlite::Result<bool>;
    fn is_abandoned(&self) -> bool;
    fn finish(self: Box<Self>, commit: Result<()>);
}

struct Call<F, T> {
    write: Option<F>,
    result: Result<T>,
    reply: oneshot::Sender<Result<T>>,
}

impl<F: FnOnce(&mut Transaction<'_>) -> SqlResult<T> + Send, T: Send> Work for Call<F, T> {
    fn run(&mut self, transaction: &mut Transaction<'_>) -> rusqlite::Result<bool> {
        match self.write.take().map(|write| write(transaction)) {
            Some(Ok(value)) => self.result = Ok(value),
            Some(Err(SqlError::Refused(error))) => self.result = Err(error),
            Some(Err(SqlError::Sqlite(error))) => return Err(error),
            None => {}
        }
        Ok(self.result.is_ok())
    }

    fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    fn finish(self: Box<Self>, commit: Result<()>) {
        let _ = self.reply.send(commit.and(self.result));
    }
}

struct Job {
    namespace: Namespace,
    needs: Needs,
    work: Box<dyn Work>,
}

/// The handle to the writer thread, which ends when this is dropped.
pub(crate) struct Writer {
    queue: Arc<Handoff<Job>>,
    /// Changes when this process commits a write that notifies, and closes when the thread ends.
    pub notified: watch::Receiver<()>,
    /// Changes when this process commits anything.
    pub committed: watch::Receiver<()>,
}

impl Writer {
    pub(crate) fn start(pool: Arc<Pool>) -> Result<Self> {
        let queue = Arc::new(Handoff::new(QUEUE));
        let (notify, notified) = watch::channel(());
        let (commits, committed) = watch::channel(());
        let thread =
            Thread { queue: Arc::clone(&queue), waker: Waker::new(), pool, commits, notify };
        std::thread::Builder::new()
            .name("lockstead-writer".into())
            .spawn(move || thread.run())
            .map_err(|e| Error::unavailable(format!("cannot start the store's writer: {e}")))?;
        Ok(Self { queue, notified, committed })
    }

    /// Runs `write` in a transaction and returns once that has committed.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        namespace: &Namespace,
        needs: Needs,
        write: impl FnOnce(&mut Transaction<'_>) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let work = Box::new(Call { write: Some(write), result: Err(Error::shut_down()), reply });
        let job = Job { namespace: namespace.clone(), needs, work };
        let route = self.queue.send(job).await?;
        let is_imminent = route == Route::Direct && needs.durability != Durability::Durable;
        let answer = handoff::answer(result, is_imminent).await;
        answer.ok_or_else(|| Error::outcome_unknown("the store's writer stopped"))?
    }

    pub(crate) async fn close(&self) {
        self.queue.close();
        let mut notified = self.notified.clone();
        while notified.changed().await.is_ok() {}
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.queue.close();
    }
}

struct Thread {
    queue: Arc<Handoff<Job>>,
    pool: Arc<Pool>,
    waker: Waker,
    commits: watch::Sender<()>,
    notify: watch::Sender<()>,
}

impl Drop for Thread {
    /// After a panic, no caller must go on waiting.
    fn drop(&mut self) {
        self.queue.close();
        while self.queue.try_next().is_some() {}
    }
}

impl Thread {
    fn run(self) {
        let mut turn_began = Instant::now();
        let mut last_write = Instant::now();
        let mut recorder = Recorder::default();
        while let Some(first) = self.queue.next() {
            let gap = BUSY_RETRY * 2;
            if last_write.elapsed() >= gap || turn_began.elapsed() >= TURN {
                std::thread::sleep(gap.saturating_sub(last_write.elapsed()));
                turn_began = Instant::now();
            }
            let queued = std::iter::from_fn(|| self.queue.try_next());
            let mut jobs: Vec<_> = [first].into_iter().chain(queued).take(QUEUE).collect();
            let commit =
                self.pool.write(|connection| self.commit(connection, &mut jobs, &mut recorder));
            last_write = Instant::now();
            jobs.into_iter().for_each(|job| job.work.finish(commit.clone()));
        }
    }

    fn commit(
        &self,
        connection: &mut Pooled,
        jobs: &mut [Job],
        recorder: &mut Recorder,
    ) -> SqlResult<()> {
        let durable = jobs.iter().any(|job| job.needs.durability == Durability::Durable);
        connection.set_durable(&self.pool.file, durable)?;
        let connection = &**connection;
        let execute = |sql| connection.prepare_cached(sql)?.execute([]);

        execute("BEGIN IMMEDIATE")?;
        let local = Local::read(connection)?;
        local.role.check_writable()?;
        let mut head = Head::read(connection)?;
        recorder.begin(connection, &head, micros(self.pool.wall()))?;
        let mut catalog = Catalog::default();
        let mut topics = Vec::new();
        for Job { namespace, needs, work } in jobs.iter_mut().filter(|job| !job.work.is_abandoned())
        {
            if needs.undo {
                execute("SAVEPOINT job")?;
            }
            let mut transaction = Transaction {
                connection,
                namespace,
                revision: local.revision_at(head.position + 1),
                catalog: &mut catalog,
                operations: Some(std::mem::take(&mut recorder.operations)),
            };
            let applied = work.run(&mut transaction)?;
            let operations = transaction.operations.unwrap_or_default();
            if needs.undo {
                if !applied {
                    execute("ROLLBACK TO job")?;
                    catalog = Catalog::default();
                }
                execute("RELEASE job")?;
            }
            if applied && !operations.is_empty() {
                let notified = recorder.append(
                    connection,
                    (&mut head, &local),
                    (namespace, operations),
                    durable,
                )?;
                topics.extend(notified.into_iter().map(|topic| (namespace.clone(), topic)));
            }
        }
        execute("COMMIT").map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => SqlError::Sqlite(error),
            // A failed sync can leave the commit in the log, to be recovered later.
            _ => Error::outcome_unknown(SqlError::Sqlite(error).describe(&self.pool.file.path))
                .into(),
        })?;
        self.commits.send_replace(());
        if !topics.is_empty() {
            self.notify.send_replace(());
        }
        for (namespace, topic) in &topics {
            self.waker.wake(&self.pool, namespace, topic);
        }
        Ok(())
    }
}
