//! The cluster's nodes, and which of them hold each vBucket and each index.

use std::net::Ipv4Addr;

use super::state::{Cluster, Collection, Item, Path};

pub(super) const VBUCKETS: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Ports {
    pub kv: u16,
    pub management: u16,
    pub query: u16,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Membership {
    Active,
    FailedOver,
    /// It has been rebalanced out, and has forgotten the cluster.
    Removed,
}

#[derive(Clone)]
pub(super) struct Node {
    /// Where it listens.
    pub host: Ipv4Addr,
    /// What the cluster calls it. If this differs, `host` is its external address.
    pub internal_host: Ipv4Addr,
    /// Without and with TLS.
    pub ports: [Ports; 2],
    /// Whether it runs the data and index services. Every node runs the query service.
    pub has_data: bool,
    pub is_running: bool,
    pub membership: Membership,
}

#[derive(Default)]
pub(super) struct VBucket {
    /// The nodes that have a copy, with the active one first.
    pub copies: Vec<usize>,
    /// Replicas are always one write behind, unless that write was durable.
    pub unreplicated: Option<Undo>,
}

/// A document as it was before a write.
pub(super) struct Undo {
    pub path: Path,
    pub id: String,
    pub earlier: Option<Item>,
}

/// How a durable write would end.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Durability {
    Met,
    /// The map has enough copies, but too few of their nodes run.
    TimesOut,
    /// The map has too few copies.
    Impossible,
}

/// The vBucket that every SDK picks for an id: part of its CRC-32.
pub(super) fn vbucket_of(id: &str) -> usize {
    let shift = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0xedb8_8320 } else { 0 };
    let crc = !id.bytes().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(byte), shift));
    ((crc >> 16) & 0x7fff) as usize % VBUCKETS
}

/// Spreads a bucket evenly over some nodes.
pub(super) fn balanced(nodes: &[usize], replicas: u64) -> Vec<VBucket> {
    let count = nodes.len().min(replicas as usize + 1);
    let copies = |first| (0..count).map(|place| nodes[(first + place) % nodes.len()]).collect();
    (0..VBUCKETS).map(|first| VBucket { copies: copies(first), unreplicated: None }).collect()
}

impl Cluster {
    /// The nodes that are in the map and hold data, whether or not they run.
    pub(super) fn data_nodes(&self) -> Vec<usize> {
        let is_listed = |node: &Node| node.has_data && node.membership == Membership::Active;
        (0..self.nodes.len()).filter(|node| is_listed(&self.nodes[*node])).collect()
    }

    /// Whether a vBucket has an active copy on a node that runs.
    pub(super) fn is_available(&self, bucket: &str, vbucket: usize) -> bool {
        let active = self.buckets[bucket].vbuckets[vbucket].copies.first();
        active.is_some_and(|node| self.nodes[*node].is_running)
    }

    pub(super) fn durability(&self, bucket: &str, id: &str) -> Durability {
        let bucket = &self.buckets[bucket];
        let copies = &bucket.vbuckets[vbucket_of(id)].copies;
        let majority = if bucket.replicas == 0 { 1 } else { 2 };
        if bucket.replicas > 2 || copies.len() < majority {
            Durability::Impossible
        } else if copies.iter().filter(|node| self.nodes[**node].is_running).count() < majority {
            Durability::TimesOut
        } else {
            Durability::Met
        }
    }

    /// The index nodes that run, with the least loaded first.
    pub(super) fn index_nodes(&self) -> Vec<usize> {
        let mut nodes = self.data_nodes();
        nodes.retain(|node| self.nodes[*node].is_running);
        nodes.sort_by_key(|node| {
            let indexes = self.collections.values().flat_map(|collection| &collection.indexes);
            indexes.filter(|index| index.nodes.contains(node)).count()
        });
        nodes
    }

    /// Each collection, with the vBuckets of its bucket.
    fn placed_collections(&mut self) -> impl Iterator<Item = (&mut Collection, &[VBucket])> {
        let buckets = &self.buckets;
        self.collections.iter_mut().map(|(path, own)| (own, &buckets[&path[0]].vbuckets[..]))
    }

    /// Drops what a node keeps only in memory: locks, and transactions that have not committed.
    pub(super) fn lose_memory(&mut self, node: usize) {
        self.transactions.retain(|_, transaction| transaction.node != node);
        for (collection, vbuckets) in self.placed_collections() {
            collection.locks.retain(|id, _| vbuckets[vbucket_of(id)].copies.first() != Some(&node));
            collection.staged.retain(|_, staged| staged.node != node || staged.is_abandoned);
        }
    }

    pub(super) fn fail_over(&mut self, node: usize) {
        self.lose_memory(node);
        self.nodes[node].membership = Membership::FailedOver;
        let mut lost_writes = Vec::new();
        for vbucket in self.buckets.values_mut().flat_map(|bucket| &mut bucket.vbuckets) {
            if vbucket.copies.first() == Some(&node) {
                lost_writes.extend(vbucket.unreplicated.take());
            }
            vbucket.copies.retain(|own| *own != node);
        }
        for Undo { path, id, earlier } in lost_writes {
            if let Some(collection) = self.collections.get_mut(&path) {
                collection.set(&id, earlier);
            }
        }
        for (collection, vbuckets) in self.placed_collections() {
            let has_no_copy = |id: &&String| vbuckets[vbucket_of(id)].copies.is_empty();
            for id in Vec::from_iter(collection.items.keys().filter(has_no_copy).cloned()) {
                collection.set(&id, None);
            }
            collection.indexes.retain_mut(|index| {
                index.nodes.retain(|own| *own != node);
                !index.nodes.is_empty()
            });
        }
        self.serial += 1;
    }

    /// Spreads buckets and indexes over the members that run, without `leaving`.
    pub(super) fn rebalance(&mut self, leaving: Option<usize>) {
        for node in 0..self.nodes.len() {
            match (self.nodes[node].membership, self.nodes[node].is_running) {
                (Membership::Active, false) => self.fail_over(node),
                (Membership::FailedOver, true) => self.nodes[node].membership = Membership::Active,
                _ => {}
            }
        }
        if let Some(node) = leaving {
            self.lose_memory(node);
            self.nodes[node].membership = Membership::Removed;
        }
        let nodes = self.data_nodes();
        for (collection, vbuckets) in self.placed_collections() {
            // A lock does not move with its vBucket.
            let moved = balanced(&nodes, 0);
            collection.locks.retain(|id, _| {
                vbuckets[vbucket_of(id)].copies.first() == moved[vbucket_of(id)].copies.first()
            });
            for index in &mut collection.indexes {
                index.nodes.retain(|node| nodes.contains(node));
                let mut free = nodes.clone();
                free.retain(|node| !index.nodes.contains(node));
                index.nodes.extend(free);
                index.nodes.truncate(index.replicas + 1);
            }
        }
        for bucket in self.buckets.values_mut() {
            bucket.vbuckets = balanced(&nodes, bucket.replicas);
        }
        self.serial += 1;
    }
}
