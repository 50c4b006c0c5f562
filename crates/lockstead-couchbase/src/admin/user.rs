//! A service's confined user: a local user with the name of its namespace, with roles on each
//! environment's scope.

use std::collections::BTreeSet;

use lockstead_core::{
    Error, Result, ServiceName,
    seam::{Password, UserState},
};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use crate::{CouchbaseBackend, place::Place};

/// Transactions write through SQL++, and only a manager of indexes may see how they stand.
const ROLES: [&str; 7] = [
    "data_reader",
    "data_writer",
    "query_select",
    "query_insert",
    "query_update",
    "query_delete",
    "query_manage_index",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    name: String,
    groups: Vec<String>,
    roles: Vec<Role>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Role {
    role: String,
    bucket_name: Option<String>,
    scope_name: Option<String>,
    collection_name: Option<String>,
    origins: Vec<Value>,
}

impl Role {
    /// As a request spells it.
    fn text(&self) -> String {
        let narrower = [&self.scope_name, &self.collection_name]
            .into_iter()
            .flatten()
            .filter(|name| *name != "*");
        let target: Vec<_> = self.bucket_name.iter().chain(narrower).map(String::as_str).collect();
        if target.is_empty() {
            self.role.clone()
        } else {
            format!("{}[{}]", self.role, target.join(":"))
        }
    }

    /// Whether the user has it other than through a group.
    fn is_own(&self) -> bool {
        self.origins.is_empty() || self.origins.iter().any(|origin| origin["type"] == "user")
    }
}

fn scoped_roles(place: &Place) -> Vec<String> {
    ROLES.map(|role| format!("{role}[{}:{}]", place.bucket, place.scope)).into()
}

/// The narrowest role of Community Edition.
fn bucket_role(place: &Place) -> String {
    format!("bucket_full_access[{}]", place.bucket)
}

fn path(user: &ServiceName) -> String {
    format!("/settings/rbac/users/local/{user}")
}

impl CouchbaseBackend {
    pub(super) async fn user_state(&self, user: &ServiceName, place: &Place) -> Result<UserState> {
        // The user itself may not read the list of users.
        let path = if self.rest.user == user.as_str() { "/whoami".to_owned() } else { path(user) };
        let Some(user) = self.rest.get::<User>(&path).await? else { return Ok(UserState::Absent) };
        let held: Vec<_> = user.roles.iter().map(Role::text).collect();
        let has_access = held.contains(&bucket_role(place))
            || scoped_roles(place).iter().all(|role| held.contains(role));
        Ok(if has_access { UserState::Ready } else { UserState::WithoutAccess })
    }

    pub(super) async fn create_or_extend_user(
        &self,
        user: &ServiceName,
        place: &Place,
        password: &Password,
    ) -> Result<()> {
        let wanted =
            if self.rest.is_enterprise() { scoped_roles(place) } else { vec![bucket_role(place)] };
        let existing = self.rest.get::<User>(&path(user)).await?;
        let is_new = existing.is_none();
        // The call replaces the whole user, except for a password that it does not give.
        let User { name, groups, roles } = existing.unwrap_or_default();
        let roles: BTreeSet<_> =
            roles.iter().filter(|role| role.is_own()).map(Role::text).chain(wanted).collect();
        let roles = Vec::from_iter(roles).join(",");
        let groups = groups.join(",");
        let mut form = vec![("roles", &*roles), ("name", &*name), ("groups", &*groups)];
        form.retain(|(_, value)| !value.is_empty());
        if is_new {
            form.push(("password", password.expose()));
        }
        let granted = self.rest.call(Method::PUT, &path(user), &form).await?.accepted();
        // In case a server's complaint about the password quotes it.
        granted.map(drop).map_err(|error| {
            Error::new(error.kind(), error.to_string().replace(password.expose(), "…"))
        })
    }
}
