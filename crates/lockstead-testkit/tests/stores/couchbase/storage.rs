//! Connecting, and creating storage on a cluster that is slow, busy or full.

use std::time::Duration;

use lockstead::{
    ErrorKind::{Denied, Invalid, NotFound, Unavailable},
    Store, json,
    query::Parameters,
    schema::{BuildProgress, CollectionSpec, State},
};
use lockstead_core::seam::{Admin, IndexState, NamespaceState, Password, Step, UserState};
use lockstead_testkit::{
    conformance::{assert_fails, body, rows},
    couchbase_sim::{Build, Version},
    named_async,
};

use super::{Cases, Site, apply, shop};

pub const CASES: Cases = named_async![
    a_wrong_password_is_named_and_not_repeated,
    tls_works_only_with_the_right_authority,
    a_collection_that_is_dropped_under_a_client_is_named,
    indexes_are_created_deferred_and_built_once,
    each_declared_kind_of_index_answers_its_queries_alone,
    a_spring_index_is_adopted,
    every_state_of_a_build_is_told_apart,
    a_build_behind_another_is_waited_for,
    warm_up_late_manifests_and_a_busy_api_are_ridden_out,
    a_saturated_api_is_a_reason_to_wait,
    what_cannot_be_done_or_held_is_refused_before_anything_is_created,
    a_bucket_whose_writes_cannot_be_durable_is_explained,
    records_do_not_expire_with_their_bucket,
    dropping_main_spares_other_environments,
    community_edition_has_transactions_and_a_user_for_the_bucket,
    a_reply_to_create_index_is_believed_only_if_the_list_agrees,
    a_bucket_without_its_default_collection_is_refused,
    an_existing_scope_of_a_bucket_with_any_name_works_in_place,
    typed_indexes_are_drafted_as_they_were_declared,
];

const TWO: &str =
    "collections.items.indexes = [{ name = 'a', fields = ['a'] }, { name = 'b', fields = ['b'] }]";

async fn a_wrong_password_is_named_and_not_repeated(site: &Site) {
    let error = Store::open(&site.0.url_as("Administrator:hunter2")).await.err().unwrap();
    assert!(!error.to_string().contains("hunter2"));
    assert_fails(Err::<(), _>(error), Denied, "the login was refused");
}

async fn tls_works_only_with_the_right_authority(site: &Site) {
    let url = site.0.secure_url();
    let items =
        Store::open(&url).await.unwrap().service("shop").unwrap().collection("items").unwrap();
    items.insert("k", json!({})).await.unwrap();
    assert_eq!(body(&items, "k").await, Some(json!({})));
    assert_fails(Store::open(url.split_once("&ca=").unwrap().0).await, Unavailable, "certificate");
}

async fn a_collection_that_is_dropped_under_a_client_is_named(site: &Site) {
    for (name, path) in [
        ("items", "/pools/default/buckets/shop/scopes/_default/collections/items"),
        ("others", "/pools/default/buckets/shop"),
    ] {
        let service = site.service().await;
        let items = service.collection(name).unwrap();
        items.upsert("k", json!({})).await.unwrap();
        assert_eq!(site.manage("DELETE", path, "").await.0, 200);
        assert_eq!(body(&items, "k").await, None);
        assert_eq!(rows(&service, &format!("SELECT a FROM {name}")).await, json!([]));
        assert_fails(
            items.upsert("k", json!({})).await,
            NotFound,
            &format!("no collection `shop`.`_default`.`{name}`"),
        );
    }
}

async fn indexes_are_created_deferred_and_built_once(site: &Site) {
    let service = site.declaring(&format!("ram_mb = 300\n{TWO}")).await;
    apply(&service).await.unwrap();
    apply(&service).await.unwrap();
    let calls = site.0.calls();
    // The two declared, the primary, and the one on records.
    assert_eq!(
        (calls.count("CREATE INDEX"), calls.count("BUILD INDEX"), calls.peak_builds),
        (4, 1, 3)
    );
    let (_, bucket) = site.manage("GET", "/pools/default/buckets/shop", "").await;
    assert_eq!(
        (&bucket["quota"]["rawRAM"], &bucket["replicaNumber"]),
        (&json!(300 << 20), &json!(0))
    );
}

const KINDS: &str = "[services.shop.collections.items]
indexes = [
  { name = 'compound', fields = ['value', 'o.order'] },
  { name = 'array', fields = ['tags[]'] },
  { name = 'inner', fields = ['kids[].x'] },
]
[services.shop.collections.beers]
source = 'items'
type = { field = '_class', value = 'Beer', aliases = ['b\"`'] }
indexes = [{ name = 'partial', fields = ['name'] }]";

