//! One object of an archive's log. Pure.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{
    catalog::Catalog,
    object::{Checked, Damage, record_name},
};
use crate::replica::{Entry, Standing};

/// How far the archive had come with a record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tip {
    /// The record's number, from 1.
    pub sequence: u64,
    /// The store as of the last commit.
    pub standing: Standing,
    /// That commit's time.
    pub time: Option<SystemTime>,
    /// About how many bytes of commits all records so far have held.
    pub bytes: u64,
}

impl Tip {
    pub(super) fn position(&self) -> u64 {
        self.standing.position
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub tip: Tip,
    /// The number of the record with the catalog that is in force. It may be this one.
    pub catalog_at: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<Catalog>,
    #[serde(skip)]
    pub entries: Vec<Entry>,
}

impl Record {
    pub(super) fn name(&self) -> String {
        record_name(self.tip.sequence)
    }

    /// A line of JSON, and then the entries.
    pub(super) fn encode(&self) -> lockstead_core::Result<Vec<u8>> {
        let mut bytes = format!("{}\n", serde_json::json!(self)).into_bytes();
        bytes.extend(Entry::pack(&self.entries)?);
        Ok(bytes)
    }

    pub(super) fn decode(sequence: u64, bytes: &[u8]) -> Checked<Self> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Damage::new(&record_name(sequence), format!("is damaged: {cause}"))
        };
        let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
        let line = parts.next().unwrap_or_default();
        let mut record: Self = serde_json::from_slice(line).map_err(|error| damaged(&error))?;
        record.entries =
            Entry::unpack(parts.next().unwrap_or_default()).map_err(|error| damaged(&error))?;
        let is_consistent = record.tip.sequence == sequence
            && record.catalog_at <= sequence
            && record.entries.last().is_none_or(|last| last.hash() == record.tip.standing.hash);
        if is_consistent { Ok(record) } else { Err(damaged(&"it contradicts itself")) }
    }
}
