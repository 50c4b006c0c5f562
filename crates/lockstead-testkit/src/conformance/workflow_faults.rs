//! Runs while workers, notifications and the store fail.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{TryStreamExt, future::join_all};
use lockstead::{
    ErrorKind::LockLost,
    Value, json,
    lock::DEFAULT_LEASE as LEASE,
    workflow::{Attempt, Graph, RunState},
};
use lockstead_core::seam::{Durability, RecordWrite};

use super::{
    Cases, assert_fails, body,
    workflows::{claim, claimant, ending, succeed, summary, task, work},
};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::World,
};

pub(super) const CASES: Cases = named_async![
    a_paused_worker_is_deposed_once_and_its_result_and_writes_are_refused,
    a_task_that_is_not_idempotent_is_never_started_again_unasked,
    a_task_that_kills_its_worker_is_parked_at_the_limit,
    a_deleted_or_corrupt_run_is_reported_and_holds_up_no_other,
    runs_end_although_the_store_goes_away_during_recovery,
    a_lost_reply_at_any_write_starts_and_records_nothing_twice,
    a_claim_that_nobody_waits_for_is_given_back,
    a_run_can_be_claimed_at_once_although_its_notice_came_before_the_reply,
    wall_clocks_depose_nobody,
    a_worker_that_thaws_leaves_a_healthy_ones_fence_alone,
    claiming_reads_nothing_of_runs_that_have_ended,
];

async fn a_paused_worker_is_deposed_once_and_its_result_and_writes_are_refused(world: &World) {
    let [paused, one, two] = world.clients().await;
    let workflows = paused.service.workflows();
    let run = one
        .service
        .workflows()
        .submit(&Graph::new([task("a"), task("b").after(["a"])]))
        .await
        .unwrap();
    let old = claim(&workflows).await.unwrap();
    let items = paused.collection("items").fenced(&old);
    items.upsert("k", json!({ "by": "old" })).await.unwrap();
    paused.faults.cut_off();

    let starts = Arc::new(AtomicUsize::new(0));
    let key = old.idempotency_key.clone();
    let recoverer = |client| {
        let starts = Arc::clone(&starts);
        let old = old.clone();
        work(world, client, move |attempt: Attempt| {
            starts.fetch_add(1, Relaxed);
            std::future::ready(Ok(json!([attempt.idempotency_key, old.remaining().is_zero()])))
        })
    };
    let _recoverers = (recoverer(&one).await, recoverer(&two).await);
    assert_eq!(ending(world, &run).await, "succeeded a:succeeded:2 b:succeeded:1");
    assert!(world.now() >= LEASE && starts.load(Relaxed) == 2);

    paused.faults.heal();
    assert_fails(items.upsert("k", json!({ "by": "late" })).await, LockLost, "refused the fence");
    assert_fails(
        world.until(workflows.complete(old.fence(), Ok(json!("late")))).await.0,
        LockLost,
        "no longer has",
    );
    assert_eq!(run.result("a").await.unwrap(), Some(json!([key, true])));
    assert_eq!(body(&one.collection("items"), "k").await, Some(json!({ "by": "old" })));
}

async fn a_task_that_is_not_idempotent_is_never_started_again_unasked(world: &World) {
    let [dead, other] = world.clients().await;
    let graph =
        Graph::new([task("pay").with(|task| task.idempotent = false), task("tell").after(["pay"])]);
    let run = other.service.workflows().submit(&graph).await.unwrap();
    claim(&dead.service.workflows()).await.unwrap();
    dead.faults.cut_off();
    // Whoever waits notices, with no worker about.
    assert_eq!(ending(world, &run).await, "parked pay:parked:1 tell:skipped:0");

    let _worker = work(world, &other, async |attempt| match attempt.attempt {
        2 => Err("declined".into()),
        _ => Ok(Value::Null),
    })
    .await;
    run.retry().await.unwrap();
    assert_eq!(ending(world, &run).await, "failed pay:failed:2 tell:skipped:0");
}

async fn a_task_that_kills_its_worker_is_parked_at_the_limit(world: &World) {
    let operator = world.client().await.service.workflows();
    let run = operator.submit(&Graph::new([task("poison")])).await.unwrap();
    let claimant =
        lockstead::workflow::ClaimOptions { lease: Duration::from_secs(2), ..claimant() };
    for attempt in 1..=4 {
        let victim = world.client().await;
        let claimed =
            world.until(victim.service.workflows().claim(&claimant, Duration::MAX)).await.0;
        assert_eq!(claimed.unwrap().unwrap().attempt, attempt);
        victim.faults.cut_off();
    }
    let other = operator.submit(&Graph::new([task("fine")])).await.unwrap();
    let _worker = work(world, &world.client().await, async |_| Ok(Value::Null)).await;
    assert_eq!(ending(world, &other).await, "succeeded fine:succeeded:1");
    assert_eq!(ending(world, &run).await, "parked poison:parked:4");
    run.retry().await.unwrap();
    assert_eq!(ending(world, &run).await, "succeeded poison:succeeded:5");
}

