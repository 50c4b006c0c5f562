//! Graphs and schedules as users write them. A manifest has them, and workflows run them.

pub(crate) mod calendar;
mod file;
pub(crate) mod graph;
pub(crate) mod schedule;
pub(crate) mod table;
pub(crate) mod time;
