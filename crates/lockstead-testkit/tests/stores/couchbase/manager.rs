//! The storage manager on a cluster that is busy, slow or stuck.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use lockstead::{
    Service, Store, json,
    schema::{Readiness, State},
};
use lockstead_testkit::{
    clock::{TestClock, Timeline},
    conformance::rows,
    couchbase_sim::Build,
    named_async,
};

use super::{Cases, Site};

pub(super) const CASES: Cases = named_async![
    a_fleet_keeps_to_one_budget_and_a_restart_changes_nothing,
    a_stuck_or_failed_index_is_made_again,
    an_index_that_always_sticks_is_given_up_and_blocks_nothing_else,
    a_stuck_primary_index_is_healthy_within_45_seconds_by_default,
    a_queued_or_paused_index_is_left_alone,
    a_busy_and_lagging_cluster_answers_the_first_query_after_ready,
];

const INDEXED: &str = "budget = { calls_per_second = 1000, stuck_after = '3s' }
[services.shop.collections]
beers.indexes = [{ name = 'by_abv', fields = ['abv'] }]
pubs = {}";

async fn open(site: &Site, time: &Timeline, manifest: &str) -> Service {
    let clock = Arc::new(TestClock::new(time.clone(), Duration::ZERO));
    let builder = Store::builder().clock(clock).manifest(manifest.parse().unwrap());
    builder.open(&site.0.url()).await.unwrap().service("shop").unwrap()
}

/// Lets four seconds pass after each of the manager's next looks at a build.
async fn pass_looks(site: &Site, time: &Timeline, looks: usize) {
    for _ in 0..looks {
        let before = site.0.calls().count("GET /indexStatus");
        while site.0.calls().count("GET /indexStatus") == before {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        time.advance(Duration::from_secs(4));
    }
}

/// A service whose index is built in each of these ways in turn, and how it ends up.
async fn after_builds(site: &Site, builds: &[Build]) -> (Service, lockstead::Result<()>) {
    site.0.inject(|faults| faults.builds = [("by_abv".into(), builds.to_vec().into())].into());
    let time = Timeline::default();
    let service = open(site, &time, INDEXED).await;
    let outcome = tokio::select! {
        outcome = service.ready() => outcome,
        () = pass_looks(site, &time, 100) => panic!("still {:?}", service.readiness()),
    };
    (service, outcome)
}

async fn a_fleet_keeps_to_one_budget_and_a_restart_changes_nothing(site: &Site) {
    let collection = |n| format!("c{n}.indexes = [{{ name = 'by_a', fields = ['a'] }}]\n");
    let manifest = format!(
        "budget = {{ calls_per_second = 100, builds = 8 }}\n[services.shop.collections]\n{}",
        (0..20).map(collection).collect::<String>()
    );
    // The control namespace comes before any turn, and so outside the shared budget.
    site.service().await.collection("first").unwrap().insert("k", json!({})).await.unwrap();
    site.0.inject(|faults| faults.usual_build = Build::Takes(Duration::from_millis(200)));
    let time = Timeline::default();
    let fleet = join_all((0..30).map(|_| open(site, &time, &manifest))).await;
    // So does connecting, which reads the cluster's map and the bucket's list of collections.
    join_all(fleet.iter().map(Service::locks)).await;

    site.0.forget_calls();
    assert!(join_all(fleet.iter().map(Service::ready)).await.iter().all(Result::is_ok));
    // Each collection has a primary index too.
    let calls = site.0.calls();
    assert!(calls.peak_management_rate <= 100 && calls.peak_builds <= 8, "{calls:?}");
    assert_eq!(calls.count("CREATE INDEX"), 2 * 20, "{calls:?}");

    let restarted = open(site, &time, &manifest).await;
    site.0.forget_calls();
    restarted.ready().await.unwrap();
    let calls = site.0.calls();
    let management: Vec<_> =
        calls.by_kind.iter().filter(|call| !call.0.starts_with("kv")).collect();
    assert_eq!(management, [(&"GET /pools/default/buckets/shop/scopes".to_owned(), &1)]);
}

async fn a_stuck_or_failed_index_is_made_again(site: &Site) {
    let builds = [Build::Stuck(40), Build::Fails("the indexer restarted".into())];
    after_builds(site, &builds).await.1.unwrap();
    assert_eq!(site.0.calls().count("DROP INDEX"), 2);
}

async fn an_index_that_always_sticks_is_given_up_and_blocks_nothing_else(site: &Site) {
    let (service, outcome) = after_builds(site, &vec![Build::Stuck(40); 10]).await;
    assert!(outcome.unwrap_err().to_string().contains("by_abv"));
    assert!((3..=4).contains(&site.0.calls().count("DROP INDEX")), "{:?}", site.0.calls());
    assert!(service.status().await.unwrap().iter().any(|item| item.state == State::Failed));
    service.collection("pubs").unwrap().insert("k", json!({})).await.unwrap();
}

async fn a_stuck_primary_index_is_healthy_within_45_seconds_by_default(site: &Site) {
    site.0.inject(|faults| faults.builds = [("#primary".into(), [Build::Stuck(40)].into())].into());
    let time = Timeline::default();
    let service = open(site, &time, "services.shop.collections.beers = {}").await;
    assert_eq!(service.readiness(), Readiness::Reconciling);
    // Time passes only while the build is stuck: the calls around that take none to speak of.
    let made = async |call| {
        while site.0.calls().count(call) == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    made("BUILD INDEX").await;
    tokio::select! {
        biased;
        () = made("DROP INDEX") => {}
        () = pass_looks(site, &time, 45 / 4 + 1) => panic!("still stuck"),
    }
    service.ready().await.unwrap();
    assert_eq!(site.0.calls().count("DROP INDEX"), 1);
}

async fn a_queued_or_paused_index_is_left_alone(site: &Site) {
    site.0.inject(|faults| {
        faults.builds =
            [("by_abv".into(), [Build::Queued].into()), ("by_ibu".into(), [Build::Paused].into())]
                .into();
    });
    let time = Timeline::default();
    let manifest = format!("{INDEXED}\nales.indexes = [{{ name = 'by_ibu', fields = ['ibu'] }}]");
    let service = open(site, &time, &manifest).await;
    assert_eq!(service.readiness(), Readiness::Reconciling);
    pass_looks(site, &time, 8).await;
    assert_eq!(service.readiness(), Readiness::Reconciling);

    site.0.finish_builds();
    service.ready().await.unwrap();
    assert_eq!(site.0.calls().count("DROP INDEX"), 0);
}

async fn a_busy_and_lagging_cluster_answers_the_first_query_after_ready(site: &Site) {
    let service = open(site, &Timeline::default(), INDEXED).await;
    site.0.inject(|faults| {
        faults.busy_calls = 3;
        faults.warm_up = 2;
        faults.manifest_lag = 2;
        faults.usual_build = Build::Takes(Duration::from_millis(300));
    });
    service.ready().await.unwrap();
    let beers = service.collection("beers").unwrap();
    beers.insert("k", json!({"abv": 5})).await.unwrap();
    assert_eq!(rows(&service, "SELECT abv FROM beers WHERE abv > 4").await, json!([{"abv": 5}]));
    assert_eq!(site.0.calls().count("DROP INDEX"), 0);
}