async fn each_declared_kind_of_index_answers_its_queries_alone(site: &Site) {
    let service = site.declaring(KINDS).await;
    apply(&service).await.unwrap();
    let document =
        json!({"value": 1, "o": {"order": 2}, "tags": ["t"], "kids": [{"x": 3}], "name": "n"});
    service.collection("beers").unwrap().insert("k", document).await.unwrap();
    site.0.inject(|faults| faults.version = Version::V7_2);
    site.query("DROP INDEX `#primary` ON `shop`.`_default`.`items`").await;
    for (from, index) in [
        ("items WHERE `value` IN [1, 2] AND o.`order` > 1", "compound (value, o.order)"),
        ("items WHERE ARRAY_CONTAINS(tags, 't')", "array (tags[])"),
        ("items WHERE ANY kid IN kids SATISFIES kid.x < 4 END", "inner (kids[].x)"),
        ("beers WHERE name LIKE 'n%'", "partial (_class, name) among Beer, b\"`"),
    ] {
        let selection =
            service.query(&format!("SELECT name FROM {from}"), &Parameters::new()).unwrap();
        assert_eq!(selection.all().await.unwrap(), [json!({"name": "n"})]);
        assert_eq!(selection.explain().await.unwrap().index.as_deref(), Some(index));
    }
    let unindexed = service.query("SELECT name FROM items", &Parameters::new()).unwrap();
    assert_fails(unindexed.all().await, NotFound, "`lockstead apply` builds its primary index");
}

async fn a_spring_index_is_adopted(site: &Site) {
    site.create_bucket("replicaNumber=0").await;
    site.query(
        r#"CREATE INDEX `theirs` ON `shop`.`_default`.`_default` (`name`) WHERE `_class` = "Beer""#,
    )
    .await;
    let beers = "collections.beers = { source = '_default', type = { field = '_class', value = 'Beer' }, indexes = [{ name = 'ours', fields = ['name'] }] }";
    let plan = site.declaring(beers).await.plan().await.unwrap();
    let index = plan.last().unwrap();
    assert_eq!(
        (&*index.resource.to_string(), index.state),
        ("index theirs (_class, name) among Beer", State::Ready)
    );
}

async fn every_state_of_a_build_is_told_apart(site: &Site) {
    let backend = site.backend().await;
    let items = || "items".parse().unwrap();
    let take = async |step| backend.apply(&shop(), &step).await.unwrap();
    let state = async |name: &str| {
        let indexes = backend
            .observe(&shop(), None)
            .await
            .unwrap()
            .collections
            .remove(&items())
            .unwrap()
            .indexes;
        indexes.into_iter().find(|index| index.name == name).map(|index| index.state)
    };
    take(Step::CreateNamespace(Default::default())).await;
    take(Step::CreateCollection(items())).await;
    let percent = |done| IndexState::Building(Some(BuildProgress { done, total: 100 }));
    for (build, expected) in [
        (Build::Takes(Duration::from_secs(86_400)), percent(0)),
        (Build::Stuck(40), percent(40)),
        (Build::Paused, IndexState::Waiting),
        (Build::Queued, IndexState::Waiting),
        (Build::Errs("no disk".into()), IndexState::Erring("no disk".into(), None)),
        (Build::Fails("disk full".into()), IndexState::Failed("disk full".into())),
    ] {
        site.0.inject(|faults| faults.builds = [("i".into(), [build.clone()].into())].into());
        take(Step::CreateIndex(
            items(),
            CollectionSpec::new(items()).index("i", &["a"]).unwrap().indexes.remove(0),
        ))
        .await;
        let defined =
            if build == Build::Queued { IndexState::Waiting } else { IndexState::Unbuilt(None) };
        assert_eq!(state("i").await, Some(defined));
        take(Step::BuildIndexes(items(), vec!["i".into()])).await;
        assert_eq!(state("i").await, Some(expected));
        take(Step::DropIndex(items(), "i".into())).await;
        assert_eq!(state("i").await, None);
    }
}

