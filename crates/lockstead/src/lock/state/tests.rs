//! Processes that step through the protocol on one record, with time and faults under control.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use futures_util::future::BoxFuture;
use lockstead_core::{
    ErrorKind,
    seam::{Record, WriteOutcome},
    time::Clock,
};

use super::*;
use crate::{
    context::{durable_write, millis, random_id},
    lease::{DEFAULT_LEASE, grace},
    lock::floor::{Floor, NOTICE},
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
    floor: Rc<Cell<u64>>,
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
            has_round_trips: true,
            may_keep: true,
            last_step: Default::default(),
            floor: Default::default(),
            shared_fence: Arc::default(),
        };
        client.shared_fence.set(100 + id);
        let state = LockState::new(LeaseId::Named("l".into()), client.into());
        Process { world: self.clone(), state, loses_next_reply: false }
    }

    fn lock(&self) -> LockRecord {
        LockRecord::decode(self.record.borrow().as_ref()).unwrap()
    }

    fn put(&self, write: RecordWrite) -> WriteOutcome<Version> {
        let mut record = self.record.borrow_mut();
        if !write.accepts(record.as_ref()) {
            return WriteOutcome::Conflict;
        }
        let version = Version(random_id());
        *record = Some(Record { key: write.key, version, value: write.value });
        WriteOutcome::Applied(version)
    }

    /// Does to the record what arming a fence does.
    fn arm_fence(&self, id: u64) {
        let mut lock = self.lock();
        lock.entries[0].fence = Some(id);
        let version = self.record.borrow().as_ref().map(|record| record.version);
        assert_ne!(self.put(durable_write("l", version, &lock)), WriteOutcome::Conflict);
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
        Some(match self.state.next_step(Some(0)) {
            LockStep::Peek => self.state.on_read(record, false).map(|()| "peek").unwrap(),
            LockStep::Confirm => self.state.on_read(record, true).map(|()| "confirm").unwrap(),
            LockStep::ReadFloor => {
                self.read_floor();
                "read floor"
            }
            LockStep::CreateSharedFence => unreachable!("each process starts with one"),
            LockStep::Discard(_, record) => {
                *self.world.record.borrow_mut() = None;
                self.state.on_written(WriteOutcome::Applied(None), record, Durability::Relaxed);
                "discard"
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
        let RecordWrite { expect, durability, .. } = write;
        let outcome = self.world.put(write);
        if std::mem::take(&mut self.loses_next_reply) {
            self.state.on_doubt(expect, &record);
            self.state.on_failure(&Error::outcome_unknown("lost"), LEASE);
            return "lost reply";
        }
        self.state.on_written(outcome.map(Some), record, durability);
        match (outcome, durability) {
            (WriteOutcome::Conflict, _) => "conflict",
            (_, Durability::Durable) => "durable write",
            _ => "write",
        }
    }

    fn read_floor(&self) {
        let mut floor = Floor::default();
        floor.raise(self.world.floor.get());
        let Client { id, clock, floor: known, .. } = &*self.state.client;
        known.lock().learn(&floor, *id, false, [clock.now(); 2]);
    }

    /// Takes the lock and releases it, a moment later, and returns the token and the steps.
    fn cycle(&mut self) -> (u64, Vec<&'static str>) {
        self.world.pass(MOMENT);
        let mut caller = self.wait();
        let mut steps = self.run();
        let token = caller.grant().unwrap().fence.token();
        self.state.leave(caller.ticket, None);
        steps.extend(self.run());
        (token, steps)
    }

    /// Cycles until the grant is kept, and returns the last token.
    fn keep(&mut self) -> u64 {
        let token = (0..4).map(|_| self.cycle().0).max().unwrap();
        assert!(self.world.lock().entries[0].kept_through.is_some());
        token
    }

    /// Takes steps until there is nothing to do now.
    fn run(&mut self) -> Vec<&'static str> {
        let steps: Vec<_> = std::iter::from_fn(|| self.step()).take(100).collect();
        assert!(steps.len() < 100, "it never rests: {steps:?}");
        steps
    }
}

#[test]
fn a_free_lock_is_granted_by_one_write_whether_or_not_it_has_a_record() {
    let world = World::default();
    world.floor.set(7000);
    for (id, token) in [(1, 7001), (2, 9000)] {
        let mut process = world.process(id);
        process.read_floor();
        assert_eq!(process.cycle(), (token, vec!["durable write", "write"]));
        world.pass(7 * MOMENT);
    }
}

#[test]
fn a_token_is_replaced_if_the_floor_has_passed_it_unseen() {
    let world = World::default();
    let mut process = world.process(1);
    process.read_floor();
    world.floor.set(1 << 40);
    world.pass(NOTICE);
    let (token, steps) = process.cycle();
    assert_eq!(steps, ["durable write", "read floor", "durable write", "write"]);
    assert_eq!(token, (1 << 40) + 1);
}

#[test]
fn a_provisional_grant_needs_no_flush_and_leaves_no_record() {
    let mut process = World::default().process(1);
    process.read_floor();
    let mut caller = process.ask(LockRequest { is_provisional: true, ..LockRequest::default() });
    assert_eq!(process.run(), ["write"]);
    assert!(caller.grant().unwrap().fence.is_provisional());
    process.state.leave(caller.ticket, None);
    assert_eq!(process.run(), ["discard"]);
}

#[test]
fn a_lock_that_was_just_used_costs_one_write_each_way() {
    let mut process = World::default().process(1);
    let (first, earlier) = process.hold();
    process.state.leave(first.ticket, None);
    assert_eq!(process.run(), ["write"]);

    let mut second = process.wait();
    assert_eq!(process.run(), ["durable write"]);
    assert!(second.grant().unwrap().fence.token() > earlier.fence.token());
}

#[test]
fn a_hand_over_needs_no_flush_unless_the_fence_has_left_its_process() {
    for (is_exposed, release, wait) in
        [(false, "write", &["peek"][..]), (true, "durable write", &["peek", "confirm"])]
    {
        let world = World::default();
        let [mut holder, mut second, mut third] = [1, 2, 3].map(|id| world.process(id));
        let (caller, held) = holder.hold();
        let mut next = second.wait();
        second.run();
        let mut last = third.wait();
        third.run();

        let _text = is_exposed.then(|| held.fence.to_string());
        holder.state.leave(caller.ticket, None);
        assert_eq!(holder.run().last(), Some(&release));
        second.state.on_notice(None);
        third.state.on_notice(None);
        assert_eq!(second.run(), wait);
        third.run();
        assert!(next.grant().is_some());
        assert!(last.grant().is_none());
    }
}

#[test]
fn a_hand_over_that_a_failover_takes_back_lets_nobody_else_in() {
    let world = World::default();
    let [mut first, mut second, mut third] = [1, 2, 3].map(|id| world.process(id));
    let (caller, _) = first.hold();
    let mut next = second.wait();
    second.run();
    let durable = world.record.borrow().clone();
    first.state.leave(caller.ticket, None);
    first.run();
    second.state.on_notice(None);
    second.run();
    let held = next.grant().unwrap();

    *world.record.borrow_mut() = durable;
    let mut last = third.wait();
    for _ in 0..8 {
        third.run();
        world.pass(LEASE / 4);
        second.run();
    }
    assert!(last.grant().is_none() && !held.deadline.remaining().is_zero());
    assert_eq!(world.lock().entries[0].token, Some(held.fence.token()));
}

#[test]
fn a_lock_that_is_taken_over_and_over_is_kept_and_soon_given_back() {
    let world = World::default();
    let mut process = world.process(1);
    let token = process.keep();
    assert_eq!(process.cycle(), (token + 1, vec![]));
    world.pass(3 * MOMENT);
    assert_eq!(process.run(), ["write"]);
    assert_eq!(world.lock().entries, []);
}

#[test]
fn a_keeper_that_goes_on_taking_the_lock_makes_way_for_a_rival() {
    let world = World::default();
    let [mut keeper, mut rival] = [1, 2].map(|id| world.process(id));
    keeper.keep();
    let mut waiter = rival.wait();
    rival.run();
    let mut last = 0;
    for _ in 0..5 {
        last = keeper.cycle().0;
    }
    rival.state.on_notice(None);
    rival.run();
    assert!(waiter.grant().unwrap().fence.token() > last);
}

#[test]
fn processes_that_keep_coming_back_hand_over_and_queue_again_with_one_write() {
    let world = World::default();
    let mut processes = [1, 2].map(|id| world.process(id));
    let mut callers = processes.each_mut().map(|process| (process.wait(), process.run()).0);
    for turn in 0..12 {
        let (process, caller) = (&mut processes[turn % 2], &mut callers[turn % 2]);
        process.state.on_notice(None);
        process.run();
        caller.grant().unwrap();
        world.pass(MOMENT);
        let (done, mut release) = oneshot::channel();
        process.state.leave(caller.ticket, Some(done));
        let is_early = release.try_recv() == Err(oneshot::error::TryRecvError::Closed);
        assert_eq!(is_early, turn >= 6);
        assert_eq!(world.lock().entries[0].may_outlast_release(), is_early);
        *caller = process.wait();
        let steps: Vec<_> = std::iter::from_fn(|| process.step()).take(3).collect();
        assert!(turn < 8 || steps[0] == "durable write", "{steps:?}");
    }
}

#[test]
fn a_try_waits_for_a_kept_lock_and_is_refused_only_if_that_is_held() {
    for is_held in [false, true] {
        let world = World::default();
        let [mut keeper, mut rival] = [1, 2].map(|id| world.process(id));
        keeper.keep();
        let _holder = is_held.then(|| keeper.wait());
        let mut caller = rival.ask(LockRequest { intent: Intent::Try, ..LockRequest::default() });
        for _ in 0..70 {
            rival.run();
            world.pass(MOMENT);
            keeper.run();
        }
        let answer = caller.answer.try_recv().unwrap();
        assert_eq!(answer.err().map(|error| error.kind()), is_held.then_some(ErrorKind::Busy));
    }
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
    assert!(waiter.grant().unwrap().fence.token() > held.fence.token());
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
    while !rival.state.deleted_fences.contains(&9) {
        rival.step().unwrap();
    }
    assert!(rival.state.deleted_fences.contains(&101), "the holder's shared record");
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
    holder.state.leave(caller.ticket, None);
    assert_eq!(holder.run(), ["conflict", "peek", "delete fence", "write"]);
    assert_eq!(world.lock().entries, []);
}

#[test]
fn a_grant_whose_reply_is_lost_is_read_back_and_not_made_twice() {
    let world = World::default();
    let mut process = world.process(1);
    let (first, _) = process.hold();
    process.state.leave(first.ticket, None);
    process.run();

    let mut caller = process.wait();
    process.loses_next_reply = true;
    assert_eq!(process.run(), ["lost reply", "peek", "confirm"]);
    let tokens: Vec<_> = world.lock().entries.iter().map(|entry| entry.token).collect();
    assert_eq!(tokens, [Some(caller.grant().unwrap().fence.token())]);
}

#[test]
fn a_try_is_refused_by_a_live_holder_and_leaves_nothing() {
    let world = World::default();
    let _held = world.process(1).hold();
    let mut rival = world.process(2);
    let mut caller = rival.ask(LockRequest { intent: Intent::Try, ..LockRequest::default() });
    assert_eq!(rival.run(), ["conflict", "peek"]);
    assert_eq!(caller.refusal(), Some(ErrorKind::Busy));
}

#[test]
fn the_lock_is_relayed_within_a_process_unless_its_fence_has_left_it() {
    for is_exposed in [false, true] {
        let mut process = World::default().process(1);
        let mut first = process.wait();
        let mut second = process.wait();
        process.run();
        let _text = is_exposed.then(|| first.grant().unwrap().fence.to_string());
        process.state.leave(first.ticket, None);
        assert_eq!(second.grant().is_some(), !is_exposed);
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
    let token = caller.grant().unwrap().fence.token();

    let mut send = |action| {
        let mut answer = second.state.queue_detached_op(action, token);
        second.run();
        answer.try_recv().unwrap().map_err(|error| error.kind())
    };
    assert_eq!(send(DetachedAction::Renew), Ok(LEASE - grace(LEASE)));
    assert_eq!(send(DetachedAction::Release(None)), Ok(Duration::ZERO));
    assert_eq!(send(DetachedAction::Renew), Err(ErrorKind::LockLost));
}
