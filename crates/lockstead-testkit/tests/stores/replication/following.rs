//! Recording, buffering and following.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use lockstead::{
    ErrorKind::{Busy, Conflict, Denied, Duplicate, Invalid, NotFound, Unavailable},
    OnExistingData, Result, Store, json,
    query::field,
    replica::{
        Entry, Feed, Follower, JournalBuffer, LocalTransport, Operation, Transport, Verdict,
    },
    schema::CollectionSpec,
};
use lockstead_core::time::Clock;
use lockstead_testkit::{
    clock::{TestClock, Timeline},
    conformance::{assert_fails, export, import},
    named_async,
};
use rusqlite::Connection;

use super::{
    Cases, assert_converges, entries, follower, has, items, open, pair, put, standing, trouble,
};

pub const CASES: Cases = named_async![
    a_commit_yields_an_entry_and_a_refused_one_or_a_read_none,
    a_buffer_applies_only_a_gapless_run_and_reports_the_gap,
    a_buffer_is_bounded_and_knows_a_fork,
    a_replica_serves_reads_and_refuses_writes_and_locks,
    indexes_are_built_and_abandoned_on_a_replica_as_on_its_primary,
    a_replica_that_the_journal_no_longer_reaches_starts_from_a_snapshot,
    a_replica_is_unhealthy_during_a_long_snapshot_and_healthy_after_it,
    a_replica_of_a_restored_source_has_no_lag,
    a_follower_that_closes_last_leaves_its_source_whole,
    a_follower_removes_the_snapshot_that_a_killed_one_left,
    a_commit_that_did_not_wait_for_the_disk_is_synced_before_it_is_sent,
    an_unrelated_empty_or_missing_source_is_refused,
    verify_names_what_differs_while_the_replica_lags,
    a_file_of_format_1_opens_whole,
];

async fn a_commit_yields_an_entry_and_a_refused_one_or_a_read_none(folder: &Path) {
    let store = open(folder, "store").await;
    let journal = store.journal().unwrap();
    let items = items(&store);
    let body = json!({ "b": { "$binary": { "base64": "AP8=", "subType": "00" } } });
    let revision = items.insert("k", &body).await.unwrap();
    let entry = journal.entry_of(revision).await.unwrap().unwrap();
    let collection = items.name().clone();
    let key = "\"k\"".into();
    let body = body.to_string();
    assert_eq!(entry.operations(), [Operation::PutDocument { collection, key, body }]);

    let batch = store.service("shop").unwrap().batch().insert(&items, "other", json!({}));
    assert_fails(batch.insert(&items, "k", json!({})).commit().await, Conflict, "already exists");
    items.get("k").await.unwrap();
    let is_shops = |later: &&Entry| later.namespace() == entry.namespace();
    assert_eq!(entries(&store).await.iter().rfind(is_shops), Some(&entry));
}

async fn a_buffer_applies_only_a_gapless_run_and_reports_the_gap(folder: &Path) {
    let primary = open(folder, "primary").await;
    let replica = open(folder, "replica").await;
    put(&primary, "k").await;
    let all = entries(&primary).await;
    let mut buffer = JournalBuffer::open(&replica).await.unwrap();
    for (place, verdict) in [
        (3, Verdict::Buffered),
        (3, Verdict::Duplicate),
        (0, Verdict::Applied),
        (0, Verdict::Duplicate),
    ] {
        assert_eq!(buffer.push(all[place].clone()).await.unwrap(), verdict, "{place}");
    }
    let flushed = buffer.flush().await.unwrap();
    assert_eq!((flushed.position, flushed.gap), (1, Some(2..4)));
    assert_eq!(trouble(&replica).await.unwrap(), "entries 2 to 3 have not arrived");
    assert_eq!(standing(&replica).await.lag(), Some(3));

    // The position is the store's, and survives the buffer.
    let mut buffer = JournalBuffer::open(&open(folder, "replica").await).await.unwrap();
    assert_eq!(buffer.push(all[0].clone()).await.unwrap(), Verdict::Duplicate);
    for entry in all[1..].iter().rev() {
        assert_eq!(buffer.hold(entry.clone()).await.unwrap(), Verdict::Buffered);
    }
    assert_eq!(buffer.flush().await.unwrap().position, all.len() as u64);
    assert!(has(&replica, "k").await && trouble(&replica).await.is_none());
    assert_fails(JournalBuffer::open(&primary).await, Invalid, "holds data");
}

