//! Turning a write's operations into its journal entry.

use lockstead_core::Namespace;
use rusqlite::Connection;

use super::{
    Hash, Operation,
    entry::Payload,
    log::{self, Head},
    standing::Local,
};
use crate::error::SqlResult;

/// The buffers keep this much between writes, so that an ordinary one allocates neither.
const KEPT_BYTES: usize = 64 << 10;
const KEPT_OPERATIONS: usize = 64;

/// What the writer keeps from one entry to the next.
#[derive(Default)]
pub(crate) struct Recorder {
    /// An empty list for the next write to fill.
    pub operations: Vec<Operation>,
    bytes: Vec<u8>,
    /// The last entry that it made, which saves reading that entry's time back.
    last_hash: Option<Hash>,
    /// The time of the open transaction's entries, or else of that last one.
    time: u64,
}

impl Recorder {
    /// Chooses the time of a transaction's entries: `now`, unless the journal has a later one.
    pub(crate) fn begin(
        &mut self,
        connection: &Connection,
        head: &Head,
        now: u64,
    ) -> SqlResult<()> {
        if self.last_hash.take() != Some(head.hash) {
            self.time = log::time_at(connection, head.position)?.unwrap_or(0);
        }
        self.time = self.time.max(now);
        Ok(())
    }

    /// Appends an entry, and returns the topics that it notifies.
    pub(crate) fn append(
        &mut self,
        connection: &Connection,
        (head, local): (&mut Head, &Local),
        (namespace, operations): (&Namespace, Vec<Operation>),
        synced: bool,
    ) -> SqlResult<Vec<String>> {
        let payload = Payload { namespace: namespace.clone(), operations, time: Some(self.time) };
        self.bytes.clear();
        payload.encode_into(&mut self.bytes)?;
        head.append(connection, local, (&payload, &self.bytes), synced)?;
        self.last_hash = Some(head.hash);

        let topics = payload.topics().cloned().collect();
        self.operations = payload.operations;
        self.operations.clear();
        self.operations.shrink_to(KEPT_OPERATIONS);
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        Ok(topics)
    }
}
