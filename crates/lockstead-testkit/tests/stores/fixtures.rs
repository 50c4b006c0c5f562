//! What each released version stored still opens, whole. `fixtures/fill.sh` says what that is.

use std::{fs, path::PathBuf, time::Duration};

use lockstead::{
    ErrorKind::{Denied, Duplicate, LockLost},
    OnExistingData, Service, Store, Value, json,
    lock::Fence,
    query::{Parameters, field},
    workflow::{ClaimOptions, RunFilter, RunState},
};
use lockstead_testkit::{
    conformance::{assert_fails, body, export, rows},
    couchbase_sim::Simulator,
    harness::{Suite, block_on},
    mongod::Mongod,
    world::UniqueIndexes::{self, Enforced, Refused},
};

const FORMATS: [&str; 1] = ["format-1"];

pub fn add(suite: &mut Suite) {
    for format in FORMATS {
        let fixtures = Fixtures(format);
        suite.add(format!("embedded::{format}::the_file_opens_whole"), &[], move || {
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("store.db");
            fs::copy(fixtures.path("store.db"), &file).unwrap();
            block_on(opens_whole(file.to_str().unwrap(), Enforced, fixtures.fence("embedded")));
        });
        suite.add(format!("embedded::{format}::the_backup_restores_whole"), &[], move || {
            block_on(restores_whole(fixtures));
        });
        suite.add(format!("mongodb::{format}::the_records_open_whole"), &["mongod"], move || {
            let mongod = Mongod::replica_set();
            mongod.restore(fixtures.json("mongodb.json"));
            block_on(opens_whole(&mongod.url(), Enforced, fixtures.fence("mongodb")));
        });
        suite.add(format!("couchbase::{format}::the_records_open_whole"), &[], move || {
            let simulator = Simulator::start();
            block_on(simulator.restore(fixtures.json("couchbase.json")));
            block_on(opens_whole(&simulator.url(), Refused, fixtures.fence("couchbase")));
        });
    }
}

