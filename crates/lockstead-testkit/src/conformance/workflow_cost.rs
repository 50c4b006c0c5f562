//! What workflows read and write when runs are large or many.

use std::time::{Duration, SystemTime};

use lockstead::{
    ErrorKind::Invalid,
    Value, json,
    lock::DEFAULT_LEASE,
    workflow::{Attempt, ClaimOptions, Graph, RunFilter, RunState, Task},
};
use lockstead_core::seam::ValueFilter;

use super::{
    Cases, assert_fails,
    workflows::{claim, claimant, ending, succeed, task, work},
};
use crate::{clock::WALL_AT_START, named_async, world::World};

pub(super) const CASES: Cases = named_async![
    an_idle_worker_reads_nothing_of_runs_that_it_cannot_work_on,
    a_worker_of_another_type_takes_a_task_from_a_dead_one,
    a_long_run_keeps_a_short_record_and_every_result,
    runs_are_listed_by_state_and_time_newest_first,
];

async fn an_idle_worker_reads_nothing_of_runs_that_it_cannot_work_on(world: &World) {
    let [submitter, idle] = world.clients().await;
    let _worker = work(world, &idle, async |_| Ok(Value::Null)).await;
    let workflows = submitter.service.workflows();
    let next_year = SystemTime::UNIX_EPOCH + WALL_AT_START + Duration::from_secs(365 * 86_400);
    workflows.submit(&Graph::new([task("a")]).start_at(next_year)).await.unwrap();
    world.pass(Duration::from_secs(3)).await;
    let before = idle.faults.record_bytes_read();
    for _ in 0..5 {
        workflows
            .submit(&Graph::new([Task::new("a", "other"), task("b").after(["a"])]))
            .await
            .unwrap();
    }
    let other = ClaimOptions { kind: "other".into(), ..claimant() };
    let attempt = workflows.claim(&other, Duration::ZERO).await.unwrap().unwrap();
    world.pass(Duration::from_secs(5)).await;
    assert_eq!(idle.faults.record_bytes_read(), before);

    succeed(&workflows, &attempt, Value::Null).await;
    assert_eq!(
        ending(world, &workflows.run(&attempt.run)).await,
        "succeeded a:succeeded:1 b:succeeded:1"
    );
}

async fn a_worker_of_another_type_takes_a_task_from_a_dead_one(world: &World) {
    let [dead, other, observer] = world.clients().await;
    let graph = Graph::new([task("a").with(|task| task.retries = 0)]);
    let run = observer.service.workflows().submit(&graph).await.unwrap();
    claim(&dead.service.workflows()).await.unwrap();
    dead.faults.cut_off();
    let options = ClaimOptions { kind: "other".into(), ..claimant() };
    assert!(other.service.workflows().claim(&options, Duration::ZERO).await.unwrap().is_none());
    for _ in 0..3 {
        world.jump(DEFAULT_LEASE).await;
        world.pass(Duration::from_secs(2)).await;
    }
    assert_eq!(run.status().await.unwrap().state, RunState::Parked);
}

async fn a_long_run_keeps_a_short_record_and_every_result(world: &World) {
    let workflows = world.client().await.service.workflows();
    let ids = || (0..100).map(|place: u32| place.to_string());
    let chain = (0..100_u32).map(|place| {
        task(&place.to_string()).after(place.checked_sub(1).map(|parent| parent.to_string()))
    });
    let last = task("last").after(ids()).with(|task| task.retries = 0);
    let run = workflows.submit(&Graph::new(chain.chain([last]))).await.unwrap();
    let mut attempts: Vec<Attempt> = Vec::new();
    for id in ids() {
        let attempt = claim(&workflows).await.unwrap();
        assert_eq!(
            attempt.results.values().next(),
            attempts.last().map(|parent| json!(parent.id)).as_ref()
        );
        succeed(&workflows, &attempt, json!(id)).await;
        attempts.push(attempt);
    }
    let backend = world.backend().await;
    let all = ValueFilter { below: "~".into(), words: Vec::new() };
    let live = backend
        .search_records(&world.namespace(), "workflow/live/", "workflow/live0", &all, 2)
        .await
        .unwrap();
    assert!(live[0].value.len() < 2000, "{}", live[0].value);
    // A report that is repeated is still known.
    succeed(&workflows, &attempts[0], json!("0")).await;

    run.cancel().await.unwrap();
    run.retry().await.unwrap();
    let last = claim(&workflows).await.unwrap();
    assert_eq!(last.results, ids().map(|id| (id.clone(), json!(id))).collect());
    succeed(&workflows, &last, Value::Null).await;
    let status = world.until(run.wait()).await.0.unwrap();
    assert!(status.tasks.iter().all(|task| task.attempts == 1));
    assert_eq!(run.result("7").await.unwrap(), Some(json!("7")));
    run.remove().await.unwrap();
    let left = backend
        .list_records(&world.namespace(), "workflow/result/", "workflow/result0", 1)
        .await
        .unwrap();
    assert_eq!(left, []);
}

async fn runs_are_listed_by_state_and_time_newest_first(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    let graph = Graph::new([task("a")]);
    // The run `N` ends in the Nth second, and the even ones are cancelled.
    for second in 0..12 {
        let run = workflows.submit_as(second.to_string(), &graph).await.unwrap();
        match second % 2 {
            0 => run.cancel().await.unwrap(),
            _ => succeed(&workflows, &claim(&workflows).await.unwrap(), Value::Null).await,
        }
        world.jump(Duration::from_secs(1)).await;
    }
    workflows.run("10").retry().await.unwrap();
    workflows.run("9").remove().await.unwrap();
    let at = |second| Some(SystemTime::UNIX_EPOCH + WALL_AT_START + Duration::from_secs(second));
    let all = RunFilter::default();
    for (filter, expected) in [
        (all, "10 11 8 7 6 5 4 3 2 1 0"),
        (RunFilter { state: Some(RunState::Running), ..all }, "10"),
        (RunFilter { state: Some(RunState::Cancelled), ..all }, "8 6 4 2 0"),
        (RunFilter { ended_since: at(7), ..all }, "11 8 7"),
        (
            RunFilter { state: Some(RunState::Succeeded), ended_since: at(3), ended_before: at(7) },
            "5 3",
        ),
    ] {
        let mut ids = Vec::new();
        let mut cursor = None;
        loop {
            let page = workflows.page(&filter, 3, cursor.as_deref()).await.unwrap();
            ids.extend(page.runs.into_iter().map(|run| run.id));
            let Some(next) = page.cursor else { break };
            cursor = Some(next);
        }
        assert_eq!(ids.join(" "), expected);
    }
    assert_fails(workflows.page(&all, 3, Some("nonsense")).await, Invalid, "cursor");

    let reader = world.client().await;
    reader
        .service
        .workflows()
        .page(&RunFilter { state: Some(RunState::Cancelled), ..all }, 1, None)
        .await
        .unwrap();
    assert!(reader.faults.record_bytes_read() < 1200, "{}", reader.faults.record_bytes_read());
}
