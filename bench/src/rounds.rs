//! Interleaved runs and their medians.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;

/// An uncounted run this long opens connections and fills caches.
pub const WARM_UP: Duration = Duration::from_millis(300);

/// Runs every side once a round, and returns each side's results. The side that goes first
/// rotates, since a run can leave work behind for the next, such as a checkpoint.
pub async fn interleave<Side, T>(
    sides: &[Side],
    rounds: u16,
    mut run: impl AsyncFnMut(&Side) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut results: Vec<Vec<T>> = sides.iter().map(|_| Vec::new()).collect();
    for round in 0..usize::from(rounds) {
        for place in (0..sides.len()).map(|turn| (round + turn) % sides.len()) {
            results[place].push(run(&sides[place]).await?);
        }
    }
    Ok(results)
}

/// How many times a second some tasks, each with a state of its own, get `step` done together.
pub async fn rate<S: Send + 'static, F>(
    states: impl IntoIterator<Item = S>,
    length: Duration,
    step: impl Fn(S) -> F + Clone + Send + 'static,
) -> Result<f64>
where
    F: Future<Output = Result<S>> + Send,
{
    let began = Instant::now();
    let tasks = states.into_iter().map(|mut state| {
        let step = step.clone();
        let task = tokio::spawn(async move {
            let mut steps = 0_u32;
            while began.elapsed() < length {
                state = step(state).await?;
                steps += 1;
            }
            anyhow::Ok(steps)
        });
        async { task.await? }
    });
    let steps: u32 = try_join_all(tasks).await?.into_iter().sum();
    Ok(f64::from(steps) / began.elapsed().as_secs_f64())
}

/// One side's figure in each round. There is at least one.
#[derive(Clone, serde::Serialize)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_or_between_the_middle_two() {
        assert_eq!(Samples(vec![9.0, 1.0, 2.0]).median(), 2.0);
        assert_eq!(Samples(vec![9.0, 1.0, 2.0, 4.0]).median(), 3.0);
    }

    #[tokio::test]
    async fn the_first_side_rotates_and_results_stay_with_their_side() {
        let mut order = String::new();
        let results = interleave(&['a', 'b'], 3, async |side| {
            order.push(*side);
            Ok(*side)
        });
        assert_eq!(results.await.unwrap(), [['a'; 3], ['b'; 3]]);
        assert_eq!(order, "abbaab");
    }
}
