//! Locks when clients die, stall, lose replies and disagree about the time.

use std::time::Duration;

use futures_util::future::join_all;
use lockstead::{
    ErrorKind::{Busy, LockLost, Unavailable},
    lock::DEFAULT_LEASE as LEASE,
};

use super::{Cases, assert_fails, queue};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{TICK, World},
};

pub(super) const CASES: Cases = named_async![
    a_holder_that_is_cut_off_knows_before_its_successor_enters,
    wall_clocks_affect_neither_exclusion_nor_takeover,
    a_late_release_or_renewal_does_not_touch_a_later_hold,
    a_renewal_that_returns_late_revives_nothing,
    an_expired_waiter_queues_again,
    a_grant_that_is_heard_of_too_late_is_not_handed_out,
    an_acquire_dropped_at_any_call_leaves_no_orphan,
    a_lost_reply_at_any_write_never_queues_a_caller_behind_itself,
    dead_waiters_together_cost_one_lease,
    polling_stands_in_for_lost_notifications,
    a_try_takes_over_only_from_a_holder_that_it_has_seen_dead,
    an_outage_shorter_than_a_failover_costs_nothing_and_a_long_one_ends_the_wait,
    a_wait_shorter_than_the_lease_still_takes_over_from_the_dead,
    a_wait_shorter_than_the_stores_answer_never_calls_a_free_lock_busy,
    a_release_that_never_reaches_the_store_says_so,
];

/// The default poll interval.
const POLL: Duration = Duration::from_secs(1);

async fn a_holder_that_is_cut_off_knows_before_its_successor_enters(world: &World) {
    let [holder, waiter] = world.clients().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    let waiting = queue(world, waiter.service.lock("l")).await;
    world.pass(LEASE).await;

    holder.faults.cut_off();
    let cut_off = world.now();
    world.until(guard.lost()).await;
    world.pass(guard.grace() - TICK).await;
    assert!(waiting.is_pending());
    let successor = world.until(waiting).await.0;
    assert!(world.now() - cut_off <= LEASE + POLL);
    assert!(successor.token() > guard.token());
}

async fn wall_clocks_affect_neither_exclusion_nor_takeover(world: &World) {
    for (name, holder_skew, waiter_skew) in [("slow holder", -600, 600), ("fast holder", 600, -600)]
    {
        let [holder, waiter] = world.clients().await;
        holder.clock.wall.set_skew(holder_skew);
        waiter.clock.wall.set_skew(waiter_skew);
        let guard = holder.service.lock(name).acquire().await.unwrap();
        assert_fails(world.until(waiter.service.lock(name).try_acquire()).await.0, Busy, "has it");
        let waiting = queue(world, waiter.service.lock(name)).await;
        world.pass(LEASE).await;
        waiter.clock.wall.set_skew(waiter_skew * 100);
        world.pass(LEASE).await;
        assert!(guard.is_held() && waiting.is_pending());

        holder.faults.cut_off();
        let (successor, waited) = world.until(waiting).await;
        assert!((LEASE * 3 / 4..=LEASE + POLL).contains(&waited), "{waited:?}");
        assert!(!guard.is_held() && successor.token() > guard.token());
    }
}

async fn a_late_release_or_renewal_does_not_touch_a_later_hold(world: &World) {
    for (name, reacquires) in [("by another", false), ("by itself", true)] {
        let [first, second] = world.clients().await;
        let stale = first.service.lock(name).acquire().await.unwrap();
        // Every renewal, and then the release of the lost hold, stays in the network.
        first.faults.set(|call| call.writes_lock().then_some(Fault::LandLate));
        let mut current = world.until(second.service.lock(name).acquire()).await.0.unwrap();
        if reacquires {
            current.release().await.unwrap();
            first.faults.set(|_| None);
            current = world.until(first.service.lock(name).acquire()).await.0.unwrap();
        }
        first.faults.heal();
        assert_fails(world.until(stale.release()).await.0, LockLost, "no longer held");
        world.pass(LEASE).await;
        let holders = second.service.lock(name).status().await.unwrap().holders;
        assert!(
            current.is_held()
                && holders.iter().map(|holder| holder.token).eq([Some(current.token())])
        );
    }
}

