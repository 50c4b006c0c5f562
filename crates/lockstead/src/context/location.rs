//! From a store's URL to its back end. A URL may hold a password, so no message repeats one.

use std::sync::Arc;

use lockstead_core::{Error, Result, seam::Backend};
#[cfg(feature = "embedded")]
use lockstead_sqlite::{SqliteBackend, journal::Journal};

#[derive(Debug, PartialEq)]
enum Location<'a> {
    File(&'a str),
    Memory,
    MongoDb(&'a str),
    Couchbase(&'a str),
}

const FORMS: &str = "a store is a path, `file:PATH`, `memory:`, `mongodb://…`, `mongodb+srv://…`, `couchbase://…` or `couchbases://…`";

fn parse(url: &str) -> Result<Location<'_>> {
    let url = url.trim();
    let is_scheme = |text: &str| text.len() > 1 && !text.contains(['/', '\\']);
    match url.split_once(':') {
        _ if url.is_empty() => Err(Error::invalid(format!("the store's URL is empty; {FORMS}"))),
        Some(("memory", "")) => Ok(Location::Memory),
        Some(("file", path)) if !path.is_empty() => {
            Ok(Location::File(path.strip_prefix("//").unwrap_or(path)))
        }
        Some(("mongodb" | "mongodb+srv", rest)) if rest.starts_with("//") => {
            Ok(Location::MongoDb(url))
        }
        Some(("couchbase" | "couchbases", rest)) if rest.starts_with("//") => {
            Ok(Location::Couchbase(url))
        }
        // A mistyped URL must not become a file, least of all one named after a password.
        Some((scheme, _)) if is_scheme(scheme) || scheme.is_empty() || url.contains('@') => {
            Err(Error::invalid(format!("the store's URL is not one that Lockstead knows; {FORMS}")))
        }
        _ => Ok(Location::File(url)),
    }
}

/// A store's file, or its kind and hosts, with no credentials and no options.
pub(crate) fn describe(url: &str) -> String {
    let url = url.trim();
    match (parse(url), url.split_once("://")) {
        (Ok(Location::File(path)), _) => {
            std::path::absolute(path).unwrap_or_else(|_| path.into()).display().to_string()
        }
        (Ok(Location::Memory), _) => url.to_owned(),
        (Ok(_), Some((scheme, rest))) => {
            let (authority, tail) = rest.split_once(['/', '?', '#']).unwrap_or((rest, ""));
            // Then there is no telling where the password ends.
            let hosts = authority.rsplit('@').next().filter(|_| !tail.contains('@'));
            format!("{scheme}://{}", hosts.unwrap_or("…"))
        }
        _ => String::new(),
    }
}

/// A back end that has been opened.
pub(crate) struct Opened {
    pub backend: Arc<dyn Backend>,
    /// Its journal, if it is an embedded one.
    #[cfg(feature = "embedded")]
    pub journal: Option<Journal>,
}

impl Opened {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            backend,
            #[cfg(feature = "embedded")]
            journal: None,
        }
    }

    #[cfg(feature = "embedded")]
    fn embedded(backend: SqliteBackend) -> Self {
        Self { journal: Some(backend.journal().clone()), backend: Arc::new(backend) }
    }
}

pub(crate) async fn connect(url: &str) -> Result<Opened> {
    match parse(url)? {
        #[cfg(feature = "embedded")]
        Location::File(path) => SqliteBackend::open(path).await.map(Opened::embedded),
        #[cfg(feature = "embedded")]
        Location::Memory => SqliteBackend::scratch().await.map(Opened::embedded),
        #[cfg(feature = "mongodb")]
        Location::MongoDb(url) => {
            Ok(Opened::new(Arc::new(lockstead_mongodb::MongoBackend::connect(url).await?)))
        }
        #[cfg(feature = "couchbase")]
        Location::Couchbase(url) => {
            Ok(Opened::new(Arc::new(lockstead_couchbase::CouchbaseBackend::connect(url).await?)))
        }
        #[allow(unreachable_patterns)]
        other => {
            let feature = match other {
                Location::MongoDb(_) => "mongodb",
                Location::Couchbase(_) => "couchbase",
                Location::File(_) | Location::Memory => "embedded",
            };
            Err(Error::invalid(format!(
                "this store needs the `{feature}` feature of the lockstead crate"
            )))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_has_no_secret() {
        for (url, expected) in [
            (
                "mongodb://u:hunter2@a:1,b:2/x?tlsCertificateKeyFilePassword=hunter2",
                "mongodb://a:1,b:2",
            ),
            ("couchbases://u:hun@ter2@h", "couchbases://h"),
            ("mongodb://u:hun/ter2@h", "mongodb://…"),
            ("mongodb://h/?password=hun@ter2", "mongodb://…"),
            ("file:/data/a.db", "/data/a.db"),
        ] {
            assert_eq!(describe(url), expected);
        }
    }

    #[test]
    fn paths_and_urls_are_told_apart() {
        for (url, path) in
            [("a.db", "a.db"), ("file:a:b", "a:b"), ("file:///a", "/a"), ("./a:b", "./a:b")]
        {
            assert_eq!(parse(url), Ok(Location::File(path)));
        }
        for url in [
            "",
            "postgres://u:hunter2@h",
            "mongodb:/u:hunter2@h",
            "u:hunter2@h",
            "mongodb//u:hunter2@h",
            "localhost:27017",
        ] {
            assert!(!parse(url).unwrap_err().to_string().contains("hunter2"), "{url}");
        }
    }
}
