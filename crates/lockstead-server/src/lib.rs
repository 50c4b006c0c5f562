//! Lockstead over HTTP, for services in any language: documents, queries, locks, elections and
//! workflows on any store, with metrics and a dashboard. `lockstead serve` runs it.
//!
//! The server keeps nothing that a client depends on, so any instance can serve any request.

#![warn(missing_debug_implementations, unnameable_types)]

mod access;
mod app;
mod connection;
mod dashboard;
mod extract;
mod listener;
mod memory;
mod metrics;
mod observers;
mod problem;
mod routes;
mod tls;
mod transport;

pub use self::{
    access::Tokens,
    app::Limits,
    listener::Server,
    memory::MIN_MEMORY_BYTES,
    tls::{Certificate, Tls},
    transport::HttpTransport,
};
