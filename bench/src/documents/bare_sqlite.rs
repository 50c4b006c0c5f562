//! The embedded baseline: rusqlite and serde_json, with an expression index.

use std::{
    path::Path,
    sync::{
        LazyLock, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
};

use anyhow::{Result, anyhow, ensure};
use rusqlite::{Connection, Row};
use tokio::sync::oneshot;

use super::{
    data::{self, Keyed, Order, QUERY_LIMIT},
    workload::Orders,
};

static QUERY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "SELECT body FROM orders WHERE body ->> '$.owner' = ?1
         ORDER BY body ->> '$.created' LIMIT {QUERY_LIMIT}"
    )
});

/// Creates the file with its first `count` documents.
pub fn load(path: &Path, count: u64) -> Result<()> {
    let connection = connect(path)?;
    connection.execute_batch("BEGIN; CREATE TABLE orders (key TEXT PRIMARY KEY, body TEXT)")?;
    (0..count).try_for_each(|number| put(&connection, &data::keyed(number)))?;
    connection.execute_batch(
        "CREATE INDEX by_owner ON orders (body ->> '$.owner', body ->> '$.created'); COMMIT",
    )?;
    let explain = format!("EXPLAIN QUERY PLAN {}", *QUERY);
    let plan: String = connection.query_one(&explain, [""], |row| row.get("detail"))?;
    ensure!(plan.contains("USING INDEX by_owner"), "the baseline ignores its index: {plan}");
    Ok(())
}

pub fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    connection.pragma_update(None, "fullfsync", true)?;
    Ok(connection)
}

fn order(row: &Row) -> Result<Order> {
    Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?)
}

fn get(connection: &Connection, key: &str) -> Result<Option<Order>> {
    let mut select = connection.prepare_cached("SELECT body FROM orders WHERE key = ?1")?;
    select.query_and_then([key], order)?.next().transpose()
}

fn put(connection: &Connection, new: &Keyed) -> Result<()> {
    let mut insert = connection.prepare_cached("INSERT INTO orders VALUES (?1, ?2)")?;
    insert.execute([&new.key, &serde_json::to_string(&new.order)?])?;
    Ok(())
}

fn query(connection: &Connection, owner: &str) -> Result<Vec<Order>> {
    connection.prepare_cached(&QUERY)?.query_and_then([owner], order)?.collect()
}

/// One connection on the caller's own thread. It never yields, so its caller is a plain loop.
pub struct Direct(Mutex<Connection>);

impl Direct {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(connect(path)?.into()))
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> T) -> T {
        work(&self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Orders for Direct {
    async fn get(&self, key: String) -> Result<Option<Order>> {
        self.with(|connection| get(connection, &key))
    }

    async fn put(&self, new: Keyed) -> Result<()> {
        self.with(|connection| put(connection, &new))
    }

    async fn query(&self, owner: String) -> Result<Vec<Order>> {
        self.with(|connection| query(connection, &owner))
    }
}

/// A thread and a connection for each core to read with, and one for writes, so that writers
/// queue instead of sleeping in SQLite's busy handler.
pub struct Pooled {
    readers: Vec<Worker>,
    turn: AtomicUsize,
    writer: Worker,
}

impl Pooled {
    pub fn open(path: &Path) -> Result<Self> {
        let cores = std::thread::available_parallelism()?.get();
        let readers = (0..cores).map(|_| Worker::start(path)).collect::<Result<_>>()?;
        Ok(Self { readers, turn: 0.into(), writer: Worker::start(path)? })
    }

    fn reader(&self) -> &Worker {
        &self.readers[self.turn.fetch_add(1, Relaxed) % self.readers.len()]
    }
}

impl Orders for Pooled {
    async fn get(&self, key: String) -> Result<Option<Order>> {
        self.reader().call(move |connection| get(connection, &key)).await
    }

    async fn put(&self, new: Keyed) -> Result<()> {
        self.writer.call(move |connection| put(connection, &new)).await
    }

    async fn query(&self, owner: String) -> Result<Vec<Order>> {
        self.reader().call(move |connection| query(connection, &owner)).await
    }
}

type Job = Box<dyn FnOnce(&Connection) + Send>;

struct Worker(mpsc::Sender<Job>);

impl Worker {
    fn start(path: &Path) -> Result<Self> {
        let connection = connect(path)?;
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || jobs.into_iter().for_each(|job| job(&connection)));
        Ok(Self(sender))
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let job: Job = Box::new(move |connection| drop(reply.send(work(connection))));
        self.0.send(job).map_err(|_| anyhow!("a connection's thread stopped"))?;
        result.await?
    }
}
