//! Catching the signals that are passed on to a supervised command.

use std::task::Poll;

use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

use crate::failure::{Failure, Outcome};

pub(super) const FORWARDED: [Signal; 6] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

pub(super) fn asks_to_stop(signal: Signal) -> bool {
    !matches!(signal, SIGUSR1 | SIGUSR2)
}

/// The exit that a shell would report for a process that a signal killed.
pub fn killed_by(signal: Signal) -> Failure {
    Failure::silent(128 + signal as u8)
}

/// From when this is made, its signals no longer end the process.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn listen() -> Outcome<Self> {
        Self::catch(FORWARDED)
    }

    pub(super) fn catch(signals: impl IntoIterator<Item = Signal>) -> Outcome<Self> {
        let catch = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        signals.into_iter().map(catch).collect::<Outcome<_>>().map(Self)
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

    /// Waits for something, unless a signal asks this process to stop first.
    pub async fn interrupt<T>(&mut self, wait: impl Future<Output = T>) -> Outcome<T> {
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
