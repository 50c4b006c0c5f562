//! Reading a cluster map. Pure.

use serde_json::Value;

/// A cluster's HTTP endpoints, each as `host:port`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Nodes {
    pub management: Vec<String>,
    pub query: Vec<String>,
    /// Their key-value endpoints.
    pub data: Vec<String>,
}

/// The name of the nodes' own addresses, as opposed to alternate ones.
const OWN_NETWORK: &str = "default";

pub(crate) fn endpoint(host: &str, port: u64) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// A cluster map, and the endpoint that gave it.
pub(crate) struct Map<'a> {
    pub json: &'a Value,
    pub asked: &'a str,
    pub is_secure: bool,
}

impl Map<'_> {
    fn all(&self) -> &[Value] {
        self.json["nodesExt"].as_array().map_or(&[], Vec::as_slice)
    }

    fn address(&self, node: &Value, network: &str, service: &str) -> Option<String> {
        let service = if self.is_secure { format!("{service}SSL") } else { service.to_owned() };
        let asked_host = self.asked.rsplit_once(':').map_or(self.asked, |(host, _)| host);
        let alternate = &node["alternateAddresses"][network];
        let host =
            alternate["hostname"].as_str().or(node["hostname"].as_str()).unwrap_or(asked_host);
        let port = alternate["ports"][&service].as_u64().or(node["services"][&service].as_u64())?;
        Some(endpoint(host, port))
    }

    /// The network that has the endpoint which was asked. Failing that, as in the SDK, it is
    /// `external` if every node has such an address.
    pub(crate) fn network(&self) -> String {
        // The target of an SRV record ends with a dot.
        let asked = self.asked.replace(".:", ":");
        let has_asked = |network: &&str| {
            self.all()
                .iter()
                .any(|node| self.address(node, network, "mgmt").as_ref() == Some(&asked))
        };
        let alternates =
            self.all().iter().filter_map(|node| node["alternateAddresses"].as_object());
        let networks = alternates.flat_map(|all| all.keys().map(String::as_str));
        let all_external =
            self.all().iter().all(|node| node["alternateAddresses"]["external"].is_object());
        let fallback = if all_external { "external" } else { OWN_NETWORK };
        [OWN_NETWORK].into_iter().chain(networks).find(has_asked).unwrap_or(fallback).to_owned()
    }

    pub(crate) fn has_network(&self, name: &str) -> bool {
        name == OWN_NETWORK
            || self.all().iter().any(|node| node["alternateAddresses"][name].is_object())
    }

    /// The nodes on a network, with the one that was asked first.
    pub(crate) fn nodes(&self, network: &str) -> Nodes {
        let serving = |service| {
            self.all().iter().filter_map(move |node| self.address(node, network, service))
        };
        let others = serving("mgmt").filter(|node| node != self.asked);
        Nodes {
            management: [self.asked.to_owned()].into_iter().chain(others).collect(),
            query: serving("n1ql").collect(),
            data: serving("kv").collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn query_nodes(json: &Value, asked: &str) -> Vec<String> {
        let map = Map { json, asked, is_secure: asked.ends_with("18091") };
        map.nodes(&map.network()).query
    }

    #[test]
    fn nodes_are_addressed_on_the_network_that_reached_the_first() {
        let map = json!({"nodesExt": [{
            "hostname": "inner", "services": {"mgmt": 8091, "mgmtSSL": 18091, "n1ql": 8093, "n1qlSSL": 18093},
            "alternateAddresses": {"external": {"hostname": "outer", "ports": {"n1ql": 9093}}},
        }]});
        for (asked, expected) in [
            ("inner:8091", "inner:8093"),
            ("inner.:8091", "inner:8093"),
            ("outer:8091", "outer:9093"),
            ("outer:18091", "outer:18093"),
            ("load-balancer:8091", "outer:9093"),
        ] {
            assert_eq!(query_nodes(&map, asked), [expected], "{asked}");
        }
        let lone = json!({"nodesExt": [{"services": {"mgmt": 8091, "n1ql": 8093}}]});
        assert_eq!(query_nodes(&lone, "[::1]:8091"), ["[::1]:8093"]);
    }
}
