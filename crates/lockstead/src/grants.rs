//! What becomes of grants when a store is restored, promoted or copied: none survives, and the
//! tokens that they had are remembered. Pure.

use crate::lock;

/// A record without the grants in it, or `None` if nothing of it is left.
pub(crate) fn dropped(key: &str, value: &str) -> Option<String> {
    lock::without_grants(key, value)
}
