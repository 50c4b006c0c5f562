//! Branch environments: which exist, whether they are in use, and removing them.
//!
//! A store's own names for an environment are hashed, so `main` keeps a list of them as typed. Each
//! environment keeps its own record of use, which even credentials that reach nothing else can write.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, TryStreamExt};
use lockstead_core::{Environment, Error, ErrorKind, Namespace, Remedy, Result, ServiceName};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{Manifest, Purpose, Storage};
use crate::{
    context::{Context, Edit, Format, Freshness, decode, millis, random_id},
    lock::LockTable,
};

const USE_KEY: &str = "use";

/// The keys of the list lie between these.
const LIST_KEYS: [&str; 2] = ["environment/", "environment0"];

const MAX_DECLARED_WITH: usize = 256;

/// How often a process says that it is still there.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// Generous, since it compares wall clocks and a mistake costs somebody their data.
const PRESENT_FOR: Duration = Duration::from_secs(10 * 60);

#[derive(Default, Serialize, Deserialize)]
struct Use {
    format: Format,
    /// By wall clock, in milliseconds.
    last: u64,
    /// When each process that has it open last said so.
    processes: BTreeMap<u64, u64>,
}

/// An entry of the list.
#[derive(Serialize, Deserialize)]
struct Listing {
    format: Format,
    /// The services of the manifest under which it was first used.
    #[serde(default)]
    declared_with: Vec<ServiceName>,
}

/// One environment of one service.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EnvironmentStatus {
    /// Its name, as it was typed.
    pub name: Environment,
    /// How long ago a process last had it open.
    pub idle: Duration,
    /// Whether a process has it open now, or died with it open in the last ten minutes.
    pub is_in_use: bool,
    /// The services of the manifest under which it was first used, which tells whose it is.
    pub declared_with: Vec<ServiceName>,
}

/// What dropping an environment does if a process has it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnInUse {
    /// Fail with [`Conflict`](ErrorKind::Conflict), and change nothing.
    Refuse,
    /// Drop it all the same.
    Drop,
}

fn list_key(environment: &Environment) -> String {
    format!("{}{environment}", LIST_KEYS[0])
}

/// What a process says about its use of an environment.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    /// It has the environment open.
    Open,
    /// It has the environment open, and has stored something there.
    Stored,
    Goodbye,
}

/// Keeps saying that this process has one namespace open. In `main`, and for a process that only
/// looks, it does nothing.
pub(super) struct EnvironmentHeartbeat {
    id: u64,
    context: Context,
    locks: Weak<LockTable>,
    listing: Listing,
    /// Whether the environment has been seen to have a record of its use.
    has_record: AtomicBool,
    /// Held across each write, so that no heartbeat can land after the goodbye.
    has_left: tokio::sync::Mutex<bool>,
}

impl EnvironmentHeartbeat {
    pub(super) fn start(
        context: &Context,
        locks: &Arc<LockTable>,
        manifest: Option<&Manifest>,
        purpose: Purpose,
    ) -> Arc<Self> {
        let is_silent =
            context.namespace.environment == Environment::default() || purpose != Purpose::Use;
        let declared =
            manifest.filter(|_| !is_silent).into_iter().flat_map(|own| own.services.keys());
        let heartbeat = Arc::new(Self {
            id: random_id(),
            context: context.for_leases(),
            locks: Arc::downgrade(locks),
            listing: Listing {
                format: Format,
                declared_with: declared.take(MAX_DECLARED_WITH).cloned().collect(),
            },
            has_record: AtomicBool::new(false),
            has_left: is_silent.into(),
        });
        if !is_silent {
            // A guard may outlive every other handle of its service.
            let beat = Arc::clone(&heartbeat).beat(locks.first_use(), locks.ended().clone());
            context.tasks().spawn("environment heartbeat", beat);
        }
        heartbeat
    }

    /// A write that is under way is finished, or it could land after the goodbye.
    async fn beat(self: Arc<Self>, first_lock: impl Future<Output = ()>, stop: CancellationToken) {
        let mut first_lock = std::pin::pin!(first_lock.fuse());
        loop {
            self.send(Presence::Open).await;
            tokio::select! {
                biased;
                () = stop.cancelled() => return,
                // That lists the environment, which a process that is killed could not do later.
                () = &mut first_lock, if !self.has_record.load(Relaxed) => {}
                () = self.context.timer.sleep(HEARTBEAT) => {}
            }
        }
    }

    /// Whether the environment has something that pruning would remove if this stopped.
    pub(super) fn is_needed(&self) -> bool {
        self.context.namespace.environment != Environment::default()
            && (self.has_record.load(Relaxed) || self.has_used_locks())
    }

    fn has_used_locks(&self) -> bool {
        self.locks.upgrade().is_some_and(|locks| locks.has_been_used())
    }

    /// Lists the environment, now that something is stored in it.
    pub(super) async fn register(&self) {
        self.send(Presence::Stored).await;
    }

    pub(super) async fn leave(&self) {
        self.send(Presence::Goodbye).await;
    }

