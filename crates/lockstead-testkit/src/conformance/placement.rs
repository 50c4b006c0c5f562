//! Processes that disagree about where a service lives, or about what is declared.

use std::time::Duration;

use lockstead::{
    ErrorKind::{Denied, Invalid},
    Service, json,
    schema::{CollectionSpec, State},
};

use super::{Cases, assert_fails};
use crate::{named_async, world::World};

pub(super) const CASES: Cases = named_async![
    a_process_without_the_manifests_bucket_takes_no_lock_and_writes_nothing,
    a_process_that_was_there_before_the_manifests_bucket_never_shares_a_lock,
    applying_and_pruning_leave_what_was_declared_for_all,
    a_manifest_withdraws_only_the_views_that_it_published,
];

const MINUTE: Duration = Duration::from_secs(60);

async fn a_process_without_the_manifests_bucket_takes_no_lock_and_writes_nothing(world: &World) {
    let mapped = world.declaring("services.shop.bucket = 'shop-prod'").await;
    let _guard = mapped.service.lock("l").acquire().await.unwrap();

    let stray = world.client().await;
    let setting = r#"`bucket = "shop-prod"`"#;
    assert_fails(stray.service.lock("l").try_acquire().await, Invalid, setting);
    assert_fails(stray.collection("items").upsert("k", json!({})).await, Invalid, setting);
    let names = stray.store.services().await.unwrap();
    assert!(names.iter().all(|service| service.name().as_str() != "shop"));

    let meant =
        world.declaring("services.shop = { bucket = 'shop', collections.items = {} }").await;
    meant.service.apply(MINUTE, |_| {}).await.unwrap();
    world.until(stray.service.lock("l").try_acquire()).await.0.unwrap().release().await.unwrap();
}

async fn a_process_that_was_there_before_the_manifests_bucket_never_shares_a_lock(world: &World) {
    let stray = world.client().await;
    // Where a namespace is a bucket, a process looks only before its first use.
    if stray.store.capabilities().needs_namespaces {
        return a_process_without_the_manifests_bucket_takes_no_lock_and_writes_nothing(world)
            .await;
    }
    let held = stray.service.lock("l").acquire().await.unwrap();
    let mapped = world.declaring("services.shop.bucket = 'shop-prod'").await;
    assert_fails(mapped.service.lock("l").try_acquire().await, Invalid, "holds a lock of `shop`");

    held.release().await.unwrap();
    let _guard = world.until(mapped.service.lock("l").try_acquire()).await.0.unwrap();
    assert_fails(
        stray.service.lock("l").try_acquire().await,
        Invalid,
        "other processes use `shop`",
    );
    assert_fails(stray.service.locks().await, Invalid, "other processes use `shop`");
}

fn public(name: &str) -> CollectionSpec {
    let mut spec = CollectionSpec::new(name.parse().unwrap());
    spec.public = vec!["name".parse().unwrap()];
    spec
}

async fn is_public(service: &Service, name: &str) -> bool {
    match service.public_view().get(name, "k").await {
        Err(error) if error.kind() == Denied => false,
        found => found.map(|_| true).unwrap(),
    }
}

async fn apply_and_prune(service: &Service) -> usize {
    service.apply(MINUTE, |_| {}).await.unwrap();
    service.prune(&service.plan().await.unwrap()).await.unwrap().len()
}

async fn applying_and_pruning_leave_what_was_declared_for_all(world: &World) {
    let manifest = "services.shop.collections.items = {}";
    let server = world.declaring(manifest).await;
    for name in ["items", "extra"] {
        let spec = public(name).index("by_name", &["name"]).unwrap();
        server.service.declare_for_all(spec).await.unwrap().ready().await.unwrap();
    }
    server.store.shutdown().await.unwrap();

    let operator = world.declaring(manifest).await;
    operator.collection("items").upsert("k", json!({})).await.unwrap();
    assert_eq!(apply_and_prune(&operator.service).await, 0);
    assert!(
        is_public(&operator.service, "items").await && is_public(&operator.service, "extra").await
    );

    assert!(operator.service.withdraw_declaration("extra").await.unwrap());
    assert_eq!(apply_and_prune(&operator.service).await, 2);
    assert!(!is_public(&operator.service, "extra").await);
}

async fn a_manifest_withdraws_only_the_views_that_it_published(world: &World) {
    world.client().await.service.declare(public("coded")).await.unwrap();
    let before = world.declaring("services.shop.collections.listed.public = ['name']").await;
    before.service.apply(MINUTE, |_| {}).await.unwrap();

    let after =
        world.declaring("services.shop.collections = { listed = {}, coded = {} }").await.service;
    after.apply(MINUTE, |_| {}).await.unwrap();
    assert!(is_public(&after, "coded").await && !is_public(&after, "listed").await);
    let plan = after.plan().await.unwrap();
    assert_eq!(plan.iter().filter(|item| item.state == State::Undeclared).count(), 1);
    after.prune(&plan).await.unwrap();
    assert!(!is_public(&after, "coded").await);
}
