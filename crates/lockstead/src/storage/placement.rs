//! Making sure that all of a service's processes agree on where it lives.
//!
//! A manifest may put a service in another database or cluster. A process without that manifest would
//! use the database of the service's own name, and hold the same locks as the others at the same time.
//! So a process that places a service elsewhere leaves a note, and one that names no place looks for
//! such a note before it writes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use lockstead_core::{
    Environment, Error, ErrorKind, Namespace, Result, ServiceName, seam::Location,
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::{Cluster, ledger::LEDGER_KEY, manifest::ServiceSpec};
use crate::{
    context::{Connection, Context, Edit, Format, Freshness, Timer, WriteGate, millis},
    lock::{FLOOR_KEY, LockSettings, LockTable},
};

/// How long a service on another cluster waits for the store that was opened, which it needs for
/// nothing else.
const HOME_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a process that names no place relies on having found no note.
const RECHECK: Duration = Duration::from_secs(1);

/// Where a manifest puts a service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Note {
    format: Format,
    bucket: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scope: Option<String>,
    cluster: Option<String>,
}

/// Where this process takes one service to live.
pub(crate) struct Placement {
    name: ServiceName,
    pub namespace: Namespace,
    /// What the manifest says, if it declares the service.
    declared: Option<Note>,
    /// The bucket and scope that it names, which only a store with such things heeds.
    pub location: Option<Location>,
    /// The store that was opened, which is all that a process without the manifest can see.
    home: Connection,
    timer: Timer,
    locks: LockSettings,
    /// Until when the last check holds, in milliseconds on the timer.
    checked_until: AtomicU64,
    /// Held during a check, so that simultaneous writers share one.
    checking: tokio::sync::Mutex<()>,
    announced: OnceCell<()>,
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
            scope: spec.scope.clone(),
            cluster: spec.cluster.clone(),
        });
        let database = spec.map_or_else(|| name.clone(), |spec| spec.database(name));
        let is_on_another_cluster = spec.is_some_and(|spec| spec.cluster.is_some());
        let timeout = if is_on_another_cluster { HOME_TIMEOUT } else { Duration::MAX };
        Arc::new(Self {
            name: name.clone(),
            namespace: Namespace { service: database, environment: environment.clone() },
            declared,
            location: spec.and_then(|spec| spec.location(name)),
            home: home.backend.at_most(timeout),
            timer: home.timer.clone(),
            locks: home.locks.clone(),
            checked_until: AtomicU64::new(0),
            checking: tokio::sync::Mutex::default(),
            announced: OnceCell::new(),
        })
    }

    /// Fails if this process names no place for the service, and others put it elsewhere.
    pub(crate) async fn check(&self) -> Result<()> {
        let _checking = self.checking.lock().await;
        if self.explicit().is_some() || self.is_checked() {
            return Ok(());
        }
        // Without a shared namespace a search is costly, and is made once.
        let holds_for = if self.has_shared_namespace().await? { RECHECK } else { Duration::MAX };
        let until = self.timer.after(holds_for);
        if let Some(note) = unless_denied(self.find_note().await)?.flatten() {
            return Err(self.refusal(&note));
        }
        self.checked_until.store(millis(until), Relaxed);
        Ok(())
    }

    fn is_checked(&self) -> bool {
        millis(self.timer.now()) < self.checked_until.load(Relaxed)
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
            || self.location.is_some() && self.home.known_capabilities().needs_namespaces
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
        let records = self.home.records(&namespace);
        if records.get(&key, Freshness::Latest).await?.as_ref() == Some(note) {
            return Ok(());
        }
        // Before the note, which would stop those processes although this manifest may be the mistake.
        let was_used = self.refuse_if_locked_at_home().await?;
        records.update(&key, Freshness::Latest, |_| Ok(Edit::Put(note.clone()))).await?;
        if was_used {
            // A process that is running there goes by its last check until then.
            self.timer.sleep(RECHECK).await;
            self.refuse_if_locked_at_home().await?;
        }
        Ok(())
    }

    /// Fails if a lock is held in the database of the service's own name. Says whether one ever was.
    async fn refuse_if_locked_at_home(&self) -> Result<bool> {
        let name = &self.name;
        let namespace = Namespace { service: name.clone(), ..self.namespace.clone() };
        let context = Context::new(self.home.clone(), namespace, self.timer.clone());
        let table = LockTable::new(&context, &self.locks);
        if !self.has_shared_namespace().await?
            || unless_denied(table.has_any_record().await)? != Some(true)
        {
            return Ok(false);
        }
        let locks = table.list().await?;
        // Every process of the store may take the turn to manage storage there.
        let mut holders =
            locks.iter().filter(|lock| lock.kind != "turn").flat_map(|lock| &lock.holders);
        let Some(holder) = holders.find(|holder| !holder.looks_dead) else { return Ok(true) };
        Err(Error::invalid(format!(
            "process {} on {} holds a lock of `{name}` in the database of that name, and this manifest puts the service elsewhere; \
            stop the processes that lack its `bucket` or `cluster` first",
            holder.pid, holder.host
        )))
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
        let mut services = self.home.manage(|b| b.services(environment)).await?;
        services.extend(
            self.home.manage(|b| b.name_other_locations()).await?.into_iter().map(|(name, _)| name),
        );
        for service in services {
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
        let scope = note.scope.iter().map(|scope| format!("`scope = {scope:?}`"));
        let settings = bucket.chain(scope).chain(cluster).collect::<Vec<_>>().join(" and ");
        Error::invalid(format!(
            "other processes use `{name}` with {settings} in their manifest, and this one would use other locks and documents; \
            use that manifest, or give this one `bucket = \"{name}\"` if it is meant to differ"
        ))
    }
}

impl WriteGate for Placement {
    fn has_passed(&self) -> bool {
        if self.explicit().is_some() { self.announced.initialized() } else { self.is_checked() }
    }

    /// [Checks](Self::check), or leaves a note if the service is elsewhere.
    fn pass(&self) -> BoxFuture<'_, Result<()>> {
        let Some(note) = self.explicit() else { return self.check().boxed() };
        let announce = move || async move {
            if !self.is_elsewhere() {
                return Ok(());
            }
            match unless_denied(self.leave_note(note).await) {
                // A service on another cluster must not depend on this one.
                Err(error) if note.cluster.is_none() || error.kind() == ErrorKind::Invalid => {
                    Err(error)
                }
                _ => Ok(()),
            }
        };
        self.announced.get_or_try_init(announce).map(|announced| announced.copied()).boxed()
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
