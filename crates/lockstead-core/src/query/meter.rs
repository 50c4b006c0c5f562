//! Counting the work and memory of evaluation, and stopping it.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use serde_json::Value;

use super::compare::sorting_cost;
use crate::{Error, MemoryAccount, Reservation, Result, value};

/// The most work for one clause on one row. A step takes some tens of nanoseconds.
pub(super) const MAX_STEPS: usize = 1 << 24;

/// How many bytes can be copied, compared or searched in one step.
pub(super) const BYTES_PER_STEP: usize = 32;

/// How often a cancellation is noticed.
const STEPS_PER_CHECK: usize = 1 << 14;

/// Memory is reserved in pieces of at least this size.
const RESERVATION_BYTES: usize = 64 << 10;

/// Counts the steps and the copies of the evaluations that are [given it](super::Row::metered).
#[derive(Debug)]
pub struct Meter {
    steps: Cell<usize>,
    /// The count of steps at which the limits are next looked at.
    next_check: Cell<usize>,
    clause_began: Cell<usize>,
    max_steps: usize,
    is_cancelled: Option<Arc<AtomicBool>>,
    copied: Cell<usize>,
    memory: RefCell<Reservation>,
    failure: RefCell<Option<Error>>,
}

impl Default for Meter {
    fn default() -> Self {
        Self::up_to(usize::MAX)
    }
}

impl Meter {
    /// A meter that fails evaluation after this many steps in all.
    pub fn up_to(max_steps: usize) -> Self {
        Self {
            steps: Cell::new(0),
            next_check: Cell::new(max_steps.min(STEPS_PER_CHECK)),
            clause_began: Cell::new(0),
            max_steps,
            is_cancelled: None,
            copied: Cell::new(0),
            memory: RefCell::new(MemoryAccount::default().empty()),
            failure: RefCell::new(None),
        }
    }

    /// A meter that reserves memory for what is copied, and fails evaluation once a flag is set.
    pub fn cancellable(memory: &MemoryAccount, is_cancelled: Arc<AtomicBool>) -> Self {
        let memory = RefCell::new(memory.empty());
        // The first step looks at the flag, so that many short evaluations stop too.
        Self {
            memory,
            is_cancelled: Some(is_cancelled),
            next_check: Cell::new(0),
            ..Self::default()
        }
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> usize {
        self.steps.get()
    }

    /// Whether more steps were asked for than [`up_to`](Self::up_to) allowed.
    pub fn is_exhausted(&self) -> bool {
        self.steps() > self.max_steps
    }

    /// The memory that covers every copy, for whoever keeps the results.
    pub fn into_reservation(self) -> Reservation {
        self.memory.into_inner()
    }

    /// Counts memory that is about to be allocated, outside evaluation.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.allocate(bytes);
        self.outcome()
    }

    /// Counts a copy of a value that is about to be made, and makes it.
    pub(super) fn copy_of(&self, value: &Value) -> Option<Value> {
        self.copy(value::size(value)).map(|()| value.clone())
    }

    /// Bytes that are equal, and sort, as values do. `None` says to stop instead.
    pub(super) fn sort_bytes(&self, value: Option<&Value>) -> Option<Vec<u8>> {
        self.spend(value.map_or(0, sorting_cost))?;
        // The bytes grow by doubling.
        self.copy(2 * value.map_or(0, value::size))?;
        Some(value::sort_bytes(value))
    }

    /// Evaluates one clause. Its output means nothing if it was stopped.
    pub(super) fn clause<T>(&self, evaluate: impl FnOnce() -> T) -> Result<T> {
        self.clause_began.set(self.steps());
        let output = evaluate();
        self.outcome().map(|()| output)
    }

    /// Counts work that is about to be done. `None` says to stop instead.
    pub(super) fn spend(&self, steps: usize) -> Option<()> {
        self.steps.set(self.steps().saturating_add(steps));
        if self.steps() <= self.next_check.get() { Some(()) } else { self.check() }
    }

    /// Counts a copy that is about to be made. `None` says to stop instead.
    pub(super) fn copy(&self, bytes: usize) -> Option<()> {
        self.spend(bytes / (2 * BYTES_PER_STEP))?;
        self.allocate(bytes)
    }

    fn allocate(&self, bytes: usize) -> Option<()> {
        self.copied.set(self.copied.get().saturating_add(bytes));
        let mut memory = self.memory.borrow_mut();
        match self.copied.get().saturating_sub(memory.bytes()) {
            0 => Some(()),
            lacking => {
                memory.grow(lacking.max(RESERVATION_BYTES)).map_or_else(|e| self.fail(e), Some)
            }
        }
    }

    fn check(&self) -> Option<()> {
        if self.failure.borrow().is_some() {
            return None;
        }
        if self.is_cancelled.as_ref().is_some_and(|flag| flag.load(Relaxed)) {
            return self.fail(Error::unavailable("query: it was cancelled"));
        }
        if self.is_exhausted() || self.steps() - self.clause_began.get() > MAX_STEPS {
            return self.fail(Error::invalid(
                "query: one row takes over the limit of 16 million steps; nest or repeat less",
            ));
        }
        self.next_check.set(self.max_steps.min(self.steps() + STEPS_PER_CHECK));
        Some(())
    }

    fn fail(&self, error: Error) -> Option<()> {
        self.failure.borrow_mut().get_or_insert(error);
        self.next_check.set(0);
        None
    }

    fn outcome(&self) -> Result<()> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }
}
