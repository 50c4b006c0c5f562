//! Telling a watch in another process that its topic has been notified.
//!
//! SQLite cannot signal another process. So a watch listens on an abstract Unix socket that is named
//! after the file and the topic, and a writer sends an empty datagram there. That is only a hint to
//! look at the journal. It reaches one watch of a topic, and only in the writer's network namespace.

use std::os::{
    linux::net::SocketAddrExt,
    unix::net::{SocketAddr, UnixDatagram},
};

use lockstead_core::Namespace;

use crate::pool::Pool;

/// There is none until the store exists.
fn address(pool: &Pool, namespace: &Namespace, topic: &str) -> Option<SocketAddr> {
    let (device, inode) = pool.file_id()?;
    let hash = blake3::hash(format!("{device} {inode} {namespace} {topic}").as_bytes());
    SocketAddr::from_abstract_name(format!("lockstead/{:.32}", hash.to_hex())).ok()
}

/// The sending end.
pub(crate) struct Waker(Option<UnixDatagram>);

impl Waker {
    pub(crate) fn new() -> Self {
        let socket = UnixDatagram::unbound().ok();
        Self(socket.filter(|socket| socket.set_nonblocking(true).is_ok()))
    }

    pub(crate) fn wake(&self, pool: &Pool, namespace: &Namespace, topic: &str) {
        if let (Some(socket), Some(address)) = (&self.0, address(pool, namespace, topic)) {
            // It fails if nobody listens, or if the listener has datagrams waiting already.
            let _ = socket.send_to_addr(&[], &address);
        }
    }
}

/// The listening end.
pub(crate) struct Listener(tokio::net::UnixDatagram);

impl Listener {
    /// `None` if another watch has the topic.
    pub(crate) fn bind(pool: &Pool, namespace: &Namespace, topic: &str) -> Option<Self> {
        let socket = UnixDatagram::bind_addr(&address(pool, namespace, topic)?).ok()?;
        socket.set_nonblocking(true).ok()?;
        tokio::net::UnixDatagram::from_std(socket).ok().map(Self)
    }

    pub(crate) async fn woken(&self) {
        if self.0.recv(&mut [0]).await.is_err() {
            std::future::pending().await
        }
    }
}
