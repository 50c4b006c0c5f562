//! The thread that looks at a store's files while it is open. It notices that they have been deleted
//! or replaced, and keeps the log short.
//!
//! SQLite can start its log over only at a moment when no reader is using it. So once the log is
//! long, open scans read ahead into a temporary file, and long scans wait before they begin. Every
//! process goes by the log's size, and so they need no other way to agree.

use std::{
    path::PathBuf,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use lockstead_core::{Error, Result};

use crate::{anchor::Anchor, identity::Identity, pool::Pool};

/// The size at which the log counts as long.
pub(crate) const LOG_LIMIT: u64 = 16 << 20;

const INTERVAL: Duration = Duration::from_millis(50);

/// Long scans wait this long the first time, twice that the second time, and so on.
const PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// How long newcomers are kept from the path of a displaced store that this process has written to,
/// unless it closes the store first. Its holders, some of them over HTTP, need up to a lease to stop.
const HOLDERS_GRACE: Duration = Duration::from_secs(45);

/// What the log's size asks of scans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LogLength {
    #[default]
    Short,
    /// Open scans end their snapshots as soon as they can, and no long one begins.
    Draining,
    /// Draining did not help, as when a backup or a frozen process is reading. Scans begin again, and
    /// end their snapshots as soon as they can.
    Long,
}

/// Decides when scans pause: each time that the log has grown by another [`LOG_LIMIT`].
#[derive(Default)]
struct Pauses {
    multiple: u64,
    count: u32,
    until: Option<Instant>,
}

impl Pauses {
    fn observe(&mut self, log_bytes: u64, now: Instant) -> LogLength {
        let multiple = log_bytes / LOG_LIMIT;
        if multiple == 0 {
            *self = Self::default();
            return LogLength::Short;
        }
        if multiple > self.multiple {
            self.multiple = multiple;
            self.count += 1;
            self.until = Some(now + MAX_PAUSE.min(PAUSE * self.count));
        }
        if self.until.is_some_and(|until| now < until) {
            LogLength::Draining
        } else {
            LogLength::Long
        }
    }
}

struct Monitor {
    log: PathBuf,
    pauses: Pauses,
    /// How many frames the log had at the last checkpoint.
    logged: i64,
}

pub(crate) fn start(pool: &Arc<Pool>, identity: &Identity) -> Result<()> {
    let mut monitor =
        Monitor { log: identity.log.path.clone(), pauses: Pauses::default(), logged: 0 };
    // At once, or a command's one scan would begin before it knew.
    monitor.measure(pool);
    let pool = Arc::downgrade(pool);
    let started = std::thread::Builder::new()
        .name("lockstead-monitor".into())
        .spawn(move || monitor.run(&pool));
    started
        .map(drop)
        .map_err(|e| Error::unavailable(format!("cannot start the store's monitor: {e}")))
}

impl Monitor {
    fn run(mut self, weak: &Weak<Pool>) {
        loop {
            std::thread::sleep(INTERVAL);
            let Some(pool) = weak.upgrade() else { return };
            if pool.check().is_err() {
                if pool.status.borrow().is_displaced {
                    pool.disconnect();
                    let has_written = pool.has_written();
                    drop(pool);
                    if has_written {
                        std::thread::sleep(HOLDERS_GRACE);
                    }
                    weak.upgrade().inspect(|pool| pool.close());
                }
                return;
            }
            if self.measure(&pool) != LogLength::Short {
                pool.with_anchor(|anchor| self.shorten(anchor));
                self.measure(&pool);
            }
        }
    }

    fn measure(&mut self, pool: &Pool) -> LogLength {
        let bytes = std::fs::metadata(&self.log).map_or(0, |log| log.len());
        let length = self.pauses.observe(bytes, Instant::now());
        pool.status.send_if_modified(|status| std::mem::replace(&mut status.log, length) != length);
        length
    }

    /// Truncating keeps writers waiting, so it is tried only if no reader is older than the last look.
    fn shorten(&mut self, anchor: &Anchor) {
        let Some(checkpoint) = anchor.checkpoint().ok().filter(|done| !done.is_busy) else {
            return;
        };
        let before = std::mem::replace(&mut self.logged, checkpoint.logged);
        if checkpoint.copied >= before.min(checkpoint.logged) {
            let _ = anchor.truncate_log();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{LogLength::*, *};

    #[test]
    fn scans_pause_longer_each_time_that_the_log_has_grown_by_its_limit() {
        let mut pauses = Pauses::default();
        let start = Instant::now();
        for (limits, seconds, expected) in [
            (0, 0, Short),
            (1, 1, Draining),
            (1, 3, Long),
            (2, 4, Draining),
            (2, 7, Draining),
            (2, 8, Long),
            (0, 9, Short),
            (1, 10, Draining),
            (1, 12, Long),
        ] {
            let now = start + Duration::from_secs(seconds);
            assert_eq!(pauses.observe(limits * LOG_LIMIT, now), expected, "at {seconds} s");
        }
    }
}
