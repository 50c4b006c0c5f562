//! The watchdog: a second `lockstead` process that leads the command's group, and kills that group
//! when its supervisor dies or stops sending it later deadlines.

use std::{process::Stdio, time::Duration};

use lockstead::{Clock, SystemClock};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, getpgrp, getpid},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

use super::signals::{FORWARDED, Signals};
use crate::failure::{Failure, Outcome};

pub const WATCHDOG_COMMAND: &str = "internal-watchdog";

/// A process group with a watchdog in it. Dropping this kills the group.
pub(super) struct Group {
    id: Pid,
    /// Not reaped before the last signal, so that the group's id cannot have been reused.
    watchdog: Child,
}

impl Group {
    pub(super) async fn start() -> Outcome<Self> {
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
        let failed = || Failure::new("the watchdog process did not start");
        watchdog.stdout.take().ok_or_else(failed)?.read_u8().await.map_err(|_| failed())?;
        Ok(Self { id: Pid::from_raw(watchdog.id().ok_or_else(failed)?.cast_signed()), watchdog })
    }

    pub(super) fn id(&self) -> Pid {
        self.id
    }

    /// Lets the group live for `remaining` and then `extra`. False if nothing remains.
    pub(super) async fn allow(&mut self, remaining: Duration, extra: Duration) -> bool {
        if let Some(pipe) = self.watchdog.stdin.as_mut().filter(|_| !remaining.is_zero()) {
            // The command may have killed its own group's leader, and then only this process guards it.
            let _ =
                pipe.write_u64(u64::try_from((remaining + extra).as_millis()).unwrap_or(0)).await;
        }
        !remaining.is_zero()
    }

    pub(super) fn signal(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
        // A stopped process would not act on it.
        let _ = killpg(self.id, Signal::SIGCONT);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

pub async fn watchdog() -> Outcome {
    let group = getpid();
    if getpgrp() != group || std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        return Err(Failure::new("this command is only for Lockstead's own use"));
    }
    let mut signals = Signals::catch(FORWARDED.into_iter().chain([
        Signal::SIGTSTP,
        Signal::SIGTTIN,
        Signal::SIGTTOU,
        Signal::SIGALRM,
    ]))?;
    let (mut supervisor, mut ready) = (tokio::io::stdin(), tokio::io::stdout());
    ready.write_u8(0).await?;
    ready.flush().await?;

    let guard = async {
        let mut allowed = supervisor.read_u64().await?;
        loop {
            let deadline = SystemClock.now() + Duration::from_millis(allowed);
            tokio::select! {
                biased;
                () = SystemClock.sleep_until(deadline) => return std::io::Result::Ok(()),
                later = supervisor.read_u64() => allowed = later?,
            }
        }
    };
    // Suspended at the terminal, the command would keep the lock and leave the shell waiting.
    let resume = async {
        loop {
            if signals.next().await == Signal::SIGTSTP {
                let _ = killpg(group, Signal::SIGCONT);
            }
        }
    };
    tokio::select! {
        _ = guard => {}
        () = resume => {}
    }
    Ok(killpg(group, Signal::SIGKILL).map_err(std::io::Error::from)?)
}
