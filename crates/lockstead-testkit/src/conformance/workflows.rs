//! Runs and their tasks, while nothing but tasks fails.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt};
use lockstead::{
    ErrorKind::{Conflict, Invalid, LockLost, NotFound},
    OnExistingData, Result, Store, Value, json,
    lock::DEFAULT_LEASE,
    workflow::{
        Attempt, ClaimOptions, Consequence, Event, Failure, Graph, MAX_RESULT_BYTES, MAX_TASKS,
        OnFailure, Run, RunState, RunStatus, Task, Workflows,
    },
};

use super::{Cases, assert_fails};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, Started, World},
};

pub(super) const CASES: Cases = named_async![
    a_task_sees_its_parents_results_and_workers_are_woken_by_notification,
    submitting_again_changes_nothing,
    a_repeated_claim_gets_its_task_again_through_any_process,
    bad_graphs_and_results_are_refused,
    a_result_that_was_refused_does_not_stand_in_for_the_next,
    tasks_go_by_version_priority_and_delay,
    a_failing_task_is_retried_with_backoff_and_then_stops_the_run,
    a_failure_can_let_the_run_continue,
    an_attempt_that_takes_too_long_is_dropped,
    cancelling_stops_workers_and_refuses_their_writes,
    a_task_waits_for_its_sub_run_through_a_retry_and_a_cancellation,
    sub_runs_of_failed_attempts_are_not_awaited_and_end_with_their_parent,
    events_tell_the_story_of_a_run,
    a_worker_keeps_to_its_concurrency_and_drains,
    runs_are_listed_apart_from_other_services_and_cleaned_up,
    a_run_of_a_thousand_tasks_finishes,
    a_copy_carries_runs_and_none_of_their_claims,
];

const SECOND: Duration = Duration::from_secs(1);

pub(super) fn task(id: &str) -> Task {
    Task::new(id, "t")
}

pub(super) fn claimant() -> ClaimOptions {
    ClaimOptions { kind: "t".into(), name: "worker".into(), lease: DEFAULT_LEASE }
}

/// The next task, if there is one without time passing.
pub(super) async fn claim(workflows: &Workflows) -> Option<Attempt> {
    workflows.claim(&claimant(), Duration::ZERO).await.unwrap()
}

pub(super) async fn succeed(workflows: &Workflows, attempt: &Attempt, result: Value) {
    workflows.complete(attempt.fence(), Ok(result)).await.unwrap();
}

/// Starts a worker for the type `t`.
pub(super) async fn work<F>(
    world: &World,
    client: &Client,
    handler: impl Fn(Attempt) -> F + Send + Sync + 'static,
) -> Started<Result<()>>
where
    F: Future<Output = Result<Value, Failure>> + Send + 'static,
{
    let worker = client.service.workflows().worker();
    world.start(worker.handle("t", 4, move |attempt, _: Value| handler(attempt)).run()).await
}

/// Each task as `id:state:attempts`.
pub(super) fn summary(status: &RunStatus) -> String {
    let tasks =
        status.tasks.iter().map(|task| format!(" {}:{}:{}", task.id, task.state, task.attempts));
    format!("{}{}", status.state, tasks.collect::<String>())
}

pub(super) async fn ending(world: &World, run: &Run) -> String {
    summary(&world.until(run.wait()).await.0.unwrap())
}

