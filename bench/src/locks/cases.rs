//! The workloads, and the figures that are read from each.

use std::time::Duration;

use super::contest::{Shape, Tally};
use crate::report::Better;

#[derive(Clone, Copy)]
pub enum Metric {
    Cycles,
    Handovers,
    WorstWait,
}

impl Metric {
    pub fn of(self, tallies: &[Tally], length: Duration) -> f64 {
        let rate = |count: fn(&Tally) -> u64| {
            tallies.iter().map(count).sum::<u64>() as f64 / length.as_secs_f64()
        };
        match self {
            Self::Cycles => rate(|tally| tally.grants),
            Self::Handovers => rate(|tally| tally.handovers),
            Self::WorstWait => tallies.iter().map(|tally| tally.worst_wait_ms).fold(0.0, f64::max),
        }
    }

    pub fn unit(self) -> (&'static str, Better) {
        match self {
            Self::Cycles => ("cycles/s", Better::Higher),
            Self::Handovers => ("hand-overs/s", Better::Higher),
            Self::WorstWait => ("ms", Better::Lower),
        }
    }
}

pub struct Workload {
    pub shape: Shape,
    /// Each case's name, metric and target.
    pub cases: &'static [(&'static str, Metric, f64)],
}

pub const EMBEDDED: &[Workload] = &[
    Workload {
        shape: Shape { clients: 1, connections: 1, locks: 1 },
        cases: &[("uncontended", Metric::Cycles, 3.0)],
    },
    Workload {
        shape: Shape { clients: 8, connections: 1, locks: 1 },
        cases: &[("handover", Metric::Handovers, 2.0)],
    },
    Workload {
        shape: Shape { clients: 64, connections: 1, locks: 64 },
        cases: &[("many", Metric::Cycles, 3.0)],
    },
];

pub const MONGODB: &[Workload] = &[
    Workload {
        shape: Shape { clients: 1, connections: 1, locks: 1 },
        cases: &[("uncontended", Metric::Cycles, 1.3)],
    },
    Workload {
        shape: Shape { clients: 8, connections: 8, locks: 1 },
        cases: &[("handover", Metric::Handovers, 2.0), ("worst_wait", Metric::WorstWait, 5.0)],
    },
    Workload {
        shape: Shape { clients: 64, connections: 1, locks: 1 },
        cases: &[("crowd", Metric::Handovers, 10.0)],
    },
    Workload {
        shape: Shape { clients: 64, connections: 1, locks: 64 },
        cases: &[("many", Metric::Cycles, 1.0)],
    },
];