async fn a_build_behind_another_is_waited_for(site: &Site) {
    apply(&site.declaring("collections.items = {}").await).await.unwrap();
    site.0.inject(|faults| faults.builds = [("theirs".into(), [Build::Stuck(10)].into())].into());
    site.query("CREATE INDEX `theirs` ON `shop`.`_default`.`items` (`z`)").await;
    let service = site.declaring(TWO).await;
    let backend = site.backend().await;
    let finish_theirs = async {
        let items = ["items".parse().unwrap()];
        let states = async || {
            backend
                .observe(&shop(), Some(&items))
                .await
                .unwrap()
                .collections
                .remove(&items[0])
                .unwrap()
                .indexes
        };
        while states().await.iter().filter(|index| index.state == IndexState::Waiting).count() < 2 {
        }
        site.0.finish_builds();
    };
    tokio::join!(apply(&service), finish_theirs).0.unwrap();
    assert_eq!((site.0.calls().count("BUILD INDEX"), site.0.calls().count("DROP INDEX")), (2, 0));
}

async fn warm_up_late_manifests_and_a_busy_api_are_ridden_out(site: &Site) {
    site.0.inject(|faults| (faults.warm_up, faults.manifest_lag) = (3, 3));
    let service = site.declaring(TWO).await;
    site.create_bucket("replicaNumber=0").await;
    assert_eq!(
        site.backend().await.observe(&shop(), None).await.unwrap().namespace,
        NamespaceState::Starting
    );
    site.0.inject(|faults| faults.busy_calls = 2);
    service.collection("items").unwrap().insert("k", json!({"a": 1})).await.unwrap();
    assert_eq!(rows(&service, "SELECT a FROM items WHERE a = 1").await, json!([{"a": 1}]));

    // A lock does the same for a bucket of its own.
    let other = Store::open(&site.0.url()).await.unwrap().service("other").unwrap();
    let _guard = other.lock("l").acquire().await.unwrap();
    assert_eq!(other.locks().await.unwrap().len(), 1);
}

async fn a_saturated_api_is_a_reason_to_wait(site: &Site) {
    let backend = site.backend().await;
    site.0.inject(|faults| faults.saturation = Some(0));
    assert_fails(backend.observe(&shop(), None).await, Unavailable, "busy");
    assert_fails(
        backend.apply(&shop(), &Step::CreateNamespace(Default::default())).await,
        Unavailable,
        "busy",
    );
    assert!(site.0.calls().peak_management_rate > 0);
}

async fn what_cannot_be_done_or_held_is_refused_before_anything_is_created(site: &Site) {
    site.0.inject(|faults| faults.max_collections = 3);
    for (table, way_out) in [
        (
            "collections.b.indexes = [{ name = 'i', fields = ['a'], unique = true }]",
            "drop `unique`",
        ),
        ("collections.b.indexes = [{ name = 'i', fields = ['`a``b`'] }]", "rename the field"),
        ("collections.'b.c' = {}", "set its `source`"),
        ("collections._b = {}", "set its `source`"),
        ("collections.b = {}\ncollections.c = {}", "at most 3 collections; it has 0, and 4 more"),
        ("ram_mb = 99", "raise `ram_mb`"),
        ("ram_mb = 5000", "lower `ram_mb`"),
        ("replicas = 1", "use 0 replicas on one data node"),
        ("replicas = 3", "lower `replicas`"),
    ] {
        let service = site.declaring(&format!("collections.a = {{}}\n{table}")).await;
        assert_fails(service.plan().await, Invalid, way_out);
        assert_fails(apply(&service).await, Invalid, way_out);
    }
    assert_eq!(site.0.calls().count("POST"), 0);
}

async fn a_bucket_whose_writes_cannot_be_durable_is_explained(site: &Site) {
    site.create_bucket("replicaNumber=1").await;
    assert_fails(site.declaring(TWO).await.plan().await, Invalid, "use 0 replicas");
    assert_fails(site.service().await.lock("l").acquire().await, Unavailable, "give it 0 replicas");
}

async fn records_do_not_expire_with_their_bucket(site: &Site) {
    site.create_bucket("replicaNumber=0&maxTTL=60").await;
    let _guard = site.service().await.lock("l").acquire().await.unwrap();
    let (_, manifest) = site.manage("GET", "/pools/default/buckets/shop/scopes", "").await;
    let records = &manifest["scopes"][0]["collections"][1];
    assert_eq!((&records["name"], &records["maxTTL"]), (&json!("lockstead%records"), &json!(-1)));
}

