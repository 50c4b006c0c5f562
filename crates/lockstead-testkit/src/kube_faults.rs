//! Faults between a Kubernetes client and a real API server.

use std::sync::Arc;

use http::{Method, Request, Response};
use kube::{Client, client::Body};
use tokio::sync::watch;

/// What happens to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It never arrives, and nothing comes back.
    Hang,
    /// It never arrives, and is answered with this status.
    Refuse(u16),
    /// It is carried out, and then the connection breaks.
    LoseReply,
    /// It is carried out, and the reply waits until the faults change.
    DelayReply,
}

/// The fault for each kind of request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// For a get.
    pub read: Option<Fault>,
    /// For a create or an update.
    pub write: Option<Fault>,
    /// For the start of a watch.
    pub watch: Option<Fault>,
}

/// The network of one or more clients.
#[derive(Clone, Default)]
pub struct Link {
    faults: watch::Sender<Faults>,
    in_flight: crate::faults::Activity,
}

impl Link {
    /// Another link, with faults of its own, that [settles](Self::settle) together with this one.
    pub fn sibling(&self) -> Self {
        Self { faults: watch::Sender::default(), in_flight: self.in_flight.clone() }
    }

    /// Replaces the faults.
    pub fn set(&self, faults: Faults) {
        self.faults.send_replace(faults);
    }

    /// Makes `fault` happen to every write, and nothing to other requests.
    pub fn fail_writes(&self, fault: Fault) {
        self.set(Faults { write: Some(fault), ..Faults::default() });
    }

    /// Ends all faults.
    pub fn heal(&self) {
        self.set(Faults::default());
    }

    /// Waits until the server has answered every request, and the answers have led to no more. A
    /// watch's events may still be on their way. It needs a single-threaded runtime.
    pub async fn settle(&self) {
        self.in_flight.settle().await;
    }

    /// A client that reaches the server as `client` does, but over this link.
    pub fn carry(&self, client: Client) -> Client {
        let shared = Arc::new((self.clone(), client));
        let service = tower::service_fn(move |request| {
            let shared = Arc::clone(&shared);
            async move { shared.0.send(&shared.1, request).await }
        });
        Client::new(service, "default")
    }

    async fn send(&self, client: &Client, request: Request<Body>) -> kube::Result<Response<Body>> {
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
        let mut changes = self.faults.subscribe();
        let Faults { read, write, watch } = *changes.borrow();
        let fault = match *request.method() {
            Method::GET if is_watch => watch,
            Method::GET => read,
            _ => write,
        };
        match fault {
            Some(Fault::Hang) => return std::future::pending().await,
            Some(Fault::Refuse(code)) => {
                let body = serde_json::json!({ "code": code, "message": "injected" }).to_string();
                return Ok(Response::builder()
                    .status(code)
                    .body(body.into_bytes().into())
                    .unwrap());
            }
            _ => {}
        }
        let exchange = async {
            let (head, body) = client.send(request).await?.into_parts();
            Ok::<_, kube::Error>((
                head,
                if is_watch { body } else { body.collect_bytes().await?.into() },
            ))
        };
        let (head, body) = self.in_flight.clone().track(exchange).await?;
        match fault {
            Some(Fault::LoseReply) => {
                let reset = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
                return Err(kube::Error::Service(reset.into()));
            }
            Some(Fault::DelayReply) => changes.changed().await.unwrap(),
            _ => {}
        }
        Ok(Response::from_parts(head, body))
    }
}
