//! Passing jobs from async callers to the threads that use SQLite.
//!
//! Waking a thread, and being woken by it, costs several times as much as a read. So a thread that
//! has run out of jobs *lingers*: it spins for a moment before it sleeps. A caller that finds it
//! lingering gives it the job directly, and spins for a moment for the answer. A thread that lingers
//! in vain does so ever more rarely.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use async_channel::{Receiver, Sender, bounded};
use lockstead_core::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::oneshot::{self, error::TryRecvError};

/// The longest that either side spins.
const SPIN: Duration = Duration::from_micros(100);

/// The most waits in a row at which no thread lingers.
const MAX_SKIPS: u32 = 256;

/// A bounded queue of jobs.
pub(crate) struct Handoff<T> {
    queue: (Sender<T>, Receiver<T>),
    /// To the thread that lingers. No other looks at it, so a job in it wakes none.
    direct: (Sender<T>, Receiver<T>),
    is_lingering: AtomicBool,
    /// Held by the thread that lingers.
    habit: Mutex<Habit>,
}

/// Decides when to linger. Pure.
#[derive(Default)]
struct Habit {
    skips_left: u32,
    last_skips: u32,
}

impl Habit {
    fn should_linger(&mut self) -> bool {
        let is_due = self.skips_left == 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        is_due
    }

    fn learn(&mut self, got_job: bool) {
        self.last_skips =
            if got_job { self.last_skips / 2 } else { MAX_SKIPS.min(self.last_skips * 2 + 1) };
        self.skips_left = if got_job { 0 } else { self.last_skips };
    }
}

/// How a job went to its thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Direct,
    Queued,
}

impl<T> Handoff<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            queue: bounded(capacity),
            direct: bounded(1),
            is_lingering: AtomicBool::new(false),
            habit: Mutex::default(),
        }
    }

    /// Waits while the queue is full.
    pub(crate) async fn send(&self, job: T) -> Result<Route> {
        let sent = if !self.queue.0.is_closed() && self.is_lingering.swap(false, Ordering::AcqRel) {
            self.direct.0.try_send(job).ok().map(|()| Route::Direct)
        } else {
            self.queue.0.send(job).await.ok().map(|()| Route::Queued)
        };
        sent.ok_or_else(Error::shut_down)
    }

    /// Blocks until there is a job. `None` once the queue is closed and empty.
    pub(crate) fn next(&self) -> Option<T> {
        self.try_next().or_else(|| self.linger()).or_else(|| self.queue.1.recv_blocking().ok())
    }

    pub(crate) fn try_next(&self) -> Option<T> {
        self.queue.1.try_recv().ok()
    }

    fn linger(&self) -> Option<T> {
        let mut habit = self.habit.try_lock()?;
        if !habit.should_linger() {
            return None;
        }
        self.is_lingering.store(true, Ordering::Release);
        let mut job = spin(|| self.direct.1.try_recv().ok());
        // A caller that has just cleared the flag is about to send.
        if job.is_none() && !self.is_lingering.swap(false, Ordering::AcqRel) {
            job = self.direct.1.recv_blocking().ok();
        }
        habit.learn(job.is_some() && self.queue.1.is_empty());
        job
    }

    /// Refuses further jobs. Those that are queued are still taken.
    pub(crate) fn close(&self) {
        self.queue.0.close();
    }
}

fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    while began.elapsed() < SPIN {
        if let Some(value) = attempt() {
            return Some(value);
        }
        std::hint::spin_loop();
    }
    None
}

/// Waits for a job's answer. `None` if its thread has dropped it.
pub(crate) async fn answer<T>(mut reply: oneshot::Receiver<T>, is_imminent: bool) -> Option<T> {
    if is_imminent {
        // A caller that never has to wait would otherwise starve the other tasks of its thread.
        tokio::task::coop::consume_budget().await;
        let answered =
            spin(|| Some(reply.try_recv()).filter(|got| !matches!(got, Err(TryRecvError::Empty))));
        if let Some(answer) = answered {
            return answer.ok();
        }
    }
    reply.await.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lingering_in_vain_becomes_rare_and_one_success_brings_it_back() {
        let mut habit = Habit::default();
        let mut lingered = 0;
        for _ in 0..10 * MAX_SKIPS {
            if habit.should_linger() {
                lingered += 1;
                habit.learn(false);
            }
        }
        assert!((10..20).contains(&lingered), "{lingered}");
        habit.learn(true);
        assert!(habit.should_linger());
    }
}
