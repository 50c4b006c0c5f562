//! A real `mongod` on loopback.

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
    arguments: Vec<String>,
    server: Option<Server>,
    folder: TempDir,
}

/// A replica set that the first test to need it starts, and the last to hold it stops.
#[derive(Clone, Default)]
pub struct SharedMongod(Arc<OnceLock<Mongod>>);

impl SharedMongod {
    /// The server. Blocks while it starts.
    pub fn get(&self) -> &Mongod {
        self.0.get_or_init(Mongod::replica_set)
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
        let port = free_port();
        let (port_text, data) = (port.to_string(), folder.path().to_str().unwrap());
        let common = [
            "--port",
            &port_text,
            "--bind_ip",
            "127.0.0.1",
            "--nounixsocket",
            "--dbpath",
            data,
            "--wiredTigerCacheSizeGB",
            "1",
            "--setParameter",
            "enableTestCommands=1",
        ];
        let arguments = common.iter().chain(options).map(ToString::to_string).collect();
        let mut mongod = Self { port, arguments, server: None, folder };
        mongod.restart();
        mongod
    }

    /// Kills the server, and starts it again on the same data. Blocks until it listens.
    pub fn restart(&mut self) {
        self.server = None;
        let log = self.folder.path().join("mongod.log");
        self.server = Some(Server::start("mongod", &self.arguments, &log));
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
