//! Leader election.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::StreamExt;
use lockstead::{ErrorKind::LockLost, json, lock::DEFAULT_LEASE as LEASE};
use tokio::sync::oneshot;

use super::{Cases, assert_fails};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, Started, World},
};

pub(super) const CASES: Cases = named_async![
    observers_follow_a_handover_without_polling,
    a_leader_that_cannot_renew_stops_before_its_successor_starts,
    a_clean_exit_stops_the_work_and_then_hands_over_at_once,
    a_failed_resignation_still_stops_the_work,
    candidates_stand_again_after_an_outage,
];

/// What the candidates' work did, in order: `+a` for a start and `-a` for a stop.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn text(&self) -> String {
        self.0.lock().unwrap().join(" ")
    }

    async fn reaches(&self, world: &World, expected: &str) -> Duration {
        let began = world.now();
        while self.text() != expected {
            assert!(
                expected.starts_with(&self.text()) && world.now() < began + LEASE * 4,
                "{} is not {expected}",
                self.text()
            );
            world.pass(crate::world::TICK).await;
        }
        world.now() - began
    }
}

struct Working(Log, &'static str);

impl Drop for Working {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().push(format!("-{}", self.1));
    }
}

/// Stands for election until the sender is dropped.
async fn stand(
    world: &World,
    client: &Client,
    name: &'static str,
    log: &Log,
) -> (oneshot::Sender<()>, Started<()>) {
    let election = client.service.election("e").identity(name);
    let log = log.clone();
    let (stop, stopped) = oneshot::channel();
    let work = move |_| {
        log.0.lock().unwrap().push(format!("+{name}"));
        let working = Working(log.clone(), name);
        async move {
            let _working = working;
            std::future::pending::<()>().await;
        }
    };
    let run = async move {
        assert_eq!(election.run_until(async { drop(stopped.await) }, work).await, Ok(None))
    };
    (stop, world.start(run).await)
}

async fn observers_follow_a_handover_without_polling(world: &World) {
    let [a, b, observer] = world.clients().await;
    let mut leaders = observer
        .service
        .election("e")
        .observe()
        .map(|leader| leader.unwrap().map(|leader| leader.identity));
    assert_eq!(leaders.next().await, Some(None));
    let first = a.service.election("e").identity("a").campaign().await.unwrap();
    assert_eq!(leaders.next().await, Some(Some("a".into())));
    let items = a.collection("items").fenced(first.fence().unwrap());
    items.upsert("k", json!({})).await.unwrap();
    assert!(
        b.service.lock("e").try_acquire().await.is_ok(),
        "a lock of the same name is another thing"
    );

    let candidate = b.service.election("e").identity("b");
    let second = world.start(async move { candidate.campaign().await.unwrap() }).await;
    let old_term = lockstead::election::Term::clone(&first);
    first.resign().await.unwrap();
    let second = second.await;
    assert_eq!(leaders.next().await, Some(Some("b".into())));
    assert!(!old_term.is_leader() && second.leader().term > old_term.leader().term);
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused");
    drop(second);
    assert_eq!(leaders.next().await, Some(None));
}

async fn a_leader_that_cannot_renew_stops_before_its_successor_starts(world: &World) {
    let [a, b] = world.clients().await;
    let log = Log::default();
    let _candidates = (stand(world, &a, "a", &log).await, stand(world, &b, "b", &log).await);
    a.faults.set(|call| call.writes_lock().then_some(Fault::Hang));
    assert!(log.reaches(world, "+a -a").await < LEASE);
    log.reaches(world, "+a -a +b").await;

    a.faults.heal();
    b.faults.set(|call| call.is_write().then_some(Fault::Refuse));
    assert!(log.reaches(world, "+a -a +b -b").await < LEASE);
    log.reaches(world, "+a -a +b -b +a").await;
}

async fn a_clean_exit_stops_the_work_and_then_hands_over_at_once(world: &World) {
    let [a, b, c] = world.clients().await;
    let log = Log::default();
    let leader = stand(world, &a, "a", &log).await;
    let follower = stand(world, &b, "b", &log).await;
    let _next = stand(world, &c, "c", &log).await;
    // The follower is told to stop just as its turn comes.
    drop((leader.0, follower.0));
    tokio::join!(leader.1, follower.1);
    assert!(log.reaches(world, "+a -a +c").await <= Duration::from_secs(1));
}

async fn a_failed_resignation_still_stops_the_work(world: &World) {
    let [a, b] = world.clients().await;
    let log = Log::default();
    let (stop, _leader) = stand(world, &a, "a", &log).await;
    let _follower = stand(world, &b, "b", &log).await;
    a.faults.set(|call| Call::writes_lock(call).then_some(Fault::Refuse));
    drop(stop);
    world.settle().await;
    assert_eq!(log.text(), "+a -a");
    log.reaches(world, "+a -a +b").await;
}

async fn candidates_stand_again_after_an_outage(world: &World) {
    let client = world.client().await;
    let log = Log::default();
    let _candidate = stand(world, &client, "a", &log).await;
    client.faults.cut_off();
    let other = client.service.election("other");
    let campaigning = other.clone();
    let leadership = world.start(async move { campaigning.campaign().await }).await;
    world.pass(LEASE * 5).await;
    assert_eq!(log.text(), "+a -a");
    assert!(other.health().is_err());

    client.faults.heal();
    log.reaches(world, "+a -a +a").await;
    assert!(world.until(leadership).await.0.is_ok() && other.health().is_ok());
}
