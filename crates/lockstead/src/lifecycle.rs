//! An orderly shutdown: whatever depends on a store holds a [`Dependent`], and is waited for.

use tokio::sync::watch;

/// Keeps [`Store::shutdown`](crate::Store::shutdown) waiting, up to its deadline, until dropped.
///
/// Commits, transactions, imports, [`Lock::run`](crate::lock::Lock::run), elections and pending
/// storage each hold one by themselves. Give one to any other task that should get to finish.
#[derive(Clone)]
pub struct Dependent(watch::Receiver<bool>);

impl Dependent {
    /// Resolves once a shutdown has begun. The store works as usual until every dependent is gone.
    pub async fn stopping(&self) {
        if self.0.clone().wait_for(|is_stopping| *is_stopping).await.is_err() {
            std::future::pending().await
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Lifecycle(watch::Sender<bool>);

impl Lifecycle {
    pub(crate) fn dependent(&self) -> Dependent {
        Dependent(self.0.subscribe())
    }

    /// Tells every dependent, and waits until none is left.
    pub(crate) async fn stop(&self) {
        self.0.send_replace(true);
        self.0.closed().await;
    }
}
