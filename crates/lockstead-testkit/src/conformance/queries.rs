//! Queries whose answers are known by hand.

use std::collections::BTreeSet;

use lockstead::{
    ErrorKind::{Invalid, TooLarge},
    MemoryPool, Value, json,
    query::{Parameters, field},
};

use super::{Cases, assert_fails, import, rows};
use crate::{
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    missing_null_and_empty_values_are_told_apart,
    a_null_key_is_not_missing,
    dates_and_object_ids_compare_and_sort,
    rfc_3339_text_compares_with_dates_and_nothing_else_does,
    ties_go_by_key_in_the_direction_of_the_last_term,
    paging_through_ties_shows_each_row_once_while_others_are_inserted,
    every_kind_of_read_sees_the_write_before_it,
    statements_as_spring_data_writes_them_work,
    a_query_reads_the_clock_each_time_that_it_runs,
    groups_and_unnested_rows_count_against_the_memory_limit,
];

/// A client with the same documents in `plain` and in `indexed`, which has an index on `v`.
async fn with_and_without_index(world: &World, documents: &str) -> Client {
    let manifest = "[services.shop.collections]\nplain = {}\nindexed.indexes = [{ name = 'v', fields = ['v'] }]";
    let client = world.declaring(manifest).await;
    for name in ["plain", "indexed"] {
        import(&client.collection(name), documents).await.unwrap();
    }
    client
}

