//! One ZooKeeper node, one MongoDB server, and the JVM that drives Curator and the Java driver.

use std::{
    cell::RefCell,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lockstead::json;
use lockstead_testkit::{
    harness::eventually,
    mongod::Mongod,
    server::{Server, free_port},
};
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::{
    cases::{Names, Shape, Work},
    contest::{self, Tally},
    objects::{self, PlainObjects},
};
use crate::mongo;

/// Both JVMs compile their hot paths for this long, in each of the shapes below.
const WARM_UP: Duration = Duration::from_secs(12);
const WARM_UP_SHAPES: [Shape; 4] = [
    Shape { work: Work::Lock, tasks: 64, processes: 8, names: Names::Objects },
    Shape { work: Work::Write, tasks: 64, processes: 1, names: Names::Objects },
    Shape { work: Work::Lock, tasks: 8, processes: 8, names: Names::One },
    Shape { work: Work::Write, tasks: 64, processes: 8, names: Names::Objects },
];

pub struct Curator {
    driver: Child,
    pipes: RefCell<(ChildStdin, BufReader<ChildStdout>)>,
    /// For loading and checking the documents.
    client: mongodb::Client,
    _servers: (Server, Mongod),
    _folder: TempDir,
}

impl Curator {
    /// Starts the servers, and warms both JVMs.
    pub async fn start() -> Result<Self> {
        ensure!(std::env::var_os("CLASSPATH").is_some(), "CLASSPATH is not set; use bench/run");
        let folder = tempfile::tempdir()?;
        let port = free_port();
        let zookeeper = block_in_place(|| start_zookeeper(&folder, port))?;
        let mongod = mongo::start().await?;
        let client = mongo::bare_client(&mongod.url()).await?;

        let mut driver = Command::new("java")
            .args(["CuratorDriver", &format!("127.0.0.1:{port}"), &mongod.url()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let requests = driver.stdin.take().context("the driver has no input")?;
        let replies = BufReader::new(driver.stdout.take().context("the driver has no output")?);
        let pipes = RefCell::new((requests, replies));
        let curator =
            Self { driver, pipes, client, _servers: (zookeeper, mongod), _folder: folder };
        for shape in WARM_UP_SHAPES {
            curator.contest(shape, WARM_UP).await?;
        }
        Ok(curator)
    }

    /// One run, on documents of its own.
    pub async fn contest(&self, shape: Shape, length: Duration) -> Result<Vec<Tally>> {
        if shape.work == Work::Lock {
            return block_in_place(|| self.ask(shape, "none", length));
        }
        let objects = PlainObjects::load(&self.client).await?;
        let tallies = block_in_place(|| self.ask(shape, objects.name(), length))?;
        objects::check_counters(objects.total().await?, contest::cycles(&tallies))?;
        Ok(tallies)
    }

    fn ask(&self, shape: Shape, collection: &str, length: Duration) -> Result<Vec<Tally>> {
        let mut request = json!(shape);
        request["database"] = PlainObjects::DATABASE.into();
        request["collection"] = collection.into();
        request["prefix"] = objects::unique().into();
        request["milliseconds"] = u64::try_from(length.as_millis())?.into();
        let (requests, replies) = &mut *self.pipes.borrow_mut();
        writeln!(requests, "{request}")?;
        let mut reply = String::new();
        ensure!(replies.read_line(&mut reply)? > 0, "the Curator driver stopped");
        serde_json::from_str(&reply).with_context(|| format!("the Curator driver said {reply}"))
    }
}

fn start_zookeeper(folder: &TempDir, port: u16) -> Result<Server> {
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
    Ok(zookeeper)
}

impl Drop for Curator {
    fn drop(&mut self) {
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