async fn a_buffer_is_bounded_and_knows_a_fork(folder: &Path) {
    let primary = open(folder, "primary").await;
    let other = open(folder, "other").await;
    tokio::join!(put(&primary, "k"), put(&other, "k"));
    let ours = entries(&primary).await;
    let theirs = entries(&other).await;
    let replica = open(folder, "replica").await;
    let mut buffer = JournalBuffer::open(&replica).await.unwrap().capacity(0);
    assert_fails(buffer.push(ours[1].clone()).await, Busy, "fetch from entry 1");
    let mut overtaken = JournalBuffer::open(&replica).await.unwrap();
    assert_eq!(buffer.push(ours[0].clone()).await.unwrap(), Verdict::Applied);
    for stranger in &theirs[..2] {
        assert_eq!(buffer.push(stranger.clone()).await.unwrap(), Verdict::Forked);
        assert!(trouble(&replica).await.unwrap().contains("another history"));
    }
    assert_eq!(overtaken.push(theirs[0].clone()).await.unwrap(), Verdict::Forked);
    JournalBuffer::open(&replica).await.unwrap().flush().await.unwrap();
    assert!(trouble(&replica).await.is_some() && standing(&replica).await.position == 1);
}

async fn a_replica_serves_reads_and_refuses_writes_and_locks(folder: &Path) {
    let primary = open(folder, "primary").await;
    let replica = open(folder, "replica").await;
    let numbers = json!({ "n": [9007199254740993_i64, i64::MIN, i64::MAX] });
    let revision = items(&primary).insert("k", &numbers).await.unwrap();
    let follower = Follower::new(&replica, LocalTransport::new(&primary).unwrap()).unwrap();
    let reads = async {
        let journal = replica.journal().unwrap();
        while !has(&replica, "k").await {
            journal.feed(standing(&replica).await.position, Duration::from_secs(1)).await.unwrap();
        }
        let found = items(&replica).get("k").await.unwrap().unwrap();
        assert_eq!((found.revision, found.body.json().unwrap()), (revision, &numbers));
        assert_fails(items(&replica).delete("k").await, Denied, "this store is a replica");
        let lock = replica.service("shop").unwrap().lock("l");
        assert_fails(lock.acquire().await, Denied, "neither writes nor locks");
        replica.shutdown().await.unwrap();
    };
    tokio::join!(follower.run(), reads).0.unwrap();
}

async fn indexes_are_built_and_abandoned_on_a_replica_as_on_its_primary(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let lines: String =
        (0..2500).map(|n| format!("{{\"n\": {n}, \"most\": {}}}", n % 2400)).collect();
    import(&items(&primary), lines).await.unwrap();
    let shop = primary.service("shop").unwrap();
    let spec = CollectionSpec::new("items".parse().unwrap());
    shop.declare(spec.clone().unique_index("by_n", &["n"]).unwrap()).await.unwrap();
    let doomed = shop.declare(spec.unique_index("by_most", &["most"]).unwrap()).await;
    assert_fails(doomed, Duplicate, "by_most");
    assert_converges(&replica, &primary).await;
    let plan = items(&replica).find(field("n").eq(7)).unwrap().explain().await.unwrap();
    assert_eq!(plan.index.unwrap(), "by_n (n) unique");
}

async fn a_replica_that_the_journal_no_longer_reaches_starts_from_a_snapshot(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let journal = primary.journal().unwrap();
    journal.retain(1000).await.unwrap();
    for key in 0..50 {
        put(&primary, &key.to_string()).await;
    }
    assert_fails(journal.since(0).try_next().await, NotFound, "the journal reaches back to");
    assert!(standing(&primary).await.reaches_back_to > standing(&replica).await.position);
    for replica in [replica, open(folder, "new").await] {
        assert_converges(&replica, &primary).await;
        assert_eq!(export(&items(&replica)).await.len(), 51);
    }
}

