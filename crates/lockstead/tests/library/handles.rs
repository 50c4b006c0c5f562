//! Handles and their runtimes, their number, and their settings.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use lockstead::{
    ErrorKind, Result, Store,
    election::{Election, Leader, Seat, Tenure},
    json,
    lock::Owner,
    schema::{CollectionSpec, Readiness},
    workflow::{Graph, Task},
};
use tokio::runtime::{Builder, Runtime};

#[test]
fn a_service_that_is_made_outside_the_runtime_keeps_its_environment_in_use() {
    let runtime = Runtime::new().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.db").display().to_string();
    let open = async |name: &str| {
        Store::builder().environment(name.parse().unwrap()).open(&path).await.unwrap()
    };
    let store = runtime.block_on(async {
        let earlier = open("branch").await;
        earlier
            .service("s")
            .unwrap()
            .collection("c")
            .unwrap()
            .insert("k", json!({}))
            .await
            .unwrap();
        earlier.shutdown().await.unwrap();
        open("branch").await
    });

    let _service = store.service("s").unwrap();
    let is_in_use = async {
        let observer = open("main").await.service("s").unwrap();
        while !observer.environments().await.unwrap()[0].is_in_use {}
    };
    let limit = std::time::Duration::from_secs(30);
    runtime.block_on(async { tokio::time::timeout(limit, is_in_use).await }).unwrap();
}

#[test]
fn a_store_outlives_the_runtimes_of_its_callers_and_not_its_own() {
    let own = Runtime::new().unwrap();
    let store = own.block_on(Store::open("memory:")).unwrap();
    let service = store.service("s").unwrap();
    let guard = Runtime::new().unwrap().block_on(async {
        service.collection("first").unwrap().insert("k", json!({})).await.unwrap();
        service.lock("l").acquire().await.unwrap()
    });
    let caller = Runtime::new().unwrap();
    caller.block_on(service.collection("second").unwrap().ready()).unwrap();

    drop(own);
    let third = service.collection("third").unwrap();
    let graph = Graph::new([Task::new("a", "t")]);
    let failures = caller.block_on(async {
        [
            third.ready().await.err(),
            third.get("k").await.err(),
            service.lock("other").acquire().await.err(),
            service.workflows().submit(&graph).await.err(),
            service.workflows().worker().run().await.err(),
        ]
    });
    for error in failures.map(Option::unwrap) {
        assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
        assert!(error.to_string().contains("runtime"), "{error}");
    }
    assert!(matches!(third.readiness(), Readiness::Failed(_)));
    assert!(!guard.is_held());
    assert!(caller.block_on(service.ready()).is_err());
}

#[tokio::test]
async fn nothing_is_ready_or_goes_on_waiting_after_a_shutdown() {
    let store = Store::open("memory:").await.unwrap();
    let service = store.service("s").unwrap();
    service.ready().await.unwrap();
    let mut events = service.workflows().events().await.unwrap();
    store.shutdown().await.unwrap();
    assert_eq!(service.ready().await.unwrap_err().kind(), ErrorKind::Closed);
    assert!(matches!(service.readiness(), Readiness::Failed(_)));
    assert_eq!(events.next().await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn handles_that_are_in_use_or_declared_survive_any_number_of_others() {
    let store = Store::open("memory:").await.unwrap();
    let guard = store.service("locking").unwrap().lock("l").acquire().await.unwrap();
    let kept = store.service("writing").unwrap().collection("c").unwrap();
    let mut spec = CollectionSpec::new("alias".parse().unwrap());
    spec.source = "c".parse().unwrap();
    store
        .service("declaring")
        .unwrap()
        .declare(spec)
        .await
        .unwrap()
        .insert("k", json!({}))
        .await
        .unwrap();

    for number in 0..3000 {
        store.service(&format!("other{number}")).unwrap();
        store.service("declaring").unwrap().collection(&format!("other{number}")).unwrap();
    }
    store.service("writing").unwrap().batch().insert(&kept, "k", json!({})).commit().await.unwrap();
    let alias = store.service("declaring").unwrap().collection("alias").unwrap();
    assert!(alias.get("k").await.unwrap().is_some());
    store.shutdown().await.unwrap();
    assert!(!guard.is_held());
}

#[tokio::test]
async fn a_service_with_data_in_a_branch_is_kept_until_it_says_that_it_has_left() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.db").display().to_string();
    let store = Store::builder().environment("branch".parse().unwrap()).open(&path).await.unwrap();
    store.service("s").unwrap().collection("c").unwrap().insert("k", json!({})).await.unwrap();
    for number in 0..1100 {
        store.service(&format!("other{number}")).unwrap();
    }
    store.shutdown().await.unwrap();

    let main = Store::open(&path).await.unwrap().service("s").unwrap();
    assert!(!main.environments().await.unwrap()[0].is_in_use);
}

struct NeverWon;

#[lockstead::async_trait]
impl Seat for NeverWon {
    async fn campaign(&self) -> Result<Arc<dyn Tenure>> {
        Err(lockstead::Error::new(ErrorKind::Denied, "it was asked"))
    }

    async fn leader(&self) -> Result<Option<Leader>> {
        Ok(None)
    }

    fn changes(&self) -> BoxStream<'static, ()> {
        futures_util::stream::empty().boxed()
    }
}

#[tokio::test]
async fn a_setting_that_would_have_no_effect_is_an_error() {
    let second = std::time::Duration::from_secs(1);
    for (election, words) in [
        (Election::on(NeverWon).lease(second), "`Election::lease` has no effect"),
        (Election::on(NeverWon).identity("me"), "`Election::identity` has no effect"),
        (Election::on(NeverWon), "it was asked"),
    ] {
        let error = election.run(async |_| ()).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let lock = Store::open("memory:").await.unwrap().service("s").unwrap().lock("l");
    let detached = lock.owner(&Owner::new()).acquire_detached("r", second).await;
    assert_eq!(detached.unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_lock_is_free_although_the_task_that_released_it_keeps_its_thread_busy() {
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("file:{}", folder.path().join("store.db").display());
        let runtime = builder.worker_threads(2).enable_all().build().unwrap();
        let store = runtime.block_on(Store::open(&url)).unwrap();
        let lock = store.service("s").unwrap().lock("l");
        let busy = runtime.spawn(async move {
            for _ in 0..50 {
                lock.acquire().await.unwrap().release().await.unwrap();
            }
            let rival = async move {
                Store::open(&url).await?.service("s")?.lock("l").try_acquire().await.map(drop)
            };
            std::thread::spawn(|| Runtime::new().unwrap().block_on(rival)).join().unwrap()
        });
        assert_eq!(runtime.block_on(busy).unwrap(), Ok(()));
    }
}
