//! The real lock code on a model store, in simulated time, under faults drawn from a seed: frozen
//! processes, slow and lost messages, cancelled calls, stepped clocks, failovers, breaks and sweeps.
//! `LOCKSTEAD_SEED` runs one seed, and `LOCKSTEAD_SEEDS` sets how many run.

mod checker;
mod process;
mod worker;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use lockstead::lock::DEFAULT_LEASE;
use lockstead_testkit::{
    harness::{Suite, seeds},
    model::Model,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{sleep, timeout};

use self::{
    checker::{Verdict, Violation},
    process::Process,
    worker::{Witness, Worker},
};

const PROCESSES: usize = 4;

/// How fast things happen in one simulation.
#[derive(Clone, Copy)]
pub struct Tempo {
    lease: Duration,
    /// The longest that a holder works between two writes.
    work: Duration,
    /// The longest that a message usually takes.
    latency: Duration,
    /// How often a call is lost or takes far longer.
    mishaps: f64,
    /// The longest time between two other faults.
    calm: Duration,
    rounds: usize,
    /// How often a worker sometimes takes one lock in a row.
    burst: usize,
    /// How many other locks there are, beside the three that all want, and how often one is taken.
    objects: usize,
    share_of_objects: f64,
}

/// Leases run out, and most locks have a queue.
const SLOW: Tempo = Tempo {
    lease: Duration::from_secs(6),
    work: Duration::from_secs(2),
    latency: Duration::from_millis(60),
    mishaps: 0.08,
    calm: Duration::from_secs(3),
    rounds: 10,
    burst: 1,
    objects: 2,
    share_of_objects: 0.1,
};

/// Calls share requests, grants are kept, and a process takes a range of tokens.
const BRISK: Tempo = Tempo {
    lease: Duration::from_millis(500),
    work: Duration::from_millis(1),
    latency: Duration::from_millis(1),
    mishaps: 0.002,
    calm: Duration::from_millis(150),
    rounds: 60,
    burst: 12,
    objects: 16,
    share_of_objects: 0.85,
};

pub fn add(suite: &mut Suite) {
    let everywhere =
        ["grants", "fenced writes", "refused writes", "transactions", "shared requests"];
    let when_brisk = ["kept entries", "records deleted at release"];
    for (name, tempo, count, expected) in [
        ("slow", SLOW, 40, everywhere.to_vec()),
        ("brisk", BRISK, 8, [&everywhere[..], &when_brisk].concat()),
    ] {
        let test = format!("simulation::{name}::exclusion_order_and_fencing_hold_under_faults");
        suite.add(test, &[], move || {
            let mut counts = BTreeMap::<_, usize>::new();
            for seed in seeds(count) {
                let verdict = simulate(seed, tempo, true);
                assert!(verdict.violations.is_empty(), "seed {seed}: {:?}", verdict.violations);
                verdict
                    .counts
                    .into_iter()
                    .for_each(|(what, n)| *counts.entry(what).or_default() += n);
            }
            println!("{name}: {counts:?}");
            if seeds(count).count() > 1 {
                expected.iter().for_each(|what| assert!(counts[what] > 0, "no run had {what}"));
            }
        });
        let test = format!("simulation::{name}::a_seed_gives_the_same_run_again");
        suite.add(test, &[], move || {
            for seed in seeds(2) {
                let [first, second] = [(); 2].map(|()| simulate(seed, tempo, true));
                assert_eq!(first.counts, second.counts, "seed {seed}");
                assert!(first.guards == second.guards, "seed {seed}: the grants differ");
            }
        });
        let test = format!("simulation::{name}::without_the_fence_check_it_finds_a_late_write");
        suite.add(test, &[], move || {
            let mut runs = (0..20).map(|seed| simulate(seed, tempo, false).violations);
            let violations = runs.find(|found| !found.is_empty());
            let violations = violations.expect("the checker missed that fences were ignored");
            assert!(
                violations.iter().all(|found| matches!(found, Violation::LateWrite { .. })),
                "{violations:?}"
            );
        });
    }
}

fn simulate(seed: u64, tempo: Tempo, enforces_fences: bool) -> Verdict {
    // Fence ids and retry jitter come from this thread's generator.
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let mut rng = StdRng::seed_from_u64(seed);
        let model = Arc::new(Model::flushing_after(tempo.latency * 5));
        let witness = Mutex::<Witness>::default();
        let start = |_| Process::start(&model, rng.fork(), tempo, enforces_fences);
        let processes: Vec<_> = (0..PROCESSES).map(start).collect();
        // The first has a crowd, so that it relays locks.
        let workers = processes.iter().chain(&processes).chain([&processes[0]; 3]).map(|process| {
            Worker { process, witness: &witness, model: &model, tempo, rng: rng.fork() }.run()
        });
        let workers = timeout(Duration::from_secs(3600), join_all(workers.collect::<Vec<_>>()));
        tokio::select! {
            biased;
            finished = workers => assert!(finished.is_ok(), "seed {seed}: a worker waits for ever"),
            () = disturb(&processes, &model, tempo, rng) => {}
        }

        // With the faults over and nobody asking, everything must drain.
        processes.iter().for_each(Process::recover);
        // A dead entry from a fast clock looks fresh for two leases, so it can escape one sweep.
        for _ in 0..2 {
            sleep(DEFAULT_LEASE * 2).await;
            processes[0].service.sweep_locks().await.unwrap();
        }
        let mut verdict = witness.into_inner().unwrap().verdict;
        for process in &processes {
            verdict.count("shared requests", process.faults.shared_requests());
        }
        checker::judge(&model.history(), verdict)
    })
}

fn up_to(rng: &mut StdRng, most: Duration) -> Duration {
    most.mul_f64(rng.random())
}

async fn disturb(processes: &[Process], model: &Model, tempo: Tempo, mut rng: StdRng) {
    // Some runs have no skew, since one fast clock keeps token ranges from being used.
    let most_skew = *[0, 600].choose(&mut rng).unwrap();
    loop {
        sleep(up_to(&mut rng, tempo.calm)).await;
        let process = processes.choose(&mut rng).unwrap();
        let service = process.service.clone();
        let lock = match rng.random_bool(tempo.share_of_objects) {
            true => service.lock(format!("object-{}", rng.random_range(0..tempo.objects))),
            false => service.lock("mutex"),
        };
        match rng.random_range(0..16) {
            0 | 1 => process.freeze(up_to(&mut rng, tempo.lease * 3)),
            2 | 3 => process.step_wall_clock(rng.random_range(-most_skew..=most_skew)),
            4 => processes.iter().for_each(|process| process.step_wall_clock(0)),
            5 | 6 => drop(tokio::spawn(async move { lock.revoke(None).await })),
            7 | 8 => drop(tokio::spawn(async move { service.sweep_locks().await })),
            9 => process.faults.drop_notices(rng.random()),
            _ => model.fail_over(),
        }
    }
}
