//! What the cluster holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
    time::Instant,
};

use lockstead_core::Document;
use serde_json::{Value, json};

use super::{ADMINISTRATOR, Calls, Faults, indexes::Index, query::Transaction, roles::User};

pub(super) const DEFAULT: &str = "_default";
pub(super) const VBUCKETS: usize = 16;
pub(super) const JSON_FLAGS: u32 = 0x0200_0000;
pub(super) const MAX_KEY_BYTES: usize = 250;

/// Bucket, scope and collection.
pub(super) type Path = [String; 3];

#[derive(Clone, Copy)]
pub(super) struct Ports {
    pub kv: u16,
    pub management: [u16; 2],
    pub query: [u16; 2],
}

pub(super) struct Cluster {
    /// Without and with TLS.
    pub ports: [Ports; 2],
    pub users: BTreeMap<String, User>,
    pub buckets: BTreeMap<String, Bucket>,
    pub collections: BTreeMap<Path, Collection>,
    pub transactions: BTreeMap<String, Transaction>,
    pub faults: Faults,
    pub calls: Calls,
    /// The source of collection ids, manifest ids and map revisions.
    pub serial: u32,
    cas: u64,
}

pub(super) struct Bucket {
    pub ram_mb: u64,
    pub replicas: u64,
    pub max_ttl: u64,
    pub warm_up: u32,
    pub scopes: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Collection {
    pub id: u32,
    pub max_ttl: i64,
    pub items: BTreeMap<String, Arc<Item>>,
    /// What the indexes still believe of the documents that have changed.
    pub unindexed: BTreeMap<String, Option<Arc<Item>>>,
    /// For a document that does not exist, this stands for a tombstone with the attribute.
    pub staged: BTreeMap<String, Staged>,
    pub indexes: Vec<Index>,
    /// How many more requests the data service and the query service turn away.
    pub lag: [u32; 2],
}

#[derive(Clone, Default)]
pub(super) struct Item {
    pub bytes: Vec<u8>,
    pub flags: u32,
    pub cas: u64,
    pub expires: Option<Instant>,
    /// As queries see it.
    pub view: OnceLock<Document>,
}

/// A transaction's write that plain reads do not see yet.
pub(super) struct Staged {
    pub bytes: Option<Vec<u8>>,
    /// Whether its transaction has committed and will never finish.
    pub is_abandoned: bool,
}

impl Collection {
    pub(super) fn get(&self, id: &str) -> Option<&Arc<Item>> {
        self.items.get(id).filter(|item| item.expires.is_none_or(|at| Instant::now() < at))
    }

    /// Like any whole-document write, this drops a transaction's staging attribute.
    pub(super) fn set(&mut self, id: &str, item: Option<Item>) {
        self.staged.remove(id);
        let earlier = match item {
            Some(item) => self.items.insert(id.to_owned(), Arc::new(item)),
            None => self.items.remove(id),
        };
        self.unindexed.entry(id.to_owned()).or_insert(earlier);
    }
}

impl Cluster {
    pub(super) fn new(ports: [Ports; 2]) -> Self {
        let (name, password) = ADMINISTRATOR.split_once(':').unwrap();
        let administrator = User { password: password.into(), roles: vec![vec!["admin".into()]] };
        Self {
            ports,
            users: [(name.to_owned(), administrator)].into(),
            buckets: BTreeMap::new(),
            collections: BTreeMap::new(),
            transactions: BTreeMap::new(),
            faults: Faults::default(),
            calls: Calls::default(),
            serial: 8,
            // Real ones are nanoseconds, and too large for a double.
            cas: 1_700_000_000_000_000_000,
        }
    }

    pub(super) fn next_cas(&mut self) -> u64 {
        self.cas += 1;
        self.cas
    }

    /// There is one data node, so a majority of any replicas is out of reach.
    pub(super) fn can_be_durable(&self, bucket: &str) -> bool {
        self.buckets.get(bucket).is_some_and(|bucket| bucket.replicas == 0)
    }

    /// The cluster map, with a bucket's part if one is named.
    pub(super) fn map(&self, bucket: Option<&str>) -> Value {
        let [plain, secure] = self.ports;
        let mut map = json!({
            "rev": self.serial,
            "revEpoch": 1,
            "nodesExt": [
                {"hostname": "127.0.0.1", "thisNode": true, "services": {
                    "kv": plain.kv, "kvSSL": secure.kv, "mgmt": plain.management[0], "mgmtSSL": secure.management[0],
                    "n1ql": plain.query[0], "n1qlSSL": secure.query[0],
                }},
                {"hostname": "127.0.0.1", "services": {
                    "mgmt": plain.management[1], "mgmtSSL": secure.management[1],
                    "n1ql": plain.query[1], "n1qlSSL": secure.query[1],
                }},
            ],
            "clusterCapabilitiesVer": [1, 0],
            "clusterCapabilities": {"n1ql": ["enhancedPreparedStatements"]},
        });
        if let Some(name) = bucket {
            let part = json!({
                "name": name,
                "uuid": name,
                "nodeLocator": "vbucket",
                "bucketCapabilities": ["collections", "durableWrite", "cccp", "nodesExt", "xattr", "couchapi"],
                "nodes": [{"hostname": format!("127.0.0.1:{}", plain.management[0]), "ports": {"direct": plain.kv}}],
                "vBucketServerMap": {
                    "hashAlgorithm": "CRC",
                    "numReplicas": 0,
                    "serverList": [format!("127.0.0.1:{}", plain.kv)],
                    "vBucketMap": vec![[0]; VBUCKETS],
                },
            });
            map.as_object_mut().unwrap().extend(part.as_object().unwrap().clone());
        }
        map
    }
}
