//! Kinds of argument that several commands take.

use std::{ffi::OsString, str::FromStr};

use lockstead::{
    Collection, CollectionName, Error, Key, Result, Service, ServiceName, Store, Value, json,
};

/// `SERVICE/NAME`. The name may have slashes of its own.
#[derive(Clone)]
pub struct Qualified<Name> {
    pub service: ServiceName,
    pub name: Name,
}

impl<Name: FromStr<Err: Into<Error>>> FromStr for Qualified<Name> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.split_once('/').filter(|(_, name)| !name.is_empty());
        let (service, name) = parts.ok_or_else(|| {
            Error::invalid("write the service, a slash and the name, as in pub/beers")
        })?;
        Ok(Self { service: service.parse()?, name: name.parse().map_err(Into::into)? })
    }
}

impl<Name> Qualified<Name> {
    pub fn service(&self, store: &Store) -> Result<Service> {
        store.service(self.service.as_str())
    }
}

pub type CollectionPath = Qualified<CollectionName>;

impl CollectionPath {
    pub fn open(&self, store: &Store) -> Result<Collection> {
        self.service(store)?.collection(self.name.as_str())
    }
}

impl<Name: std::fmt::Display> std::fmt::Display for Qualified<Name> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.service, self.name)
    }
}

/// Which document a command is about.
#[derive(clap::Args)]
pub struct DocumentPath {
    #[arg(value_name = "SERVICE/COLLECTION")]
    pub collection: CollectionPath,
    /// Text. If no document has that key, also the ObjectId, number or Extended JSON that it spells
    #[arg(allow_negative_numbers = true)]
    pub key: String,
}

impl DocumentPath {
    /// The keys that the text may mean, the likeliest first.
    pub fn keys(&self) -> Vec<Key> {
        let text = Key::from(&self.key);
        let json = serde_json::from_str::<Value>(&self.key).ok();
        let spelt = json
            .filter(|value| !value.is_string())
            .into_iter()
            .chain([json!({ "$oid": self.key })])
            .filter_map(|value| Key::new(value).ok());
        let mut keys: Vec<_> = spelt.filter(|key| key.check_writable().is_ok()).collect();
        keys.insert(if self.key.starts_with('{') { keys.len() } else { 0 }, text);
        keys
    }

    /// The key of the document that exists, or else the likeliest.
    pub async fn resolve(&self, collection: &Collection) -> Result<Key> {
        let mut keys = self.keys();
        if keys.len() > 1 {
            for key in &keys {
                if collection.get(key).await?.is_some() {
                    return Ok(key.clone());
                }
            }
        }
        Ok(keys.swap_remove(0))
    }

    pub fn not_found(&self) -> Error {
        Error::new(
            lockstead::ErrorKind::NotFound,
            format!("{} has no document {:?}", self.collection, self.key),
        )
    }
}

/// For a command that makes a copy which somebody will rely on.
#[derive(clap::Args)]
pub struct SourceHealth {
    /// Go ahead even if the store is an unhealthy replica or a demoted primary
    #[arg(long)]
    allow_unhealthy: bool,
}

impl SourceHealth {
    pub async fn check(&self, store: &Store) -> Result<()> {
        self.allow(store.check_current().await)
    }

    /// What becomes of the outcome of a check.
    pub fn allow(&self, checked: Result<()>) -> Result<()> {
        match checked {
            Err(error) if error.kind() != lockstead::ErrorKind::Conflict => Err(error),
            Err(error) if self.allow_unhealthy => {
                tracing::warn!("{error}");
                Ok(())
            }
            current => current.map_err(|error| {
                error.context("nothing was written, and --allow-unhealthy would take it as it is")
            }),
        }
    }
}

/// Whether a URL with a password stands where a file or a name belongs, which errors would quote.
pub fn has_misplaced_url(arguments: impl Iterator<Item = OsString>) -> bool {
    let own = arguments
        .map(|argument| argument.to_string_lossy().into_owned())
        .take_while(|argument| argument != "--");
    let words: Vec<String> = own
        .flat_map(|argument| {
            match argument.split_once('=').filter(|_| argument.starts_with("--")) {
                Some((option, value)) => vec![option.to_owned(), value.to_owned()],
                None => vec![argument],
            }
        })
        .collect();
    let has_password = |word: &str| {
        let after_scheme = word
            .split_once("://")
            .filter(|(scheme, _)| scheme.chars().all(|c| c.is_ascii_alphabetic() || c == '+'));
        after_scheme
            .and_then(|(_, rest)| rest.rsplit_once('@'))
            .is_some_and(|(login, _)| login.contains(':'))
    };
    words
        .windows(2)
        .any(|pair| !["--store", "--from", "--to"].contains(&&*pair[0]) && has_password(&pair[1]))
}
