//! Beside other programs: their transactions, their change streams, and their kinds of collection.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream::FuturesUnordered};
use lockstead::{
    ErrorKind::{Conflict, Duplicate, Invalid},
    json,
    schema::State,
};
use lockstead_testkit::{
    conformance::{assert_fails, body, export, import},
    named_async,
};

use super::{Cases, Site, proxy};

pub const CASES: Cases = named_async![
    a_write_that_waits_for_another_programs_transaction_holds_up_nothing,
    a_new_index_that_waits_for_another_programs_transaction_holds_up_nothing,
    a_blocked_or_refused_write_holds_up_nobody_in_its_batch,
    reads_that_share_a_request_honour_a_collation_and_any_size,
    a_change_stream_shows_no_document_that_is_unchanged,
    an_unchanged_document_cannot_change_until_its_commit_has_ended,
    a_replacement_keeps_the_stored_spelling_of_its_key,
    importing_twice_into_a_clustered_collection_changes_nothing,
    a_collection_that_cannot_keep_the_promises_is_only_read,
    a_hidden_or_stricter_index_is_adopted_with_a_note,
    side_indexes_count_towards_the_limit_of_64,
];

async fn a_write_that_waits_for_another_programs_transaction_holds_up_nothing(site: &Site) {
    let service = site.service("appName=blocked", "").await;
    let items = service.collection("c").unwrap();
    items.insert("x", json!({ "by": "first" })).await.unwrap();
    let guard = service.lock("l").acquire().await.unwrap();
    let fenced = items.fenced(&guard);
    fenced.insert("y", json!({})).await.unwrap();

    let mut theirs = site.database.client().start_session().await.unwrap();
    theirs.start_transaction().await.unwrap();
    let collection = site.database.collection::<Document>("c");
    let edit = collection.update_one(doc! { "_id": "x" }, doc! { "$set": { "by": "them" } });
    edit.session(&mut theirs).await.unwrap();

    let writes_at_work = async || {
        let collection = collection.namespace().to_string();
        let ours = doc! { "appName": "lockstead blocked", "op": "update", "ns": collection };
        let pipeline = [doc! { "$currentOp": {} }, doc! { "$match": ours }];
        let admin = site.database.client().database("admin");
        admin.aggregate(pipeline).await.unwrap().try_collect::<Vec<_>>().await.unwrap().len()
    };
    // Its caller gives up once the server has it.
    tokio::select! {
        _ = items.upsert("x", json!({ "by": "abandoned" })) => panic!("the write did not wait"),
        () = async { while writes_at_work().await == 0 {} } => {}
    }
    let others = async {
        for _ in 0..5 {
            items.upsert("z", json!({ "n": rand::random::<u32>() })).await.unwrap();
            fenced.upsert("y", json!({ "n": rand::random::<u32>() })).await.unwrap();
        }
    };
    tokio::select! {
        _ = fenced.upsert("x", json!({ "by": "fenced" })) => panic!("the commit did not wait"),
        () = others => {}
    }
    guard.release().await.unwrap();

    // The server ends the abandoned write, and a patient one gets its turn.
    while writes_at_work().await > 0 {}
    let patient = items.upsert("x", json!({ "by": "patient" }));
    let commit = async {
        while writes_at_work().await == 0 {}
        theirs.commit_transaction().await.unwrap();
    };
    tokio::join!(patient, commit).0.unwrap();
    assert_eq!(body(&items, "x").await, Some(json!({ "by": "patient" })));
}

async fn a_blocked_or_refused_write_holds_up_nobody_in_its_batch(site: &Site) {
    let service =
        site.service("", "indexes = [{ name = 'u', fields = ['u'], unique = true }]").await;
    let items = service.collection("c").unwrap();
    items.insert("x", json!({ "u": "taken" })).await.unwrap();
    let guard = service.lock("l").acquire().await.unwrap();
    let mut theirs = site.database.client().start_session().await.unwrap();
    theirs.start_transaction().await.unwrap();
    let collection = site.database.collection::<Document>("c");
    let edit = collection.update_one(doc! { "_id": "x" }, doc! { "$set": { "by": "them" } });
    edit.session(&mut theirs).await.unwrap();

    for (round, items) in [items.fenced(&guard), items.clone()].into_iter().enumerate() {
        let mut writes: FuturesUnordered<_> = (0..20)
            .map(async |n| match n {
                9 => items.upsert("x", json!({ "u": "taken", "round": round })).await,
                13 | 14 => items.upsert(format!("{round} {n}"), json!({ "u": round })).await,
                _ => items.upsert(format!("{round} {n}"), json!({})).await,
            })
            .collect();
        let others: Vec<_> = writes.by_ref().take(19).collect().await;
        let refusals: Vec<_> = others.iter().filter_map(|one| one.as_ref().err()).collect();
        assert!(matches!(refusals[..], [only] if only.kind() == Duplicate), "{refusals:?}");
    }
    assert_eq!(export(&items).await.len(), 1 + 2 * 18);
}

