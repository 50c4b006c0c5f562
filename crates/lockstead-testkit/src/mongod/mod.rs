//! A real `mongod` on loopback.

mod dump;

use std::{
    os::unix::fs::PermissionsExt,
    sync::{Arc, OnceLock},
};

use bson::{Document, doc};
use mongodb::Client;
use tempfile::TempDir;

use crate::{
    harness::{block_on, eventually},
    server::{Server, free_port},
};

/// A running `mongod` with data of its own.
pub struct Mongod {
    port: u16,
    program: &'static str,
    arguments: Vec<String>,
    server: Option<Server>,
    folder: TempDir,
    /// For a `mongos`, the servers behind it.
    _backing: Vec<Self>,
}

/// A replica set that the first test to need it starts, and the last to hold it stops.
#[derive(Clone, Default)]
pub struct SharedMongod(Arc<OnceLock<Mongod>>);

impl SharedMongod {
    /// The server, or with `LOCKSTEAD_TEST_SHARDED` set, a `mongos`. Blocks while it starts.
    pub fn get(&self) -> &Mongod {
        let is_sharded = std::env::var_os("LOCKSTEAD_TEST_SHARDED").is_some();
        self.0.get_or_init(if is_sharded { Mongod::two_shards } else { Mongod::replica_set })
    }
}

impl Mongod {
    /// A server that is not part of a replica set.
    pub fn standalone() -> Self {
        Self::start(tempfile::tempdir().unwrap(), &[])
    }

    /// A one-node replica set.
    pub fn replica_set() -> Self {
        Self::start(tempfile::tempdir().unwrap(), &["--replSet", "rs0"]).initiated()
    }

    /// A replica set of three, whose first member is the primary.
    pub fn three_members() -> [Self; 3] {
        let members =
            [(); 3].map(|()| Self::start(tempfile::tempdir().unwrap(), &["--replSet", "rs0"]));
        Self::initiate(&members);
        members
    }

    /// A `mongos` in front of two shards and a configuration server, each of one node.
    fn two_shards() -> Self {
        let backing =
            [("config", "--configsvr"), ("shard0", "--shardsvr"), ("shard1", "--shardsvr")].map(
                |(name, role)| {
                    let server =
                        Self::start(tempfile::tempdir().unwrap(), &["--replSet", name, role]);
                    let config =
                        doc! { "_id": name, "members": [{ "_id": 0, "host": server.address() }] };
                    eventually("a shard starts", || {
                        server.command("admin", doc! { "replSetInitiate": &config }).ok()
                    });
                    (format!("{name}/{}", server.address()), server)
                },
            );
        let mut router =
            Self::launch("mongos", tempfile::tempdir().unwrap(), &["--configdb", &backing[0].0]);
        for (shard, _) in &backing[1..] {
            eventually("a shard joins", || {
                router.command("admin", doc! { "addShard": shard }).ok()
            });
        }
        router._backing = backing.into_iter().map(|(_, server)| server).collect();
        router
    }

    /// A one-node replica set that requires a login, and has one user, `root`.
    pub fn with_root_password(password: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let key_file = folder.path().join("key");
        std::fs::write(&key_file, "onlyfortests").unwrap();
        std::fs::set_permissions(&key_file, std::fs::Permissions::from_mode(0o400)).unwrap();
        let mongod =
            Self::start(folder, &["--replSet", "rs0", "--keyFile", key_file.to_str().unwrap()])
                .initiated();
        mongod
            .command("admin", doc! { "createUser": "root", "pwd": password, "roles": ["root"] })
            .unwrap();
        mongod
    }

    /// Its host and port.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Its URL, without credentials.
    pub fn url(&self) -> String {
        format!("mongodb://{}", self.address())
    }

    fn start(folder: TempDir, options: &[&str]) -> Self {
        let data = folder.path().display().to_string();
        Self::launch(
            "mongod",
            folder,
            &[&["--dbpath", &data, "--wiredTigerCacheSizeGB", "1"], options].concat(),
        )
    }

    fn launch(program: &'static str, folder: TempDir, options: &[&str]) -> Self {
        let port = free_port();
        let common = format!(
            "--port {port} --bind_ip 127.0.0.1 --nounixsocket --setParameter enableTestCommands=1"
        );
        let arguments =
            common.split(' ').chain(options.iter().copied()).map(String::from).collect();
        let mut server =
            Self { port, program, arguments, server: None, folder, _backing: Vec::new() };
        server.restart();
        server
    }

    /// Kills the server, and starts it again on the same data. Blocks until it listens.
    pub fn restart(&mut self) {
        self.server = None;
        let log = self.folder.path().join("mongod.log");
        self.server = Some(Server::start(self.program, &self.arguments, &log));
        eventually("mongod listens", || {
            std::net::TcpStream::connect(("127.0.0.1", self.port)).ok()
        });
    }

    fn initiated(self) -> Self {
        Self::initiate(std::slice::from_ref(&self));
        self
    }

    /// Starts with one member, which needs no election, and adds the rest one at a time.
    fn initiate(servers: &[Self]) {
        let hello = |server: &Self, role| {
            server.command("admin", doc! { "hello": 1 }).ok()?.get_bool(role).ok().filter(|is| *is)
        };
        let mut members = Vec::new();
        for (id, server) in (0..).zip(servers) {
            members.push(doc! { "_id": id, "host": server.address() });
            let config = doc! { "_id": "rs0", "version": 10 * id + 1, "members": &members, "settings": { "heartbeatIntervalMillis": 200 } };
            let (command, role) = if id == 0 {
                ("replSetInitiate", "isWritablePrimary")
            } else {
                ("replSetReconfig", "secondary")
            };
            eventually(command, || servers[0].command("admin", doc! { command: &config }).ok());
            eventually(role, || hello(server, role));
        }
        // A new member does not count towards a majority at first.
        eventually("every member votes", || {
            let status = servers[0].command("admin", doc! { "replSetGetStatus": 1 }).ok()?;
            (status.get_i32("votingMembersCount").ok()? as usize == servers.len()).then_some(())
        });
    }

    /// Runs a command, without logging in. Blocks.
    pub fn command(&self, database: &str, command: Document) -> mongodb::error::Result<Document> {
        block_on(async {
            let client =
                Client::with_uri_str(format!("{}/?directConnection=true", self.url())).await?;
            let reply = client.database(database).run_command(command).await;
            client.shutdown().await;
            reply
        })
    }
}
