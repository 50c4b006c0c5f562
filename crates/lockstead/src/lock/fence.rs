//! Fences: how the store comes to refuse a deposed holder's writes.
//!
//! A holder's first fenced write creates a fence record with a fresh id and enters that id in the
//! lock's record. Every fenced commit requires the fence record, and whoever removes the holder
//! deletes it first. A holder that never writes under its fence pays for none of this.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Commit, Durability, Outcome, Record, RecordWrite, Version},
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::{LockId, LockTable, record::LockRecord};
use crate::{
    stored::{self, Format},
    workflow::Live,
};

/// The keys of all fence records lie between these.
pub(super) const FENCE_KEYS: [&str; 2] = ["fence/", "fence0"];

const RETRY: Duration = Duration::from_millis(50);

const TEXT_PREFIX: &str = "fence1.";

/// Names one grant of one lock. Pass it to [`fenced`](crate::Collection::fenced), or as text to
/// another process. It is no secret, and it keeps nothing held.
#[derive(Clone)]
pub struct Fence(Arc<Shared>);

struct Shared {
    grant: (Namespace, LockId, u64),
    /// The id of its fence record, once that is known.
    armed: OnceCell<u64>,
}

/// Says whose a fence record is, so that one left behind can be swept.
#[derive(Serialize, Deserialize)]
pub(super) struct FenceRecord {
    format: Format,
    pub lock: LockId,
    pub token: u64,
}

/// The record that says whether a fence's grant still stands.
pub(super) enum Grantor {
    Lock(LockRecord),
    Run(Live),
}

impl Grantor {
    pub(super) fn decode(lock: &LockId, record: Option<&Record>) -> Result<Self> {
        match (lock, record) {
            (LockId::Task(..), Some(record)) => stored::decode(record).map(Self::Run),
            _ => LockRecord::decode(record).map(Self::Lock),
        }
    }

    /// Where the grant with this token keeps the id of its fence record, if the grant stands.
    pub(super) fn fence_of(&mut self, token: u64) -> Option<&mut Option<u64>> {
        match self {
            Self::Lock(lock) => lock.valid_holder(token).map(|holder| &mut holder.fence),
            Self::Run(run) => run.fence_of(token),
        }
    }

    fn rewritten(self) -> String {
        match self {
            Self::Lock(mut lock) => {
                lock.writes += 1;
                stored::encode(&lock)
            }
            Self::Run(mut run) => {
                run.writes += 1;
                stored::encode(&run)
            }
        }
    }
}

pub(super) fn key(id: u64) -> String {
    format!("{}{id:x}", FENCE_KEYS[0])
}

/// Makes the store refuse every write under a fence from now on.
pub(crate) async fn delete(table: &LockTable, id: u64) -> Result<()> {
    let key = key(id);
    table.backend.write(|b| b.delete_record(&table.namespace, &key, None)).await.map(drop)
}

impl Fence {
    pub(crate) fn new(namespace: Namespace, lock: LockId, token: u64) -> Self {
        Self(Arc::new(Shared { grant: (namespace, lock, token), armed: OnceCell::new() }))
    }

    /// The grant's token.
    pub fn token(&self) -> u64 {
        self.0.grant.2
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.0.grant.0
    }

    pub(crate) fn lock(&self) -> &LockId {
        &self.0.grant.1
    }

    /// The key of the record that a commit under this fence must require.
    pub(crate) async fn arm(&self, table: &LockTable) -> Result<String> {
        let (namespace, here) = (&self.0.grant.0, &table.namespace);
        if namespace != here {
            return Err(Error::invalid(format!(
                "the fence is from a lock of {namespace}, so it cannot guard a write to {here}"
            )));
        }
        // The deadline covers the wait for another task that is arming it.
        let arm = self.0.armed.get_or_try_init(|| Box::pin(self.enter_in_lock(table)));
        match tokio::time::timeout(table.patience, arm).await {
            Ok(armed) => armed.copied().map(key),
            Err(_) => Err(Error::unavailable("the store did not answer; nothing was written")),
        }
    }

    /// Rides out lost replies and failovers, since the caller's write has not been sent yet.
    async fn enter_in_lock(&self, table: &LockTable) -> Result<u64> {
        let (mut created, mut is_certain) = (None, false);
        loop {
            match self.try_to_enter(table, &mut created, is_certain).await {
                Ok(Attempt::Armed(id)) => return Ok(id),
                Ok(Attempt::Refused) => return Err(Commit::fence_refused()),
                Ok(Attempt::Unsure) => is_certain = true,
                Ok(Attempt::Conflict) => is_certain = false,
                Err(error) if error.is_transient() => table.sleep(RETRY).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// A fence record that ends up unused is left for the sweep.
    async fn try_to_enter(
        &self,
        table: &LockTable,
        created: &mut Option<u64>,
        is_certain: bool,
    ) -> Result<Attempt> {
        let (backend, (namespace, lock, token)) = (&table.backend, &self.0.grant);
        let lock_key = lock.key();
        let stored = match is_certain {
            true => backend.read(|b| b.get_record(namespace, &lock_key)).await?,
            false => backend.read(|b| b.peek_record(namespace, &lock_key)).await?,
        };
        let mut grantor = Grantor::decode(lock, stored.as_ref())?;
        let fence = match grantor.fence_of(*token) {
            Some(fence @ None) => fence,
            // A peek is enough to write upon, but not to conclude anything from.
            _ if !is_certain => return Ok(Attempt::Unsure),
            fence => return Ok(fence.and_then(|id| *id).map_or(Attempt::Refused, Attempt::Armed)),
        };
        let put = async |key, expect: Option<Version>, value| {
            let write = RecordWrite {
                key,
                expect,
                value,
                durability: Durability::Durable,
                notify: Vec::new(),
            };
            backend.write(|b| b.put_record(namespace, write)).await
        };
        let Some(id) = *created else {
            let id = stored::random_id();
            let value =
                stored::encode(&FenceRecord { format: Format, lock: lock.clone(), token: *token });
            *created =
                matches!(put(key(id), None, value).await?, Outcome::Applied(_)).then_some(id);
            // The lock may have changed meanwhile, and looking is cheaper than a failed write.
            return Ok(Attempt::Conflict);
        };
        *fence = Some(id);
        Ok(match put(lock_key, stored.map(|stored| stored.version), grantor.rewritten()).await? {
            Outcome::Applied(_) => Attempt::Armed(id),
            Outcome::Conflict => Attempt::Conflict,
        })
    }
}

enum Attempt {
    Armed(u64),
    Refused,
    /// Try again with a linearizable read.
    Unsure,
    /// Try again.
    Conflict,
}

impl AsRef<Self> for Fence {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl PartialEq for Fence {
    fn eq(&self, other: &Self) -> bool {
        self.0.grant == other.0.grant
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence({}, token {})", self.lock(), self.token())
    }
}

impl fmt::Display for Fence {
    /// Text that is safe in a shell word, a URL and a header.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TEXT_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(stored::encode(&self.0.grant)))
    }
}

impl FromStr for Fence {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let decode = || {
            let json =
                BASE64_URL_SAFE_NO_PAD.decode(text.trim().strip_prefix(TEXT_PREFIX)?).ok()?;
            serde_json::from_slice(&json).ok()
        };
        let (namespace, lock, token) = decode().ok_or_else(|| {
            Error::invalid(format!(
                "that is not a fence: pass a guard's fence, or $LOCKSTEAD_FENCE under `lock run`, which starts with `{TEXT_PREFIX}`"
            ))
        })?;
        Ok(Self::new(namespace, lock, token))
    }
}
