//! Sharing a fixed amount of memory among requests. Each reserves what it is about to need.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{Error, ErrorKind, Result};

/// A request up to this size may use the last part of a pool, so that large ones cannot starve it.
const SMALL_REQUEST_BYTES: usize = 256 << 10;

/// The memory that all requests together may hold. Clones share it.
#[derive(Clone, Debug)]
pub struct MemoryPool(Arc<Pool>);

#[derive(Debug)]
struct Pool {
    limit: usize,
    used: AtomicUsize,
}

impl MemoryPool {
    /// A pool of this many bytes.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Pool { limit, used: AtomicUsize::new(0) }))
    }

    /// How many bytes are reserved.
    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// An account for one request, with nothing reserved.
    pub fn account(&self) -> MemoryAccount {
        MemoryAccount(Some(Arc::new(Account { pool: self.clone(), used: AtomicUsize::new(0) })))
    }
}

/// What one request has reserved of a [`MemoryPool`]. Clones share it. The default has no limit.
#[derive(Clone, Debug, Default)]
pub struct MemoryAccount(Option<Arc<Account>>);

#[derive(Debug)]
struct Account {
    pool: MemoryPool,
    used: AtomicUsize,
}

impl MemoryAccount {
    /// How many bytes it has reserved.
    pub fn used(&self) -> usize {
        self.0.as_ref().map_or(0, |account| account.used.load(Relaxed))
    }

    /// A reservation of no bytes, to be grown.
    pub fn empty(&self) -> Reservation {
        Reservation { account: self.clone(), bytes: 0 }
    }

    /// Reserves some bytes; see [`Reservation::grow`].
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let mut reservation = self.empty();
        reservation.grow(bytes)?;
        Ok(reservation)
    }
}

/// Some reserved bytes. Dropping it gives them back.
#[derive(Debug)]
#[must_use = "dropping a reservation gives its bytes back"]
pub struct Reservation {
    account: MemoryAccount,
    bytes: usize,
}

impl Reservation {
    /// How many bytes it has.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Reserves more. Fails with [`TooLarge`](ErrorKind::TooLarge) if the request would never fit,
    /// and with [`Overloaded`](ErrorKind::Overloaded) if others are using the room.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        if let Some(account) = self.account.0.as_ref().filter(|_| bytes > 0) {
            let pool = &account.pool.0;
            let needed = account.used.load(Relaxed).saturating_add(bytes);
            let room = if needed <= SMALL_REQUEST_BYTES { pool.limit } else { pool.limit / 8 * 7 };
            if needed > room {
                let fault = format!("over the {} MiB of memory that one may have", room >> 20);
                let message = format!("the request needs {fault}; send or ask for less at once");
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            let add = |used: usize| Some(used + bytes).filter(|total| *total <= room);
            if pool.used.fetch_update(Relaxed, Relaxed, add).is_err() {
                let message =
                    "other requests are using the memory that this one needs; retry later";
                return Err(Error::new(ErrorKind::Overloaded, message));
            }
            account.used.fetch_add(bytes, Relaxed);
        }
        self.bytes = self.bytes.saturating_add(bytes);
        Ok(())
    }

    /// Counts memory that is in use already and cannot be refused.
    pub fn grow_regardless(&mut self, bytes: usize) {
        if let Some(account) = &self.account.0 {
            account.pool.0.used.fetch_add(bytes, Relaxed);
            account.used.fetch_add(bytes, Relaxed);
        }
        self.bytes += bytes;
    }

    /// Grows or shrinks to a size.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.shrink(self.bytes.saturating_sub(bytes));
        self.grow(bytes - self.bytes)
    }

    /// Gives some bytes back.
    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        if let Some(account) = self.account.0.as_ref().filter(|_| bytes > 0) {
            account.pool.0.used.fetch_sub(bytes, Relaxed);
            account.used.fetch_sub(bytes, Relaxed);
        }
        self.bytes -= bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_request_is_refused_for_now_or_for_good_and_small_ones_still_fit() {
        let pool = MemoryPool::new(8 * MIB);
        let refusal = |account: &MemoryAccount, bytes| account.reserve(bytes).unwrap_err().kind();
        let first = pool.account();
        let held = first.reserve(7 * MIB).unwrap();
        assert_eq!(refusal(&first, 1), ErrorKind::TooLarge);
        assert_eq!(refusal(&pool.account(), MIB), ErrorKind::Overloaded);
        assert_eq!(pool.account().reserve(1000).unwrap().bytes(), 1000);

        drop(held);
        assert_eq!((pool.used(), first.used()), (0, 0));
    }
}
