//! The Couchbase simulator with three data nodes, and their faults. It runs in the campaign's own
//! process, so it shows how the adapter meets a lost node, and nothing about a real server.

use std::time::Duration;

use lockstead_testkit::couchbase_sim::{CommitFault, Simulator};
use tokio::time::sleep;

use crate::network::SERVERS;

pub const FAULTS: [&str; 6] = [
    "stop a node",
    "stop a node, and fail it over",
    "fail over a node that goes on running",
    "rebalance a node out, which keeps listening",
    "leave some durable writes ambiguous",
    "lose a query node after its commit point",
];

/// The fault under which the most goes on working.
pub const MILDEST: usize = 4;

/// How long a stopped node stays in the map.
const DETECTION: Duration = Duration::from_millis(500);

pub struct Cluster {
    pub simulator: Simulator,
    /// The node that the latest fault took.
    harmed: Option<usize>,
    pub failovers: usize,
}

impl Cluster {
    pub fn start() -> Self {
        Self { simulator: Simulator::with_data_nodes(SERVERS), harmed: None, failovers: 0 }
    }

    /// `fault` is a place in [`FAULTS`].
    pub async fn harm(&mut self, fault: usize, node: usize) {
        let simulator = &self.simulator;
        match fault {
            0 => simulator.stop_node(node),
            1 => {
                simulator.stop_node(node);
                sleep(DETECTION).await;
                simulator.fail_over(node);
            }
            2 => simulator.fail_over(node),
            3 => simulator.remove_node(node),
            4 => simulator
                .inject(|faults| faults.ambiguous_writes = [true, false, false, true].into()),
            _ => simulator.inject(|faults| {
                faults.commits = [CommitFault::Abandon, CommitFault::Ambiguous].into()
            }),
        }
        self.harmed = (fault < 4).then_some(node);
        self.failovers += usize::from(matches!(fault, 1 | 2));
    }

    pub fn heal(&mut self) {
        if let Some(node) = self.harmed.take() {
            self.simulator.add_node(node);
            self.simulator.rebalance();
        }
    }
}
