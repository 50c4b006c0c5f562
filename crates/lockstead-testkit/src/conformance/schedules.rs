//! Schedules, and runs that are submitted for a time.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use futures_util::TryStreamExt;
use lockstead::{
    ErrorKind::{Invalid, NotFound},
    Result, Value,
    schema::State,
    workflow::{Attempt, Graph, Missed, Overlap, Schedule, parse_time},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    Cases, assert_fails,
    workflows::{claim, succeed, task, work},
};
use crate::{
    clock::WALL_AT_START,
    faults::{Call, Fault},
    named_async,
    world::{Client, Started, World},
};

pub(super) const CASES: Cases = named_async![
    each_tick_starts_one_run_whatever_the_clocks_and_versions,
    the_clock_of_whoever_declares_or_resumes_is_not_trusted,
    after_an_outage_the_latest_tick_runs_or_all_do,
    a_tick_is_skipped_while_the_last_run_is_going_unless_that_is_allowed,
    a_paused_schedule_and_one_in_a_branch_do_not_fire,
    a_start_that_is_cut_short_at_any_write_is_finished_by_another_and_never_repeated,
    the_manifest_declares_schedules_and_pruning_removes_them,
    a_run_waits_for_its_time,
];

/// It takes thousands of steps, and is the same on every store, so only the model runs it.
pub(super) const LONG_CASES: Cases = named_async![a_year_of_ticks_has_one_run_each];

const MINUTE: Duration = Duration::from_secs(60);

/// A test's environment is a branch.
fn schedule(cron: &str) -> Schedule {
    Schedule::new(cron, Graph::new([task("a")])).with(|schedule| schedule.in_branches = true)
}

/// It takes five seconds, in which a worker confirms the schedule's start.
async fn declare(world: &World, client: &Client, schedule: &Schedule) {
    client.service.workflows().schedule("s").declare(schedule).await.unwrap();
    world.pass(Duration::from_secs(5)).await;
}

/// Moves on to ten seconds after a whole minute, and returns that minute.
async fn align(world: &World) -> SystemTime {
    let minute = WALL_AT_START.as_secs() / 60 + 1;
    world.jump(Duration::from_secs(minute * 60 + 10) - WALL_AT_START).await;
    SystemTime::UNIX_EPOCH + Duration::from_secs(minute * 60)
}

/// The ticks whose tasks have started.
#[derive(Clone, Default)]
struct Ticks(Arc<Mutex<Vec<SystemTime>>>);

impl Ticks {
    async fn worker(&self, world: &World, client: &Client) -> Started<Result<()>> {
        let ticks = self.clone();
        let note = move |attempt: Attempt| {
            ticks
                .0
                .lock()
                .unwrap()
                .push(parse_time(attempt.scheduled_for.as_ref().unwrap()).unwrap());
            std::future::ready(Ok(Value::Null))
        };
        work(world, client, note).await
    }

    /// Takes them, as minutes since a time.
    fn take(&self, since: SystemTime) -> Vec<u64> {
        let ticks = std::mem::take(&mut *self.0.lock().unwrap());
        ticks.iter().map(|tick| tick.duration_since(since).unwrap().as_secs() / 60).collect()
    }
}

/// Lets time pass in steps that are short enough not to be an outage.
async fn run_for(world: &World, duration: Duration) {
    for _ in 0..duration.as_secs() / 4 {
        world.jump(Duration::from_secs(4)).await;
    }
}

async fn each_tick_starts_one_run_whatever_the_clocks_and_versions(world: &World) {
    let start = align(world).await;
    let [right, slow, fast] = world.clients().await;
    declare(world, &right, &schedule("* * * * *")).await;
    slow.clock.wall.set_skew(-600);
    fast.clock.wall.set_skew(600);
    let ticks = Ticks::default();
    let first = (ticks.worker(world, &right).await, ticks.worker(world, &slow).await);
    world.pass(Duration::from_secs(5)).await;
    let _fast = ticks.worker(world, &fast).await;
    world.pass(Duration::from_secs(8)).await;
    run_for(world, MINUTE).await;
    let newer = Graph::new([task("newer")]);
    declare(world, &slow, &schedule("* * * * *").with(|schedule| schedule.workflow = newer)).await;
    run_for(world, MINUTE).await;
    let runs: Vec<_> = fast.service.workflows().list(None).try_collect().await.unwrap();
    assert_eq!(Vec::from_iter(runs.iter().map(|run| &*run.tasks[0].id)), ["a", "newer"]);

    // Left alone, the fast one catches up with its own clock, and leaves out no tick.
    drop(first);
    right.faults.cut_off();
    slow.faults.cut_off();
    run_for(world, 2 * MINUTE).await;
    let ticks = ticks.take(start);
    assert!(ticks.len() > 10 && ticks.iter().copied().eq(1..=ticks.len() as u64), "{ticks:?}");
}

