//! Telling a back end that a future is being polled by a thread that has nothing else to do.
//!
//! A Java thread waits for its own call anyway. So a short read may run on it, which costs less than
//! waking another thread and being woken by that.

use std::cell::Cell;

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside [`allow_blocking`].
pub fn may_block() -> bool {
    MAY_BLOCK.get()
}

/// Lets the futures that `poll` polls block briefly. Never call it on an async runtime's thread.
pub fn allow_blocking<T>(poll: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            MAY_BLOCK.set(self.0);
        }
    }

    let _restore = Restore(MAY_BLOCK.replace(true));
    poll()
}
