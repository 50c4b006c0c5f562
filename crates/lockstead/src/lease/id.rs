//! What a lease is on, and the key of its record.

use std::fmt;

use lockstead_core::{CollectionName, Error, Key, Result};
use serde::{Deserialize, Serialize};

/// The most bytes in a lock's name, which may be any text.
pub const MAX_NAME_BYTES: usize = 1024;

/// The keys of all lock records lie between these.
pub(crate) const LOCK_KEYS: [&str; 2] = ["lock/", "lock0"];

/// The keys of all records with a run's state, and so with its tasks' claims, lie between these.
pub(crate) const RUN_STATE_KEYS: [&str; 2] = ["workflow/live/", "workflow/live0"];

pub(crate) fn run_state_key(live: u64) -> String {
    format!("{}{live:x}", RUN_STATE_KEYS[0])
}

/// Each kind has names of its own, so that no name that a user picks can clash with another kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LeaseId {
    Named(String),
    Document(String),
    Election(String),
    /// The fence of an election that is held outside the store.
    Seat(String),
    /// The turn at a server's management interface.
    Turn(String),
    /// The tasks of a run, by its id and its live record. Only a fence names this.
    Task(String, u64),
}

impl LeaseId {
    pub(crate) fn document(collection: &CollectionName, key: &Key) -> Self {
        // Other keys have several spellings, such as 1 and 1.0, which must share a lock.
        Self::Document(match key.as_str() {
            Some(text) => format!("{collection}/{text}"),
            None => format!("{collection}#{:.32}", blake3::hash(key.as_bytes()).to_hex()),
        })
    }

    pub(crate) fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Named(name) => ("named", name),
            Self::Document(name) => ("document", name),
            Self::Election(name) => ("election", name),
            Self::Seat(name) => ("seat", name),
            Self::Turn(name) => ("turn", name),
            Self::Task(run, _) => ("task", run),
        }
    }

    /// Whether it may pass on before its record durably says so. Others ask the record who leads.
    pub(crate) fn is_relayed(&self) -> bool {
        matches!(self, Self::Named(_) | Self::Document(_))
    }

    pub(crate) fn key(&self) -> String {
        if let Self::Task(_, live) = self {
            return run_state_key(*live);
        }
        let (kind, name) = self.parts();
        [LOCK_KEYS[0], kind, "/", name].concat()
    }

    pub(crate) fn from_key(key: &str) -> Option<Self> {
        let (kind, name) = key.strip_prefix(LOCK_KEYS[0])?.split_once('/')?;
        Self::from_parts(kind, name)
    }

    pub(crate) fn from_parts(kind: &str, name: &str) -> Option<Self> {
        let kinds = [Self::Named, Self::Document, Self::Election, Self::Seat, Self::Turn];
        kinds.into_iter().map(|kind| kind(name.to_owned())).find(|id| id.parts().0 == kind)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let size = self.parts().1.len();
        if matches!(self, Self::Document(_)) || (1..=MAX_NAME_BYTES).contains(&size) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a name has 1 to {MAX_NAME_BYTES} bytes, and this one has {size}"
        )))
    }
}

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "the lock {name:?}"),
            Self::Document(name) => write!(f, "the lock on document {name:?}"),
            Self::Task(run, _) => write!(f, "a task of the run {run:?}"),
            Self::Turn(_) => f.write_str("the turn to manage storage"),
            Self::Election(name) | Self::Seat(name) => write!(f, "the election {name:?}"),
        }
    }
}
