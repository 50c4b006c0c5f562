//! The embedded file and what happens to it on disk: deletion, growth and permissions.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, future::LocalBoxFuture};
use lockstead::{
    Collection,
    ErrorKind::{Closed, Invalid},
    OnExistingData, Store, json,
    replica::{FileTransport, Follower},
    workflow::{Attempt, Failure, Graph, Task},
};
use lockstead_core::{Namespace, seam::Register};
use lockstead_sqlite::SqliteBackend;
use lockstead_testkit::{
    conformance::{assert_fails, export, import},
    harness::{Suite, block_on},
    named_async,
};
use rusqlite::Connection;

type Cases = &'static [(&'static str, for<'a> fn(&'a Path) -> LocalBoxFuture<'a, ()>)];

const CASES: Cases = named_async![
    a_deleted_file_ends_every_guard_before_a_new_store_grants,
    a_deleted_log_loses_no_acknowledged_commit,
    a_file_that_is_moved_over_the_store_is_not_damaged,
    a_paused_scan_keeps_its_snapshot_and_lets_the_log_start_over,
    overlapping_scans_let_the_log_start_over,
    a_dropped_collections_space_goes_back_on_old_files_and_replicas_too,
    new_files_are_private_and_copies_no_more_open_than_their_source,
    a_misspelt_main_opens_only_if_it_has_data,
];

pub fn add(suite: &mut Suite) {
    for (name, case) in CASES {
        suite.add(format!("embedded::disk::{name}"), &[], || {
            block_on(case(&tempfile::tempdir().unwrap().path().join("store.db")))
        });
    }
}

async fn open(path: &Path) -> (Store, Collection) {
    let store = Store::open(path.to_str().unwrap()).await.unwrap();
    let items = store.service("s").unwrap().collection("items").unwrap();
    (store, items)
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    format!("{}{suffix}", path.display()).into()
}

fn size(path: &Path) -> u64 {
    fs::metadata(path).unwrap().len()
}

fn assert_sound(path: &Path) {
    let check = |row: &rusqlite::Row<'_>| row.get::<_, String>(0);
    let connection = Connection::open(path).unwrap();
    assert_eq!(connection.query_row("PRAGMA integrity_check", [], check).unwrap(), "ok");
}

