//! Fenced writes, and breaking a lock.

use std::time::Duration;

use futures_util::future::join_all;
use lockstead::{
    ErrorKind::{Invalid, LockLost, NotFound},
    json,
    lock::{DEFAULT_LEASE as LEASE, Fence},
};

use super::{Cases, assert_fails, body, export, locks::record_keys, queue};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::World,
};

pub(super) const CASES: Cases = named_async![
    a_deposed_holder_is_refused_although_its_successor_wrote_nothing,
    a_write_that_is_on_its_way_during_a_takeover_is_refused,
    a_fence_works_from_another_process_until_the_release,
    many_writes_can_share_a_fence_at_once,
    a_fence_guards_only_its_own_service,
    a_lock_is_relayed_within_a_process_unless_its_fence_has_left_it,
    breaking_fences_at_once_and_grants_when_the_holder_has_stopped,
    breaking_an_unreachable_holder_waits_out_its_lease,
    breaking_reaches_a_holder_that_the_record_has_as_a_waiter,
    a_guarded_write_on_a_new_lock_is_four_calls,
    breaking_one_lock_costs_the_other_guards_of_its_process_no_write,
    a_write_of_unknown_outcome_cannot_land_after_its_release,
];

/// A guard's fence, as another process would have it.
pub(super) fn as_text(fence: impl AsRef<Fence>) -> Fence {
    fence.as_ref().to_string().parse().unwrap()
}

async fn a_deposed_holder_is_refused_although_its_successor_wrote_nothing(world: &World) {
    for (name, has_written) in [("first write", false), ("later write", true)] {
        let [paused, successor] = world.clients().await;
        let guard = paused.service.lock(name).acquire().await.unwrap();
        let items = paused.collection("items").fenced(&guard);
        if has_written {
            items.upsert("early", json!({})).await.unwrap();
        }
        paused.faults.cut_off();
        let _taken = world.until(successor.service.lock(name).acquire()).await.0.unwrap();
        paused.faults.heal();
        assert_fails(
            items.upsert("late", json!({})).await,
            LockLost,
            "the store refused the fence",
        );
        assert_fails(items.delete("early").await, LockLost, "the store refused the fence");
        assert_eq!(export(&successor.collection("items")).await.len(), usize::from(has_written));
    }
}

async fn a_write_that_is_on_its_way_during_a_takeover_is_refused(world: &World) {
    // A fence as text stalls at each write in turn: its record, its entry in the lock, and the commit.
    for (is_text, stall_at) in [(false, 0), (true, 0), (true, 1), (true, 2)] {
        let [paused, successor] = world.clients().await;
        let name = format!("{is_text}, stall at {stall_at}");
        paused.collection("items").upsert("k", json!({})).await.unwrap();
        let guard =
            paused.service.lock(&name).lease(Duration::from_secs(3)).acquire().await.unwrap();
        world.settle().await;
        let mut writes = 0;
        paused.faults.set(move |call| {
            writes += usize::from(call.is_write());
            (writes > stall_at).then_some(Fault::Hang)
        });
        let fence = if is_text { as_text(&guard) } else { guard.fence().clone() };
        let items = paused.collection("items").fenced(fence);
        let write =
            world.start(async move { items.upsert("k", json!({"late": true})).await }).await;
        let _taken = world.until(successor.service.lock(&name).acquire()).await.0.unwrap();
        paused.faults.heal();
        assert_fails(write.await, LockLost, "the store refused the fence");
        assert_eq!(body(&successor.collection("items"), "k").await, Some(json!({})));
    }
}

async fn a_fence_works_from_another_process_until_the_release(world: &World) {
    let [parent, child] = world.clients().await;
    let guard = parent.service.lock("l").acquire().await.unwrap();
    let text = guard.fence().to_string();
    let fenced = || child.collection("items").fenced(text.parse::<Fence>().unwrap());
    let armed = fenced();
    child.faults.once(Call::writes_lock, Fault::LoseReply);
    world.until(armed.upsert("a", json!({}))).await.0.unwrap();
    fenced().upsert("b", json!({})).await.unwrap();
    world.pass(LEASE).await;
    armed.upsert("c", json!({})).await.unwrap();

    guard.release().await.unwrap();
    assert_fails(armed.upsert("d", json!({})).await, LockLost, "refused");
    assert_fails(fenced().upsert("d", json!({})).await, LockLost, "refused");
    assert_eq!(export(&armed).await.len(), 3);
    parent.store.shutdown().await.unwrap();
    assert_eq!(record_keys(world).await, ["floor", "lock/named/l"]);
}

