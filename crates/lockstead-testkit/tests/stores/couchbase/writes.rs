//! Writes that meet a transaction halfway, or get no clear answer.

use futures_util::TryStreamExt;
use lockstead::{
    Document,
    ErrorKind::{Conflict, Incompatible, Invalid, LockLost, OutcomeUnknown},
    json,
};
use lockstead_core::{
    Body, Key,
    seam::{Documents, OnExisting},
};
use lockstead_testkit::{
    conformance::{assert_fails, body, export, import, rows},
    couchbase_sim::CommitFault,
    named_async,
};
use serde::{Deserialize, Serialize};

use super::{Cases, Site, shop};

pub const CASES: Cases = named_async![
    a_plain_write_is_not_lost_under_a_commit,
    an_insert_is_not_lost_under_a_commit,
    a_commit_does_not_bring_back_the_fence_that_it_has_staged,
    a_commit_whose_node_died_is_seen_whole_and_built_on,
    an_ambiguous_write_says_so,
    a_lock_settles_an_ambiguous_write_by_reading,
    a_document_too_large_for_a_transaction_is_refused,
    a_foreign_id_field_is_never_exported_as_the_key,
    a_save_leaves_a_plain_number_plain,
    a_revision_from_before_the_commit_point_is_stale_after_it,
    a_create_and_an_import_are_plain_durable_writes,
    a_locked_document_is_read_at_once_and_written_once_it_is_unlocked,
    a_revision_from_under_a_lock_is_stale_once_the_holder_has_written,
    a_document_too_deep_to_stage_is_refused_with_the_cause,
    keys_around_the_limit_of_an_id_all_work,
];

impl Site {
    /// Runs `rival` while the commit of `first` is staged, and lets that go on once `rival` has
    /// either finished or lost to it.
    async fn meet<A, B>(
        &self,
        first: impl Future<Output = A>,
        rival: impl Future<Output = B>,
    ) -> (A, B) {
        self.0.inject(|faults| faults.commits.push_back(CommitFault::Hold));
        let second = async {
            self.0.commit_is_held().await;
            let commits = self.0.calls().count("COMMIT");
            let mut rival = std::pin::pin!(rival);
            let has_lost = async {
                while self.0.calls().count("COMMIT") == commits {
                    tokio::task::yield_now().await;
                }
            };
            let early = tokio::select! {
                result = &mut rival => Some(result),
                () = has_lost => None,
            };
            self.0.release_commits();
            match early {
                Some(result) => result,
                None => rival.await,
            }
        };
        tokio::join!(first, second)
    }
}

