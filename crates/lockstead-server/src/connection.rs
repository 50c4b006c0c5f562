//! One client's connection, from its handshake to its close.

use std::{net::SocketAddr, os::fd::AsFd};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest},
    net::TcpStream,
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

use crate::app::App;

/// The most bytes in a request's line and headers.
const MAX_HEAD_BYTES: usize = 64 << 10;

pub(crate) struct Connection {
    pub app: App,
    pub router: Router,
    pub peer: SocketAddr,
}

impl Connection {
    /// When the client closes the connection, its request is dropped, and so leaves any queue. hyper
    /// misses the close if bytes follow the request, so a second descriptor watches for it.
    pub(crate) async fn open(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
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
        let timeout = self.app.limits.client_timeout;
        let _ = stream.set_nodelay(true);
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(timeout));
        let stream = Box::pin(stream);
        match tls {
            None => self.serve(stream).await,
            Some(tls) => match tokio::time::timeout(timeout, tls.accept(stream)).await {
                Ok(Ok(stream)) => self.serve(stream).await,
                Ok(Err(error)) => {
                    tracing::info!(peer = %self.peer, %error, "a TLS handshake failed")
                }
                Err(_too_slow) => {}
            },
        }
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self { app, router, .. } = self;
        let service = TowerToHyperService::new(router);
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(app.limits.client_timeout)
            .max_header_size(MAX_HEAD_BYTES)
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