async fn a_deleted_or_corrupt_run_is_reported_and_holds_up_no_other(world: &World) {
    let client = world.client().await;
    let backend = world.backend().await;
    let namespace = world.namespace();
    let workflows = client.service.workflows();
    let graph = Graph::new([task("a"), task("b").after(["a"])]);
    client.faults.drop_notices(true);
    workflows.submit_as("corrupt state", &graph).await.unwrap();
    let fenced = client.collection("items").fenced(claim(&workflows).await.unwrap());
    fenced.upsert("k", json!({})).await.unwrap();
    for id in ["corrupt graph", "corrupt state", "deleted"] {
        workflows.submit_as(id, &graph).await.unwrap();
    }
    for record in backend.list_records(&namespace, "workflow/", "workflow0", 99).await.unwrap() {
        let is_state_of =
            |id: &str| record.key.starts_with("workflow/live/") && record.value.contains(id);
        if is_state_of("deleted") {
            let _ = backend.delete_record(&namespace, &record.key, None).await.unwrap();
        } else if is_state_of("corrupt state") || record.key.ends_with("corrupt graph") {
            let expect = Some(record.version);
            let value = "{\"format\": 1".into();
            let write = RecordWrite {
                or_within: None,
                key: record.key,
                expect,
                value,
                durability: Durability::Durable,
                notify: vec![],
            };
            let _ = backend.put_record(&namespace, write).await.unwrap();
        }
    }
    let _worker = work(world, &client, async |_| Ok(Value::Null)).await;
    let other = world.client().await.service.workflows().submit_as("fine", &graph).await.unwrap();
    assert_eq!(ending(world, &other).await, "succeeded a:succeeded:1 b:succeeded:1");

    let listed: Vec<_> = workflows.list(None).map_ok(|run| run.state).try_collect().await.unwrap();
    assert_eq!(
        listed,
        [RunState::Damaged, RunState::Damaged, RunState::Damaged, RunState::Succeeded]
    );
    let deleted = workflows.run("deleted");
    assert!(deleted.wait().await.unwrap().damage.unwrap().contains("its state is missing"));
    workflows.run("corrupt graph").remove().await.unwrap();
    for run in [deleted, workflows.run("corrupt state")] {
        run.cancel().await.unwrap();
        run.retry().await.unwrap();
        assert_eq!(ending(world, &run).await, "succeeded a:succeeded:1 b:succeeded:1");
    }
    assert_fails(fenced.upsert("k", json!({})).await, LockLost, "refused the fence");
    world.settle().await;
    let live = backend.list_records(&namespace, "workflow/live/", "workflow/live0", 9).await;
    assert_eq!(live.unwrap(), []);
}

async fn runs_end_although_the_store_goes_away_during_recovery(world: &World) {
    let [dead, old, new] = world.clients().await;
    let graph = Graph::new([task("a"), task("b").after(["a"])]);
    let mut runs = Vec::new();
    for _ in 0..3 {
        runs.push(new.service.workflows().submit(&graph).await.unwrap());
    }
    while claim(&dead.service.workflows()).await.is_some() {}
    dead.faults.cut_off();
    // A rolling deploy: two workers with the dead one's name.
    let _workers = join_all([&old, &new].map(|client| {
        let worker = client.service.workflows().worker().name(claimant().name);
        world.start(worker.handle("t", 2, async |_, _: Value| Ok(())).run())
    }))
    .await;
    world.pass(LEASE - Duration::from_secs(1)).await;
    [&old, &new].iter().for_each(|client| client.faults.cut_off());
    world.pass(2 * LEASE).await;
    [&old, &new].iter().for_each(|client| client.faults.heal());
    for run in runs {
        assert_eq!(ending(world, &run).await, "succeeded a:succeeded:2 b:succeeded:1");
    }
}

async fn a_lost_reply_at_any_write_starts_and_records_nothing_twice(world: &World) {
    let client = world.client().await;
    let starts = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&starts);
    let _worker =
        work(world, &client, move |_| std::future::ready(Ok(json!(counted.fetch_add(1, Relaxed)))))
            .await;
    let once = |id| task(id).with(|task| task.idempotent = false);
    let graph = Graph::new([once("a"), once("b").after(["a"])]);
    for (round, fault) in (0..16).zip([Fault::LoseReply, Fault::LandLate].into_iter().cycle()) {
        let mut writes = 0;
        client.faults.set(move |call| {
            let is_runs = matches!(call, Call::WriteRecord(key) if key.starts_with("workflow/"));
            writes += usize::from(is_runs);
            (is_runs && writes == round / 2 + 1).then_some(fault)
        });
        let run = world.until(client.service.workflows().submit(&graph)).await.0.unwrap();
        assert_eq!(ending(world, &run).await, "succeeded a:succeeded:1 b:succeeded:1", "{round}");
        client.faults.heal();
        world.pass(Duration::from_secs(3)).await;
        assert_eq!(starts.load(Relaxed), 2 * (round + 1), "{round}");
    }
}

