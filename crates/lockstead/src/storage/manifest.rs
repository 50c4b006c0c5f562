//! The manifest, `lockstead.toml`.

use std::{collections::BTreeMap, io::Read, path::Path, str::FromStr, sync::Arc};

use lockstead_core::{
    CollectionName, Error, ErrorKind, FieldPath, IndexField, IndexName, IndexShape, IndexSpec,
    Result, ServiceName,
    seam::{Location, NamespaceSettings},
    suggestion,
};
use serde::Deserialize;
use toml::Spanned;

use super::{CollectionSpec, TypeTag, budget::BudgetTable};
use crate::{
    definition::{schedule::Schedule, table::ScheduleTable},
    text::{decoded, line_at, reworded},
};

const MAX_BYTES: u64 = 16 << 20;

/// The storage that a team's services declare.
#[derive(Clone, Debug, Default)]
pub struct Manifest {
    pub(crate) services: BTreeMap<ServiceName, ServiceSpec>,
    pub(crate) budget: BudgetTable,
    /// The variable that holds each cluster's URL.
    pub(crate) clusters: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub(crate) struct ServiceSpec {
    pub bucket: Option<String>,
    pub scope: Option<String>,
    pub cluster: Option<String>,
    pub token_env: Option<String>,
    pub provision: Provision,
    pub collections: Vec<CollectionSpec>,
    pub schedules: Arc<BTreeMap<String, Schedule>>,
}

impl ServiceSpec {
    /// The name that a store knows the service by: its `bucket`, if that says all and could be a service's.
    pub(crate) fn database(&self, service: &ServiceName) -> ServiceName {
        let bucket = self.bucket.as_ref().filter(|_| self.scope.is_none());
        bucket.and_then(|bucket| bucket.parse().ok()).unwrap_or_else(|| service.clone())
    }

    /// Its bucket and scope, unless its [database](Self::database) says which they are.
    pub(crate) fn location(&self, service: &ServiceName) -> Option<Location> {
        let bucket = self.bucket.clone().unwrap_or_else(|| service.to_string());
        (self.scope.is_some() || bucket != self.database(service).as_str())
            .then(|| Location { bucket, scope: self.scope.clone() })
    }
}

/// Refuses a name that Couchbase would.
fn checked_name(
    name: &str,
    what: &str,
    max_bytes: usize,
    punctuation: &str,
    not_first: &[char],
) -> Result<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if (1..=max_bytes).contains(&name.len())
        && name.chars().all(is_allowed)
        && !name.starts_with(not_first)
    {
        return Ok(name.to_owned());
    }
    Err(Error::invalid(format!(
        "`{what}` has 1 to {max_bytes} ASCII letters, digits and characters of `{punctuation}`, and starts with none of `{}`",
        String::from_iter(not_first)
    )))
}

/// What a service needs besides collections.
#[derive(Clone, Debug, Default)]
pub(crate) struct Provision {
    pub settings: NamespaceSettings,
    /// The environment variable with the password of the service's user, if it is to have one.
    pub password_env: Option<String>,
}

impl Manifest {
    /// The same services, all in the store that it is opened with: the target of a copy.
    #[must_use]
    pub fn on_one_cluster(mut self) -> Self {
        self.clusters.clear();
        for (name, service) in &mut self.services {
            service.cluster = None;
            // Said outright, since the target may have a note that the service had moved away.
            service.bucket.get_or_insert_with(|| name.to_string());
        }
        self
    }

    /// The services on a cluster, or on the store that is opened, whose names do not say where they are.
    pub(crate) fn locations(&self, cluster: Option<&str>) -> Vec<(ServiceName, Location)> {
        let there = self.services.iter().filter(|(_, spec)| spec.cluster.as_deref() == cluster);
        there.filter_map(|(name, spec)| Some((name.clone(), spec.location(name)?))).collect()
    }

    /// Each service, and the environment variable with its token for the HTTP API, if it has one.
    pub fn token_variables(&self) -> impl Iterator<Item = (&ServiceName, Option<&str>)> {
        self.services.iter().map(|(name, spec)| (name, spec.token_env.as_deref()))
    }

    /// Reads a manifest as a file would hold it. It blocks for as long as `file` does.
    pub fn read(file: impl Read) -> Result<Self> {
        Self::read_in(file, None)
    }