async fn reads_that_share_a_request_honour_a_collation_and_any_size(site: &Site) {
    site.run(doc! { "create": "c", "collation": { "locale": "en", "strength": 2 } }).await;
    let items = site.service("", "").await.collection("c").unwrap();
    items.insert("abc", json!({})).await.unwrap();
    items.insert("large", json!({ "text": "x".repeat(1 << 20) })).await.unwrap();
    let keys = ["first", "abc", "ABC", "large", "absent"];
    let found = join_all(keys.map(async |key| items.get(key).await.unwrap().is_some())).await;
    assert_eq!(found, [false, true, true, true, false]);
}

async fn a_new_index_that_waits_for_another_programs_transaction_holds_up_nothing(site: &Site) {
    let items = site.service("", "").await.collection("c").unwrap();
    items.insert("x", json!({})).await.unwrap();
    let mut theirs = site.database.client().start_session().await.unwrap();
    theirs.start_transaction().await.unwrap();
    let collection = site.database.collection::<Document>("c");
    let edit = collection.update_one(doc! { "_id": "x" }, doc! { "$set": { "by": "them" } });
    edit.session(&mut theirs).await.unwrap();

    let service = site.service("", "indexes = [{ name = 'a', fields = ['a'] }]").await;
    let (waits, mut is_waiting) = tokio::sync::watch::channel(0);
    let apply = service.apply(Duration::from_secs(120), |_| waits.send_modify(|count| *count += 1));
    let meanwhile = async {
        is_waiting.wait_for(|count| *count >= 2).await.unwrap();
        items.insert("y", json!({})).await.unwrap();
        // Had the write waited for the server to abort the transaction, this would fail.
        theirs.commit_transaction().await.unwrap();
    };
    tokio::join!(apply, meanwhile).0.unwrap();
    assert!(service.plan().await.unwrap().iter().all(|item| item.state == State::Ready));
}

async fn a_change_stream_shows_no_document_that_is_unchanged(site: &Site) {
    let service = site.service("", "").await;
    let items = service.collection("c").unwrap();
    let same = json!({ "n": 1 });
    let revision = items.insert("same", &same).await.unwrap();
    items.insert(7, &same).await.unwrap();
    let mut events = site.database.collection::<Document>("c").watch().await.unwrap();

    let batch = service.batch().replace(&items, "same", &same, revision).upsert(&items, 7, &same);
    batch.insert(&items, "first", json!({})).commit().await.unwrap();
    items.replace("same", &same, revision).await.unwrap();
    items.upsert("same", &same).await.unwrap();
    items.upsert(7, &same).await.unwrap();
    items.insert("last", json!({})).await.unwrap();
    for key in ["first", "last"] {
        let event = events.try_next().await.unwrap().unwrap();
        assert_eq!(event.document_key, Some(doc! { "_id": key }));
    }
    assert_eq!(export(&items).await.len(), 4);
}

async fn an_unchanged_document_cannot_change_until_its_commit_has_ended(site: &Site) {
    let (address, frozen, _) = proxy(&site.address, b"commitTransaction").await;
    let through = Site { address, database: site.database.clone() };
    let service = through.service("directConnection=true", "").await;
    let items = service.collection("c").unwrap();
    let revision = items.insert("x", json!({})).await.unwrap();
    let batch = service.batch().replace(&items, "x", json!({}), revision);
    let commit = tokio::spawn(batch.insert(&items, "y", json!({})).commit());
    frozen.subscribe().wait_for(|frozen| *frozen).await.unwrap();

    let mut theirs = site.database.client().start_session().await.unwrap();
    theirs.start_transaction().await.unwrap();
    let collection = site.database.collection::<Document>("c");
    let edit = collection.update_one(doc! { "_id": "x" }, doc! { "$set": { "n": 1 } });
    let refusal = edit.session(&mut theirs).await.unwrap_err();
    assert!(refusal.to_string().contains("WriteConflict"), "{refusal}");
    frozen.send_replace(false);
    commit.await.unwrap().unwrap();

    collection.update_one(doc! { "_id": "x" }, doc! { "$set": { "n": 1 } }).await.unwrap();
    let batch = service.batch().replace(&items, "x", json!({}), revision);
    assert_fails(batch.insert(&items, "z", json!({})).commit().await, Conflict, "has changed");
}