async fn a_task_sees_its_parents_results_and_workers_are_woken_by_notification(world: &World) {
    let [submitter, worker] = world.clients().await;
    let workflows = submitter.service.workflows();
    workflows.submit(&Graph::new([Task::new("creates the namespace", "other")])).await.unwrap();
    let _worker = work(world, &worker, async |attempt| {
        let sum: u64 = attempt.results.values().map(|result| result["sum"].as_u64().unwrap()).sum();
        let own = attempt.input.as_u64().unwrap() * attempt.run_input.as_u64().unwrap();
        Ok(json!({ "sum": sum + own, "padding": "x".repeat(if attempt.id == "b" { 5000 } else { 0 }) }))
    })
    .await;
    let tasks = [("a", &[][..]), ("b", &["a"]), ("c", &["a"]), ("d", &["b", "c"])];
    let graph =
        Graph::new(tasks.map(|(id, after)| task(id).after(after.iter().copied()).input(json!(1))));
    // No time passes, so nobody polls.
    let run = workflows.submit(&graph.input(json!(10))).await.unwrap();
    assert_eq!(run.wait().await.unwrap().state, RunState::Succeeded);
    assert_eq!(run.result("d").await.unwrap().unwrap()["sum"], 50);
    assert_eq!(run.results().await.unwrap()["b"]["padding"].as_str().unwrap().len(), 5000);
}

async fn submitting_again_changes_nothing(world: &World) {
    let [one, two] = world.clients().await.map(|client| client.service.workflows());
    let graph = Graph::new([task("a")]);
    let (first, second) = tokio::join!(one.submit_as("id", &graph), two.submit_as("id", &graph));
    let (run, _) = (first.unwrap(), second.unwrap());
    succeed(&one, &claim(&one).await.unwrap(), json!(1)).await;
    two.submit_as("id", &graph).await.unwrap();
    assert!(claim(&two).await.is_none());
    assert_eq!(ending(world, &run).await, "succeeded a:succeeded:1");
    assert_fails(one.submit_as("id", &Graph::new([task("b")])).await, Conflict, "another graph");
    assert_fails(run.retry().await, Conflict, "has succeeded");
}

async fn bad_graphs_and_results_are_refused(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    for (graph, phrase) in [
        (Graph::new([task("a").after(["b"]), task("b").after(["a"])]), "cycle: a after b after a"),
        (Graph::new((0..=MAX_TASKS).map(|n| task(&n.to_string()))), "1 to 2000 tasks"),
        (Graph::new([task("a").input(json!("x".repeat(5 << 20)))]), "over the limit of 4 MiB"),
        (
            Graph::new([task("a").input((0..120).fold(json!(0), |inner, _| json!([inner])))]),
            "nests",
        ),
    ] {
        assert_fails(workflows.submit_as("bad", &graph).await, Invalid, phrase);
    }
    assert_fails(workflows.run("bad").status().await, NotFound, "no run \"bad\"");

    let run = workflows.submit(&Graph::new([task("a")])).await.unwrap();
    let _worker = work(world, &client, async |_| Ok(json!("x".repeat(MAX_RESULT_BYTES)))).await;
    assert_eq!(ending(world, &run).await, "failed a:failed:1");
    assert!(
        run.status().await.unwrap().tasks[0]
            .error
            .as_ref()
            .unwrap()
            .contains("over the limit of 1 MiB")
    );
}

async fn a_result_that_was_refused_does_not_stand_in_for_the_next(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    let run = workflows.submit(&Graph::new([task("a")])).await.unwrap();
    let patient = ClaimOptions { lease: 10 * DEFAULT_LEASE, ..claimant() };
    let attempt = workflows.claim(&patient, Duration::ZERO).await.unwrap().unwrap();
    // As at a run's limit, the result's own record is written and the run does not take it.
    let is_runs = |call: &Call| matches!(call, Call::WriteRecord(key) if key.contains("live"));
    client.faults.set(move |call| is_runs(call).then_some(Fault::Refuse));
    let refused = workflows.complete(attempt.fence(), Ok(json!("x".repeat(5000))));
    assert!(world.until(refused).await.0.is_err());
    client.faults.heal();
    succeed(&workflows, &attempt, json!("y".repeat(200))).await;
    assert_eq!(run.result("a").await.unwrap(), Some(json!("y".repeat(200))));
}