    /// `folder` has the files that the manifest names.
    fn read_in(file: impl Read, folder: Option<&Path>) -> Result<Self> {
        let mut text = String::new();
        let read = decoded(file).take(MAX_BYTES + 1).read_to_string(&mut text);
        if read.map_err(unreadable)? as u64 > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(Error::invalid(format!("the manifest is over the limit of {limit} MiB")));
        }
        Self::parse(&text, folder)
    }

    /// Reads a manifest file, and the graphs beside it that its schedules name.
    pub async fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let load = move || {
            let manifest = std::fs::File::open(&path)
                .map_err(unreadable)
                .and_then(|file| Self::read_in(file, path.parent()));
            manifest.map_err(|error| error.context(path.display()))
        };
        tokio::task::spawn_blocking(load).await.map_err(|e| Error::unavailable(e.to_string()))?
    }
}

fn unreadable(cause: std::io::Error) -> Error {
    let error = match cause.kind() {
        std::io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, "no such manifest"),
        _ => Error::invalid(format!("cannot read the manifest: {cause}")),
    };
    error.with_source(cause)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    budget: BudgetTable,
    #[serde(default)]
    clusters: BTreeMap<String, ClusterTable>,
    #[serde(default)]
    services: BTreeMap<Spanned<ServiceName>, ServiceTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClusterTable {
    url_env: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ServiceTable {
    cluster: Option<Spanned<String>>,
    bucket: Option<Spanned<String>>,
    scope: Option<Spanned<String>>,
    ram_mb: Option<u32>,
    replicas: Option<u8>,
    password_env: Option<Spanned<String>>,
    token_env: Option<Spanned<String>>,
    #[serde(default)]
    collections: BTreeMap<Spanned<CollectionName>, CollectionTable>,
    #[serde(default)]
    schedules: BTreeMap<Spanned<String>, ScheduleTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CollectionTable {
    source: Option<CollectionName>,
    #[serde(rename = "type")]
    tag: Option<TypeTag>,
    #[serde(default)]
    indexes: Vec<IndexTable>,
    #[serde(default)]
    public: Vec<FieldPath>,
    #[serde(default)]
    lockable: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IndexTable {
    name: Spanned<IndexName>,
    fields: Vec<String>,
    #[serde(default)]
    unique: bool,
}

impl FromStr for Manifest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, None)
    }
}

impl Manifest {
    fn parse(text: &str, folder: Option<&Path>) -> Result<Self> {
        // The line's number, never its text: somebody may have put a password there.
        let at = |offset, error: Error| error.context(format!("line {}", line_at(text, offset)));
        let file: File = toml::from_str(text).map_err(|e| {
            at(e.span().map_or(0, |span| span.start), Error::invalid(reworded(e.message())))
        })?;

        let mut clusters = BTreeMap::new();
        for (name, ClusterTable { url_env }) in file.clusters {
            if !is_variable(url_env.get_ref()) {
                let fault = "`url_env` is the name of an environment variable, such as HOT_CLUSTER_URL, and not the URL";
                return Err(at(url_env.span().start, Error::invalid(fault)));
            }
            clusters.insert(name, url_env.into_inner());
        }

        let mut services = BTreeMap::new();
        let mut databases = BTreeMap::new();
        for (service, table) in file.services {
            let ServiceTable {
                cluster,
                bucket,
                scope,
                ram_mb,
                replicas,
                password_env,
                token_env,
                collections: tables,
                schedules,
            } = table;
            if let Some(name) = password_env.as_ref().filter(|name| !is_variable(name.get_ref())) {
                let fault = "`password_env` is the name of an environment variable, such as CATALOG_PASSWORD, and not the password";
                return Err(at(name.span().start, Error::invalid(fault)));
            }
            if let Some(name) = token_env.as_ref().filter(|name| !is_variable(name.get_ref())) {
                let fault = "`token_env` is the name of an environment variable, such as CATALOG_TOKEN, and not the token";
                return Err(at(name.span().start, Error::invalid(fault)));
            }
            let token_env = token_env.map(Spanned::into_inner);
            if let Some(name) =
                cluster.as_ref().filter(|name| !clusters.contains_key(name.get_ref()))
            {
                let nearest = suggestion(name.get_ref(), clusters.keys().map(String::as_str));
                return Err(at(
                    name.span().start,
                    Error::invalid(format!("no [clusters] table has this name{nearest}")),
                ));
            }
            let cluster = cluster.map(Spanned::into_inner);
            let provision = Provision {
                settings: NamespaceSettings { ram_mb, replicas },
                password_env: password_env.map(Spanned::into_inner),
            };
            let bucket = bucket.map(|name| {
                checked_name(name.get_ref(), "bucket", 100, "_-.%", &['.'])
                    .map_err(|e| at(name.span().start, e))
            });
            // A branch's scope is longer by its tag.
            let scope = scope.filter(|name| name.get_ref() != "_default").map(|name| {
                checked_name(name.get_ref(), "scope", 228, "_-%", &['_', '%'])
                    .map_err(|e| at(name.span().start, e))
            });
            let bucket = bucket.transpose()?;
            let scope = scope.transpose()?;
            let mut collections = Vec::new();
            for (name, CollectionTable { source, tag, indexes, public, lockable }) in tables {
                let index = |IndexTable { name, fields, unique }| {
                    let fields = fields.iter().map(|field| IndexField::from_declaration(field));
                    let shape = fields
                        .collect::<Result<_>>()
                        .and_then(|fields| IndexShape::new(fields, unique))
                        .map_err(|e| at(name.span().start, e))?;
                    Ok(IndexSpec { name: name.into_inner(), shape })
                };
                let indexes = indexes.into_iter().map(index).collect::<Result<_>>()?;
                let start = name.span().start;
                let name = name.into_inner();
                let source = source.unwrap_or_else(|| name.clone());
                let spec = CollectionSpec { name, source, tag, indexes, public, lockable };
                spec.check().map_err(|e| at(start, e))?;
                collections.push(spec);
            }
            let schedules = schedules
                .into_iter()
                .map(|(name, table)| Ok((name.get_ref().clone(), table.read(&name, folder, at)?)));
            let schedules = Arc::new(schedules.collect::<Result<_>>()?);
            let spec = ServiceSpec {
                bucket,
                scope,
                cluster,
                token_env,
                provision,
                collections,
                schedules,
            };
            let name = service.get_ref();
            // MongoDB does not allow names that differ only in case.
            let database = spec.database(name).as_str().to_ascii_lowercase();
            for place in
                [database].into_iter().chain(spec.location(name).map(|at| format!("{at:?}")))
            {
                if let Some(other) = databases.insert((spec.cluster.clone(), place), name.clone()) {
                    let fault = format!("`{name}` and `{other}` would share one database");
                    return Err(at(service.span().start, Error::invalid(fault)));
                }
            }
            services.insert(service.into_inner(), spec);
        }
        Ok(Self { services, budget: file.budget, clusters })
    }
}

