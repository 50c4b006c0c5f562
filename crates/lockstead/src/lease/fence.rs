//! A fence, as a value and as text, and what its holder's process knows of its use.

use std::{fmt, str::FromStr, sync::Arc};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use lockstead_core::{Error, Namespace, Result, seam::Commit};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{CurrentFence, LeaseId};
use crate::context::encode;

const TEXT_PREFIX: &str = "fence1.";

/// Ends the text of a fence that had none while its grant stood. The lock's record may still show
/// that grant, since nobody had to be told of its end.
const ENDED_SUFFIX: &str = ".ended";

/// Names one grant of one lock. Pass it to [`fenced`](crate::Collection::fenced), or as text to
/// another process. It is no secret, and it keeps nothing held.
#[derive(Clone)]
pub struct Fence(Arc<Inner>);

struct Inner {
    namespace: Namespace,
    lease: LeaseId,
    token: u64,
    shared: Option<SharedFence>,
    /// The id of a fence record of its own, once that is known.
    armed: OnceCell<u64>,
    usage: Mutex<Usage>,
}

/// The shared fence record that a grant names.
#[derive(Clone)]
pub(crate) struct SharedFence {
    pub id: u64,
    /// Says whether its process still uses that record.
    pub current: Arc<CurrentFence>,
    /// The epoch of the grant's write, if that did not wait for the disk.
    pub log_epoch: Option<u64>,
}

#[derive(Default)]
struct Usage {
    has_ended: bool,
    /// Whether it has been armed or turned into text.
    is_exposed: bool,
    /// How many commits under the shared record may yet land.
    unsettled: usize,
}

/// What it takes to stop every write under a fence whose grant has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Aftermath {
    /// Nothing.
    #[default]
    None,
    /// It may have a record of its own, or get one for as long as the store shows its grant.
    Exposed,
    /// That, and deleting the shared record.
    Unsettled,
}

/// A commit under a shared record. Unless it is settled, it counts as one that may yet land.
pub(super) struct SharedUse<'a> {
    fence: &'a Fence,
    pub record: &'a SharedFence,
}

impl SharedUse<'_> {
    pub(super) fn settle(self) {
        self.fence.0.usage.lock().unsettled -= 1;
    }
}

impl Fence {
    pub(crate) fn new(namespace: Namespace, lease: LeaseId, token: u64) -> Self {
        Self::sharing(namespace, lease, token, None)
    }

    pub(crate) fn sharing(
        namespace: Namespace,
        lease: LeaseId,
        token: u64,
        shared: Option<SharedFence>,
    ) -> Self {
        let usage = Mutex::default();
        Self(Arc::new(Inner { namespace, lease, token, shared, armed: OnceCell::new(), usage }))
    }

    /// The grant's token.
    pub fn token(&self) -> u64 {
        self.0.token
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.0.namespace
    }

    pub(crate) fn lease(&self) -> &LeaseId {
        &self.0.lease
    }

    /// Whether only a commit under it shows that its grant is durable.
    pub(crate) fn is_provisional(&self) -> bool {
        self.0.shared.as_ref().is_some_and(|shared| shared.log_epoch.is_some())
    }

    /// Begins a commit under the shared record, if that will do.
    pub(super) fn use_shared(&self) -> Option<SharedUse<'_>> {
        let shared = self.0.shared.as_ref().filter(|one| one.current.get() == Some(one.id))?;
        let mut usage = self.0.usage.lock();
        if usage.has_ended {
            return None;
        }
        usage.unsettled += 1;
        Some(SharedUse { fence: self, record: shared })
    }

    /// Where the id of its own record is kept. It is refused once its grant has ended here.
    pub(super) fn use_own(&self) -> Result<&OnceCell<u64>> {
        let mut usage = self.0.usage.lock();
        if usage.has_ended {
            return Err(Commit::fence_refused());
        }
        usage.is_exposed = true;
        Ok(&self.0.armed)
    }

    /// Makes this process refuse it from now on.
    pub(crate) fn end(&self) -> Aftermath {
        let mut usage = self.0.usage.lock();
        usage.has_ended = true;
        match *usage {
            Usage { unsettled: 1.., .. } => Aftermath::Unsettled,
            Usage { is_exposed: true, .. } => Aftermath::Exposed,
            _ => Aftermath::None,
        }
    }

    /// What names the grant, in the order of the text.
    fn parts(&self) -> (&Namespace, &LeaseId, u64) {
        (self.namespace(), self.lease(), self.token())
    }
}

impl AsRef<Self> for Fence {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl PartialEq for Fence {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence({}, token {})", self.lease(), self.token())
    }
}

impl fmt::Display for Fence {
    /// Text that is safe in a shell word, a URL and a header.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_exposed = self.use_own().is_ok() || self.0.usage.lock().is_exposed;
        let suffix = if is_exposed { "" } else { ENDED_SUFFIX };
        write!(f, "{TEXT_PREFIX}{}{suffix}", BASE64_URL_SAFE_NO_PAD.encode(encode(&self.parts())))
    }
}

impl FromStr for Fence {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let ended = text.strip_suffix(ENDED_SUFFIX);
        let decode = || {
            let encoded = ended.unwrap_or(text).strip_prefix(TEXT_PREFIX)?;
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
        };
        let (namespace, lease, token) = decode().ok_or_else(|| {
            Error::invalid(format!(
                "that is not a fence: pass a guard's fence, or $LOCKSTEAD_FENCE under `lock run`, which starts with `{TEXT_PREFIX}`"
            ))
        })?;
        let fence = Self::new(namespace, lease, token);
        if ended.is_some() {
            fence.end();
        }
        Ok(fence)
    }
}
