//! One simulated process: its clocks, and its unreliable link to the store.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use lockstead::{Clock, Service, Store};
use lockstead_testkit::{
    clock::WallClock,
    faults::{Activity, Fault, Faulty},
    model::Model,
};
use rand::{RngExt, rngs::StdRng};
use tokio::time::{Instant, sleep_until};

use super::{Tempo, up_to};

pub struct Process {
    pub service: Service,
    pub faults: Arc<Faulty>,
    clock: Arc<Machine>,
}

struct Machine {
    booted: Instant,
    uptime: Duration,
    /// How fast its monotonic clock runs; a lease must put up with a few percent either way.
    rate: f64,
    wall: WallClock,
    frozen_until: Mutex<Instant>,
}

impl Machine {
    fn frozen_for(&self) -> Duration {
        self.frozen_until.lock().unwrap().saturating_duration_since(Instant::now())
    }

    async fn thawed(&self) {
        while !self.frozen_for().is_zero() {
            tokio::time::sleep(self.frozen_for()).await;
        }
    }
}

impl Clock for Machine {
    fn now(&self) -> Duration {
        self.uptime + self.booted.elapsed().mul_f64(self.rate)
    }

    fn wall(&self) -> Duration {
        self.wall.at(self.booted.elapsed())
    }

    fn random(&self) -> u64 {
        fastrand::u64(..)
    }

    fn sleep_until(&self, deadline: Duration) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            while self.now() < deadline {
                sleep_until(
                    Instant::now()
                        + (deadline - self.now()).min(Duration::from_secs(600)).div_f64(self.rate)
                        + Duration::from_micros(1),
                )
                .await;
            }
            self.thawed().await;
        })
    }
}

impl Process {
    pub fn start(model: &Arc<Model>, mut rng: StdRng, tempo: Tempo, enforces_fences: bool) -> Self {
        let booted = Instant::now();
        let uptime = up_to(&mut rng, Duration::from_secs(6000));
        let rate = rng.random_range(0.97..1.03);
        let clock = Arc::new(Machine {
            booted,
            uptime,
            rate,
            wall: WallClock::default(),
            frozen_until: booted.into(),
        });
        let faults = Faulty::new(model.clone(), Activity::default());
        let machine = Arc::clone(&clock);
        if !enforces_fences {
            faults.ignore_fences();
        }
        faults.set(move |_| {
            let mut leg = || {
                let is_slow = rng.random_bool(tempo.mishaps / 5.0);
                let time = up_to(&mut rng, if is_slow { tempo.lease * 2 } else { tempo.latency });
                // Tokio's timers round up to a millisecond.
                if time < Duration::from_micros(500) { Duration::ZERO } else { time }
            };
            let travel = Fault::Travel(machine.frozen_for() + leg(), leg());
            Some(match rng.random::<f64>() / tempo.mishaps {
                _ if !machine.frozen_for().is_zero() => travel,
                ..0.35 => Fault::LoseReply,
                ..0.6 => Fault::Refuse,
                _ => travel,
            })
        });
        let service =
            Store::builder().clock(clock.clone()).on(faults.clone()).service("sim").unwrap();
        Self { service, faults, clock }
    }

    /// Stops its timers and holds back its messages.
    pub fn freeze(&self, duration: Duration) {
        *self.clock.frozen_until.lock().unwrap() = Instant::now() + duration;
    }

    pub async fn thawed(&self) {
        self.clock.thawed().await;
    }

    pub fn step_wall_clock(&self, skew_seconds: i64) {
        self.clock.wall.set_skew(skew_seconds);
    }

    pub fn recover(&self) {
        self.freeze(Duration::ZERO);
        self.step_wall_clock(0);
        self.faults.heal();
    }
}
