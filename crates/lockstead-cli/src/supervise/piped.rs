//! A supervised command that takes its input and gives its output through pipes, and is sent no
//! signal but for the end of its lease.

use std::process::{ExitStatus, Stdio};

use futures_util::future::{FusedFuture, FutureExt};
use lockstead::Environment;
use nix::sys::signal::Signal;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Child,
};

use super::{Job, Lease, Margins, spawn, stop_politely, watchdog::Group};
use crate::error::{CommandError, CommandResult};

/// Three pipes to the command, two to its watchdog, a handle on each process, and one to look for
/// what it has left running.
pub const DESCRIPTORS_PER_COMMAND: u64 = 8;

/// What is in the pipes when the command exits has yet to be read, whatever `--drain` says.
const MIN_DRAIN: std::time::Duration = std::time::Duration::from_millis(500);

/// How much of the end of standard error is kept.
const TAIL_BYTES: usize = 4096;

/// What a command that exited within its lease has left.
pub struct Output {
    pub status: ExitStatus,
    /// Its standard output, up to just past the limit.
    pub stdout: Vec<u8>,
    /// Whether every process closed standard output by itself. If not, more may have been on its way.
    pub is_whole: bool,
    /// The end of its standard error, all of which has been passed on.
    pub stderr: Vec<u8>,
}

/// A command that has been started.
pub struct Piped {
    group: Group,
    child: Child,
    margins: Margins,
}

impl Piped {
    /// After a failure, nothing of the command has run.
    pub async fn start(
        job: &Job,
        environment: &Environment,
        lease: &impl Lease,
    ) -> CommandResult<Self> {
        let mut group = Group::start().await?;
        let margins = Margins::of(lease);
        if !group.allow(lease, margins.backstop).await {
            return Err(CommandError::new("the lease ran out before the command could start"));
        }
        let child = spawn(&job.command, environment, lease, &group, Stdio::piped)?;
        Ok(Self { group, child, margins })
    }

    /// Gives it its input and waits for it. `None` if the lease ended first.
    pub async fn finish(
        self,
        job: &Job,
        lease: &impl Lease,
        input: &[u8],
        output_limit: usize,
    ) -> CommandResult<Option<Output>> {
        let Self { mut group, mut child, mut margins } = self;
        let stdin = child.stdin.take();
        let out = child.stdout.take();
        let err = child.stderr.take();
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let (status, is_whole) = {
            let mut write = std::pin::pin!(give(stdin, input).fuse());
            let mut read = std::pin::pin!(keep(out, output_limit, &mut stdout).fuse());
            let mut relay = std::pin::pin!(pass_on(err, &mut stderr).fuse());
            let mut emptied = std::pin::pin!(group.emptied().fuse());
            let mut drain_ends =
                std::pin::pin!(async { tokio::time::sleep(job.drain.max(MIN_DRAIN)).await });
            let mut exited = None;
            while !(emptied.is_terminated() && read.is_terminated() && relay.is_terminated()) {
                tokio::select! {
                    biased;
                    () = lease.lost() => {
                        stop_politely(&group, &mut child, margins.polite).await;
                        return Ok(None);
                    }
                    status = child.wait(), if exited.is_none() => exited = Some(status?),
                    _ = margins.refresh.tick() => drop(group.allow(lease, margins.backstop).await),
                    () = &mut write => {}
                    () = &mut read => {}
                    () = &mut relay => {}
                    () = &mut emptied, if exited.is_some() => {}
                    () = &mut drain_ends, if exited.is_some() => break,
                }
            }
            (exited.filter(|_| !group.is_overdue()), read.is_terminated())
        };
        group.signal(Signal::SIGKILL);
        Ok(status.map(|status| Output { status, stdout, is_whole, stderr }))
    }
}

/// The command need not read it.
async fn give(to: Option<impl tokio::io::AsyncWrite + Unpin>, input: &[u8]) {
    if let Some(mut to) = to {
        let _ = to.write_all(input).await;
    }
}

async fn keep(from: Option<impl AsyncRead + Unpin>, limit: usize, kept: &mut Vec<u8>) {
    if let Some(mut from) = from {
        let _ = (&mut from).take(limit as u64 + 1).read_to_end(kept).await;
        let _ = tokio::io::copy(&mut from, &mut tokio::io::sink()).await;
    }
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
