//! Election on a Lease, against a real API server.

mod arena;
mod peers;

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture};
use lockstead::{
    ErrorKind, Store,
    election::{Election, KubeLease, Seat, kubernetes::DEFAULT_LEASE as LEASE},
    json,
};
use lockstead_testkit::{
    harness::{Suite, block_on},
    kube_apiserver::{ADMIN, KubeApiServer, NEEDS, SharedKubeApiServer, VERBS},
    kube_faults::{Fault, Faults},
    named_async,
};

use self::{
    arena::{Arena, NAME, SECOND, until},
    peers::{
        candidates_with_client_gos_rules_take_turns_with_ours,
        candidates_with_fabric8s_rules_take_turns_with_ours,
    },
};

const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

type Case = for<'a> fn(&'a Arena<'a>) -> LocalBoxFuture<'a, ()>;

const CASES: &[(&str, Case)] = named_async![
    a_leader_that_cannot_renew_stops_before_its_successor_starts,
    the_deadline_counts_from_when_a_renewal_was_sent,
    a_leader_outlasts_lost_replies_and_one_hung_renewal,
    an_ousted_leader_stops_and_leaves_its_successor_alone,
    a_follower_that_is_stopped_never_starts,
    a_failed_release_still_stops_the_work,
    a_clean_exit_hands_over_without_time_passing,
    without_a_watch_a_handover_takes_one_retry,
    candidates_stand_again_after_an_outage,
    records_are_whole_and_keep_what_others_put_there,
    a_wrong_wall_clock_deposes_nobody,
    deleting_the_lease_makes_no_second_leader,
    a_campaign_that_is_dropped_leaves_no_orphan,
    a_claim_whose_reply_is_lost_leaves_no_orphan,
    clones_of_a_candidate_never_lead_together,
    lasting_refusals_show_in_health_and_then_end_the_campaign,
    a_brief_refusal_ends_no_candidate,
    observers_follow_a_handover,
    the_store_refuses_a_deposed_leaders_writes,
    candidates_with_client_gos_rules_take_turns_with_ours,
    candidates_with_fabric8s_rules_take_turns_with_ours,
];

pub fn add(suite: &mut Suite) {
    let shared = SharedKubeApiServer::default();
    let mut add = |name: &str, needs: &[&str], case: Case| {
        let shared = shared.clone();
        suite.add(format!("kubernetes::{name}"), needs, move || {
            let server = shared.get();
            block_on(async { case(&Arena::new(server, VERBS).await).await });
        });
    };
    CASES.iter().for_each(|(name, case)| add(name, NEEDS, *case));
    add("real_client_go_takes_turns_with_ours", &[NEEDS, &["kube-scheduler"]].concat(), |arena| {
        peers::real_client_go_takes_turns_with_ours(arena).boxed_local()
    });
    let name = "kubernetes::a_candidate_outlasts_a_restart_of_the_api_server";
    suite.add(name.into(), NEEDS, a_candidate_outlasts_a_restart_of_the_api_server);
}

async fn a_leader_that_cannot_renew_stops_before_its_successor_starts(arena: &Arena<'_>) {
    let a = arena.stand("a").await;
    let b = arena.stand("b").await;
    arena.pass(LEASE * 2).await;
    assert_eq!(arena.log(), "+a");
    a.link.set(Faults { read: Some(Fault::Hang), write: Some(Fault::Hang), watch: None });
    assert_eq!(arena.pass_until("+a -a").await, RENEW_DEADLINE);
    assert!(arena.pass_until("+a -a +b").await >= LEASE - RENEW_DEADLINE);

    a.link.heal();
    arena.pass(LEASE).await;
    arena.skip_election_wait(SECOND).await;
    b.link.fail_writes(Fault::Refuse(500));
    assert!(arena.pass_until("+a -a +b -b").await <= RENEW_DEADLINE);
    assert!(arena.pass_until("+a -a +b -b +a").await >= LEASE - RENEW_DEADLINE);
}

