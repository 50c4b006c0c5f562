//! A real S3 server on loopback: SeaweedFS, in one process.

use std::{fs, process::Command};

use serde_json::json;
use tempfile::TempDir;

use crate::{
    harness::eventually,
    server::{Server, free_port},
};

/// The programs that it needs on `PATH`.
pub const NEEDS: &[&str] = &["weed", "curl"];

/// The one bucket that it has.
pub const BUCKET: &str = "archives";
/// The id of its one user's key.
pub const KEY_ID: &str = "test-key-id";
/// That key's secret.
pub const SECRET: &str = "test-secret";

/// Each of these has a port for HTTP and one for gRPC.
const PARTS: [&str; 4] = ["master", "volume", "filer", "s3"];

/// A server, whose data outlives a kill.
pub struct S3Server {
    process: Option<Server>,
    ports: [[u16; 2]; 4],
    folder: TempDir,
}

impl S3Server {
    /// Starts one with an empty [`BUCKET`].
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let credentials = [json!({ "accessKey": KEY_ID, "secretKey": SECRET })];
        let user = json!({ "name": "test", "credentials": credentials, "actions": ["Admin"] });
        fs::write(folder.path().join("s3.json"), json!({ "identities": [user] }).to_string())
            .unwrap();
        let ports = PARTS.map(|_| [free_port(), free_port()]);
        let mut server = Self { process: None, ports, folder };
        server.spawn();
        eventually("the S3 server makes a bucket", || server.request("PUT", "", b""));
        server.await_writable();
        server
    }

    fn spawn(&mut self) {
        let folder = self.folder.path().display();
        let mut arguments = vec![format!("-dir={folder}"), format!("-s3.config={folder}/s3.json")];
        let fixed = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 \
            -s3.port.iceberg=0 -master.volumeSizeLimitMB=256 -volume.max=64 -volume.minFreeSpace=0";
        arguments.extend(fixed.split_whitespace().map(str::to_owned));
        for (part, [http, grpc]) in PARTS.iter().zip(self.ports) {
            arguments.extend([format!("-{part}.port={http}"), format!("-{part}.port.grpc={grpc}")]);
        }
        arguments.insert(0, "server".into());
        self.process = Some(Server::start("weed", arguments, &self.folder.path().join("log")));
    }

    fn await_writable(&self) {
        eventually("the S3 server takes a write", || self.request("PUT", "probe", b"probe"));
    }

    /// Kills it.
    pub fn kill(&mut self) {
        self.process = None;
        // It makes these whatever it is told, and only an orderly stop removes them.
        for (part, [http, grpc]) in PARTS.iter().zip(self.ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-{http}.sock"));
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{grpc}.sock"));
        }
    }

    /// Starts it again after a kill, and waits until it works.
    pub fn restart(&mut self) {
        self.spawn();
        self.await_writable();
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.ports[3][0])
    }

    /// The variables that lead a client to it, as `NAME=value` with spaces between.
    pub fn variables(&self) -> String {
        format!(
            "AWS_ENDPOINT_URL={} AWS_ALLOW_HTTP=true AWS_ACCESS_KEY_ID={KEY_ID} AWS_SECRET_ACCESS_KEY={SECRET}",
            self.endpoint()
        )
    }

    /// Sends a request for a path in the bucket with another client than ours, and returns the
    /// reply's body if it succeeded.
    pub fn request(&self, method: &str, path: &str, body: &[u8]) -> Option<Vec<u8>> {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            "--max-time",
            "10",
            "--request",
            method,
        ]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &format!("{KEY_ID}:{SECRET}")]);
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        if method == "PUT" {
            let file = self.folder.path().join("body");
            fs::write(&file, body).unwrap();
            curl.args(["--header", "content-type: application/octet-stream", "--data-binary"]);
            curl.arg(format!("@{}", file.display()));
        }
        let output = curl.arg(format!("{}/{BUCKET}/{path}", self.endpoint())).output().unwrap();
        output.status.success().then_some(output.stdout)
    }

    /// The names of the bucket's first thousand objects.
    pub fn names(&self) -> Vec<String> {
        let listing = String::from_utf8(self.request("GET", "?list-type=2", b"").unwrap()).unwrap();
        let keys = listing.split("<Key>").skip(1).filter_map(|rest| rest.split_once("</Key>"));
        keys.map(|(key, _)| key.to_owned()).collect()
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.kill();
    }
}
