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
    _server: Server,
    _folder: TempDir,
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
        let log = folder.path().join("mongod.log");
        let server = Server::start("mongod", common.iter().chain(options), &log);
        eventually("mongod listens", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
        Self { port, _server: server, _folder: folder }
    }

    fn initiated(self) -> Self {
        let members = [doc! { "_id": 0, "host": self.address() }];
        self.command(
            "admin",
            doc! { "replSetInitiate": { "_id": "rs0", "members": members.to_vec() } },
        )
        .unwrap();
        eventually("mongod is primary", || {
            self.command("admin", doc! { "hello": 1 })
                .ok()?
                .get_bool("isWritablePrimary")
                .ok()
                .filter(|is| *is)
        });
        self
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
