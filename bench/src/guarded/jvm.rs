//! A JVM that runs contests on request; see `bench/java/Contest.java`.

use std::{
    cell::RefCell,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lockstead::json;
use tokio::task::block_in_place;

use super::{
    cases::Shape,
    contest::Tally,
    objects::{self, PlainObjects},
};

pub struct Jvm {
    process: Child,
    pipes: RefCell<(ChildStdin, BufReader<ChildStdout>)>,
}

impl Jvm {
    pub fn start(arguments: &[&str]) -> Result<Self> {
        ensure!(std::env::var_os("CLASSPATH").is_some(), "CLASSPATH is not set; use bench/run");
        let mut command = Command::new("java");
        let mut process =
            command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let requests = process.stdin.take().context("the JVM has no input")?;
        let replies = BufReader::new(process.stdout.take().context("the JVM has no output")?);
        Ok(Self { process, pipes: RefCell::new((requests, replies)) })
    }

    /// One run, on the documents of a collection.
    pub fn contest(&self, shape: Shape, collection: &str, length: Duration) -> Result<Vec<Tally>> {
        let mut request = json!(shape);
        request["database"] = PlainObjects::DATABASE.into();
        request["collection"] = collection.into();
        request["prefix"] = objects::unique().into();
        request["milliseconds"] = u64::try_from(length.as_millis())?.into();
        let (requests, replies) = &mut *self.pipes.borrow_mut();
        writeln!(requests, "{request}")?;
        let mut reply = String::new();
        ensure!(block_in_place(|| replies.read_line(&mut reply))? > 0, "the JVM stopped");
        serde_json::from_str(&reply).with_context(|| format!("the JVM said {reply}"))
    }

    pub fn resident_megabytes(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        let kibibytes: f64 = line.context("no RssAnon")?.trim_end_matches("kB").trim().parse()?;
        Ok(kibibytes / 1024.0)
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
