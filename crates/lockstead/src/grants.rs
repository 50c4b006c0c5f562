//! What becomes of grants when a store is restored, promoted or copied: none survives, and the
//! tokens that they had are remembered. Pure.

use crate::{lock, workflow};

/// A record without the grants in it, or `None` if nothing of it is left.
pub(crate) fn dropped(key: &str, value: &str) -> Option<String> {
    workflow::without_claims(key, value).or_else(|| lock::without_grants(key, value))
}
