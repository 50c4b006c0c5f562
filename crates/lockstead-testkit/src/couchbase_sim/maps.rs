//! How the cluster describes its nodes to clients.

use serde_json::{Value, json};

use super::{
    nodes::{Membership, Node},
    state::Cluster,
};

impl Node {
    /// Its name in the management API.
    pub(super) fn name(&self) -> String {
        format!("{}:{}", self.internal_host, self.ports[0].management)
    }

    /// Its entry in the management API's lists of nodes.
    pub(super) fn describe(&self, version: &str) -> Value {
        let is_active = self.membership == Membership::Active;
        json!({
            "hostname": self.name(),
            "services": if self.has_data { json!(["index", "kv", "n1ql"]) } else { json!(["n1ql"]) },
            "clusterMembership": if is_active { "active" } else { "inactiveFailed" },
            "status": if self.is_running { "healthy" } else { "unhealthy" },
            "version": version,
        })
    }

    /// Its entry in a map.
    fn addresses(&self, is_asked: bool) -> Value {
        let [plain, secure] = self.ports;
        let mut ports = json!({
            "mgmt": plain.management, "mgmtSSL": secure.management,
            "n1ql": plain.query, "n1qlSSL": secure.query,
        });
        if self.has_data {
            ports["kv"] = plain.kv.into();
            ports["kvSSL"] = secure.kv.into();
        }
        let mut entry = json!({"hostname": self.internal_host, "services": ports});
        if is_asked {
            entry["thisNode"] = true.into();
        }
        if self.internal_host != self.host {
            entry["alternateAddresses"] =
                json!({"external": {"hostname": self.host, "ports": ports}});
        }
        entry
    }
}

impl Cluster {
    /// The cluster map as one node gives it, with a bucket's part if one is named.
    pub(super) fn map(&self, asked: usize, bucket: Option<&str>) -> Value {
        let members = self.nodes.iter().enumerate();
        let members = members.filter(|(_, node)| node.membership == Membership::Active);
        let mut map = json!({
            "rev": self.serial,
            "revEpoch": 1,
            "nodesExt": members.map(|(at, node)| node.addresses(at == asked)).collect::<Value>(),
            "clusterCapabilitiesVer": [1, 0],
            "clusterCapabilities": {"n1ql": ["enhancedPreparedStatements"]},
        });
        if let Some(Value::Object(part)) = bucket.and_then(|name| self.bucket_map(name)) {
            map.as_object_mut().unwrap().extend(part);
        }
        map
    }

    fn bucket_map(&self, name: &str) -> Option<Value> {
        let bucket = self.buckets.get(name)?;
        let listed = self.data_nodes();
        let nodes = || listed.iter().map(|node| &self.nodes[*node]);
        // A node is given by its place in the list, and a missing copy as -1.
        let place = |node: Option<&usize>| {
            listed.iter().position(|own| Some(own) == node).map_or(-1, |place| place as i64)
        };
        let rows = bucket.vbuckets.iter().map(|vbucket| {
            (0..=bucket.replicas as usize)
                .map(|at| place(vbucket.copies.get(at)))
                .collect::<Value>()
        });
        let entry =
            |node: &Node| json!({"hostname": node.name(), "ports": {"direct": node.ports[0].kv}});
        let server = |node: &Node| format!("{}:{}", node.internal_host, node.ports[0].kv);
        Some(json!({
            "name": name,
            "uuid": name,
            "nodeLocator": "vbucket",
            "bucketCapabilities": ["collections", "durableWrite", "cccp", "nodesExt", "xattr", "couchapi"],
            "nodes": nodes().map(entry).collect::<Value>(),
            "vBucketServerMap": {
                "hashAlgorithm": "CRC",
                "numReplicas": bucket.replicas,
                "serverList": nodes().map(server).collect::<Value>(),
                "vBucketMap": rows.collect::<Value>(),
            },
        }))
    }
}