/// The folder of one format's fixtures.
#[derive(Clone, Copy)]
struct Fixtures(&'static str);

impl Fixtures {
    fn path(self, name: &str) -> PathBuf {
        [env!("CARGO_MANIFEST_DIR"), "fixtures", self.0, name].iter().collect()
    }

    fn json(self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    fn fence(self, store: &str) -> Fence {
        self.json("fences.json")[store].as_str().unwrap().parse().unwrap()
    }
}

async fn opens_whole(url: &str, unique_indexes: UniqueIndexes, fence: Fence) {
    let service = has_everything_but_grants(url, unique_indexes).await;
    let holders = service.lock("menu").status().await.unwrap().holders;
    assert_eq!(Vec::from_iter(holders.iter().map(|holder| holder.token)), [Some(fence.token())]);
    let tabs = service.collection("tabs").unwrap();
    tabs.fenced(&fence).upsert("ada", json!({ "owes": 4 })).await.unwrap();
    passes_the_lock_on(&service, &fence).await;
}

async fn restores_whole(fixtures: Fixtures) {
    let folder = tempfile::tempdir().unwrap();
    let backup = folder.path().join("backup.db");
    fs::copy(fixtures.path("backup.db"), &backup).unwrap();
    let file = folder.path().join("restored.db");
    let store = Store::open(file.to_str().unwrap()).await.unwrap();
    store.restore(&backup, OnExistingData::Refuse).await.unwrap();
    store.shutdown().await.unwrap();

    let service = has_everything_but_grants(file.to_str().unwrap(), Enforced).await;
    assert!(service.locks().await.unwrap().is_empty());
    passes_the_lock_on(&service, &fixtures.fence("embedded")).await;
}

async fn passes_the_lock_on(service: &Service, fence: &Fence) {
    let guard = service.lock("menu").acquire().await.unwrap();
    assert!(guard.token() > fence.token());
    let tabs = service.collection("tabs").unwrap();
    assert_fails(tabs.fenced(fence).upsert("ada", json!({})).await, LockLost, "refused the fence");
}

async fn has_everything_but_grants(url: &str, unique_indexes: UniqueIndexes) -> Service {
    let service = Store::open(url).await.unwrap().service("pub").unwrap();
    has_the_documents_and_indexes(&service, unique_indexes).await;
    has_the_runs(&service).await;

    let view = service.public_view();
    let public = view.get("beers", "noon").await.unwrap().unwrap();
    assert_eq!(public.body.as_str(), r#"{"name":"Noon"}"#);
    let internal = view.query("SELECT stock FROM beers", &Parameters::new()).await;
    assert_fails(internal, Denied, "not a public field");

    let [environment] = &service.environments().await.unwrap()[..] else { panic!("not one") };
    assert_eq!(environment.name.as_str(), "feature/x");
    let branch = Store::builder().environment(environment.name.clone()).open(url).await.unwrap();
    let beers = branch.service("pub").unwrap().collection("beers").unwrap();
    assert_eq!(export(&beers).await, [r#"{"_id":"trial","name":"Trial"}"#]);
    service
}

async fn has_the_documents_and_indexes(service: &Service, unique_indexes: UniqueIndexes) {
    let beers = service.collection("beers").unwrap();
    assert_eq!(
        export(&beers).await,
        [
            r#"{"_id":"night","name":"Night","style":"Porter","abv":7.5,"tags":["dark","strong"]}"#,
            r#"{"_id":"noon","name":"Noon","style":"Lager","stock":9007199254740993}"#,
            r#"{"_id":{"$oid":"0123456789abcdef01234567"},"name":"Dusk","brewed":{"$date":"2026-05-01T12:00:00Z"}}"#,
        ]
    );
    let stored = service.status().await.unwrap();
    let stored: Vec<_> = stored.iter().map(|item| item.resource.to_string()).collect();
    for index in ["index by_style (style, abv)", "index by_tag (tags", "index by_name (name)"] {
        assert!(stored.iter().any(|item| item.starts_with(index)), "{stored:?}");
    }
    assert_eq!(beers.find(field("style").eq("Porter")).unwrap().count().await.unwrap(), 1);
    let dark = "SELECT name FROM beers WHERE ANY t IN tags SATISFIES t = 'dark' END";
    assert_eq!(rows(service, dark).await, json!([{ "name": "Night" }]));
    if unique_indexes == Enforced {
        assert_fails(beers.insert("twin", json!({ "name": "Noon" })).await, Duplicate, "by_name");
    }

    let tabs = service.collection("tabs").unwrap();
    assert_eq!(body(&tabs, "ada").await, Some(json!({ "owes": 3 })));
    // Only a collection that is marked as lockable allows this.
    tabs.get_and_lock("ada").await.unwrap().unwrap().release().await.unwrap();
}

async fn has_the_runs(service: &Service) {
    let workflows = service.workflows();
    let brewed = json!(format!("{:0200}", 7));
    let ended = workflows.run("ended");
    assert_eq!(ended.status().await.unwrap().state, RunState::Succeeded);
    assert_eq!(ended.result("serve").await.unwrap().as_ref(), Some(&brewed));

    let live = workflows.run("live");
    assert_eq!(live.status().await.unwrap().state, RunState::Running);
    let claimant =
        ClaimOptions { kind: "pour".into(), name: "test".into(), lease: Duration::from_secs(60) };
    let attempt = workflows.claim(&claimant, Duration::MAX).await.unwrap().unwrap();
    assert_eq!(attempt.results["brew"], brewed);
    workflows.complete(attempt.fence(), Ok(json!("poured"))).await.unwrap();
    assert_eq!(live.wait().await.unwrap().state, RunState::Succeeded);
    let succeeded = RunFilter { state: Some(RunState::Succeeded), ..RunFilter::default() };
    let listed = workflows.page(&succeeded, 10, None).await.unwrap().runs;
    assert_eq!(Vec::from_iter(listed.iter().map(|run| &*run.id)), ["live", "ended"]);
}
