//! Locks on a healthy store. Where no time passes, only a notification can have woken a waiter.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use lockstead::{
    ErrorKind::{Busy, Invalid, LockLost},
    json,
    lock::{DEFAULT_LEASE as LEASE, Guards, MAX_NAME_BYTES, MAX_QUEUE, Owner},
};

use super::{Cases, assert_fails, queue};
use crate::{named_async, world::World};

pub(super) const CASES: Cases = named_async![
    contenders_take_turns_with_rising_tokens,
    a_hold_outlasts_ten_leases_and_constant_sweeping,
    waiters_enter_in_order_despite_a_client_that_keeps_trying,
    a_wait_can_time_out_and_leaves_nothing_behind,
    an_owner_reenters_and_other_tasks_do_not,
    readers_share_and_do_not_overtake_a_writer,
    a_semaphore_admits_as_many_as_it_has_permits,
    locks_named_in_any_order_do_not_deadlock,
    a_maximum_hold_ends_a_hung_holder_and_cancels_its_work,
    sweeping_shrinks_the_store_and_tokens_still_rise,
    idle_records_are_swept_unasked,
    any_text_is_a_name_and_bad_requests_are_refused,
    a_full_queue_is_refused,
    shutdown_releases_everything,
];

async fn contenders_take_turns_with_rising_tokens(world: &World) {
    let clients = world.clients::<3>().await;
    let inside = AtomicUsize::new(0);
    let tokens = std::sync::Mutex::new(Vec::new());
    let contenders = clients.iter().cycle().take(9).map(async |client| {
        for _ in 0..5 {
            let guard = client.service.lock("l").acquire().await.unwrap();
            assert_eq!(inside.fetch_add(1, Ordering::Relaxed), 0);
            tokens.lock().unwrap().push(guard.token());
            client.collection("work").get("k").await.unwrap();
            inside.fetch_sub(1, Ordering::Relaxed);
            guard.release().await.unwrap();
        }
    });
    join_all(contenders).await;
    let tokens = tokens.into_inner().unwrap();
    assert!(tokens.len() == 45 && tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

async fn a_hold_outlasts_ten_leases_and_constant_sweeping(world: &World) {
    let [holder, waiter, sweeper] = world.clients().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    let waiting = queue(world, waiter.service.lock("l")).await;
    for n in 0..20 {
        holder.collection("work").fenced(&guard).upsert("k", json!({ "n": n })).await.unwrap();
        assert_eq!(sweeper.service.sweep_locks().await.unwrap(), 0);
        world.pass(LEASE / 2).await;
        assert!(guard.is_held() && waiting.is_pending());
    }
    drop(guard);
    assert!(waiting.await.is_held());
}

async fn waiters_enter_in_order_despite_a_client_that_keeps_trying(world: &World) {
    let [holder, barger, clients @ ..] = world.clients::<6>().await;
    let mut guard = holder.service.lock("l").acquire().await.unwrap();
    let mut waiters = Vec::new();
    for client in clients.iter().cycle().take(20) {
        waiters.push(queue(world, client.service.lock("l")).await);
    }
    let barger = barger.service.lock("l");
    for waiter in waiters {
        let (released, barged) = tokio::join!(guard.release(), barger.try_acquire());
        released.unwrap();
        assert_fails(barged, Busy, "has it");
        assert_fails(barger.try_acquire().await, Busy, "has it");
        guard = waiter.await;
    }
    guard.release().await.unwrap();
    assert!(barger.try_acquire().await.is_ok());
}

async fn a_wait_can_time_out_and_leaves_nothing_behind(world: &World) {
    let [holder, waiter] = world.clients().await;
    let _guard = holder.service.lock("l").acquire().await.unwrap();
    let lock = waiter.service.lock("l");
    assert_fails(lock.acquire_within(Duration::ZERO).await, Busy, "has it");
    let (result, waited) = world.until(lock.acquire_within(Duration::from_secs(5))).await;
    assert_fails(result, Busy, "gave up after 5s");
    assert_eq!(waited, Duration::from_secs(5));
    world.settle().await;
    assert!(lock.status().await.unwrap().waiters.is_empty());
}

async fn an_owner_reenters_and_other_tasks_do_not(world: &World) {
    let client = world.client().await;
    let owner = Owner::new();
    let lock = client.service.lock("l").owner(&owner);
    let stranger = client.service.lock("l").owner(&Owner::new());
    let (first, second) = tokio::join!(lock.acquire(), lock.acquire());
    let guards = [first, second, lock.try_acquire().await].map(Result::unwrap);
    let token = guards[0].token();
    let [first, second, third] = guards;
    for guard in [first, second] {
        assert_eq!(guard.token(), token);
        guard.release().await.unwrap();
        assert_fails(stranger.try_acquire().await, Busy, "has it");
        assert_fails(client.service.lock("l").try_acquire().await, Busy, "has it");
    }
    std::thread::spawn(move || drop(third)).join().unwrap();
    assert!(stranger.acquire().await.unwrap().token() > token);

    let _reading = lock.clone().shared().acquire().await.unwrap();
    assert_fails(lock.acquire().await, Invalid, "would wait for itself");
}

async fn readers_share_and_do_not_overtake_a_writer(world: &World) {
    let [a, b, c] = world.clients().await.map(|client| client.service.lock("l"));
    let readers = (
        a.clone().shared().acquire().await.unwrap(),
        b.clone().shared().try_acquire().await.unwrap(),
    );
    let writer = queue(world, c).await;
    assert_fails(a.clone().shared().try_acquire().await, Busy, "has it");
    let late = [queue(world, a.shared()).await, queue(world, b.shared()).await];

    readers.0.release().await.unwrap();
    world.pass(Duration::from_secs(2)).await;
    assert!(writer.is_pending());
    readers.1.release().await.unwrap();
    let writing = writer.await;
    assert!(late.iter().all(|reader| reader.is_pending()));
    writing.release().await.unwrap();
    assert!(join_all(late).await.iter().all(|guard| guard.is_held()));
}

async fn a_semaphore_admits_as_many_as_it_has_permits(world: &World) {
    let [a, b] = world.clients().await.map(|client| client.service.lock("l").permits(2));
    let first = a.acquire().await.unwrap();
    let second = b.try_acquire().await.unwrap();
    assert_fails(a.try_acquire().await, Busy, "has it");
    assert_fails(b.clone().permits(3).acquire().await, Invalid, "in use with 2 permits, not 3");
    let third = queue(world, a).await;
    second.release().await.unwrap();
    let third = third.await;
    assert!(first.is_held() && third.is_held());

    join_all([first.release(), third.release()]).await;
    assert!(b.permits(3).acquire().await.is_ok());
}

async fn locks_named_in_any_order_do_not_deadlock(world: &World) {
    let clients = world.clients::<3>().await;
    let rounds = clients.iter().zip([["a", "b", "c"], ["c", "b", "a"], ["b", "c", "a"]]).map(
        async |(client, names)| {
            for _ in 0..5 {
                let guards =
                    Guards::acquire(names.map(|name| client.service.lock(name))).await.unwrap();
                assert_eq!(guards.iter().filter(|guard| guard.is_held()).count(), 3);
                guards.release().await.unwrap();
            }
        },
    );
    join_all(rounds).await;
    assert_fails(
        Guards::acquire(["a", "a"].map(|name| clients[0].service.lock(name))).await,
        Invalid,
        "named twice",
    );
}

async fn a_maximum_hold_ends_a_hung_holder_and_cancels_its_work(world: &World) {
    let [holder, waiter] = world.clients().await;
    let limited = holder.service.lock("l").max_hold(LEASE * 2);
    let (result, ran) = world.until(limited.run(|_| std::future::pending::<()>())).await;
    assert_fails(result, LockLost, "maximum hold");
    assert_eq!(ran, LEASE * 2);

    let hung = limited.acquire().await.unwrap();
    let (_guard, waited) = world.until(waiter.service.lock("l").acquire()).await;
    assert!(!hung.is_held() && (LEASE * 2..LEASE * 3).contains(&waited), "{waited:?}");
}

async fn sweeping_shrinks_the_store_and_tokens_still_rise(world: &World) {
    let [fast, slow] = world.clients().await;
    fast.clock.wall.set_skew(3600);
    let tokens = async |service: &lockstead::Service| -> Vec<u64> {
        let cycle = async |n| {
            let guard = service.lock(format!("{n}")).acquire().await.unwrap();
            let token = guard.token();
            guard.release().await.map(|()| token).unwrap()
        };
        stream::iter(0..600).map(cycle).buffered(32).collect().await
    };
    let before = tokens(&fast.service).await;
    world.settle().await;
    assert_eq!(world.until(slow.service.sweep_locks()).await.0.unwrap(), 600);
    assert_eq!(record_keys(world).await, ["floor"]);
    let after = tokens(&slow.service).await;
    assert!(before.iter().zip(&after).all(|(before, after)| before < after));
}

pub(super) async fn record_keys(world: &World) -> Vec<String> {
    let records =
        world.backend().await.list_records(&world.namespace(), "", "~", 1000).await.unwrap();
    records
        .into_iter()
        .map(|record| record.key)
        .filter(|key| !key.starts_with("schema/") && key != "use")
        .collect()
}

async fn idle_records_are_swept_unasked(world: &World) {
    let [survivor, dead] = world.clients().await;
    survivor.service.lock("used once").acquire().await.unwrap().release().await.unwrap();
    let abandoned = dead.service.lock("abandoned").acquire().await.unwrap();
    dead.collection("work").fenced(&abandoned).upsert("k", json!({})).await.unwrap();
    dead.faults.cut_off();
    assert_eq!(record_keys(world).await.len(), 5);
    world.pass(Duration::from_secs(17 * 60)).await;
    assert_eq!(record_keys(world).await, ["floor"]);
}

async fn any_text_is_a_name_and_bad_requests_are_refused(world: &World) {
    let service = world.client().await.service;
    let longest = "é".repeat(MAX_NAME_BYTES / 2);
    let names = ["a", "A", "a/b", "a\0b", "$gt", "' OR 1=1 --", " ", "🍺\n", "../floor", &longest];
    let mut guards = Vec::new();
    for name in names {
        guards.push(service.lock(name).try_acquire().await.unwrap());
    }
    let listed: Vec<_> = service.locks().await.unwrap().into_iter().map(|lock| lock.name).collect();
    assert!(
        listed.len() == names.len() && names.iter().all(|name| listed.contains(&name.to_string())),
        "{listed:?}"
    );

    assert_fails(service.lock("").acquire().await, Invalid, "1 to 1024 bytes");
    assert_fails(service.lock(longest + "x").acquire().await, Invalid, "1 to 1024 bytes");
    assert_fails(
        service.lock("l").lease(Duration::from_millis(10)).acquire().await,
        Invalid,
        "too short to renew",
    );
    assert_fails(service.lock("l").lease(Duration::MAX).acquire().await, Invalid, "at most");
    assert_fails(service.lock("l").permits(0).acquire().await, Invalid, "1 to 2048 permits");
    assert!(service.lock("l").max_hold(Duration::MAX).acquire_within(Duration::MAX).await.is_ok());
}

async fn a_full_queue_is_refused(world: &World) {
    let [crowd, latecomer] = world.clients().await.map(|client| client.service.lock("l"));
    let _guard = crowd.acquire().await.unwrap();
    let lock = crowd.clone();
    let _waiters =
        world.start(async move { join_all((1..MAX_QUEUE).map(|_| lock.acquire())).await }).await;
    while crowd.status().await.unwrap().waiters.len() < MAX_QUEUE - 1 {}
    assert_fails(latecomer.acquire().await, Busy, "queue is at the limit of 2048");
    assert_fails(crowd.acquire().await, Busy, "queue is at the limit of 2048");
}

async fn shutdown_releases_everything(world: &World) {
    let [leaving, staying] = world.clients().await;
    let guard = leaving.service.lock("held").acquire().await.unwrap();
    let other = staying.service.lock("wanted").acquire().await.unwrap();
    let lock = leaving.service.lock("wanted");
    let waiting = world.start(async move { lock.acquire().await }).await;

    leaving.store.shutdown().await.unwrap();
    assert!(!guard.is_held());
    assert_fails(waiting.await, lockstead::ErrorKind::Closed, "shut down");
    other.release().await.unwrap();
    assert!(staying.service.locks().await.unwrap().is_empty());
}
