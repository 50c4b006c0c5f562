//! Clients that acquire and release as fast as they can. `CuratorDriver.java` mirrors this.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

/// Client `n` uses connection `n % connections` and lock `n % locks`.
#[derive(Clone, Copy)]
pub struct Shape {
    pub clients: usize,
    pub connections: usize,
    pub locks: usize,
}

impl Shape {
    pub fn is_contended(self) -> bool {
        self.clients > self.locks
    }

    pub fn lock_name(self, client: usize) -> String {
        format!("lock-{}", client % self.locks)
    }
}

/// One client's handle on its lock.
pub trait Contender: Clone + Send + Sync + 'static {
    type Held: Send;

    fn acquire(&self) -> impl Future<Output = Result<Self::Held>> + Send;

    fn release(&self, held: Self::Held) -> impl Future<Output = Result<()>> + Send;

    /// The fencing token, if this kind of lock has one.
    fn token(_: &Self::Held) -> Option<u64> {
        None
    }
}

/// What one client got in one run.
#[derive(Default, serde::Deserialize)]
pub struct Tally {
    pub grants: u64,
    /// Grants that followed another client's.
    pub handovers: u64,
    pub worst_wait_ms: f64,
}

/// Who is inside one lock, and who was last.
#[derive(Default)]
struct Section {
    is_occupied: AtomicBool,
    /// Counted from one, so that zero is nobody.
    last_owner: AtomicUsize,
    last_token: AtomicU64,
}

pub async fn run(
    contenders: &[impl Contender],
    shape: Shape,
    length: Duration,
) -> Result<Vec<Tally>> {
    let sections: Vec<Arc<Section>> = (0..shape.locks).map(|_| Arc::default()).collect();
    let deadline = Instant::now() + length;
    let tasks = contenders.iter().enumerate().map(|(client, contender)| {
        let section = Arc::clone(&sections[client % shape.locks]);
        let task = tokio::spawn(contend(contender.clone(), client + 1, section, shape, deadline));
        async { task.await? }
    });
    try_join_all(tasks).await
}

async fn contend<C: Contender>(
    contender: C,
    owner: usize,
    section: Arc<Section>,
    shape: Shape,
    deadline: Instant,
) -> Result<Tally> {
    let mut tally = Tally::default();
    loop {
        let asked = Instant::now();
        if asked >= deadline {
            return Ok(tally);
        }
        let held = contender.acquire().await?;
        ensure!(!section.is_occupied.swap(true, SeqCst), "two clients held one lock at once");
        let granted = Instant::now();
        if let Some(token) = C::token(&held) {
            let last = section.last_token.swap(token, SeqCst);
            ensure!(token > last, "token {token} was granted after token {last}");
        }
        let previous = section.last_owner.swap(owner, SeqCst);
        // A wait that ends after the deadline counts, or a starved client would never show.
        tally.worst_wait_ms = tally.worst_wait_ms.max((granted - asked).as_secs_f64() * 1e3);
        if granted < deadline {
            tally.grants += 1;
            tally.handovers += u64::from(previous != owner && previous != 0);
        }
        if shape.is_contended() {
            // Gives a wrongly admitted client the chance to be seen.
            tokio::task::yield_now().await;
        }
        section.is_occupied.store(false, SeqCst);
        contender.release(held).await?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone)]
    struct AdmitsEverybody;

    impl Contender for AdmitsEverybody {
        type Held = ();

        async fn acquire(&self) -> Result<()> {
            Ok(())
        }

        async fn release(&self, (): ()) -> Result<()> {
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_lock_that_does_not_exclude_fails_the_run() {
        let shape = Shape { clients: 2, connections: 1, locks: 1 };
        let result = run(&[AdmitsEverybody, AdmitsEverybody], shape, Duration::from_secs(60)).await;
        assert_eq!(result.err().unwrap().to_string(), "two clients held one lock at once");
    }
}