    async fn send(&self, presence: Presence) {
        let mut has_left = self.has_left.lock().await;
        if !*has_left {
            *has_left = presence == Presence::Goodbye;
            if let Err(error) = self.record(presence).await {
                tracing::debug!(%error, "an environment's use was not recorded");
            }
        }
    }

    /// A process that has only read creates no record, but keeps up one that exists.
    async fn record(&self, presence: Presence) -> Result<()> {
        let records = self.context.records();
        if presence != Presence::Stored {
            let mut exists = false;
            let keep_up = |record: Option<Use>| {
                exists = record.is_some();
                Ok(record.map_or(Edit::Keep, |record| self.edit(record, presence)))
            };
            records.update(USE_KEY, Freshness::Latest, keep_up).await?;
            if exists || !self.has_used_locks() {
                return Ok(());
            }
        }
        let Namespace { service, environment } = &self.context.namespace;
        let main = Namespace::main_of(service);
        match self
            .context
            .backend
            .records(&main)
            .create(&list_key(environment), &self.listing)
            .await
        {
            // An administrator's `apply` lists it then.
            Err(error) if error.kind() == ErrorKind::Denied => {}
            listed => drop(listed?),
        }
        let create = |record: Option<Use>| Ok(self.edit(record.unwrap_or_default(), presence));
        records.update(USE_KEY, Freshness::Latest, create).await
    }

    fn edit(&self, mut record: Use, presence: Presence) -> Edit<Use> {
        self.has_record.store(true, Relaxed);
        let wall = millis(self.context.timer.wall());
        record.last = wall.max(record.last);
        record
            .processes
            .retain(|id, seen| *id != self.id && seen.abs_diff(wall) < millis(PRESENT_FOR));
        if presence != Presence::Goodbye {
            record.processes.insert(self.id, wall);
        }
        Edit::Put(record)
    }
}

impl Storage {
    /// Lists its environment, after a write that was no lock's and made no storage.
    pub(crate) async fn register_environment(&self) {
        self.heartbeat.register().await;
    }

    /// This service's environments other than `main`.
    pub(crate) async fn environments(&self) -> Result<Vec<EnvironmentStatus>> {
        let main = Namespace::main_of(&self.namespace().service);
        let mut listed = self.backend().records(&main).between(LIST_KEYS, 512);
        let mut all = Vec::new();
        while let Some(record) = listed.try_next().await? {
            let name = record.key.strip_prefix(LIST_KEYS[0]).unwrap_or_default();
            let Listing { declared_with, .. } = decode(&record)?;
            let status = self.environment(name.parse()?).await?;
            all.extend(status.map(|status| EnvironmentStatus { declared_with, ..status }));
        }
        Ok(all)
    }

    /// Whether it has no collections, runs, locks or elections.
    pub(crate) async fn is_bare(&self) -> Result<bool> {
        for keys in [
            ["workflow/", "workflow0"],
            ["lock/named/", "lock/named0"],
            ["lock/election/", "lock/election0"],
        ] {
            if self.records().between(keys, 1).try_next().await?.is_some() {
                return Ok(false);
            }
        }
        let inventory = self.inventory().await?;
        Ok(inventory.unnameable.is_empty()
            && inventory.collections.iter().all(|one| one.looks_unused))
    }

    async fn environment(&self, name: Environment) -> Result<Option<EnvironmentStatus>> {
        let namespace = Namespace { environment: name.clone(), ..self.namespace().clone() };
        let record = self.backend().records(&namespace).get(USE_KEY, Freshness::Latest).await?;
        let wall = millis(self.context.timer.wall());
        let is_recent = |seen: &u64| wall.saturating_sub(*seen) < millis(PRESENT_FOR);
        Ok(record.map(|record: Use| EnvironmentStatus {
            name,
            idle: Duration::from_millis(wall.saturating_sub(record.last)),
            is_in_use: record.processes.values().any(is_recent),
            declared_with: Vec::new(),
        }))
    }

    pub(crate) async fn drop_environment(
        &self,
        name: &Environment,
        on_in_use: OnInUse,
    ) -> Result<()> {
        let service = &self.name;
        if *name == Environment::default() {
            return Err(Error::invalid("`main` is never dropped"));
        }
        let check = async || match self.environment(name.clone()).await? {
            None => Err(Error::new(
                ErrorKind::NotFound,
                format!("`{service}` has no environment {:?}", name.as_str()),
            )),
            Some(status) if status.is_in_use && on_in_use == OnInUse::Refuse => {
                let fault = format!(
                    "a process has environment {:?} of `{service}` open; stop it first",
                    name.as_str()
                );
                Err(Error::new(ErrorKind::Conflict, fault).with_remedy(Remedy::DropInUse))
            }
            Some(_) => Ok(()),
        };
        check().await?;
        let namespace = Namespace { environment: name.clone(), ..self.namespace().clone() };
        self.reconciler.drop_namespace(&namespace, check()).await?;
        self.placement.forget(name).await?;
        let main = Namespace::main_of(&namespace.service);
        self.cluster.backend.records(&main).delete(&list_key(name)).await
    }
}
