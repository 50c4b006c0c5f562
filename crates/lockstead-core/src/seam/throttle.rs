//! Keeping calls to a server's management interface under a rate.

use std::{collections::VecDeque, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

/// A little over a second, so that uneven delays on the way cannot bunch calls up at the server.
const WINDOW: Duration = Duration::from_millis(1100);

const MAX_UNREPORTED: usize = 4096;

/// Admits so many calls in any second. Processes that take turns pass the recent calls on, so that
/// the limit holds for all of them together.
pub struct Throttle(Mutex<State>);

impl std::fmt::Debug for Throttle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Throttle").finish_non_exhaustive()
    }
}

struct State {
    per_second: usize,
    /// When each recent call was admitted, in order, and whether it has been passed on.
    calls: Vec<(Instant, bool)>,
    total: u64,
    /// When the latest call was admitted, or when one that waits tries again.
    latest: Option<Instant>,
    /// When the latest calls were admitted that nobody has asked about yet.
    unreported: VecDeque<Instant>,
}

impl Default for Throttle {
    /// Without a limit.
    fn default() -> Self {
        Self(Mutex::new(State {
            per_second: usize::MAX,
            calls: Vec::new(),
            total: 0,
            latest: None,
            unreported: VecDeque::new(),
        }))
    }
}

impl Throttle {
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock();
        state.calls.retain(|(at, _)| at.elapsed() < WINDOW);
        state
    }

    /// Sets the limit.
    pub fn limit_to(&self, calls_per_second: usize) {
        self.state().per_second = calls_per_second.max(1);
    }

    /// Waits until one more call may be made. A back end calls this before each request.
    pub async fn admit(&self) {
        // No place is reserved, so a caller that gives up or is not polled costs the others nothing.
        // The price is that callers are admitted in no particular order.
        while let Err(free_at) = self.try_to_admit() {
            tokio::time::sleep_until(free_at).await;
        }
    }

    fn try_to_admit(&self) -> Result<(), Instant> {
        let mut state = self.state();
        let now = Instant::now();
        if let Some(&(oldest, _)) = state.calls.iter().nth_back(state.per_second - 1) {
            state.latest = Some(oldest + WINDOW);
            return Err(oldest + WINDOW);
        }
        state.calls.push((now, false));
        state.total += 1;
        state.latest = Some(now);
        if state.unreported.len() == MAX_UNREPORTED {
            state.unreported.pop_front();
        }
        state.unreported.push_back(now);
        Ok(())
    }

    /// How many calls it has admitted.
    pub fn total(&self) -> u64 {
        self.state().total
    }

    /// The ages of the calls since this was last asked, for a chart.
    pub fn report(&self) -> Vec<Duration> {
        self.state().unreported.drain(..).map(|at| at.elapsed()).collect()
    }

    /// Whether a call is waiting, or was admitted less than `period` ago.
    pub fn was_active_within(&self, period: Duration) -> bool {
        self.state().latest.is_some_and(|at| at.elapsed() < period)
    }

    /// The ages of the recent calls, for whoever has the next turn.
    pub fn pass_on(&self) -> Vec<Duration> {
        let passed = |(at, is_passed_on): &mut (Instant, bool)| {
            *is_passed_on = true;
            at.elapsed()
        };
        self.state().calls.iter_mut().map(passed).collect()
    }

    /// Takes over the recent calls of earlier turns, which include those passed on from here.
    pub fn take_over(&self, ages: impl IntoIterator<Item = Duration>) {
        let mut state = self.state();
        let now = Instant::now();
        state.calls.retain(|(_, is_passed_on)| !is_passed_on);
        state.calls.extend(ages.into_iter().filter_map(|age| Some((now.checked_sub(age)?, true))));
        state.calls.sort_unstable();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_that_give_up_hold_nobody_back() {
        let throttle = Throttle::default();
        let began = Instant::now();
        throttle.limit_to(1);
        for _ in 0..100 {
            let _ = tokio::time::timeout(Duration::from_millis(1), throttle.admit()).await;
        }
        throttle.admit().await;
        assert_eq!((began.elapsed(), throttle.total()), (WINDOW, 2));

        tokio::time::sleep(5 * WINDOW).await;
        assert!(throttle.was_active_within(6 * WINDOW) && !throttle.was_active_within(4 * WINDOW));
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_is_no_longer_polled_holds_nobody_back() {
        let throttle = Throttle::default();
        throttle.limit_to(1);
        throttle.admit().await;
        let mut parked = std::pin::pin!(throttle.admit());
        assert!(tokio::time::timeout(WINDOW / 2, &mut parked).await.is_err());
        assert!(throttle.was_active_within(WINDOW / 10));
        assert!(tokio::time::timeout(WINDOW, throttle.admit()).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn processes_that_take_turns_share_one_rate() {
        let throttles = [(); 3].map(|()| Throttle::default());
        let mut times = Vec::new();
        let mut recent = Vec::new();
        for throttle in throttles.iter().cycle().take(20) {
            throttle.limit_to(10);
            throttle.take_over(recent);
            for _ in 0..3 {
                throttle.admit().await;
                times.push(Instant::now());
            }
            recent = throttle.pass_on();
        }
        assert!(times.windows(11).all(|calls| calls[10] - calls[0] > Duration::from_secs(1)));
        assert!(times[59] - times[0] < Duration::from_secs(6));
    }
}
