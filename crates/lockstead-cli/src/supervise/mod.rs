//! Running a command for no longer than a lock, a term or a task lasts.
//!
//! The command runs in a process group of its own, led by a watchdog. This process stops the group
//! when the lease is lost. The watchdog kills it if this process cannot, being dead or frozen.
//!
//! A command's output may still be on its way through another process, such as `tee`, when the command
//! exits. So the rest of the group gets a while to finish, under the lease, before it is killed.

mod margins;
mod members;
mod piped;
mod signals;
mod terminal;
mod watchdog;

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use lockstead::Environment;
use lockstead::Lease;
use nix::sys::signal::Signal;
use tokio::process::Command;

use self::{margins::Margins, terminal::Terminal, watchdog::Group};
pub use self::{
    piped::{DESCRIPTORS_PER_COMMAND, Output, Piped},
    signals::{Signals, killed_by},
    watchdog::{WATCHDOG_COMMAND, watchdog},
};
use crate::error::{CommandError, CommandResult};

/// A command to run under a lease.
#[derive(clap::Args)]
pub struct Job {
    /// How long the processes that the command leaves behind get to finish, before they are killed
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    drain: Duration,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// How a supervised command ended. Either way, nothing is left of its process group.
pub enum Ending {
    /// It exited while the lease lasted.
    Exited(CommandResult),
    /// The lease ended first. Somebody may have asked this process to stop meanwhile.
    Lost { stop_signal: Option<Signal> },
}

pub async fn supervise(
    job: &Job,
    environment: &Environment,
    lease: &impl Lease,
    signals: &mut Signals,
) -> CommandResult<Ending> {
    let Margins { polite, backstop, mut refresh } = Margins::of(lease);
    let mut group = Group::start().await?;
    let mut stop_signal = None;
    if !group.allow(lease, backstop).await {
        return Ok(Ending::Lost { stop_signal });
    }
    let mut child = spawn(&job.command, environment, lease, &group, Stdio::inherit)?;
    let mut terminal = Terminal::default();
    let mut exited = None;
    // Its time begins when it is first polled, which is once the command has exited.
    let emptied = group.emptied();
    let mut drained =
        std::pin::pin!(async { tokio::time::timeout(job.drain, emptied).await.is_ok() });
    let is_drained = loop {
        tokio::select! {
            biased;
            () = lease.lost() => {
                stop_politely(&group, &mut child, polite).await;
                break false;
            }
            status = child.wait(), if exited.is_none() => {
                if group.is_overdue() {
                    break false;
                }
                exited = Some(status?);
            }
            is_drained = &mut drained, if exited.is_some() => break is_drained,
            signal = signals.next() => {
                if signal != Signal::SIGTSTP {
                    group.signal(signal);
                }
                stop_signal = stop_signal.or(signals::asks_to_stop(signal).then_some(signal));
            }
            () = group.wants_terminal() => terminal.is_wanted = true,
            _ = refresh.tick() => drop(group.allow(lease, backstop).await),
        }
        if terminal.lend_if_wanted(group.id()) {
            group.signal(Signal::SIGCONT);
        }
    };
    // What the command left running would otherwise go on without the lease.
    group.signal(Signal::SIGKILL);
    child.kill().await?;
    let Some(status) = exited else { return Ok(Ending::Lost { stop_signal }) };
    if !is_drained {
        tracing::warn!("killed what the command had left running; --drain gives that longer");
    }
    Ok(Ending::Exited(passed_on(status, &terminal)))
}

/// Asks a group to end, and waits a while for that.
async fn stop_politely(group: &Group, child: &mut tokio::process::Child, limit: Duration) {
    group.signal(Signal::SIGTERM);
    let ended = async {
        let _ = child.wait().await;
        group.emptied().await;
    };
    let _ = tokio::time::timeout(limit, ended).await;
}

fn spawn(
    command: &[OsString],
    environment: &Environment,
    lease: &impl Lease,
    group: &Group,
    stream: fn() -> Stdio,
) -> CommandResult<tokio::process::Child> {
    let (program, arguments) =
        command.split_first().ok_or_else(|| CommandError::new("no command was given"))?;
    let mut child = Command::new(program);
    child
        .args(arguments)
        .process_group(group.id().as_raw())
        // Or a `lockstead` that it runs would write to `main`.
        .env("LOCKSTEAD_ENV", environment.as_str())
        .env("LOCKSTEAD_TOKEN", lease.token().to_string());
    child.stdin(stream()).stdout(stream()).stderr(stream());
    match lease.fence() {
        Some(fence) => child.env("LOCKSTEAD_FENCE", fence.to_string()),
        None => child.env_remove("LOCKSTEAD_FENCE"),
    };
    child.spawn().map_err(|error| {
        // The codes that shells use.
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        CommandError::new(format!("cannot run {}: {error}", program.display())).with_code(code)
    })
}

/// Refuses a command whose program does not exist or is not executable.
pub fn find_program(job: &Job) -> CommandResult {
    let program = job.command.first().ok_or_else(|| CommandError::new("no command was given"))?;
    let missing =
        |e| CommandError::new(format!("cannot run {}: {e}", program.display())).with_code(127);
    which::which(program).map(drop).map_err(missing)
}

fn passed_on(status: ExitStatus, terminal: &Terminal) -> CommandResult {
    if status.signal() == Some(Signal::SIGINT as i32) {
        terminal.pass_back_interrupt();
        return Err(killed_by(Signal::SIGINT));
    }
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        code => Err(CommandError::silent(code.and_then(|code| code.try_into().ok()).unwrap_or(1))),
    }
}