async fn tasks_go_by_version_priority_and_delay(world: &World) {
    let workflows = world.client().await.service.workflows();
    let ranked = |id: &str, priority| task(id).with(|task| task.priority = priority);
    let late = ranked("late", 9).with(|task| task.delay = 10 * SECOND);
    workflows
        .submit(&Graph::new([ranked("low", -1), late, Task::new("v2", ("t", "2"))]))
        .await
        .unwrap();
    workflows.submit(&Graph::new([ranked("plain", 0), ranked("high", 5)])).await.unwrap();
    for id in ["high", "plain", "low"] {
        assert_eq!(claim(&workflows).await.unwrap().id, id);
    }
    assert!(claim(&workflows).await.is_none());
    let (late, waited) = world.until(workflows.claim(&claimant(), Duration::MAX)).await;
    assert_eq!((&*late.unwrap().unwrap().id, waited), ("late", 10 * SECOND));
    let newer = ClaimOptions { kind: ("t", "2").into(), ..claimant() };
    assert_eq!(workflows.claim(&newer, Duration::ZERO).await.unwrap().unwrap().id, "v2");
}

async fn a_failing_task_is_retried_with_backoff_and_then_stops_the_run(world: &World) {
    let client = world.client().await;
    let keys = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&keys);
    let _worker = work(world, &client, move |attempt| {
        seen.lock().unwrap().push(attempt.idempotency_key.clone());
        async move {
            match (&*attempt.id, attempt.attempt) {
                ("b", 1) => panic!("a bug"),
                ("b", ..=4) => Err("no luck".into()),
                _ => Ok(json!(attempt.attempt)),
            }
        }
    })
    .await;
    let graph = Graph::new([task("a"), task("b").after(["a"]), task("c").after(["b"])]);
    let run = client.service.workflows().submit(&graph).await.unwrap();
    assert_eq!(ending(world, &run).await, "failed a:succeeded:1 b:failed:4 c:skipped:0");
    assert_eq!(world.now(), (1 + 2 + 4) * SECOND);
    assert_eq!(run.status().await.unwrap().tasks[1].error.as_deref(), Some("no luck"));

    run.retry().await.unwrap();
    assert_eq!(ending(world, &run).await, "succeeded a:succeeded:1 b:succeeded:5 c:succeeded:1");
    let mut keys = keys.lock().unwrap().clone();
    keys.dedup();
    assert_eq!(keys.len(), 3);
}

async fn a_failure_can_let_the_run_continue(world: &World) {
    let client = world.client().await;
    let _worker = work(world, &client, async |attempt| match &*attempt.id {
        "chosen" => Err(Failure::new(Consequence::Continue, "optional")),
        "declared" => Err("spent".into()),
        _ => Ok(json!(attempt.errors)),
    })
    .await;
    let declared =
        task("declared").with(|task| (task.retries, task.on_failure) = (0, OnFailure::Continue));
    let graph = Graph::new([task("chosen"), declared, task("last").after(["chosen", "declared"])]);
    let run = client.service.workflows().submit(&graph).await.unwrap();
    assert_eq!(
        ending(world, &run).await,
        "succeeded chosen:failed:1 declared:failed:1 last:succeeded:1"
    );
    assert_eq!(
        run.result("last").await.unwrap(),
        Some(json!({ "chosen": "optional", "declared": "spent" }))
    );
}