async fn a_renewal_that_returns_late_revives_nothing(world: &World) {
    let holder = world.client().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    holder.faults.set(|call| call.writes_lock().then_some(Fault::HangReply));
    world.until(guard.lost()).await;
    holder.faults.heal();
    world.pass(POLL).await;
    assert!(!guard.is_held());
}

async fn an_expired_waiter_queues_again(world: &World) {
    let [holder, frozen, behind] = world.clients().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    let first = queue(world, frozen.service.lock("l")).await;
    let second = queue(world, behind.service.lock("l")).await;
    frozen.faults.set(|_| Some(Fault::Hang));
    world.pass(LEASE + POLL * 2).await;
    guard.release().await.unwrap();
    let second = second.await;

    frozen.faults.heal();
    world.pass(POLL * 2).await;
    assert!(first.is_pending());
    second.release().await.unwrap();
    assert!(world.until(first).await.0.remaining() >= LEASE / 3);
}

async fn a_grant_that_is_heard_of_too_late_is_not_handed_out(world: &World) {
    let [slow, other] = world.clients().await;
    slow.service.lock("l").acquire().await.unwrap().release().await.unwrap();
    slow.faults.once(Call::writes_lock, Fault::HangReply);
    let granted_unawares = queue(world, slow.service.lock("l")).await;
    let (guard, waited) = world.until(other.service.lock("l").acquire()).await;
    assert!(waited >= LEASE);

    slow.faults.heal();
    world.pass(POLL * 2).await;
    assert!(granted_unawares.is_pending());
    drop(guard);
    assert!(world.until(granted_unawares).await.0.is_held());
}

/// Applies `fault` to the call about locks that has `skip` such calls before it.
fn nth(mut skip: usize, fault: Fault, only_writes: bool) -> impl FnMut(&Call) -> Option<Fault> {
    move |call| {
        let counts = call.writes_lock() || !only_writes && matches!(call, Call::ReadRecord(_));
        let is_hit = counts && skip == 0;
        skip = skip.wrapping_sub(usize::from(counts));
        is_hit.then_some(fault)
    }
}

async fn an_acquire_dropped_at_any_call_leaves_no_orphan(world: &World) {
    let [quitter, other] = world.clients().await;
    for fault in [Fault::Hang, Fault::HangReply, Fault::LandLate] {
        for (call, is_contended) in (0..6).flat_map(|call| [(call, false), (call, true)]) {
            let name = format!("{fault:?} at {call}, contended: {is_contended}");
            let holder = if is_contended {
                Some(other.service.lock(&name).acquire().await.unwrap())
            } else {
                None
            };
            quitter.faults.set(nth(call, fault, false));
            drop(queue(world, quitter.service.lock(&name)).await);
            drop(holder);
            world.pass(if fault == Fault::LandLate { POLL } else { Duration::ZERO }).await;
            quitter.faults.heal();
            world.pass(POLL).await;
            assert!(other.service.lock(&name).try_acquire().await.is_ok(), "{name}");
        }
    }
}

async fn a_lost_reply_at_any_write_never_queues_a_caller_behind_itself(world: &World) {
    let client = world.client().await;
    for (write, only_tries) in (0..3).flat_map(|write| [(write, false), (write, true)]) {
        let lock = client.service.lock(format!("{write} {only_tries}"));
        client.faults.set(nth(write, Fault::LoseReply, true));
        let (guard, waited) =
            world.until(lock.acquire_within(if only_tries { Duration::ZERO } else { LEASE })).await;
        let status = lock.status().await.unwrap();
        assert!(waited <= POLL && status.holders.len() == 1 && status.waiters.is_empty());
        world.until(guard.unwrap().release()).await.0.unwrap();
        assert!(lock.status().await.unwrap().holders.is_empty());
    }
}

async fn dead_waiters_together_cost_one_lease(world: &World) {
    let [holder, survivor, doomed @ ..] = world.clients::<7>().await;
    let guard = holder.service.lock("l").acquire().await.unwrap();
    let _dead = join_all(doomed.iter().map(|client| queue(world, client.service.lock("l")))).await;
    let waiting = queue(world, survivor.service.lock("l")).await;
    world.pass(LEASE).await;

    doomed.iter().for_each(|client| client.faults.set(|_| Some(Fault::Hang)));
    doomed.iter().for_each(|client| client.faults.drop_notices(true));
    guard.release().await.unwrap();
    let waited = world.until(waiting).await.1;
    assert!(waited <= LEASE + POLL, "{waited:?}");
}

