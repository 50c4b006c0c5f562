//! One test's Lease, its candidates, and control of their time.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, api::Patch};
use lockstead::{
    Value,
    election::{Election, KubeLease},
    json,
};
use lockstead_testkit::{
    clock::{TestClock, Timeline},
    kube_apiserver::{ADMIN, CANDIDATE, KubeApiServer},
    kube_faults::Link,
};
use tokio::{sync::oneshot, task::JoinHandle};

pub const NAME: &str = "shop.compactor";
pub const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Arena<'a> {
    pub server: &'a KubeApiServer,
    pub namespace: String,
    /// The namespace's Leases, as an administrator sees them.
    pub leases: Api<Lease>,
    pub timeline: Timeline,
    network: Link,
    /// What the candidates' work did, in order: `+a` for a start and `-a` for a stop.
    log: Arc<Mutex<Vec<String>>>,
}

pub struct Candidate {
    pub seat: KubeLease,
    pub election: Election,
    pub link: Link,
    pub clock: Arc<TestClock>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct Working(Arc<Mutex<Vec<String>>>, &'static str);

impl Drop for Working {
    fn drop(&mut self) {
        self.0.lock().unwrap().push(format!("-{}", self.1));
    }
}

impl<'a> Arena<'a> {
    /// A namespace in which candidates may use `verbs`.
    pub async fn new(server: &'a KubeApiServer, verbs: &[&str]) -> Self {
        let namespace = server.namespace(verbs).await;
        let leases = Api::namespaced(server.client(ADMIN).await, &namespace);
        let (timeline, network, log) = Default::default();
        Self { server, namespace, leases, timeline, network, log }
    }

    pub fn on_another_timeline(&self) -> Self {
        Self { timeline: Timeline::default(), ..self.clone() }
    }

    pub async fn candidate(&self, name: &str) -> Candidate {
        let uptime = Duration::from_secs(rand::random_range(0..1_000_000));
        let clock = Arc::new(TestClock::new(self.timeline.clone(), uptime));
        let link = self.network.sibling();
        let builder = KubeLease::builder(NAME).namespace(&self.namespace).identity(name);
        let client = link.carry(self.server.client(CANDIDATE).await);
        let seat = builder.clock(clock.clone()).on(client).unwrap();
        Candidate { election: Election::on(seat.clone()), seat, link, clock, running: None }
    }

    /// A candidate that works whenever it leads, until it is stopped.
    pub async fn stand(&self, name: &'static str) -> Candidate {
        let mut candidate = self.candidate(name).await;
        let log = Arc::clone(&self.log);
        let election = candidate.election.clone();
        let (stop, stopped) = oneshot::channel();
        let work = move |_| {
            log.lock().unwrap().push(format!("+{name}"));
            let working = Working(Arc::clone(&log), name);
            async move {
                let _working = working;
                std::future::pending::<()>().await;
            }
        };
        let run = async move {
            assert_eq!(election.run_until(async { drop(stopped.await) }, work).await, Ok(None));
        };
        candidate.running = Some((stop, tokio::spawn(run)));
        self.settle().await;
        candidate
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().join(" ")
    }

    pub async fn settle(&self) {
        self.network.settle().await;
    }

    pub async fn pass(&self, mut time: Duration) {
        while !time.is_zero() {
            let step = time.min(SECOND);
            self.timeline.advance(step);
            self.settle().await;
            time -= step;
        }
    }

    /// An [`Election`] does not know its seat's clock, and waits on Tokio's after an error.
    pub async fn skip_election_wait(&self, time: Duration) {
        tokio::time::pause();
        tokio::time::advance(time).await;
        tokio::time::resume();
        self.settle().await;
    }

    /// Lets time pass until the log reads `expected`, and tells how much that took.
    pub async fn pass_until(&self, expected: &str) -> Duration {
        for seconds in 0..60 {
            if self.log() == expected {
                return SECOND * seconds;
            }
            self.pass(SECOND).await;
        }
        panic!("{} never became {expected}", self.log());
    }

    /// The Lease, or null.
    pub async fn lease(&self) -> Value {
        json!(self.leases.get_opt(NAME).await.unwrap())
    }

    pub async fn holder(&self) -> String {
        self.lease().await["spec"]["holderIdentity"].as_str().unwrap_or_default().to_owned()
    }

    pub async fn patch(&self, patch: Value) {
        self.leases.patch(NAME, &Default::default(), &Patch::Merge(patch)).await.unwrap();
    }
}

impl Candidate {
    /// What a process does on SIGTERM.
    pub async fn stop(&mut self) {
        let (stop, running) = self.running.take().unwrap();
        drop(stop);
        running.await.unwrap();
    }
}

/// Waits for the server or another process, while the test's time stands still.
pub async fn until(mut check: impl AsyncFnMut() -> bool) {
    while !check().await {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
