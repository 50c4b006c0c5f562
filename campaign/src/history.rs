//! What clients saw. Each process appends to a file of its own, before it acts on what it writes.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use anyhow::Result;
use lockstead::{Clock, SystemClock, Value};
use serde::{Deserialize, Serialize};

/// Microseconds on the monotonic clock that all of the host's processes share, and that nothing skews.
pub type Time = u64;

pub fn now() -> Time {
    SystemClock.now().as_micros() as Time
}

/// One grant of one lock.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grant {
    pub lock: String,
    pub token: u64,
    /// How many promotions the store had been through. Each drops all grants.
    pub epoch: u64,
    /// How many grants like it may be held together.
    pub room: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// At `at`, the holder was told that it could rely on its grant until `until`.
    Holds {
        grant: Grant,
        at: Time,
        until: Time,
    },
    /// The holder stopped relying on it.
    LetsGo {
        grant: Grant,
        at: Time,
    },
    /// A fenced commit that inserts the document `id` is about to be sent.
    Sends {
        id: String,
        grant: Grant,
        at: Time,
    },
    Acknowledged {
        id: String,
        at: Time,
    },
    /// A write was acknowledged that raised a value, which never falls.
    Wrote {
        register: String,
        value: u64,
        at: Time,
    },
    /// A read that began at `began` returned such a value.
    Read {
        how: String,
        register: String,
        value: u64,
        began: Time,
    },
    /// A grant came at once, so its process had kept the lock.
    Kept,
    /// A holder that never lets go has lost its lock.
    Lost {
        grant: Grant,
    },
    /// A commit under a later token has overwritten this grant's mark, which its own commits set.
    Erased {
        mark: String,
    },
    Refused {
        id: String,
    },
    Submitted {
        run: String,
    },
    /// An attempt began, and saw these results of its parents.
    Starts {
        run: String,
        task: String,
        saw: Value,
    },
    /// The store recorded this as the task's result.
    Completed {
        run: String,
        task: String,
        result: Value,
    },
    /// `apply` said that this collection and its index are ready.
    Applied {
        collection: String,
    },
    /// The client's wall clock less its monotonic clock, in seconds.
    Clock {
        offset: i64,
    },
}

pub struct Log(File);

impl Log {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self(File::options().create_new(true).append(true).open(path)?))
    }

    /// A client that cannot record must not go on.
    pub fn record(&self, event: &Event) {
        if (&self.0).write_all(format!("{}\n", serde_json::json!(event)).as_bytes()).is_err() {
            std::process::abort();
        }
    }
}

/// Every event. A process that was killed may have left half a line.
pub fn read(folder: &Path) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    for file in fs::read_dir(folder)? {
        for line in fs::read_to_string(file?.path())?
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
        {
            events.push(serde_json::from_str(line)?);
        }
    }
    Ok(events)
}