async fn the_clock_of_whoever_declares_or_resumes_is_not_trusted(world: &World) {
    let start = align(world).await;
    let [worker, operator] = world.clients().await;
    let ticks = Ticks::default();
    let _worker = ticks.worker(world, &worker).await;
    operator.clock.wall.set_skew(3600);
    declare(
        world,
        &operator,
        &schedule("* * * * *").with(|schedule| schedule.missed = Missed::All),
    )
    .await;
    world.jump(MINUTE).await;
    let handle = operator.service.workflows().schedule("s");
    handle.pause().await.unwrap();
    world.jump(3 * MINUTE).await;
    operator.clock.wall.set_skew(-3600);
    world.pass(Duration::from_secs(2)).await;
    handle.resume().await.unwrap();
    world.pass(Duration::from_secs(4)).await;
    world.jump(MINUTE).await;
    world.pass(Duration::from_secs(2)).await;
    assert_eq!(ticks.take(start), [1, 5]);
}

async fn after_an_outage_the_latest_tick_runs_or_all_do(world: &World) {
    let start = align(world).await;
    let client = world.client().await;
    let ticks = Ticks::default();
    let _worker = ticks.worker(world, &client).await;
    for (missed, expected) in [(Missed::Latest, &[3][..]), (Missed::All, &[4, 5, 6])] {
        declare(world, &client, &schedule("* * * * *").with(|schedule| schedule.missed = missed))
            .await;
        world.jump(3 * MINUTE).await;
        world.pass(Duration::from_secs(8)).await;
        assert_eq!(ticks.take(start), expected);
    }
}

async fn a_tick_is_skipped_while_the_last_run_is_going_unless_that_is_allowed(world: &World) {
    align(world).await;
    let client = world.client().await;
    let workflows = client.service.workflows();
    // This makes it a worker, and one that leaves its tasks waiting.
    assert!(claim(&workflows).await.is_none());
    for (overlap, expected) in [(Overlap::Skip, 1), (Overlap::Allow, 3)] {
        declare(world, &client, &schedule("* * * * *").with(|schedule| schedule.overlap = overlap))
            .await;
        world.jump(MINUTE).await;
        world.jump(MINUTE).await;
        assert_eq!(workflows.list(None).try_collect::<Vec<_>>().await.unwrap().len(), expected);
        assert_eq!(workflows.schedule("s").status().await.unwrap().skipped, 1);
    }
}

async fn a_paused_schedule_and_one_in_a_branch_do_not_fire(world: &World) {
    let start = align(world).await;
    let client = world.client().await;
    let handle = client.service.workflows().schedule("s");
    let ticks = Ticks::default();
    let _worker = ticks.worker(world, &client).await;
    declare(world, &client, &schedule("* * * * *").with(|schedule| schedule.in_branches = false))
        .await;
    world.jump(MINUTE).await;
    handle.pause().await.unwrap();
    declare(world, &client, &schedule("* * * * *")).await;
    world.jump(MINUTE).await;
    assert_eq!(handle.status().await.unwrap().next_ms, None);
    handle.resume().await.unwrap();
    world.pass(Duration::from_secs(2)).await;
    world.jump(MINUTE).await;
    world.pass(Duration::from_secs(2)).await;
    assert_eq!(ticks.take(start), [3]);

    assert_fails(
        handle.declare(&schedule("* * * * *").zone("Mars")).await,
        Invalid,
        "no IANA time zone",
    );
    handle.remove().await.unwrap();
    assert_fails(handle.pause().await, NotFound, "has no schedule");
}