async fn the_deadline_counts_from_when_a_renewal_was_sent(arena: &Arena<'_>) {
    let a = arena.candidate("a").await;
    let leadership = a.election.campaign().await.unwrap();
    a.link.fail_writes(Fault::DelayReply);
    arena.pass(RETRY + SECOND * 3).await;
    a.link.fail_writes(Fault::Hang);
    arena.settle().await;
    assert_eq!(leadership.remaining(), RENEW_DEADLINE - SECOND * 3);
}

async fn a_leader_outlasts_lost_replies_and_one_hung_renewal(arena: &Arena<'_>) {
    let a = arena.stand("a").await;
    let _b = arena.stand("b").await;
    for fault in [Fault::LoseReply, Fault::Hang] {
        a.link.fail_writes(fault);
        arena.pass(RETRY).await;
        a.link.heal();
        arena.pass(LEASE + SECOND).await;
    }
    assert_eq!(arena.log(), "+a");
}

async fn an_ousted_leader_stops_and_leaves_its_successor_alone(arena: &Arena<'_>) {
    let mut a = arena.stand("a").await;
    arena.patch(json!({ "spec": { "holderIdentity": "usurper" } })).await;
    assert!(arena.pass_until("+a -a").await <= RETRY);
    a.stop().await;
    assert_eq!(arena.holder().await, "usurper");
}

async fn a_follower_that_is_stopped_never_starts(arena: &Arena<'_>) {
    let mut a = arena.stand("a").await;
    let mut b = arena.stand("b").await;
    // It is told to stop when it has won, and has not heard so yet.
    b.link.fail_writes(Fault::DelayReply);
    a.stop().await;
    until(async || arena.holder().await == b.seat.identity()).await;
    b.stop().await;
    b.link.heal();
    b.seat.flush().await;
    assert_eq!((arena.log().as_str(), arena.holder().await.as_str()), ("+a -a", ""));
}

async fn a_failed_release_still_stops_the_work(arena: &Arena<'_>) {
    let mut a = arena.stand("a").await;
    let _b = arena.stand("b").await;
    a.link.fail_writes(Fault::Refuse(503));
    a.stop().await;
    assert_eq!(arena.log(), "+a -a");
    assert_eq!(arena.pass_until("+a -a +b").await, LEASE);
}

async fn a_clean_exit_hands_over_without_time_passing(arena: &Arena<'_>) {
    let mut a = arena.stand("a").await;
    let _b = arena.stand("b").await;
    a.stop().await;
    until(async || arena.log() == "+a -a +b").await;
    assert_eq!(arena.lease().await["spec"]["leaseTransitions"], 1);
}

async fn without_a_watch_a_handover_takes_one_retry(arena: &Arena<'_>) {
    let arena = Arena::new(arena.server, &["get", "create", "update"]).await;
    let mut a = arena.stand("a").await;
    let _b = arena.stand("b").await;
    a.stop().await;
    assert_eq!(arena.pass_until("+a -a +b").await, RETRY);
}

async fn candidates_stand_again_after_an_outage(arena: &Arena<'_>) {
    let a = arena.stand("a").await;
    let down = Some(Fault::Refuse(503));
    a.link.set(Faults { read: down, write: down, watch: down });
    arena.pass(LEASE * 5).await;
    until(async || a.election.health().is_err()).await;
    assert_eq!(arena.log(), "+a -a");
    a.link.heal();
    until(async || arena.log() == "+a -a +a").await;
    assert_eq!(a.election.health(), Ok(()));
    assert_eq!(a.election.leader().await.unwrap().unwrap().term, 1);
}

