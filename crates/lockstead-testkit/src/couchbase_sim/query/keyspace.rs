//! Which collection a statement names, and whether its user may use that.

use serde_json::json;

use super::{Refusal, Request};
use crate::couchbase_sim::{
    Version,
    faults::spend,
    state::{Cluster, DEFAULT, Path},
};

/// The names in ``default:`a.b`.c``, without the namespace.
pub(super) fn names(keyspace: &str) -> Vec<&str> {
    let path = keyspace.split_once(':').map_or(keyspace, |(_, path)| path);
    let mut names = Vec::new();
    for (place, part) in path.split('`').enumerate() {
        let is_quoted = place % 2 == 1;
        names.extend(part.split(|c| c == '.' && !is_quoted).filter(|name| !name.is_empty()));
    }
    names
}

/// One name is a collection's in the request's context, and without a context a bucket's.
pub(super) fn path(request: &Request<'_>, keyspace: &str) -> Result<Path, Refusal> {
    let context = request.text("query_context").map(names).unwrap_or_default();
    let path = match (&names(keyspace)[..], &context[..]) {
        (&[bucket, scope, collection], _) | (&[collection], &[bucket, scope]) => {
            [bucket, scope, collection]
        }
        (&[bucket], []) => [bucket, DEFAULT, DEFAULT],
        _ => return Err(Refusal::syntax("a keyspace has one part or three")),
    };
    Ok(path.map(str::to_owned))
}

/// A collection as the server's messages name it.
pub(super) fn full_name(path: &Path) -> String {
    format!("default:{}", path.join("."))
}

impl Cluster {
    /// The collection that a statement names, if the user has `roles` on it and this service knows it.
    pub(super) fn keyspace(
        &mut self,
        request: &Request<'_>,
        keyspace: &str,
        roles: &[&str],
    ) -> Result<Path, Refusal> {
        let path = path(request, keyspace)?;
        // The server plans a statement before it checks the user's roles.
        if self.buckets.get(&path[0]).is_some_and(|bucket| !bucket.scopes.contains(&path[1])) {
            let message =
                format!("Scope not found in CB datastore default:{}", path[..2].join("."));
            return Err(Refusal::new(12021, message));
        }
        if self.collections.get_mut(&path).is_none_or(|collection| spend(&mut collection.lag[1])) {
            let message = format!("Keyspace not found in CB datastore: {}", full_name(&path));
            return Err(Refusal::new(12003, message));
        }
        roles.iter().try_for_each(|role| self.require(request, role, &path))?;
        Ok(path)
    }

    pub(super) fn require(
        &self,
        request: &Request<'_>,
        role: &str,
        path: &Path,
    ) -> Result<(), Refusal> {
        if self.allows(request.user, role, path) {
            return Ok(());
        }
        let keyspace = full_name(path);
        let action = match role.trim_start_matches("query_") {
            "use_sequential_scans" => "use sequential scans".to_owned(),
            "manage_index" => "run index operations".to_owned(),
            verb => format!("run {} queries on {keyspace}", verb.to_uppercase()),
        };
        let role = if self.faults.is_enterprise { role } else { "bucket_full_access" };
        let refusal = |subject| {
            let advice = format!("Add role {role} on {keyspace} to allow the {subject} to run.");
            Refusal::new(13014, format!("User does not have credentials to {action}. {advice}"))
        };
        Err(match self.faults.version {
            Version::V7_2 => refusal("query"),
            Version::V7_6 => {
                refusal("statement").with_detail(json!({"missing_role": role, "path": keyspace}))
            }
        })
    }
}
