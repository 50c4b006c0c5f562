//! What one conformance test gets: an empty store, as many clients of it as it likes, and control
//! of time and faults.

use std::{cell::RefCell, pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::LocalBoxFuture};
use lockstead::{
    Collection, Environment, Service, Store, StoreBuilder,
    schema::{Budget, Manifest},
};
use lockstead_core::{Namespace, seam::Backend};

use crate::{
    clock::{TestClock, Timeline},
    faults::{Activity, Faulty},
};

/// The service that [`Client::service`] is.
pub const SERVICE: &str = "shop";

/// How much time passes between two looks at whether everything has settled.
pub const TICK: Duration = Duration::from_millis(500);

/// Opens a new connection to the store under test, as another process would.
pub type Connect = Box<dyn Fn() -> LocalBoxFuture<'static, Arc<dyn Backend>>>;

/// The one way in which stores may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UniqueIndexes {
    /// The store has them.
    Enforced,
    /// The store has none, and refuses a declaration of one.
    Refused,
}

/// One test's store.
pub struct World {
    /// What the store does about a unique index.
    pub unique_indexes: UniqueIndexes,
    connect: Connect,
    environment: Environment,
    timeline: Timeline,
    activity: Activity,
    connections: RefCell<Vec<Arc<dyn Backend>>>,
}

/// One process.
pub struct Client {
    /// Its store.
    pub store: Store,
    /// The service that tests use unless they need two.
    pub service: Service,
    /// What lies between it and the store.
    pub faults: Arc<Faulty>,
    /// Its clocks.
    pub clock: Arc<TestClock>,
}

impl Client {
    /// A collection of its service.
    pub fn collection(&self, name: &str) -> Collection {
        self.service.collection(name).unwrap()
    }
}

impl World {
    /// A world in a fresh environment, so that tests can share a server.
    pub fn new(connect: Connect, unique_indexes: UniqueIndexes) -> Self {
        let environment = format!("test/{:x}", rand::random::<u64>()).parse().unwrap();
        Self {
            unique_indexes,
            connect,
            environment,
            timeline: Timeline::default(),
            activity: Activity::default(),
            connections: RefCell::default(),
        }
    }

    /// Where [`Client::service`] keeps its data.
    pub fn namespace(&self) -> Namespace {
        Namespace { service: SERVICE.parse().unwrap(), environment: self.environment.clone() }
    }

    /// A connection to the bare back end.
    pub async fn backend(&self) -> Arc<dyn Backend> {
        let backend = (self.connect)().await;
        self.connections.borrow_mut().push(Arc::clone(&backend));
        backend
    }

    /// A client with the default settings.
    pub async fn client(&self) -> Client {
        self.client_with(|builder| builder).await
    }

    /// Several clients with the default settings.
    pub async fn clients<const N: usize>(&self) -> [Client; N] {
        let clients = futures_util::future::join_all([(); N].map(|()| self.client())).await;
        clients.try_into().unwrap_or_else(|_| unreachable!())
    }

    /// A client with a manifest.
    pub async fn declaring(&self, manifest: &str) -> Client {
        self.client_with(|builder| builder.manifest(manifest.parse::<Manifest>().unwrap())).await
    }

    /// A client with settings of its own.
    pub async fn client_with(
        &self,
        configure: impl FnOnce(StoreBuilder) -> StoreBuilder,
    ) -> Client {
        let faults = Faulty::new(self.backend().await, self.activity.clone());
        let uptime = Duration::from_secs(1000 * self.connections.borrow().len() as u64);
        let clock = Arc::new(TestClock::new(self.timeline.clone(), uptime));
        // Tests that share a server must not share a turn, since their clocks stand still.
        let mut budget = Budget::default();
        budget.control = format!("control-{}", self.environment.tag().unwrap()).parse().unwrap();
        // The throttle waits in real time, and has tests of its own.
        budget.calls_per_second = 1000;
        let builder = Store::builder()
            .environment(self.environment.clone())
            .clock(clock.clone())
            .budget(budget);
        let store = configure(builder).on(faults.clone());
        Client { service: store.service(SERVICE).unwrap(), store, faults, clock }
    }

    /// The time since the test began.
    pub fn now(&self) -> Duration {
        self.timeline.now()
    }

    /// Lets every client finish what it can do without time passing.
    pub async fn settle(&self) {
        self.activity.settle().await;
    }

    /// Lets time pass, with every client keeping up.
    pub async fn pass(&self, duration: Duration) {
        let end = self.now() + duration;
        self.settle().await;
        while self.now() < end {
            self.timeline.advance(TICK.min(end - self.now()));
            self.settle().await;
        }
    }

    /// Lets time pass at one stroke, as if every client had been frozen.
    pub async fn jump(&self, duration: Duration) {
        self.settle().await;
        self.timeline.advance(duration);
        self.settle().await;
    }

    /// Lets time pass until `future` resolves, and returns its output and how long that took.
    pub async fn until<T>(&self, future: impl Future<Output = T>) -> (T, Duration) {
        const LIMIT: Duration = Duration::from_secs(600);
        let began = self.now();
        let mut future = pin!(future);
        tokio::select! {
            biased;
            output = &mut future => (output, self.now() - began),
            () = self.pass(LIMIT) => panic!("still waiting after {LIMIT:?}"),
        }
    }

    /// Starts `future` and lets it get as far as it can without time passing.
    pub async fn start<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Started<T> {
        let task = Started(tokio::spawn(future));
        self.settle().await;
        task
    }

    /// Closes every connection.
    pub async fn close(self) {
        for backend in self.connections.into_inner() {
            backend.close().await;
        }
    }
}

/// A task that is cancelled when this is dropped.
pub struct Started<T>(tokio::task::JoinHandle<T>);

impl<T> Started<T> {
    /// Whether it is still waiting.
    pub fn is_pending(&self) -> bool {
        !self.0.is_finished()
    }
}

impl<T> Future for Started<T> {
    type Output = T;

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> std::task::Poll<T> {
        self.0.poll_unpin(context).map(Result::unwrap)
    }
}

impl<T> Drop for Started<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