async fn records_are_whole_and_keep_what_others_put_there(arena: &Arena<'_>) {
    let spec = |holder: &str, seconds: u64, acquired: &str, renewed: &str| {
        json!({
            "holderIdentity": holder,
            "leaseDurationSeconds": seconds,
            "acquireTime": format!("2027-01-15T08:00:{acquired}Z"),
            "renewTime": format!("2027-01-15T08:00:{renewed}Z"),
            "leaseTransitions": 0,
        })
    };
    let a = arena.candidate("a").await;
    let leadership = a.election.campaign().await.unwrap();
    let holder = a.seat.identity();
    assert_eq!(arena.lease().await["spec"], spec(holder, 15, "00.000000", "00.000000"));
    let theirs = json!({ "team": "data" });
    arena.patch(json!({ "metadata": { "labels": theirs, "annotations": theirs } })).await;
    arena.pass(RETRY).await;
    assert_eq!(arena.lease().await["spec"], spec(holder, 15, "00.000000", "02.000000"));
    arena.pass(RETRY + Duration::from_millis(120)).await;
    leadership.resign().await.unwrap();
    let lease = arena.lease().await;
    assert_eq!(lease["spec"], spec("", 1, "04.120000", "04.120000"));
    assert_eq!([&lease["metadata"]["labels"], &lease["metadata"]["annotations"]], [&theirs; 2]);
}

async fn a_wrong_wall_clock_deposes_nobody(arena: &Arena<'_>) {
    let a = arena.stand("a").await;
    let b = arena.stand("b").await;
    a.clock.wall.set_skew(-3600);
    b.clock.wall.set_skew(3600);
    arena.pass(LEASE * 3).await;
    assert_eq!(arena.log(), "+a");
}

async fn deleting_the_lease_makes_no_second_leader(arena: &Arena<'_>) {
    let a = arena.stand("a").await;
    let _b = arena.stand("b").await;
    arena.leases.delete(NAME, &Default::default()).await.unwrap();
    arena.pass(LEASE * 2).await;
    assert_eq!((arena.log().as_str(), arena.holder().await.as_str()), ("+a", a.seat.identity()));
}

async fn a_campaign_that_is_dropped_leaves_no_orphan(arena: &Arena<'_>) {
    let a = arena.candidate("a").await;
    let delay = Some(Fault::DelayReply);
    // During the read, during the claim, and with the win not yet collected.
    for (read, write, is_claimed) in [(delay, None, false), (None, delay, true), (None, None, true)]
    {
        a.link.set(Faults { read, write, watch: None });
        let mut campaign = a.seat.campaign();
        assert!((&mut campaign).now_or_never().is_none());
        arena.settle().await;
        assert_eq!(arena.holder().await == a.seat.identity(), is_claimed);
        drop(campaign);
        a.link.heal();
        a.seat.flush().await;
        let left = arena.lease().await;
        arena.pass(LEASE).await;
        assert_eq!((arena.holder().await, arena.lease().await), (String::new(), left));
    }
}

async fn a_claim_whose_reply_is_lost_leaves_no_orphan(arena: &Arena<'_>) {
    let a = arena.candidate("a").await;
    a.link.fail_writes(Fault::LoseReply);
    assert_eq!(a.seat.campaign().await.err().unwrap().kind(), ErrorKind::OutcomeUnknown);
    a.seat.flush().await;
    assert_eq!(arena.lease().await["spec"]["holderIdentity"], "");
}

async fn clones_of_a_candidate_never_lead_together(arena: &Arena<'_>) {
    let (a, namesake) = (arena.candidate("a").await, arena.candidate("a").await);
    assert_ne!(a.seat.identity(), namesake.seat.identity());
    let first = a.seat.campaign().await.unwrap();
    let clone = a.seat.clone();
    let second = tokio::spawn(async move { clone.campaign().await.unwrap() });
    arena.pass(LEASE * 2).await;
    assert!(!second.is_finished());
    first.resign().await.unwrap();
    assert_eq!(second.await.unwrap().leader().term, first.leader().term + 1);
}