/// A source whose snapshots take a minute, and which looks at its replica meanwhile.
struct Slow {
    source: LocalTransport,
    replica: Store,
    time: Timeline,
}

#[async_trait::async_trait]
impl Transport for Slow {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        self.source.fetch(after, wait).await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        assert_eq!(trouble(&self.replica).await.unwrap(), "it is starting from a snapshot");
        assert!(standing(&self.replica).await.lag() > Some(0));
        self.time.advance(Duration::from_secs(60));
        self.source.snapshot(to).await
    }
}

async fn a_replica_is_unhealthy_during_a_long_snapshot_and_healthy_after_it(folder: &Path) {
    let primary = open(folder, "primary").await;
    let time = Timeline::default();
    primary.journal().unwrap().retain(1000).await.unwrap();
    for key in 0..50 {
        put(&primary, &key.to_string()).await;
    }
    let clock = Arc::new(TestClock::new(time.clone(), Duration::ZERO));
    let new = async || Store::builder().clock(clock.clone()).open("memory:").await.unwrap();
    let middle = new().await;
    let last = new().await;
    follower(&middle, &primary).catch_up().await.unwrap();
    let slow = Slow { source: LocalTransport::new(&middle).unwrap(), replica: last.clone(), time };
    Follower::new(&last, slow).unwrap().catch_up().await.unwrap();
    assert_eq!((clock.now().as_secs(), trouble(&last).await), (60, None));
}

async fn a_replica_of_a_restored_source_has_no_lag(folder: &Path) {
    let (primary, ahead) = pair(folder).await;
    let behind = open(folder, "behind").await;
    follower(&behind, &primary).catch_up().await.unwrap();
    primary.backup(folder.join("backup")).await.unwrap();
    for key in 0..10 {
        put(&primary, &key.to_string()).await;
    }
    let reached = follower(&ahead, &primary).catch_up().await.unwrap().position;
    let mut buffer = JournalBuffer::open(&behind).await.unwrap();
    buffer.expect(reached);
    buffer.flush().await.unwrap();

    primary.restore(folder.join("backup"), OnExistingData::Replace).await.unwrap();
    for replica in [ahead, behind] {
        assert_eq!(follower(&replica, &primary).rejoin().catch_up().await.unwrap().lag(), Some(0));
    }
}

async fn a_follower_that_closes_last_leaves_its_source_whole(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let following = follower(&replica, &primary);
    following.catch_up().await.unwrap();
    // A read, such as a snapshot's, keeps later commits in the log past the primary's shutdown.
    let reader = Connection::open(folder.join("primary")).unwrap();
    reader.execute_batch("BEGIN").unwrap();
    reader.query_row("SELECT count(*) FROM documents", [], |_| Ok(())).unwrap();
    put(&primary, "last").await;
    primary.shutdown().await.unwrap();
    reader.execute_batch("COMMIT").unwrap();

    following.close().await;
    std::fs::copy(folder.join("primary"), folder.join("moved")).unwrap();
    assert!(has(&open(folder, "moved").await, "last").await);
}

async fn a_follower_removes_the_snapshot_that_a_killed_one_left(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let left = folder.join(".lockstead-staging-left");
    std::fs::create_dir(&left).unwrap();
    primary.backup(left.join("snapshot.db")).await.unwrap();
    follower(&replica, &primary).catch_up().await.unwrap();
    assert!(!left.exists());
}

