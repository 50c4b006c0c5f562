//! Sharing a fixed amount of memory among requests. Each reserves what it is about to need.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::Semaphore;

use crate::{Body, Error, ErrorKind, Result};

/// How many copies of a document exist while it is read, before anybody knows its size.
const COPIES_IN_A_READ: usize = 3;

/// A read that has taken this long is waiting for the store, and lets others have their turn.
const READ_TURN: Duration = Duration::from_secs(1);

/// How many collections' sizes are told apart. Two that share a place only wait a little more.
const SIZE_SLOTS: usize = 1024;

/// A request up to this size may use the last part of a pool, so that large ones cannot starve it.
const SMALL_REQUEST_BYTES: usize = 256 << 10;

/// The memory that all requests together may hold. Clones share it.
#[derive(Clone, Debug)]
pub struct MemoryPool(Arc<Pool>);

#[derive(Debug)]
struct Pool {
    limit: usize,
    used: AtomicUsize,
    /// The bytes that reads may take before they are reserved: a quarter of the limit, beside it.
    reading: Semaphore,
    /// The largest document that was seen in each collection, by a hash of its name; 0 before any read.
    largest: Vec<AtomicUsize>,
    hasher: RandomState,
}

impl Pool {
    fn largest_in(&self, collection: impl Hash) -> &AtomicUsize {
        &self.largest[self.hasher.hash_one(collection) as usize % SIZE_SLOTS]
    }
}

fn reading_room(limit: usize) -> u32 {
    u32::try_from(limit / 4).unwrap_or(u32::MAX)
}

impl MemoryPool {
    /// A pool of this many bytes.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Pool {
            limit,
            used: AtomicUsize::new(0),
            reading: Semaphore::new(reading_room(limit) as usize),
            largest: (0..SIZE_SLOTS).map(|_| AtomicUsize::new(0)).collect(),
            hasher: RandomState::new(),
        }))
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

    /// Runs a read of documents, whose size is known only afterwards. Reads take turns in a collection
    /// that has had large documents, or that has not been read yet.
    pub async fn read_in_turn<T>(&self, collection: impl Hash, read: impl Future<Output = T>) -> T {
        let Some(account) = &self.0 else { return read.await };
        let pool = &account.pool.0;
        let largest = pool.largest_in(collection);
        let expected = match largest.load(Relaxed) {
            0 => COPIES_IN_A_READ * Body::MAX_BYTES,
            bytes => COPIES_IN_A_READ * bytes,
        };
        if expected <= SMALL_REQUEST_BYTES {
            return read.await;
        }
        let bytes = u32::try_from(expected).unwrap_or(u32::MAX).min(reading_room(pool.limit));
        let turn = pool.reading.acquire_many(bytes).await;
        let mut read = std::pin::pin!(read);
        if let Ok(output) = tokio::time::timeout(READ_TURN, &mut read).await {
            return output;
        }
        drop(turn);
        read.await
    }

    /// Notes the size of the largest document that a read or a write had, which may be 0.
    pub fn note_size(&self, collection: impl Hash, bytes: usize) {
        if let Some(account) = &self.0 {
            account.pool.0.largest_in(collection).fetch_max(bytes.max(1), Relaxed);
        }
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

    #[tokio::test(start_paused = true)]
    async fn reads_take_turns_unless_their_collection_is_known_to_have_small_documents() {
        let account = MemoryPool::new(400 * MIB).account();
        let read = Duration::from_millis(10);
        let time_of_ten = async |read| {
            let began = tokio::time::Instant::now();
            let one = || account.read_in_turn("c", async { tokio::time::sleep(read).await });
            futures_util::future::join_all((0..10).map(|_| one())).await;
            began.elapsed()
        };
        assert_eq!(time_of_ten(read).await, 5 * read);
        account.note_size("c", 1000);
        assert_eq!(time_of_ten(read).await, read);
        account.note_size("c", 6 * MIB);
        assert_eq!(time_of_ten(read).await, 2 * read);
        assert_eq!(time_of_ten(60 * READ_TURN).await, 61 * READ_TURN);
    }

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
