//! Users and what they may do.

use serde_json::{Value, json};

use super::{Version, state::Cluster};

const SCOPED: [&str; 8] = [
    "data_reader",
    "data_writer",
    "query_select",
    "query_insert",
    "query_update",
    "query_delete",
    "query_manage_index",
    "query_use_sequential_scans",
];

pub(super) struct User {
    pub password: String,
    /// Each is a name, and then as much of bucket, scope and collection as it is confined to.
    pub roles: Vec<Vec<String>>,
}

impl User {
    pub(super) fn describe(&self, name: &str) -> Value {
        let role = |parts: &Vec<String>| {
            let mut role = json!({"role": parts[0], "origins": [{"type": "user"}]});
            let depth = if SCOPED.contains(&&*parts[0]) { 3 } else { parts.len() - 1 };
            for (place, field) in
                ["bucket_name", "scope_name", "collection_name"].iter().enumerate().take(depth)
            {
                role[field] = parts.get(place + 1).map_or("*", String::as_str).into();
            }
            role
        };
        json!({"id": name, "domain": "local", "name": "", "groups": [], "roles": self.roles.iter().map(role).collect::<Value>()})
    }
}

fn includes(held: &str, role: &str) -> bool {
    [role, "admin", "bucket_full_access"].contains(&held)
}

impl Cluster {
    fn roles(&self, user: &str) -> impl Iterator<Item = &Vec<String>> {
        self.users.get(user).into_iter().flat_map(|user| &user.roles)
    }

    pub(super) fn is_administrator(&self, user: &str) -> bool {
        self.roles(user).any(|role| role[0] == "admin")
    }

    /// Whether a user has a role on all of `path`.
    pub(super) fn allows(&self, user: &str, role: &str, path: &[String]) -> bool {
        self.roles(user).any(|held| includes(&held[0], role) && path.starts_with(&held[1..]))
    }

    /// Whether a user has a role on any part of `path`.
    pub(super) fn allows_within(&self, user: &str, role: &str, path: &[String]) -> bool {
        self.roles(user)
            .any(|held| includes(&held[0], role) && held[1..].iter().zip(path).all(|(a, b)| a == b))
    }

    /// Whether a user has any role on any part of `path`.
    pub(super) fn shows(&self, user: &str, path: &[String]) -> bool {
        self.roles(user).any(|held| held[1..].iter().zip(path).all(|(a, b)| a == b))
    }

    /// Reads `name[bucket:scope]`, if that is a role of this edition on something that exists.
    pub(super) fn parse_role(&self, text: &str) -> Option<Vec<String>> {
        let parts: Vec<_> =
            text.trim_end_matches(']').split(['[', ':']).map(str::to_owned).collect();
        let depths = match &*parts[0] {
            "admin" => 0..=0,
            "bucket_full_access" => 1..=1,
            "query_use_sequential_scans" if self.faults.version == Version::V7_2 => return None,
            name if SCOPED.contains(&name) && self.faults.is_enterprise => 1..=3,
            _ => return None,
        };
        let exists = match &parts[1..] {
            [] => true,
            [bucket] => self.buckets.contains_key(bucket),
            [bucket, scope] => self.buckets.get(bucket)?.scopes.contains(scope),
            path => self.collections.keys().any(|own| own == path),
        };
        (exists && depths.contains(&(parts.len() - 1))).then_some(parts)
    }
}
