//! Sharing a Lease with other libraries: with real client-go, and with models of its rules and of
//! Fabric8's. No Fabric8 code runs here.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::{
    api::coordination::v1::LeaseSpec, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use lockstead::{
    Clock,
    election::{Election, KubeLease, kubernetes::DEFAULT_LEASE as LEASE},
    json,
};
use lockstead_testkit::{
    clock::TestClock,
    kube_apiserver::{ADMIN, CANDIDATE},
    kube_faults::Fault,
    server::Server,
};

use super::arena::{Arena, NAME, SECOND, until};

const PEER: &str = "peer";

/// How a library tells that a holder's time is up.
enum Rules {
    /// The record, with its times cut to seconds, has not changed for its duration.
    ClientGo { seen: Option<(Option<String>, i64)>, since: Duration },
    /// The renewal time and the duration add up to the past, on the reader's wall clock.
    Fabric8,
}

struct Peer<'a> {
    arena: &'a Arena<'a>,
    clock: TestClock,
    rules: Rules,
}

impl Peer<'_> {
    fn now(&self) -> MicroTime {
        MicroTime(Timestamp::UNIX_EPOCH + self.clock.wall())
    }

    /// Like Fabric8, this fails on a record that lacks a field.
    fn is_free(&mut self, spec: &LeaseSpec) -> bool {
        assert!(spec.acquire_time.is_some());
        let now = self.now().0;
        let renewed = spec.renew_time.as_ref().unwrap().0;
        let duration = SECOND * spec.lease_duration_seconds.unwrap().unsigned_abs();
        let has_expired = match &mut self.rules {
            Rules::Fabric8 => renewed + duration < now,
            Rules::ClientGo { seen, since } => {
                let record = Some((spec.holder_identity.clone(), renewed.as_second()));
                if *seen != record {
                    *seen = record;
                    *since = self.clock.now();
                }
                *since + duration <= self.clock.now()
            }
        };
        has_expired || spec.holder_identity.as_deref().unwrap_or_default().is_empty()
    }

    /// Acquires or renews if its rules allow, and tells whether it leads.
    async fn step(&mut self) -> bool {
        let mut lease = self.arena.leases.get(NAME).await.unwrap();
        let spec = lease.spec.as_mut().unwrap();
        if spec.holder_identity.as_deref() != Some(PEER) {
            if !self.is_free(spec) {
                return false;
            }
            spec.holder_identity = Some(PEER.into());
            spec.acquire_time = Some(self.now());
            *spec.lease_transitions.as_mut().unwrap() += 1;
        }
        spec.lease_duration_seconds = Some(15);
        spec.renew_time = Some(self.now());
        self.arena.leases.replace(NAME, &Default::default(), &lease).await.is_ok()
    }

    /// Competes for three leases, and leads throughout or not at all.
    async fn compete(&mut self, should_lead: bool, log: &str) {
        for _ in 0..LEASE.as_secs() * 3 {
            self.arena.pass(SECOND).await;
            assert_eq!((self.step().await, self.arena.log().as_str()), (should_lead, log));
        }
    }

    async fn release(&self) {
        let holder = matches!(self.rules, Rules::ClientGo { .. }).then_some("");
        let spec =
            json!({ "holderIdentity": holder, "leaseDurationSeconds": 1, "renewTime": self.now() });
        self.arena.patch(json!({ "spec": spec })).await;
    }
}

async fn take_turns(arena: &Arena<'_>, rules: Rules) {
    let mut peer = Peer { arena, clock: TestClock::new(arena.timeline.clone(), SECOND), rules };
    let a = arena.stand("a").await;
    peer.compete(false, "+a").await;

    // Ours is cut off, and has stopped before the peer starts.
    a.link.fail_writes(Fault::Refuse(500));
    let mut log_a_second_before = arena.log();
    while !peer.step().await {
        log_a_second_before = arena.log();
        arena.pass(SECOND).await;
    }
    assert_eq!(log_a_second_before, "+a -a");
    a.link.heal();
    let mut b = arena.stand("b").await;
    drop(a);
    peer.compete(true, "+a -a").await;

    // The peer dies, and then each side hands over to the other.
    assert!(arena.pass_until("+a -a +b").await >= LEASE);
    peer.compete(false, "+a -a +b").await;
    b.stop().await;
    assert!(peer.step().await);
    let _c = arena.stand("c").await;
    peer.release().await;
    until(async || arena.log() == "+a -a +b -b +c").await;
    assert_eq!(arena.lease().await["spec"]["leaseTransitions"], 4);
}

pub async fn candidates_with_client_gos_rules_take_turns_with_ours(arena: &Arena<'_>) {
    take_turns(arena, Rules::ClientGo { seen: None, since: Duration::ZERO }).await;
}

pub async fn candidates_with_fabric8s_rules_take_turns_with_ours(arena: &Arena<'_>) {
    take_turns(arena, Rules::Fabric8).await;
}

/// kube-scheduler elects with client-go. Its clock is not ours to set, so this runs in real time.
pub async fn real_client_go_takes_turns_with_ours(arena: &Arena<'_>) {
    let lease = SECOND * 12;
    let log = tempfile::NamedTempFile::new().unwrap();
    let client = arena.server.client(CANDIDATE).await;
    let builder = KubeLease::builder(NAME).namespace(&arena.namespace).lease(lease);
    let seat = builder.on(client).unwrap();
    let election = Election::on(seat.clone());
    let first = election.campaign().await.unwrap();
    let arguments = [
        format!("--kubeconfig={}", arena.server.kubeconfig(ADMIN).display()),
        "--secure-port=0".into(),
        format!("--leader-elect-resource-namespace={}", arena.namespace),
        format!("--leader-elect-resource-name={NAME}"),
        format!("--leader-elect-lease-duration={lease:?}"),
        "--leader-elect-renew-deadline=8s".into(),
        "--leader-elect-retry-period=1s".into(),
    ];
    let scheduler = Server::start("kube-scheduler", arguments, log.path());
    let has_logged =
        |words| std::fs::read_to_string(log.path()).unwrap().to_lowercase().contains(words);
    until(async || has_logged("attempting to acquire leader lease")).await;
    outlasts_a_lease(arena, seat.identity()).await;
    assert!(first.is_leader() && !has_logged("successfully acquired lease"));

    first.resign().await.unwrap();
    until(async || has_logged("successfully acquired lease")).await;
    let theirs = election.leader().await.unwrap().unwrap();
    let second = tokio::spawn(async move { election.campaign().await.unwrap() });
    outlasts_a_lease(arena, &theirs.identity).await;
    assert!(!second.is_finished());

    drop(scheduler);
    assert_eq!((theirs.term, second.await.unwrap().leader().term), (1, 2));
}

/// Sees `holder` renew, a second or more apart, for longer than the lease and a rival's retry.
async fn outlasts_a_lease(arena: &Arena<'_>, holder: &str) {
    let mut renewals = HashSet::new();
    until(async || {
        let lease = arena.lease().await;
        assert_eq!(lease["spec"]["holderIdentity"], holder);
        renewals.insert(lease["spec"]["renewTime"].to_string());
        renewals.len() > 16
    })
    .await;
}
