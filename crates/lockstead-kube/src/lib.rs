//! Leader election on a Kubernetes Lease, which candidates that use client-go or Fabric8 may share.
//!
//! A [`KubeLease`] is a [`Seat`](lockstead_core::seam::Seat): give it to `Election::on`, or to
//! `Service::election_on` for terms that also fence writes to a store.
//!
//! ```no_run
//! # async fn example() -> lockstead_core::Result<()> {
//! use lockstead_core::seam::Seat;
//!
//! let seat = lockstead_kube::KubeLease::builder("compactor").connect().await?;
//! let tenure = seat.campaign().await?;
//! println!("leading as {}", tenure.leader().identity);
//! tenure.resign().await
//! # }
//! ```
//!
//! `k8s-openapi` leaves the choice of a Kubernetes version to the final program, which must
//! therefore depend on it with one version feature, such as `earliest`.

#![warn(missing_debug_implementations, unnameable_types)]

mod api;
mod builder;
mod campaign;
mod config;
mod failure;
mod names;
mod observation;
mod record;
mod seat;
mod tenure;
mod timing;

pub use builder::KubeLeaseBuilder;
pub use kube::Client;
pub use names::check_lease_name;
pub use seat::KubeLease;
pub use timing::{DEFAULT_LEASE, MAX_LEASE, MIN_LEASE};
