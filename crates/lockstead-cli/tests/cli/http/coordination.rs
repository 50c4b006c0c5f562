//! Locks, elections and workflows.

use std::io::Write;

use lockstead::{Value, json};
use lockstead_testkit::{harness::eventually, named};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::Signal,
};

use super::{Api, finish};
use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    http_holds_survive_a_restart_and_closed_connections_leave_the_queue,
    http_workflows_run_through_any_instance,
    http_documents_are_locked_by_an_owner_that_may_enter_again,
];

pub const EMBEDDED_CASES: Cases = named![
    a_dead_client_loses_its_lock_although_the_server_lives,
    every_mode_of_lock_is_there,
    the_advice_to_renew_holds_after_a_long_wait,
    a_claim_can_be_repeated,
    repetitions_and_stray_bytes_leave_nothing_in_the_queue,
    leaders_are_elected_and_observed,
    a_thousand_waiters_hold_up_no_read_and_more_are_refused,
];

const NULL: Value = Value::Null;

fn token(grant: &Value) -> Value {
    json!({ "token": grant["token"].as_str().unwrap() })
}

fn await_waiters(api: &Api, count: usize) {
    eventually("the queue settles", || {
        (api.get("locks/l")["waiters"].as_array()?.len() == count).then_some(())
    });
}

fn http_holds_survive_a_restart_and_closed_connections_leave_the_queue(shell: &Shell) {
    let mut first = Api::start(shell, "");
    let second = Api::start(shell, "");
    let held = first.own("POST locks/l/acquire", json!({ "request_id": "holder" })).is(200);
    let closed = second.wait_for_lock("l", "closed");
    await_waiters(&second, 1);
    let orphaned = first.wait_for_lock("l", "repeated");
    await_waiters(&second, 2);
    let behind = second.wait_for_lock("l", "behind");
    await_waiters(&second, 3);
    drop(closed);
    await_waiters(&second, 2);

    first.job.signal(Signal::SIGKILL);
    first.job.exit_code();
    drop(orphaned);
    let restarted = Api::start(shell, "");
    let again = restarted.own("POST locks/l/acquire", json!({ "request_id": "holder" })).is(200);
    assert_eq!(again["token"], held["token"]);
    let repeated = second.wait_for_lock("l", "repeated");
    eventually("the place is taken over", || {
        (second.get("locks/l")["waiters"][0]["pid"] == second.job.id()).then_some(())
    });
    assert_eq!(second.own("POST locks/l/renew", token(&held)).is(200)["valid_for_ms"], 37_500);
    restarted.fenced(&held).is(204);

    restarted.own("POST locks/l/release", token(&held)).is(204);
    let next = finish(repeated).is(200);
    restarted.fenced(&held).fails(410, "refused the fence");
    second.own("POST locks/l/release", token(&held)).fails(410, "no longer held");
    second.own("POST locks/l/release", token(&next)).is(204);
    finish(behind).is(200);
}

