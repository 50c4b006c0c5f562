//! Waking a lock's driver from outside the runtime, while a release may return before its write.
//!
//! The releasing task may go on to compute for a long time. Tokio runs a task on the thread of the
//! task that woke it, and may have no other thread watching its timers. So the driver would wait, and
//! the lock with it. A wake from another thread goes to any worker that is idle.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use super::{record::KEPT_PATIENCE, table::LockSlot};

const INTERVAL: Duration = Duration::from_millis(2);

/// Starts the slot's thread, unless it is running. That ends by itself.
pub(super) fn start(slot: &Arc<LockSlot>) {
    if slot.has_waker.swap(true, Ordering::Relaxed) {
        return;
    }
    let own = Arc::clone(slot);
    let started =
        std::thread::Builder::new().name("lockstead-waker".into()).spawn(move || run(&own));
    if started.is_err() {
        slot.has_waker.store(false, Ordering::Relaxed);
    }
}

fn run(slot: &LockSlot) {
    let began = Instant::now();
    loop {
        std::thread::sleep(INTERVAL);
        let state = slot.state.lock();
        // A driver that is still there starts another.
        let is_done = !state.may_outlast_release() || began.elapsed() > KEPT_PATIENCE;
        if is_done {
            slot.has_waker.store(false, Ordering::Relaxed);
        }
        if is_done || state.has_release_to_write() {
            slot.changed.notify_one();
        }
        if is_done {
            return;
        }
    }
}
