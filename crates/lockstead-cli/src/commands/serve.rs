//! `lockstead serve`.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use futures_util::{FutureExt, future::FusedFuture};
use lockstead::{Error, ErrorKind, Result, Store, json, replica::Archiver};
use lockstead_server::{Limits, MIN_MEMORY_BYTES, Server, Tls, Tokens};
use tracing::Level;

use super::replica::archive;
use crate::{context::Context, error::CommandResult, open_files, output, supervise::Signals};

pub const OPERATOR_TOKEN: &str = "LOCKSTEAD_ADMIN_TOKEN";

const ARCHIVE_CHECK_LIMIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    after_help = "The operator's token is $LOCKSTEAD_ADMIN_TOKEN, and each service's is in the variable that \
    its `token_env` names. If there is none at all, the operator's is generated and printed once."
)]
pub struct Args {
    /// An IP address and a port
    #[arg(long, default_value = "127.0.0.1:7070", value_name = "ADDR")]
    listen: SocketAddr,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Allow plain HTTP beyond loopback, because a proxy in front does TLS
    #[arg(long, conflicts_with = "tls_cert")]
    behind_tls_proxy: bool,
    /// The most memory to take. A request that does not fit gets 429 or 413
    #[arg(long, default_value = "1GiB", value_parser = memory_limit, value_name = "SIZE")]
    max_memory: usize,
    /// The longest that a request waits, whatever it asks for
    #[arg(long, default_value = "5m", value_parser = up_to_a_day, value_name = "DURATION")]
    max_wait: Duration,
    /// The most requests that wait at once
    #[arg(long, default_value_t = Limits::default().waiters, value_name = "N")]
    max_waiters: usize,
    /// How long a client may take to send a request or read a reply, and may stay idle
    #[arg(long, default_value = "30s", value_parser = up_to_a_day, value_name = "DURATION")]
    client_timeout: Duration,
    /// Archive an embedded store to this folder or URL, as `replica archive` does
    #[arg(long, value_name = "DESTINATION")]
    archive: Option<String>,
    /// How far back a restore from that archive can go [default: as before, and 7d for a new archive]
    #[arg(long, requires = "archive", value_parser = archive::parse_keep, value_name = "DURATION")]
    keep: Option<Duration>,
    /// The least severe lines to log, as JSON; `debug` has one for every request
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    pub log: Level,
}

fn up_to_a_day(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
    humantime::parse_duration(text)
        .ok()
        .filter(|time| allowed.contains(time))
        .ok_or("write a duration from 1ms to 1d")
}

fn memory_limit(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
    let least = MIN_MEMORY_BYTES >> 20;
    bytes
        .filter(|bytes| *bytes >= MIN_MEMORY_BYTES)
        .ok_or(format!("write a size of at least {least}MiB"))
}

pub async fn read_file(path: &Path) -> Result<Vec<u8>> {
    tokio::fs::read(path).await.map_err(|e| Error::invalid(format!("{}: {e}", path.display())))
}

/// The configured tokens. A sidecar has only its own service's, so one that is not set is left out.
fn tokens(store: &Store) -> Result<Tokens> {
    let secret = |variable: &str| {
        std::env::var_os(variable).map(|token| token.to_string_lossy().into_owned())
    };
    let mut tokens = Tokens::default();
    if let Some(token) = secret(OPERATOR_TOKEN) {
        tokens = tokens.operator(&token).map_err(|e| e.context(OPERATOR_TOKEN))?;
    }
    for (service, variable) in
        store.manifest().into_iter().flat_map(|manifest| manifest.token_variables())
    {
        match variable.map(|variable| (variable, secret(variable))) {
            Some((variable, Some(token))) => {
                tokens = tokens.service(service.clone(), &token).map_err(|e| e.context(variable))?
            }
            Some((variable, None)) => {
                tracing::info!(%service, variable, "its token is not set, so it cannot call here")
            }
            None => {}
        }
    }
    Ok(tokens)
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let tls = match (&self.tls_cert, &self.tls_key) {
            (Some(chain), Some(key)) => {
                Tls::from_pem(&read_file(chain).await?, &read_file(key).await?)?
            }
            _ if self.behind_tls_proxy => Tls::ByProxy,
            _ => Tls::None,
        };
        let mut limits = Limits::default();
        limits.memory_bytes = self.max_memory;
        limits.max_wait = self.max_wait;
        limits.client_timeout = self.client_timeout;
        limits.waiters = self.max_waiters;
        limits.connections = self.max_waiters.saturating_mul(2).max(limits.connections);
        // The usual soft limit of 1,024 descriptors is fewer than the waiters that are allowed.
        open_files::raise_limit_to(u64::MAX);

        let configured = tokens(&context.store)?;
        let generated = configured.is_empty().then(Tokens::generate);
        let tokens =
            generated.iter().try_fold(configured, |tokens, token| tokens.operator(token))?;
        let archiver = self.archiver(&context.store).await?;
        let mut signals = Signals::listen().await?;
        let server = Server::bind(self.listen, tls, context.store.clone(), tokens, limits)?;
        let mut text = format!("Listening on {}", server.url());
        if let Some(token) = &generated {
            text += &format!("\nThe operator's token, for this run only: {token}");
        }
        output::either(context.is_json, json!({ "url": server.url(), "token": generated }), text)
            .await?;
        let serving = server.run(signals.stop());
        let Some(archiver) = archiver else {
            serving.await;
            return Ok(());
        };
        // The archiver outlasts the requests, and the requests outlast an archiver that fails.
        let mut serving = std::pin::pin!(serving.fuse());
        let archived = archiver.run(&mut serving).await;
        if !serving.is_terminated() {
            if let Err(error) = &archived {
                tracing::error!(%error, "archiving has stopped");
            }
            serving.await;
        }
        Ok(archived.map(drop)?)
    }

    /// The archiver, unless the archive refuses the store. An outage does not keep the server from starting.
    async fn archiver(&self, store: &Store) -> Result<Option<Archiver>> {
        let Some(destination) = &self.archive else { return Ok(None) };
        let archiver = archive::archiver(store, destination, self.keep).await?;
        match tokio::time::timeout(ARCHIVE_CHECK_LIMIT, archiver.check()).await {
            Ok(Err(error)) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Invalid) => {
                Err(error)
            }
            _ => Ok(Some(archiver)),
        }
    }
}
