//! Holds that their clients renew, through any process.

use std::time::Duration;

use lockstead::{
    ErrorKind::{Busy, Conflict, Invalid, LockLost},
    Result, json,
    lock::{DEFAULT_LEASE as LEASE, Detached},
};

use super::{Cases, assert_fails, queue};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, Started, World},
};

pub(super) const CASES: Cases = named_async![
    a_detached_hold_outlives_its_process_and_ends_with_its_renewals,
    a_dead_clients_lock_is_free_after_one_lease_although_nobody_waits,
    tries_that_come_far_apart_free_a_dead_holders_lock_one_lease_after_the_first,
    a_repeated_request_keeps_its_place_or_gets_its_grant,
    dropping_a_repeated_request_releases_nothing,
    a_late_or_doubted_release_frees_no_successor,
    a_detached_hold_can_be_broken_and_limited,
    an_owner_enters_again_through_any_process_and_leaves_with_its_last_hold,
    a_doubted_release_ends_one_hold_of_an_owners,
];

async fn ask(world: &World, gateway: &Client, request: &'static str) -> Started<Result<Detached>> {
    let lock = gateway.service.lock("l");
    world.start(async move { lock.acquire_detached(request, Duration::MAX).await }).await
}

async fn a_detached_hold_outlives_its_process_and_ends_with_its_renewals(world: &World) {
    let [first, second, rival] = world.clients().await;
    let held = ask(world, &first, "r").await.await.unwrap();
    assert_eq!(held.valid_for, LEASE * 5 / 6);
    first.store.shutdown().await.unwrap();
    let waiting = queue(world, rival.service.lock("l")).await;
    for _ in 0..5 {
        world.pass(LEASE / 2).await;
        assert_eq!(
            second.service.lock("l").renew_detached(held.fence.token()).await,
            Ok(held.valid_for)
        );
    }
    let items = second.collection("items").fenced(&held.fence);
    items.upsert("k", json!({})).await.unwrap();
    assert!(waiting.is_pending());

    let (_guard, waited) = world.until(waiting).await;
    assert!((LEASE..LEASE + Duration::from_secs(2)).contains(&waited), "{waited:?}");
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused the fence");
    assert_fails(
        second.service.lock("l").renew_detached(held.fence.token()).await,
        LockLost,
        "no longer held",
    );
}

async fn a_dead_clients_lock_is_free_after_one_lease_although_nobody_waits(world: &World) {
    let [gateway, other] = world.clients().await;
    let token = ask(world, &gateway, "r").await.await.unwrap().fence.token();
    world.pass(LEASE / 2).await;
    gateway.service.lock("l").renew_detached(token).await.unwrap();
    world.pass(LEASE - Duration::from_secs(1)).await;
    assert_fails(other.service.lock("l").try_acquire().await, Busy, "has it");
    world.pass(Duration::from_secs(1)).await;
    assert!(other.service.lock("l").try_acquire().await.unwrap().token() > token);
    assert_eq!(gateway.store.counters().deposed_holders, 1);
}

async fn tries_that_come_far_apart_free_a_dead_holders_lock_one_lease_after_the_first(
    world: &World,
) {
    let [dead, gateway] = world.clients().await;
    let _guard = dead.service.lock("l").acquire().await.unwrap();
    dead.faults.cut_off();
    let try_once = || {
        let lock = gateway.service.lock("l");
        world.start(async move { lock.acquire_detached("r", Duration::ZERO).await })
    };
    for _ in 0..2 {
        assert_fails(try_once().await.await, Busy, "has it");
        world.pass(LEASE / 2).await;
    }
    let last = try_once().await;
    assert!(!last.is_pending() && last.await.is_ok());
}

async fn a_repeated_request_keeps_its_place_or_gets_its_grant(world: &World) {
    let [one, two] = world.clients().await;
    let guard = one.service.lock("l").acquire().await.unwrap();
    let first = ask(world, &one, "r").await;
    let behind = ask(world, &one, "other").await;
    let again = ask(world, &one, "r").await;
    assert_fails(first.await, Conflict, "a later request");
    let elsewhere = ask(world, &two, "r").await;
    assert_fails(world.until(again).await.0, Conflict, "a later request");

    guard.release().await.unwrap();
    let token = elsewhere.await.unwrap().fence.token();
    assert_eq!(ask(world, &one, "r").await.await.unwrap().fence.token(), token);
    let shared = two.service.lock("l").shared();
    assert_fails(
        shared.acquire_detached("r", Duration::ZERO).await,
        Invalid,
        "in use as exclusive",
    );
    assert!(behind.is_pending());
    two.service.lock("l").release_detached(token).await.unwrap();
    assert!(behind.await.unwrap().fence.token() > token);
}

