//! `lockstead workflow work`.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use lockstead::{
    ServiceName, Value, json,
    workflow::{Attempt, Consequence, Failure, MAX_CONCURRENCY, MAX_RESULT_BYTES},
};
use serde::de::IgnoredAny;

use crate::{
    context::Context,
    error::CommandResult,
    open_files,
    supervise::{DESCRIPTORS_PER_COMMAND, Job, Output, Piped, Signals, find_program},
};

/// Leaves room for indentation.
const MAX_OUTPUT_BYTES: usize = 4 * MAX_RESULT_BYTES;

/// The descriptors that are kept for the store's connections, and for starting a command.
const OWN_DESCRIPTORS: u64 = 128;

#[derive(clap::Args)]
#[command(
    after_help = "The command gets the task as JSON on standard input, and prints its result. \
    Exit code 0 is success, 65 fails the task and stops the run, 66 fails it and lets the run continue, \
    and any other is retried."
)]
pub struct Args {
    service: ServiceName,
    /// The type of task to do
    #[arg(long = "type", value_name = "TYPE")]
    kind: String,
    /// The version of that type
    #[arg(long, default_value = "1")]
    version: String,
    /// How many tasks to do at once
    #[arg(long, default_value_t = 1, value_name = "N")]
    concurrency: usize,
    /// The lease: how long a task waits for this process if it dies. It renews itself
    #[arg(long, default_value = "45s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    ttl: Duration,
    #[command(flatten)]
    job: Job,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        // A mistyped command would otherwise use up the attempts of every waiting task.
        find_program(&self.job)?;
        let concurrency = affordable(self.concurrency);
        let shared = Arc::new((self.job, context.environment.clone()));
        let handler = move |attempt: Attempt, _: IgnoredAny| {
            let shared = Arc::clone(&shared);
            async move {
                let (job, environment) = &*shared;
                let input = format!("{}\n", json!(*attempt));
                let command =
                    Piped::start(job, environment, &attempt).await.map_err(|failure| {
                        Failure::new(Consequence::NotStarted, failure.into_message())
                    })?;
                let output =
                    command.finish(job, &attempt, input.as_bytes(), MAX_OUTPUT_BYTES).await;
                ending(
                    output.map_err(|failure| failure.into_message())?.ok_or("its lease ran out")?,
                )
            }
        };
        let worker = context.store.service(self.service.as_str())?.workflows().worker();
        let worker = worker.lease(self.ttl).cooperative();
        let worker = worker.handle((&*self.kind, &*self.version), concurrency, handler);

        let mut signals = Signals::listen().await?;
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let mut work = std::pin::pin!(worker.run_until(async { drop(stopped.await) }));
        if let Ok(ended) = signals.interrupt(&mut work).await {
            return Ok(ended?);
        }
        let _ = stop.send(());
        // So that it has stopped claiming by the time that it says so.
        if let Some(ended) = work.as_mut().now_or_never() {
            return Ok(ended?);
        }
        tracing::warn!("finishing the tasks in hand; a second signal kills them");
        Ok(signals.interrupt(work).await??)
    }
}

/// How many of the commands that were asked for can run at once. Without descriptors to spare, this
/// process could not reach its store either.
fn affordable(concurrency: usize) -> usize {
    // The worker refuses that with a message of its own.
    if concurrency > MAX_CONCURRENCY {
        return concurrency;
    }
    let limit =
        open_files::raise_limit_to(OWN_DESCRIPTORS + concurrency as u64 * DESCRIPTORS_PER_COMMAND);
    let room = (limit.saturating_sub(OWN_DESCRIPTORS) / DESCRIPTORS_PER_COMMAND).max(1);
    if room >= concurrency as u64 {
        return concurrency;
    }
    tracing::warn!(
        "the limit of {limit} open files allows a concurrency of {room}; `ulimit -n` raises it"
    );
    room as usize
}

/// Whether output is JSON that has its closing bracket or quote, so that none of it can be missing.
fn is_closed_json(output: &[u8]) -> bool {
    matches!(output.trim_ascii().first(), Some(b'{' | b'[' | b'"'))
        && serde_json::from_slice::<IgnoredAny>(output).is_ok()
}

fn ending(Output { status, stdout, is_whole, stderr }: Output) -> Result<Value, Failure> {
    let consequence = match status.code() {
        Some(0) if stdout.len() > MAX_OUTPUT_BYTES => {
            let fault = format!("the result is over the limit of {} MiB", MAX_RESULT_BYTES >> 20);
            return Err(Failure::new(Consequence::GiveUp, fault));
        }
        Some(0) if !is_whole && !is_closed_json(&stdout) => {
            return Err("the result may be cut short: a process that the command left running still had its \
                standard output open; wait for that process, redirect its output, or raise --drain".into());
        }
        Some(0) => {
            let text = String::from_utf8(stdout)
                .map_err(|_| Failure::new(Consequence::GiveUp, "the result is not UTF-8 text"))?;
            return Ok(match text.trim() {
                "" => Value::Null,
                text => match text.parse() {
                    Ok(json) => json,
                    // Skipping JSON has no limit of depth, as reading it has.
                    Err(error) if serde_json::from_str::<IgnoredAny>(text).is_ok() => {
                        return Err(Failure::new(
                            Consequence::GiveUp,
                            format!("the result: {error}"),
                        ));
                    }
                    Err(_) => text.into(),
                },
            });
        }
        Some(65) => Consequence::Stop,
        Some(66) => Consequence::Continue,
        _ => Consequence::Retry,
    };
    let stderr = String::from_utf8_lossy(&stderr);
    let last_words =
        stderr.trim().lines().last().map(|line| format!("; {line}")).unwrap_or_default();
    Err(Failure::new(consequence, format!("{status}{last_words}")))
}
