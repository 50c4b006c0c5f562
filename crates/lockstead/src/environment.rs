//! Branch environments: which exist, whether they are in use, and removing them.
//!
//! A store's own names for an environment are hashed, so `main` keeps a list of them as typed. Each
//! environment keeps its own record of use, which even credentials that reach nothing else can write.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use lockstead_core::{
    Environment, Error, ErrorKind, Namespace, Result,
    seam::{Durability, Outcome},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    Service,
    lock::LockTable,
    manager::{Cluster, Manager},
    stored::{self, Format, millis},
};

const USE_KEY: &str = "use";

/// The keys of the list lie between these.
const LIST_KEYS: [&str; 2] = ["environment/", "environment0"];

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
}

/// This process's use of one namespace. In `main` it does nothing.
pub(crate) struct Presence {
    id: u64,
    cluster: Arc<Cluster>,
    table: Arc<LockTable>,
    namespace: Namespace,
    /// Held across each write, so that no heartbeat can land after the goodbye.
    has_left: tokio::sync::Mutex<bool>,
    stopped: watch::Sender<bool>,
}

impl Presence {
    pub(crate) fn start(
        namespace: Namespace,
        cluster: Arc<Cluster>,
        table: Arc<LockTable>,
        manager: &Manager,
    ) -> Arc<Self> {
        let has_left = (namespace.environment == Environment::default()).into();
        let presence = Arc::new(Self {
            id: stored::random_id(),
            cluster,
            table,
            namespace,
            has_left,
            stopped: watch::Sender::new(false),
        });
        if presence.namespace.environment != Environment::default() {
            manager.run(Arc::clone(&presence).beat());
        }
        presence
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    async fn beat(self: Arc<Self>) {
        let (clock, mut stopped) = (&self.cluster.locks.clock, self.stopped.subscribe());
        loop {
            self.stamp(true, false).await;
            tokio::select! {
                biased;
                _ = stopped.wait_for(|stopped| *stopped) => return,
                () = clock.sleep_until(clock.now() + HEARTBEAT) => {}
            }
        }
    }

    pub(crate) fn stop(&self) {
        self.stopped.send_replace(true);
    }

    /// Lists the environment, now that something is stored in it.
    pub(crate) async fn register(&self) {
        self.stamp(true, true).await;
    }

    pub(crate) async fn leave(&self) {
        self.stop();
        self.stamp(false, false).await;
    }

    /// A process that has only read creates no record, but keeps up one that exists.
    async fn stamp(&self, is_present: bool, registers: bool) {
        let mut has_left = self.has_left.lock().await;
        let backend = self.table.backend.at_most(Duration::from_secs(5));
        let stamp = async {
            loop {
                let (version, mut record): (_, Use) =
                    stored::read(&backend, &self.namespace, USE_KEY).await?;
                if registers || version.is_none() && self.table.has_been_used() {
                    let (main, key) = (
                        Namespace::main_of(&self.namespace.service),
                        format!("{}{}", LIST_KEYS[0], self.namespace.environment),
                    );
                    match stored::write(
                        &backend,
                        &main,
                        (&key, None),
                        &Use::default(),
                        Durability::Durable,
                        &[],
                    )
                    .await
                    {
                        // An administrator's `apply` lists it then.
                        Err(error) if error.kind() == ErrorKind::Denied => {}
                        listed => drop(listed?),
                    }
                } else if version.is_none() {
                    return Ok(());
                }
                let wall = millis(self.cluster.locks.clock.wall());
                record.last = wall.max(record.last);
                record
                    .processes
                    .retain(|id, seen| *id != self.id && seen.abs_diff(wall) < millis(PRESENT_FOR));
                record.processes.extend(is_present.then_some((self.id, wall)));
                // Durable, or a failover could make an environment that is in use look idle.
                let written = stored::write(
                    &backend,
                    &self.namespace,
                    (USE_KEY, version),
                    &record,
                    Durability::Durable,
                    &[],
                )
                .await;
                if let Outcome::Applied(_) = written? {
                    return Result::Ok(());
                }
            }
        };
        if !*has_left {
            *has_left = !is_present;
            let _ = stamp.await.inspect_err(
                |error: &Error| tracing::debug!(%error, "an environment's use was not recorded"),
            );
        }
    }
}

impl Service {
    /// This service's environments other than `main`, whichever one this store was opened on.
    pub async fn environments(&self) -> Result<Vec<EnvironmentStatus>> {
        let (main, mut all) = (Namespace::main_of(&self.namespace().service), Vec::new());
        let mut pages = stored::pages(self.backend(), &main, LIST_KEYS, 512);
        while let Some(page) = pages.try_next().await? {
            for record in page {
                let name = record.key.strip_prefix(LIST_KEYS[0]).unwrap_or_default();
                all.extend(self.environment(name.parse()?).await?);
            }
        }
        Ok(all)
    }

    async fn environment(&self, name: Environment) -> Result<Option<EnvironmentStatus>> {
        let namespace = Namespace { environment: name.clone(), ..self.namespace().clone() };
        let (version, record): (_, Use) = stored::read(self.backend(), &namespace, USE_KEY).await?;
        let wall = millis(self.cluster().locks.clock.wall());
        let is_in_use =
            record.processes.values().any(|seen| wall.saturating_sub(*seen) < millis(PRESENT_FOR));
        Ok(version.map(|_| EnvironmentStatus {
            name,
            idle: Duration::from_millis(wall.saturating_sub(record.last)),
            is_in_use,
        }))
    }

    /// Removes an environment with all its documents and locks. It refuses `main`, and unless
    /// `even_in_use`, one that a process has open.
    pub async fn drop_environment(&self, name: &Environment, even_in_use: bool) -> Result<()> {
        let service = self.name();
        if *name == Environment::default() {
            return Err(Error::invalid("`main` is never dropped"));
        }
        let check = async || match self.environment(name.clone()).await? {
            None => Err(Error::new(
                ErrorKind::NotFound,
                format!("`{service}` has no environment {:?}", name.as_str()),
            )),
            Some(status) if status.is_in_use && !even_in_use => {
                let fault = format!(
                    "a process has environment {:?} of `{service}` open; stop it, or drop with --force",
                    name.as_str()
                );
                Err(Error::new(ErrorKind::Conflict, fault))
            }
            Some(_) => Ok(()),
        };
        check().await?;
        let namespace = Namespace { environment: name.clone(), ..self.namespace().clone() };
        self.keeper().drop_namespace(&namespace, check()).await?;
        self.placement().forget(name).await?;
        let (main, key) =
            (Namespace::main_of(&self.namespace().service), format!("{}{name}", LIST_KEYS[0]));
        self.cluster().backend.write(|b| b.delete_record(&main, &key, None)).await.map(drop)
    }
}