async fn an_attempt_that_takes_too_long_is_dropped(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    let slow =
        Graph::new([task("a").with(|task| (task.timeout, task.retries) = (Some(40 * SECOND), 0))]);
    // Renewing does not help a worker that keeps no timer of its own.
    let run = workflows.submit(&slow).await.unwrap();
    let attempt = claim(&workflows).await.unwrap();
    let mut promised = Vec::new();
    while let Ok(valid_for) = workflows.heartbeat(attempt.fence(), None).await {
        promised.push(valid_for.as_secs());
        world.pass(10 * SECOND).await;
    }
    assert_eq!(promised, [37, 30, 20, 10]);
    // At the first poll after its grace.
    let deposed_at = SECOND * (40 * SECOND + attempt.grace()).as_secs_f64().ceil() as u32;
    assert_eq!((ending(world, &run).await, world.now()), ("failed a:failed:1".into(), deposed_at));

    let brief = task("a").with(|task| (task.timeout, task.retries) = (Some(2 * SECOND), 0));
    workflows.submit(&Graph::new([brief])).await.unwrap();
    let attempt = claim(&workflows).await.unwrap();
    attempt.progress(1, "").await.unwrap();
    assert_eq!((attempt.remaining(), attempt.time_left()), (2 * SECOND, Some(2 * SECOND)));

    let _worker = work(world, &client, |_| std::future::pending()).await;
    let (status, took) = world.until(workflows.submit(&slow).await.unwrap().wait()).await;
    assert_eq!(
        (status.unwrap().tasks[0].error.as_deref(), took),
        (Some("timed out after 40s"), 40 * SECOND)
    );
}

async fn cancelling_stops_workers_and_refuses_their_writes(world: &World) {
    let [operator, worker] = world.clients().await;
    let graph = Graph::new([task("a"), task("b").after(["a"])]);
    let run = operator.service.workflows().submit(&graph).await.unwrap();
    let attempt = claim(&worker.service.workflows()).await.unwrap();
    let items = worker.collection("items").fenced(&attempt);
    items.upsert("k", json!({})).await.unwrap();
    assert_fails(run.remove().await, Conflict, "cancel it first");

    run.cancel().await.unwrap();
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused the fence");
    assert!(world.until(attempt.lost()).await.1 < DEFAULT_LEASE / 2);
    let late = worker.service.workflows().complete(attempt.fence(), Ok(json!(1))).await;
    assert_fails(late, LockLost, "no longer has its task");
    assert_eq!(ending(world, &run).await, "cancelled a:cancelled:1 b:cancelled:0");
}

async fn a_task_waits_for_its_sub_run_through_a_retry_and_a_cancellation(world: &World) {
    let workflows = world.client().await.service.workflows();
    let run = workflows.submit(&Graph::new([task("a"), task("b").after(["a"])])).await.unwrap();
    let parent = claim(&workflows).await.unwrap();
    let inner = Graph::new([task("inner")]);
    let sub_run = parent.start_sub_run(&inner).await.unwrap();
    assert_eq!(parent.start_sub_run(&inner).await.unwrap().id(), sub_run.id());
    succeed(&workflows, &parent, json!("started")).await;
    assert_eq!(summary(&run.status().await.unwrap()), "running a:joining:1 b:waiting:0");

    let failure = Err(Failure::new(Consequence::Stop, "no"));
    workflows.complete(claim(&workflows).await.unwrap().fence(), failure).await.unwrap();
    assert_eq!(ending(world, &run).await, "failed a:failed:1 b:skipped:0");
    run.retry().await.unwrap();
    run.cancel().await.unwrap();
    assert_eq!(ending(world, &sub_run).await, "cancelled inner:cancelled:1");

    run.retry().await.unwrap();
    for id in ["inner", "b"] {
        let attempt =
            world.until(workflows.claim(&claimant(), Duration::MAX)).await.0.unwrap().unwrap();
        assert_eq!(attempt.id, id);
        succeed(&workflows, &attempt, Value::Null).await;
    }
    assert_eq!(ending(world, &run).await, "succeeded a:succeeded:1 b:succeeded:1");
}