async fn a_null_key_is_not_missing(world: &World) {
    let client = with_and_without_index(world, r#"{"_id": null} {"_id": "a"}"#).await;
    assert_keys(&client, "WHERE META().id IS MISSING", "").await;
}

async fn assert_keys(client: &Client, clauses: &str, expected: &str) {
    for name in ["plain", "indexed"] {
        let rows = rows(&client.service, &format!("SELECT META().id FROM {name} {clauses}")).await;
        let keys: Vec<_> =
            rows.as_array().unwrap().iter().map(|row| row["id"].as_str().unwrap()).collect();
        assert_eq!(keys.join(" "), expected, "{name} {clauses}");
    }
}

async fn missing_null_and_empty_values_are_told_apart(world: &World) {
    let documents = r#"{"_id": "missing"} {"_id": "null", "v": null} {"_id": "false", "v": false}
        {"_id": "zero", "v": 0} {"_id": "text", "v": ""} {"_id": "array", "v": []}
        {"_id": "holds0", "v": [0, null]} {"_id": "object", "v": {}}"#;
    let client = with_and_without_index(world, documents).await;
    for (clauses, expected) in [
        ("WHERE v IS MISSING", "missing"),
        ("WHERE v IS NULL", "null"),
        ("WHERE v IS NOT VALUED", "missing null"),
        ("WHERE v IS NOT NULL", "array false holds0 object text zero"),
        ("WHERE v = 0", "zero"),
        ("WHERE v = null OR v != null", ""),
        ("WHERE v != 0", "array false holds0 object text"),
        ("WHERE NOT (v = 0)", "array false holds0 object text"),
        ("WHERE v < 0", "false"),
        ("WHERE v > 0", "array holds0 object text"),
        ("WHERE v IN [false, '', null]", "false text"),
        ("WHERE v NOT IN [0, null]", ""),
        ("WHERE v = []", "array"),
        ("WHERE v", "holds0"),
        ("WHERE NOT v", "array false object text zero"),
        ("WHERE ANY e IN v SATISFIES e IS NULL END", "holds0"),
        ("WHERE EVERY e IN v SATISFIES e = 1 END", "array"),
        ("ORDER BY v", "missing null false zero text array holds0 object"),
        ("ORDER BY v LIMIT 4", "missing null false zero"),
        ("ORDER BY v DESC LIMIT 3 OFFSET 1", "holds0 array text"),
    ] {
        assert_keys(&client, clauses, expected).await;
    }
}

async fn dates_and_object_ids_compare_and_sort(world: &World) {
    let documents = r#"{"_id": "late", "v": {"$date": "2020-01-01T00:00:00.5Z"}}
        {"_id": "early", "v": {"$date": "2020-01-01T01:00:00+01:00"}}
        {"_id": "ancient", "v": {"$date": {"$numberLong": "-5"}}}
        {"_id": "oid2", "v": {"$oid": "ff0000000000000000000000"}}
        {"_id": "oid1", "v": {"$oid": "0A0000000000000000000000"}}"#;
    let client = with_and_without_index(world, documents).await;
    assert_keys(&client, "ORDER BY v LIMIT 9", "oid1 oid2 ancient early late").await;
    assert_keys(&client, r#"WHERE v > {"$date": "2020-01-01T00:00:00Z"}"#, "late").await;
    assert_keys(&client, r#"WHERE v = {"$oid": "0a0000000000000000000000"}"#, "oid1").await;
}

async fn rfc_3339_text_compares_with_dates_and_nothing_else_does(world: &World) {
    let documents = r#"{"_id": "date", "v": {"$date": "2020-01-01T12:00:00Z"}} {"_id": "number", "v": 7}
        {"_id": "oid", "v": {"$oid": "ff0000000000000000000000"}} {"_id": "text", "v": "2020-01-01T07:00:00-05:00"}"#;
    let client = with_and_without_index(world, documents).await;
    for (condition, expected) in [
        ("v > '2100-01-01T00:00:00Z'", ""),
        ("v > '2020-01-01T12:59:59+01:00'", "date"),
        ("v = '2020-01-01T13:00:00+01:00'", "date"),
        ("v BETWEEN '2020-01-01T11:00:00Z' AND '2020-01-01T12:00:00Z'", "date"),
        (r#"v = {"$date": "2020-01-01T12:00:00Z"}"#, "date text"),
        (r#"v < {"$date": "2020-01-01T11:00:00Z"}"#, ""),
        (r#"NOT (v < {"$date": "2020-01-01T11:00:00Z"})"#, "date text"),
        (r#"v != {"$date": "2020-01-01T12:00:00Z"}"#, "number oid"),
        ("v > '2019-01-01'", "text"),
        ("v > 0", "number text"),
        (r#"v < {"$oid": "ffffffffffffffffffffffff"}"#, "oid"),
    ] {
        assert_keys(&client, &format!("WHERE {condition}"), expected).await;
        let counted =
            rows(&client.service, &format!("SELECT COUNT(*) AS n FROM indexed WHERE {condition}"))
                .await;
        assert_eq!(counted[0]["n"], expected.split_whitespace().count(), "{condition}");
    }
}

async fn ties_go_by_key_in_the_direction_of_the_last_term(world: &World) {
    let documents =
        r#"{"_id": "c", "v": 1} {"_id": "a", "v": 1.0} {"_id": "d", "v": 0} {"_id": "b", "v": 1}"#;
    let client = with_and_without_index(world, documents).await;
    assert_keys(&client, "WHERE v >= 0 LIMIT 3", "a b c").await;
    assert_keys(&client, "ORDER BY v LIMIT 3", "d a b").await;
    assert_keys(&client, "ORDER BY v DESC LIMIT 2", "c b").await;
    assert_keys(&client, "ORDER BY v DESC, META().id LIMIT 2", "a b").await;
    assert_keys(&client, "WHERE META().id > 'a' ORDER BY META().id DESC", "d c b").await;
}

async fn paging_through_ties_shows_each_row_once_while_others_are_inserted(world: &World) {
    let documents: String =
        (0..1000).map(|n| format!(r#"{{"_id": "{n}", "n": {n}, "v": {}}}"#, n % 3)).collect();
    let client = with_and_without_index(world, &documents).await;
    for name in ["plain", "indexed"] {
        let items = client.collection(name);
        let selection = items.select(items.query().order_by(field("v").desc())).unwrap();
        let mut seen = Vec::new();
        let mut cursor = None;
        loop {
            let page = selection.page(97, cursor.as_deref()).await.unwrap();
            seen.extend(page.rows.iter().filter_map(|row| row["n"].as_i64()));
            items.insert(format!("{}x", seen.len()), json!({"v": seen.len() % 3})).await.unwrap();
            let Some(next) = page.next else { break };
            cursor = Some(next);
        }
        assert_eq!((seen.len(), BTreeSet::from_iter(&seen).len()), (1000, 1000));

        let other = items.select(items.query().order_by(field("n").desc())).unwrap();
        assert_fails(other.page(1, cursor.as_deref()).await, Invalid, "not from this query");
        assert_fails(selection.page(1, Some("nonsense")).await, Invalid, "not from this query");
    }
}

async fn every_kind_of_read_sees_the_write_before_it(world: &World) {
    let reader = with_and_without_index(world, r#"{"v": "kept"}"#).await;
    let writer = world.client().await.collection("indexed");
    for n in 0..10 {
        let selection = reader.service.query(
            "SELECT v FROM indexed WHERE v = $n ORDER BY v",
            &Parameters::new().with("n", n),
        );
        let selection = selection.unwrap();
        let row: Value = json!({ "v": n });
        writer.insert("a", &row).await.unwrap();
        assert_eq!(selection.all().await.unwrap(), std::slice::from_ref(&row));
        writer.insert("b", &row).await.unwrap();
        assert_eq!(selection.count().await.unwrap(), 2);
        writer.insert("c", &row).await.unwrap();
        assert_eq!(selection.page(9, None).await.unwrap().rows.len(), 3);
        writer.insert("d", &row).await.unwrap();
        assert_eq!(selection.delete().await.unwrap(), 4);
    }
    assert_eq!(rows(&reader.service, "SELECT v FROM indexed").await, json!([{"v": "kept"}]));
}

async fn statements_as_spring_data_writes_them_work(world: &World) {
    let client = world.client().await;
    let revision =
        client.collection("items").insert("k", json!({ "name": "Night" })).await.unwrap();
    let entity =
        "SELECT META(`items`).id AS __id, META(`items`).`cas` AS __cas, `items`.* FROM `items`";
    let expected = json!([{ "__id": "k", "__cas": revision.to_string(), "name": "Night" }]);
    assert_eq!(rows(&client.service, entity).await, expected);
    for source in [
        "default:`shop`.`_default`.`items`",
        "items USE KEYS ['k', 'k', 'gone']",
        "items USE INDEX (`by_name` USING GSI) WHERE LOWER(name) LIKE '%' || 'igh' || '%'",
    ] {
        assert_eq!(
            rows(&client.service, &format!("SELECT RAW name FROM {source}")).await,
            json!(["Night"])
        );
    }
    for source in ["bank._default.items", "shop.archive.items"] {
        let query = client.service.query(&format!("SELECT name FROM {source}"), &Parameters::new());
        assert_fails(query, Invalid, "is not this service");
    }
    assert_eq!(
        rows(&client.service, "SELECT COUNT(1), 1 + 1").await,
        json!([{ "$1": 1, "$2": 2 }])
    );
}

async fn a_query_reads_the_clock_each_time_that_it_runs(world: &World) {
    let client = world.client().await;
    client.collection("items").insert("k", json!({})).await.unwrap();
    let stamp =
        client.service.mutate(r#"UPDATE items SET at = {"$date": NOW_STR()}"#, &Parameters::new());
    stamp.unwrap().run().await.unwrap();
    let age = "SELECT RAW NOW_MILLIS() - STR_TO_MILLIS(at) FROM items WHERE TYPE(at) = 'date'";
    let age = client.service.query(age, &Parameters::new()).unwrap();
    assert_eq!(age.all().await.unwrap(), [0]);
    world.pass(std::time::Duration::from_secs(2)).await;
    assert_eq!(age.all().await.unwrap(), [2000]);
}

async fn groups_and_unnested_rows_count_against_the_memory_limit(world: &World) {
    let client = world.client().await;
    client
        .collection("items")
        .insert("k", json!({ "list": Vec::from_iter(0..300) }))
        .await
        .unwrap();
    let pool = MemoryPool::new(4 << 20);
    for (results, tail) in [
        ("a, b", ""),
        ("DISTINCT a, b", ""),
        ("COUNT(*)", "GROUP BY a, b"),
        ("ARRAY_AGG([a, b])", ""),
    ] {
        let statement = format!("SELECT {results} FROM items UNNEST list a UNNEST list b {tail}");
        let query = client.service.query(&statement, &Parameters::new()).unwrap();
        assert_fails(query.within(pool.account()).all().await, TooLarge, "memory");
    }
    let endless = "SELECT COUNT(*) FROM items UNNEST list a UNNEST list b UNNEST list c UNNEST list d WHERE d < 0 - c";
    let query = client.service.query(endless, &Parameters::new()).unwrap();
    assert_fails(query.all().await, Invalid, "16 million steps");
}
