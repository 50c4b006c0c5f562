//! A fence, as a value and as text.

use std::{fmt, str::FromStr, sync::Arc};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use lockstead_core::{Error, Namespace, Result};
use tokio::sync::OnceCell;

use super::LeaseId;
use crate::context::encode;

const TEXT_PREFIX: &str = "fence1.";

/// Names one grant of one lock. Pass it to [`fenced`](crate::Collection::fenced), or as text to
/// another process. It is no secret, and it keeps nothing held.
#[derive(Clone)]
pub struct Fence(Arc<Shared>);

struct Shared {
    namespace: Namespace,
    lease: LeaseId,
    token: u64,
    /// The id of its fence record, once that is known.
    armed: OnceCell<u64>,
}

impl Fence {
    pub(crate) fn new(namespace: Namespace, lease: LeaseId, token: u64) -> Self {
        Self(Arc::new(Shared { namespace, lease, token, armed: OnceCell::new() }))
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

    pub(super) fn armed(&self) -> &OnceCell<u64> {
        &self.0.armed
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
        write!(f, "{TEXT_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(encode(&self.parts())))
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
        let (namespace, lease, token) = decode().ok_or_else(|| {
            Error::invalid(format!(
                "that is not a fence: pass a guard's fence, or $LOCKSTEAD_FENCE under `lock run`, which starts with `{TEXT_PREFIX}`"
            ))
        })?;
        Ok(Self::new(namespace, lease, token))
    }
}