fn a_dead_client_loses_its_lock_although_the_server_lives(shell: &Shell) {
    let api = Api::start(shell, "");
    api.get("ready?wait_ms=60000");
    let dead = api.own("POST locks/l/acquire", json!({ "lease_ms": 500 })).is(200);
    let hung =
        api.own("POST locks/l/acquire", json!({ "wait_ms": 60_000, "max_hold_ms": 200 })).is(200);
    api.fenced(&dead).fails(410, "refused the fence");
    api.own("POST locks/l/renew", token(&dead)).is(410);
    eventually("the maximum hold ends", || {
        (api.own("POST locks/l/renew", token(&hung)).status == 410).then_some(())
    });

    // The command line works on the file while the server has it open.
    let broken = api.own("POST locks/other/acquire", json!({ "holder": "java-7" })).is(200);
    assert!(shell.run("lockstead backup saved; lockstead lock list").contains("java-7"));
    shell.fails("lockstead lock run catalog/other --wait 0s -- true", 75, "is busy");
    shell.run("lockstead lock break catalog/other");
    api.fenced(&broken).is(410);
    let metrics = api.call("", "GET /metrics", NULL).text;
    for line in [
        "lockstead_lost_leases_total 1",
        "lockstead_refused_renewals_total 2",
        "lockstead_lock_wait_seconds_count 3",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

fn repetitions_and_stray_bytes_leave_nothing_in_the_queue(shell: &Shell) {
    let api = Api::start(shell, "");
    let acquire = |body| api.own("POST locks/l/acquire", body);
    acquire(json!({ "request_id": "holder", "max_hold_ms": 20_000 })).is(200);
    let again = acquire(json!({ "request_id": "holder" })).is(200);
    assert!(again["valid_for_ms"].as_u64().unwrap() < 24_000, "{again}");

    let first = api.wait_for_lock("l", "w");
    await_waiters(&api, 1);
    acquire(json!({ "request_id": "w" })).fails(423, "still in the queue");
    acquire(json!({ "request_id": "w", "shared": true, "wait_ms": 60_000 })).fails(400, "in use");
    let second = api.wait_for_lock("l", "w");
    finish(first).fails(409, "a later request");
    await_waiters(&api, 1);
    drop(second);
    await_waiters(&api, 0);

    let mut sloppy = api.wait_for_lock("l", "sloppy");
    await_waiters(&api, 1);
    sloppy.write_all(b"\r\n").unwrap();
    drop(sloppy);
    await_waiters(&api, 0);
}

fn every_mode_of_lock_is_there(shell: &Shell) {
    let api = Api::start(shell, "");
    for (name, mode) in [("rw", json!({ "shared": true })), ("pool", json!({ "permits": 2 }))] {
        let acquire = |body: &Value| api.own(&format!("POST locks/{name}/acquire"), body.clone());
        assert_ne!(acquire(&mode).is(200)["token"], acquire(&mode).is(200)["token"]);
        acquire(&json!({ "wait_ms": 1 })).fails(423, "busy");
    }
    api.own("POST locks/pool/acquire", json!({ "permits": 2 })).is(423);
    api.own("POST locks/pool/acquire", json!({ "permits": 3 })).fails(400, "must agree");
    api.own("POST locks/l/acquire", json!({ "lease": 1000 })).fails(400, "unknown field `lease`");
}

fn leaders_are_elected_and_observed(shell: &Shell) {
    let api = Api::start(shell, "");
    let first_word = api.begin("GET elections/e?wait_ms=60000", NULL);
    let term = api.own("POST elections/e/campaign", json!({ "identity": "one" })).is(200);
    assert_eq!(finish(first_word).is(200), json!({ "identity": "one", "term": term["token"] }));
    let rival =
        api.begin("POST elections/e/campaign", json!({ "identity": "two", "wait_ms": 60_000 }));
    let observer = api.begin(
        &format!("GET elections/e?wait_ms=60000&term={}", term["token"].as_str().unwrap()),
        NULL,
    );
    api.own("POST elections/e/renew", token(&term)).is(200);
    api.own("POST elections/e/resign", token(&term)).is(204);
    finish(rival).is(200);
    assert_ne!(finish(observer).is(200)["identity"], "one");
    assert!(shell.run("lockstead elect who catalog/e").contains("two"));
}

fn http_workflows_run_through_any_instance(shell: &Shell) {
    let one = Api::start(shell, "");
    let two = Api::start(shell, "");
    let graph = json!({ "tasks": [{ "id": "a", "type": "t", "backoff": "0s" }, { "id": "b", "type": "t", "after": ["a"], "timeout": "20s" }] });
    one.own("PUT runs/r", graph.clone()).is(200);
    two.own("PUT runs/r", graph).is(200);
    let claim =
        |api: &Api| api.own("POST tasks/claim", json!({ "type": "t", "wait_ms": 60_000 })).is(200);

    let failed = claim(&one)["fence"].clone();
    two.own("POST tasks/complete", json!({ "fence": failed, "error": "no luck" })).is(204);
    let attempt = claim(&two);
    one.own("POST tasks/heartbeat", json!({ "fence": failed })).is(410);
    one.own(
        "POST tasks/heartbeat",
        json!({ "fence": attempt["fence"], "progress": { "percent": 40 } }),
    )
    .is(200);
    assert_eq!(two.get("runs/r")["tasks"][0]["progress"]["percent"], 40);
    one.fenced(&attempt).is(204);
    one.call("shop", "POST shop/tasks/complete", json!({ "fence": attempt["fence"] }))
        .fails(400, "not the fence of a task");
    one.own("POST tasks/complete", json!({ "fence": attempt["fence"], "result": 7 })).is(204);

    let child = claim(&one);
    assert_eq!(child["task"]["results"], json!({ "a": 7 }));
    let [valid_for, timeout] = ["valid_for_ms", "times_out_after_ms"].map(|ms| child[ms].as_u64());
    assert!(valid_for.unwrap() <= timeout.unwrap() && attempt["times_out_after_ms"].is_null());
    let waiter = two.begin("GET runs/r?wait_ms=60000", NULL);
    one.own("POST tasks/complete", json!({ "fence": child["fence"] })).is(204);
    let run = finish(waiter).is(200);
    assert_eq!(
        (&run["state"], &run["results"]),
        (&json!("succeeded"), &json!({ "a": 7, "b": null }))
    );
    two.own("POST tasks/claim", json!({ "type": "t" })).is(204);
}

fn a_thousand_waiters_hold_up_no_read_and_more_are_refused(shell: &Shell) {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let mut api = Api::start(shell, "--max-waiters 1000");
    api.own("PUT collections/items/documents/k", json!({})).is(204);
    let held = api.own("POST locks/l/acquire", json!({ "lease_ms": 600_000 })).is(200);
    let waiters: Vec<_> = (0..1000).map(|n| api.wait_for_lock("l", &n.to_string())).collect();
    await_waiters(&api, 1000);
    api.get("collections/items/documents/k");
    api.own("POST locks/l/renew", token(&held)).is(200);
    finish(api.wait_for_lock("l", "one too many")).fails(429, "waiting already");

    // A drain sends the waiters elsewhere, and leaves the holder its lock.
    api.job.signal(Signal::SIGTERM);
    waiters.into_iter().for_each(|waiter| finish(waiter).fails(503, "is stopping"));
    assert_eq!(api.job.exit_code(), Some(0));
    let left = Api::start(shell, "").get("locks/l");
    assert_eq!((&left["holders"][0]["token"], &left["waiters"]), (&held["token"], &json!([])));
}

fn http_documents_are_locked_by_an_owner_that_may_enter_again(shell: &Shell) {
    let api = Api::start(shell, "");
    let document = "collections/teams/documents/maps";
    api.own("POST collections/items/documents/a/lock/acquire", NULL).fails(400, "lockable");
    api.own("PUT collections/teams?wait_ms=30000", json!({ "lockable": true })).is(200);
    let acquire =
        |owner| api.own(&format!("POST {document}/lock/acquire"), json!({ "owner": owner }));
    let held = acquire("ada").is(200);
    assert_eq!(acquire("ada").is(200)["token"], held["token"]);

    let fence = [("Lockstead-Fence", held["fence"].as_str().unwrap())];
    let write = || api.send("catalog", &format!("PUT catalog/{document}"), &fence, "{}".into());
    api.own(&format!("POST {document}/lock/release"), token(&held)).is(204);
    acquire("bob").is(423);
    api.own(&format!("POST {document}/lock/renew"), token(&held)).is(200);
    write().is(204);
    api.own(&format!("POST {document}/lock/release"), token(&held)).is(204);
    write().is(410);
    acquire("bob").is(200);
}

fn the_advice_to_renew_holds_after_a_long_wait(shell: &Shell) {
    let api = Api::start(shell, "");
    let held = api.own("POST locks/l/acquire", json!({ "min_hold_ms": 4000 })).is(200);
    api.own("POST locks/l/release", token(&held)).is(204);
    let next =
        api.own("POST locks/l/acquire", json!({ "wait_ms": 60_000, "lease_ms": 1200 })).is(200);
    assert!(next["renew_after_ms"].as_u64().unwrap() <= 250, "{next}");
}

fn a_claim_can_be_repeated(shell: &Shell) {
    let first = Api::start(shell, "");
    let second = Api::start(shell, "");
    let tasks = json!([{ "id": "a", "type": "t" }, { "id": "b", "type": "t" }]);
    first.own("POST runs", json!({ "tasks": tasks })).is(200);
    let claim = json!({ "type": "t", "request_id": "r", "wait_ms": 30_000 });
    let claimed = first.own("POST tasks/claim", claim.clone()).is(200);
    assert!((1..=9375).contains(&claimed["renew_after_ms"].as_u64().unwrap()));
    assert_eq!(second.own("POST tasks/claim", claim).is(200)["fence"], claimed["fence"]);
}