async fn a_claim_that_nobody_waits_for_is_given_back(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    let run = workflows
        .submit(&Graph::new([task("a").with(|task| task.idempotent = false)]))
        .await
        .unwrap();
    client.faults.once(
        |call| matches!(call, Call::WriteRecord(key) if key.contains("live")),
        Fault::HangReply,
    );
    let claiming = workflows.clone();
    drop(world.start(async move { claim(&claiming).await }).await);
    world.settle().await;
    client.faults.heal();
    world.settle().await;
    assert_eq!(summary(&run.status().await.unwrap()), "running a:ready:0");
    assert_eq!(claim(&workflows).await.unwrap().attempt, 1);
}

async fn a_run_can_be_claimed_at_once_although_its_notice_came_before_the_reply(world: &World) {
    let [client, other] = world.clients().await;
    let workflows = client.service.workflows();
    let graph = Graph::new([task("a")]);
    assert!(claim(&workflows).await.is_none());
    // Time stands still, so hearing of this run shows that the watch is open.
    other.service.workflows().submit(&graph).await.unwrap();
    let _first = workflows.claim(&claimant(), Duration::MAX).await.unwrap().unwrap();
    world.settle().await;

    let (has_looked, mut looks) = tokio::sync::watch::channel(false);
    client.faults.set(move |call| match call {
        Call::WriteRecord(key) if key == "workflow/run/r" => Some(Fault::HangReply),
        Call::ReadRecord(key) if key.len() > "workflow/live/".len() && key.contains("live") => {
            has_looked.send_replace(true);
            Some(Fault::Hang)
        }
        _ => None,
    });
    let (submitted, ()) = tokio::join!(workflows.submit_as("r", &graph), async {
        looks.wait_for(|has_looked| *has_looked).await.unwrap();
        client.faults.heal();
    });
    submitted.unwrap();
    assert!(claim(&workflows).await.is_some());
}

async fn a_worker_that_thaws_leaves_a_healthy_ones_fence_alone(world: &World) {
    let [healthy, frozen] = world.clients().await;
    let workflows = healthy.service.workflows();
    let thawed = frozen.service.workflows();
    workflows.submit(&Graph::new([task("a"), task("b")])).await.unwrap();
    let attempt = claim(&workflows).await.unwrap();
    let items = healthy.collection("items").fenced(&attempt);
    items.upsert("k", json!({})).await.unwrap();
    let old = claim(&thawed).await.unwrap();
    world.settle().await;
    frozen.faults.set(|_| Some(Fault::Hang));
    frozen.faults.drop_notices(true);
    for _ in 0..3 {
        world.pass(LEASE / 2).await;
        workflows.heartbeat(attempt.fence(), None).await.unwrap();
    }
    // It acts on what it remembers, in which the other claim has stood still for a lease.
    frozen.faults.set(|_| None);
    let _ = world.until(thawed.heartbeat(old.fence(), None)).await;
    items.upsert("k", json!({})).await.unwrap();
}

async fn wall_clocks_depose_nobody(world: &World) {
    let [fast, slow] = world.clients().await;
    fast.clock.wall.set_skew(600);
    slow.clock.wall.set_skew(-600);
    let graph = Graph::new([task("a").with(|task| task.timeout = Some(4 * LEASE))]);
    let run = fast.service.workflows().submit(&graph).await.unwrap();
    let workflows = slow.service.workflows();
    let attempt = claim(&workflows).await.unwrap();
    let _rival = work(world, &fast, async |_| Ok(json!("rival"))).await;
    for _ in 0..4 {
        world.pass(LEASE / 2).await;
        workflows.heartbeat(attempt.fence(), None).await.unwrap();
    }
    succeed(&workflows, &attempt, json!("first")).await;
    world.settle().await;
    succeed(&workflows, &attempt, json!("repeated")).await;
    assert_eq!(run.result("a").await.unwrap(), Some(json!("first")));
}

async fn claiming_reads_nothing_of_runs_that_have_ended(world: &World) {
    let workflows = world.client().await.service.workflows();
    let graph = Graph::new([task("a")]);
    let mut costs = Vec::new();
    for ended in [1, 150] {
        for _ in 0..ended {
            workflows.submit(&graph).await.unwrap().cancel().await.unwrap();
        }
        workflows.submit(&graph).await.unwrap();
        world.settle().await;
        let worker = world.client().await;
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&calls);
        worker.faults.set(move |call| {
            // Whatever listed the definitions would pay for each.
            assert_ne!(*call, Call::ReadRecord("workflow/run/".into()));
            // The clean-up and the schedules are read in the background, whenever they get to that.
            let call = format!("{call:?}");
            let counts = call.contains("workflow/live/") || call.contains("workflow/run/");
            counted.fetch_add(usize::from(counts), Relaxed);
            None
        });
        let attempt = claim(&worker.service.workflows()).await.unwrap();
        costs.push(calls.load(Relaxed));
        succeed(&workflows, &attempt, Value::Null).await;
    }
    assert!(costs[1] <= costs[0] + 1 && costs[0] <= 6, "{costs:?}");
}
