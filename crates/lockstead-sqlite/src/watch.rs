//! Watches, which follow the journal on a thread that they share.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::{StreamExt, future::OptionFuture, stream, stream::BoxStream};
use lockstead_core::{
    Namespace,
    seam::{Notice, Record},
};
use rusqlite::Connection;
use tokio::{
    runtime::{Builder, Handle},
    sync::{mpsc, watch},
};

use crate::{
    error::SqlResult,
    journal::{Operation, log, standing::Local},
    pool::{Pool, Purpose},
    register::version,
    wake::Listener,
};

/// How often a watch looks at the journal's end if no writer can [wake](crate::wake) it.
const INTERVAL: Duration = Duration::from_millis(5);

/// One that can be woken looks ever more rarely, for the sake of writers in other containers.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);

/// A watch that is further behind than this reports a miss instead of catching up.
const WATCH_BACKLOG: u64 = 1024;

/// How many notices a watch holds for its reader.
const UNREAD: usize = 16;

pub(crate) struct Watches {
    pool: Arc<Pool>,
    /// Changes when this process notifies, and closes with its writer.
    notified: watch::Receiver<()>,
    /// The thread's runtime, which the first watch starts.
    runtime: OnceLock<Option<Handle>>,
}

impl Watches {
    pub(crate) fn new(pool: Arc<Pool>, notified: watch::Receiver<()>) -> Self {
        Self { pool, notified, runtime: OnceLock::new() }
    }

    pub(crate) fn start(&self, namespace: Namespace, topic: String) -> BoxStream<'static, Notice> {
        let (notices, mut unread) = mpsc::channel(UNREAD);
        if let Some(runtime) = self.runtime.get_or_init(|| self.start_thread()) {
            let pool = Arc::clone(&self.pool);
            runtime.spawn(follow(pool, (namespace, topic), self.notified.clone(), notices));
        }
        stream::poll_fn(move |context| unread.poll_recv(context)).boxed()
    }

    fn start_thread(&self) -> Option<Handle> {
        let mut notified = self.notified.clone();
        let started = Builder::new_current_thread().enable_all().build().and_then(|runtime| {
            let handle = runtime.handle().clone();
            let serve =
                move || runtime.block_on(async { while notified.changed().await.is_ok() {} });
            std::thread::Builder::new().name("lockstead-watch".into()).spawn(serve).map(|_| handle)
        });
        started.inspect_err(|error| tracing::debug!("cannot watch, so waiters poll: {error}")).ok()
    }
}

async fn follow(
    pool: Arc<Pool>,
    interest: (Namespace, String),
    mut notified: watch::Receiver<()>,
    reader: mpsc::Sender<Notice>,
) -> Option<()> {
    let mut listener = None;
    let mut seen = None;
    let mut interval = INTERVAL;
    loop {
        // Before the look, so that no write falls between the two.
        listener = listener.or_else(|| Listener::bind(&pool, &interest.0, &interest.1));
        let look =
            pool.read(Purpose::Read, |connection| notices_since(connection, seen, &interest));
        let (position, mut notices) = look.unwrap_or((seen.unwrap_or(0), Vec::new()));
        if seen.replace(position).is_none() {
            notices.push(Notice::Missed);
        }
        let is_idle = listener.is_some() && notices.is_empty();
        interval = if is_idle { IDLE_INTERVAL.min(interval * 2) } else { INTERVAL };
        for notice in notices {
            reader.send(notice).await.ok()?;
        }
        tokio::select! {
            Some(()) = OptionFuture::from(listener.as_ref().map(Listener::woken)) => {}
            changed = notified.changed(), if listener.is_none() => changed.ok()?,
            () = tokio::time::sleep(interval) => {}
            () = reader.closed() => return None,
        }
    }
}

/// The journal's last position, and what was written for a topic after `seen`.
fn notices_since(
    connection: &Connection,
    seen: Option<u64>,
    (namespace, topic): &(Namespace, String),
) -> SqlResult<(u64, Vec<Notice>)> {
    let last = log::last_position(connection)?;
    let mut notices = Vec::new();
    match seen.filter(|seen| *seen != last) {
        None => {}
        Some(seen) if last.wrapping_sub(seen) > WATCH_BACKLOG => notices.push(Notice::Missed),
        Some(seen) => {
            let entries = log::notifying(connection, seen, last)?;
            let local = Local::read(connection)?;
            for (position, entry) in entries {
                for operation in entry.operations {
                    if let Operation::PutRecord { key, value, notify } = operation
                        && entry.namespace == *namespace
                        && notify.contains(topic)
                    {
                        notices.push(Notice::Written(Record {
                            key,
                            version: version(local.revision_at(position)),
                            value,
                        }));
                    }
                }
            }
        }
    }
    Ok((last, notices))
}