async fn sub_runs_of_failed_attempts_are_not_awaited_and_end_with_their_parent(world: &World) {
    let workflows = world.client().await.service.workflows();
    let graph = Graph::new([task("a").with(|task| task.backoff = Duration::ZERO)]);
    let run = workflows.submit(&graph).await.unwrap();
    let first = claim(&workflows).await.unwrap();
    let stray = first.start_sub_run(&Graph::new([Task::new("first", "other")])).await.unwrap();
    workflows.complete(first.fence(), Err("no luck".into())).await.unwrap();

    let second = claim(&workflows).await.unwrap();
    let removed = second.start_sub_run(&Graph::new([Task::new("second", "other")])).await.unwrap();
    removed.cancel().await.unwrap();
    removed.remove().await.unwrap();
    succeed(&workflows, &second, Value::Null).await;
    assert_eq!(ending(world, &run).await, "failed a:failed:2");
    assert_eq!(ending(world, &stray).await, "cancelled first:cancelled:0");

    run.retry().await.unwrap();
    succeed(&workflows, &claim(&workflows).await.unwrap(), Value::Null).await;
    assert_eq!(ending(world, &run).await, "succeeded a:succeeded:3");
}

async fn events_tell_the_story_of_a_run(world: &World) {
    let [worker, observer] = world.clients().await.map(|client| client.service.workflows());
    worker.submit(&Graph::new([Task::new("earlier", "other")])).await.unwrap();
    let mut all = observer.events().await.unwrap();
    let run = worker.submit_as("r", &Graph::new([task("a")])).await.unwrap();
    let attempt = claim(&worker).await.unwrap();
    attempt.progress(40, "half way").await.unwrap();
    let names = |events: Vec<Event>| {
        events.iter().map(|event| json!(event)["event"].clone()).collect::<Value>()
    };
    let early = world.until((&mut all).take(3).try_collect()).await.0.unwrap();
    assert_eq!(names(early), json!(["run_started", "task_started", "task_progressed"]));

    succeed(&worker, &attempt, Value::Null).await;
    let late = world.until(all.take(2).try_collect()).await.0.unwrap();
    assert_eq!(names(late), json!(["task_ended", "run_ended"]));
    let whole = run.events().try_collect().await.unwrap();
    assert_eq!(names(whole), json!(["run_started", "task_started", "task_ended", "run_ended"]));
}

async fn a_worker_keeps_to_its_concurrency_and_drains(world: &World) {
    let client = world.client().await;
    let gate = Arc::new(tokio::sync::Semaphore::new(0));
    let graph = Graph::new((0..6).map(|n| task(&n.to_string())));
    let run = client.service.workflows().submit(&graph).await.unwrap();
    let open = Arc::clone(&gate);
    let worker = work(world, &client, move |_| {
        let gate = Arc::clone(&gate);
        async move { Ok(json!(gate.acquire().await.is_ok())) }
    })
    .await;
    // Held for longer than a lease, so it renews.
    world.pass(2 * DEFAULT_LEASE).await;
    let store = client.store.clone();
    let shutdown = world.start(async move { store.shutdown().await }).await;
    assert!(shutdown.is_pending());
    open.add_permits(6);
    assert_eq!((worker.await, shutdown.await), (Ok(()), Ok(())));
    let left = world.client().await.service.workflows().run(run.id()).status().await.unwrap();
    assert_eq!(
        summary(&left),
        "running 0:succeeded:1 1:succeeded:1 2:succeeded:1 3:succeeded:1 4:ready:0 5:ready:0"
    );
}

async fn runs_are_listed_apart_from_other_services_and_cleaned_up(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    let other = client.store.service("other").unwrap().workflows();
    for (id, keep) in [("brief", 60), ("kept", 3600)] {
        let mut graph = Graph::new([task("a")]);
        graph.keep = keep * SECOND;
        workflows.submit_as(id, &graph).await.unwrap();
        assert!(claim(&other).await.is_none());
        succeed(&workflows, &claim(&workflows).await.unwrap(), json!("x".repeat(1000))).await;
    }
    workflows.submit_as("open", &Graph::new([task("a")])).await.unwrap();
    world.settle().await;
    let ids = async |workflows: &Workflows| -> Vec<String> {
        workflows.list(None).map_ok(|run| run.id).try_collect().await.unwrap()
    };
    assert_eq!(
        (ids(&workflows).await.join(" "), ids(&other).await.len()),
        ("brief kept open".into(), 0)
    );

    assert_eq!(workflows.clean().await.unwrap(), 0);
    client.clock.wall.set_skew(61);
    assert_eq!(workflows.clean().await.unwrap(), 1);
    workflows.run("open").cancel().await.unwrap();
    for id in ids(&workflows).await {
        workflows.run(id).remove().await.unwrap();
    }
    world.settle().await;
    let left =
        world.backend().await.list_records(&world.namespace(), "workflow/", "workflow0", 9).await;
    assert_eq!(
        Vec::from_iter(left.unwrap().into_iter().map(|record| record.key)),
        ["workflow/history"]
    );
}

