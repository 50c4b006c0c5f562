//! The names that Kubernetes accepts, checked here because they become part of a URL.

use lockstead_core::{Error, Result};

const MAX_IDENTITY_BYTES: usize = 253;

fn is_label(text: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    !text.is_empty() && text.chars().all(is_inner) && !text.starts_with('-') && !text.ends_with('-')
}

fn check(is_valid: bool, text: &str, what: &str, rule: &str) -> Result<()> {
    if is_valid {
        return Ok(());
    }
    let shown: String = text.chars().take(60).collect();
    Err(Error::invalid(format!("{shown:?} is not a valid {what}: use {rule}")))
}

/// Checks that Kubernetes accepts `name` as the name of a Lease.
pub fn check_lease_name(name: &str) -> Result<()> {
    let rule = "up to 253 lower-case letters, digits, `-` and `.`, with a letter or digit at each \
        end and on both sides of each `.`";
    check(name.len() <= 253 && name.split('.').all(is_label), name, "Lease name", rule)
}

pub(crate) fn check_namespace(name: &str) -> Result<()> {
    let rule = "up to 63 lower-case letters, digits and `-`, with a letter or digit at each end";
    check(name.len() <= 63 && is_label(name), name, "Kubernetes namespace", rule)
}

pub(crate) fn check_identity(name: &str) -> Result<()> {
    let is_valid =
        (1..=MAX_IDENTITY_BYTES).contains(&name.len()) && !name.contains(char::is_control);
    let rule = format!("1 to {MAX_IDENTITY_BYTES} bytes of text without control characters");
    check(is_valid, name, "identity", &rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_kubernetes_accepts_passes() {
        for name in ["a", "0", "shop.nightly-report", &"a".repeat(253)] {
            assert_eq!(check_lease_name(name), Ok(()));
        }
        for name in
            ["", "A", "a_b", "a/b", "..", "a..b", "a-.b", "-a", "a?b", "é", &"a".repeat(254)]
        {
            assert!(check_lease_name(name).is_err() && check_namespace(name).is_err(), "{name}");
        }
        assert!(check_namespace("a.b").is_err() && check_namespace(&"a".repeat(64)).is_err());
        assert!(check_identity("").is_err() && check_identity("a\n").is_err());
    }
}
