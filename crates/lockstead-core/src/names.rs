//! Validated names. The rules are those that every back end can store.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $rule:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[doc = concat!("\n\nIt has ", $rule, ".")]
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            /// The name as it was typed.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(text) {
                    return Ok(Self(text.into()));
                }
                let shown: String = text.chars().take(60).collect();
                Err(Error::invalid(format!("{shown:?} is not a valid {} name: use {}", $what, $rule)))
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.as_str().to_owned()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

fn is_word(text: &str, max_bytes: usize, punctuation: &str) -> bool {
    (1..=max_bytes).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

name!(
    /// The owner of some data, and the name of its database or bucket.
    ServiceName,
    "service",
    "1 to 40 ASCII letters, digits, `_` and `-`, other than admin, config and local",
    |text| is_word(text, 40, "_-")
        && !["admin", "config", "local"].iter().any(|word| text.eq_ignore_ascii_case(word))
);

name!(
    /// A set of documents within a service.
    CollectionName,
    "collection",
    "1 to 120 ASCII letters, digits, `_`, `-` and `.`, not starting with `.`, `system.` or `_lockstead`",
    |text| is_word(text, 120, "_-.")
        && ![".", "system.", "_lockstead"].iter().any(|prefix| text.starts_with(prefix))
);

name!(
    /// An index within a collection.
    IndexName,
    "index",
    "a letter followed by up to 119 ASCII letters, digits and `_`",
    |text| is_word(text, 120, "_") && text.starts_with(|c: char| c.is_ascii_alphabetic())
);

name!(
    /// One copy of a service's data, such as a branch's.
    Environment,
    "environment",
    "1 to 255 bytes of text without control characters",
    |text| (1..=255).contains(&text.len()) && !text.chars().any(char::is_control)
);

impl ServiceName {
    /// The namespace through which processes share a budget, unless they are told another.
    pub fn control() -> Self {
        Self("lockstead".into())
    }
}

impl Default for Environment {
    fn default() -> Self {
        Self("main".into())
    }
}

impl Environment {
    /// A short stand-in that is legal in any back end's names, or `None` for `main`.
    ///
    /// The hash keeps apart environments that differ only in case or punctuation.
    pub fn tag(&self) -> Option<String> {
        (self.as_str() != "main").then(|| {
            let letters = self.0.chars().filter(char::is_ascii_alphanumeric);
            let slug: String = letters.take(8).map(|c| c.to_ascii_lowercase()).collect();
            format!("{slug}-{:.13}", blake3::hash(self.0.as_bytes()).to_hex())
        })
    }

    /// Whether a text has the form of a [tag](Self::tag).
    pub fn is_tag(text: &str) -> bool {
        text.split_once('-').is_some_and(|(slug, hash)| {
            slug.len() <= 8 && hash.len() == 13 && hash.chars().all(|c| c.is_ascii_hexdigit())
        })
    }
}

/// Where one environment of one service keeps its documents and locks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Namespace {
    /// The service's database or bucket.
    pub service: ServiceName,
    /// Which copy of the service's data.
    pub environment: Environment,
}

impl Namespace {
    /// The `main` environment of a service.
    pub fn main_of(service: &ServiceName) -> Self {
        Self { service: service.clone(), environment: Environment::default() }
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.environment == Environment::default() {
            write!(f, "{}", self.service)
        } else {
            write!(f, "{} (environment {})", self.service, self.environment)
        }
    }
}

/// The tail of a message about an unknown name: "; did you mean `beers`?", or nothing if `known`
/// is empty.
pub fn suggestion<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let unknown: String = unknown.chars().take(120).collect();
    known
        .into_iter()
        .min_by_key(|name| strsim::damerau_levenshtein(&unknown, name))
        .map(|name| format!("; did you mean `{name}`?"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn environments_that_look_alike_get_different_tags() {
        let tag = |name: &str| name.parse::<Environment>().unwrap().tag();
        assert_eq!(tag("main"), None);
        assert_ne!(tag("feature/A"), tag("feature-a"));
        // MongoDB allows a database name of 63 bytes: 40 of service, a separator and the tag.
        assert_eq!(tag("feature/JIRA-123_Fix").unwrap().len(), 22);
    }

    #[test]
    fn names_that_a_back_end_reserves_are_refused() {
        for name in ["", "Admin", "a.b", "a b", "a/b"] {
            assert!(name.parse::<ServiceName>().is_err(), "{name}");
        }
        for name in ["", "system.users", "_lockstead", "a$b"] {
            assert!(name.parse::<CollectionName>().is_err(), "{name}");
        }
    }
}