/// Capitals only, since messages repeat the name and a password put there must not pass for one.
fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        let index =
            |body: &str| format!("[services.a.collections.b]\nindexes = [\n{{ {body} }},\n]");
        for (text, expected) in [
            (
                "\n[services.a.colections.b]".to_owned(),
                "line 2: unknown key `colections`; did you mean `collections`?",
            ),
            (
                index("name = 'i', feilds = ['x']"),
                "line 3: unknown key `feilds`; did you mean `fields`?",
            ),
            (index("name = 'i', fields = []"), "line 3: an index has 1 to 16 fields"),
            (
                index("name = 'i', fields = ['a[]', 'b[]']"),
                "line 3: an index has at most one array field",
            ),
            (
                index("name = 'i', fields = ['a DESC']"),
                "line 3: \"a DESC\" would index a field of that very name: an index serves both directions",
            ),
            (index("name = 'i', fields = ['a..b']"), "line 3: \"a..b\" is not a field path"),
            (
                index("name = 'i', fields = ['a'] }, { name = 'i', fields = ['b']"),
                "line 1: `b` has two indexes named `i`",
            ),
            ("[services.a.schedules.n]\nworkflow = 'w'\ncron = '0 25 * * *'".to_owned(), "line 3: \"0 25 * * *\" is no cron expression"),
            (
                "[services.a.schedules.n]\nzone = 'Europe/Bucarest'\ncron = '@daily'\nworkflow = 'w'".to_owned(),
                "line 2: \"Europe/Bucarest\" is no IANA time zone such as \"Europe/Bucharest\"; did you mean `Europe/Bucharest`?",
            ),
            ("[services.'a b']".to_owned(), "line 1: \"a b\" is not a valid service name"),
            (
                "[services.a]\n[services.b]\nbucket = 'A'".to_owned(),
                "line 2: `b` and `a` would share one database",
            ),
            ("[services.a]\npassword = 'hunter2'".to_owned(), "line 2: unknown key `password`"),
            (
                "[services.a]\npassword_env = 'hunter2'".to_owned(),
                "line 2: `password_env` is the name",
            ),
            ("[services.a]\nbucket = 'hunter2".to_owned(), "line 2: "),
            (
                "[clusters]\nhot = 'mongodb://u:hunter2@h'".to_owned(),
                "line 2: a string is out of place",
            ),
        ] {
            let message = text.parse::<Manifest>().unwrap_err().to_string();
            assert!(message.starts_with(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
