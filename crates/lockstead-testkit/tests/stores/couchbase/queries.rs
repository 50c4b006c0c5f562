//! What a query costs the cluster.

use std::collections::BTreeSet;

use lockstead::{
    Service, Value, json,
    query::Parameters,
    workflow::{RunFilter, RunState},
};
use lockstead_testkit::{conformance::rows, named_async};

use super::{Cases, Site, apply};

pub const CASES: Cases = named_async![
    a_query_costs_what_its_result_needs,
    statements_are_those_that_the_real_planner_has_judged,
    extended_json_is_never_left_to_the_server,
];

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

const JUDGED: &str = "[services.shop.collections.items]
indexes = [
  { name = 'a', fields = ['a'] },
  { name = 'b_c', fields = ['b', 'c'] },
  { name = 'own_name', fields = ['items.x'] },
  { name = 'tags', fields = ['tags[]'] },
  { name = 'kids', fields = ['kids[].x'] },
]
[services.shop.collections.beers]
source = 'items'
type = { field = '_class', value = 'Beer' }
indexes = [{ name = 'typed', fields = ['name'] }]";

/// `planned.jsonl` has what Couchbase's own parser and planner made of each; `docs/testing.md` has the method.
async fn statements_are_those_that_the_real_planner_has_judged(site: &Site) {
    let service = site.declaring(JUDGED).await;
    apply(&service).await.unwrap();
    let beers = service.collection("beers").unwrap();
    for key in ["k1", "k2", "k3"] {
        let document = json!({"a": 1, "b": 2, "c": 3, "name": "n", "items": {"x": 1}, "tags": ["t"], "kids": [{"x": 1}]});
        beers.insert(key, document).await.unwrap();
    }
    for from in [
        "items",
        "items WHERE META().id BETWEEN 'k1' AND 'k9'",
        "items WHERE a = 1",
        "items WHERE a IN [1, 2] OR b > 1",
        "items WHERE a IS MISSING",
        "items ORDER BY a",
        "items ORDER BY a DESC",
        "items WHERE a > 0 ORDER BY a",
        "items WHERE b = 2 ORDER BY c",
        "items ORDER BY b, c",
        "items AS i WHERE i.items.x = 1",
        "items WHERE ARRAY_CONTAINS(tags, 't')",
        "items WHERE ANY kid IN kids SATISFIES kid.x < 4 END",
        "beers WHERE name LIKE 'n%'",
        "beers ORDER BY name",
    ] {
        let selection =
            service.query(&format!("SELECT * FROM {from}"), &Parameters::new()).unwrap();
        let first = selection.page(1, None).await.unwrap();
        selection.page(1, first.next.as_deref()).await.unwrap();
    }
    for query in [
        "SELECT a FROM items ORDER BY a LIMIT 1 OFFSET 5000",
        "SELECT COUNT(*) FROM items WHERE a > 0",
        "SELECT COUNT(*) FROM beers WHERE name = 'n'",
        "SELECT c, COUNT(*) FROM items WHERE b = 2 GROUP BY c",
    ] {
        rows(&service, query).await;
    }
    let guard = service.lock("l").acquire().await.unwrap();
    beers.fenced(&guard).upsert("k1", json!({})).await.unwrap();
    beers.fenced(&guard).delete("k2").await.unwrap();
    service.locks().await.unwrap();
    let failed = RunFilter { state: Some(RunState::Failed), ..RunFilter::default() };
    service.workflows().page(&failed, 1, None).await.unwrap();
    let elsewhere = site.declaring("scope = 'absent'\ncollections.items = {}").await;
    assert!(elsewhere.collection("items").unwrap().get("k").await.unwrap().is_none());

    let judged = include_str!("planned.jsonl").lines().map(|line| line.parse::<Value>().unwrap());
    let judged: BTreeSet<_> =
        judged.map(|verdict| verdict["statement"].as_str().unwrap().to_owned()).collect();
    let sent = BTreeSet::from_iter(site.0.statements().into_iter().map(|(text, _)| text));
    let unjudged: Vec<_> = sent.difference(&judged).collect();
    assert!(unjudged.is_empty(), "give these to the real planner: {unjudged:#?}");
}
