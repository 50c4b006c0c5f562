//! Tests of the crate as a whole that need no server.

#![cfg(feature = "embedded")]
#![allow(clippy::unwrap_used)]

mod diagnostics;
mod handles;
mod layers;
