//! Ending transactions whose client has stopped.
//!
//! An open transaction blocks writes to what it has touched for a minute or more, even after its
//! client is frozen or dead. Aborting one is always safe: its owner, if it wakes, starts again.

use std::time::Duration;

use bson::{Document, doc};
use lockstead_core::{ErrorKind, Result};

use crate::{MongoBackend, link::Link, observe::current_operations};

/// Starts every Lockstead client's `appName`, so that no other program's transaction is touched.
pub(crate) const APP_NAME: &str = "lockstead";

/// How long a write waits before looking, and how long a transaction must then stand still.
const STALL_TIMEOUT: Duration = Duration::from_millis(400);

/// Runs a write, clearing stalled transactions out of its way for as long as it takes.
pub(crate) async fn unblocked<T>(backend: &MongoBackend, write: impl Future<Output = T>) -> T {
    let clear = async {
        let mut earlier = Vec::new();
        loop {
            tokio::time::sleep(STALL_TIMEOUT).await;
            earlier = end_stalled(backend, &earlier).await.unwrap_or_else(|e| {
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
    let link = backend.link.clone();
    let look = async move {
        // Only an operator may see other users' sessions.
        match idle_transactions(&link, true).await {
            Err(e) if e.kind() == ErrorKind::Denied => idle_transactions(&link, false).await,
            idle => idle,
        }
    };
    // A slow server has many writes waiting, and must not get a look from each.
    let idle = backend.idle_transactions.share((), look).await?;
    let stalled = idle.iter().filter(|now| earlier.contains(now));
    let sessions: Vec<_> = stalled.filter_map(|now| now.get("lsid").cloned()).collect();
    if !sessions.is_empty() {
        tracing::info!("aborting {} stalled Lockstead transactions", sessions.len());
        let admin = backend.link.client().database("admin");
        backend.link.command(&admin, doc! { "killSessions": sessions }).await?;
    }
    Ok(idle)
}

async fn idle_transactions(link: &Link, all_users: bool) -> Result<Vec<Document>> {
    let pipeline = vec![
        doc! { "$currentOp": { "idleSessions": true, "allUsers": all_users } },
        doc! { "$match": { "type": "idleSession", "appName": { "$regex": format!("^{APP_NAME}( |$)") } } },
        doc! { "$project": {
            "lsid": { "id": 1, "uid": 1 },
            "number": "$transaction.parameters.txnNumber",
            "worked": "$transaction.timeActiveMicros",
        } },
    ];
    current_operations(link, pipeline).await
}
