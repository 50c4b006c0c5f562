//! Following a store through its server.

use std::{net::IpAddr, path::Path, time::Duration};

use lockstead::{
    Error, Result,
    replica::{Feed, Progress, Standing, Transport},
};
use reqwest::{Certificate, Client, RequestBuilder, Response, Url, redirect::Policy};
use tokio::io::AsyncWriteExt;

use crate::problem::Problem;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The next report makes up for one that is given up.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// A snapshot's first byte comes only when all of it has been made.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(3600);

/// Carries the journal of the store behind a `lockstead serve`.
pub struct HttpTransport {
    client: Client,
    base: String,
    token: String,
}

impl std::fmt::Debug for HttpTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpTransport").finish_non_exhaustive()
    }
}

/// With its causes, which say what went wrong.
fn unreachable(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let causes: Vec<_> = causes.map(ToString::to_string).collect();
    Error::unavailable(format!("cannot reach the source: {}", causes.join(": ")))
}

impl HttpTransport {
    /// Takes the server's URL and its operator's token, and optionally the PEM certificates to trust
    /// instead of the system's. It does no I/O but to read those.
    pub fn new(url: &str, token: &str, authorities: Option<&[u8]>) -> Result<Self> {
        let is_plain = |url: &Url| {
            url.username().is_empty() && url.password().is_none() && url.query().is_none()
        };
        let url = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()) && is_plain(url));
        let url = url.ok_or_else(|| {
            Error::invalid("a server's URL is http[s]://HOST:PORT, without a login or a query")
        })?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_loopback =
            host.parse().map_or(host == "localhost", |ip: IpAddr| ip.to_canonical().is_loopback());
        if url.scheme() == "http" && !is_loopback {
            return Err(Error::invalid(format!(
                "plain HTTP to {host} would show the operator's token to the network; use https"
            )));
        }
        // The token must go to this server and no other.
        let mut client = Client::builder()
            .redirect(Policy::none())
            .no_proxy()
            .connect_timeout(Duration::from_secs(5));
        if authorities.is_some() || url.scheme() == "http" {
            let trusted = Certificate::from_pem_bundle(authorities.unwrap_or_default());
            client = client.tls_certs_only(
                trusted
                    .map_err(|_| Error::invalid("the authority's certificate is not valid PEM"))?,
            );
        }
        let base = url.as_str().trim_end_matches('/').to_owned();
        let token = token.trim().to_owned();
        Ok(Self { client: client.build().map_err(unreachable)?, base, token })
    }

    fn url(&self, rest: &str) -> String {
        format!("{}/operator/journal{rest}", self.base)
    }

    async fn send(&self, request: RequestBuilder, limit: Duration) -> Result<Response> {
        let response = tokio::time::timeout(limit, request.bearer_auth(&self.token).send()).await;
        let response = response.map_err(|_| silent())?.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(match tokio::time::timeout(TIMEOUT, response.json::<Problem>()).await {
            Ok(Ok(problem)) => problem.into_error().context("the source"),
            _ => Error::unavailable(format!(
                "the source answered {status}, and not as Lockstead does"
            )),
        })
    }
}

fn silent() -> Error {
    Error::unavailable("the source did not answer in time")
}

async fn next_chunk(response: &mut Response) -> Result<Option<impl AsRef<[u8]> + use<>>> {
    tokio::time::timeout(TIMEOUT, response.chunk())
        .await
        .map_err(|_| silent())?
        .map_err(unreachable)
}

#[async_trait::async_trait]
impl Transport for HttpTransport {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        let request =
            self.client.get(self.url(&format!("?after={after}&wait_ms={}", wait.as_millis())));
        let mut response = self.send(request, wait + TIMEOUT).await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = next_chunk(&mut response).await? {
            bytes.extend_from_slice(chunk.as_ref());
        }
        // Damage on the way may not happen again.
        Feed::decode(&bytes).map_err(|error| Error::unavailable(error.to_string()))
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        let mut response =
            self.send(self.client.get(self.url("/snapshot")), SNAPSHOT_TIMEOUT).await?;
        let failed = |error| Error::unavailable(format!("{}: {error}", to.display()));
        let mut file = tokio::fs::File::create(to).await.map_err(failed)?;
        while let Some(chunk) = next_chunk(&mut response).await? {
            file.write_all(chunk.as_ref()).await.map_err(failed)?;
        }
        file.flush().await.map_err(failed)
    }

    async fn demote(&self, successor: u64) -> Result<Standing> {
        let request = self
            .client
            .post(self.url("/demote"))
            .json(&serde_json::json!({ "successor": successor }));
        self.send(request.timeout(TIMEOUT), TIMEOUT).await?.json().await.map_err(unreachable)
    }

    async fn report(&self, progress: Progress) -> Result<()> {
        let Progress { name, position, trouble, is_continuous, .. } = progress;
        let report = serde_json::json!({
            "name": name, "position": position, "trouble": trouble, "is_continuous": is_continuous,
        });
        self.send(self.client.post(self.url("/report")).json(&report), REPORT_TIMEOUT)
            .await
            .map(drop)
    }

    fn source(&self) -> Option<String> {
        Some(self.base.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_stays_on_loopback() {
        let is_allowed =
            |host| HttpTransport::new(&format!("http://{host}:7070"), "t", None).is_ok();
        assert_eq!(["127.0.0.1", "[::1]", "localhost"].map(is_allowed), [true; 3]);
        assert_eq!(["192.0.2.1", "[2001:db8::1]", "localhost.example"].map(is_allowed), [false; 3]);
    }
}
