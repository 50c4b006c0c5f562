//! Real processes that start together.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use super::member::{CONNECTED, Orders, READY};

pub struct Timing {
    /// When the processes were told to start, in milliseconds of the clock that the server logs.
    pub signalled: i64,
    /// From then until the last was ready.
    pub seconds: f64,
}

/// Runs `size` processes from their launch to their exit. Blocks.
pub fn run(size: usize, orders: &Orders) -> Result<Timing> {
    let orders = serde_json::to_string(orders)?;
    let mut members = (0..size).map(|_| Member::launch()).collect::<Result<Vec<_>>>()?;
    members.iter_mut().try_for_each(|member| member.tell(&orders))?;
    members.iter_mut().try_for_each(|member| member.wait_until(CONNECTED))?;

    let signalled = bson::DateTime::now().timestamp_millis();
    let began = Instant::now();
    members.iter_mut().try_for_each(|member| member.tell("start"))?;
    members.iter_mut().try_for_each(|member| member.wait_until(READY))?;
    let seconds = began.elapsed().as_secs_f64();

    for member in &mut members {
        drop(member.child.stdin.take());
    }
    for member in &mut members {
        let status = member.child.wait()?;
        ensure!(status.success(), "a process failed to shut down: {status}");
    }
    Ok(Timing { signalled, seconds })
}

struct Member {
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl Member {
    fn launch() -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .arg("schema-member")
            .env_remove("LOCKSTEAD_ENV")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a process")?;
        let replies = BufReader::new(child.stdout.take().context("the process has no output")?);
        Ok(Self { child, replies })
    }

    fn tell(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("the process has no input")?;
        writeln!(input, "{line}").context("a process stopped listening")
    }

    fn wait_until(&mut self, state: &str) -> Result<()> {
        let mut reply = String::new();
        ensure!(self.replies.read_line(&mut reply)? > 0, "a process stopped before it was {state}");
        ensure!(reply.trim_end() == state, "a process said {reply:?} instead of {state:?}");
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
