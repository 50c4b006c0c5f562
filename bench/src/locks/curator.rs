//! One ZooKeeper node, and the JVM that drives Curator against it.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lockstead_testkit::{
    harness::eventually,
    server::{Server, free_port},
};
use tempfile::TempDir;

use super::contest::{Shape, Tally};

/// Both JVMs compile their hot paths for this long, in each of the shapes below.
const WARM_UP: Duration = Duration::from_secs(15);
const WARM_UP_SHAPES: [Shape; 4] = [
    Shape { clients: 64, connections: 64, locks: 64 },
    Shape { clients: 64, connections: 1, locks: 64 },
    Shape { clients: 8, connections: 8, locks: 1 },
    Shape { clients: 1, connections: 1, locks: 1 },
];

pub struct Curator {
    driver: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    _zookeeper: Server,
    _folder: TempDir,
}

impl Curator {
    /// Starts and warms both JVMs. Blocks.
    pub fn start() -> Result<Self> {
        ensure!(std::env::var_os("CLASSPATH").is_some(), "CLASSPATH is not set; use bench/run");
        let folder = tempfile::tempdir()?;
        let port = free_port();
        let configuration = folder.path().join("zoo.cfg");
        let settings = [
            &format!("dataDir={}", folder.path().display()),
            &format!("clientPort={port}"),
            "clientPortAddress=127.0.0.1",
            "admin.enableServer=false",
            "maxClientCnxns=0",
        ];
        std::fs::write(&configuration, settings.join("\n"))?;
        let main = "org.apache.zookeeper.server.ZooKeeperServerMain";
        let log = folder.path().join("zookeeper.log");
        let zookeeper = Server::start("java", [main.as_ref(), configuration.as_os_str()], &log);
        eventually("ZooKeeper listens", || TcpStream::connect(("127.0.0.1", port)).ok());

        let mut driver = Command::new("java")
            .args(["CuratorDriver", &format!("127.0.0.1:{port}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let requests = driver.stdin.take().context("the driver has no input")?;
        let replies = BufReader::new(driver.stdout.take().context("the driver has no output")?);
        let mut curator =
            Self { driver, requests, replies, _zookeeper: zookeeper, _folder: folder };
        for shape in WARM_UP_SHAPES {
            curator.contest(shape, WARM_UP)?;
        }
        Ok(curator)
    }

    /// Blocks.
    pub fn contest(&mut self, shape: Shape, length: Duration) -> Result<Vec<Tally>> {
        let Shape { clients, connections, locks } = shape;
        writeln!(self.requests, "{clients} {connections} {locks} {}", length.as_millis())?;
        let mut reply = String::new();
        ensure!(self.replies.read_line(&mut reply)? > 0, "the Curator driver stopped");
        serde_json::from_str(&reply).with_context(|| format!("the Curator driver said {reply}"))
    }
}

impl Drop for Curator {
    fn drop(&mut self) {
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
