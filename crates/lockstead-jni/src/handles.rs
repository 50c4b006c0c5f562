//! What Java holds on to between calls, by numbers that are never used twice.

use std::{
    any::Any,
    collections::HashMap,
    marker::PhantomData,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

use lockstead::{Error, ErrorKind, Result, Store};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::reply::Reply;

struct Entry {
    /// The store whose closing removes it.
    store: Option<u64>,
    value: Arc<dyn Any + Send + Sync>,
}

static TABLE: LazyLock<RwLock<HashMap<u64, Entry>>> = LazyLock::new(RwLock::default);
static LAST: AtomicU64 = AtomicU64::new(0);

/// Something that can be kept in the table.
pub(crate) trait Kept: Any + Send + Sync {
    /// What a use of its handle fails with once it has gone.
    fn gone() -> Error;
}

impl Kept for Store {
    fn gone() -> Error {
        Error::shut_down()
    }
}

pub(crate) fn closed(what: &str) -> Error {
    Error::new(ErrorKind::Closed, format!("{what} has ended, or its store has been closed"))
}

#[derive(Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub(crate) struct Handle<T> {
    id: u64,
    #[serde(skip)]
    kind: PhantomData<fn() -> T>,
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Kept> Handle<T> {
    /// The caller must not await before it has replied, or a cancellation would lose the handle.
    pub(crate) fn new(value: T, store: Option<Handle<Store>>) -> Self {
        let id = LAST.fetch_add(1, Ordering::Relaxed) + 1;
        let entry = Entry { store: store.map(|store| store.id), value: Arc::new(value) };
        TABLE.write().insert(id, entry);
        Self { id, kind: PhantomData }
    }

    pub(crate) fn get(self) -> Result<Arc<T>> {
        let value = TABLE.read().get(&self.id).map(|entry| Arc::clone(&entry.value));
        value.and_then(|value| value.downcast().ok()).ok_or_else(T::gone)
    }

    pub(crate) fn take(self) -> Result<Arc<T>> {
        let entry = TABLE.write().remove(&self.id);
        entry.and_then(|entry| entry.value.downcast().ok()).ok_or_else(T::gone)
    }
}

impl Handle<Store> {
    /// Removes the store and all that was opened through it.
    pub(crate) fn remove_with_contents(self) {
        let is_its = |id: &u64, entry: &mut Entry| *id == self.id || entry.store == Some(self.id);
        let removed: Vec<_> = TABLE.write().extract_if(is_its).collect();
        // Only now that the table is unlocked.
        drop(removed);
    }
}

/// Removes a handle of any kind, if it is still there.
#[derive(Deserialize)]
pub(crate) struct Forget {
    handle: u64,
}

impl Forget {
    pub(crate) async fn run(self) -> Result<Reply> {
        let removed = TABLE.write().remove(&self.handle);
        drop(removed);
        Ok(Reply::empty())
    }
}

/// Counts the handles, so that a test can find a leak.
#[derive(Deserialize)]
pub(crate) struct CountHandles {}

impl CountHandles {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(TABLE.read().len())
    }
}
