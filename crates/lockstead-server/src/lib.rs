//! Lockstead's HTTP API.
