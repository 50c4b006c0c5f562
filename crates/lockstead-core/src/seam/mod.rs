//! The seam: three small traits that a back end implements and every feature is written above.
//!
//! An implementation need not time its calls out, since the caller does, but each of its futures
//! may be dropped at any await, and a read may be left there unpolled. `lockstead-testkit` has the
//! suite that it must pass.

mod admin;
mod blocking;
mod capabilities;
mod documents;
mod driven;
mod register;
mod scan;
mod seat;
mod single_flight;
mod throttle;
mod turns;

pub use admin::{
    Admin, BuildProgress, IndexState, KEY_INDEX, Location, NamespaceSettings, NamespaceState,
    Observed, ObservedCollection, ObservedIndex, Password, ReadOnlyKind, Step, UserState,
};
pub use blocking::{allow_blocking, may_block};
pub use capabilities::Capabilities;
pub use documents::{
    Change, Commit, Documents, DriverFence, Expect, GroupOutcome, Loaded, Lookup, OnExisting,
};
pub use driven::driven;
pub use register::{
    Durability, Notice, Record, RecordWrite, Register, ValueFilter, Version, WriteOutcome,
};
pub use scan::{
    Band, Explanation, Filter, Position, Scan, ScanResult, Skipped, SortField, Sorted, SortedRun,
    Span, Subject, Tallies, Tally,
};
pub use seat::{Leader, Seat, Tenure};
pub use single_flight::SingleFlight;
pub use throttle::Throttle;
pub use turns::FenceTurns;

/// A whole back end.
#[async_trait::async_trait]
pub trait Backend: Register + Documents + Admin + 'static {
    /// What it differs in from other back ends.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Lets the transactions of a session of the application's own driver depend on the fence record
    /// `key`, as a [commit](Commit::fences) does.
    async fn driver_fence(
        &self,
        _namespace: &crate::Namespace,
        _key: &str,
        _session: bson::Uuid,
    ) -> crate::Result<DriverFence> {
        Err(crate::Error::invalid("only on MongoDB can a driver's own transaction be fenced"))
    }

    /// Finishes writes that are under way and closes connections. Later calls fail.
    async fn close(&self);

    /// Resolves, with the cause, if the back end closes by itself, as an embedded one does when its
    /// file is deleted or replaced.
    fn failure(&self) -> futures_util::future::BoxFuture<'static, crate::Error> {
        Box::pin(std::future::pending())
    }
}
