//! The watchdog: a second `lockstead` process that leads the command's group, and kills that group
//! when its supervisor dies or stops sending it later deadlines.
//!
//! It reads deadlines, as milliseconds on the machine's lease clock. It writes one byte when it is
//! ready, and another whenever the group is stopped for using the terminal.

use std::{io::IsTerminal, process::Stdio, time::Duration};

use lockstead::{Clock, SystemClock};
use nix::{
    sys::signal::{
        Signal::{self, SIGALRM, SIGCONT, SIGKILL, SIGTSTP, SIGTTIN, SIGTTOU},
        killpg,
    },
    unistd::{Pid, getpgrp, getpid},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

use super::{
    Lease,
    signals::{FORWARDED, Signals},
};
use crate::error::{CommandError, CommandResult};

pub const WATCHDOG_COMMAND: &str = "internal-watchdog";

/// A process group with a watchdog in it. Dropping this kills the group.
pub(super) struct Group {
    id: Pid,
    /// Not reaped before the last signal, so that the group's id cannot have been reused.
    watchdog: Child,
    deadline: Option<Duration>,
}

impl Group {
    pub(super) async fn start() -> CommandResult<Self> {
        // On Linux this name still works after an upgrade has replaced the program's file.
        let program = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe()?
        };
        let mut command = Command::new(program);
        command
            .arg0("lockstead")
            .arg(WATCHDOG_COMMAND)
            .env_remove("LOCKSTEAD_ENV")
            .process_group(0);
        let mut watchdog = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let failed = || CommandError::new("the watchdog process did not start");
        watchdog.stdout.as_mut().ok_or_else(failed)?.read_u8().await.map_err(|_| failed())?;
        Ok(Self {
            id: Pid::from_raw(watchdog.id().ok_or_else(failed)?.cast_signed()),
            watchdog,
            deadline: None,
        })
    }

    pub(super) fn id(&self) -> Pid {
        self.id
    }

    /// Lets the group live until `extra` after the lease's present end. False if it is too late.
    pub(super) async fn allow(&mut self, lease: &impl Lease, extra: Duration) -> bool {
        // In this order, a pause in between makes the deadline earlier and never later.
        let now = SystemClock.now();
        let remaining = lease.remaining();
        let Some(pipe) = self.watchdog.stdin.as_mut().filter(|_| !remaining.is_zero()) else {
            return false;
        };
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            return false;
        }
        let millis = u64::try_from((now + remaining + extra).as_millis()).unwrap_or(0);
        self.deadline = Some(Duration::from_millis(millis));
        // The command may have killed its own group's leader, and then only this process guards it.
        let _ = pipe.write_u64(millis).await;
        true
    }

    /// Whether the watchdog's deadline has passed, so that it has killed the group or is about to.
    pub(super) fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= SystemClock.now())
    }

    /// Resolves when the group has been stopped for using the terminal.
    pub(super) async fn wants_terminal(&mut self) {
        if let Some(reports) = &mut self.watchdog.stdout
            && reports.read_u8().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    /// Resolves when only the watchdog is left.
    pub(super) fn emptied(&self) -> impl Future<Output = ()> + use<> {
        super::members::none_but_leader(self.id)
    }

    pub(super) fn signal(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
        // A stopped process would not act on it.
        let _ = killpg(self.id, SIGCONT);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(SIGKILL);
    }
}

pub async fn watchdog() -> CommandResult {
    let group = getpid();
    if getpgrp() != group || std::io::stdin().is_terminal() {
        return Err(CommandError::new("this command is only for Lockstead's own use"));
    }
    let mut signals =
        Signals::catch(FORWARDED.into_iter().chain([SIGTSTP, SIGTTIN, SIGTTOU, SIGALRM])).await?;
    let mut deadlines = tokio::io::stdin();
    let mut reports = tokio::io::stdout();
    let mut report = async || reports.write_u8(0).await.and(reports.flush().await);
    report().await?;

    let guard = async {
        let mut deadline = deadlines.read_u64().await?;
        loop {
            tokio::select! {
                biased;
                later = deadlines.read_u64() => deadline = later?,
                () = SystemClock.sleep_until(Duration::from_millis(deadline)) => return std::io::Result::Ok(()),
            }
        }
    };
    let attend = async {
        loop {
            match signals.next().await {
                // Suspended, the command would keep the lock and leave the shell waiting.
                SIGTSTP => drop(killpg(group, SIGCONT)),
                SIGTTIN | SIGTTOU => drop(report().await),
                _ => {}
            }
        }
    };
    tokio::select! {
        _ = guard => {}
        () = attend => {}
    }
    Ok(killpg(group, SIGKILL).map_err(std::io::Error::from)?)
}
