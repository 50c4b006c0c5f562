//! Ending transactions whose client has stopped.
//!
//! An open transaction blocks writes to what it has touched for a minute or more, even after its
//! client is frozen or dead. Aborting one is always safe: its owner, if it wakes, starts again.

use std::time::Duration;

use bson::{Document, doc};
use lockstead_core::{ErrorKind, Result};

use crate::{MongoBackend, link::Link, observe::current_operations};

/// Starts every Lockstead client's `appName`, which tells its transactions from other programs'.
pub(crate) const APP_NAME: &str = "lockstead";

/// How long a write waits before looking, and how long a transaction must then stand still.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_millis(400);

/// Runs a write, clearing Lockstead's stalled transactions out of its way for as long as it takes.
pub(crate) async fn unblocked<T>(backend: &MongoBackend, write: impl Future<Output = T>) -> T {
    let clear = async {
        let mut earlier = Vec::new();
        loop {
            tokio::time::sleep(STALL_TIMEOUT).await;
            // Boxed, so that the rare path does not make every write's future large.
            earlier = Box::pin(end_stalled(backend, &earlier)).await.unwrap_or_else(|e| {
                tracing::debug!("cannot look for stalled transactions: {e}");
                Vec::new()
            });
        }
    };
    tokio::select! {
        biased;
        result = write => result,
        never = clear => never,
    }
}

/// Ends the transactions that are exactly as they were `earlier`, and returns those idle now.
async fn end_stalled(backend: &MongoBackend, earlier: &[Document]) -> Result<Vec<Document>> {
    let own = doc! { "type": "idleSession", "appName": { "$regex": format!("^{APP_NAME}( |$)") } };
    let look = open_transactions(backend.link.clone(), own);
    // A slow server has many writes waiting, and must not get a look from each.
    let idle = backend.idle_transactions.share((), look).await?;
    let stalled: Vec<_> = idle.iter().filter(|now| earlier.contains(now)).collect();
    if !stalled.is_empty() {
        tracing::info!("aborting {} stalled Lockstead transactions", stalled.len());
        abort(&backend.link, &stalled).await?;
    }
    Ok(idle)
}

/// Aborts some [open transactions](open_transactions).
pub(crate) async fn abort(link: &Link, transactions: &[&Document]) -> Result<()> {
    let sessions: Vec<_> = transactions.iter().filter_map(|one| one.get("lsid").cloned()).collect();
    let admin = link.client().database("admin");
    link.command(&admin, doc! { "killSessions": sessions }).await.map(drop)
}

/// The open transactions that match a filter, as far as this user may see them.
pub(crate) async fn open_transactions(link: Link, filter: Document) -> Result<Vec<Document>> {
    let pipeline = |all_users: bool| {
        vec![
            doc! { "$currentOp": { "idleSessions": true, "allUsers": all_users } },
            doc! { "$match": { "$and": [{ "transaction": { "$exists": true } }, &filter] } },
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
