//! A real `kube-apiserver` on etcd, on loopback.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    harness::{block_on, eventually},
    server::{Server, free_port},
};

/// The programs that a [`KubeApiServer`] needs on `PATH`.
pub const NEEDS: &[&str] = &["etcd", "kube-apiserver"];

/// A user who may do anything.
pub const ADMIN: &str = "admin";

/// A user who may do only what [`KubeApiServer::namespace`] grants.
pub const CANDIDATE: &str = "candidate";

/// The verbs that the manual tells users to grant.
pub const VERBS: &[&str] = &["get", "create", "update", "watch"];

/// A running API server with data of its own, and no nodes.
pub struct KubeApiServer {
    arguments: Vec<String>,
    server: Option<Server>,
    _etcd: Server,
    folder: TempDir,
}

/// An API server that the first test to need it starts, and the last to hold it stops.
#[derive(Clone, Default)]
pub struct SharedKubeApiServer(Arc<OnceLock<KubeApiServer>>);

impl SharedKubeApiServer {
    /// The server. Blocks while it starts.
    pub fn get(&self) -> &KubeApiServer {
        self.0.get_or_init(KubeApiServer::start)
    }
}

impl KubeApiServer {
    /// Starts one, and blocks until it is ready.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let (etcd, etcd_url) = start_etcd(folder.path());
        write_users(folder.path(), port);
        let root = folder.path().display();
        let arguments = vec![
            format!("--etcd-servers={etcd_url}"),
            "--bind-address=127.0.0.1".into(),
            "--advertise-address=127.0.0.1".into(),
            format!("--secure-port={port}"),
            "--endpoint-reconciler-type=none".into(),
            "--service-cluster-ip-range=10.0.0.0/24".into(),
            "--authorization-mode=RBAC".into(),
            format!("--token-auth-file={root}/tokens.csv"),
            format!("--cert-dir={root}"),
            // It insists on a signing key, and has made this one by the time that it looks.
            format!("--service-account-key-file={root}/apiserver.key"),
            format!("--service-account-signing-key-file={root}/apiserver.key"),
            format!("--service-account-issuer=https://127.0.0.1:{port}"),
        ];
        let mut server = Self { arguments, server: None, _etcd: etcd, folder };
        server.resume();
        eventually("kube-apiserver is ready", || {
            block_on(async {
                let request = http::Request::get("/readyz").body(Vec::new()).unwrap();
                server.try_client(ADMIN).await?.request_text(request).await.ok()
            })
        });
        server
    }

    /// Kills the API server, and keeps its data.
    pub fn stop(&mut self) {
        self.server = None;
    }

    /// Starts it again on the same port, without waiting for it.
    pub fn resume(&mut self) {
        let log = self.folder.path().join("kube-apiserver.log");
        self.server = Some(Server::start("kube-apiserver", &self.arguments, &log));
    }

    /// A file for `KUBECONFIG` that logs in as [`ADMIN`] or [`CANDIDATE`].
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.folder.path().join(user)
    }

    /// A client that is logged in as `user`.
    pub async fn client(&self, user: &str) -> Client {
        self.try_client(user).await.unwrap()
    }

    /// Fails until the server has written its certificate.
    async fn try_client(&self, user: &str) -> Option<Client> {
        let file = Kubeconfig::read_from(self.kubeconfig(user)).unwrap();
        let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await.ok()?;
        config.default_retry = false;
        config.proxy_url = None;
        Client::try_from(config).ok()
    }

    /// Creates an object from YAML, refusing any field that the server does not know.
    pub async fn create(&self, path: &str, yaml: &str) -> Result<(), String> {
        let request = http::Request::post(format!("{path}?fieldValidation=Strict"));
        let request = request.header("content-type", "application/yaml").body(yaml.into()).unwrap();
        self.client(ADMIN).await.request_text(request).await.map(drop).map_err(|e| e.to_string())
    }

    /// Makes a namespace in which [`CANDIDATE`] may use `verbs` on Leases, and returns its name.
    pub async fn namespace(&self, verbs: &[&str]) -> String {
        let admin = self.client(ADMIN).await;
        let name = format!("test-{:x}", rand::random::<u64>());
        let post = async |path: &str, body: Value| {
            let request = http::Request::post(path).header("content-type", "application/json");
            admin.request::<Value>(request.body(body.to_string().into()).unwrap()).await.unwrap()
        };
        let metadata = json!({ "name": name });
        let group = "coordination.k8s.io";
        let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{name}");
        post("/api/v1/namespaces", json!({ "metadata": metadata })).await;
        let rule = json!({ "apiGroups": [group], "resources": ["leases"], "verbs": verbs });
        post(&format!("{rbac}/roles"), json!({ "metadata": metadata, "rules": [rule] })).await;
        let binding = json!({
            "metadata": metadata,
            "roleRef": { "kind": "Role", "name": name },
            "subjects": [{ "kind": "User", "name": CANDIDATE }],
        });
        post(&format!("{rbac}/rolebindings"), binding).await;

        // The authorizer learns of a role a moment after it is stored.
        let access =
            json!({ "namespace": name, "group": group, "resource": "leases", "verb": verbs[0] });
        let review = json!({ "spec": { "user": CANDIDATE, "resourceAttributes": access } });
        let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        while post(reviews, review.clone()).await["status"]["allowed"] != true {}
        name
    }
}

fn start_etcd(folder: &Path) -> (Server, String) {
    let ports = [free_port(), free_port()];
    let [client, peer] = ports.map(|port| format!("http://127.0.0.1:{port}"));
    let arguments = [
        format!("--data-dir={}/etcd", folder.display()),
        format!("--listen-client-urls={client}"),
        format!("--advertise-client-urls={client}"),
        format!("--listen-peer-urls={peer}"),
        format!("--initial-advertise-peer-urls={peer}"),
        format!("--initial-cluster=default={peer}"),
        // Its data ends with the test, and a slow disk would cost leaders their terms.
        "--unsafe-no-fsync".into(),
    ];
    let etcd = Server::start("etcd", arguments, &folder.join("etcd.log"));
    eventually("etcd listens", || std::net::TcpStream::connect(("127.0.0.1", ports[0])).ok());
    (etcd, client)
}

/// Writes the server's list of tokens, and a kubeconfig for each user.
fn write_users(folder: &Path, port: u16) {
    let mut tokens = String::new();
    for (user, group) in [(ADMIN, "system:masters"), (CANDIDATE, "candidates")] {
        let token = format!("{:032x}", rand::random::<u128>());
        tokens += &format!("{token},{user},{user},{group}\n");
        let cluster = json!({
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority": folder.join("apiserver.crt"),
        });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": user, "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": user } }],
            "current-context": "test",
        });
        std::fs::write(folder.join(user), kubeconfig.to_string()).unwrap();
    }
    std::fs::write(folder.join("tokens.csv"), tokens).unwrap();
}
