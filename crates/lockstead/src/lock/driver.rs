//! The task that takes one lock's steps. It decides nothing.

use std::{sync::Arc, time::Duration};

use lockstead_core::Result;

use super::{
    contender::Step,
    fence, sweep,
    table::{LockTable, Slot},
};
use crate::locked;

pub(super) const MIN_BACKOFF: Duration = Duration::from_millis(10);
pub(super) const MAX_BACKOFF: Duration = Duration::from_millis(500);

pub(super) async fn drive(table: Arc<LockTable>, slot: Arc<Slot>) {
    let mut backoff = MIN_BACKOFF;
    loop {
        let step = locked(&slot.contender).next_step();
        let result = match step {
            // Detached holds are others' to watch from now on.
            _ if table.is_closed() && locked(&slot.contender).is_idle() => return,
            Step::Exit if table.retire(&slot) => return,
            Step::Exit => continue,
            Step::Sleep(until) => {
                if locked(&slot.contender).wants_notices() {
                    table.listen();
                }
                tokio::select! {
                    biased;
                    () = slot.changed.notified() => {}
                    () = table.client.clock.sleep_until(until) => {}
                }
                // A hand-over wakes two tasks, and what both want next should go into one write.
                if locked(&slot.contender).is_crowded() {
                    tokio::task::yield_now().await;
                }
                backoff = MIN_BACKOFF;
                continue;
            }
            step => take(&table, &slot, step).await,
        };
        if let Err(error) = result {
            tracing::debug!(lock = slot.key, %error, "a lock's step failed");
            locked(&slot.contender).on_failure(&error, table.patience);
            if table.is_closed() && !error.is_transient() {
                return;
            }
            table.sleep(backoff).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }
}

async fn take(table: &LockTable, slot: &Slot, step: Step) -> Result<()> {
    let (backend, namespace, key) = (&table.backend, &table.namespace, &slot.key);
    let contender = || locked(&slot.contender);
    match step {
        Step::Peek => {
            let record = backend.read(|b| b.peek_record(namespace, key)).await?;
            contender().on_read(record, false)?;
        }
        Step::Confirm => {
            let record = backend.read(|b| b.get_record(namespace, key)).await?;
            contender().on_read(record, true)?;
        }
        Step::ReadFloor => {
            let (_, floor) = sweep::read_floor(table).await?;
            contender().on_floor(floor.token);
        }
        Step::DeleteFence(id) => {
            fence::delete(table, id).await?;
            contender().on_fence_deleted(id);
        }
        Step::Write(write, record) => {
            let (expected, durability) = (write.expect, write.durability);
            let outcome =
                backend.write(|b| b.put_record(namespace, write)).await.inspect_err(|error| {
                    if error.is_transient() {
                        contender().on_doubt(expected);
                    }
                })?;
            contender().on_written(outcome, record, durability);
        }
        Step::Sleep(_) | Step::Exit => {}
    }
    Ok(())
}
