//! The one way to the servers: every request passes through a [`Link`].
//!
//! - [`topology`] is what the driver has learned about the servers.
//! - [`send`] runs a request to its end, whatever its caller does.
//! - [`fresh`] keeps a read from missing an acknowledged write.
//! - [`read`] and [`write`](mod@write) send commands, and repeat them through a failover.

mod fresh;
mod read;
mod send;
mod topology;
mod trust;
mod write;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use lockstead_core::{
    Result,
    seam::{FenceTurns, SingleFlight},
    time::{Clock, SystemClock},
};
use mongodb::{Client, event::EventHandler, options::ClientOptions};
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::{
    read::{Cursor, Level, first_batch},
    send::{Needs, Sent},
    write::{Refusal, Written, with_time_limit},
};
use self::{topology::Topology, trust::Trust, write::WriteSession};
use crate::error;

/// How long the server may work on one request that should take no time, or wait for a majority.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(10);

/// A connection to one deployment. Clones share it.
#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

struct Shared {
    client: Client,
    topology: watch::Receiver<Topology>,
    /// How long a call waits for a primary.
    election_timeout: Duration,
    trust: Arc<Mutex<Trust>>,
    /// Those in progress, by collection.
    confirmations: SingleFlight<String, ()>,
    routed_confirmations: SingleFlight<String, bson::Timestamp>,
    is_renewing_trust: AtomicBool,
    /// Whether a relaxed write that notifies is still waiting for a flush of the journal.
    owes_flush: AtomicBool,
    /// Whether a server has said that it has no `bulkWrite`.
    lacks_bulk_write: AtomicBool,
    write_sessions: Arc<Mutex<Vec<WriteSession>>>,
    blocked_writes: FenceTurns,
    is_closed: watch::Sender<bool>,
}

impl Link {
    /// Starts to look for the servers, and does not wait for them.
    pub(crate) fn open(mut options: ClientOptions, election_timeout: Duration) -> Result<Self> {
        let (publisher, topology) = watch::channel(Topology::default());
        let trust = Arc::new(Mutex::new(Trust::default()));
        let told = Arc::clone(&trust);
        options.sdam_event_handler = Some(EventHandler::callback(move |event| {
            if let Some(term) = topology::term_in(&event) {
                told.lock().meet(term, now());
            }
            publisher.send_modify(|topology| topology.learn(&event, now()));
        }));
        options.cmap_event_handler = Some(EventHandler::callback(send::note_route));
        Ok(Self(Arc::new(Shared {
            client: Client::with_options(options).map_err(error::of_read)?,
            topology,
            election_timeout,
            trust,
            confirmations: Default::default(),
            routed_confirmations: Default::default(),
            is_renewing_trust: false.into(),
            owes_flush: false.into(),
            lacks_bulk_write: false.into(),
            write_sessions: Default::default(),
            blocked_writes: Default::default(),
            is_closed: Default::default(),
        })))
    }

    /// For naming databases and starting sessions. Requests go through the link.
    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(crate) fn lacks_bulk_write(&self) -> &AtomicBool {
        &self.0.lacks_bulk_write
    }

    /// Waits until some server has answered, or says why none did.
    pub(crate) async fn first_contact(&self, limit: Duration) -> Result<(), String> {
        let mut topology = self.0.topology.clone();
        let _ = tokio::time::timeout(limit, topology.wait_for(Topology::has_answered)).await;
        let topology = topology.borrow();
        if topology.has_answered() { Ok(()) } else { Err(topology.last_failure().to_owned()) }
    }

    /// Resolves once the link has been closed.
    pub(crate) fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut is_closed = self.0.is_closed.subscribe();
        async move { drop(is_closed.wait_for(|is_closed| *is_closed).await) }
    }

    pub(crate) async fn close(&self) {
        // The driver waits until no request is in flight, and this ends the abandoned ones.
        self.0.is_closed.send_replace(true);
        // The driver takes these back on tasks of its own, and then ends them on the server.
        self.0.write_sessions.lock().clear();
        tokio::task::yield_now().await;
        // Without `immediate`, the driver would wait for every stream that a caller still holds.
        self.0.client.clone().shutdown().immediate(true).await;
    }
}

/// The monotonic time, which also runs while the machine is suspended.
pub(crate) fn now() -> Duration {
    SystemClock.now()
}
