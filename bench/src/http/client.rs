//! One kept-alive connection, and the processes that it talks to.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::{Request, body::Bytes, client::conn::http1};
use hyper_util::rt::TokioIo;
use lockstead::{Value, json};
use tokio::net::TcpStream;

pub const TOKEN: &str = "bench";

/// A server that has printed its address, and is killed when this is dropped.
pub struct Process {
    child: Child,
    address: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().context("no output")?).read_line(&mut line)?;
        let address = line.trim().rsplit("://").next().unwrap_or_default().to_owned();
        Ok(Self { child, address })
    }

    /// `lockstead serve` on a store.
    pub fn serve(store: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name("lockstead"));
        Self::start(
            command
                .args(["--store", store, "serve", "--listen", "127.0.0.1:0"])
                // Away from any manifest in the checkout.
                .current_dir(std::env::temp_dir())
                .env("LOCKSTEAD_ADMIN_TOKEN", TOKEN),
        )
    }

    pub fn resident_mb(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kib =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
        Ok(kib.context("no resident size")?.parse::<f64>()? * 1024.0 / 1e6)
    }

    pub async fn connect(&self) -> Result<Connection> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Connection(sender))
    }

    pub async fn connections(&self, count: usize) -> Result<Vec<Connection>> {
        futures_util::future::try_join_all((0..count).map(|_| self.connect())).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Connection(http1::SendRequest<String>);

impl Connection {
    /// The body of a reply that must be a success.
    pub async fn send(&mut self, method: &str, path: &str, body: String) -> Result<Bytes> {
        self.send_fenced(method, path, None, body).await
    }

    pub async fn send_fenced(
        &mut self,
        method: &str,
        path: &str,
        fence: Option<&str>,
        body: String,
    ) -> Result<Bytes> {
        let mut request = Request::builder().method(method).uri(path).header("host", "bench");
        if let Some(fence) = fence {
            request = request.header("lockstead-fence", fence);
        }
        self.0.ready().await?;
        let reply = self
            .0
            .send_request(request.header("authorization", format!("Bearer {TOKEN}")).body(body)?)
            .await?;
        let status = reply.status();
        let body = reply.collect().await?.to_bytes();
        ensure!(status.is_success(), "{status}: {}", String::from_utf8_lossy(&body));
        Ok(body)
    }

    /// Waits for a lock, and returns the grant.
    pub async fn acquire(&mut self, lock: &str) -> Result<Value> {
        let request = json!({ "wait_ms": 300_000, "lease_ms": 300_000 }).to_string();
        let grant = self.send("POST", &format!("/v1/bench/locks/{lock}/acquire"), request).await?;
        Ok(serde_json::from_slice(&grant)?)
    }

    pub async fn release(&mut self, lock: &str, grant: &Value) -> Result<()> {
        let held = json!({ "token": grant["token"] }).to_string();
        self.send("POST", &format!("/v1/bench/locks/{lock}/release"), held).await.map(drop)
    }

    pub async fn await_waiters(&mut self, lock: &str, count: usize) -> Result<()> {
        loop {
            let queue = self.send("GET", &format!("/v1/bench/locks/{lock}"), String::new()).await?;
            if serde_json::from_slice::<Value>(&queue)?["waiters"].as_array().map(Vec::len)
                == Some(count)
            {
                return Ok(());
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }
}