async fn dropping_main_spares_other_environments(site: &Site) {
    let backend = site.backend().await;
    let mut branch = shop();
    branch.environment = "feature/x".parse().unwrap();
    for namespace in [&shop(), &branch] {
        backend.apply(namespace, &Step::CreateNamespace(Default::default())).await.unwrap();
    }
    backend.apply(&shop(), &Step::DropNamespace).await.unwrap();
    assert_eq!(backend.observe(&shop(), None).await.unwrap().namespace, NamespaceState::Absent);
    // Transactions in any scope need the default collection.
    let (_, manifest) = site.manage("GET", "/pools/default/buckets/shop/scopes", "").await;
    assert!(manifest.to_string().contains(r#""collections":[{"name":"_default""#), "{manifest}");
    assert_eq!(backend.observe(&branch, None).await.unwrap().namespace, NamespaceState::Ready);
    for namespace in [&branch, &shop()] {
        backend.apply(namespace, &Step::DropNamespace).await.unwrap();
    }
    assert_eq!(site.manage("GET", "/pools/default/buckets", "").await.1, json!([]));
}

async fn community_edition_has_transactions_and_a_user_for_the_bucket(site: &Site) {
    site.0.inject(|faults| faults.is_enterprise = false);
    let service = site.service().await;
    let backend = site.backend().await;
    let items = service.collection("items").unwrap();
    lockstead_testkit::conformance::import(&items, r#"{"a": 1} {"a": 2}"#).await.unwrap();
    assert_eq!(rows(&service, "SELECT a FROM items WHERE a > 1").await, json!([{"a": 2}]));
    let guard = service.lock("l").acquire().await.unwrap();
    items.fenced(&guard).insert("k", json!({})).await.unwrap();
    backend.grant_user(&shop(), &Password::new("secret")).await.unwrap();
    assert_eq!(backend.observe_user(&shop()).await.unwrap(), UserState::Ready);
}

async fn a_reply_to_create_index_is_believed_only_if_the_list_agrees(site: &Site) {
    apply(&site.declaring("collections.items = {}").await).await.unwrap();
    let backend = site.backend().await;
    for (name, reply, is_created) in [
        ("refused", "Could not schedule index creation in the background", false),
        ("scheduled", "The index is scheduled for background creation", true),
        ("rate_limits", "The operation on rate_limits will be retried in background", true),
    ] {
        site.0.inject(|faults| faults.index_replies.push_back((reply.into(), is_created)));
        let mut spec = CollectionSpec::new("items".parse().unwrap()).index(name, &[name]).unwrap();
        let created =
            backend.apply(&shop(), &Step::CreateIndex(spec.name, spec.indexes.remove(0))).await;
        match is_created {
            true => created.unwrap(),
            false => assert_fails(created, Unavailable, reply),
        }
    }
}

async fn a_bucket_without_its_default_collection_is_refused(site: &Site) {
    site.create_bucket("replicaNumber=0").await;
    site.manage("DELETE", "/pools/default/buckets/shop/scopes/_default/collections/_default", "")
        .await;
    assert_fails(site.declaring(TWO).await.plan().await, Invalid, "has no `_default`.`_default`");
}

async fn an_existing_scope_of_a_bucket_with_any_name_works_in_place(site: &Site) {
    let bucket = format!("eu.shop%{}", "x".repeat(90));
    site.0.create_keyspace(&bucket, "stock", "items");
    site.0.put_plain(&bucket, "stock", "items", "theirs", r#"{"a":1}"#);
    let draft = Store::open(&site.0.url()).await.unwrap().draft_manifest().await.unwrap();
    assert!(draft.contains(&format!("bucket = \"{bucket}\"\nscope = \"stock\"")), "{draft}");

    let service = site.declaring(&format!("bucket = '{bucket}'\nscope = 'stock'\n{TWO}")).await;
    apply(&service).await.unwrap();
    let guard = service.lock("l").acquire().await.unwrap();
    service
        .collection("items")
        .unwrap()
        .fenced(&guard)
        .insert("ours", json!({"a": 2}))
        .await
        .unwrap();
    assert_eq!(rows(&service, "SELECT a FROM items ORDER BY a").await, json!([{"a": 1}, {"a": 2}]));
    assert!(site.0.read_plain(&bucket, "stock", "items", "ours").is_some());
}

async fn typed_indexes_are_drafted_as_they_were_declared(site: &Site) {
    apply(&site.declaring(KINDS).await).await.unwrap();
    let draft = Store::open(&site.0.url()).await.unwrap().draft_manifest().await.unwrap();
    let store =
        Store::builder().manifest(draft.parse().unwrap()).open(&site.0.url()).await.unwrap();
    let plan = store.service("shop").unwrap().plan().await.unwrap();
    let partial = plan.iter().find(|item| item.resource.to_string().contains("partial"));
    assert!(plan.iter().all(|item| !item.is_pending()), "{draft}");
    assert_eq!(partial.map(|item| item.state), Some(State::Ready), "{draft}");
}
