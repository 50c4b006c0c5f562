//! What is particular to the embedded file.

use std::{fs, path::Path, time::Duration};

use futures_util::future::{LocalBoxFuture, join_all};
use lockstead::{
    ErrorKind::{Denied, Incompatible},
    Store, json,
    query::Parameters,
    schema::State,
};
use lockstead_testkit::{
    conformance::{assert_fails, export, import, rows},
    harness::{Suite, block_on},
    named_async,
};
use rusqlite::Connection;

type Cases = &'static [(&'static str, for<'a> fn(&'a Path) -> LocalBoxFuture<'a, ()>)];

const CASES: Cases = named_async![
    a_file_that_is_not_a_store_is_refused_and_left_alone,
    a_newer_format_is_refused_and_left_alone,
    a_newer_lock_record_is_left_alone,
    a_missing_folder_is_named,
    after_a_shutdown_the_file_alone_holds_every_commit,
    commits_that_wait_together_share_a_transaction_and_block_no_task,
    an_interrupted_index_build_is_not_used_and_is_resumed,
    queries_use_the_index_that_fits,
];

pub fn add(suite: &mut Suite) {
    for (name, case) in CASES {
        suite.add(format!("embedded::file::{name}"), &[], || {
            block_on(case(&tempfile::tempdir().unwrap().path().join("store.db")))
        });
    }
}

async fn open(path: &Path) -> lockstead::Result<Store> {
    Store::open(path.to_str().unwrap()).await
}

async fn with_manifest(path: &Path, manifest: &str) -> lockstead::Service {
    let builder = Store::builder().manifest(manifest.parse().unwrap());
    builder.open(path.to_str().unwrap()).await.unwrap().service("s").unwrap()
}

async fn a_file_that_is_not_a_store_is_refused_and_left_alone(path: &Path) {
    Connection::open(path).unwrap().execute_batch("CREATE TABLE theirs (a)").unwrap();
    for content in
        [fs::read(path).unwrap(), b"x".to_vec(), b"{}\n".to_vec(), b"notes\n".repeat(2000)]
    {
        fs::write(path, &content).unwrap();
        assert_fails(open(path).await, Incompatible, "is not a Lockstead store");
        assert_eq!(fs::read(path).unwrap(), content);
    }
    assert_fails(open(path.parent().unwrap()).await, Incompatible, "is not a Lockstead store");
}

async fn a_newer_format_is_refused_and_left_alone(path: &Path) {
    let store = open(path).await.unwrap();
    store.service("s").unwrap().collection("c").unwrap().insert("k", json!({})).await.unwrap();
    store.shutdown().await.unwrap();
    Connection::open(path).unwrap().pragma_update(None, "user_version", 2).unwrap();
    let before = fs::read(path).unwrap();
    assert_fails(
        open(path).await,
        Incompatible,
        "has format 2, and this version of Lockstead reads up to 1; upgrade",
    );
    assert_eq!(fs::read(path).unwrap(), before);
}

async fn a_newer_lock_record_is_left_alone(path: &Path) {
    let store = open(path).await.unwrap();
    drop(store.service("s").unwrap().lock("l").acquire().await.unwrap());
    store.shutdown().await.unwrap();
    let upgrade =
        "UPDATE records SET value = json_set(value, '$.format', 3) WHERE key LIKE 'lock/%'";
    Connection::open(path).unwrap().execute_batch(upgrade).unwrap();

    let service = open(path).await.unwrap().service("s").unwrap();
    assert_eq!(service.sweep_locks().await.unwrap(), 0);
    assert_fails(service.lock("l").acquire().await, Incompatible, "upgrade Lockstead");
}

async fn a_missing_folder_is_named(path: &Path) {
    let service = open(&path.join("store.db")).await.unwrap().service("s").unwrap();
    assert_fails(
        service.collection("c").unwrap().insert("k", json!({})).await,
        Denied,
        "check that its folder exists",
    );
    assert_fails(service.lock("l").acquire().await, Denied, "check that its folder exists");
}

async fn after_a_shutdown_the_file_alone_holds_every_commit(path: &Path) {
    let store = open(path).await.unwrap();
    let copy = path.with_file_name("copy.db");
    let items = |store: &Store| store.service("s").unwrap().collection("c").unwrap();
    items(&store).insert("k", json!({})).await.unwrap();
    // As when connections close at the same moment, none of the store's finds itself the last.
    let straggler = Connection::open(path).unwrap();
    straggler.query_row("SELECT count(*) FROM documents", [], |_| Ok(())).unwrap();
    store.shutdown().await.unwrap();
    fs::copy(path, &copy).unwrap();
    assert!(items(&open(&copy).await.unwrap()).get("k").await.unwrap().is_some());
}

