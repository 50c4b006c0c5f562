//! Locks that keep others out for a time after their holders have gone.

use std::time::Duration;

use lockstead::{
    ErrorKind::{Busy, Invalid, LockLost},
    json,
    lock::{DEFAULT_LEASE as LEASE, Fence, Lock},
};

use super::{Cases, assert_fails, queue};
use crate::{
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    a_minimum_hold_outlives_its_release_and_its_process,
    a_minimum_hold_outlives_a_holder_that_died,
    a_minimum_hold_is_not_relayed_past_or_started_by_a_waiter_that_left,
    a_minimum_hold_ends_by_the_clock_or_when_it_is_broken,
];

const MINIMUM: Duration = Duration::from_secs(120);
const SECOND: Duration = Duration::from_secs(1);

fn lock(client: &Client) -> Lock {
    client.service.lock("l").min_hold(MINIMUM)
}

async fn a_minimum_hold_outlives_its_release_and_its_process(world: &World) {
    let [holder, rival] = world.clients().await;
    let guard = lock(&holder).acquire().await.unwrap();
    let fence: Fence = guard.fence().to_string().parse().unwrap();
    let items = rival.collection("items").fenced(fence);
    items.upsert("k", json!({})).await.unwrap();
    world.pass(20 * SECOND).await;
    let token = guard.token();
    guard.release().await.unwrap();
    holder.store.shutdown().await.unwrap();

    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused the fence");
    assert_fails(rival.service.lock("l").try_acquire().await, Busy, "minimum hold");
    let holders = rival.service.lock("l").status().await.unwrap().holders;
    assert_eq!(holders[0].min_hold_left, Some(100 * SECOND));
    let (next, waited) = world.until(queue(world, rival.service.lock("l")).await).await;
    assert!((100 * SECOND..102 * SECOND).contains(&waited), "{waited:?}");
    assert!(next.token() > token);
    assert_eq!(rival.store.counters().deposed_holders, 0);
}

async fn a_minimum_hold_outlives_a_holder_that_died(world: &World) {
    let [gateway, rival] = world.clients().await;
    lock(&gateway).acquire_detached("never renewed", Duration::ZERO).await.unwrap();
    let waiting = queue(world, rival.service.lock("l")).await;
    world.pass(2 * LEASE).await;
    assert!(waiting.is_pending());
    let waited = 2 * LEASE + world.until(waiting).await.1;
    assert!((MINIMUM..MINIMUM + 2 * SECOND).contains(&waited), "{waited:?}");
}

async fn a_minimum_hold_is_not_relayed_past_or_started_by_a_waiter_that_left(world: &World) {
    let client = world.client().await;
    let first = client.service.lock("l").acquire().await.unwrap();
    let left = queue(world, lock(&client)).await;
    let second = queue(world, lock(&client)).await;
    let third = queue(world, client.service.lock("l")).await;
    drop(left);
    world.settle().await;
    drop(first);
    drop(second.await);
    world.settle().await;
    let waited = world.until(third).await.1;
    assert!((MINIMUM..MINIMUM + 2 * SECOND).contains(&waited), "{waited:?}");
}

async fn a_minimum_hold_ends_by_the_clock_or_when_it_is_broken(world: &World) {
    let [holder, operator] = world.clients().await;
    let held = lock(&holder).acquire_detached("r", Duration::ZERO).await.unwrap();
    lock(&holder).release_detached(held.fence.token()).await.unwrap();
    // A try must not wait it out and run the job again, however far behind its clock is.
    operator.clock.wall.set_skew(-3600);
    assert_fails(operator.service.lock("l").try_acquire().await, Busy, "minimum hold");
    operator.clock.wall.set_skew(0);
    operator.service.lock("l").revoke(None).await.unwrap();
    lock(&holder).try_acquire().await.unwrap().release().await.unwrap();
    holder.store.shutdown().await.unwrap();
    operator.store.shutdown().await.unwrap();

    // Nobody has watched it, and a newcomer need not either.
    world.pass(MINIMUM).await;
    let newcomer = world.client().await;
    assert!(newcomer.service.locks().await.unwrap().is_empty());
    drop(newcomer.service.lock("l").try_acquire().await.unwrap());
    assert_fails(lock(&newcomer).min_hold(Duration::MAX).acquire().await, Invalid, "at most");
}
