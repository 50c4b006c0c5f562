//! Alarms: each comes when it should, and goes only when its cause does.

use std::time::Duration;

use lockstead::{
    Environment, OnInUse, Value, json,
    lock::DEFAULT_LEASE,
    monitor::{Coverage, Monitor, Severity},
    seam::Step,
    workflow::{Consequence, Failure, Graph, RunFilter, Schedule, Workflows},
};

use super::{
    Cases,
    workflows::{claim, succeed, task, work},
};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, SERVICE, UniqueIndexes, World},
};

pub(super) const CASES: Cases = named_async![
    a_failed_run_is_an_alarm_until_it_is_retried_or_removed,
    work_that_no_worker_does_is_an_alarm,
    a_dead_holder_is_found_among_many_and_in_any_environment,
    routine_clean_ups_leave_a_dead_leader_and_a_failure_to_be_seen,
    missing_and_failed_storage_is_an_alarm,
    storage_that_is_as_declared_is_no_alarm_to_a_monitor_without_the_manifest,
    what_cannot_be_read_is_unknown_and_keeps_its_last_value,
    looking_leaves_an_environment_idle,
    a_survey_reads_no_more_for_runs_and_locks_that_are_over,
];

const MINUTE: Duration = Duration::from_secs(60);
const MANIFEST: &str =
    "[services.shop.collections.items]\nindexes = [{ name = 'n', fields = ['n'] }]";

/// Tests share a server, so this keeps to the client's own environment.
fn monitor(client: &Client) -> Monitor {
    let services = Some(vec![SERVICE.parse().unwrap()]);
    Monitor::new(
        &client.store,
        Coverage { services, own_environment_only: true, ..Coverage::default() },
    )
}

/// Each alarm as its name and its message.
async fn alarms(monitor: &Monitor) -> Vec<String> {
    let survey = monitor.survey().await;
    let alarms = survey.alarms.iter();
    alarms
        .map(|one| format!("{}: {}", one.name.as_deref().unwrap_or_default(), one.message))
        .collect()
}

async fn run_to_its_end(workflows: &Workflows, id: &str, error: Option<&str>) {
    let mut graph = Graph::new([task("a")]);
    graph.keep = if error.is_some() { 60 * MINUTE } else { 600 * MINUTE };
    let run = workflows.submit_as(id, &graph).await.unwrap();
    let attempt = claim(workflows).await.unwrap();
    let ending = error.map_or(Ok(Value::Null), |error| Err(Failure::new(Consequence::Stop, error)));
    workflows.complete(attempt.fence(), ending).await.unwrap();
    run.wait().await.unwrap();
}

async fn a_failed_run_is_an_alarm_until_it_is_retried_or_removed(world: &World) {
    let client = world.client().await;
    let workflows = client.service.workflows();
    let monitor = monitor(&client);
    let error = "a long story. ".repeat(200);
    for id in ["Old", "new"] {
        run_to_its_end(&workflows, id, Some(&error)).await;
        world.pass(Duration::from_secs(1)).await;
    }
    for id in 0..7 {
        run_to_its_end(&workflows, &id.to_string(), None).await;
    }
    assert_eq!(alarms(&monitor).await, ["new: The run has failed", "Old: The run has failed"]);

    let survey = monitor.survey().await;
    let found =
        Monitor::runs(&[&survey.services[0]], &RunFilter::default(), "oLD", 5, None).await.unwrap();
    let [(_, _, old)] = &found.runs[..] else { panic!("{found:?}") };
    assert_eq!(survey.alarms[1].since_ms, old.ended_ms);
    assert_eq!(old.culprit().unwrap().error, Some(error));

    workflows.run("Old").remove().await.unwrap();
    workflows.run("new").retry().await.unwrap();
    assert_eq!(alarms(&monitor).await, [""; 0]);
}

