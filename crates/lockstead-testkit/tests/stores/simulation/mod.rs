//! The real lock code on a model store, in simulated time, under faults drawn from a seed: frozen
//! processes, slow and lost messages, cancelled acquires, stepped clocks, failovers, breaks and
//! sweeps. `LOCKSTEAD_SEED` runs one seed, and `LOCKSTEAD_SEEDS` sets how many run.

mod checker;
mod process;

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use lockstead::{
    ErrorKind, json,
    lock::{Guard, Mode},
};
use lockstead_testkit::{
    harness::{Suite, seeds},
    model::Model,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{sleep, timeout};

use self::{
    checker::{Verdict, Violation},
    process::Process,
};

const LEASE: Duration = Duration::from_secs(6);
const PROCESSES: usize = 4;
const ROUNDS: usize = 10;

pub fn add(suite: &mut Suite) {
    suite.add("simulation::exclusion_order_and_fencing_hold_under_faults".into(), &[], || {
        let verdicts: Vec<_> = seeds(60).map(|seed| (seed, simulate(seed, true))).collect();
        for (seed, verdict) in &verdicts {
            assert!(verdict.violations.is_empty(), "seed {seed}: {:?}", verdict.violations);
        }
        let total = |count: fn(&Verdict) -> usize| {
            verdicts.iter().map(|(_, verdict)| count(verdict)).sum::<usize>()
        };
        let grants = total(|v| v.grants);
        let writes = total(|v| v.writes);
        let refusals = total(|v| v.refusals);
        println!(
            "{} seeds: {grants} grants, {writes} fenced writes, {refusals} refused",
            verdicts.len()
        );
        assert!(writes > 10 * verdicts.len() && refusals > 0);
    });
    suite.add("simulation::without_the_fence_check_it_finds_a_late_write".into(), &[], || {
        let violations =
            (0..20).map(|seed| simulate(seed, false).violations).find(|found| !found.is_empty());
        let violations = violations.expect("the checker missed that fences were ignored");
        assert!(
            violations.iter().all(|found| matches!(found, Violation::LateWrite { .. })),
            "{violations:?}"
        );
    });
}

/// What the workers saw.
#[derive(Default)]
struct Witness {
    guards: Vec<(&'static str, Mode, Weak<Guard>)>,
    verdict: Verdict,
}

impl Witness {
    /// Checks a new guard against those that still believe in their lock.
    fn admit(&mut self, lock: &'static str, mode: Mode, guard: &Arc<Guard>, model: &Model) {
        if mode == Mode::Exclusive {
            let token = guard.token();
            let earlier = &mut self.verdict.guards;
            if earlier.iter().any(|(name, other, _)| *name == lock && *other >= token) {
                let violation = Violation::TokenDidNotRise { lock: lock.into(), token };
                self.verdict.violations.push(violation);
            }
            earlier.push((lock, token, model.document_writes()));
        }
        self.guards.retain(|(.., guard)| guard.upgrade().is_some_and(|guard| guard.is_held()));
        self.guards.push((lock, mode, Arc::downgrade(guard)));
        let modes: Vec<_> = self
            .guards
            .iter()
            .filter(|(name, ..)| *name == lock)
            .map(|(_, mode, _)| *mode)
            .collect();
        if !checker::may_coexist(&modes) {
            self.verdict.violations.push(Violation::Overlap { lock: lock.into(), modes });
        }
    }
}

fn simulate(seed: u64, enforces_fences: bool) -> Verdict {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let mut rng = StdRng::seed_from_u64(seed);
        let model = Arc::new(Model::default());
        let witness = Mutex::default();
        let processes: Vec<_> = (0..PROCESSES).map(|_| Process::start(&model, rng.fork(), enforces_fences)).collect();
        // The first has a crowd, so that it relays locks.
        let workers = processes.iter().chain(&processes).chain([&processes[0]; 3]).map(|process| work(process, rng.fork(), &witness, &model));
        let workers = timeout(Duration::from_secs(3600), join_all(workers.collect::<Vec<_>>()));
        tokio::select! {
            biased;
            finished = workers => drop(finished.unwrap_or_else(|_| panic!("seed {seed}: a worker waits for ever"))),
            () = disturb(&processes, &model, rng) => {}
        }

        // With the faults over and nobody asking, everything must drain.
        processes.iter().for_each(Process::recover);
        sleep(LEASE * 5).await;
        processes[0].service.sweep_locks().await.unwrap();
        let Witness { verdict, .. } = witness.into_inner().unwrap();
        checker::judge(&model.history(), verdict)
    })
}

fn up_to(rng: &mut StdRng, most: Duration) -> Duration {
    most.mul_f64(rng.random())
}

async fn work(process: &Process, mut rng: StdRng, witness: &Mutex<Witness>, model: &Model) {
    let choices = [
        ("mutex", Mode::Exclusive),
        ("mutex", Mode::Exclusive),
        ("rw", Mode::Exclusive),
        ("rw", Mode::Shared),
        ("pool", Mode::Permits(2)),
    ];
    for _ in 0..ROUNDS {
        sleep(up_to(&mut rng, LEASE)).await;
        let (name, mode) = *choices.choose(&mut rng).unwrap();
        let lock = match (mode, process.service.lock(name).lease(LEASE)) {
            (Mode::Exclusive, lock) => lock,
            (Mode::Shared, lock) => lock.shared(),
            (Mode::Permits(permits), lock) => lock.permits(permits),
        };
        let acquired = match rng.random_range(0..5) {
            0 => lock.try_acquire().await.ok(),
            1 => {
                timeout(up_to(&mut rng, LEASE / 20), lock.acquire()).await.ok().and_then(Result::ok)
            }
            _ => lock.acquire().await.ok(),
        };
        let Some(guard) = acquired.map(Arc::new) else { continue };
        witness.lock().unwrap().admit(name, mode, &guard, model);

        // A worker that has been frozen does not know it, and writes without looking.
        for _ in 0..rng.random_range(0..3) {
            sleep(up_to(&mut rng, LEASE / 3)).await;
            process.thawed().await;
            let writes = process.service.collection("writes").unwrap().fenced(&*guard);
            let written = writes.upsert(name, json!({ "token": guard.token() })).await;
            witness.lock().unwrap().verdict.refusals +=
                usize::from(written.is_err_and(|e| e.kind() == ErrorKind::LockLost));
        }
        if let Some(guard) = Arc::into_inner(guard).filter(|_| rng.random()) {
            let _ = guard.release().await;
        }
    }
}

async fn disturb(processes: &[Process], model: &Model, mut rng: StdRng) {
    loop {
        sleep(up_to(&mut rng, LEASE / 2)).await;
        let process = processes.choose(&mut rng).unwrap();
        let service = process.service.clone();
        match rng.random_range(0..10) {
            0 | 1 => process.freeze(up_to(&mut rng, LEASE * 3)),
            2 | 3 => process.step_wall_clock(rng.random_range(-600..600)),
            4 => drop(tokio::spawn(async move { service.lock("mutex").revoke(None).await })),
            5 | 6 => drop(tokio::spawn(async move { service.sweep_locks().await })),
            7 => process.faults.drop_notices(rng.random()),
            _ => model.fail_over(),
        }
    }
}