async fn lasting_refusals_show_in_health_and_then_end_the_campaign(arena: &Arena<'_>) {
    let read_only = Arena::new(arena.server, &["get", "watch"]).await;
    let forbidden = read_only.candidate("a").await;
    let rejected = arena.candidate("a").await;
    rejected.link.fail_writes(Fault::Refuse(400));
    // Over a link, so that time waits for its requests and none of them times out.
    let admin = rejected.link.sibling().carry(arena.server.client(ADMIN).await);
    let homeless = KubeLease::builder(NAME).namespace("absent").clock(rejected.clock.clone());
    let cases = [
        (&read_only, forbidden.election, ErrorKind::Denied, "get, create, update and watch"),
        (arena, rejected.election, ErrorKind::Invalid, "answered 400"),
        (arena, Election::on(homeless.on(admin).unwrap()), ErrorKind::NotFound, "namespace exists"),
    ];
    for (arena, election, kind, words) in cases {
        let candidate = election.clone();
        let campaign = tokio::spawn(async move { candidate.campaign().await.map(drop) });
        until(async || election.health().is_err()).await;
        assert!(election.health().unwrap_err().to_string().contains(words));
        assert!(!campaign.is_finished());
        arena.pass(Duration::from_secs(20)).await;
        let error = campaign.await.unwrap().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
        assert_eq!(election.health(), Err(error));
    }
}

async fn a_brief_refusal_ends_no_candidate(arena: &Arena<'_>) {
    let mut a = arena.stand("a").await;
    let b = arena.stand("b").await;
    let refusal = Some(Fault::Refuse(403));
    for candidate in [&a, &b] {
        candidate.link.set(Faults { read: refusal, write: refusal, watch: refusal });
    }
    arena.pass(RETRY * 2).await;
    assert!(b.election.health().is_err());
    a.link.heal();
    b.link.heal();
    arena.pass(LEASE).await;

    // It stands again, and after following for a while it counts as healthy.
    arena.skip_election_wait(SECOND).await;
    arena.skip_election_wait(SECOND * 31).await;
    assert_eq!((arena.log().as_str(), b.election.health()), ("+a", Ok(())));
    a.stop().await;
    until(async || arena.log() == "+a -a +b").await;
}

fn a_candidate_outlasts_a_restart_of_the_api_server() {
    let mut server = KubeApiServer::start();
    block_on(async {
        let a = Arena::new(&server, VERBS).await.candidate("a").await;
        a.election.campaign().await.unwrap().resign().await.unwrap();
        server.stop();
        let election = a.election.clone();
        let campaign = tokio::spawn(async move { election.campaign().await });
        until(async || a.election.health().is_err()).await;
        server.resume();
        assert_eq!(campaign.await.unwrap().unwrap().leader().term, 1);
    });
}

async fn observers_follow_a_handover(arena: &Arena<'_>) {
    let observer = arena.candidate("observer").await;
    let mut leaders = observer.election.observe().map(Result::unwrap);
    assert_eq!(leaders.next().await, Some(None));
    assert!(arena.lease().await.is_null(), "a read creates nothing");
    for name in ["a", "b"] {
        let leadership = arena.candidate(name).await.election.campaign().await.unwrap();
        assert_eq!(leaders.next().await, Some(Some(leadership.leader())));
        drop(leadership);
        assert_eq!(leaders.next().await, Some(None));
    }
}

async fn the_store_refuses_a_deposed_leaders_writes(arena: &Arena<'_>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.db");
    let open = async || Store::open(path.to_str().unwrap()).await.unwrap().service("shop").unwrap();
    let old = open().await;
    let new = open().await;
    // No time passes for this one, as for a process that is paused.
    let paused = arena.on_another_timeline().candidate("a").await;
    let first = old.election_on("e", paused.seat).campaign().await.unwrap();
    let stale = old.collection("items").unwrap().fenced(first.fence().unwrap());
    stale.upsert("k", json!({ "by": "a" })).await.unwrap();

    let election = new.election_on("e", arena.candidate("b").await.seat);
    let second = tokio::spawn(async move { election.campaign().await.unwrap() });
    arena.settle().await;
    arena.pass(LEASE).await;
    let second = second.await.unwrap();
    let refused = stale.upsert("k", json!({ "by": "a" })).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::LockLost);
    let fence = second.fence().unwrap();
    assert!(fence.token() > first.fence().unwrap().token());
    new.collection("items").unwrap().fenced(fence).upsert("k", json!({ "by": "b" })).await.unwrap();
}
