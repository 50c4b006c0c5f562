//! Catching the signals that are passed on to a supervised command.

use std::task::Poll;

use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

use crate::error::{CommandError, CommandResult};

pub(super) const FORWARDED: [Signal; 6] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

pub(super) fn asks_to_stop(signal: Signal) -> bool {
    !matches!(signal, SIGUSR1 | SIGUSR2 | SIGTSTP)
}

/// The exit that a shell would report for a process that a signal killed.
pub fn killed_by(signal: Signal) -> CommandError {
    if signal == SIGINT {
        CommandError::interrupted()
    } else {
        CommandError::silent(128 + signal as u8)
    }
}

/// From when this is made, its signals no longer end the process.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Ctrl-Z is caught too: suspended, this process could neither renew nor stop its command.
    pub async fn listen() -> CommandResult<Self> {
        Self::catch(FORWARDED.into_iter().chain([SIGTSTP])).await
    }

    /// Catches only the signals that ask a process to stop.
    pub async fn to_stop() -> CommandResult<Self> {
        Self::catch([SIGTERM, SIGINT, SIGHUP].into_iter()).await
    }

    /// A signal that is being ignored, as under `nohup`, stays so, for the command as well.
    pub(super) async fn catch(signals: impl Iterator<Item = Signal>) -> CommandResult<Self> {
        let status = tokio::fs::read_to_string("/proc/self/status").await.unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let is_heeded = |signal: &Signal| ignored.unwrap_or(0) >> (*signal as i32 - 1) & 1 == 0;
        let catch = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        signals.filter(is_heeded).map(catch).collect::<CommandResult<_>>().map(Self)
    }

    pub(super) async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let caught = self.0.iter_mut().find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Resolves when a signal asks this process to stop.
    pub async fn stop(&mut self) {
        let _ = self.interrupt(std::future::pending::<()>()).await;
    }

    /// Waits for something, unless a signal asks this process to stop first.
    pub async fn interrupt<T>(&mut self, wait: impl Future<Output = T>) -> CommandResult<T> {
        let mut wait = std::pin::pin!(wait);
        loop {
            tokio::select! {
                biased;
                signal = self.next() => {
                    if asks_to_stop(signal) {
                        return Err(killed_by(signal));
                    }
                }
                output = &mut wait => return Ok(output),
            }
        }
    }
}