async fn many_writes_can_share_a_fence_at_once(world: &World) {
    let clients = world.clients::<3>().await;
    let guard = clients[0].service.lock("l").acquire().await.unwrap();
    let writers = clients
        .each_ref()
        .map(|c| c.collection("items").fenced(guard.fence().to_string().parse::<Fence>().unwrap()));
    for written in join_all(
        (0..30).zip(writers.iter().cycle()).map(|(key, items)| items.insert(key, json!({}))),
    )
    .await
    {
        written.unwrap();
    }
    // Each process made a fence record, and the ones that lost the race must guard nothing.
    guard.release().await.unwrap();
    for items in &writers {
        assert_fails(items.insert("late", json!({})).await, LockLost, "refused");
    }
    world.until(clients[0].service.sweep_locks()).await.0.unwrap();
    assert_eq!(record_keys(world).await, ["floor"]);
}

async fn a_fence_guards_only_its_own_service(world: &World) {
    let client = world.client().await;
    let guard = client.store.service("other").unwrap().lock("l").acquire().await.unwrap();
    assert_fails(
        client.collection("items").fenced(&guard).upsert("k", json!({})).await,
        Invalid,
        "cannot guard a write to shop",
    );
    for text in ["", "42", "fence1.", "fence1.e30"] {
        assert_fails(text.parse::<Fence>(), Invalid, "not a fence");
    }
}

async fn a_lock_is_relayed_within_a_process_unless_its_fence_has_left_it(world: &World) {
    let [crowd, other] = world.clients().await;
    crowd.collection("items").ready().await.unwrap();
    // A watch starts in real time, and makes its process look again, which rules out the next relay.
    crowd.faults.drop_notices(true);
    let first = crowd.service.lock("l").acquire().await.unwrap();
    let second = queue(world, crowd.service.lock("l")).await;
    let third = queue(world, crowd.service.lock("l")).await;
    let fourth = queue(world, crowd.service.lock("l")).await;
    let stranger = queue(world, other.service.lock("l")).await;
    let last = queue(world, crowd.service.lock("l")).await;
    first.release().await.unwrap();
    let second = second.await;

    crowd.faults.set(|call| call.writes_lock().then_some(Fault::Hang));
    let token = second.token();
    let stale = second.fence().clone();
    crowd.collection("items").fenced(&stale).upsert("k", json!({})).await.unwrap();
    drop(second);
    let third = third.await;
    for fence in [as_text(&stale), stale] {
        let late = other.collection("items").fenced(fence).upsert("k", json!({})).await;
        assert_fails(late, LockLost, "refused");
    }
    assert!(third.token() > token);
    // The record still has its predecessor as the holder, and its fence works all the same.
    let items = other.collection("items").fenced(as_text(&third));
    items.upsert("k", json!({})).await.unwrap();
    drop(third);
    world.settle().await;
    assert!(fourth.is_pending());

    crowd.faults.heal();
    let fourth = fourth.await;
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused");
    drop(fourth);
    let _stranger = stranger.await;
    assert!(last.is_pending());
}

async fn breaking_fences_at_once_and_grants_when_the_holder_has_stopped(world: &World) {
    let [holder, waiter, operator] = world.clients().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    let items = holder.collection("items").fenced(&guard);
    items.upsert("k", json!({})).await.unwrap();
    let waiting = queue(world, waiter.service.lock("l")).await;
    world.pass(Duration::from_secs(2)).await;

    let lock = operator.service.lock("l");
    assert_fails(lock.revoke(Some(guard.token() + 1)).await, NotFound, "no holder with token");
    assert_eq!(lock.revoke(None).await.unwrap()[0].token, Some(guard.token()));
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused");
    guard.lost().await;
    world.settle().await;
    assert!(waiting.is_pending());
    drop(guard);
    assert!(waiting.await.is_held());
}

