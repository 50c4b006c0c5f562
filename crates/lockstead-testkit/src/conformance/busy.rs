//! A busy process: its calls share requests, it keeps a grant, and it takes a range of tokens.

use std::time::Duration;

use futures_util::future::join_all;
use lockstead::{
    ErrorKind::{Busy, Conflict, LockLost, NotFound},
    Service, json,
    lock::{Fence, Lock},
};

use super::{Cases, assert_fails, body, export, fences::as_text, locks::record_keys, queue};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    simultaneous_calls_share_requests_and_one_refusal_touches_no_other,
    a_request_that_hangs_holds_up_no_later_call,
    a_kept_grant_costs_no_write_and_others_see_a_free_lock,
    a_keeper_makes_way_for_a_waiter_within_20_ms,
    a_kept_grant_is_given_back_at_shutdown,
    tokens_rise_although_a_busy_process_deletes_its_records,
];

const MS: Duration = Duration::from_millis(1);

async fn simultaneous_calls_share_requests_and_one_refusal_touches_no_other(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    items.insert("taken", json!({})).await.unwrap();
    let stale = items.insert("changed", json!({})).await.unwrap();
    items.upsert("changed", json!({ "n": 0 })).await.unwrap();
    let large = json!({ "text": "x".repeat(1 << 20) });

    // A store in memory would answer each call before the next is made.
    client.faults.set(|_| Some(Fault::Travel(Duration::ZERO, Duration::ZERO)));

    for is_fenced in [false, true] {
        let write = async |n: usize| {
            let guard = client.service.lock(format!("{n}")).acquire().await.unwrap();
            let items = if is_fenced { items.fenced(&guard) } else { items.clone() };
            let key = format!("{is_fenced} {n}");
            let written = match n {
                3 => items.insert("taken", json!({ "n": n })).await,
                7 => items.replace("changed", json!({ "n": n }), stale).await,
                11 => items.replace_existing("missing", json!({ "n": n })).await,
                15 => items.insert(&key, &large).await,
                _ if n.is_multiple_of(2) => items.insert(&key, json!({ "n": n })).await,
                _ => items.upsert(&key, json!({ "n": n })).await,
            };
            let stored = items.get(key).await.unwrap();
            assert_eq!(stored.map(|found| found.revision), written.clone().ok());
            guard.release().await.unwrap();
            written.err().map(|error| (n, error.kind()))
        };
        let refusals: Vec<_> = join_all((0..24).map(write)).await.into_iter().flatten().collect();
        assert_eq!(refusals, [(3, Conflict), (7, Conflict), (11, NotFound)]);
    }
    assert_eq!(export(&items).await.len(), 2 + 2 * 21);
    assert_eq!(body(&items, "changed").await, Some(json!({ "n": 0 })));
    assert_eq!(client.faults.shared_requests() > 0, client.store.capabilities().has_round_trips);
}

async fn a_request_that_hangs_holds_up_no_later_call(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    items.upsert("k", json!({})).await.unwrap();
    client.faults.once(|call| *call == Call::WriteDocuments, Fault::Hang);
    let first = items.clone();
    let hung = world.start(async move { first.upsert("hung", json!({})).await }).await;
    for written in join_all((0..4).map(|key| items.upsert(key, json!({})))).await {
        written.unwrap();
    }
    assert!(hung.is_pending());
}

/// Takes a lock and releases it a millisecond later. Returns its fence.
async fn cycle(world: &World, lock: &Lock) -> Fence {
    let guard = lock.acquire().await.unwrap();
    let fence = guard.fence().clone();
    world.pass(MS).await;
    guard.release().await.unwrap();
    fence
}

/// A client that has just released the lock `l`, and keeps it.
async fn keeper(world: &World) -> (Client, Lock) {
    let client = world.client().await;
    let lock = client.service.lock("l");
    for _ in 0..4 {
        cycle(world, &lock).await;
    }
    (client, lock)
}

/// Lets time pass by the millisecond until `future` resolves, which must take less than `limit`.
async fn within<T>(world: &World, limit: Duration, future: impl Future<Output = T>) -> T {
    let pass = async {
        for _ in 0..limit.as_millis() {
            world.pass(MS).await;
        }
    };
    tokio::select! {
        biased;
        output = future => output,
        () = pass => panic!("still waiting after {limit:?}"),
    }
}

async fn a_kept_grant_costs_no_write_and_others_see_a_free_lock(world: &World) {
    let other = world.client().await;
    let items = other.collection("items");
    let theirs = other.service.lock("l");
    let (client, lock) = keeper(world).await;
    client.faults.set(|call| call.writes_lock().then_some(Fault::Hang));
    let earlier = cycle(world, &lock).await;
    let guard = lock.acquire().await.unwrap();
    assert!(guard.token() > earlier.token());
    items.fenced(&guard).upsert("k", json!({})).await.unwrap();
    for fence in [as_text(&earlier), earlier] {
        assert_fails(items.fenced(fence).upsert("k", json!({})).await, LockLost, "refused");
    }
    client.faults.heal();
    assert_fails(within(world, 100 * MS, theirs.try_acquire()).await, Busy, "has it");
    assert_eq!(theirs.status().await.unwrap().holders[0].token, Some(guard.token()));
    guard.release().await.unwrap();

    let _keeper = keeper(world).await;
    assert!(within(world, 20 * MS, theirs.status()).await.unwrap().holders.is_empty());
    let _keeper = keeper(world).await;
    assert!(within(world, 20 * MS, theirs.try_acquire()).await.is_ok());
}

async fn a_keeper_makes_way_for_a_waiter_within_20_ms(world: &World) {
    let other = world.client().await;
    let (_client, lock) = keeper(world).await;
    let waiting = queue(world, other.service.lock("l")).await;
    let mut last = 0;
    // Once it has made way, it has to queue.
    for _ in 0..20 {
        let turn = queue(world, lock.clone()).await;
        if turn.is_pending() {
            assert!(waiting.await.token() > last);
            return;
        }
        last = turn.await.token();
        world.pass(MS).await;
    }
    panic!("the keeper never made way");
}

async fn a_kept_grant_is_given_back_at_shutdown(world: &World) {
    let (client, _) = keeper(world).await;
    client.store.shutdown().await.unwrap();
    assert!(world.client().await.service.lock("l").try_acquire().await.is_ok());
}

async fn tokens_rise_although_a_busy_process_deletes_its_records(world: &World) {
    let [busy, slow] = world.clients().await;
    slow.clock.wall.set_skew(-3600);
    let tokens = async |service: &Service, prefix: usize| {
        let token = async |n| {
            let guard = service.lock(format!("{prefix} {n}")).acquire().await.unwrap();
            let token = guard.token();
            guard.release().await.map(|()| token).unwrap()
        };
        join_all((0..20).map(token)).await
    };
    // The slow one has read the floor before it rose.
    tokens(&slow.service, 0).await;
    for round in 1..5 {
        tokens(&busy.service, round).await;
        world.pass(Duration::from_millis(400)).await;
    }
    let first = tokens(&busy.service, 9).await;
    let is_deleted = !record_keys(world).await.contains(&"lock/named/9 0".to_owned());
    assert_eq!(is_deleted, busy.store.capabilities().has_round_trips);
    let second = tokens(&busy.service, 9).await;
    let third = tokens(&slow.service, 9).await;
    let fourth = tokens(&busy.service, 9).await;
    for n in 0..20 {
        assert!([&first, &second, &third, &fourth].is_sorted_by(|a, b| a[n] < b[n]));
    }
}
