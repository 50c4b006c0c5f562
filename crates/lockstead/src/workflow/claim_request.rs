//! Claims that can be asked for again, through any process, under the id of their request.
//!
//! The id gives the claim's ticket, by which its run knows a repetition. A small record, written
//! before the claim and deleted after it, says which run that is.

use std::time::Duration;

use futures_util::TryStreamExt;
use lockstead_core::{
    Result,
    seam::{Record, Version, WriteOutcome},
};
use serde::{Deserialize, Serialize};

use super::{engine::Engine, records::RunRecord};
use crate::{
    context::{Format, Freshness, decode, durable_write, millis},
    lease::run_state_key,
};

const KEYS: [&str; 2] = ["workflow/request/", "workflow/request0"];

/// Marks a ticket that comes from a request's id. A random one is smaller.
const REPEATABLE: u64 = 1 << 62;

/// A record that is this old and has no claim was left by a claim that came to nothing.
const STRAY_AFTER: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct RequestRecord {
    format: Format,
    ticket: u64,
    live: u64,
    /// The wall clock, in milliseconds.
    written: u64,
}

pub(super) fn ticket_of(request: &str) -> u64 {
    let mut bytes = [0; 8];
    blake3::Hasher::new().update(request.as_bytes()).finalize_xof().fill(&mut bytes);
    REPEATABLE | (u64::from_be_bytes(bytes) % REPEATABLE)
}

pub(super) fn is_repeatable(ticket: u64) -> bool {
    ticket >= REPEATABLE
}

fn key(ticket: u64) -> String {
    format!("{}{ticket:x}", KEYS[0])
}

impl Engine {
    /// The live record that a request was last sent to, and the version of what says so. The cache
    /// then has that run as it stands.
    pub(super) async fn run_of_request(&self, ticket: u64) -> Result<Option<(u64, Version)>> {
        let Some(record) = self.read(&key(ticket), false).await? else { return Ok(None) };
        let RequestRecord { live, .. } = decode(&record)?;
        if let Some(state) = self.read(&run_state_key(live), false).await? {
            self.observe_record(&state);
        }
        Ok(Some((live, record.version)))
    }

    /// Notes the run that a request is about to be sent to, unless a repetition has come between.
    pub(super) async fn note_request(
        &self,
        ticket: u64,
        live: u64,
        earlier: Option<Version>,
    ) -> Result<WriteOutcome<Version>> {
        let record = RequestRecord { format: Format, ticket, live, written: millis(self.wall()) };
        self.context.records().write(durable_write(&key(ticket), earlier, &record)).await
    }

    /// Deletes the record of a claim that has ended. If that fails, a clean-up does it.
    pub(super) async fn forget_request(&self, ticket: u64, live: u64) {
        let forget = async {
            let records = self.context.records();
            match records.fetch(&key(ticket), Freshness::Peek).await? {
                Some(record) if decode::<RequestRecord>(&record)?.live == live => {
                    records.delete_at(&record.key, record.version).await
                }
                _ => Ok(false),
            }
        };
        if let Err(error) = forget.await {
            tracing::debug!(%error, "a claim's request was not deleted");
        }
    }

    pub(super) async fn delete_stray_requests(&self) -> Result<()> {
        let mut requests = self.context.records().between(KEYS, 128);
        while let Some(record) = requests.try_next().await? {
            if self.is_stray(&record).await? {
                self.context.records().delete_at(&record.key, record.version).await?;
            }
        }
        Ok(())
    }

    async fn is_stray(&self, record: &Record) -> Result<bool> {
        let Ok(RequestRecord { ticket, live, written, .. }) = decode(record) else {
            return Ok(false);
        };
        if written.abs_diff(millis(self.wall())) < millis(STRAY_AFTER) {
            return Ok(false);
        }
        let state = self.read(&run_state_key(live), false).await?;
        let state = state.and_then(|state| decode::<RunRecord>(&state).ok());
        Ok(!state.is_some_and(|state| state.claims().any(|(_, claim)| claim.ticket == ticket)))
    }
}
