//! What a query costs the cluster.

use lockstead::{Service, Value, json};
use lockstead_testkit::{conformance::rows, named_async};

use super::{Cases, Site, apply};

pub const CASES: Cases =
    named_async![a_query_costs_what_its_result_needs, extended_json_is_never_left_to_the_server,];

/// A thousand documents whose `n` counts down, and whose `group` is one of four.
async fn filled(site: &Site) -> Service {
    let service =
        site.declaring("collections.items.indexes = [{ name = 'n', fields = ['n'] }]").await;
    apply(&service).await.unwrap();
    for id in 0..1000 {
        let document = json!({ "n": 999 - id, "group": id % 4 }).to_string();
        site.0.put_plain("shop", "_default", "items", &format!("k{id:03}"), &document);
    }
    service
}

/// A query's rows, and how many rows and documents the cluster sent for them.
async fn priced(site: &Site, service: &Service, query: &str) -> (Value, usize) {
    site.0.forget_calls();
    let found = rows(service, query).await;
    let calls = site.0.calls();
    (found, calls.rows_returned + calls.count("kv 0xd0"))
}

async fn a_query_costs_what_its_result_needs(site: &Site) {
    let service = filled(site).await;
    for (query, expected) in [
        ("SELECT RAW n FROM items WHERE n > 5 LIMIT 2", json!([999, 998])),
        ("SELECT RAW n FROM items WHERE n > 5 ORDER BY n LIMIT 2", json!([6, 7])),
        ("SELECT RAW n FROM items ORDER BY `group` DESC, n LIMIT 2", json!([0, 4])),
        ("SELECT RAW n FROM items ORDER BY n LIMIT 2 OFFSET 900", json!([900, 901])),
        ("SELECT RAW COUNT(*) FROM items WHERE n >= 100", json!([900])),
        ("SELECT RAW SUM(`group`) FROM items", json!([1500])),
        (
            "SELECT RAW COUNT(*) FROM items WHERE n < 6 GROUP BY `group` ORDER BY `group`",
            json!([1, 1, 2, 2]),
        ),
    ] {
        let (found, cost) = priced(site, &service, query).await;
        assert_eq!(found, expected, "{query}");
        assert!(cost <= 25, "{query} cost {cost}");
    }
}

async fn extended_json_is_never_left_to_the_server(site: &Site) {
    let service = filled(site).await;
    let long = json!({"$numberLong": "-1"});
    service
        .collection("items")
        .unwrap()
        .insert("long", json!({ "n": long, "group": 9 }))
        .await
        .unwrap();
    for (query, expected) in [
        ("SELECT RAW `group` FROM items ORDER BY n LIMIT 2", json!([9, 3])),
        ("SELECT RAW n FROM items ORDER BY n LIMIT 1 OFFSET 900", json!([899])),
        ("SELECT RAW COUNT(*) FROM items WHERE n < 2", json!([3])),
    ] {
        assert_eq!(rows(&service, query).await, expected, "{query}");
    }
}