async fn a_run_of_a_thousand_tasks_finishes(world: &World) {
    let workflows = world.client().await.service.workflows();
    let ids: Vec<_> = (0..999).map(|n| n.to_string()).collect();
    let graph = Graph::new(ids.iter().map(|id| task(id)).chain([task("last").after(&ids)]));
    let run = workflows.submit(&graph).await.unwrap();
    let count = async |attempt: Attempt, _: Value| Ok(attempt.results.len());
    let _worker = world.start(workflows.worker().handle("t", 200, count).run()).await;
    assert_eq!(run.wait().await.unwrap().state, RunState::Succeeded);
    assert_eq!(run.result("last").await.unwrap(), Some(json!(999)));
}

async fn a_copy_carries_runs_and_none_of_their_claims(world: &World) {
    let file = Store::open("memory:").await.unwrap().service("shop").unwrap();
    let target = world.client().await;
    let before = file.workflows();
    before.submit_as("r", &Graph::new([task("a"), task("b").after(["a"])])).await.unwrap();
    succeed(&before, &claim(&before).await.unwrap(), json!("x".repeat(1000))).await;
    let old = claim(&before).await.unwrap();
    file.copy_to(&target.service, OnExistingData::Refuse, |_| {}).await.unwrap();

    let after = target.service.workflows();
    let (new, waited) = world.until(after.claim(&claimant(), Duration::MAX)).await;
    let new = new.unwrap().unwrap();
    assert!(new.attempt == 2 && new.results == old.results && waited < DEFAULT_LEASE / 2);
    assert!(new.fence().token() > old.fence().token());
}

async fn a_repeated_claim_gets_its_task_again_through_any_process(world: &World) {
    let [first, second] = world.clients().await;
    let [here, there] = [&first, &second].map(|client| client.service.workflows());
    let claim_as = async |workflows: &Workflows, request| {
        workflows.claim_as(request, &claimant(), Duration::ZERO).await.unwrap()
    };
    let requests = async || {
        let range = ["workflow/request/", "workflow/request0"];
        let backend = world.backend().await;
        backend.list_records(&world.namespace(), range[0], range[1], 9).await.unwrap().len()
    };
    let timed = Graph::new([task("a").with(|task| task.timeout = Some(100 * SECOND))]);
    let run = here.submit_as("one", &timed).await.unwrap();
    let claimed = claim_as(&here, "r").await.unwrap();
    here.submit_as("two", &Graph::new([task("b").with(|task| task.priority = 9)])).await.unwrap();

    world.pass(30 * SECOND).await;
    let again = claim_as(&there, "r").await.unwrap();
    assert_eq!((again.fence(), again.attempt), (claimed.fence(), 1));
    assert_eq!(again.time_left(), Some(70 * SECOND));
    // The repetition has renewed it.
    world.pass(30 * SECOND).await;
    assert_eq!(claim_as(&there, "other").await.unwrap().id, "b");
    assert_eq!(requests().await, 2);
    succeed(&there, &again, json!(1)).await;
    assert_eq!(ending(world, &run).await, "succeeded a:succeeded:1");
    assert_eq!(requests().await, 1);
    assert!(claim_as(&here, "r").await.is_none());
}