/// In SQLite's log, a frame that ends a transaction has a database size in its header.
fn transactions_in_log(path: &Path) -> usize {
    let log = fs::read(path.with_extension("db-wal")).unwrap();
    log[32..].chunks(24 + 4096).filter(|frame| frame[4..8] != [0; 4]).count()
}

async fn commits_that_wait_together_share_a_transaction_and_block_no_task(path: &Path) {
    let items = open(path).await.unwrap().service("s").unwrap().collection("c").unwrap();
    items.insert("first", json!({})).await.unwrap();
    let before = transactions_in_log(path);
    let rival = Connection::open(path).unwrap();
    rival.execute_batch("BEGIN IMMEDIATE").unwrap();

    let writes = join_all((0..100).map(|key| items.insert(key % 99, json!({}))));
    // This runtime has one thread, so if a write blocked it the rival would never let go.
    let read_and_let_go = async {
        for _ in 0..10 {
            assert!(items.get("first").await.unwrap().is_some());
        }
        rival.execute_batch("ROLLBACK").unwrap();
    };
    let (written, ()) = tokio::join!(writes, read_and_let_go);
    assert_eq!(
        written.iter().filter(|write| write.is_err()).count(),
        1,
        "one refusal spoils no other write"
    );
    assert_eq!(export(&items).await.len(), 100);
    assert!(transactions_in_log(path) - before <= 2);
}

async fn an_interrupted_index_build_is_not_used_and_is_resumed(path: &Path) {
    let service =
        with_manifest(path, "services.s.collections.c.indexes = [{ name = 'n', fields = ['n'] }]")
            .await;
    import(&service.collection("c").unwrap(), r#"{"_id": "a", "n": 1} {"_id": "b", "n": 1}"#)
        .await
        .unwrap();
    let rewind = "DELETE FROM entries WHERE document = 2; UPDATE indexes SET built_through = (SELECT key FROM documents WHERE id = 1)";
    Connection::open(path).unwrap().execute_batch(rewind).unwrap();

    let State::Building { progress: Some(progress) } = service.plan().await.unwrap()[1].state
    else {
        panic!("not building")
    };
    assert_eq!((progress.done, progress.total), (1, 2));
    for is_ready in [false, true] {
        let statement = "SELECT COUNT(*) AS n FROM c WHERE n = 1";
        assert_eq!(
            service
                .query(statement, &Parameters::new())
                .unwrap()
                .explain()
                .await
                .unwrap()
                .index
                .is_some(),
            is_ready
        );
        assert_eq!(rows(&service, statement).await, json!([{"n": 2}]));
        service.apply(Duration::from_secs(60), |_| {}).await.unwrap();
    }
}

async fn queries_use_the_index_that_fits(path: &Path) {
    let manifest = "services.s.collections.c.indexes = [{ name = 'ab', fields = ['a', 'b'] }, { name = 'tags', fields = ['tags[]'] }]";
    let service = with_manifest(path, manifest).await;
    service.apply(Duration::from_secs(60), |_| {}).await.unwrap();
    for (clauses, index, filters, sorts) in [
        ("WHERE a = 1 AND b > 2 ORDER BY b DESC", Some("ab (a, b)"), false, false),
        ("WHERE a IN [1, 2] AND c = 3 ORDER BY a, b", Some("ab (a, b)"), true, false),
        ("WHERE a = 1 ORDER BY b, c", Some("ab (a, b)"), false, true),
        ("WHERE a LIKE 'x%'", Some("ab (a, b)"), true, false),
        ("WHERE ANY t IN tags SATISFIES t = 'x' END", Some("tags (tags[])"), false, false),
        ("WHERE b = 1", None, true, false),
        ("WHERE META().id = 'k' AND a > 1", None, true, false),
    ] {
        let plan = service
            .query(&format!("SELECT * FROM c {clauses}"), &Parameters::new())
            .unwrap()
            .explain()
            .await
            .unwrap();
        let found =
            (plan.index.as_deref(), plan.evaluator_filter.is_some(), plan.evaluator_sort.is_some());
        assert_eq!(found, (index, filters, sorts), "{clauses}");
    }
}