async fn polling_stands_in_for_lost_notifications(world: &World) {
    let holder = world.client().await;
    let poll = Duration::from_secs(3);
    let deaf = world.client_with(|builder| builder.poll_interval(poll)).await;
    deaf.faults.drop_notices(true);
    let guard = holder.service.lock("l").acquire().await.unwrap();
    let waiting = queue(world, deaf.service.lock("l")).await;
    guard.release().await.unwrap();
    assert_eq!(world.until(waiting).await.1, poll);
}

async fn a_try_takes_over_only_from_a_holder_that_it_has_seen_dead(world: &World) {
    let [dead, early, trier] = world.clients().await;
    let guard = dead.service.lock("l").permits(1).acquire().await.unwrap();
    dead.faults.cut_off();
    assert_fails(early.service.lock("l").try_acquire().await, Busy, "has it");
    early.store.shutdown().await.unwrap();

    world.pass(LEASE + 5 * POLL).await;
    // A dead holder's count of permits binds nobody.
    let (taken, watched) = world.until(trier.service.lock("l").permits(2).try_acquire()).await;
    assert!(taken.unwrap().token() > guard.token());
    assert_eq!(watched, LEASE);
}

async fn an_outage_shorter_than_a_failover_costs_nothing_and_a_long_one_ends_the_wait(
    world: &World,
) {
    let clients = world.clients::<2>().await;
    let guard = clients[0].service.lock("l").acquire().await.unwrap();
    let lock = clients[1].service.lock("l");
    let waiting = world.start(async move { lock.acquire().await }).await;
    // The worst moment: just before a renewal.
    world.pass(LEASE / 4 - POLL).await;
    clients.iter().for_each(|client| client.faults.cut_off());
    // An election of 20 s, and two more to find its winner.
    world.pass(Duration::from_secs(22)).await;
    clients.iter().for_each(|client| client.faults.heal());
    world.pass(LEASE).await;
    assert!(guard.is_held() && waiting.is_pending());

    // Reads that still work must not keep the caller waiting for ever.
    clients[1].faults.set(|call| call.is_write().then_some(Fault::Refuse));
    assert_fails(world.until(waiting).await.0, Unavailable, "was not acquired");
}

async fn a_wait_shorter_than_the_lease_still_takes_over_from_the_dead(world: &World) {
    let [dead, early, hasty] = world.clients().await;
    let guard = dead.service.lock("l").acquire().await.unwrap();
    dead.collection("items").fenced(&guard).upsert("k", lockstead::json!({})).await.unwrap();
    dead.faults.cut_off();
    let lock = hasty.service.lock("l");
    let refused = world.until(early.service.lock("l").acquire_within(POLL)).await.0;
    assert_fails(refused, Busy, "gave up");
    early.store.shutdown().await.unwrap();

    world.pass(LEASE).await;
    let (taken, waited) = world.until(lock.acquire_within(POLL)).await;
    assert!(taken.is_ok() && waited == LEASE, "{taken:?} after {waited:?}");
}

async fn a_wait_shorter_than_the_stores_answer_never_calls_a_free_lock_busy(world: &World) {
    let client = world.client().await;
    let lock = client.service.lock("l");
    client.faults.set(|_| Some(Fault::Hang));
    let waiting = world.start(async move { lock.acquire_within(POLL).await }).await;
    world.pass(2 * POLL).await;
    client.faults.heal();
    waiting.await.unwrap().release().await.unwrap();

    // A grant needs its write, and the floor.
    for (name, refused) in [("unheard", "lock/named/unheard"), ("queued", "floor")] {
        let client = world.client().await;
        client.faults.set(move |call| match call {
            Call::ReadRecord(key) | Call::WriteRecord(key) if key == refused => Some(Fault::Refuse),
            _ => None,
        });
        let (refused, waited) = world.until(client.service.lock(name).acquire_within(POLL)).await;
        assert_fails(refused, Unavailable, "did not answer");
        assert!(waited <= 7 * POLL, "{waited:?}");
    }
}

async fn a_release_that_never_reaches_the_store_says_so(world: &World) {
    let client = world.client().await;
    let guard = client.service.lock("l").lease(POLL * 3).acquire().await.unwrap();
    client.faults.cut_off();
    assert_fails(world.until(guard.release()).await.0, Unavailable, "left to expire");
}
