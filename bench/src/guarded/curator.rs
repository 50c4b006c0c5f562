//! One ZooKeeper node, one MongoDB server, and the JVM that drives Curator and the Java driver.

use std::{net::TcpStream, time::Duration};

use anyhow::{Result, ensure};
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
    jvm::Jvm,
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
    driver: Jvm,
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

        let driver = Jvm::start(&["CuratorDriver", &format!("127.0.0.1:{port}"), &mongod.url()])?;
        let curator = Self { driver, client, _servers: (zookeeper, mongod), _folder: folder };
        for shape in WARM_UP_SHAPES {
            curator.contest(shape, WARM_UP).await?;
        }
        Ok(curator)
    }

    /// One run, on documents of its own.
    pub async fn contest(&self, shape: Shape, length: Duration) -> Result<Vec<Tally>> {
        if shape.work == Work::Lock {
            return self.driver.contest(shape, "none", length);
        }
        let objects = PlainObjects::load(&self.client).await?;
        let tallies = self.driver.contest(shape, objects.name(), length)?;
        objects::check_counters(objects.total().await?, contest::cycles(&tallies))?;
        Ok(tallies)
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
