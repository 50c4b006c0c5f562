//! Promotion, forks, backup and restore.

use std::{fs, path::Path, time::Duration};

use lockstead::{
    ErrorKind::{Conflict, Denied, Incompatible, Invalid, LockLost, NotFound},
    OnExistingData, Result, Store, json,
    replica::{Feed, Follower, LocalTransport, Role, Transport},
};
use lockstead_testkit::{
    conformance::{assert_fails, body},
    named_async,
};

use super::{Cases, assert_converges, follower, has, items, open, pair, put, standing, trouble};

pub const CASES: Cases = named_async![
    a_promotion_demotes_and_drains_the_old_primary,
    a_promotion_ends_a_follower_that_is_still_catching_up,
    only_one_of_two_replicas_can_be_promoted,
    a_new_replica_says_at_once_that_its_source_is_no_primary,
    a_demoted_file_stays_demoted_without_its_log,
    a_returning_primary_is_a_fork_whose_writes_are_kept,
    a_fork_is_found_after_the_journal_has_moved_on,
    copies_of_one_file_that_were_both_written_to_are_a_fork,
    after_a_takeover_tokens_rise_and_old_guards_and_revisions_are_refused,
    a_primary_that_rejoins_beyond_the_journal_is_kept_first,
    a_backup_is_not_changed_by_being_read_and_replaces_nobody,
    a_backup_is_consistent_while_writers_run,
    a_failed_restore_leaves_the_target_untouched,
];

async fn a_promotion_demotes_and_drains_the_old_primary(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let write = async {
        for key in 0_i64.. {
            if let Err(error) = items(&primary).insert(key, json!({})).await {
                assert_fails::<()>(Err(error), Denied, "a demoted primary");
                return key;
            }
        }
        unreachable!()
    };
    let running = follower(&replica, &primary);
    let promoting = follower(&replica, &primary);
    let (acknowledged, followed, promoted) = tokio::join!(write, running.run(), async {
        put(&primary, "second").await;
        promoting.promote().await
    });
    assert_eq!((followed, promoted.unwrap().risk), (Ok(()), None));
    let copied = items(&replica).select(items(&replica).query()).unwrap().count().await.unwrap();
    assert_eq!(copied, acknowledged.unsigned_abs() + 2);
    put(&replica, "third").await;
    assert_converges(&primary, &replica).await;
    assert_fails(promoting.promote().await, Invalid, "the primary already");
}

/// A source whose replica is promoted by force while it fetches.
struct Overtaken {
    source: LocalTransport,
    replica: Store,
}

#[async_trait::async_trait]
impl Transport for Overtaken {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        self.replica.force_promotion().await?;
        self.source.fetch(after, wait).await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.source.snapshot(to).await
    }
}

async fn a_promotion_ends_a_follower_that_is_still_catching_up(folder: &Path) {
    let (primary, during) = pair(folder).await;
    let between = open(folder, "between").await;
    let source =
        Overtaken { source: LocalTransport::new(&primary).unwrap(), replica: during.clone() };
    let overtaken = Follower::new(&during, source).unwrap().rejoin();
    assert_eq!(overtaken.catch_up().await.unwrap().role, Role::Primary);

    let caught_up = follower(&between, &primary);
    caught_up.catch_up().await.unwrap();
    between.force_promotion().await.unwrap();
    for (follower, promoted) in [(overtaken, during), (caught_up, between)] {
        follower.run().await.unwrap();
        put(&promoted, "second").await;
    }
}

async fn only_one_of_two_replicas_can_be_promoted(folder: &Path) {
    let (primary, seed) = pair(folder).await;
    seed.shutdown().await.unwrap();
    fs::copy(folder.join("replica"), folder.join("second")).unwrap();
    let first = open(folder, "replica").await;
    let second = open(folder, "second").await;
    let guard = primary.service("shop").unwrap().lock("l").acquire().await.unwrap();
    follower(&first, &primary).promote().await.unwrap();
    follower(&second, &primary).catch_up().await.unwrap();
    assert!(trouble(&second).await.unwrap().contains("has been demoted"));
    // Its next write to the lock tells the old holder.
    assert!(
        primary.service("shop").unwrap().lock("l").acquire().await.is_err() && !guard.is_held()
    );
    assert_fails(follower(&second, &primary).promote().await, Conflict, "another replica");
    assert_converges(&second, &first).await;
}

