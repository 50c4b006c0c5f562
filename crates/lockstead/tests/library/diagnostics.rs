//! What errors and logs tell their reader.

use std::error::Error as _;

use lockstead::{
    OnExistingData, Remedy, Store, json,
    workflow::{Attempt, Graph, Task},
};

#[tokio::test]
async fn an_error_has_its_cause_and_leaves_the_flag_to_the_command() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open("memory:").await.unwrap();
    store.service("s").unwrap().collection("c").unwrap().insert("k", json!({})).await.unwrap();
    let error = store.backup(folder.path().join("no/such/folder")).await.unwrap_err();
    let cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound), "{error}");

    let backup = folder.path().join("backup");
    store.backup(&backup).await.unwrap();
    let error = store.restore(&backup, OnExistingData::Refuse).await.unwrap_err();
    assert_eq!(error.remedy(), Some(Remedy::Replace));
    assert!(!error.to_string().contains("--"), "{error}");
}

#[tokio::test]
async fn grants_losses_and_task_endings_are_logged_within_their_calls() {
    let log = tempfile::NamedTempFile::new().unwrap();
    // For the whole process: a thread's own would miss what another test's thread reaches first.
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    subscriber.with_writer(log.reopen().unwrap()).init();

    let service = Store::open("memory:").await.unwrap().service("s").unwrap();
    let guard = service.lock("logged").acquire().await.unwrap();
    service.lock("logged").revoke(None).await.unwrap();
    guard.lost().await;
    guard.release().await.unwrap_err();
    let workflows = service.workflows();
    tokio::spawn(workflows.worker().handle("t", 1, async |_: Attempt, (): ()| Ok(())).run());
    let run = workflows.submit_as("r", &Graph::new([Task::new("a", "t")])).await.unwrap();
    run.wait().await.unwrap();

    let text = std::fs::read_to_string(&log).unwrap();
    for words in [
        [r#"acquire{namespace=s lock="lock/named/logged"}"#, "a lock was granted"],
        [r#"release{namespace=s lock="lock/named/logged"}"#, "a lock was lost"],
        ["a task's attempt has ended", r#"run="r" task="a""#],
    ] {
        let is_it = |line: &str| words.iter().all(|word| line.contains(word));
        assert!(text.lines().any(is_it), "{words:?} in {text}");
    }
}
