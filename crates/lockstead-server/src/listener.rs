//! Accepting connections, with or without TLS, and draining them.

use std::{io, net::SocketAddr, os::fd::AsFd, sync::Arc, time::Duration};

use axum::{Router, extract::ConnectInfo};
use hyper::{server::conn::http1, service::Service};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use lockstead::{Error, Result, Store};
use rustls_pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};

use crate::{
    Limits, Tokens,
    app::{App, Shared},
    routes,
};

/// The most bytes in a request's line and headers.
const MAX_HEAD_BYTES: usize = 64 << 10;

/// Room for a fleet that reconnects at once.
const BACKLOG: u32 = 4096;

/// How long requests get to finish once the server is told to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

/// How connections are protected.
#[derive(Clone)]
pub enum Tls {
    /// They are not, which is allowed only on loopback.
    None,
    /// A proxy in front of the server does that.
    ByProxy,
    /// With this configuration; see [`Tls::from_pem`].
    Own(Arc<ServerConfig>),
}

impl Tls {
    /// TLS with a certificate chain and its private key.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .map_err(|_| Error::invalid("the certificate is not valid PEM"))?;
        // The parser's message could quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| Error::invalid("the key is not a private key in PEM"))?;
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|e| Error::invalid(format!("the certificate and key cannot be used: {e}")))?;
        Ok(Self::Own(config.into()))
    }
}

/// A server that has its address, and has yet to [run](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    app: App,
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
            Tls::Own(config) => Some(TlsAcceptor::from(config)),
            Tls::None if !address.ip().to_canonical().is_loopback() => {
                return Err(Error::invalid(format!(
                    "plain HTTP on {address} would show tokens to the network; pass --tls-cert and --tls-key, or --behind-tls-proxy"
                )));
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
        let (router, mut connections, mut stop) =
            (routes::router(&app), JoinSet::new(), std::pin::pin!(stop));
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

struct Connection {
    app: App,
    router: Router,
    peer: SocketAddr,
}

impl Connection {
    /// When the client closes the connection, its request is dropped, and so leaves any queue. hyper
    /// misses the close if bytes follow the request, so a second descriptor watches for it.
    async fn open(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        let watcher =
            stream.as_fd().try_clone_to_owned().and_then(|fd| TcpStream::from_std(fd.into()));
        let Ok(watcher) = watcher else {
            self.app.metrics.refused_connections.inc();
            return;
        };
        tokio::select! {
            biased;
            () = self.negotiate(stream, tls) => {}
            // Unlike `READABLE`, this wakes for the close and not for data.
            _ = watcher.ready(Interest::PRIORITY) => {}
        }
    }

    async fn negotiate(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        let patience = self.app.limits.client_timeout;
        let _ = stream.set_nodelay(true);
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(patience));
        let stream = Box::pin(stream);
        match tls {
            None => self.serve(stream).await,
            Some(tls) => match tokio::time::timeout(patience, tls.accept(stream)).await {
                Ok(Ok(stream)) => self.serve(stream).await,
                Ok(Err(error)) => {
                    tracing::info!(peer = %self.peer, %error, "a TLS handshake failed")
                }
                Err(_too_slow) => {}
            },
        }
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self { app, router, peer } = self;
        let router = TowerToHyperService::new(router);
        let service = hyper::service::service_fn(move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(ConnectInfo(peer));
            router.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(app.limits.client_timeout)
            .max_buf_size(MAX_HEAD_BYTES);
        let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
        let mut is_draining = app.is_draining.subscribe();
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = is_draining.wait_for(|is_draining| *is_draining) => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