async fn a_new_replica_says_at_once_that_its_source_is_no_primary(folder: &Path) {
    for (start, retained) in [("journal", 1 << 20), ("snapshot", 500)] {
        let folder = &folder.join(start);
        fs::create_dir(folder).unwrap();
        let (demoted, successor) = pair(folder).await;
        demoted.journal().unwrap().retain(retained).await.unwrap();
        for key in 0..30 {
            put(&demoted, &key.to_string()).await;
        }
        demoted.backup(folder.join("backup")).await.unwrap();
        follower(&successor, &demoted).promote().await.unwrap();
        assert_eq!(standing(&demoted).await.reaches_back_to > 0, start == "snapshot");

        let backup = open(folder, "backup").await;
        for (source, complaint) in [(demoted, "has been demoted"), (backup, "is a backup")] {
            let new = Store::open("memory:").await.unwrap();
            follower(&new, &source).catch_up().await.unwrap();
            let trouble = trouble(&new).await.unwrap_or_default();
            assert!(trouble.contains(complaint), "from the {start}: {trouble:?}");
        }
    }
}

async fn a_demoted_file_stays_demoted_without_its_log(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    primary.shutdown().await.unwrap();
    let promoting = follower(&replica, &primary);
    promoting.promote().await.unwrap();
    fs::copy(folder.join("primary"), folder.join("moved")).unwrap();
    assert_fails(items(&open(folder, "moved").await).delete("first").await, Denied, "demoted");
}

fn kept(folder: &Path, extension: &str) -> std::path::PathBuf {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut forks = paths.filter(|path| path.to_string_lossy().contains(".fork-"));
    forks.find(|path| path.extension().unwrap() == extension).unwrap()
}

