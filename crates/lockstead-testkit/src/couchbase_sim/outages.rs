//! Stopping nodes, failing them over, and rebalancing.

use super::{
    Simulator,
    net::Server,
    nodes::{Membership, vbucket_of},
};

impl Simulator {
    /// Closes a node's connections and refuses new ones. It stays in the map, so its active
    /// vBuckets are unavailable. Its native locks and open transactions are lost.
    pub fn stop_node(&self, node: usize) {
        self.servers.lock().unwrap()[node] = None;
        let mut cluster = self.shared.cluster();
        cluster.nodes[node].is_running = false;
        cluster.lose_memory(node);
    }

    /// Starts a stopped node again, on the same ports. One that was failed over stays out of the
    /// map until a [`rebalance`](Self::rebalance).
    pub fn start_node(&self, node: usize) {
        self.shared.cluster().nodes[node].is_running = true;
        self.servers.lock().unwrap()[node].get_or_insert_with(|| Server::start(&self.shared, node));
    }

    /// Takes a node out of the map, whether or not it runs, and promotes replicas.
    ///
    /// Each of its active vBuckets loses its last write if that was not durable, and everything if
    /// it has no replica. Its native locks, its open transactions and any index that no other node
    /// has are lost too.
    pub fn fail_over(&self, node: usize) {
        self.shared.cluster().fail_over(node);
    }

    /// Spreads buckets and indexes over the nodes that run and have not been removed, which
    /// restores lost replicas. A stopped node is failed over first.
    pub fn rebalance(&self) {
        self.shared.cluster().rebalance(None);
    }

    /// Rebalances a node out. As on the server, it resets and goes on answering on its management
    /// port, as a new node that takes any password and has no buckets.
    pub fn remove_node(&self, node: usize) {
        let mut servers = self.servers.lock().unwrap();
        let was_running = servers[node].take().is_some();
        self.shared.cluster().rebalance(Some(node));
        servers[node] = was_running.then(|| Server::start(&self.shared, node));
    }

    /// Brings back a node that was stopped, failed over or removed. It gets its share of the data at
    /// the next [`rebalance`](Self::rebalance).
    pub fn add_node(&self, node: usize) {
        if self.shared.cluster().nodes[node].membership == Membership::Removed {
            self.servers.lock().unwrap()[node] = None;
            self.shared.cluster().nodes[node].membership = Membership::FailedOver;
        }
        self.start_node(node);
    }

    /// The node with the active copy of a document, if any has it.
    pub fn node_of(&self, bucket: &str, id: &str) -> Option<usize> {
        self.shared.cluster().buckets[bucket].vbuckets[vbucket_of(id)].copies.first().copied()
    }
}