async fn a_plain_write_is_not_lost_under_a_commit(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    items.insert("a", json!({"by": "nobody"})).await.unwrap();
    let batch =
        service.batch().upsert(&items, "a", json!({"by": "batch"})).upsert(&items, "b", json!({}));
    let (batch, plain) = site.meet(batch.commit(), items.upsert("a", json!({"by": "plain"}))).await;
    batch.unwrap();
    assert_eq!(items.get("a").await.unwrap().unwrap().revision, plain.unwrap());
    assert_eq!(export(&items).await, [r#"{"_id":"a","by":"plain"}"#, r#"{"_id":"b"}"#]);
}

async fn an_insert_is_not_lost_under_a_commit(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    let batch =
        service.batch().insert(&items, "a", json!({"by": "batch"})).insert(&items, "b", json!({}));
    let (batch, plain) = site.meet(batch.commit(), items.insert("a", json!({"by": "plain"}))).await;
    batch.unwrap();
    assert_fails(plain, Conflict, "already exists");
    assert_eq!(body(&items, "a").await, Some(json!({"by": "batch"})));
}

async fn a_commit_does_not_bring_back_the_fence_that_it_has_staged(site: &Site) {
    let holder = site.service().await;
    let operator = site.service().await;
    let guard = holder.lock("l").acquire().await.unwrap();
    let items = holder.collection("items").unwrap().fenced(&guard);
    let lock = operator.lock("l");
    let (write, revoked) = site.meet(items.insert("early", json!({})), lock.revoke(None)).await;
    write.unwrap();
    revoked.unwrap();
    assert_fails(items.insert("late", json!({})).await, LockLost, "refused the fence");
    assert_eq!(export(&items).await, [r#"{"_id":"early"}"#]);
}

async fn a_commit_whose_node_died_is_seen_whole_and_built_on(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    let old = items.insert("a", json!({"n": 1})).await.unwrap();
    items.insert("b", json!({})).await.unwrap();
    site.0.inject(|faults| faults.commits.push_back(CommitFault::Abandon));
    let batch = service.batch().upsert(&items, "a", json!({"n": 2})).delete(&items, "b");
    assert_fails(batch.commit().await, OutcomeUnknown, "may or may not");
    assert_eq!(export(&items).await, [r#"{"_id":"a","n":2}"#]);

    assert_fails(items.replace("a", json!({}), old).await, Conflict, "has changed");
    items
        .replace("a", json!({"n": 3}), items.get("a").await.unwrap().unwrap().revision)
        .await
        .unwrap();
    items.insert("b", json!({})).await.unwrap();
    assert_eq!(export(&items).await, [r#"{"_id":"a","n":3}"#, r#"{"_id":"b"}"#]);
}

async fn an_ambiguous_write_says_so(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    site.0.inject(|faults| faults.commits.push_back(CommitFault::Ambiguous));
    let batch = service.batch().insert(&items, "k", json!({"n": 0})).insert(&items, "l", json!({}));
    assert_fails(batch.commit().await, OutcomeUnknown, "may or may not");
    site.0.forget_calls();
    site.0.inject(|faults| faults.ambiguous_writes = [true, false].into());
    for n in [1, 2] {
        assert_fails(items.upsert("k", json!({ "n": n })).await, OutcomeUnknown, "may or may not");
        assert_eq!(body(&items, "k").await, Some(json!({"n": 1})));
    }
    assert_fails(items.insert("k", json!({})).await, Conflict, "already exists");
    assert_eq!(site.0.calls().count("durable write"), 2);
}

async fn a_lock_settles_an_ambiguous_write_by_reading(site: &Site) {
    let service = site.service().await;
    site.0.inject(|faults| faults.ambiguous_writes = [false, true, false, true].into());
    let guard = service.lock("l").acquire().await.unwrap();
    assert!(site.service().await.lock("l").try_acquire().await.is_err());
    guard.release().await.unwrap();
    assert!(service.locks().await.unwrap().is_empty());
}

async fn a_document_too_large_for_a_transaction_is_refused(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    let large = json!({"text": "x".repeat(10_000_000)});
    let batch = service.batch().insert(&items, "k", large.clone()).insert(&items, "l", json!({}));
    assert_fails(batch.commit().await, Invalid, "10 MB");
    items.insert("k", large).await.unwrap();
}

async fn a_foreign_id_field_is_never_exported_as_the_key(site: &Site) {
    let items = site.service().await.collection("items").unwrap();
    items.insert("a", json!({"of": {"_id": 1}})).await.unwrap();
    let backend = site.backend().await;
    let name = "items".parse().unwrap();
    let store = async |key: &str, text: &str| {
        let documents = vec![(Key::from(key), Body::stored(text.into()))];
        backend.load(&shop(), &name, documents, OnExisting::Stop).await.unwrap();
    };
    store("b", r#"{"n":1,"_id":"b"}"#).await;
    store("c", r#"{"_id":"c"}"#).await;
    assert_eq!(
        export(&items).await,
        [r#"{"_id":"a","of":{"_id":1}}"#, r#"{"_id":"b","n":1}"#, r#"{"_id":"c"}"#]
    );

    store("user::1", r#"{"_id":"1"}"#).await;
    let lines = items.export().await.unwrap().try_collect::<Vec<_>>().await;
    assert_fails(lines, Incompatible, r#"document "user::1" has an `_id` field"#);
    assert_eq!(body(&items, "user::1").await, Some(json!({"_id": "1"})));
}

#[derive(Clone, Debug, Serialize, Deserialize, Document)]
#[document(collection = "quotas")]
struct Quota {
    #[document(key)]
    id: String,
    bytes: i64,
    peaks: Vec<i64>,
    spelt: i64,
}

async fn a_save_leaves_a_plain_number_plain(site: &Site) {
    let quotas = site.service().await.repository::<Quota>().await.unwrap();
    let large = 3_000_000_000_i64;
    let stored = json!({"bytes": large, "peaks": [large], "spelt": {"$numberLong": "1"}});
    quotas.collection().insert("q", stored).await.unwrap();
    let empty = |quota: &mut Quota| {
        quota.bytes = 0;
        quota.spelt = 0;
        quota.peaks.push(0);
    };
    quotas.update("q", empty).await.unwrap();
    let expected = json!({"bytes": 0, "peaks": [large, 0], "spelt": {"$numberLong": "0"}});
    assert_eq!(body(quotas.collection(), "q").await, Some(expected));
}

async fn a_revision_from_before_the_commit_point_is_stale_after_it(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    items.insert("a", json!({"n": 1})).await.unwrap();
    site.0.inject(|faults| faults.commits.push_back(CommitFault::Hold));
    let batch = service.batch().upsert(&items, "a", json!({"n": 2})).upsert(&items, "b", json!({}));
    let rival = async {
        site.0.commit_is_held().await;
        let before = items.get("a").await.unwrap().unwrap();
        assert_eq!(before.body.as_str(), r#"{"n":1}"#);
        site.0.pass_commit_point();
        assert_eq!(body(&items, "a").await, Some(json!({"n": 2})));
        assert_fails(items.replace("a", json!({}), before.revision).await, Conflict, "has changed");
        site.0.release_commits();
    };
    tokio::join!(batch.commit(), rival).0.unwrap();
    assert_eq!(body(&items, "a").await, Some(json!({"n": 2})));
}

async fn a_create_and_an_import_are_plain_durable_writes(site: &Site) {
    let items = site.service().await.collection("items").unwrap();
    items.insert("first", json!({})).await.unwrap();
    site.0.forget_calls();
    items.insert("inserted", json!({})).await.unwrap();
    items.upsert("upserted", json!({})).await.unwrap();
    assert_eq!(site.0.calls().count("durable write"), 2);
    assert_eq!(site.0.statements(), []);

    let lines: String = (0..300).map(|id| format!(r#"{{"_id":"k{id}"}}"#)).collect();
    import(&items, lines).await.unwrap();
    let calls = site.0.calls();
    assert_eq!((calls.count("durable write"), calls.count("BEGIN")), (302, 0));
}

async fn a_locked_document_is_read_at_once_and_written_once_it_is_unlocked(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    items.insert("a", json!({"n": 0})).await.unwrap();
    for (n, is_batch) in [(0, false), (1, true)] {
        site.0.lock("shop", "_default", "items", "a");
        let read = items.get("a").await.unwrap().unwrap();
        assert_eq!(rows(&service, "SELECT n FROM items").await, json!([{ "n": n }]));
        let next = json!({ "n": n + 1 });
        let batch = service.batch().replace(&items, "a", next.clone(), read.revision);
        let batch =
            if is_batch { batch.upsert(&items, "b", json!({})).delete(&items, "c") } else { batch };
        site.0.forget_calls();
        let unlock = async {
            // The write has met the lock more than once.
            while site.0.calls().count("kv 0x00") < 3 {
                tokio::task::yield_now().await;
            }
            site.0.unlock("shop", "_default", "items", "a");
        };
        tokio::join!(batch.commit(), unlock).0.unwrap();
        assert_eq!(body(&items, "a").await, Some(next));
    }
}

async fn a_revision_from_under_a_lock_is_stale_once_the_holder_has_written(site: &Site) {
    let items = site.service().await.collection("items").unwrap();
    items.insert("a", json!({"n": 0})).await.unwrap();
    site.0.lock("shop", "_default", "items", "a");
    let read = items.get("a").await.unwrap().unwrap();
    site.0.unlock("shop", "_default", "items", "a");
    site.0.put_plain("shop", "_default", "items", "a", r#"{"n":1}"#);
    assert_fails(items.replace("a", json!({}), read.revision).await, Conflict, "has changed");
}

async fn a_document_too_deep_to_stage_is_refused_with_the_cause(site: &Site) {
    let service = site.service().await;
    let items = service.collection("items").unwrap();
    let deep = (0..50).fold(json!({}), |inner, _| json!({ "a": inner }));
    items.insert("plain", deep.clone()).await.unwrap();
    let batch = service.batch().insert(&items, "a", deep).insert(&items, "b", json!({}));
    assert_fails(batch.commit().await, Invalid, "deep");
    assert_eq!(site.0.calls().count("COMMIT"), 1);
}

async fn keys_around_the_limit_of_an_id_all_work(site: &Site) {
    let table = "collections = { items = {}, old.source = '_default' }";
    let service = site.declaring(table).await;
    for name in ["items", "old"] {
        let collection = service.collection(name).unwrap();
        for length in 245..=252 {
            let key = "k".repeat(length);
            collection.insert(&key, json!({})).await.unwrap();
            assert_eq!(body(&collection, &key).await, Some(json!({})));
        }
        assert_eq!(export(&collection).await.len(), 8);
    }
    // Where the server allows 250 bytes, such a key stays its id.
    assert!(site.0.read_plain("shop", "_default", "_default", &"k".repeat(250)).is_some());
}
