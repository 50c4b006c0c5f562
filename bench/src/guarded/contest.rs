//! Tasks that take locks as fast as they can. `Contest.java` mirrors this.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use super::{
    cases::{Names, OBJECTS, Shape},
    objects,
};

/// One task's way to a lock and to the documents.
pub trait Contender: Send + 'static {
    /// Takes the lock, does the work inside [`Cycle::enter`], and releases.
    fn run(&mut self, cycle: &mut Cycle<'_>) -> impl Future<Output = Result<()>> + Send;
}

/// What one task got in one run.
#[derive(Default, serde::Deserialize)]
pub struct Tally {
    /// The cycles that ended within the run's time. Among processes, only hand-overs count.
    pub timed: u64,
    pub all: u64,
    pub worst_wait_ms: f64,
}

/// Cycles a second, over all tasks.
pub fn rate(tallies: &[Tally], length: Duration) -> f64 {
    tallies.iter().map(|tally| tally.timed).sum::<u64>() as f64 / length.as_secs_f64()
}

pub fn cycles(tallies: &[Tally]) -> u64 {
    tallies.iter().map(|tally| tally.all).sum()
}

/// Whether anybody is inside one lock, and the last token that was.
#[derive(Default)]
struct Section {
    is_occupied: AtomicBool,
    last_token: AtomicU64,
    last_task: AtomicUsize,
}

/// One use of one lock.
pub struct Cycle<'a> {
    pub lock: String,
    pub key: String,
    section: &'a Section,
    task: usize,
    is_contended: bool,
    follows_another: bool,
    granted: Instant,
}

impl Cycle<'_> {
    /// Runs the work of a holder, and fails if it has company or its token did not rise.
    pub async fn enter(
        &mut self,
        token: Option<u64>,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.granted = Instant::now();
        ensure!(!self.section.is_occupied.swap(true, SeqCst), "two tasks held one lock at once");
        self.follows_another = self.section.last_task.swap(self.task, SeqCst) != self.task;
        if let Some(token) = token {
            let last = self.section.last_token.swap(token, SeqCst);
            ensure!(token > last, "token {token} was granted after token {last}");
        }
        if self.is_contended {
            // Gives a wrongly admitted task the chance to be seen.
            tokio::task::yield_now().await;
        }
        work.await?;
        self.section.is_occupied.store(false, SeqCst);
        Ok(())
    }
}

struct Contest {
    shape: Shape,
    /// Starts every lock's name, so that none has been used before.
    prefix: String,
    sections: Vec<Section>,
    deadline: Instant,
}

pub async fn run(
    contenders: Vec<impl Contender>,
    shape: Shape,
    length: Duration,
) -> Result<Vec<Tally>> {
    let sections = (0..OBJECTS).map(|_| Section::default()).collect();
    let deadline = Instant::now() + length;
    let contest = Arc::new(Contest { shape, prefix: objects::unique(), sections, deadline });
    let tasks = contenders.into_iter().enumerate().map(|(task, contender)| {
        let task = tokio::spawn(Arc::clone(&contest).contend(task, contender));
        async { task.await? }
    });
    try_join_all(tasks).await
}

impl Contest {
    async fn contend(self: Arc<Self>, task: usize, mut contender: impl Contender) -> Result<Tally> {
        let mut tally = Tally::default();
        let mut asked = Instant::now();
        while asked < self.deadline {
            let number = match self.shape.names {
                Names::One => 0,
                Names::Fresh => tally.all as usize,
                Names::Objects => rand::random_range(0..OBJECTS),
            };
            let unshared = Section::default();
            let mut cycle = Cycle {
                lock: format!("{}-{number}", self.prefix),
                key: objects::key(number),
                section: match self.shape.names {
                    Names::Fresh => &unshared,
                    _ => &self.sections[number],
                },
                is_contended: self.shape.names == Names::One && self.shape.tasks > 1,
                task,
                follows_another: false,
                granted: asked,
            };
            contender.run(&mut cycle).await?;
            // A wait that ends after the deadline counts, or a starved task would never show.
            let wait_ms = (cycle.granted - asked).as_secs_f64() * 1e3;
            tally.worst_wait_ms = tally.worst_wait_ms.max(wait_ms);
            asked = Instant::now();
            tally.all += 1;
            let counts = cycle.follows_another || !self.shape.is_handover();
            tally.timed += u64::from(counts && asked < self.deadline);
        }
        Ok(tally)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guarded::cases::Work;

    struct AdmitsEverybody;

    impl Contender for AdmitsEverybody {
        async fn run(&mut self, cycle: &mut Cycle<'_>) -> Result<()> {
            cycle.enter(None, async { Ok(()) }).await
        }
    }

    #[tokio::test]
    async fn a_lock_that_does_not_exclude_fails_the_run() {
        let shape = Shape { work: Work::Lock, tasks: 2, processes: 1, names: Names::One };
        let contenders = vec![AdmitsEverybody, AdmitsEverybody];
        let result = run(contenders, shape, Duration::from_secs(60)).await;
        assert_eq!(result.err().unwrap().to_string(), "two tasks held one lock at once");
    }
}
