//! Single documents and atomic commits.

use std::time::Duration;

use futures_util::future::join_all;
use lockstead::{
    Batch, Body,
    ErrorKind::{Conflict, Duplicate, Invalid, OutcomeUnknown, Unavailable},
    Key, json,
    query::{Parameters, field},
};

use super::{Cases, assert_fails, body, export, refuses_unique_index, rows};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::World,
};

pub(super) const CASES: Cases = named_async![
    a_commit_of_many_writes_is_whole_or_names_the_one_at_fault,
    each_write_checks_what_it_says_it_checks,
    racing_read_modify_writes_lose_nothing,
    a_commit_applies_whole_or_not_at_all,
    a_unique_index_refuses_repeats_and_ignores_missing_fields,
    any_text_is_a_key_or_a_field_name,
    long_keys_stay_apart_and_in_order,
    large_integers_are_exact_or_refused,
    input_past_a_limit_is_refused,
    reading_creates_nothing,
    services_and_environments_do_not_see_each_other,
    every_call_ends_and_says_whether_it_may_have_applied,
];

async fn each_write_checks_what_it_says_it_checks(world: &World) {
    let items = world.client().await.collection("items");
    let first = items.insert("a", json!({"n": 1})).await.unwrap();
    assert_eq!(items.get("a").await.unwrap().unwrap().revision, first);
    assert_fails(
        items.insert("a", json!({})).await,
        Conflict,
        r#"document "a" in `items` already exists"#,
    );

    let second = items.replace("a", json!({"n": 2}), first).await.unwrap();
    assert_fails(items.replace("a", json!({}), first).await, Conflict, "has changed");
    assert_fails(items.delete_at("a", first).await, Conflict, "has changed");
    assert_eq!(body(&items, "a").await, Some(json!({"n": 2})));

    items.delete_at("a", second).await.unwrap();
    assert_fails(items.replace("a", json!({}), second).await, Conflict, "was deleted");
    assert!(!items.delete("a").await.unwrap());
    items.upsert("a", json!({"old": 1})).await.unwrap();
    items.upsert("a", json!({"new": 1})).await.unwrap();
    assert_eq!(body(&items, "a").await, Some(json!({"new": 1})));
    assert!(items.delete("a").await.unwrap());
    assert_eq!(body(&items, "a").await, None);
}

async fn racing_read_modify_writes_lose_nothing(world: &World) {
    let counters = world.clients::<3>().await.map(|client| client.collection("counters"));
    counters[0].insert("c", json!({"n": 0})).await.unwrap();
    let increments = counters.iter().cycle().take(18).map(async |counters| {
        loop {
            let current = counters.get("c").await.unwrap().unwrap();
            let next = json!({"n": current.body.json().unwrap()["n"].as_i64().unwrap() + 1});
            match counters.replace("c", next, current.revision).await {
                Ok(_) => return,
                lost => assert_fails(lost, Conflict, "has changed"),
            }
        }
    });
    join_all(increments).await;
    assert_eq!(body(&counters[0], "c").await, Some(json!({"n": 18})));
}

