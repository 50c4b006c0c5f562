//! Listening, with and without TLS.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header},
    serve::Listener,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer},
};

use super::{Shared, kv, management, query, state::Ports};

const MAX_REQUEST_BYTES: usize = 64 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// An HTTP request from a user who has logged in.
pub(super) struct Call {
    pub user: String,
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
}

pub(super) struct Listeners {
    /// Without and with TLS: key-value, and then management and query for each of two nodes.
    sockets: [[std::net::TcpListener; 5]; 2],
    tls: TlsAcceptor,
    /// The PEM certificate that signed the server's.
    pub authority: String,
}

impl Listeners {
    pub(super) fn bind() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "couchbase-sim");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let own = CertificateParams::new(["127.0.0.1".to_owned()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![own.der().clone()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )
            .unwrap();
        let sockets = [[(); 5]; 2]
            .map(|all| all.map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap()));
        Self { sockets, tls: Arc::new(config).into(), authority: authority.pem() }
    }

    pub(super) fn ports(&self) -> [Ports; 2] {
        self.sockets.each_ref().map(|sockets| {
            let [kv, first, second, query @ ..] =
                sockets.each_ref().map(|socket| socket.local_addr().unwrap().port());
            Ports { kv, management: [first, second], query }
        })
    }

    pub(super) fn serve(self, shared: &Arc<Shared>) {
        for (sockets, tls) in self.sockets.into_iter().zip([None, Some(self.tls)]) {
            let [mut data, http @ ..] = sockets.map(|socket| {
                socket.set_nonblocking(true).unwrap();
                Port(TcpListener::from_std(socket).unwrap(), tls.clone())
            });
            for (port, query_node) in http.into_iter().zip([None, None, Some(0), Some(1)]) {
                let shared = Arc::clone(shared);
                let router = Router::new().fallback(move |request: Request| async move {
                    let (status, body) = answer(&shared, query_node, request).await;
                    (
                        StatusCode::from_u16(status).unwrap(),
                        [(header::CONTENT_TYPE, "application/json")],
                        body.to_string(),
                    )
                });
                tokio::spawn(axum::serve(port, router).into_future());
            }
            let shared = Arc::clone(shared);
            tokio::spawn(async move {
                loop {
                    tokio::spawn(kv::serve(
                        Arc::clone(&shared),
                        data.accept().await.0,
                        data.1.is_some(),
                    ));
                }
            });
        }
    }
}

async fn answer(shared: &Shared, query_node: Option<usize>, request: Request) -> (u16, Value) {
    let (head, body) = request.into_parts();
    let login = || {
        let encoded =
            head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Basic ")?;
        let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        let (user, password) = login.split_once(':')?;
        (shared.cluster().users.get(user)?.password == password).then(|| user.to_owned())
    };
    let Some(user) = login() else { return (401, Value::Null) };
    let Ok(body) = axum::body::to_bytes(body, MAX_REQUEST_BYTES).await else {
        return (413, Value::Null);
    };
    let call = Call {
        user,
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        body: body.into(),
    };
    match query_node {
        Some(node) => query::answer(shared, node, &call).await,
        None => management::answer(&mut shared.cluster(), &call),
    }
}

struct Port(TcpListener, Option<TlsAcceptor>);

impl Listener for Port {
    type Io = Box<dyn Stream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, peer) = Listener::accept(&mut self.0).await;
            let _ = socket.set_nodelay(true);
            let Some(tls) = &self.1 else { return (Box::new(socket), peer) };
            if let Ok(stream) = tls.accept(socket).await {
                return (Box::new(stream), peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
