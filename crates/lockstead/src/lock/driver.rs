//! The task that takes one lock's steps. It decides nothing.

use std::{sync::Arc, time::Duration};

use lockstead_core::{
    Error, Result,
    seam::{Durability, RecordWrite},
};

use super::{
    record::LockRecord,
    state::LockStep,
    table::{LockSlot, LockTable},
    waker,
};
use crate::context::{Backoff, Freshness};

/// Ends a lock's holds when its driver goes, as it does with its runtime, since nothing renews them then.
struct EndHolds<'a>(&'a LockTable, &'a LockSlot);

impl Drop for EndHolds<'_> {
    fn drop(&mut self) {
        let Self(table, slot) = self;
        let mut state = slot.state.lock();
        if !state.is_idle() {
            let error = table.context.tasks().check().err().unwrap_or_else(Error::shut_down);
            state.on_failure(&error, table.context.timeout);
        }
    }
}

pub(super) async fn drive(table: Arc<LockTable>, slot: Arc<LockSlot>) {
    let _end_holds = EndHolds(&table, &slot);
    let mut backoff = Backoff::after_failure();
    loop {
        let log_epoch =
            table.context.backend.if_connected().and_then(|backend| backend.log_epoch());
        let step = slot.state.lock().next_step(log_epoch);
        if table.client.clock.is_real_time() && slot.state.lock().may_outlast_release() {
            waker::start(&slot);
        }
        let result = match step {
            // Detached holds are others' to watch from now on.
            _ if table.is_closed() && slot.state.lock().is_idle() => return,
            LockStep::Exit if table.retire(&slot) => return,
            LockStep::Exit => continue,
            LockStep::Sleep(until) => {
                if slot.state.lock().wants_notices() {
                    table.listen();
                }
                table.context.timer.until(until, slot.changed.notified()).await;
                // A hand-over wakes two tasks, and what both want next should go into one write.
                if slot.state.lock().has_several_tickets() {
                    tokio::task::yield_now().await;
                }
                backoff.reset();
                continue;
            }
            // Boxed, so that the many tasks that only sleep stay small.
            step => Box::pin(take(&table, &slot, step)).await,
        };
        if let Err(error) = result {
            tracing::debug!(lock = slot.key, %error, "a lock's step failed");
            slot.state.lock().on_failure(&error, table.context.timeout);
            if table.is_closed() && !error.is_transient() {
                return;
            }
            table.context.timer.sleep(backoff.next_pause()).await;
        }
    }
}

async fn take(table: &LockTable, slot: &LockSlot, step: LockStep) -> Result<()> {
    let doubt = |error: &Error, expected, record: &LockRecord| {
        if error.is_transient() {
            slot.state.lock().on_doubt(expected, record);
        }
    };
    match step {
        LockStep::Peek => {
            let record = table.records.peek(slot.key.clone()).await?;
            slot.state.lock().on_read(record, false)?;
        }
        LockStep::Confirm => {
            let record = table.context.records().fetch(&slot.key, Freshness::Linearizable).await?;
            slot.state.lock().on_read(record, true)?;
        }
        LockStep::ReadFloor => Box::pin(table.refresh_floor(Duration::ZERO)).await?,
        LockStep::CreateSharedFence => Box::pin(table.fences.create_shared()).await?,
        LockStep::DeleteFence(id) => {
            table.fences.delete(id).await?;
            slot.state.lock().on_fence_deleted(id);
        }
        LockStep::Write(write, record) => {
            let RecordWrite { expect, durability, .. } = write;
            let written = table.records.write(write).await;
            let outcome = written.inspect_err(|error| doubt(error, expect, &record))?;
            slot.state.lock().on_written(outcome.map(Some), record, durability);
        }
        LockStep::Discard(version, record) => {
            let discarded = table.records.discard(slot.key.clone(), version).await;
            let outcome = discarded.inspect_err(|error| doubt(error, Some(version), &record))?;
            slot.state.lock().on_written(outcome.map(|()| None), record, Durability::Relaxed);
        }
        LockStep::Sleep(_) | LockStep::Exit => {}
    }
    Ok(())
}
