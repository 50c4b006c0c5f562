//! Listening, with and without TLS.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    thread::JoinHandle,
};

use axum::{
    Router,
    extract::Request,
    http::{HeaderMap, StatusCode, header},
    serve::Listener,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    sync::oneshot,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivatePkcs8KeyDer},
};

use super::{
    Shared, kv, management,
    nodes::{Membership, Node, Ports},
    query,
};

const MAX_REQUEST_BYTES: usize = 64 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// An HTTP request.
pub(super) struct Call {
    /// The node that was asked.
    pub node: usize,
    /// Who has logged in. It is empty if the request names nobody.
    pub user: String,
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
}

/// The nodes' side of TLS, and the PEM certificate of the authority that signed theirs.
pub(super) fn certify(nodes: &[Node]) -> (TlsAcceptor, String) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "couchbase-sim");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = nodes.iter().map(|node| node.host.to_string()).chain(["localhost".to_owned()]);
    let own = CertificateParams::new(Vec::from_iter(names)).unwrap();
    let own = own.signed_by(&key, &authority).unwrap();
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![own.der().clone()],
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        )
        .unwrap();
    (Arc::new(config).into(), authority.pem())
}

fn bind(host: Ipv4Addr, port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    #[cfg(unix)]
    socket.set_reuseport(true)?;
    socket.bind((host, port).into())?;
    Ok(socket)
}

/// Sockets that are bound and never listen. They keep other programs off a stopped node's ports,
/// while connections to those are refused.
#[derive(Default)]
pub(super) struct Reservations(Vec<TcpSocket>);

impl Reservations {
    /// Ports without and with TLS that are free on every one of `hosts`.
    pub(super) fn ports(&mut self, hosts: &[Ipv4Addr]) -> [Ports; 2] {
        let mut port = || {
            let found = (0..100).find_map(|_| self.port(hosts).ok());
            found.unwrap_or_else(|| panic!("no port can be bound on all of {hosts:?}"))
        };
        [(); 2].map(|()| Ports { kv: port(), management: port(), query: port() })
    }

    fn port(&mut self, hosts: &[Ipv4Addr]) -> io::Result<u16> {
        let mut port = 0;
        for host in hosts {
            let socket = bind(*host, port)?;
            port = socket.local_addr()?.port();
            self.0.push(socket);
        }
        Ok(port)
    }
}

/// One node's services, on a thread of their own. Dropping it closes every connection.
pub(super) struct Server(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Server {
    pub(super) fn start(shared: &Arc<Shared>, node: usize) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        {
            // The ports listen by the time this returns.
            let _within = runtime.enter();
            listen(shared, node);
        }
        let (stop, stopped) = oneshot::channel();
        Self(Some((stop, std::thread::spawn(move || _ = runtime.block_on(stopped)))))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Service {
    Management,
    Query,
}

fn listen(shared: &Arc<Shared>, node: usize) {
    let Node { host, ports, has_data, membership, .. } = shared.cluster().nodes[node].clone();
    for (ports, tls) in ports.into_iter().zip([None, Some(&shared.tls)]) {
        let open = |port| Port(bind(host, port).unwrap().listen(1024).unwrap(), tls.cloned());
        serve_http(Arc::clone(shared), node, Service::Management, open(ports.management));
        if membership != Membership::Removed {
            serve_http(Arc::clone(shared), node, Service::Query, open(ports.query));
            if has_data {
                tokio::spawn(serve_data(Arc::clone(shared), node, open(ports.kv)));
            }
        }
    }
}

async fn serve_data(shared: Arc<Shared>, node: usize, mut port: Port) {
    loop {
        let (stream, _) = port.accept().await;
        tokio::spawn(kv::serve(Arc::clone(&shared), node, stream, port.1.is_some()));
    }
}

fn serve_http(shared: Arc<Shared>, node: usize, service: Service, port: Port) {
    let router = Router::new().fallback(move |request: Request| async move {
        let (status, body) = answer(&shared, node, service, request).await;
        let (kind, body) = match body {
            Value::String(text) => ("text/plain", text),
            json => ("application/json", json.to_string()),
        };
        (StatusCode::from_u16(status).unwrap(), [(header::CONTENT_TYPE, kind)], body)
    });
    tokio::spawn(axum::serve(port, router).into_future());
}

/// The user that a request names, or `None` if its password is wrong.
fn log_in(shared: &Shared, node: usize, headers: &HeaderMap) -> Option<String> {
    let Some(header) = headers.get(header::AUTHORIZATION) else { return Some(String::new()) };
    let login = BASE64_STANDARD.decode(header.to_str().ok()?.strip_prefix("Basic ")?).ok()?;
    let (user, password) = str::from_utf8(&login).ok()?.split_once(':')?;
    let cluster = shared.cluster();
    let is_reset = cluster.nodes[node].membership == Membership::Removed;
    (is_reset || cluster.users.get(user)?.password == password).then(|| user.to_owned())
}

/// A status and a body, which is sent as plain text if it is a string.
async fn answer(shared: &Shared, node: usize, service: Service, request: Request) -> (u16, Value) {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, MAX_REQUEST_BYTES).await else {
        return (413, Value::Null);
    };
    let path = head.uri.path().to_owned();
    // This one route is answered before any password is looked at.
    let is_open = path == "/pools/default/certificate";
    let Some(user) = log_in(shared, node, &head.headers).or(is_open.then(String::new)) else {
        return (401, Value::Null);
    };
    let call = Call { node, user, method: head.method.to_string(), path, body: body.into() };
    match service {
        Service::Query => query::answer(shared, &call).await,
        Service::Management => management::answer(&mut shared.cluster(), &call),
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

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