async fn a_commit_applies_whole_or_not_at_all(world: &World) {
    let client = world.client().await;
    let orders = client.collection("orders");
    let stock = client.collection("stock");
    let read = stock.insert("hops", json!({"left": 2})).await.unwrap();
    let order = |key| {
        client.service.batch().insert(&orders, key, json!({})).replace(
            &stock,
            "hops",
            json!({"left": 1}),
            read,
        )
    };

    let revisions = order("first").delete(&orders, "never").commit().await.unwrap();
    assert_eq!(revisions[1..], [Some(stock.get("hops").await.unwrap().unwrap().revision), None]);
    assert_fails(order("second").commit().await, Conflict, "hops");
    assert_eq!(export(&orders).await, [r#"{"_id":"first"}"#]);

    assert_fails(order("third").delete(&stock, "hops").commit().await, Invalid, "twice");
    let foreign = client.store.service("other").unwrap().collection("orders").unwrap();
    assert_fails(order("fourth").delete(&foreign, "x").commit().await, Invalid, "one service");
}

async fn a_unique_index_refuses_repeats_and_ignores_missing_fields(world: &World) {
    let manifest = "services.shop.collections.items.indexes = [{ name = 'by_sku', fields = ['sku'], unique = true }]";
    let client = world.declaring(manifest).await;
    if refuses_unique_index(world, &client.service).await {
        return;
    }
    let items = client.collection("items");
    for (key, document) in [
        ("a", json!({"sku": 7})),
        ("a", json!({"sku": 7, "again": 1})),
        ("b", json!({})),
        ("c", json!({})),
    ] {
        items.upsert(key, document).await.unwrap();
    }
    let phrase = "the unique index `by_sku` of `items` allows only one document with { sku: 7 }";
    assert_fails(items.insert("d", json!({"sku": 7})).await, Duplicate, phrase);
    assert_fails(items.upsert("b", json!({"sku": 7.0})).await, Duplicate, "by_sku");
    let both = client.service.batch().insert(&items, "e", json!({"sku": 8})).insert(
        &items,
        "f",
        json!({"sku": 8}),
    );
    assert_fails(both.commit().await, Duplicate, "by_sku");

    items.delete("a").await.unwrap();
    items.upsert("b", json!({"sku": 7})).await.unwrap();
    assert_eq!(
        rows(&client.service, "SELECT META().id FROM items WHERE sku > 0").await,
        json!([{"id": "b"}])
    );
}

async fn any_text_is_a_key_or_a_field_name(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    for text in ["'; DROP TABLE documents; --", "$where", "a.b", "\"`\\", "nul\0nul", "Ünï 🍺", " "]
    {
        let name = text.replace('\0', "");
        let document = json!({ &name: text, "v": text, "inner": { &name: {"$gt": ""} } });
        let revision = items.insert(text, &document).await.unwrap();
        items.replace(text, &document, revision).await.unwrap();
        items.upsert(text, &document).await.unwrap();
        assert_eq!(body(&items, text).await.as_ref(), Some(&document));
        let found = client
            .service
            .query("SELECT i.* FROM items i WHERE v = $1", &Parameters::positional([text]));
        assert_eq!(found.unwrap().all().await.unwrap(), [document]);
    }
    let operator = json!({"$ne": ""});
    assert_eq!(items.get(Key::new(operator.clone()).unwrap()).await.unwrap(), None);
    assert_eq!(items.find(field("v").eq(operator)).unwrap().count().await.unwrap(), 0);
}

async fn long_keys_stay_apart_and_in_order(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    let mut keys: Vec<_> =
        (0..80).map(|n| format!("{}{n}{}", "é".repeat(110), "x".repeat(n * 10))).collect();
    for key in &keys {
        items.insert(key, json!({})).await.unwrap();
    }
    keys.sort();
    let lines: Vec<_> = keys.iter().map(|key| json!({ "_id": key }).to_string()).collect();
    assert_eq!(export(&items).await, lines);
    let last =
        rows(&client.service, "SELECT META().id FROM items ORDER BY META().id DESC LIMIT 1").await;
    assert_eq!(last, json!([{"id": keys[79]}]));
}

async fn large_integers_are_exact_or_refused(world: &World) {
    let client = world
        .declaring("services.shop.collections.numbers.indexes = [{ name = 'n', fields = ['n'] }]")
        .await;
    let numbers = client.collection("numbers");
    let ascending = [i64::MIN, 1 << 53, (1 << 53) + 1, i64::MAX - 1, i64::MAX];
    for n in ascending {
        numbers.insert(n, json!({ "n": n })).await.unwrap();
    }
    for n in ascending {
        assert_eq!(numbers.get(n).await.unwrap().unwrap().body.as_str(), format!(r#"{{"n":{n}}}"#));
        let statement = format!("SELECT n, META().id FROM numbers WHERE n = {n}");
        assert_eq!(rows(&client.service, &statement).await, json!([{"n": n, "id": n}]));
    }
    assert_fails(numbers.insert("u", json!({"n": u64::MAX})).await, Invalid, "64-bit");
}

async fn input_past_a_limit_is_refused(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    let nested = |levels| (1..levels).fold(json!({}), |inner, _| json!({ "a": inner }));
    items.insert("deep", nested(100)).await.unwrap();
    assert_eq!(body(&items, "deep").await, Some(nested(100)));

    assert_fails(items.insert("k", nested(101)).await, Invalid, "100 levels");
    assert_fails(
        items.insert("k", json!({"text": "x".repeat(Body::MAX_BYTES)})).await,
        Invalid,
        "16 MiB",
    );
    assert_fails(items.insert("k", json!([1])).await, Invalid, "not an array");
    assert_fails(items.insert("k", json!({"_id": "other"})).await, Invalid, "under the key");
    assert_fails(items.insert("", json!({})).await, Invalid, "1 to 1024 bytes");
    let many = (0..=Batch::MAX_WRITES as i64)
        .fold(client.service.batch(), |batch, key| batch.delete(&items, key));
    assert_fails(many.commit().await, Invalid, "at most 1000");
}

async fn reading_creates_nothing(world: &World) {
    let client = world.client().await;
    assert_eq!(body(&client.collection("items"), "a").await, None);
    assert_eq!(
        rows(&client.service, "SELECT a FROM items WHERE a > 1 ORDER BY a LIMIT 1").await,
        json!([])
    );
    assert_eq!(rows(&client.service, "SELECT COUNT(*) AS n FROM items").await, json!([{"n": 0}]));
    assert!(client.service.locks().await.unwrap().is_empty());
    assert!(client.service.plan().await.unwrap().is_empty());
    assert!(client.store.services().await.unwrap().is_empty());
}

async fn services_and_environments_do_not_see_each_other(world: &World) {
    let client = world.client().await;
    let branch = format!("{}/Branch", world.namespace().environment).parse().unwrap();
    let branch = world.client_with(|builder| builder.environment(branch)).await;
    let services =
        [client.service.clone(), client.store.service("shop-2").unwrap(), branch.service];
    let mut guards = Vec::new();
    for (n, service) in services.iter().enumerate() {
        service.collection("items").unwrap().insert("k", json!({ "n": n })).await.unwrap();
        guards.push(service.lock("same").try_acquire().await.unwrap());
    }
    for (n, service) in services.iter().enumerate() {
        let items = service.collection("items").unwrap();
        assert_eq!(export(&items).await, [format!(r#"{{"_id":"k","n":{n}}}"#)]);
        assert_eq!(rows(service, "SELECT COUNT(*) AS n FROM items").await, json!([{"n": 1}]));
        assert_eq!(
            items.select(items.query()).unwrap().page(9, None).await.unwrap().rows,
            [json!({ "n": n })]
        );
        assert_eq!(service.locks().await.unwrap().len(), 1);
    }
    let names: Vec<_> =
        client.store.services().await.unwrap().iter().map(|s| s.name().to_string()).collect();
    assert_eq!(names, ["shop", "shop-2"]);
}

async fn every_call_ends_and_says_whether_it_may_have_applied(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    client.faults.once(|call| *call == Call::WriteDocuments, Fault::LoseReply);
    assert_fails(
        items.insert("a", json!({})).await,
        OutcomeUnknown,
        "may or may not have been applied",
    );
    client.faults.once(|call| *call == Call::ReadDocuments, Fault::Refuse);
    assert_eq!(body(&items, "a").await, Some(json!({})));

    let guard = client.service.lock("l").acquire().await.unwrap();
    // Nothing reaches the store from here on, so tokio may skip ahead to each deadline.
    client.faults.set(|_| Some(Fault::Hang));
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    assert_fails(items.get("a").await, Unavailable, "safe to retry");
    assert_fails(items.upsert("a", json!({})).await, OutcomeUnknown, "did not answer within 30s");
    assert!(began.elapsed() < Duration::from_secs(61));

    // Callers that share some set-up do not wait out each other's deadlines.
    let began = tokio::time::Instant::now();
    let fenced = items.fenced(&guard);
    let unprepared = client.collection("new");
    let writes = [&fenced, &unprepared].repeat(20).into_iter().map(|to| to.upsert("a", json!({})));
    assert!(futures_util::future::join_all(writes).await.iter().all(Result::is_err));
    assert!(began.elapsed() < Duration::from_secs(400));
    tokio::time::resume();
}

async fn a_commit_of_many_writes_is_whole_or_names_the_one_at_fault(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    let inserts = |keys: std::ops::Range<i64>| {
        keys.fold(client.service.batch(), |batch, key| batch.insert(&items, key, json!({ "n": 0 })))
    };
    let revisions = inserts(0..20).commit().await.unwrap();
    let revision = |key: i64| revisions[key as usize].unwrap();
    let before = export(&items).await;
    assert_eq!(before.len(), 20);

    let taken = inserts(20..40).insert(&items, 7, json!({}));
    assert_fails(taken.commit().await, Conflict, "7");
    let stale = inserts(20..40).replace(&items, 3, json!({}), lockstead::Revision(1));
    assert_fails(stale.commit().await, Conflict, "3");
    assert_eq!(export(&items).await, before);

    // The first of these changes nothing.
    let replace =
        |batch: Batch, key| batch.replace(&items, key, json!({ "n": key }), revision(key));
    (0..10).fold(inserts(20..25), replace).delete(&items, 19).commit().await.unwrap();
    let totals = rows(&client.service, "SELECT COUNT(*) AS c, SUM(n) AS n FROM items").await;
    assert_eq!(totals, json!([{ "c": 24, "n": 45 }]));
}
