//! The manual's Rust examples, compiled and run as doctests.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/documents.md")]
#[doc = include_str!("../docs/kubernetes.md")]
#[doc = include_str!("../docs/locks.md")]
#[doc = include_str!("../docs/queries.md")]
#[doc = include_str!("../docs/replication.md")]
#[doc = include_str!("../docs/repositories.md")]
#[doc = include_str!("../docs/schedules.md")]
#[doc = include_str!("../docs/workflows.md")]
struct Manual;