async fn a_start_that_is_cut_short_at_any_write_is_finished_by_another_and_never_repeated(
    world: &World,
) {
    let start = align(world).await;
    let ticks = Ticks::default();
    for survived in 0..4 {
        let [dying, other] = world.clients().await;
        declare(
            world,
            &other,
            &schedule("* * * * *").with(|schedule| schedule.workflow.keep = Duration::ZERO),
        )
        .await;
        assert!(claim(&dying.service.workflows()).await.is_none());
        world.pass(Duration::from_secs(5)).await;
        let mut writes = 0;
        dying.faults.set(move |call: &Call| {
            writes += usize::from(call.is_write() && format!("{call:?}").contains("workflow/"));
            (writes > survived).then_some(Fault::Refuse)
        });
        world.jump(MINUTE - Duration::from_secs(16)).await;
        let worker = ticks.worker(world, &other).await;
        world.pass(Duration::from_secs(3)).await;
        other.service.workflows().clean().await.unwrap();
        dying.faults.heal();
        world.pass(Duration::from_secs(3)).await;
        assert_eq!(ticks.take(start), [survived as u64 + 1]);
        drop(worker);
        dying.faults.cut_off();
        other.faults.cut_off();
    }
}

async fn the_manifest_declares_schedules_and_pruning_removes_them(world: &World) {
    let manifest = "[services.shop.schedules.nightly]
        cron = '0 3 * * *'
        workflow.tasks = [{ id = 'a', type = 't' }]";
    let planned = async |client: &Client| {
        Vec::from_iter(
            client
                .service
                .plan()
                .await
                .unwrap()
                .iter()
                .map(|item| (item.resource.to_string(), item.state)),
        )
    };
    let client = world.declaring(manifest).await;
    assert_eq!(planned(&client).await, [("schedule nightly".into(), State::Missing)]);
    let _worker = Ticks::default().worker(world, &client).await;
    assert_eq!(planned(&client).await, [("schedule nightly".into(), State::Ready)]);

    declare(world, &client, &schedule("@hourly")).await;
    let later = world.declaring("[services.shop]").await;
    assert_eq!(planned(&later).await, [("schedule nightly".into(), State::Undeclared)]);
    world.until(later.service.prune(&later.service.plan().await.unwrap())).await.0.unwrap();
    let left = later.service.workflows().schedules().await.unwrap();
    assert_eq!(Vec::from_iter(left.iter().map(|schedule| &*schedule.name)), ["s"]);
}

async fn a_run_waits_for_its_time(world: &World) {
    let time = align(world).await + 60 * MINUTE;
    let [submitter, worker] = world.clients().await;
    let workflows = worker.service.workflows();
    assert!(claim(&workflows).await.is_none());
    submitter.service.workflows().submit(&Graph::new([task("a")]).start_at(time)).await.unwrap();
    world.jump(59 * MINUTE + Duration::from_secs(49)).await;
    assert!(claim(&workflows).await.is_none());
    world.pass(Duration::from_secs(1)).await;
    let attempt = claim(&workflows).await.unwrap();
    assert_eq!(parse_time(attempt.scheduled_for.as_ref().unwrap()).unwrap(), time);
    succeed(&workflows, &attempt, Value::Null).await;
}

/// In Bucharest, 03:30 is skipped in March and comes twice in October.
async fn a_year_of_ticks_has_one_run_each(world: &World) {
    let start = align(world).await;
    let mut rng = StdRng::seed_from_u64(crate::harness::seeds(1).start);
    let ticks = Ticks::default();
    let mut workers = Vec::new();
    declare(world, &world.client().await, &schedule("30 3 * * *").zone("Europe/Bucharest")).await;
    for _ in 0..366 * 4 {
        if workers.len() == 3 && rng.random_bool(0.1) {
            let (killed, _): (Client, _) = workers.remove(rng.random_range(0..3));
            killed.faults.cut_off();
        }
        while workers.len() < 3 {
            let client = world.client().await;
            client.clock.wall.set_skew(rng.random_range(-3600..3600));
            let worker = ticks.worker(world, &client).await;
            workers.push((client, worker));
        }
        world.jump(6 * 60 * MINUTE).await;
    }
    let ticks = ticks.take(start);
    let mut gaps: Vec<_> = ticks.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.retain(|minutes| *minutes != 24 * 60);
    gaps.sort_unstable();
    assert!((365..=367).contains(&ticks.len()), "{}", ticks.len());
    assert_eq!(gaps, [23 * 60 + 30, 23 * 60 + 30, 25 * 60]);
}