async fn a_replacement_keeps_the_stored_spelling_of_its_key(site: &Site) {
    site.run(doc! { "create": "c", "collation": { "locale": "en", "strength": 2 } }).await;
    let theirs = site.database.collection::<Document>("c");
    theirs.insert_many([doc! { "_id": 1_i64 }, doc! { "_id": "Ada" }]).await.unwrap();
    let service = site.service("", "").await;
    let items = service.collection("c").unwrap();
    items.upsert(1, json!({ "n": 1 })).await.unwrap();
    items.upsert("ada", json!({ "n": 1 })).await.unwrap();
    let batch = service.batch().upsert(&items, 1, json!({ "n": 2 }));
    batch.upsert(&items, "ADA", json!({ "n": 2 })).commit().await.unwrap();
    let stored: Vec<_> = theirs.find(doc! {}).await.unwrap().try_collect().await.unwrap();
    assert_eq!(stored, [doc! { "_id": 1_i64, "n": 2 }, doc! { "_id": "Ada", "n": 2 }]);
}

const TWO: &str = r#"{"_id": "a", "at": {"$date": "2030-01-01T00:00:00Z"}} {"_id": "b", "at": {"$date": "2030-01-02T00:00:00Z"}}"#;

async fn importing_twice_into_a_clustered_collection_changes_nothing(site: &Site) {
    site.run(doc! { "create": "c", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } })
        .await;
    let items = site.service("", "").await.collection("c").unwrap();
    assert_eq!(import(&items, TWO).await.unwrap().stored, 2);
    assert_eq!(import(&items, TWO).await.unwrap().unchanged, 2);
    assert_fails(items.insert("a", json!({})).await, Conflict, "already exists");
}

async fn a_collection_that_cannot_keep_the_promises_is_only_read(site: &Site) {
    // The ledger goes on saying that this one is ordinary.
    import(&site.service("", "").await.collection("c").unwrap(), TWO).await.unwrap();
    site.run(doc! { "drop": "c" }).await;
    site.run(doc! { "create": "c", "timeseries": { "timeField": "at" } }).await;
    let unaware = site.service("", "").await.collection("c").unwrap();
    assert_fails(import(&unaware, TWO).await.map_err(Into::into), Invalid, "time-series");

    for (options, phrase) in [
        (doc! { "timeseries": { "timeField": "at" } }, "time-series"),
        (doc! { "capped": true, "size": 4096 }, "capped"),
        (doc! { "viewOn": "other" }, "a view"),
    ] {
        site.run(doc! { "drop": "c" }).await;
        site.run(doc! { "create": "c" }.into_iter().chain(options).collect()).await;
        let service = site.service("", "").await;
        service.apply(Duration::from_secs(60), |_| {}).await.unwrap();
        assert!(service.status().await.unwrap()[0].notes[0].contains(phrase));
        let items = service.collection("c").unwrap();
        assert_fails(import(&items, TWO).await.map_err(Into::into), Invalid, phrase);
        assert_fails(items.upsert("a", json!({})).await, Invalid, phrase);
        assert_eq!(export(&items).await, [""; 0]);
    }
    site.run(doc! { "drop": "c" }).await;
    site.service("", "").await.collection("c").unwrap().upsert("a", json!({})).await.unwrap();
}

async fn a_hidden_or_stricter_index_is_adopted_with_a_note(site: &Site) {
    let theirs = [
        doc! { "name": "theirs", "key": { "tags": 1 } },
        doc! { "name": "unseen", "key": { "a": 1, "_id": 1 }, "hidden": true },
        doc! { "name": "strict", "key": { "b": 1 }, "unique": true },
    ];
    site.run(doc! { "createIndexes": "c", "indexes": theirs.to_vec() }).await;
    let declared = "indexes = [{ name = 'tags', fields = ['tags[]'] }, { name = 'a', fields = ['a'] }, { name = 'b', fields = ['b'], unique = true }]";
    let service = site.service("", declared).await;
    let plan = service.plan().await.unwrap();
    assert!(plan.iter().all(|item| item.state == State::Ready), "{plan:?}");
    assert_eq!(plan[1].resource.to_string(), "index theirs (tags[])");
    assert_eq!(plan[1].notes, [""; 0]);
    assert!(plan[2].notes[0].contains("hidden"));
    assert!(plan[3].notes[0].contains("missing field"));
    service.collection("c").unwrap().insert("k", json!({ "a": 1 })).await.unwrap();
}

async fn side_indexes_count_towards_the_limit_of_64(site: &Site) {
    let plan = async |count: usize| {
        let index = |n| format!("{{ name = 'i{n}', fields = ['f{n}'] }}");
        let indexes: Vec<_> = (0..count).map(index).collect();
        site.service("", &format!("indexes = [{}]", indexes.join(", "))).await.plan().await
    };
    plan(31).await.unwrap();
    assert_fails(plan(32).await, Invalid, "would have 65 indexes");
    let theirs = ["a", "b"].map(|name| doc! { "name": name, "key": { name: 1 } });
    site.run(doc! { "createIndexes": "c", "indexes": theirs.to_vec() }).await;
    assert_fails(plan(31).await, Invalid, "31 of them are side indexes");
}
