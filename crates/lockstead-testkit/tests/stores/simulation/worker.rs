//! A task that uses locks, and what the tasks have seen.

use std::sync::{Arc, Mutex, Weak};

use lockstead::{
    ErrorKind, json,
    lock::{Guard, Lock, Mode},
};
use lockstead_testkit::model::Model;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use tokio::time::{sleep, timeout};

use super::{
    Tempo,
    checker::{self, LEDGER, Seen, Verdict, Violation},
    process::Process,
    up_to,
};

/// What the workers saw.
#[derive(Default)]
pub struct Witness {
    guards: Vec<(String, Mode, Weak<Guard>)>,
    pub verdict: Verdict,
}

impl Witness {
    /// Checks a new guard against those that still believe in their lock. `earlier` is how many
    /// there had been when it was asked for.
    fn admit(&mut self, lock: &str, mode: Mode, guard: &Arc<Guard>, earlier: usize, writes: usize) {
        let token = guard.token();
        let must_be_lower = |(place, seen): &(usize, &Seen)| {
            seen.lock == lock && (*place < earlier || !checker::may_coexist(&[mode, seen.mode]))
        };
        let seen = self.verdict.guards.iter().enumerate();
        if seen.filter(must_be_lower).any(|(_, seen)| seen.token >= token) {
            self.verdict.violations.push(Violation::TokenDidNotRise { lock: lock.into(), token });
        }
        self.verdict.guards.push(Seen { lock: lock.into(), mode, token, writes });
        self.verdict.count("grants", true);

        self.guards.retain(|(.., guard)| guard.upgrade().is_some_and(|guard| guard.is_held()));
        self.guards.push((lock.into(), mode, Arc::downgrade(guard)));
        let of_lock = self.guards.iter().filter(|(name, ..)| name == lock);
        let modes: Vec<_> = of_lock.map(|(_, mode, _)| *mode).collect();
        if !checker::may_coexist(&modes) {
            self.verdict.violations.push(Violation::Overlap { lock: lock.into(), modes });
        }
    }
}

pub struct Worker<'a> {
    pub process: &'a Process,
    pub witness: &'a Mutex<Witness>,
    pub model: &'a Model,
    pub tempo: Tempo,
    pub rng: StdRng,
}

impl Worker<'_> {
    pub async fn run(mut self) {
        for _ in 0..self.tempo.rounds {
            sleep(up_to(&mut self.rng, self.tempo.work * 3)).await;
            let object = format!("object-{}", self.rng.random_range(0..self.tempo.objects));
            let choices = [
                ("mutex", Mode::Exclusive),
                ("mutex", Mode::Exclusive),
                ("rw", Mode::Exclusive),
                ("rw", Mode::Shared),
                ("pool", Mode::Permits(2)),
            ];
            let (name, mode) = match self.rng.random_bool(self.tempo.share_of_objects) {
                true => (&*object, Mode::Exclusive),
                false => *choices.choose(&mut self.rng).unwrap(),
            };
            match self.rng.random_range(0..10) {
                0 | 1 => self.transact(&object).await,
                2 => {
                    for _ in 0..self.tempo.burst {
                        self.cycle(name, mode).await;
                    }
                }
                _ => self.cycle(name, mode).await,
            }
        }
    }

    async fn acquire(&mut self, lock: Lock) -> Option<Guard> {
        match self.rng.random_range(0..6) {
            0 => lock.try_acquire().await.ok(),
            1 => timeout(up_to(&mut self.rng, self.tempo.latency * 5), lock.acquire())
                .await
                .ok()?
                .ok(),
            _ => lock.acquire().await.ok(),
        }
    }

    async fn cycle(&mut self, name: &str, mode: Mode) {
        let service = &self.process.service;
        let lock = match (mode, service.lock(name).lease(self.tempo.lease)) {
            (Mode::Exclusive, lock) => lock,
            (Mode::Shared, lock) => lock.shared(),
            (Mode::Permits(permits), lock) => lock.permits(permits),
        };
        let earlier = self.witness.lock().unwrap().verdict.guards.len();
        let Some(guard) = self.acquire(lock).await.map(Arc::new) else { return };
        self.witness.lock().unwrap().admit(
            name,
            mode,
            &guard,
            earlier,
            self.model.document_writes(),
        );

        let mut fence = guard.fence().clone();
        let mut guard = Some(guard);
        // A worker that has been frozen does not know it, and writes without looking.
        for _ in 0..self.rng.random_range(0..3) {
            sleep(up_to(&mut self.rng, self.tempo.work)).await;
            self.process.thawed().await;
            match self.rng.random_range(0..12) {
                0 | 1 => fence = fence.to_string().parse().unwrap(),
                2 => guard = None,
                _ => {}
            }
            let writes = service.collection("writes").unwrap().fenced(&fence);
            let write = writes.upsert(name, json!({ "token": fence.token() }));
            // Some callers leave before the answer.
            let patience =
                if self.rng.random_bool(0.05) { self.tempo.latency } else { self.tempo.lease * 9 };
            let written = timeout(patience, write).await;
            let is_refused =
                written.is_ok_and(|one| one.is_err_and(|e| e.kind() == ErrorKind::LockLost));
            self.witness.lock().unwrap().verdict.count("refused writes", is_refused);
        }
        if let Some(guard) = guard.and_then(Arc::into_inner).filter(|_| self.rng.random()) {
            let _ = guard.release().await;
        }
    }

    async fn transact(&mut self, key: &str) {
        let service = &self.process.service;
        let ledger = service.collection(LEDGER).unwrap();
        let pause = up_to(&mut self.rng, self.tempo.work);
        let transaction = service.transaction([(&ledger, key)], async |transaction| {
            sleep(pause).await;
            transaction.put(&ledger, key, json!({}))
        });
        let _ = transaction.await;
    }
}
