//! Opening and closing a store, and declaring and awaiting a service's storage.

use std::{path::PathBuf, time::Duration};

use lockstead::{
    Collection, Error, Result, Service, Store,
    schema::{CollectionSpec, Manifest, Readiness, TypeTag},
};
use serde::Deserialize;

use crate::{handles::Handle, reply::Reply};

/// A duration, which Java sends in nanoseconds. The greatest means for ever.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Nanos(i64);

impl From<Nanos> for Duration {
    fn from(Nanos(nanos): Nanos) -> Self {
        match nanos {
            i64::MAX => Self::MAX,
            _ => Self::from_nanos(nanos.max(0).unsigned_abs()),
        }
    }
}

/// A store, and the name of one of its services.
#[derive(Deserialize)]
pub(crate) struct ServiceRef(pub Handle<Store>, String);

impl ServiceRef {
    pub(crate) fn get(&self) -> Result<Service> {
        self.0.get()?.service(&self.1)
    }

    pub(crate) fn collection(&self, name: &str) -> Result<Collection> {
        self.get()?.collection(name)
    }
}

#[derive(Deserialize)]
pub(crate) struct Open {
    /// The version of the jar, which may have been told to load another library than its own.
    version: String,
    url: String,
    manifest_file: Option<PathBuf>,
    manifest_bytes: Option<Vec<u8>>,
    environment: Option<String>,
    call_timeout: Option<Nanos>,
}

impl Open {
    pub(crate) async fn run(self) -> Result<Reply> {
        const VERSION: &str = env!("CARGO_PKG_VERSION");
        if self.version != VERSION {
            return Err(Error::incompatible(format!(
                "the jar has version {}, and its native library {VERSION}",
                self.version
            )));
        }
        let mut builder = Store::builder();
        if let Some(path) = self.manifest_file {
            builder = builder.manifest(Manifest::load(path).await?);
        } else if let Some(bytes) = self.manifest_bytes {
            let manifest = Manifest::read(&*bytes).map_err(|e| e.context("the manifest"))?;
            builder = builder.manifest(manifest);
        }
        if let Some(environment) = self.environment {
            builder = builder.environment(environment.parse()?);
        }
        if let Some(timeout) = self.call_timeout {
            builder = builder.call_timeout(timeout.into());
        }
        Reply::of(Handle::new(builder.open(&self.url).await?, None))
    }
}

#[derive(Deserialize)]
pub(crate) struct Close {
    store: Handle<Store>,
    within: Nanos,
}

impl Close {
    pub(crate) async fn run(self) -> Result<Reply> {
        let closed = self.store.get()?.shutdown_within(self.within.into()).await;
        self.store.remove_with_contents();
        closed.map(|()| Reply::empty())
    }
}

/// Refuses a name when it is given, and not at its first use.
#[derive(Deserialize)]
pub(crate) struct CheckNames {
    service: ServiceRef,
    collection: Option<String>,
}

impl CheckNames {
    pub(crate) async fn run(self) -> Result<Reply> {
        let service = self.service.get()?;
        self.collection.map(|name| service.collection(&name)).transpose()?;
        Ok(Reply::empty())
    }
}

#[derive(Deserialize)]
struct Index {
    name: String,
    fields: Vec<String>,
    unique: bool,
}

#[derive(Deserialize)]
pub(crate) struct Declare {
    service: ServiceRef,
    name: String,
    source: Option<String>,
    tag: Option<TypeTag>,
    indexes: Vec<Index>,
    public: Vec<String>,
    lockable: bool,
}

impl Declare {
    pub(crate) async fn run(self) -> Result<Reply> {
        let mut spec = CollectionSpec::new(self.name.parse()?);
        spec.source = self.source.unwrap_or(self.name).parse()?;
        spec.tag = self.tag;
        spec.public = self.public.iter().map(|path| path.parse()).collect::<Result<_>>()?;
        spec.lockable = self.lockable;
        for Index { name, fields, unique } in &self.indexes {
            let fields: Vec<_> = fields.iter().map(String::as_str).collect();
            spec = match unique {
                true => spec.unique_index(name, &fields)?,
                false => spec.index(name, &fields)?,
            };
        }
        self.service.get()?.declare(spec).await.map(|_| Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct AwaitReady {
    service: ServiceRef,
}

impl AwaitReady {
    pub(crate) async fn run(self) -> Result<Reply> {
        self.service.get()?.ready().await.map(|()| Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct GetReadiness {
    service: ServiceRef,
}

impl GetReadiness {
    pub(crate) async fn run(self) -> Result<Reply> {
        match self.service.get()?.readiness() {
            Readiness::Ready => Reply::of(true),
            Readiness::Reconciling => Reply::of(false),
            Readiness::Failed(error) => Err(error),
        }
    }
}

/// Reads one record, as the HTTP server's own probe does.
#[derive(Deserialize)]
pub(crate) struct Ping {
    service: ServiceRef,
    within: Nanos,
}

impl Ping {
    pub(crate) async fn run(self) -> Result<Reply> {
        let lock = self.service.get()?.lock("readyz");
        let read = tokio::time::timeout(self.within.into(), lock.status()).await;
        read.map_err(|_| Error::unavailable("the store did not answer"))?.map(|_| Reply::empty())
    }
}
