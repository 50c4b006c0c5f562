//! The permission that each management route needs.

use serde_json::{Value, json};

use super::{net::Call, state::Cluster};

impl Cluster {
    /// Fails with the status and body of the server's refusal.
    pub(super) fn authorize(&self, call: &Call, parts: &[&str]) -> Result<(), (u16, Value)> {
        let user = &*call.user;
        let is_administrator = self.is_administrator(user);
        // Of the roles narrower than a bucket, only this one may list collections or indexes.
        let manages_indexes =
            |path: &[String]| self.allows_within(user, "query_manage_index", path);
        let (is_allowed, permission) = match (&*call.method, parts) {
            ("GET", ["whoami"] | ["pools", "default", "trustedCAs" | "certificate"]) => {
                return Ok(());
            }
            // Nobody, or a user without roles.
            _ if !self.shows(user, &[]) => return Err((401, Value::Null)),
            ("GET", ["indexStatus"]) => {
                (manages_indexes(&[]), "collection[.:.:.].n1ql.index!read".to_owned())
            }
            ("POST", ["pools", "default", "buckets"]) => {
                (is_administrator, "buckets!create".to_owned())
            }
            (method, ["pools", "default", "buckets", bucket, rest @ ..]) => {
                let path = [(*bucket).to_owned()];
                match (method, rest) {
                    ("GET", ["scopes"]) => (
                        manages_indexes(&path),
                        format!("collection[{bucket}:.:.].collections!read"),
                    ),
                    ("GET", _) => {
                        (self.shows(user, &path), format!("bucket[{bucket}].settings!read"))
                    }
                    (_, []) => (is_administrator, format!("bucket[{bucket}]!delete")),
                    (_, ["scopes", "@ensureManifest", _]) => {
                        (is_administrator, format!("collection[{bucket}:.:.].collections!write"))
                    }
                    (_, ["scopes", scope, ..]) => (
                        is_administrator,
                        format!("collection[{bucket}:{scope}:*].collections!write"),
                    ),
                    _ => (is_administrator, format!("bucket[{bucket}].collections!write")),
                }
            }
            ("GET", ["settings", ..]) => (is_administrator, "admin.security!read".to_owned()),
            (_, ["settings", ..]) => (is_administrator, "admin.security!write".to_owned()),
            (method, _) => (method == "GET" || is_administrator, "pools!write".to_owned()),
        };
        if is_allowed {
            return Ok(());
        }
        let message = "Forbidden. User needs the following permissions";
        Err((403, json!({"message": message, "permissions": [format!("cluster.{permission}")]})))
    }
}
