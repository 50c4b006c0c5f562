//! What an election is held on: a lock in the store, or something outside it.

use std::{sync::Arc, time::Duration};

use futures_util::stream::BoxStream;

use crate::{Result, time::Deadline};

/// Whoever holds a seat.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Leader {
    /// How the candidate named itself.
    pub identity: String,
    /// Tells this term from the one before.
    pub term: u64,
}

/// A place that one candidate holds at a time.
#[async_trait::async_trait]
pub trait Seat: Send + Sync + 'static {
    /// Waits until this candidate holds the seat. Dropping the future at any await withdraws it.
    /// After a [transient](crate::Error::is_transient) error the caller stands again.
    async fn campaign(&self) -> Result<Arc<dyn Tenure>>;

    /// Who holds the seat according to its record. One that has died is named until it is replaced.
    async fn leader(&self) -> Result<Option<Leader>>;

    /// Yields whenever the leader may have changed, and in any case now and then.
    fn changes(&self) -> BoxStream<'static, ()>;
}

/// One candidate's hold on a [`Seat`], which renews itself until it is lost or given up.
#[async_trait::async_trait]
pub trait Tenure: Send + Sync + 'static {
    /// This candidate, as others see it.
    fn leader(&self) -> Leader;

    /// Passes before any successor starts.
    fn deadline(&self) -> &Deadline;

    /// How long after the deadline the seat is still kept from a successor, unless it is given up.
    fn grace(&self) -> Duration;

    /// Cuts the deadline short and starts to give up the seat, without waiting.
    fn abandon(&self);

    /// [Abandons](Self::abandon) the seat and waits until a successor can take it. A seat that has
    /// passed to another is left alone.
    async fn resign(&self) -> Result<()>;
}
