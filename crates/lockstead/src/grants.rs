//! What needs to know both kinds of record that hold grants: a lock's, and a run's. Pure.

use lockstead_core::{Result, seam::Record};

use crate::{
    context,
    lease::{FENCE_KEYS, GrantRecord, LeaseId},
    lock::{self, LockRecord},
    workflow::{self, RunRecord},
};

/// The record that says whether a lease's grants stand.
pub(crate) fn decode(lease: &LeaseId, record: &Record) -> Result<Box<dyn GrantRecord>> {
    Ok(match lease {
        LeaseId::Task(..) => Box::new(context::decode::<RunRecord>(record)?),
        _ => Box::new(context::decode::<LockRecord>(record)?),
    })
}

/// A record without the grants in it, or `None` if nothing of it is left. No grant survives a
/// restore, a promotion or a copy, and the tokens that they had are remembered.
pub(crate) fn dropped(key: &str, value: &str) -> Option<String> {
    if key.starts_with(FENCE_KEYS[0]) {
        return None;
    }
    let emptied =
        workflow::without_claims(key, value).or_else(|| lock::without_entries(key, value));
    Some(emptied.unwrap_or_else(|| value.to_owned()))
}
