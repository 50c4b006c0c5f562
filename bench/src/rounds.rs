//! Interleaved runs and their medians.

use std::time::Duration;

use anyhow::Result;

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
