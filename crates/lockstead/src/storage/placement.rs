//! Making sure that all of a service's processes agree on where it lives.
//!
//! A manifest may put a service in another database or cluster. A process without that manifest would
//! use the database of the service's own name, and hold the same locks as the others at the same time.
//! So a process that places a service elsewhere leaves a note, and one that names no place looks for
//! such a note before its first write.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use lockstead_core::{Environment, Error, ErrorKind, Namespace, Result, ServiceName};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::{Cluster, ledger::LEDGER_KEY, manifest::ServiceSpec};
use crate::{
    context::{Connection, Edit, Format, Freshness, WriteGate},
    lock::FLOOR_KEY,
};

/// How long a service on another cluster waits for the store that was opened, which it needs for
/// nothing else.
const HOME_TIMEOUT: Duration = Duration::from_secs(2);

/// Where a manifest puts a service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Note {
    format: Format,
    bucket: Option<ServiceName>,
    cluster: Option<String>,
}

/// Where this process takes one service to live.
pub(crate) struct Placement {
    name: ServiceName,
    pub namespace: Namespace,
    /// What the manifest says, if it declares the service.
    declared: Option<Note>,
    /// The store that was opened, which is all that a process without the manifest can see.
    home: Connection,
    checked: OnceCell<()>,
    confirmed: OnceCell<()>,
}

impl Placement {
    pub(crate) fn new(
        name: &ServiceName,
        spec: Option<&ServiceSpec>,
        environment: &Environment,
        home: &Cluster,
    ) -> Arc<Self> {
        let declared = spec.map(|spec| Note {
            format: Format,
            bucket: spec.bucket.clone(),
            cluster: spec.cluster.clone(),
        });
        let database = spec.and_then(|spec| spec.bucket.as_ref()).unwrap_or(name);
        let is_on_another_cluster = spec.is_some_and(|spec| spec.cluster.is_some());
        let timeout = if is_on_another_cluster { HOME_TIMEOUT } else { Duration::MAX };
        Arc::new(Self {
            name: name.clone(),
            namespace: Namespace { service: database.clone(), environment: environment.clone() },
            declared,
            home: home.backend.at_most(timeout),
            checked: OnceCell::new(),
            confirmed: OnceCell::new(),
        })
    }

    /// Fails if this process names no place for the service, and others put it elsewhere.
    pub(crate) async fn check(&self) -> Result<()> {
        let check = async || {
            if self.explicit().is_some() {
                return Ok(());
            }
            match unless_denied(self.find_note().await)?.flatten() {
                Some(note) => Err(self.refusal(&note)),
                None => Ok(()),
            }
        };
        self.checked.get_or_try_init(check).await.copied()
    }

    /// Makes the note say what the manifest does. Naming the service's own database removes it.
    pub(crate) async fn apply(&self) -> Result<()> {
        if self.explicit().is_some() && !self.is_elsewhere() {
            return self.forget(&self.namespace.environment).await;
        }
        self.pass().await
    }

    /// Removes the note about one environment.
    pub(crate) async fn forget(&self, environment: &Environment) -> Result<()> {
        let shared = shared_namespace();
        let records = self.home.records(&shared);
        let key = self.key(environment);
        let forget = async {
            if self.has_shared_namespace().await? && records.exists(&key).await? {
                records.delete(&key).await?;
            }
            Ok(())
        };
        unless_denied(forget.await).map(drop)
    }

    fn explicit(&self) -> Option<&Note> {
        self.declared.as_ref().filter(|note| **note != Note::default())
    }

    fn is_elsewhere(&self) -> bool {
        self.namespace.service != self.name
            || self.explicit().is_some_and(|note| note.cluster.is_some())
    }

    fn key(&self, environment: &Environment) -> String {
        format!("placement/{}/{environment}", self.name)
    }

    /// Where a namespace is a bucket, none is made for the notes. Each then stays with its service.
    async fn has_shared_namespace(&self) -> Result<bool> {
        Ok(!self.home.capabilities().await?.needs_namespaces)
    }

    async fn leave_note(&self, note: &Note) -> Result<()> {
        let namespace = match self.has_shared_namespace().await? {
            true => shared_namespace(),
            false if note.cluster.is_none() => self.namespace.clone(),
            false => return Ok(()),
        };
        let key = self.key(&self.namespace.environment);
        let edit = |earlier: Option<Note>| {
            Ok(if earlier.as_ref() == Some(note) { Edit::Keep } else { Edit::Put(note.clone()) })
        };
        self.home.records(&namespace).update(&key, Freshness::Latest, edit).await
    }

    async fn find_note(&self) -> Result<Option<Note>> {
        let Namespace { environment, .. } = &self.namespace;
        let key = self.key(environment);
        if self.has_shared_namespace().await? {
            return self.home.records(&shared_namespace()).get(&key, Freshness::Latest).await;
        }
        // A search takes management calls, so it is made only before a service's first use.
        let own = self.home.records(&self.namespace);
        if self.declared.is_some() || own.exists(LEDGER_KEY).await? || own.exists(FLOOR_KEY).await?
        {
            return Ok(None);
        }
        for service in self.home.manage(|b| b.services(environment)).await? {
            let other = Namespace { service, environment: environment.clone() };
            let note = self.home.records(&other).get(&key, Freshness::Latest).await;
            if let Some(note) = unless_denied(note)?.flatten() {
                return Ok(Some(note));
            }
        }
        Ok(None)
    }

    fn refusal(&self, note: &Note) -> Error {
        let name = &self.name;
        let bucket = note.bucket.iter().map(|bucket| format!("`bucket = \"{bucket}\"`"));
        let cluster = note.cluster.iter().map(|cluster| format!("`cluster = {cluster:?}`"));
        let settings = bucket.chain(cluster).collect::<Vec<_>>().join(" and ");
        Error::invalid(format!(
            "other processes use `{name}` with {settings} in their manifest, and this one would use other locks and documents; \
            use that manifest, or give this one `bucket = \"{name}\"` if it is meant to differ"
        ))
    }
}

impl WriteGate for Placement {
    fn has_passed(&self) -> bool {
        self.confirmed.initialized()
    }

    /// [Checks](Self::check), and leaves a note if the service is elsewhere.
    fn pass(&self) -> BoxFuture<'_, Result<()>> {
        let confirm = || async {
            self.check().await?;
            let Some(note) = self.explicit().filter(|_| self.is_elsewhere()) else { return Ok(()) };
            match unless_denied(self.leave_note(note).await) {
                Err(error) if note.cluster.is_none() => Err(error),
                _ => Ok(()),
            }
        };
        self.confirmed.get_or_try_init(confirm).map(|confirmed| confirmed.copied()).boxed()
    }
}

/// The default control namespace, since only a manifest could name another.
fn shared_namespace() -> Namespace {
    Namespace::main_of(&ServiceName::control())
}

/// A user who is confined to one service can neither leave nor see a note, nor use the wrong database.
fn unless_denied<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
        other => other.map(Some),
    }
}
