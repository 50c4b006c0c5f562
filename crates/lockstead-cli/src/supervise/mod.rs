//! Running a command for no longer than a lock, a term or a task lasts.
//!
//! The command runs in a process group of its own, led by a watchdog. This process stops the group
//! when the lease is lost. The watchdog kills it if this process cannot, being dead or frozen.

mod lease;
mod piped;
mod signals;
mod terminal;
mod watchdog;

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
};

use lockstead::Environment;
use nix::sys::signal::Signal;
use tokio::process::Command;

use self::{
    lease::{Lease, Margins},
    terminal::Terminal,
    watchdog::Group,
};
pub use self::{
    piped::{Output, run_piped},
    signals::{Signals, killed_by},
    watchdog::{WATCHDOG_COMMAND, watchdog},
};
use crate::failure::{Failure, Outcome};

/// How a supervised command ended. Either way, nothing is left of its process group.
pub enum Ending {
    /// It exited while the lease lasted.
    Exited(Outcome),
    /// The lease ended first. Somebody may have asked this process to stop meanwhile.
    Lost { stop_signal: Option<Signal> },
}

pub async fn supervise(
    command: &[OsString],
    environment: &Environment,
    lease: &impl Lease,
    signals: &mut Signals,
) -> Outcome<Ending> {
    let Margins { polite, backstop, mut refresh } = Margins::of(lease);
    let mut group = Group::start().await?;
    let mut stop_signal = None;
    if !group.allow(lease, backstop).await {
        return Ok(Ending::Lost { stop_signal });
    }
    let (mut child, mut terminal) =
        (spawn(command, environment, lease, &group, Stdio::inherit)?, Terminal::default());
    let ending = loop {
        tokio::select! {
            biased;
            () = lease.lost() => {
                group.signal(Signal::SIGTERM);
                let _ = tokio::time::timeout(polite, child.wait()).await;
                break Ending::Lost { stop_signal };
            }
            status = child.wait() => {
                break if group.is_overdue() { Ending::Lost { stop_signal } } else { Ending::Exited(passed_on(status?, &terminal)) };
            }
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
    Ok(ending)
}

fn spawn(
    command: &[OsString],
    environment: &Environment,
    lease: &impl Lease,
    group: &Group,
    stream: fn() -> Stdio,
) -> Outcome<tokio::process::Child> {
    let (program, arguments) =
        command.split_first().ok_or_else(|| Failure::new("no command was given"))?;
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
        Failure::new(format!("cannot run {}: {error}", program.display())).with_code(code)
    })
}

/// Refuses a command whose program does not exist or is not executable.
pub fn find_program(command: &[OsString]) -> Outcome {
    let program = command.first().ok_or_else(|| Failure::new("no command was given"))?;
    let missing = |e| Failure::new(format!("cannot run {}: {e}", program.display())).with_code(127);
    which::which(program).map(drop).map_err(missing)
}

fn passed_on(status: ExitStatus, terminal: &Terminal) -> Outcome {
    if status.signal() == Some(Signal::SIGINT as i32) {
        terminal.pass_back_interrupt();
        return Err(killed_by(Signal::SIGINT));
    }
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        code => Err(Failure::silent(code.and_then(|code| code.try_into().ok()).unwrap_or(1))),
    }
}
