//! Processes that step through the protocol on one record, with time and faults under control.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
};

use futures_util::future::BoxFuture;
use lockstead_core::{ErrorKind, time::Clock};

use super::*;
use crate::{
    context::{encode, millis},
    lease::{DEFAULT_LEASE, grace},
};

const LEASE: Duration = DEFAULT_LEASE;
const MOMENT: Duration = Duration::from_millis(1);

/// Milliseconds that pass only when a test says so.
#[derive(Default)]
struct ManualClock(AtomicU64);

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }

    fn wall(&self) -> Duration {
        self.now()
    }

    fn sleep_until(&self, _: Duration) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }
}

/// One lock's record, and the time.
#[derive(Clone, Default)]
struct World {
    clock: Arc<ManualClock>,
    record: Rc<RefCell<Option<Record>>>,
    floor: u64,
}

impl World {
    fn pass(&self, time: Duration) {
        self.clock.0.fetch_add(millis(time), Ordering::Relaxed);
    }

    fn process(&self, id: u64) -> Process {
        let client = Client {
            id,
            host: format!("host-{id}"),
            namespace: lockstead_core::Namespace::main_of(&"s".parse().unwrap()),
            clock: self.clock.clone(),
            poll: Duration::from_secs(1),
            deposed: Arc::default(),
        };
        let state = LockState::new(LeaseId::Named("l".into()), client.into());
        Process { world: self.clone(), state, loses_next_reply: false }
    }

    fn lock(&self) -> LockRecord {
        LockRecord::decode(self.record.borrow().as_ref()).unwrap()
    }

    fn put(&self, expect: Option<Version>, value: String) -> WriteOutcome<Version> {
        let mut record = self.record.borrow_mut();
        if record.as_ref().map(|record| record.version) != expect {
            return WriteOutcome::Conflict;
        }
        let version = Version(expect.map_or(1, |version| version.0 + 1));
        *record = Some(Record { key: "l".into(), version, value });
        WriteOutcome::Applied(version)
    }

    /// Does to the record what a holder's first fenced write does.
    fn arm_fence(&self, id: u64) {
        let mut lock = self.lock();
        lock.entries[0].fence = Some(id);
        let version = self.record.borrow().as_ref().map(|record| record.version);
        assert_ne!(self.put(version, encode(&lock)), WriteOutcome::Conflict);
    }
}

struct Process {
    world: World,
    state: LockState,
    loses_next_reply: bool,
}

/// One call to acquire.
struct Caller {
    ticket: u64,
    answer: oneshot::Receiver<Result<Granted>>,
}

impl Caller {
    fn grant(&mut self) -> Option<Granted> {
        self.answer.try_recv().ok().map(Result::unwrap)
    }

    fn refusal(&mut self) -> Option<ErrorKind> {
        Some(self.answer.try_recv().ok()?.err()?.kind())
    }
}

impl Process {
    fn ask(&mut self, request: LockRequest) -> Caller {
        let (sender, answer) = oneshot::channel();
        Caller { ticket: self.state.join(request, sender).unwrap(), answer }
    }

    fn wait(&mut self) -> Caller {
        self.ask(LockRequest::default())
    }

    /// Takes a lock that is free.
    fn hold(&mut self) -> (Caller, Granted) {
        let mut caller = self.wait();
        self.run();
        let grant = caller.grant().unwrap();
        (caller, grant)
    }