async fn breaking_reaches_a_holder_that_the_record_has_as_a_waiter(world: &World) {
    let [crowd, operator] = world.clients().await;
    let first = crowd.service.lock("l").acquire().await.unwrap();
    let second = queue(world, crowd.service.lock("l")).await;
    let third = queue(world, crowd.service.lock("l")).await;
    first.release().await.unwrap();
    let second = second.await;
    crowd.faults.set(|call| call.writes_lock().then_some(Fault::Hang));
    drop(second);
    let relayed = third.await;

    operator.service.lock("l").revoke(None).await.unwrap();
    let items = operator.collection("items").fenced(&relayed);
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused");
    crowd.faults.heal();
    relayed.lost().await;
}

async fn breaking_an_unreachable_holder_waits_out_its_lease(world: &World) {
    let [holder, waiter] = world.clients().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    holder.faults.cut_off();
    waiter.service.lock("l").revoke(None).await.unwrap();
    let items = waiter.collection("items").fenced(&guard);
    assert_fails(items.upsert("k", json!({})).await, LockLost, "refused");
    assert!(guard.is_held());
    assert_eq!(world.until(waiter.service.lock("l").acquire()).await.1, LEASE);
    assert!(!guard.is_held());
}

async fn a_guarded_write_on_a_new_lock_is_four_calls(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    let cycle = async |name: &str| {
        let guard = client.service.lock(name).acquire().await.unwrap();
        items.get(name).await.unwrap();
        items.fenced(&guard).upsert(name, json!({})).await.unwrap();
        guard.release().await.unwrap();
        world.settle().await;
    };
    cycle("first").await;
    let (sender, calls) = std::sync::mpsc::channel();
    client.faults.set(move |call| sender.send(call.clone()).ok().and(None));
    cycle("new").await;
    let lock = Call::WriteRecord("lock/named/new".into());
    let expected = [lock.clone(), Call::ReadDocuments, Call::WriteDocuments, lock];
    assert_eq!(calls.try_iter().collect::<Vec<_>>(), expected);
}

async fn breaking_one_lock_costs_the_other_guards_of_its_process_no_write(world: &World) {
    let [holder, operator] = world.clients().await;
    let items = holder.collection("items");
    let acquire = async |name: &str| holder.service.lock(name).acquire().await.unwrap();
    let guards = join_all(["broken", "a", "b"].map(acquire)).await;
    let write_all = async || {
        let write = async |(key, guard)| items.fenced(guard).upsert(key, json!({})).await;
        join_all((0..).zip(&guards).map(write)).await
    };
    assert!(write_all().await.iter().all(Result::is_ok));

    holder.faults.drop_notices(true);
    operator.service.lock("broken").revoke(None).await.unwrap();
    let refusals = write_all().await.into_iter().map(|written| written.err().map(|e| e.kind()));
    assert_eq!(refusals.collect::<Vec<_>>(), [Some(LockLost), None, None]);
    items.fenced(&acquire("later").await).upsert("k", json!({})).await.unwrap();

    operator.service.lock("a").revoke(None).await.unwrap();
    assert_fails(items.fenced(&guards[1]).upsert("k", json!({})).await, LockLost, "refused");
}

async fn a_write_of_unknown_outcome_cannot_land_after_its_release(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    items.upsert("k", json!({})).await.unwrap();
    for fault in [Fault::LandLate, Fault::Hang] {
        let guard = client.service.lock("l").acquire().await.unwrap();
        let successor = queue(world, client.service.lock("l")).await;
        client.faults.once(|call| *call == Call::WriteDocuments, fault);
        let fenced = items.fenced(&guard);
        let write =
            world.start(async move { fenced.upsert("k", json!({ "late": 1 })).await }).await;
        guard.release().await.unwrap();
        let _successor = successor.await;
        client.faults.heal();
        assert!(write.await.is_err());
        world.settle().await;
        assert_eq!(body(&items, "k").await, Some(json!({})));
    }
}