async fn a_commit_that_did_not_wait_for_the_disk_is_synced_before_it_is_sent(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    primary.service("shop").unwrap().lock("l").acquire().await.unwrap().release().await.unwrap();
    primary.shutdown().await.unwrap();
    let file = Connection::open(folder.join("primary")).unwrap();
    file.execute_batch(
        "UPDATE journal SET synced = 0 WHERE position = (SELECT max(position) FROM journal)",
    )
    .unwrap();
    let reached = follower(&replica, &primary).catch_up().await.unwrap().position;
    let last = "SELECT position, synced FROM journal ORDER BY position DESC";
    let last: (u32, bool) = file.query_row(last, [], |row| row.try_into()).unwrap();
    assert_eq!((u64::from(last.0), last.1), (reached, true));
}

async fn an_unrelated_empty_or_missing_source_is_refused(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let other = open(folder, "other").await;
    assert_fails(follower(&replica, &other).catch_up().await, Unavailable, "cannot reach");
    other.journal().unwrap().retain(1000).await.unwrap();
    assert_fails(follower(&replica, &other).catch_up().await, Invalid, "the source is empty");
    put(&other, "other").await;
    for store in [&replica, &primary] {
        assert_fails(follower(store, &other).rejoin().run().await, Invalid, "an unrelated store");
        assert!(has(store, "first").await && !has(store, "other").await);
    }
    assert!(trouble(&replica).await.unwrap().contains("unrelated"));
    // With the arguments the wrong way round, the primary goes on.
    assert_fails(follower(&primary, &replica).catch_up().await, Invalid, "check which is which");
    put(&primary, "second").await;
    assert_converges(&replica, &primary).await;
}

async fn verify_names_what_differs_while_the_replica_lags(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    tokio::join!(put(&primary, "changed"), put(&primary, "lost"));
    assert_converges(&replica, &primary).await;
    put(&primary, "later").await;
    let rot = r#"UPDATE documents SET body = '{"a":1}' WHERE key_json = '"changed"';
        DELETE FROM documents WHERE key_json = '"lost"'"#;
    Connection::open(folder.join("replica")).unwrap().execute_batch(rot).unwrap();
    let found = follower(&replica, &primary).verify().await.unwrap();
    assert_eq!(
        found.differences.iter().map(ToString::to_string).collect::<Vec<_>>(),
        [
            r#"shop items document "changed" differs"#,
            r#"shop items document "lost" is missing from the replica"#
        ]
    );
    assert!(found.documents == 4 && !has(&replica, "later").await);

    follower(&replica, &primary).catch_up().await.unwrap();
    assert!(trouble(&replica).await.unwrap().contains("differed"));
    assert_fails(follower(&replica, &primary).promote().await, Conflict, "unhealthy");
    follower(&replica, &primary).rejoin().catch_up().await.unwrap();
    assert_converges(&replica, &primary).await;
}

async fn a_file_of_format_1_opens_whole(folder: &Path) {
    std::fs::write(folder.join("old"), include_bytes!("../../../fixtures/format-1/journal.db"))
        .unwrap();
    let old = open(folder, "old").await;
    let replica = Store::open("memory:").await.unwrap();
    follower(&replica, &old).catch_up().await.unwrap();
    for store in [&old, &replica] {
        let service = store.service("pub").unwrap();
        assert_eq!(
            export(&service.collection("beers").unwrap()).await,
            [
                r#"{"_id":"night","name":"Night","style":"Porter","abv":7.5,"label":{"$binary":{"base64":"AP8=","subType":"00"}}}"#,
                r#"{"_id":"noon","name":"Noon","style":"Lager","stock":9007199254740993}"#,
            ]
        );
        let public = service.public_view().get("beers", "noon").await.unwrap().unwrap();
        assert_eq!(public.body.as_str(), r#"{"name":"Noon"}"#);
    }
    let beers = old.service("pub").unwrap().collection("beers").unwrap();
    let porters = beers.find(field("style").eq("Porter")).unwrap();
    assert_eq!(porters.explain().await.unwrap().index.unwrap(), "by_style (style, abv)");
    assert_eq!(porters.count().await.unwrap(), 1);
    assert_fails(beers.insert("twin", json!({ "name": "Noon" })).await, Duplicate, "by_name");
    old.service("pub").unwrap().lock("menu").try_acquire().await.unwrap().release().await.unwrap();
}
