//! Lockstead's log, as lines of JSON that Java passes on to SLF4J.

use std::{io, sync::LazyLock};

use async_channel::{Receiver, Sender};
use lockstead::{Error, Result};
use serde::Deserialize;
use tracing_subscriber::{Registry, filter::Targets, fmt, prelude::*, reload};

use crate::reply::Reply;

/// Past this many, lines are dropped, since a slow appender must not hold up a renewal.
const QUEUE: usize = 4096;

type Line = Vec<u8>;

static LINES: LazyLock<(Sender<Line>, Receiver<Line>)> =
    LazyLock::new(|| async_channel::bounded(QUEUE));

static FILTER: LazyLock<reload::Handle<Targets, Registry>> = LazyLock::new(|| {
    let (filter, handle) = reload::Layer::new(Targets::new());
    let lines = fmt::layer().json().without_time().with_span_list(false).with_current_span(false);
    // This library has its own copy of `tracing`, and so no other subscriber.
    let _ =
        tracing_subscriber::registry().with(filter).with(lines.with_writer(|| Queue)).try_init();
    handle
});

/// The formatter writes each line whole.
struct Queue;

impl io::Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = LINES.0.try_send(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks until there is a line.
pub(crate) fn next_line() -> Line {
    LINES.1.recv_blocking().unwrap_or_default()
}

#[derive(Deserialize)]
pub(crate) struct SetLogLevel {
    level: String,
}

impl SetLogLevel {
    pub(crate) async fn run(self) -> Result<Reply> {
        let level: tracing::level_filters::LevelFilter =
            self.level.parse().map_err(|_| Error::invalid("that is no log level"))?;
        // The drivers' own logs can show requests, and so secrets.
        let only_ours = Targets::new().with_target("lockstead", level);
        FILTER.reload(only_ours).map_err(|e| Error::internal(e.to_string()))?;
        Ok(Reply::empty())
    }
}
