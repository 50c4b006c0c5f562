//! A thousand runs, while real worker processes are killed and frozen and the store restarts.

use std::{
    fs::{self, File},
    io::Write,
    ops::Range,
    path::Path,
    process::Command,
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead::{
    Clock, Store, SystemClock, Value, json,
    workflow::{Attempt, Graph, RunState, Task},
};
use lockstead_testkit::{
    harness::{Suite, block_on, eventually},
    mongod::Mongod,
};
use nix::sys::signal::Signal;

use crate::shell::Job;

/// The variable that makes this test binary a worker, on the store that it names.
pub const WORKER: &str = "LOCKSTEAD_TEST_WORKER";

const RUNS: usize = 1000;
const LOG: &str = "attempts";

pub fn add(suite: &mut Suite) {
    let name = "a_thousand_runs_finish_while_workers_are_killed_and_frozen";
    // The file has no server to restart, so there all the workers die at once.
    suite.add(format!("embedded::{name}"), &[], || {
        let folder = tempfile::tempdir().unwrap();
        disturb(folder.path().join("store.db").to_str().unwrap(), Vec::clear);
    });
    suite.add(format!("mongodb::{name}"), &["mongod"], || {
        let mut mongod = Mongod::replica_set();
        disturb(&mongod.url(), |_| mongod.restart());
    });
}

fn now() -> u64 {
    SystemClock.now().as_micros() as u64
}

/// Each attempt logs when it started and what it saw, and returns a result that no other has.
pub fn work_until_killed(url: &str) -> ! {
    let handler = async |attempt: Attempt, _: Value| {
        let line =
            json!({ "run": attempt.run, "id": attempt.id, "at": now(), "saw": attempt.results });
        File::options().append(true).open(LOG)?.write_all(format!("{line}\n").as_bytes())?;
        tokio::time::sleep(Duration::from_millis(5)).await;
        Ok(json!([now(), rand::random::<u32>()]))
    };
    block_on(async {
        let workflows = Store::open(url).await?.service("chaos")?.workflows();
        workflows.worker().lease(Duration::from_secs(1)).handle("t", 8, handler).run().await
    })
    .unwrap();
    unreachable!()
}

fn attempts(folder: &Path) -> Vec<Value> {
    fs::read_to_string(folder.join(LOG))
        .unwrap()
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect()
}

fn disturb(url: &str, mut restart: impl FnMut(&mut Vec<Job>)) {
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join(LOG)).unwrap();
    let task =
        |id| Task::new(id, "t").with(|task| (task.retries, task.backoff) = (50, Duration::ZERO));
    let graph = Graph::new([task("a"), task("b"), task("c").after(["a", "b"])]);
    let open = async || Store::open(url).await.unwrap().service("chaos").unwrap().workflows();
    let submit = |runs: Range<usize>| {
        block_on(async {
            let workflows = open().await;
            let submissions =
                stream::iter(runs).map(|n| workflows.submit_as(n.to_string(), &graph));
            submissions.buffer_unordered(32).try_for_each(async |_| Ok(())).await.unwrap();
        });
    };
    submit(0..RUNS / 2);

    let start = || {
        let mut worker = Command::new(std::env::current_exe().unwrap());
        Job::start(worker.env(WORKER, url).current_dir(folder.path()))
    };
    let mut workers = Vec::new();
    let mut frozen = None::<Job>;
    for round in 1..=12 {
        workers.resize_with(3, start);
        let started = || fs::read_to_string(folder.path().join(LOG)).unwrap().lines().count();
        // A worker that is frozen inside a write of the file holds up the rest, until it thaws.
        let thaw_at = SystemClock.now() + Duration::from_secs(3);
        eventually("the workers get on", || {
            if let Some(worker) = frozen.take_if(|_| SystemClock.now() > thaw_at) {
                worker.signal(Signal::SIGCONT);
                workers.push(worker);
            }
            (started() >= round * 200 && frozen.is_none()).then_some(())
        });
        match round {
            6 => {
                // Only now, so that the restart finds work in hand however fast the workers are.
                submit(RUNS / 2..RUNS);
                restart(&mut workers);
            }
            3 | 9 => frozen.insert(workers.remove(0)).signal(Signal::SIGSTOP),
            _ => drop(workers.remove(0)),
        }
    }
    workers.resize_with(3, start);

    let results: Vec<_> = block_on(async {
        let workflows = open().await;
        let ends = stream::iter(0..RUNS).map(async |n| {
            let run = workflows.run(n.to_string());
            assert_eq!(run.wait().await.unwrap().state, RunState::Succeeded);
            run.results().await.unwrap()
        });
        ends.buffered(8).collect().await
    });
    let attempts = attempts(folder.path());
    assert!(results.iter().all(|results| results.len() == 3) && attempts.len() > 3 * RUNS);
    for child in attempts.iter().filter(|attempt| attempt["id"] == "c") {
        let results = &results[child["run"].as_str().unwrap().parse::<usize>().unwrap()];
        for parent in ["a", "b"] {
            assert_eq!(child["saw"][parent], results[parent], "a task had two results");
            assert!(child["at"].as_u64() > results[parent][0].as_u64(), "{child} started early");
        }
    }
}
