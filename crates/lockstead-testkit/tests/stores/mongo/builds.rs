//! Index builds that hang, on a real MongoDB. A fail point is server-wide, so these have their own.

use std::{sync::Arc, time::Duration};

use bson::{Document, doc};
use futures_util::{TryStreamExt, future::join_all};
use lockstead::{
    Service, Store,
    schema::{Readiness, State},
};
use lockstead_mongodb::MongoBackend;
use lockstead_testkit::{
    clock::{TestClock, Timeline},
    conformance::import,
    faults::{Activity, Call, Fault, Faulty},
    harness::{Suite, block_on},
    mongod::Mongod,
};
use mongodb::Client;

pub fn add(suite: &mut Suite) {
    suite.add(
        "mongodb::builds::a_stuck_build_is_healed_and_a_fleet_keeps_to_its_cap".into(),
        &["mongod"],
        || {
            let mongod = Mongod::replica_set();
            block_on(async {
                let server = Server {
                    client: Client::with_uri_str(mongod.url()).await.unwrap(),
                    url: mongod.url(),
                    time: Timeline::default(),
                };
                a_stuck_build_is_started_again_after_stuck_after(&server).await;
                services_share_the_cap_on_builds(&server).await;
                a_build_that_is_ready_before_its_reply_frees_its_place(&server).await;
            });
        },
    );
}

struct Server {
    client: Client,
    url: String,
    time: Timeline,
}

impl Server {
    /// A service whose collection has documents already, so that its indexes need a real build.
    async fn service(&self, name: &str, manifest: &str) -> Service {
        let builder =
            Store::builder().clock(Arc::new(TestClock::new(self.time.clone(), Duration::ZERO)));
        let undeclared = builder.clone().open(&self.url).await.unwrap();
        import(&undeclared.service(name).unwrap().collection("c").unwrap(), "{}".repeat(100))
            .await
            .unwrap();
        undeclared.shutdown().await.unwrap();
        builder
            .manifest(manifest.replace("SERVICE", name).parse().unwrap())
            .open(&self.url)
            .await
            .unwrap()
            .service(name)
            .unwrap()
    }

    async fn hang(&self, mode: &str) {
        let command = doc! { "configureFailPoint": "hangAfterStartingIndexBuild", "mode": mode };
        self.client.database("admin").run_command(command).await.unwrap();
    }

    /// The ids of the builds under way in a database.
    async fn builds(&self, database: &str) -> Vec<String> {
        let list = self
            .client
            .database(database)
            .run_cursor_command(doc! { "listIndexes": "c", "includeBuildUUIDs": true })
            .await;
        let listed: Vec<Document> = list.unwrap().try_collect().await.unwrap();
        let mut ids: Vec<_> =
            listed.iter().filter_map(|index| Some(index.get("buildUUID")?.to_string())).collect();
        ids.dedup();
        ids
    }

    /// Waits until the ledger shows that the manager has looked again.
    async fn next_look(&self, database: &str) {
        let records = self.client.database(database).collection::<Document>("_lockstead");
        let ledger = async || records.find_one(doc! { "_id": "schema/ledger" }).await.unwrap();
        let before = ledger().await;
        self.time.advance(Duration::from_millis(1));
        while ledger().await == before {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Lets time pass in steps that no lease runs out in.
    async fn pass(&self, database: &str, seconds: u64) {
        for _ in 0..seconds / 4 {
            self.time.advance(Duration::from_secs(4));
            self.next_look(database).await;
        }
    }
}

const TWO_INDEXES: &str = "services.SERVICE.collections.c.indexes = [{ name = 'a', fields = ['a'] }, { name = 'b', fields = ['b'] }]";

async fn a_stuck_build_is_started_again_after_stuck_after(server: &Server) {
    let service =
        server.service("stuck", &format!("budget.stuck_after = '10s'\n{TWO_INDEXES}")).await;
    server.hang("alwaysOn").await;
    assert_eq!(service.readiness(), Readiness::Reconciling);
    while !matches!(service.status().await.unwrap()[1].state, State::Building { progress: Some(_) })
    {
    }
    let first = server.builds("stuck").await;
    server.next_look("stuck").await;
    server.next_look("stuck").await;

    server.pass("stuck", 8).await;
    assert_eq!(server.builds("stuck").await, first);
    assert!(
        service.status().await.unwrap()[1].cause.as_ref().unwrap().contains("no progress for 8s")
    );
    server.pass("stuck", 4).await;
    while [first.clone(), Vec::new()].contains(&server.builds("stuck").await) {}
    // The ledger is written a moment after the new build has started.
    let cause = async || service.status().await.unwrap().swap_remove(1).cause.unwrap_or_default();
    while !cause().await.contains("started again 1 of 3 times") {}

    server.hang("off").await;
    service.ready().await.unwrap();
}

async fn services_share_the_cap_on_builds(server: &Server) {
    let names = ["one", "two", "three"];
    let manifest = format!("budget.builds = 4\n{TWO_INDEXES}");
    let services = join_all(names.map(|name| server.service(name, &manifest))).await;
    server.hang("alwaysOn").await;
    assert!(services.iter().all(|service| service.readiness() == Readiness::Reconciling));
    for name in names.repeat(2) {
        server.next_look(name).await;
    }
    assert_eq!(join_all(names.map(|name| server.builds(name))).await.concat().len(), 2);

    server.hang("off").await;
    assert!(join_all(services.iter().map(Service::ready)).await.iter().all(Result::is_ok));
}

async fn a_build_that_is_ready_before_its_reply_frees_its_place(server: &Server) {
    let manifest = "budget.builds = 1\nservices.SERVICE.collections.c.indexes = [{ name = 'a', fields = ['a'] }]";
    let (_, next) =
        tokio::join!(server.service("early", manifest), server.service("next", manifest));
    let backend = MongoBackend::connect(&server.url).await.unwrap();
    let faults = Faulty::new(Arc::new(backend), Activity::default());
    faults.set(|call| (*call == Call::Apply).then_some(Fault::HangReply));
    let store = Store::builder()
        .clock(Arc::new(TestClock::new(server.time.clone(), Duration::ZERO)))
        .manifest(manifest.replace("SERVICE", "early").parse().unwrap())
        .on(faults);
    store.service("early").unwrap().ready().await.unwrap();

    // Time stands still, so a place that was kept would never be given up.
    let ready = tokio::time::timeout(Duration::from_secs(60), next.ready()).await;
    ready.expect("the finished build still counts").unwrap();
}
