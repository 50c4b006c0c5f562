//! `UPDATE`, `DELETE` and merge patches.

use futures_util::future::join_all;
use lockstead::{
    ErrorKind::{Conflict, Denied, Duplicate, Invalid, LockLost, NotFound, OutcomeUnknown},
    Service, json,
    query::{Mutator, Parameters},
};

use super::{Cases, assert_fails, body, export, import, rows};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, UniqueIndexes, World},
};

pub(super) const CASES: Cases = named_async![
    an_update_keeps_what_it_does_not_touch,
    an_update_that_moves_documents_in_its_index_meets_each_once,
    a_concurrent_change_is_kept_and_a_deleted_document_stays_deleted,
    simultaneous_updates_and_patches_all_count,
    a_limit_is_filled_although_rivals_take_the_first_matches,
    a_statement_that_stops_says_how_far_it_got,
    a_unique_value_can_go_to_the_next_document,
    a_lost_fence_stops_a_statement,
    a_statement_stays_within_its_type,
    a_public_view_reveals_nothing_through_the_rest_of_the_language,
    a_patch_merges_and_can_be_conditional,
];

fn mutator(service: &Service, statement: &str) -> Mutator {
    service.mutate(statement, &Parameters::new()).unwrap()
}

/// Documents `0000`, `0001` and so on, each with `n: 0`, which has an index.
async fn numbered(world: &World, count: usize) -> Client {
    let manifest = "services.shop.collections.items.indexes = [{ name = 'n', fields = ['n'] }]";
    let client = world.declaring(manifest).await;
    let lines: String = (0..count).map(|key| format!(r#"{{"_id": "{key:04}", "n": 0}}"#)).collect();
    import(&client.collection("items"), lines).await.unwrap();
    client
}

async fn an_update_keeps_what_it_does_not_touch(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    let line = |changed: &str| {
        let kept = r#""at":{"$date":"2020-01-01T00:00:00Z"},"price":{"$numberDecimal":"1.10"},"ratio":2.0"#;
        format!(r#"{{"_id":"a",{kept},{changed}}}"#)
    };
    import(&items, line(r#""n":{"$numberLong":"1"},"old":1"#)).await.unwrap();
    let update = mutator(
        &client.service,
        "UPDATE items SET n = n + 1, total = price * 3 UNSET old RETURNING n, META().cas",
    );
    let returned = update.all().await.unwrap();
    assert_eq!(
        export(&items).await,
        [line(r#""n":{"$numberLong":"2"},"total":{"$numberDecimal":"3.30"}"#)]
    );
    let revision = items.get("a").await.unwrap().unwrap().revision;
    assert_eq!(returned, [json!({ "n": 2, "cas": revision.to_string() })]);

    let idle = mutator(&client.service, "UPDATE items SET ratio = 2.0").run().await.unwrap();
    assert_eq!((idle.matched, idle.changed), (1, 0));
    let delete = format!(
        "DELETE FROM items USE KEYS ['a', 'b'] WHERE META().cas = '{revision}' RETURNING RAW n"
    );
    assert_eq!(mutator(&client.service, &delete).all().await.unwrap(), [2]);
    assert!(export(&items).await.is_empty());
}

async fn an_update_that_moves_documents_in_its_index_meets_each_once(world: &World) {
    let client = numbered(world, 1200).await;
    let progress = mutator(&client.service, "UPDATE items SET n = n + 1 WHERE n >= 0").run().await;
    assert_eq!(progress.unwrap().changed, 1200);
    let counts = rows(&client.service, "SELECT n, COUNT(*) AS c FROM items GROUP BY n").await;
    assert_eq!(counts, json!([{ "n": 1, "c": 1200 }]));
}

async fn a_concurrent_change_is_kept_and_a_deleted_document_stays_deleted(world: &World) {
    let client = numbered(world, 4).await;
    let rival = world.client().await.collection("items");
    let update = mutator(&client.service, "UPDATE items SET done = TRUE WHERE n < 5");
    let (arrived, mut arrivals) = tokio::sync::mpsc::channel(1);
    client.faults.set(move |call| {
        (*call == Call::WriteDocuments).then(|| {
            let _ = arrived.try_send(());
            Fault::Hang
        })
    });
    let interfere = async {
        arrivals.recv().await;
        rival.upsert("0001", json!({ "n": 1, "note": "kept" })).await.unwrap();
        rival.upsert("0002", json!({ "n": 9 })).await.unwrap();
        rival.delete("0003").await.unwrap();
        client.faults.heal();
    };
    let (progress, ()) = tokio::join!(update.run(), interfere);
    assert_eq!(progress.unwrap().changed, 2);
    let expected =
        json!([{ "n": 0, "done": true }, { "n": 1, "note": "kept", "done": true }, { "n": 9 }]);
    assert_eq!(rows(&client.service, "SELECT RAW items FROM items").await, expected);
}

async fn simultaneous_updates_and_patches_all_count(world: &World) {
    let first = numbered(world, 5).await;
    let clients = world.clients::<4>().await;
    let work = async |(place, client): (usize, &Client)| {
        for round in 0..3 {
            let update = mutator(&client.service, "UPDATE items SET n = n + 1");
            assert_eq!(update.run().await.unwrap().changed, 5);
            let patch = json!({ "seen": { format!("{place}-{round}"): true } });
            client.collection("items").patch("0000", patch, None).await.unwrap();
        }
    };
    join_all(clients.iter().enumerate().map(work)).await;
    let totals =
        "SELECT MIN(n) AS least, MAX(n) AS most, SUM(OBJECT_LENGTH(seen)) AS seen FROM items";
    assert_eq!(
        rows(&first.service, totals).await,
        json!([{ "least": 12, "most": 12, "seen": 12 }])
    );
}

async fn a_limit_is_filled_although_rivals_take_the_first_matches(world: &World) {
    let first = numbered(world, 10).await;
    let clients = world.clients::<4>().await;
    let claim = async |client: &Client| {
        let claim = "UPDATE items SET n = 1 WHERE n = 0 LIMIT 2 RETURNING RAW META().id";
        mutator(&client.service, claim).all().await.unwrap()
    };
    let mut claimed = join_all(clients.iter().map(claim)).await.concat();
    claimed.sort_by_key(ToString::to_string);
    assert_eq!(claimed.len(), 8);
    assert_eq!(
        rows(&first.service, "SELECT RAW META().id FROM items WHERE n = 1").await,
        json!(claimed)
    );
}

async fn a_statement_that_stops_says_how_far_it_got(world: &World) {
    let client = numbered(world, 700).await;
    let changed = async || {
        rows(&client.service, "SELECT RAW COUNT(*) FROM items WHERE n > 0").await[0].clone()
    };
    let mut run = mutator(&client.service, "UPDATE items SET n = n + 1").start().unwrap();
    run.next().await.unwrap();
    client.faults.set(|call| (*call == Call::WriteDocuments).then_some(Fault::Refuse));
    // It must not say that nothing was written, although the store did.
    assert_fails(run.finish().await, OutcomeUnknown, "stopped after changing 500 documents;");
    assert_eq!(changed().await, 500);

    client.faults.set(|call| (*call == Call::WriteDocuments).then_some(Fault::LoseReply));
    let rest = mutator(&client.service, "UPDATE items SET n = n + 1 WHERE n = 0").run().await;
    assert_fails(rest, OutcomeUnknown, "changing 0 documents, and perhaps 200 more");
    client.faults.heal();
    assert_eq!(rows(&client.service, "SELECT RAW MAX(n) FROM items").await, json!([1]));
}

async fn a_lost_fence_stops_a_statement(world: &World) {
    let client = numbered(world, 600).await;
    let guard = client.service.lock("backfill").acquire().await.unwrap();
    let fence = guard.fence().clone();
    let mut run = mutator(&client.service, "DELETE FROM items").fenced(&fence).start().unwrap();
    run.next().await.unwrap();
    guard.release().await.unwrap();
    assert_fails(run.finish().await, LockLost, "stopped after changing 500 documents");
    assert_eq!(export(&client.collection("items")).await.len(), 100);
    let idle = mutator(&client.service, "DELETE FROM items WHERE n = 7").fenced(&fence);
    assert_fails(idle.run().await, LockLost, "");
}

const TYPED: &str = "[services.shop.collections.beers]
source = 'all'
type = { field = '_class', value = 'Beer' }
public = ['name', 'tags', 'brewery.city']";

async fn typed(world: &World) -> Client {
    let documents = r#"{"_id": "a", "_class": "Beer", "name": "A", "tags": ["x", "y"], "secret": 7, "brewery": {"city": "Ghent", "secret": 7}}
        {"_id": "b", "_class": "Beer", "name": "B", "tags": ["x"], "secret": 8, "brewery": {"city": "Ghent", "secret": 8}}
        {"_id": "c", "_class": "Cider", "name": "C"}"#;
    import(&world.client().await.collection("all"), documents).await.unwrap();
    let client = world.declaring(TYPED).await;
    client.service.apply(std::time::Duration::from_secs(60), |_| {}).await.unwrap();
    client
}

async fn a_statement_stays_within_its_type(world: &World) {
    let client = typed(world).await;
    for change in ["SET _class = 'Cider'", "UNSET _class"] {
        let retyping = mutator(&client.service, &format!("UPDATE beers {change}"));
        assert_fails(retyping.run().await, Invalid, "cannot be changed");
    }
    assert_eq!(mutator(&client.service, "DELETE FROM beers").run().await.unwrap().changed, 2);
    assert_eq!(
        rows(&world.client().await.service, "SELECT RAW name FROM `all`").await,
        json!(["C"])
    );
}

async fn a_public_view_reveals_nothing_through_the_rest_of_the_language(world: &World) {
    let _owner = typed(world).await;
    let view = world.client().await.service.public_view();
    let run = async |statement: &str| view.query(statement, &Parameters::new()).await?.all().await;
    for (statement, expected) in [
        (
            "SELECT brewery, COUNT(*) AS n FROM beers GROUP BY brewery",
            json!([{"brewery": {"city": "Ghent"}, "n": 2}]),
        ),
        ("SELECT DISTINCT RAW OBJECT_NAMES(b) FROM beers b", json!([["brewery", "name", "tags"]])),
        ("SELECT RAW COUNT(DISTINCT brewery) + SUM(OBJECT_LENGTH(brewery)) FROM beers", json!([3])),
        (
            "SELECT RAW [7 WITHIN b, b.['sec' || 'ret']] FROM beers b LIMIT 1",
            json!([[false, null]]),
        ),
        (
            "SELECT RAW t FROM beers b UNNEST tags t GROUP BY t HAVING ANY v WITHIN ARRAY_AGG(b) SATISFIES v = 8 END",
            json!([]),
        ),
        ("SELECT RAW name FROM beers UNNEST tags t WHERE t = 'y'", json!(["A"])),
    ] {
        assert_eq!(json!(run(statement).await.unwrap()), expected, "{statement}");
    }
    for statement in [
        "SELECT SUM(secret) FROM beers",
        "SELECT COUNT(*) FROM beers GROUP BY brewery.secret",
        "SELECT name FROM beers GROUP BY name HAVING MAX(secret) > 7",
        "SELECT name FROM beers b WHERE 7 WITHIN b",
        "SELECT name FROM beers b WHERE b.['secret'] = 7",
        "SELECT name FROM beers b UNNEST OBJECT_VALUES(brewery) v WHERE v = 7",
        "SELECT name FROM beers ORDER BY CASE WHEN secret = 7 THEN 1 END",
        "SELECT META().cas FROM beers",
        "SELECT META() FROM beers",
        "SELECT name FROM beers ORDER BY META().cas",
        "UPDATE beers SET name = 'x'",
        "DELETE FROM beers",
    ] {
        assert_fails(run(statement).await, Denied, "public");
    }
}

async fn a_patch_merges_and_can_be_conditional(world: &World) {
    let items = world.client().await.collection("items");
    let first = items.insert("a", json!({ "o": { "x": 1, "y": 2 }, "n": 1 })).await.unwrap();
    items.patch("a", json!({ "_id": "a", "o": { "x": null, "z": 3 } }), Some(first)).await.unwrap();
    assert_eq!(body(&items, "a").await.unwrap(), json!({ "o": { "y": 2, "z": 3 }, "n": 1 }));
    assert_fails(items.patch("a", json!({ "n": 2 }), Some(first)).await, Conflict, "has changed");
    assert_fails(
        items.patch("a", json!({ "_id": "b" }), None).await,
        Invalid,
        "key cannot be changed",
    );
    assert_fails(items.patch("a", json!([1]), None).await, Invalid, "must be an object");
    assert_fails(items.patch("b", json!({}), None).await, NotFound, "does not exist");
}

async fn a_unique_value_can_go_to_the_next_document(world: &World) {
    if world.unique_indexes == UniqueIndexes::Refused {
        return;
    }
    let manifest =
        "services.shop.collections.items.indexes = [{ name = 'n', fields = ['n'], unique = true }]";
    let client = world.declaring(manifest).await;
    let lines: String = (0..200).map(|n| format!(r#"{{"_id": "{n:04}", "n": {n}}}"#)).collect();
    import(&client.collection("items"), lines).await.unwrap();
    assert_eq!(
        mutator(&client.service, "UPDATE items SET n = n - 1").run().await.unwrap().changed,
        200
    );
    let clash = mutator(&client.service, "UPDATE items SET n = 0 WHERE n = 99");
    assert_fails(clash.run().await, Duplicate, r#"document "0100""#);
}