async fn work_that_no_worker_does_is_an_alarm(world: &World) {
    let [client, worker] = world.clients().await;
    let workflows = client.service.workflows();
    let monitor = monitor(&client);
    workflows.submit_as("lost", &Graph::new([task("a")])).await.unwrap();
    let _attempt = claim(&worker.service.workflows()).await.unwrap();
    worker.faults.cut_off();
    for id in ["first", "second"] {
        workflows.submit_as(id, &Graph::new([task("a")])).await.unwrap();
        world.pass(Duration::from_secs(1)).await;
    }
    let mut schedule = Schedule::new("* * * * *", Graph::new([task("a")]));
    schedule.in_branches = true;
    workflows.schedule("often").declare(&schedule).await.unwrap();
    assert_eq!(alarms(&monitor).await, [""; 0]);

    world.jump(11 * MINUTE).await;
    let expected = [
        "often: The schedule is overdue",
        "lost: The run's worker has stopped, and no other has taken over",
        "first: No worker takes the run's task of type \"t\"",
    ];
    assert_eq!(alarms(&monitor).await, expected);

    workflows.schedule("often").pause().await.unwrap();
    workflows.run("lost").cancel().await.unwrap();
    for _ in 0..2 {
        succeed(&workflows, &claim(&workflows).await.unwrap(), json!(1)).await;
    }
    assert_eq!(alarms(&monitor).await, [""; 0]);
}

async fn a_dead_holder_is_found_among_many_and_in_any_environment(world: &World) {
    let name = format!("s{:x}", rand::random::<u64>());
    let [living, dead] = world.clients().await;
    let service = living.store.service(&name).unwrap();
    let mut guards = Vec::new();
    for lock in 0..20 {
        guards.push(service.lock(lock.to_string()).acquire().await.unwrap());
    }
    let _stuck = dead.store.service(&name).unwrap().lock("stuck").acquire().await.unwrap();
    world.settle().await;
    dead.faults.cut_off();

    let operator = world.client_with(|builder| builder.environment(Environment::default())).await;
    let coverage = Coverage { services: Some(vec![service.name().clone()]), ..Coverage::default() };
    let monitor = Monitor::new(&operator.store, coverage);
    assert_eq!(monitor.survey().await.services[1].locks.items().len(), 21);
    assert_eq!(alarms(&monitor).await, [""; 0]);
    world.pass(DEFAULT_LEASE + Duration::from_secs(1)).await;
    assert_eq!(alarms(&monitor).await, ["stuck: The lock's holder has stopped renewing"]);
    assert_eq!(monitor.survey().await.alarms[0].environment.as_ref(), Some(service.environment()));

    service.lock("stuck").revoke(None).await.unwrap();
    assert_eq!(alarms(&monitor).await, [""; 0]);
}

async fn routine_clean_ups_leave_a_dead_leader_and_a_failure_to_be_seen(world: &World) {
    let [living, dead] = world.clients().await;
    let _term = dead.service.election_lock("lead").acquire().await.unwrap();
    dead.faults.cut_off();
    let workflows = living.service.workflows();
    run_to_its_end(&workflows, "failed", Some("no")).await;
    world.jump(120 * MINUTE).await;
    let _worker = work(world, &living, async |_| Ok(Value::Null)).await;
    for _ in 0..3 {
        world.jump(5 * MINUTE).await;
        world.pass(DEFAULT_LEASE + Duration::from_secs(5)).await;
    }
    let monitor = monitor(&living);
    assert_eq!(
        alarms(&monitor).await,
        ["lead: The leader has stopped renewing", "failed: The run has failed"]
    );
    assert_eq!(workflows.clean().await.unwrap(), 1);
}

async fn storage_that_is_as_declared_is_no_alarm_to_a_monitor_without_the_manifest(world: &World) {
    let manifest = "[services.shop.collections.items]
        source = 'all'
        type = { field = 'kind', value = 'item' }
        public = ['n']
        lockable = true
        indexes = [{ name = 'a', fields = ['n', 'tags[]'] }, { name = 'b', fields = ['lines[].sku'] }]";
    world.declaring(manifest).await.service.apply(MINUTE, |_| {}).await.unwrap();
    assert_eq!(alarms(&monitor(&world.client().await)).await, [""; 0]);
}

