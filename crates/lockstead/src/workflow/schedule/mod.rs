//! Schedules: a run of a graph at each tick of a cron expression, with no leader.
//!
//! A schedule is one record, which says what its next tick is. Any worker whose clock has reached
//! that tick tries to move the record on, and the one that does starts the run.

mod handle;
mod record;
mod ticker;

pub use self::handle::{ScheduleHandle, ScheduleStatus};
pub(super) use self::ticker::keep_ticking;
pub use crate::definition::schedule::{Missed, Overlap, Schedule};
use crate::definition::{
    calendar,
    schedule::{check_graph, check_name},
};