async fn dropping_a_repeated_request_releases_nothing(world: &World) {
    let [one, two] = world.clients().await;
    let token = ask(world, &one, "r").await.await.unwrap().fence.token();
    two.faults.once(Call::writes_lock, Fault::HangReply);
    drop((ask(world, &two, "r").await, ask(world, &one, "other").await));
    world.settle().await;
    two.faults.heal();
    world.pass(Duration::from_secs(2)).await;
    let status = one.service.lock("l").status().await.unwrap();
    assert_eq!((status.holders[0].token, status.waiters.len()), (Some(token), 0));
}

async fn a_late_or_doubted_release_frees_no_successor(world: &World) {
    let gateway = world.client().await;
    let lock = gateway.service.lock("l");
    let token = ask(world, &gateway, "r").await.await.unwrap().fence.token();
    gateway.faults.once(Call::writes_lock, Fault::LoseReply);
    world.until(lock.release_detached(token)).await.0.unwrap();
    let local = lock.acquire().await.unwrap();
    for token in [token, local.token()] {
        assert_fails(lock.release_detached(token).await, LockLost, "no longer held");
        assert_fails(lock.renew_detached(token).await, LockLost, "no longer held");
    }
    assert!(local.is_held());
}

async fn a_detached_hold_can_be_broken_and_limited(world: &World) {
    let [gateway, operator] = world.clients().await;
    let lock = gateway.service.lock("l");
    let token = ask(world, &gateway, "r").await.await.unwrap().fence.token();
    operator.service.lock("l").revoke(None).await.unwrap();
    assert_fails(lock.renew_detached(token).await, LockLost, "broke it");
    let next = queue(world, operator.service.lock("l")).await;
    assert!(next.is_pending());
    lock.release_detached(token).await.unwrap();
    drop(next.await);

    let limited = gateway.service.lock("limited").max_hold(LEASE);
    let token = limited.acquire_detached("r", Duration::ZERO).await.unwrap().fence.token();
    world.pass(LEASE * 2 / 3).await;
    assert_eq!(limited.renew_detached(token).await, Ok(LEASE / 3));
    world.pass(LEASE / 3).await;
    assert_fails(limited.renew_detached(token).await, LockLost, "maximum hold");
}

async fn an_owner_enters_again_through_any_process_and_leaves_with_its_last_hold(world: &World) {
    let [first, second] = world.clients().await;
    let [here, there] = [&first, &second].map(|client| client.service.lock("l"));
    let now = Duration::ZERO;
    let token = here.acquire_detached_for("ada", "outer", now).await.unwrap().fence.token();
    for lock in [there.clone(), there.clone().shared()] {
        let again = lock.acquire_detached_for("ada", "inner", now).await.unwrap();
        assert_eq!(again.fence.token(), token);
    }
    assert_fails(there.acquire_detached_for("bob", "outer", now).await, Busy, "has it");
    assert_fails(there.acquire_detached("ada", now).await, Busy, "has it");

    // The first process has not seen the second hold.
    here.release_detached(token).await.unwrap();
    there.release_detached_request(token, "inner").await.unwrap();
    assert_fails(there.try_acquire().await, Busy, "has it");
    here.release_detached_request(token, "outer").await.unwrap();
    assert!(there.try_acquire().await.unwrap().token() > token);
}

async fn a_doubted_release_ends_one_hold_of_an_owners(world: &World) {
    let gateway = world.client().await;
    let lock = gateway.service.lock("l");
    let mut token = 0;
    for request in ["outer", "inner"] {
        let held = lock.acquire_detached_for("ada", request, Duration::ZERO).await.unwrap();
        token = held.fence.token();
    }
    gateway.faults.once(Call::writes_lock, Fault::LoseReply);
    world.until(lock.release_detached(token)).await.0.unwrap();
    assert_eq!(lock.status().await.unwrap().holders.len(), 1);
    lock.release_detached(token).await.unwrap();
    assert!(lock.status().await.unwrap().holders.is_empty());
}
