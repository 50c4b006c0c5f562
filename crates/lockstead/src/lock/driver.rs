//! The task that takes one lock's steps. It decides nothing.

use std::sync::Arc;

use lockstead_core::{Error, Result};

use super::{
    state::LockStep,
    table::{LockSlot, LockTable},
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
        let step = slot.state.lock().next_step();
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
            step => take(&table, &slot, step).await,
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
    let records = table.context.records();
    match step {
        LockStep::Peek => {
            let record = records.fetch(&slot.key, Freshness::Peek).await?;
            slot.state.lock().on_read(record, false)?;
        }
        LockStep::Confirm => {
            let record = records.fetch(&slot.key, Freshness::Linearizable).await?;
            slot.state.lock().on_read(record, true)?;
        }
        LockStep::ReadFloor => {
            let floor = table.read_floor().await?;
            slot.state.lock().on_floor(floor);
        }
        LockStep::DeleteFence(id) => {
            table.fences.delete(id).await?;
            slot.state.lock().on_fence_deleted(id);
        }
        LockStep::Write(write, record) => {
            let expected = write.expect;
            let durability = write.durability;
            let outcome = records.write(write).await.inspect_err(|error| {
                if error.is_transient() {
                    slot.state.lock().on_doubt(expected);
                }
            })?;
            slot.state.lock().on_written(outcome, record, durability);
        }
        LockStep::Sleep(_) | LockStep::Exit => {}
    }
    Ok(())
}