/// This many documents of a kilobyte each.
async fn fill(collection: &Collection, count: usize) {
    let pad = "x".repeat(1000);
    let lines: String = (0..count).map(|n| format!(r#"{{"_id": {n}, "pad": "{pad}"}}"#)).collect();
    import(collection, lines).await.unwrap();
}

async fn a_deleted_file_ends_every_guard_before_a_new_store_grants(path: &Path) {
    let (store, items) = open(path).await;
    let service = store.service("s").unwrap();
    let guard = service.lock("l").acquire().await.unwrap();
    service.workflows().submit(&Graph::new([Task::new("a", "t")])).await.unwrap();
    let (started, mut attempts) = tokio::sync::mpsc::channel(1);
    let worker = service.workflows().worker().handle("t", 1, move |attempt: Attempt, (): ()| {
        started.try_send(attempt).unwrap();
        std::future::pending::<Result<(), Failure>>()
    });
    let worker = tokio::spawn(worker.run());
    let attempt = attempts.recv().await.unwrap();
    let events = service.workflows().events().await.unwrap();

    for suffix in ["", "-wal", "-shm"] {
        fs::remove_file(beside(path, suffix)).unwrap();
    }
    let has_stopped = AtomicBool::new(false);
    let newcomer = async {
        let (second, _) = open(path).await;
        let _granted = second.service("s").unwrap().lock("l").acquire().await.unwrap();
        assert!(has_stopped.load(SeqCst), "the old process is still at work");
    };
    let old_process = async {
        tokio::join!(guard.lost(), attempt.lost());
        assert_fails(worker.await.unwrap(), Closed, "store.db was deleted");
        assert_fails(items.upsert("k", json!({})).await, Closed, "store.db was deleted");
        assert_fails(items.get("k").await, Closed, "restart it");
        assert_fails(events.try_for_each(async |_| Ok(())).await, Closed, "store.db was deleted");
        has_stopped.store(true, SeqCst);
        let _ = store.shutdown().await;
    };
    tokio::join!(newcomer, old_process);
}

async fn a_deleted_log_loses_no_acknowledged_commit(path: &Path) {
    for (round, suffix) in ["-wal", "-shm"].into_iter().enumerate() {
        let (first, items) = open(path).await;
        items.insert(format!("before {round}"), json!({})).await.unwrap();
        fs::remove_file(beside(path, suffix)).unwrap();
        assert_fails(items.insert("refused", json!({})).await, Closed, suffix);

        let ((second, items), closed) = tokio::join!(open(path), first.shutdown());
        closed.unwrap();
        items.insert(format!("after {round}"), json!({})).await.unwrap();
        assert_eq!(export(&items).await.len(), 2 * (round + 1));
        second.shutdown().await.unwrap();
    }
    assert_sound(path);
}

async fn a_file_that_is_moved_over_the_store_is_not_damaged(path: &Path) {
    let restored = beside(path, ".restored");
    let (other, items) = open(&restored).await;
    fill(&items, 50).await;
    other.shutdown().await.unwrap();
    let whole = fs::read(&restored).unwrap();

    for is_opened_meanwhile in [false, true] {
        let (store, items) = open(path).await;
        items.upsert("old", json!({})).await.unwrap();
        fs::write(&restored, &whole).unwrap();
        fs::rename(&restored, path).unwrap();
        let newcomer = async {
            if is_opened_meanwhile {
                let (newcomer, items) = open(path).await;
                assert_eq!(export(&items).await.len(), 50);
                newcomer.shutdown().await.unwrap();
            }
        };
        let old_process = async {
            if is_opened_meanwhile {
                assert_fails(store.journal().unwrap().check_open().await, Closed, "was replaced");
            }
            store.shutdown().await.unwrap();
        };
        tokio::join!(newcomer, old_process);
        assert!(fs::read(path).unwrap() == whole && !beside(path, "-wal").exists());
    }
}

/// Writes a megabyte, and returns the size of the log.
async fn write_a_megabyte(path: &Path, items: &Collection) -> u64 {
    items
        .upsert("large", json!({ "pad": rand::random::<u64>().to_string().repeat(25_000) }))
        .await
        .unwrap();
    size(&beside(path, "-wal"))
}

/// Writes 100 MB. The monitor runs by the real clock, so a long log is given its time.
async fn assert_log_stays_short(path: &Path, items: &Collection, mut meanwhile: impl AsyncFnMut()) {
    for _ in 0..100 {
        write_a_megabyte(path, items).await;
        meanwhile().await;
        while size(&beside(path, "-wal")) > 32 << 20 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

async fn a_paused_scan_keeps_its_snapshot_and_lets_the_log_start_over(path: &Path) {
    let (_store, items) = open(path).await;
    let (_exporter, exported) = open(path).await;
    fill(&items, 3000).await;
    let before = export(&items).await;
    let mut paused = exported.export().await.unwrap();
    let first = paused.try_next().await.unwrap();
    assert!(items.delete(2999).await.unwrap());

    assert_log_stays_short(path, &items, async || {}).await;
    let lines: Vec<_> =
        first.into_iter().chain(paused.try_collect::<Vec<_>>().await.unwrap()).collect();
    assert!(lines == before);
}

async fn overlapping_scans_let_the_log_start_over(path: &Path) {
    let (store, items) = open(path).await;
    let scanned = store.service("s").unwrap().collection("scanned").unwrap();
    fill(&scanned, 600).await;
    let mut open_scan = scanned.export().await.unwrap();
    let hand_over = async || {
        let earlier = std::mem::replace(&mut open_scan, scanned.export().await.unwrap());
        assert_eq!(earlier.map(Result::unwrap).count().await, 600);
    };
    assert_log_stays_short(path, &items, hand_over).await;
}

async fn a_dropped_collections_space_goes_back_on_old_files_and_replicas_too(path: &Path) {
    let old = beside(path, ".old");
    fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1/store.db"), &old)
        .unwrap();
    for path in [path, &old] {
        let (store, items) = open(path).await;
        let replica_path = beside(path, ".replica");
        let (replica, _) = open(&replica_path).await;
        let follower = Follower::new(&replica, FileTransport::new(path).unwrap()).unwrap();
        fill(&items, 8000).await;
        follower.catch_up().await.unwrap();
        for one in [&store, &replica] {
            one.journal().unwrap().fold_log().await;
        }
        let before = [path, &replica_path].map(size);

        let service = store.service("s").unwrap();
        assert_eq!(service.prune(&service.plan().await.unwrap()).await.unwrap().len(), 1);
        follower.catch_up().await.unwrap();
        follower.close().await;
        for (one, path, before) in [(store, path, before[0]), (replica, &replica_path, before[1])] {
            one.shutdown().await.unwrap();
            assert!(
                size(path) + 8_000_000 < before,
                "{}: {} of {before}",
                path.display(),
                size(path)
            );
            assert_sound(path);
        }
    }
}

async fn new_files_are_private_and_copies_no_more_open_than_their_source(path: &Path) {
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let chmod =
        |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    let (store, items) = open(path).await;
    fill(&items, 1).await;
    assert_eq!(["", "-wal", "-shm"].map(|suffix| mode(&beside(path, suffix))), [0o600; 3]);

    let backup = beside(path, ".backup");
    chmod(path, 0o644);
    store.backup(&backup).await.unwrap();
    assert_eq!(mode(&backup), 0o640);
    chmod(path, 0o640);
    for kind in ["replica", "restored", "copy"] {
        let target_path = beside(path, kind);
        fs::write(&target_path, "").unwrap();
        chmod(&target_path, 0o666);
        let (target, _) = open(&target_path).await;
        match kind {
            "replica" => {
                let follower = Follower::new(&target, FileTransport::new(path).unwrap()).unwrap();
                follower.catch_up().await.unwrap();
            }
            "restored" => drop(target.restore(&backup, OnExistingData::Refuse).await.unwrap()),
            _ => {
                let source = store.service("s").unwrap();
                let target = target.service("s").unwrap();
                source.copy_to(&target, OnExistingData::Refuse, |_| {}).await.unwrap();
            }
        }
        let modes = ["", "-wal", "-shm"].map(|suffix| mode(&beside(&target_path, suffix)));
        assert_eq!(modes, [0o640; 3], "{kind}");
    }
}

async fn a_misspelt_main_opens_only_if_it_has_data(path: &Path) {
    let open = async |name: &str| {
        Store::builder().environment(name.parse().unwrap()).open(path.to_str().unwrap()).await
    };
    for name in ["Main", "MAIN", "main "] {
        assert_fails(open(name).await, Invalid, "beside `main`");
    }
    let namespace =
        Namespace { service: "s".parse().unwrap(), environment: "Main".parse().unwrap() };
    let write = lockstead_core::seam::RecordWrite {
        or_within: None,
        key: "k".into(),
        expect: None,
        value: "{}".into(),
        durability: lockstead_core::seam::Durability::Durable,
        notify: Vec::new(),
    };
    let _ = SqliteBackend::open(path).await.unwrap().put_record(&namespace, write).await.unwrap();
    assert_eq!(open("Main").await.unwrap().services().await.unwrap().len(), 1);
}
