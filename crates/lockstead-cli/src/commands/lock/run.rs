//! `lockstead lock run`.

use std::time::{Duration, Instant};

use lockstead::{
    Error, ErrorKind,
    lock::{Guard, Lock},
};

use crate::{
    arguments::Qualified,
    context::Context,
    error::CommandResult,
    supervise::{Ending, Job, Signals, supervise},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/NAME")]
    lock: Qualified<String>,
    /// The lease: how long others wait if this process dies. It renews itself
    #[arg(long, default_value = "45s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    ttl: Duration,
    /// How long to wait for the lock; 0s only tries [default: without limit]
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    wait: Option<Duration>,
    /// Stop the command and give up the lock after this long
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    max_hold: Option<Duration>,
    /// Keep others out for this long after the grant, although the command has ended
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    min_hold: Option<Duration>,
    /// Hold the lock together with other shared holders
    #[arg(long, conflicts_with = "permits")]
    shared: bool,
    /// Take one of N places
    #[arg(long, value_name = "N")]
    permits: Option<u32>,
    #[command(flatten)]
    job: Job,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let mut lock = self.lock.service(&context.store)?.lock(&self.lock.name).lease(self.ttl);
        if let Some(limit) = self.max_hold {
            lock = lock.max_hold(limit);
        }
        if let Some(minimum) = self.min_hold {
            lock = lock.min_hold(minimum);
        }
        if let Some(permits) = self.permits {
            lock = lock.permits(permits);
        }
        if self.shared {
            lock = lock.shared();
        }
        let mut signals = Signals::listen().await?;
        let guard = signals.interrupt(acquire(&lock, self.wait.unwrap_or(Duration::MAX))).await??;
        // Closing the store releases the lock.
        match supervise(&self.job, &context.environment, &guard, &mut signals).await? {
            Ending::Exited(outcome) => outcome,
            Ending::Lost { .. } => {
                let cause =
                    "its lease or maximum hold ran out, somebody broke it, or the store has gone";
                let message = format!(
                    "lost the lock {:?} and stopped the command: {cause}",
                    self.lock.to_string()
                );
                Err(Error::new(ErrorKind::LockLost, message).into())
            }
        }
    }
}

/// Waits through outages too. The library gives up on one after its call timeout.
async fn acquire(lock: &Lock, wait: Duration) -> lockstead::Result<Guard> {
    let began = Instant::now();
    let mut left = wait;
    loop {
        let result = lock.acquire_within(left).await;
        left = wait.saturating_sub(began.elapsed());
        match result {
            Err(error) if error.is_transient() && !left.is_zero() => {
                tracing::warn!("{error}; still waiting")
            }
            result => return result,
        }
    }
}