async fn assert_fork_is_kept(folder: &Path, old: &Store, new: &Store, shared: u64) {
    assert_fails(follower(old, new).run().await, Conflict, &format!("after position {shared}:"));
    assert!(trouble(old).await.unwrap().contains("forked") && has(old, "extra").await);
    assert_fails(items(old).delete("extra").await, Denied, "a replica");
    let chained = Store::open("memory:").await.unwrap();
    follower(&chained, old).catch_up().await.unwrap();
    assert!(trouble(&chained).await.unwrap().contains("an unhealthy replica"));
    let listed = fs::read_to_string(kept(folder, "jsonl")).unwrap();
    assert!(listed.contains(r#"{"put":"items","key":"extra""#) && !listed.contains("first"));

    follower(old, new).rejoin().catch_up().await.unwrap();
    assert_converges(old, new).await;
    assert!(!has(old, "extra").await);
    assert!(has(&Store::open(kept(folder, "db").to_str().unwrap()).await.unwrap(), "extra").await);
}

async fn a_returning_primary_is_a_fork_whose_writes_are_kept(folder: &Path) {
    let (old, new) = pair(folder).await;
    put(&old, "extra").await;
    let promotion = new.force_promotion().await.unwrap();
    assert!(promotion.risk.unwrap().contains(&format!("after position {}", promotion.after)));
    put(&new, "newer").await;
    // The new primary must not be talked into following the one that it replaced.
    assert_fails(follower(&new, &old).run().await, Invalid, "has not superseded it");
    assert_eq!(standing(&new).await.role, Role::Primary);
    assert_fork_is_kept(folder, &old, &new, promotion.after).await;
}

async fn a_fork_is_found_after_the_journal_has_moved_on(folder: &Path) {
    let (old, new) = pair(folder).await;
    put(&old, "extra").await;
    let shared = new.force_promotion().await.unwrap().after;
    new.journal().unwrap().retain(500).await.unwrap();
    for key in 0..30 {
        put(&new, &key.to_string()).await;
    }
    assert_fork_is_kept(folder, &old, &new, shared).await;
}

async fn copies_of_one_file_that_were_both_written_to_are_a_fork(folder: &Path) {
    let original = open(folder, "one").await;
    put(&original, "first").await;
    original.shutdown().await.unwrap();
    fs::copy(folder.join("one"), folder.join("two")).unwrap();
    let one = open(folder, "one").await;
    let two = open(folder, "two").await;
    let replica = open(folder, "replica").await;
    let shared = standing(&one).await.position;
    for (store, keys) in [(&one, &["extra", "b", "c"][..]), (&two, &["d", "e", "f", "g"])] {
        for key in keys {
            put(store, key).await;
        }
    }
    follower(&replica, &one).catch_up().await.unwrap();
    assert_fork_is_kept(folder, &replica, &two, shared).await;
}

async fn after_a_takeover_tokens_rise_and_old_guards_and_revisions_are_refused(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    let shop = primary.service("shop").unwrap();
    let held = shop.lock("held").acquire().await.unwrap();
    items(&primary).fenced(&held).upsert("k", json!({})).await.unwrap();
    primary.backup(folder.join("backup")).await.unwrap();
    follower(&replica, &primary).catch_up().await.unwrap();

    let later = shop.lock("later").acquire().await.unwrap();
    let mut lost = Vec::new();
    for _ in 0..10 {
        lost.push(items(&primary).upsert("k", json!({})).await.unwrap());
    }
    replica.force_promotion().await.unwrap();
    primary.restore(folder.join("backup"), OnExistingData::Replace).await.unwrap();

    for store in [open(folder, "primary").await, replica] {
        for (name, guard) in [("held", &held), ("later", &later)] {
            let write = items(&store).fenced(guard).upsert("k", json!({})).await;
            assert_fails(write, LockLost, "refused the fence");
            let next = store.service("shop").unwrap().lock(name).try_acquire().await.unwrap();
            assert!(next.token() > guard.token());
        }
        for _ in 0..20 {
            let revision = items(&store).upsert("k", json!({})).await.unwrap();
            assert!(!lost.contains(&revision));
            assert!(store.journal().unwrap().entry_of(revision).await.unwrap().is_some());
        }
        assert_fails(items(&store).replace("k", json!({}), lost[9]).await, Conflict, "has changed");
    }
}

async fn a_primary_that_rejoins_beyond_the_journal_is_kept_first(folder: &Path) {
    let original = open(folder, "one").await;
    put(&original, "first").await;
    original.journal().unwrap().retain(500).await.unwrap();
    original.shutdown().await.unwrap();
    fs::copy(folder.join("one"), folder.join("two")).unwrap();
    let one = open(folder, "one").await;
    let two = open(folder, "two").await;
    put(&two, "extra").await;
    for key in 0..30 {
        put(&one, &key.to_string()).await;
    }
    follower(&two, &one).rejoin().catch_up().await.unwrap();
    assert!(has(&Store::open(kept(folder, "db").to_str().unwrap()).await.unwrap(), "extra").await);
}

async fn a_backup_is_not_changed_by_being_read_and_replaces_nobody(folder: &Path) {
    let (primary, replica) = pair(folder).await;
    primary.service("shop").unwrap().lock("l").acquire().await.unwrap().release().await.unwrap();
    primary.backup(folder.join("backup")).await.unwrap();
    let backup = open(folder, "backup").await;
    let drill = open(folder, "drill").await;
    follower(&replica, &backup).catch_up().await.unwrap();
    assert_fails(follower(&backup, &primary).catch_up().await, Invalid, "is a backup");
    drill.restore(folder.join("backup"), OnExistingData::Refuse).await.unwrap();
    assert_fails(follower(&primary, &drill).catch_up().await, Invalid, "check which is which");
    put(&primary, "still the primary").await;
}

async fn a_backup_is_consistent_while_writers_run(folder: &Path) {
    let store = open(folder, "store").await;
    let write = async |n: u64| {
        let items = items(&store);
        let batch = store.service("shop").unwrap().batch();
        let both =
            batch.upsert(&items, "a", json!({ "n": n })).upsert(&items, "b", json!({ "n": n }));
        both.commit().await.unwrap();
    };
    write(0).await;
    let back_up = async {
        for round in 0..5 {
            store.backup(folder.join("backup")).await.unwrap();
            let restored = open(folder, &format!("restored-{round}")).await;
            restored.restore(folder.join("backup"), OnExistingData::Refuse).await.unwrap();
            let [a, b] = ["a", "b"].map(async |key| body(&items(&restored), key).await.unwrap());
            assert_eq!(a.await, b.await);
        }
    };
    tokio::select! {
        () = back_up => {}
        () = async { for n in 1.. { write(n).await } } => {}
    }
    assert_fails(store.backup(folder.join("restored-0")).await, Conflict, "is not a backup");
    let backup = open(folder, "backup").await;
    assert_fails(items(&backup).delete("a").await, Denied, "restore it first");
}

async fn a_failed_restore_leaves_the_target_untouched(folder: &Path) {
    let source = open(folder, "source").await;
    let target = open(folder, "target").await;
    items(&source).insert("k", json!({ "text": "MARKER" })).await.unwrap();
    put(&target, "own").await;
    let path = folder.join("backup");
    let broken = folder.join("broken");
    source.backup(&path).await.unwrap();
    assert_fails(target.restore(&path, OnExistingData::Refuse).await, Conflict, "holds data");
    assert_fails(target.restore(&broken, OnExistingData::Replace).await, NotFound, "no store at");

    let whole = fs::read(&path).unwrap();
    let mut rotten = whole.clone();
    rotten[whole.windows(6).position(|bytes| bytes == b"MARKER").unwrap()] = b'D';
    for content in [&rotten[..], &whole[..whole.len() / 2], b"not a store"] {
        fs::write(&broken, content).unwrap();
        assert_fails(
            target.restore(&broken, OnExistingData::Replace).await,
            Incompatible,
            "broken",
        );
        assert!(has(&target, "own").await);
        assert!(open(folder, "new").await.restore(&broken, OnExistingData::Refuse).await.is_err());
        assert!(!folder.join("new").exists());
    }
    target.restore(&path, OnExistingData::Replace).await.unwrap();
    assert!(has(&target, "k").await && !has(&target, "own").await);
}