async fn missing_and_failed_storage_is_an_alarm(world: &World) {
    let declaring = world.declaring(MANIFEST).await;
    let [with_manifest, without] = [monitor(&declaring), monitor(&world.client().await)];
    let missing = "items: The collection is missing";
    assert_eq!(alarms(&with_manifest).await.last().unwrap(), missing);
    declaring.service.apply(MINUTE, |_| {}).await.unwrap();
    assert_eq!(alarms(&with_manifest).await, [""; 0]);

    if world.unique_indexes == UniqueIndexes::Enforced {
        for key in ["a", "b"] {
            declaring.collection("items").upsert(key, json!({ "sku": 1 })).await.unwrap();
        }
        let other = world.declaring(&MANIFEST.replace("['n']", "['sku'], unique = true")).await;
        other.service.apply(MINUTE, |_| {}).await.unwrap_err();
        assert_eq!(alarms(&with_manifest).await, ["items: The index (sku) unique has failed"]);
        assert!(declaring.service.plan().await.unwrap().iter().all(|item| !item.is_pending()));
        declaring.service.apply(MINUTE, |_| {}).await.unwrap();
    }

    assert_eq!(alarms(&without).await, [""; 0]);
    let backend = world.backend().await;
    let items: lockstead::CollectionName = "items".parse().unwrap();
    backend.apply(&world.namespace(), &Step::DropIndex(items.clone(), "n".into())).await.unwrap();
    assert_eq!(alarms(&without).await, ["items: The index (n) is missing"]);
    backend.apply(&world.namespace(), &Step::DropCollection(items)).await.unwrap();
    assert_eq!(alarms(&with_manifest).await, [missing]);
    assert_eq!(alarms(&without).await, [missing]);
    world.declaring("[services.shop]").await.service.prune(&[]).await.unwrap();
    assert_eq!(alarms(&without).await, [""; 0]);
}

async fn what_cannot_be_read_is_unknown_and_keeps_its_last_value(world: &World) {
    let [holder, operator] = world.clients().await;
    let _guard = holder.service.lock("held").acquire().await.unwrap();
    let monitor = monitor(&operator);
    let before = monitor.survey().await;
    world.pass(Duration::from_secs(2)).await;
    let is_of_locks =
        |call: &Call| matches!(call, Call::ReadRecord(key) if key.starts_with("lock/"));
    operator.faults.set(move |call| is_of_locks(call).then_some(Fault::Refuse));

    let survey = monitor.survey().await;
    let [alarm] = &survey.alarms[..] else { panic!("{:?}", survey.alarms) };
    assert_eq!((alarm.severity, &*alarm.message), (Severity::Unknown, "Not known: locks"));
    let locks = &survey.services[0].locks;
    assert_eq!((&*locks.items()[0].name, locks.time_ms), ("held", before.time_ms));
    operator.faults.heal();
    assert!(monitor.survey().await.is_complete());
}

async fn looking_leaves_an_environment_idle(world: &World) {
    let name = format!("s{:x}", rand::random::<u64>());
    let user = world.client().await;
    let service = user.store.service(&name).unwrap();
    service.collection("items").unwrap().upsert("k", json!({})).await.unwrap();
    user.store.shutdown().await.unwrap();
    world.jump(60 * MINUTE).await;

    let looker = world.client_with(|builder| builder.only_looking()).await;
    let service = looker.store.service(&name).unwrap();
    service.status().await.unwrap();
    let coverage = Coverage { services: Some(vec![service.name().clone()]), ..Coverage::default() };
    assert_eq!(alarms(&Monitor::new(&looker.store, coverage)).await, [""; 0]);
    world.settle().await;
    let usage = &service.environments().await.unwrap()[0];
    assert_eq!((usage.idle, usage.is_in_use), (60 * MINUTE, false));
    service.drop_environment(service.environment(), OnInUse::Refuse).await.unwrap();
}

async fn a_survey_reads_no_more_for_runs_and_locks_that_are_over(world: &World) {
    let [client, operator] = world.clients().await;
    let workflows = client.service.workflows();
    run_to_its_end(&workflows, "failed", Some("no")).await;
    let monitor = monitor(&operator);
    let bytes_read = async || {
        world.pass(Duration::from_secs(1)).await;
        let before = operator.faults.record_bytes_read();
        assert_eq!(alarms(&monitor).await.len(), 1);
        operator.faults.record_bytes_read() - before
    };
    let first = bytes_read().await;
    let second = bytes_read().await;
    assert!(second < first, "the failed run is read again");
    for id in (0..20).map(|id| id.to_string()) {
        run_to_its_end(&workflows, &id, None).await;
        client.service.lock(id).acquire().await.unwrap().release().await.unwrap();
    }
    assert_eq!(bytes_read().await, second);
}
