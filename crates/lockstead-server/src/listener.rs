//! Accepting connections, with or without TLS, and draining them.

use std::{io, net::SocketAddr, time::Duration};

use lockstead::{Error, Result, Store};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Limits, Tls, Tokens,
    app::{App, Shared},
    connection::Connection,
    routes,
};

/// Room for a fleet that reconnects at once.
const BACKLOG: u32 = 4096;

/// How long requests get to finish once the server is told to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

/// A server that has its address, and has yet to [run](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    app: App,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

impl Server {
    /// Takes an address. Plain HTTP beyond loopback is refused, since it would show every token.
    pub fn bind(
        address: SocketAddr,
        tls: Tls,
        store: Store,
        tokens: Tokens,
        limits: Limits,
    ) -> Result<Self> {
        let tls = match tls {
            Tls::Own(certificate) => Some(certificate.0),
            Tls::None if !address.ip().to_canonical().is_loopback() => {
                let fault = format!("plain HTTP on {address} would show tokens to the network");
                return Err(Error::invalid(fault).with_remedy(lockstead::Remedy::UseTls));
            }
            Tls::None | Tls::ByProxy => None,
        };
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            io::Result::Ok((socket.local_addr()?, socket.listen(BACKLOG)?))
        };
        let (address, listener) =
            listen().map_err(|e| Error::unavailable(format!("cannot listen on {address}: {e}")))?;
        Ok(Self { listener, address, tls, app: Shared::new(store, tokens, limits) })
    }

    /// Where it listens.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// Serves until `stop` resolves. Then it takes no more connections, tells the requests that wait to
    /// try again, and lets the others finish. Locks that clients hold stay held.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { listener, tls, app, .. } = self;
        // Asking sets the manager to work.
        app.served().iter().for_each(|service| drop(service.readiness()));
        let router = routes::router(&app);
        let mut connections = JoinSet::new();
        let mut stop = std::pin::pin!(stop);
        loop {
            tokio::select! {
                biased;
                () = &mut stop => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, peer)) if connections.len() < app.limits.connections => {
                        let connection = Connection { app: App::clone(&app), router: router.clone(), peer };
                        connections.spawn(connection.open(stream, tls.clone()));
                    }
                    Ok(_) => _ = app.metrics.refused_connections.inc(),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        // Usually for want of descriptors, which only time brings back.
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
        drop(listener);
        app.is_draining.send_replace(true);
        tracing::info!(connections = connections.len(), "draining");
        let _ = tokio::time::timeout(DRAIN_LIMIT, async {
            while connections.join_next().await.is_some() {}
        })
        .await;
    }
}
