//! The one watch that serves all of a table's locks, for as long as any of them wants it.

use std::sync::{Arc, Weak};

use futures_util::{StreamExt, stream::BoxStream};
use lockstead_core::seam::Notice;

use super::{LockTable, record::topic};
use crate::context::{Context, Timer};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Listener {
    Stopped,
    Wanted,
    /// Nobody has asked for it since the last look at whether it is needed.
    Unasked,
}

impl LockTable {
    /// Starts the watch, if it is not running.
    pub(super) fn listen(self: &Arc<Self>) {
        let before = std::mem::replace(&mut *self.listener.lock(), Listener::Wanted);
        if before == Listener::Stopped && !self.is_closed() {
            let Context { backend, namespace, timer, .. } = &self.context;
            let notices = backend.watch(namespace, &topic(self.client.id));
            let unwanted = until_unwanted(Arc::downgrade(self), timer.clone());
            let notices = notices.take_until(unwanted).boxed();
            self.spawn("lock notification", deliver(Arc::downgrade(self), notices));
        }
    }
}

/// Resolves once the watch is to stop, since an open one costs a server some work for every write.
async fn until_unwanted(table: Weak<LockTable>, timer: Timer) {
    loop {
        timer.next_poll().await;
        let Some(table) = table.upgrade() else { return };
        let is_wanted = table.slots.lock().values().any(|slot| slot.state.lock().wants_notices());
        let mut listener = table.listener.lock();
        if !is_wanted && *listener == Listener::Unasked {
            *listener = Listener::Stopped;
            return;
        }
        *listener = Listener::Unasked;
    }
}

async fn deliver(table: Weak<LockTable>, mut notices: BoxStream<'static, Notice>) {
    while let Some(notice) = notices.next().await {
        let Some(table) = table.upgrade() else { return };
        let slots = table.slots.lock();
        match &notice {
            Notice::Written(record) => {
                slots
                    .get(&record.key)
                    .inspect(|slot| slot.update(|state| state.on_notice(Some(record))));
            }
            Notice::Missed => {
                slots.values().for_each(|slot| slot.update(|state| state.on_notice(None)))
            }
        }
    }
}