    /// Takes one step as the driver would, and names it. `None` if there is nothing to do now.
    fn step(&mut self) -> Option<&'static str> {
        let record = self.world.record.borrow().clone();
        Some(match self.state.next_step() {
            LockStep::Peek => self.state.on_read(record, false).map(|()| "peek").unwrap(),
            LockStep::Confirm => self.state.on_read(record, true).map(|()| "confirm").unwrap(),
            LockStep::ReadFloor => {
                self.state.on_floor(self.world.floor);
                "read floor"
            }
            LockStep::DeleteFence(id) => {
                self.state.on_fence_deleted(id);
                "delete fence"
            }
            LockStep::Write(write, record) => self.write(write, record),
            LockStep::Sleep(until) if until <= self.world.clock.now() => return self.step(),
            LockStep::Sleep(_) | LockStep::Exit => return None,
        })
    }

    fn write(&mut self, write: RecordWrite, record: LockRecord) -> &'static str {
        let outcome = self.world.put(write.expect, write.value);
        if std::mem::take(&mut self.loses_next_reply) {
            self.state.on_doubt(write.expect);
            self.state.on_failure(&Error::outcome_unknown("lost"), LEASE);
            return "lost reply";
        }
        self.state.on_written(outcome, record, write.durability);
        match (outcome, write.durability) {
            (WriteOutcome::Conflict, _) => "conflict",
            (_, Durability::Durable) => "durable write",
            _ => "write",
        }
    }

    /// Takes steps until there is nothing to do now.
    fn run(&mut self) -> Vec<&'static str> {
        let steps: Vec<_> = std::iter::from_fn(|| self.step()).take(100).collect();
        assert!(steps.len() < 100, "it never rests: {steps:?}");
        steps
    }
}

#[test]
fn a_new_lock_is_granted_durably_above_the_floor() {
    let world = World { floor: 700, ..World::default() };
    let mut process = world.process(1);
    let mut caller = process.wait();
    assert_eq!(process.run(), ["peek", "write", "read floor", "durable write"]);
    assert_eq!(caller.grant().unwrap().token, 701);
}

#[test]
fn a_lock_that_was_just_used_costs_one_write_each_way() {
    let mut process = World::default().process(1);
    let (first, earlier) = process.hold();
    process.state.leave(first.ticket, false, None);
    assert_eq!(process.run(), ["write"]);

    let mut second = process.wait();
    assert_eq!(process.run(), ["durable write"]);
    assert!(second.grant().unwrap().token > earlier.token);
}

#[test]
fn a_release_grants_to_the_head_of_the_queue_which_must_confirm_it() {
    let world = World::default();
    let [mut holder, mut second, mut third] = [1, 2, 3].map(|id| world.process(id));
    let (caller, _) = holder.hold();
    let mut next = second.wait();
    second.run();
    let mut last = third.wait();
    third.run();

    holder.state.leave(caller.ticket, false, None);
    assert_eq!(holder.run().last(), Some(&"durable write"));
    second.state.on_notice(None);
    third.state.on_notice(None);
    assert_eq!(second.step(), Some("peek"));
    assert_eq!(second.step(), Some("confirm"));
    assert!(next.grant().is_none(), "a peek proves nothing");
    second.run();
    third.run();
    assert!(next.grant().is_some());
    assert!(last.grant().is_none());
}

#[test]
fn a_holder_stops_relying_on_its_lease_before_a_waiter_takes_over() {
    let world = World::default();
    let (_caller, held) = world.process(1).hold();
    let mut rival = world.process(2);
    let mut waiter = rival.wait();
    rival.run();

    world.pass(LEASE - grace(LEASE) - MOMENT);
    assert_eq!(held.deadline.remaining(), MOMENT);
    world.pass(grace(LEASE));
    rival.run();
    assert!(waiter.grant().is_none());

    world.pass(MOMENT);
    rival.run();
    assert!(waiter.grant().unwrap().token > held.token);
    assert_eq!(rival.state.client.deposed.load(Ordering::Relaxed), 1);
}

#[test]
fn a_holder_that_renews_is_never_deposed() {
    let world = World::default();
    let [mut holder, mut rival] = [1, 2].map(|id| world.process(id));
    let (_caller, held) = holder.hold();
    let mut waiter = rival.wait();
    for _ in 0..12 {
        rival.run();
        world.pass(LEASE / 4);
        assert_eq!(holder.run().last(), Some(&"durable write"));
    }
    assert!(waiter.grant().is_none());
    assert_eq!(held.deadline.remaining(), LEASE - grace(LEASE));
}

