//! Keeping a plain create apart from a transaction that creates the same document.
//!
//! The server lets a plain insert succeed over one that a transaction has staged, and the commit then
//! overwrites it. No CAS guards against that. So a transaction of ours first leaves a notice for each
//! document that it creates, and a plain create reads that notice before and after its write.

use std::time::Duration;

use lockstead_core::{Error, Result, Revision};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    CouchbaseBackend,
    commit::{Attempts, Write, each, lost_race},
    kv::Kv,
    place::{Place, RECORDS},
    transaction::Setback,
};

/// How long a notice lasts after its latest change: far longer than a transaction or a create.
const LIFETIME: Duration = Duration::from_secs(120);

/// What transactions have done about creating one document.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Notice {
    /// How many may be committing. One whose outcome is unknown stays counted.
    open: u32,
    /// How many have created it.
    committed: u32,
}

fn notice_id(place: &Place, id: &str) -> String {
    format!(
        "%creating/{:.32}",
        blake3::hash(format!("{}/{id}", place.collection).as_bytes()).to_hex()
    )
}

/// A notice, and its CAS if it exists.
async fn read(records: &Kv, id: &str) -> Result<(Notice, Option<u64>)> {
    let stored = records.read(id).await?;
    let notice = stored.as_ref().and_then(|stored| serde_json::from_slice(&stored.bytes).ok());
    Ok((notice.unwrap_or_default(), stored.map(|stored| stored.cas)))
}

async fn change(records: &Kv, id: &str, edit: impl Fn(Notice) -> Notice) -> Result<()> {
    let mut attempts = Attempts::new();
    loop {
        let (notice, cas) = read(records, id).await?;
        let json = serde_json::json!(edit(notice)).to_string();
        if records.put_expiring(id, cas, &json, LIFETIME).await?.is_some() {
            return Ok(());
        }
        attempts.after(lost_race()).await?;
    }
}

/// The notices of one transaction.
pub(crate) struct Announced {
    records: Option<Kv>,
    ids: Vec<String>,
}

impl Announced {
    /// Says how the transaction ended. If that fails, creates of these documents are slower for a while.
    pub(crate) async fn close(self, has_committed: bool) {
        let Some(records) = &self.records else { return };
        let closed = |Notice { open, committed }| Notice {
            open: open.saturating_sub(1),
            committed: committed + u32::from(has_committed),
        };
        let _ = each(self.ids.iter().map(|id| change(records, id, closed)).collect()).await;
    }
}

impl CouchbaseBackend {
    /// Leaves a notice for each document that some writes create. It must come between `BEGIN` and
    /// `COMMIT`, so that the transaction cannot outlive it.
    pub(crate) async fn announce(
        &self,
        records: &Place,
        writes: &[Write<'_>],
    ) -> Result<Announced> {
        let creates = writes.iter().filter(|write| write.found.is_none() && write.body.is_some());
        let ids: Vec<_> = creates.map(|write| notice_id(write.kv.place(), &write.id)).collect();
        if ids.is_empty() {
            return Ok(Announced { records: None, ids });
        }
        let kv = self.open(records).await?.ok_or_else(|| records.missing())?;
        let opened = |notice: Notice| Notice { open: notice.open + 1, ..notice };
        let announced = each(ids.iter().map(|id| change(&kv, id, opened)).collect()).await;
        announced.map_err(|error| match error.is_in_doubt() {
            true => Error::unavailable("Couchbase did not answer; nothing was written"),
            false => error,
        })?;
        Ok(Announced { records: Some(kv), ids })
    }

    /// Creates a document with one durable write. It gives `None`, and writes nothing, while a
    /// transaction may be creating it.
    pub(crate) async fn create_plainly(
        &self,
        kv: &Kv,
        id: &str,
        json: &str,
    ) -> Result<Option<Revision>, Setback> {
        let place = kv.place().beside(RECORDS);
        let records = self.open(&place).await?.ok_or_else(|| place.missing())?;
        let notice = notice_id(kv.place(), id);
        let began = Instant::now();
        let ((before, _), is_staged) =
            tokio::try_join!(read(&records, &notice), kv.is_being_created(id))?;
        if before.open > 0 || is_staged {
            return Ok(None);
        }
        let cas = kv.put(id, None, json).await?.ok_or_else(lost_race)?;

        let has_stood = async {
            let mut attempts = Attempts::new();
            loop {
                let (after, _) = read(&records, &notice).await?;
                if began.elapsed() > LIFETIME / 2 {
                    return Err(Error::unavailable(
                        "Couchbase: the create took too long to be confirmed",
                    ));
                }
                if after.open == 0 {
                    let is_untouched = async || {
                        Ok::<_, Error>(kv.read(id).await?.is_some_and(|now| now.cas == cas))
                    };
                    return Ok(after.committed <= before.committed || is_untouched().await?);
                }
                attempts.after(lost_race()).await.map_err(|_| {
                    Error::unavailable(
                        "Couchbase: a transaction that creates the same document has not ended",
                    )
                })?;
            }
        };
        match has_stood.await.map_err(Error::outcome_unknown)? {
            true => Ok(Some(Revision(cas.into()))),
            // The transaction's document has taken its place, as if that had come first.
            false => Err(lost_race()),
        }
    }
}
