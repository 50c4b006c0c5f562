//! Clusters of several nodes, which lose one, and clusters seen from outside their network.

use lockstead::{
    ErrorKind::{Invalid, Unavailable},
    Store, json,
};
use lockstead_testkit::{
    conformance::{assert_fails, body, rows},
    named_async,
};

use super::{Cases, Site, apply};

pub const CASES: Cases = named_async![
    a_removed_node_is_not_believed,
    documents_locks_and_indexes_outlive_any_one_node,
    with_one_replica_a_lost_node_makes_writes_unavailable,
];

pub const FROM_OUTSIDE: Cases = named_async![external_addresses_are_used_as_the_sdk_uses_them];

const ITEMS: &str = "collections.items.indexes = [{ name = 'a', fields = ['a'] }]";

async fn a_removed_node_is_not_believed(site: &Site) {
    let holder = site.declaring(ITEMS).await;
    holder.collection("items").unwrap().insert("k", json!({"a": 1})).await.unwrap();
    let _guard = holder.lock("l").acquire().await.unwrap();
    for node in 0..3 {
        let connected_before = site.service().await;
        site.0.remove_node(node);
        for service in [connected_before, site.service().await] {
            assert_eq!(
                body(&service.collection("items").unwrap(), "k").await,
                Some(json!({"a": 1}))
            );
            assert_eq!(service.lock("l").status().await.unwrap().holders.len(), 1);
        }
        site.0.add_node(node);
        site.0.rebalance();
    }
}

async fn documents_locks_and_indexes_outlive_any_one_node(site: &Site) {
    let service = site.declaring(ITEMS).await;
    apply(&service).await.unwrap();
    let (_, bucket) = site.manage("GET", "/pools/default/buckets/shop", "").await;
    assert_eq!(bucket["replicaNumber"], 2);
    let guard = service.lock("l").acquire().await.unwrap();
    let items = service.collection("items").unwrap();
    for node in 0..3 {
        site.0.stop_node(node);
        site.0.fail_over(node);
        // A write that was sent before the new map arrived would be in doubt.
        let after = site.declaring(ITEMS).await;
        for key in 0..10 {
            after
                .collection("items")
                .unwrap()
                .insert(format!("{node}-{key}"), json!({"a": 1}))
                .await
                .unwrap();
        }
        for filter in ["", "WHERE a = 1"] {
            let count = rows(&service, &format!("SELECT RAW COUNT(*) FROM items {filter}")).await;
            assert_eq!(count, json!([10 * (node + 1)]));
        }
        assert!(after.lock("l").try_acquire().await.is_err());
        site.0.start_node(node);
        site.0.rebalance();
    }
    items.fenced(&guard).insert("last", json!({})).await.unwrap();
}

async fn with_one_replica_a_lost_node_makes_writes_unavailable(site: &Site) {
    let table = format!("replicas = 1\n{ITEMS}");
    apply(&site.declaring(&table).await).await.unwrap();
    let mut keys = (0..).map(|number| format!("k{number}"));
    let key = keys.find(|key| site.0.node_of("shop", key) == Some(2)).unwrap();
    site.0.fail_over(2);
    let items = site.declaring(&table).await.collection("items").unwrap();
    assert_fails(items.insert(&key, json!({})).await, Unavailable, "rebalance after a lost node");
    site.0.rebalance();
    site.declaring(&table)
        .await
        .collection("items")
        .unwrap()
        .insert(&key, json!({}))
        .await
        .unwrap();
}

async fn external_addresses_are_used_as_the_sdk_uses_them(site: &Site) {
    for (key, option) in [("a", ""), ("b", "&network=external")] {
        let service = Store::open(&(site.0.url() + option)).await.unwrap().service("shop").unwrap();
        service.collection("items").unwrap().insert(key, json!({ "k": key })).await.unwrap();
        let found = rows(&service, &format!("SELECT RAW k FROM items WHERE k = '{key}'")).await;
        assert_eq!(found, json!([key]));
    }
    assert_fails(Store::open(&(site.0.url() + "&network=moon")).await, Invalid, "moon");
}
