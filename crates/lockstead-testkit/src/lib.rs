//! What Lockstead is tested with: one [conformance] suite that every back end passes whole, a
//! [fault wrapper](faults) at the seam, clocks that tests control, real servers on loopback, and a
//! [simulated Couchbase cluster](couchbase_sim).

// Everything here is test code, where a panic is the report.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

pub mod clock;
pub mod conformance;
pub mod couchbase_sim;
pub mod faults;
pub mod harness;
pub mod kube_apiserver;
pub mod kube_faults;
pub mod links;
pub mod model;
pub mod mongod;
pub mod s3;
pub mod server;
pub mod world;
