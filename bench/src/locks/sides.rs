//! Runs one workload on several kinds of lock in turn.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::task::block_in_place;

use super::{
    cases::Metric,
    contest::{self, Shape, Tally},
    curator::Curator,
    ours::Ours,
    polling::Polling,
};
use crate::rounds::{WARM_UP, interleave};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Lockstead,
    Polling,
    /// With a session for each client.
    Curator,
    CuratorOneSession,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lockstead => "Lockstead",
            Self::Polling => "polling lock",
            Self::Curator => "Curator",
            Self::CuratorOneSession => "Curator, one session",
        }
    }
}

/// One side's runs of a workload.
pub struct Runs {
    pub side: Side,
    length: Duration,
    rounds: Vec<Vec<Tally>>,
}

impl Runs {
    pub fn samples(&self, metric: Metric) -> Vec<f64> {
        self.rounds.iter().map(|tallies| metric.of(tallies, self.length)).collect()
    }

    /// Each client's percentage of the grants in the median run. A sum over the runs would even
    /// out unfairness.
    pub fn shares(&self, metric: Metric) -> Vec<f64> {
        let mut rounds: Vec<_> = self.rounds.iter().collect();
        rounds.sort_by(|a, b| metric.of(a, self.length).total_cmp(&metric.of(b, self.length)));
        let tallies = rounds[rounds.len() / 2];
        let total = tallies.iter().map(|tally| tally.grants).sum::<u64>().max(1);
        tallies.iter().map(|tally| 100.0 * tally.grants as f64 / total as f64).collect()
    }
}

pub struct Arena {
    rounds: u16,
    /// Started by the first case that needs it.
    curator: Option<Curator>,
}

impl Arena {
    pub fn new(rounds: u16) -> Self {
        Self { rounds, curator: None }
    }

    pub async fn compare(
        &mut self,
        url: &str,
        sides: &[Side],
        shape: Shape,
        length: Duration,
    ) -> Result<Vec<Runs>> {
        let results = interleave(sides, self.rounds, async |side| {
            self.run(url, *side, shape, length).await.context(side.name())
        });
        let runs = sides.iter().zip(results.await?);
        Ok(runs.map(|(&side, rounds)| Runs { side, length, rounds }).collect())
    }

    /// Clients last for one run, so that one side's change streams put no load on another's run.
    async fn run(
        &mut self,
        url: &str,
        side: Side,
        shape: Shape,
        length: Duration,
    ) -> Result<Vec<Tally>> {
        match side {
            Side::Lockstead => {
                let ours = Ours::open(url, shape).await?;
                contest::run(&ours.contenders, shape, WARM_UP).await?;
                let tallies = contest::run(&ours.contenders, shape, length).await?;
                ours.close().await?;
                Ok(tallies)
            }
            Side::Polling => {
                let polling = Polling::open(url, shape).await?;
                contest::run(&polling.contenders, shape, WARM_UP).await?;
                let tallies = contest::run(&polling.contenders, shape, length).await?;
                polling.close().await;
                Ok(tallies)
            }
            Side::Curator | Side::CuratorOneSession => block_in_place(|| {
                let connections = if side == Side::Curator { shape.clients } else { 1 };
                let shape = Shape { connections, ..shape };
                let curator = self.curator.take().map_or_else(Curator::start, Ok)?;
                let curator = self.curator.insert(curator);
                curator.contest(shape, WARM_UP)?;
                curator.contest(shape, length)
            }),
        }
    }
}
