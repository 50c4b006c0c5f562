//! The twelve workloads, and their targets.

use serde::Serialize;

/// How many documents each side holds.
pub const OBJECTS: usize = 10_000;

/// What a task does in one cycle.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    /// Takes the lock and releases it.
    Lock,
    /// Takes it, reads its document, writes that with a higher counter, and releases.
    Write,
    /// The same through `Service::transaction`, on a side that has one.
    Transaction,
    /// Only reads its document, under no lock.
    Get,
}

/// Which lock a cycle takes.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Names {
    One,
    /// A new name each time.
    Fresh,
    /// That of a random document.
    Objects,
}

/// Task `n` belongs to process `n % processes`.
#[derive(Clone, Copy, Serialize)]
pub struct Shape {
    pub work: Work,
    pub tasks: usize,
    pub processes: usize,
    pub names: Names,
}

impl Shape {
    /// Whether the lock passes from process to process.
    pub fn is_handover(self) -> bool {
        self.names == Names::One && self.processes > 1
    }
}

pub struct Case {
    pub name: &'static str,
    pub shape: Shape,
    pub mongodb_target: f64,
    pub embedded_target: f64,
}

const fn case(
    name: &'static str,
    (work, tasks, processes, names): (Work, usize, usize, Names),
    [mongodb_target, embedded_target]: [f64; 2],
) -> Case {
    Case { name, shape: Shape { work, tasks, processes, names }, mongodb_target, embedded_target }
}

pub const LOCK_SAME: Case = case("lock.same", (Work::Lock, 1, 1, Names::One), [5.0, 5.0]);
pub const WRITE_OBJECTS: Case =
    case("write.objects", (Work::Write, 64, 1, Names::Objects), [2.5, 6.0]);

pub const CASES: [Case; 12] = [
    LOCK_SAME,
    case("lock.fresh", (Work::Lock, 1, 1, Names::Fresh), [1.7, 6.0]),
    case("lock.objects", (Work::Lock, 64, 1, Names::Objects), [3.0, 6.0]),
    case("lock.handover", (Work::Lock, 8, 8, Names::One), [0.45, 1.5]),
    case("write.same", (Work::Write, 1, 1, Names::One), [1.0, 4.0]),
    case("write.fresh", (Work::Write, 1, 1, Names::Objects), [0.9, 4.0]),
    WRITE_OBJECTS,
    case("write.fleet", (Work::Write, 64, 8, Names::Objects), [0.9, 2.0]),
    case("write.crowd", (Work::Write, 64, 1, Names::One), [0.9, 4.0]),
    case("write.handover", (Work::Write, 8, 8, Names::One), [0.75, 2.0]),
    case("transaction.one", (Work::Transaction, 1, 1, Names::Objects), [1.3, 4.0]),
    case("transaction.objects", (Work::Transaction, 64, 1, Names::Objects), [2.5, 6.0]),
];
