//! Saying who was denied what, and which role would allow it. Pure.

use lockstead_core::{Error, ErrorKind};
use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Part of a permission's name, and the narrowest role that has it. The first that fits counts.
const ROLES: [(&str, &str); 8] = [
    ("admin.security", "security_admin_local"),
    ("admin.users", "user_admin_local"),
    ("buckets!create", "cluster_admin"),
    ("collections!write", "scope_admin"),
    ("collections!read", "query_manage_index"),
    ("n1ql.index", "query_manage_index"),
    ("settings!read", "data_reader"),
    ("", "bucket_admin"),
];

pub(crate) fn login_refused() -> Error {
    Error::new(
        ErrorKind::Denied,
        "Couchbase: the login was refused; check the user name and the password",
    )
}

pub(crate) fn lacks_role(user: &str, role: &str, target: &str) -> Error {
    let advice = "grant that, or put another user in the URL";
    Error::new(
        ErrorKind::Denied,
        format!("Couchbase: the user `{user}` lacks the role {role} on {target}; {advice}"),
    )
}

/// The error for a management call that was answered with 403.
pub(crate) fn of_management(user: &str, path: &str, form: &[(&str, &str)], reply: &str) -> Error {
    let reply: Value = serde_json::from_str(reply).unwrap_or_default();
    let permission = reply["permissions"][0].as_str().unwrap_or_default();
    let role =
        ROLES.iter().find(|(part, _)| permission.contains(part)).map_or("", |(_, role)| role);
    let in_path =
        path.strip_prefix("/pools/default/buckets/").and_then(|rest| rest.split('/').next());
    let in_form = form.iter().find(|(name, _)| *name == "name" && path == "/pools/default/buckets");
    let target = match (in_path, in_form) {
        (Some(bucket), _) => {
            format!("the bucket `{}`", percent_decode_str(bucket).decode_utf8_lossy())
        }
        (_, Some((_, bucket))) => format!("the cluster, to create the bucket `{bucket}`"),
        _ => "the cluster".to_owned(),
    };
    lacks_role(user, role, &target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_call_names_the_user_the_bucket_and_a_role() {
        let reply = r#"{"permissions": ["cluster.collection[a%b:_default:.].collections!write"]}"#;
        let message =
            of_management("app", "/pools/default/buckets/a%25b/scopes", &[], reply).to_string();
        assert!(
            message.contains("`app` lacks the role scope_admin on the bucket `a%b`"),
            "{message}"
        );
    }
}
