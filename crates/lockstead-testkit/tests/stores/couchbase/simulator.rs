//! The simulator is strict, or passing on it would mean little.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use lockstead::{Store, json};
use lockstead_core::seam::{Admin, Password};
use lockstead_testkit::{couchbase_sim::ADMINISTRATOR, named_async};

use super::{Cases, Site, shop};

pub const CASES: Cases = named_async![
    unknown_requests_fail,
    a_query_needs_an_eligible_index_and_that_lags,
    roles_are_enforced,
    the_binary_prints_a_url_that_works,
];

const ITEMS: &str = "`shop`.`_default`.`items`";

async fn unknown_requests_fail(site: &Site) {
    assert_eq!(site.manage("GET", "/pools/default/tasks", "").await.0, 405);
    assert_eq!(
        site.manage("POST", "/pools/default/buckets", "name=b&ramQuotaMB=100&colour=red").await.0,
        400
    );
    assert_eq!(site.query("INFER `shop`").await["errors"][0]["code"], 3000);
    let request = json!({"statement": "BEGIN WORK", "consistency": "strong"});
    assert_eq!(site.query_as(ADMINISTRATOR, request).await["errors"][0]["code"], 1065);
}

async fn a_query_needs_an_eligible_index_and_that_lags(site: &Site) {
    let service =
        site.declaring("collections.items.indexes = [{ name = 'a_b', fields = ['a', 'b'] }]").await;
    service.collection("items").unwrap().insert("k", json!({"a": 1, "b": 1})).await.unwrap();
    site.query(&format!("DROP INDEX `#primary` ON {ITEMS}")).await;
    let select = async |condition| {
        site.query(&format!("SELECT d.a FROM {ITEMS} AS d WHERE {condition}")).await
    };
    for condition in ["d.b = 1", "d.a IS MISSING", "d.a = 1 OR d.b = 1"] {
        assert_eq!(select(condition).await["errors"][0]["code"], 4000, "{condition}");
    }
    assert_eq!(select("d.a = 1").await["results"], json!([]));
    assert_eq!(select("d.a = 1").await["results"], json!([{"a": 1}]));
}

async fn roles_are_enforced(site: &Site) {
    site.service().await.collection("items").unwrap().insert("k", json!({})).await.unwrap();
    let role = "password=secret&roles=data_reader[shop:_default]";
    assert_eq!(site.manage("PUT", "/settings/rbac/users/local/shop", role).await.0, 200);
    let select = json!({"statement": format!("SELECT d.a FROM {ITEMS} AS d")});
    assert_eq!(site.query_as("shop:secret", select.clone()).await["errors"][0]["code"], 13014);
    let store = Store::open(&site.0.url_as("shop:secret")).await.unwrap();
    let refusal =
        store.service("shop").unwrap().collection("items").unwrap().upsert("k", json!({})).await;
    assert_eq!(refusal.unwrap_err().kind(), lockstead::ErrorKind::Denied);

    site.backend().await.grant_user(&shop(), &Password::new("unused")).await.unwrap();
    assert_eq!(site.query_as("shop:secret", select).await["status"], "success");
    let on_nothing = "password=secret&roles=data_reader[shop:nowhere]";
    assert_eq!(site.manage("PUT", "/settings/rbac/users/local/other", on_nothing).await.0, 400);
}

async fn the_binary_prints_a_url_that_works(_: &Site) {
    let mut child =
        Command::new(env!("CARGO_BIN_EXE_couchbase-sim")).stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let locked = async {
        Store::open(&url).await?.service("shop")?.lock("l").acquire().await?.release().await
    }
    .await;
    child.kill().unwrap();
    child.wait().unwrap();
    locked.unwrap();
}
