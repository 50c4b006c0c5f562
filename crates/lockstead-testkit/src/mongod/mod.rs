//! Real MongoDB servers on loopback.

mod cluster;
mod dump;

use std::{
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    sync::{Arc, OnceLock},
};

use bson::{Document, doc};
use mongodb::Client;
use tempfile::TempDir;

pub use self::cluster::{ReplicaSet, Routers};
use crate::{
    harness::{block_on, eventually},
    server::{Server, free_port},
};

/// Which programs on `PATH` to run, by what follows `mongod` and `mongos` in their names.
#[derive(Clone, Copy)]
pub struct Release(pub &'static str);

impl Release {
    /// Plain `mongod` and `mongos`.
    pub const USUAL: Self = Self("");

    /// The name of one of its programs.
    pub fn program(self, name: &str) -> String {
        format!("{name}{}", self.0)
    }
}

/// A running `mongod` with data of its own, or a `mongos`.
pub struct Mongod {
    port: u16,
    program: String,
    arguments: Vec<String>,
    server: Option<Server>,
    folder: TempDir,
}

/// A deployment that the first test to need it starts, and the last to hold it stops: a one-node
/// replica set, or with `LOCKSTEAD_TEST_SHARDED` set, two routers in front of two shards.
#[derive(Clone, Default)]
pub struct SharedMongod(Arc<OnceLock<Deployment>>);

#[allow(clippy::large_enum_variant, reason = "there is only one")]
enum Deployment {
    ReplicaSet(Mongod),
    Sharded { routers: Routers, _shards: [Mongod; 2] },
}

impl SharedMongod {
    /// Whether it has routers.
    pub fn is_sharded() -> bool {
        std::env::var_os("LOCKSTEAD_TEST_SHARDED").is_some()
    }

    /// The server, or the first router. Blocks while it starts.
    pub fn get(&self) -> &Mongod {
        &self.entries()[0]
    }

    /// The URL of the server, or of each router.
    pub fn urls(&self) -> Vec<String> {
        self.entries().iter().map(Mongod::url).collect()
    }

    fn entries(&self) -> &[Mongod] {
        match self.0.get_or_init(Self::start) {
            Deployment::ReplicaSet(mongod) => std::slice::from_ref(mongod),
            Deployment::Sharded { routers, .. } => &routers.routers,
        }
    }

    fn start() -> Deployment {
        if !Self::is_sharded() {
            return Deployment::ReplicaSet(Mongod::replica_set());
        }
        let names = ["shard0", "shard1"];
        // A router holds a notification until every shard has written, which an idle one does every
        // 10 s. Waiters would poll meanwhile, but a test's time stands still.
        let options = ["--shardsvr", "--setParameter", "periodicNoopIntervalSecs=1"];
        let shards = names.map(|name| Mongod::one_member(Release::USUAL, name, &options));
        let addresses = [0, 1].map(|n| format!("{}/{}", names[n], shards[n].address()));
        let routers = Routers::start(Release::USUAL, &addresses, &[free_port(), free_port()]);
        Deployment::Sharded { routers, _shards: shards }
    }
}

impl Mongod {
    /// A server that is not part of a replica set.
    pub fn standalone() -> Self {
        Self::start(Release::USUAL, &[])
    }

    /// The same, which takes only TLS. `identity` holds its certificate and its key.
    pub fn with_tls(identity: &Path, authority: &Path) -> Self {
        let options = [
            "--tlsMode=requireTLS",
            "--tlsAllowConnectionsWithoutCertificates",
            &format!("--tlsCertificateKeyFile={}", identity.display()),
            &format!("--tlsCAFile={}", authority.display()),
        ];
        Self::start(Release::USUAL, &options)
    }

    /// A one-node replica set.
    pub fn replica_set() -> Self {
        Self::one_member(Release::USUAL, "rs0", &[])
    }

    /// A one-node replica set that requires a login, and has one user, `root`.
    pub fn with_root_password(password: &str) -> Self {
        let key_file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&key_file, "onlyfortests").unwrap();
        std::fs::set_permissions(&key_file, std::fs::Permissions::from_mode(0o400)).unwrap();
        let options = ["--keyFile", key_file.path().to_str().unwrap()];
        let mongod = Self::one_member(Release::USUAL, "rs0", &options);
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

    fn one_member(release: Release, set: &str, options: &[&str]) -> Self {
        let server = Self::start(release, &[&["--replSet", set], options].concat());
        let config = doc! { "_id": set, "members": [{ "_id": 0, "host": server.address() }] };
        eventually("the set is initiated", || {
            server.command("admin", doc! { "replSetInitiate": &config }).ok()
        });
        eventually("it has a primary", || server.is("isWritablePrimary").then_some(()));
        server
    }

    fn start(release: Release, options: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let data = folder.path().display().to_string();
        let options = [&["--dbpath", &data, "--wiredTigerCacheSizeGB", "1"], options].concat();
        Self::launch(release.program("mongod"), folder, free_port(), &options)
    }

    fn launch(program: String, folder: TempDir, port: u16, options: &[&str]) -> Self {
        let common = format!(
            "--port {port} --bind_ip 127.0.0.1 --nounixsocket --setParameter enableTestCommands=1"
        );
        let arguments =
            common.split(' ').chain(options.iter().copied()).map(String::from).collect();
        let mut server = Self { port, program, arguments, server: None, folder };
        server.restart();
        server
    }

    /// Kills the server.
    pub fn kill(&mut self) {
        self.server = None;
    }

    /// Kills the server, and starts it again on the same data. Blocks until it listens.
    pub fn restart(&mut self) {
        self.kill();
        let log = self.folder.path().join("mongod.log");
        self.server = Some(Server::start(&self.program, &self.arguments, &log));
        eventually("mongod listens", || {
            std::net::TcpStream::connect(("127.0.0.1", self.port)).ok()
        });
    }

    /// Stops the server with SIGSTOP. Its connections stay open, and nothing answers.
    pub fn freeze(&self) {
        let status = self.command("admin", doc! { "serverStatus": 1 }).unwrap();
        let kill = format!("kill -STOP {}", status.get_i64("pid").unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Whether the server answers `hello` with this flag set.
    pub fn is(&self, role: &str) -> bool {
        let hello = self.command("admin", doc! { "hello": 1 });
        hello.is_ok_and(|hello| hello.get_bool(role).unwrap_or(false))
    }

    /// Runs a command, without logging in. Blocks.
    pub fn command(&self, database: &str, command: Document) -> mongodb::error::Result<Document> {
        self.command_as("", database, command)
    }

    /// The same with a login, which is written `user:password@`.
    pub fn command_as(
        &self,
        login: &str,
        database: &str,
        command: Document,
    ) -> mongodb::error::Result<Document> {
        let url = format!("mongodb://{login}{}/?directConnection=true", self.address());
        block_on(async {
            let client = Client::with_uri_str(url).await?;
            let reply = client.database(database).run_command(command).await;
            client.shutdown().await;
            reply
        })
    }
}
