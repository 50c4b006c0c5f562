//! A supervised command that takes its input and gives its output through pipes, and is sent no
//! signal but for the end of its lease.

use std::{
    ffi::OsString,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::sys::signal::Signal;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::{Lease, Margins, spawn, watchdog::Group};
use crate::failure::Outcome;

/// A process that has left the group may keep the pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// How much of the end of standard error is kept.
const TAIL_BYTES: usize = 4096;

/// What a command that exited within its lease has left.
pub struct Output {
    pub status: ExitStatus,
    /// Its standard output, up to just past the limit.
    pub stdout: Vec<u8>,
    /// The end of its standard error, all of which has been passed on.
    pub stderr: Vec<u8>,
}

/// `None` if the lease ended first.
pub async fn run_piped(
    command: &[OsString],
    environment: &lockstead::Environment,
    lease: &impl Lease,
    input: &[u8],
    output_limit: usize,
) -> Outcome<Option<Output>> {
    let (mut group, mut margins) = (Group::start().await?, Margins::of(lease));
    if !group.allow(lease, margins.backstop).await {
        return Ok(None);
    }
    let mut child = spawn(command, environment, lease, &group, Stdio::piped)?;
    let (stdin, out, err) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let status = {
        let write = async {
            // The command need not read it.
            if let Some(mut stdin) = stdin {
                let _ = stdin.write_all(input).await;
            }
        };
        let read = async {
            if let Some(mut out) = out {
                let _ = (&mut out).take(output_limit as u64 + 1).read_to_end(&mut stdout).await;
                let _ = tokio::io::copy(&mut out, &mut tokio::io::sink()).await;
            }
        };
        let mut pipes = std::pin::pin!(futures_util::future::maybe_done(async {
            tokio::join!(write, read, pass_on(err, &mut stderr));
        }));
        let mut is_drained = false;
        let status = loop {
            tokio::select! {
                biased;
                () = lease.lost() => {
                    group.signal(Signal::SIGTERM);
                    let _ = tokio::time::timeout(margins.polite, child.wait()).await;
                    break None;
                }
                status = child.wait() => break Some(status?).filter(|_| !group.is_overdue()),
                _ = margins.refresh.tick() => drop(group.allow(lease, margins.backstop).await),
                () = &mut pipes, if !is_drained => is_drained = true,
            }
        };
        group.signal(Signal::SIGKILL);
        child.kill().await?;
        let _ = tokio::time::timeout(LAST_OUTPUT, pipes).await;
        status
    };
    Ok(status.map(|status| Output { status, stdout, stderr }))
}

async fn pass_on(from: Option<impl AsyncRead + Unpin>, tail: &mut Vec<u8>) {
    let (Some(mut from), mut chunk) = (from, vec![0; TAIL_BYTES]) else { return };
    let mut to = tokio::io::stderr();
    while let Ok(read @ 1..) = from.read(&mut chunk).await {
        tail.extend(&chunk[..read]);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        let _ = to.write_all(&chunk[..read]).await.and(to.flush().await);
    }
}
