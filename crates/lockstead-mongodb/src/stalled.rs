//! Ending transactions whose client has stopped.
//!
//! An open transaction blocks writes to what it has touched for a minute or more, even after its
//! client is frozen or dead. Aborting one is always safe: its owner, if it wakes, starts again.

use std::{convert::Infallible, time::Duration};

use bson::{Document, doc};
use lockstead_core::{ErrorKind, Result};

use crate::{MongoBackend, Target, link::Link, observe::current_operations};

/// Starts every Lockstead client's `appName`, which tells its transactions from other programs'.
pub(crate) const APP_NAME: &str = "lockstead";

/// How long a write waits before looking, and how long a transaction must then stand still.
const STALL_TIMEOUT: Duration = Duration::from_millis(400);

/// Runs a write, clearing Lockstead's stalled transactions out of its way for as long as it takes.
pub(crate) async fn unblocked<T>(backend: &MongoBackend, write: impl Future<Output = T>) -> T {
    let look = || {
        let own = doc! { "appName": { "$regex": format!("^{APP_NAME}( |$)") } };
        // A slow server has many writes waiting, and must not get a look from each.
        backend.idle_transactions.share((), idle_transactions(backend.link.clone(), own))
    };
    tokio::select! {
        biased;
        result = write => result,
        never = keep_ending_stalled(&backend.link, look) => match never {},
    }
}

/// The same for the deletion of a record. It also clears the transactions of other programs that
/// [were fenced](crate::driver_fence) with that record, and no others of theirs.
pub(crate) async fn unblocked_deletion<T>(
    backend: &MongoBackend,
    records: &Target,
    key: &str,
    delete: impl Future<Output = T>,
) -> T {
    let look = || async {
        let sessions = backend.sessions_in(records, key).await?;
        if sessions.is_empty() {
            return Ok(Vec::new());
        }
        idle_transactions(backend.link.clone(), doc! { "lsid.id": { "$in": sessions } }).await
    };
    tokio::select! {
        biased;
        result = unblocked(backend, delete) => result,
        never = keep_ending_stalled(&backend.link, look) => match never {},
    }
}

/// Ends each transaction that two looks in a row find exactly the same.
async fn keep_ending_stalled<F: Future<Output = Result<Vec<Document>>>>(
    link: &Link,
    look: impl Fn() -> F,
) -> Infallible {
    let mut earlier = Vec::new();
    loop {
        tokio::time::sleep(STALL_TIMEOUT).await;
        let round = async { end_unchanged(link, &earlier, look().await?).await };
        // Boxed, so that the rare path does not make every write's future large.
        earlier = Box::pin(round).await.unwrap_or_else(|e| {
            tracing::debug!("cannot end stalled transactions: {e}");
            Vec::new()
        });
    }
}

async fn end_unchanged(
    link: &Link,
    earlier: &[Document],
    idle: Vec<Document>,
) -> Result<Vec<Document>> {
    let stalled = idle.iter().filter(|now| earlier.contains(now));
    let sessions: Vec<_> = stalled.filter_map(|now| now.get("lsid").cloned()).collect();
    if !sessions.is_empty() {
        tracing::info!("aborting {} stalled transactions", sessions.len());
        link.command(&link.client().database("admin"), doc! { "killSessions": sessions }).await?;
    }
    Ok(idle)
}

async fn idle_transactions(link: Link, filter: Document) -> Result<Vec<Document>> {
    let pipeline = |all_users: bool| {
        vec![
            doc! { "$currentOp": { "idleSessions": true, "allUsers": all_users } },
            doc! { "$match": { "$and": [{ "type": "idleSession" }, &filter] } },
            doc! { "$project": {
                "lsid": { "id": 1, "uid": 1 },
                "number": "$transaction.parameters.txnNumber",
                "worked": "$transaction.timeActiveMicros",
            } },
        ]
    };
    // Only an operator may see other users' sessions.
    match current_operations(&link, pipeline(true)).await {
        Err(e) if e.kind() == ErrorKind::Denied => current_operations(&link, pipeline(false)).await,
        idle => idle,
    }
}