#[test]
fn a_takeover_revokes_then_deletes_the_fence_and_only_then_grants() {
    let world = World::default();
    let _held = world.process(1).hold();
    world.arm_fence(9);
    let mut rival = world.process(2);
    let mut waiter = rival.wait();
    rival.run();

    world.pass(LEASE);
    while rival.step().unwrap() != "delete fence" {}
    let lock = world.lock();
    assert!(lock.entries[0].revoked);
    assert_eq!(lock.holders().map(|holder| holder.client).collect::<Vec<_>>(), [1]);
    assert!(waiter.grant().is_none());
    rival.run();
    assert!(waiter.grant().is_some());
}

#[test]
fn a_holder_that_releases_deletes_its_own_fence_first() {
    let world = World::default();
    let mut holder = world.process(1);
    let (caller, _) = holder.hold();
    world.arm_fence(9);
    holder.state.leave(caller.ticket, true, None);
    assert_eq!(holder.run(), ["conflict", "peek", "delete fence", "write"]);
    assert_eq!(world.lock().entries, []);
}

#[test]
fn a_grant_whose_reply_is_lost_is_read_back_and_not_made_twice() {
    let world = World::default();
    let mut process = world.process(1);
    let (first, _) = process.hold();
    process.state.leave(first.ticket, false, None);
    process.run();

    let mut caller = process.wait();
    process.loses_next_reply = true;
    assert_eq!(process.run(), ["lost reply", "peek", "confirm"]);
    let tokens: Vec<_> = world.lock().entries.iter().map(|entry| entry.token).collect();
    assert_eq!(tokens, [Some(caller.grant().unwrap().token)]);
}

#[test]
fn a_try_is_refused_by_a_live_holder_and_writes_nothing() {
    let world = World::default();
    let _held = world.process(1).hold();
    let mut rival = world.process(2);
    let mut caller = rival.ask(LockRequest { intent: Intent::Try, ..LockRequest::default() });
    assert_eq!(rival.run(), ["peek"]);
    assert_eq!(caller.refusal(), Some(ErrorKind::Busy));
}

#[test]
fn the_lock_is_relayed_within_a_process_unless_a_fence_may_be_in_use() {
    for may_have_fence in [false, true] {
        let mut process = World::default().process(1);
        let first = process.wait();
        let mut second = process.wait();
        process.run();
        process.state.leave(first.ticket, may_have_fence, None);
        assert_eq!(second.grant().is_some(), !may_have_fence);
    }
}

#[test]
fn a_waiter_gives_up_on_a_failing_store_and_a_holder_does_not() {
    let world = World::default();
    let mut process = world.process(1);
    let (_caller, held) = process.hold();
    let mut waiter = process.wait();
    let timeout = Duration::from_secs(3);
    for expected in [None, Some(ErrorKind::Unavailable)] {
        process.state.on_failure(&Error::unavailable("away"), timeout);
        assert_eq!(waiter.refusal(), expected);
        world.pass(timeout);
    }
    assert!(!held.deadline.remaining().is_zero());

    process.state.on_failure(&Error::shut_down(), timeout);
    assert!(held.deadline.remaining().is_zero());
}

#[test]
fn a_detached_grant_is_renewed_and_released_through_another_process() {
    let world = World::default();
    let [mut first, mut second] = [1, 2].map(|id| world.process(id));
    let mut caller = first.ask(LockRequest { id: Some("r".into()), ..LockRequest::default() });
    first.run();
    let token = caller.grant().unwrap().token;

    let mut send = |action| {
        let mut answer = second.state.queue_detached_op(action, token);
        second.run();
        answer.try_recv().unwrap().map_err(|error| error.kind())
    };
    assert_eq!(send(DetachedAction::Renew), Ok(LEASE - grace(LEASE)));
    assert_eq!(send(DetachedAction::Release), Ok(Duration::ZERO));
    assert_eq!(send(DetachedAction::Renew), Err(ErrorKind::LockLost));
}
