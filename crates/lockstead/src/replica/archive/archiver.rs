//! Keeping an archive up to date with a store.

use std::{convert::Infallible, time::Duration};

use lockstead_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::{
    Archive, catalog,
    object::{LOG, SNAPSHOTS, SnapshotId, record_number},
    view::View,
    writer::Writer,
};
use crate::{
    replica::{DownstreamKind, Journal, Progress, reports::HEARTBEAT},
    store::Store,
};

/// How often new commits are sent, and so about how far the archive lags.
const INTERVAL: Duration = Duration::from_secs(1);

/// How often an archiver that has sent anything makes sure that a restore would find its objects.
const AUDIT_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// How long an archiver that is told to stop tries to send the last commits.
const LAST_SEND_LIMIT: Duration = Duration::from_secs(10);

/// Sends an embedded store's commits and snapshots to an [`Archive`], and deletes what has expired
/// there. All its state is in the archive, so another can carry on after any crash.
///
/// ```
/// use lockstead::{OnExistingData, Store, json, replica::{Archive, Archiver, Moment}};
///
/// # #[tokio::main] async fn main() -> lockstead::Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let location = folder.path().to_str().unwrap();
/// let store = Store::open("memory:").await?;
/// let beers = store.service("pub")?.collection("beers")?;
/// beers.insert("night", json!({})).await?;
/// let before = store.journal()?.standing().await?.position;
/// beers.delete("night").await?;
///
/// let archive = Archive::open(location).await?;
/// Archiver::new(&store, &archive)?.catch_up().await?;
/// store.restore_archive(&archive, Some(Moment::Position(before)), OnExistingData::Replace).await?;
/// assert!(beers.get("night").await?.is_some());
/// # Ok(()) }
/// ```
pub struct Archiver {
    store: Store,
    journal: Journal,
    archive: Archive,
    writer: tokio::sync::Mutex<Writer>,
    state: Mutex<State>,
    /// When the last audit found nothing missing, and the record that the log ended at.
    audited: Mutex<Option<(Duration, u64)>>,
}

/// What the archiver reports to its store.
#[derive(Clone, Default, PartialEq)]
struct State {
    archived: Option<u64>,
    sending: Option<String>,
    upkeep: Option<String>,
}

impl std::fmt::Debug for Archiver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Archiver").field("archive", &self.archive).finish_non_exhaustive()
    }
}

impl Archiver {
    /// How far back a new archive can restore: a week.
    pub const DEFAULT_KEEP: Duration = catalog::DEFAULT_KEEP;

    /// Does no I/O. Fails unless the store is embedded.
    pub fn new(store: &Store, archive: &Archive) -> Result<Self> {
        let journal = store.journal()?;
        let writer = Writer::new(archive.bucket.clone(), journal.clone(), store.clock()).into();
        Ok(Self {
            store: store.clone(),
            journal,
            archive: archive.clone(),
            writer,
            state: Mutex::default(),
            audited: Mutex::default(),
        })
    }

    /// Keeps enough to restore any moment of this long ago or later. The archive remembers that, so
    /// an archiver that is not told goes on with what the last one kept.
    #[must_use]
    pub fn keep(mut self, keep: Duration) -> Self {
        self.writer.get_mut().keep = Some(keep);
        self
    }

    /// Fails unless the archive answers, and the store may write to it. It writes nothing.
    pub async fn check(&self) -> Result<()> {
        self.writer.lock().await.judge().await.map(drop)
    }

    /// Whether the store has been archived there before, and has not forgotten it.
    pub async fn is_known(&self) -> Result<bool> {
        Ok(self.last_report().await?.is_some())
    }

    /// Sends all that the store has now, takes a snapshot if one is due, and deletes what has
    /// expired. Returns the position that the archive has reached. Any error ends it.
    pub async fn catch_up(&self) -> Result<u64> {
        self.once(false).await
    }

    /// The same, with a snapshot whether or not one is due. Restores of later moments then need none
    /// of the older objects.
    pub async fn snapshot(&self) -> Result<u64> {
        self.once(true).await
    }

    async fn once(&self, forces_snapshot: bool) -> Result<u64> {
        let work = async {
            self.send().await?;
            self.archive.bucket.sweep().await;
            self.upkeep(forces_snapshot).await
        };
        let outcome = work.await;
        self.state.lock().sending = outcome.as_ref().err().map(Error::to_string);
        self.state.lock().upkeep = None;
        // A mistyped destination is not worth remembering.
        if outcome.is_ok() || self.is_known().await.unwrap_or(false) {
            self.report(false).await;
        }
        outcome.map(|()| self.state.lock().archived.unwrap_or(0))
    }

    /// Archives until `stop` resolves or the store shuts down, sends what is left, and returns the
    /// position that the archive has reached. It rides out outages, and fails if the archive is
    /// another store's. The store's [`downstreams`](Journal::downstreams) say how it stands.
    pub async fn run(&self, stop: impl Future<Output = ()>) -> Result<u64> {
        let dependent = self.store.dependent();
        let mut ending = tokio::select! {
            biased;
            () = stop => Ok(()),
            () = dependent.stopping() => Ok(()),
            failure = self.keep_sending() => Err(failure),
            never = self.keep_up() => match never {},
            never = self.keep_reporting() => match never {},
        };
        if ending.is_ok() {
            let late = || Error::unavailable("the archive did not take the last commits in time");
            ending = tokio::time::timeout(LAST_SEND_LIMIT, self.send())
                .await
                .unwrap_or_else(|_| Err(late()));
        }
        self.state.lock().sending = Some(match &ending {
            Ok(()) => "its archiver was stopped".to_owned(),
            Err(error) => format!("its archiver has ended: {error}"),
        });
        self.report(true).await;
        ending.map(|()| self.state.lock().archived.unwrap_or(0))
    }

    async fn send(&self) -> Result<()> {
        let mut writer = self.writer.lock().await;
        let sent = writer.send().await;
        self.state.lock().archived = writer.archived;
        sent
    }

    async fn pause(&self, duration: Duration) {
        let clock = self.store.clock();
        clock.sleep_until(clock.now() + duration).await;
    }

    async fn keep_sending(&self) -> Error {
        loop {
            match self.send().await {
                Err(error) if is_final(&error) => return error,
                outcome => note(&mut self.state.lock().sending, outcome),
            }
            self.pause(INTERVAL).await;
        }
    }

    /// Beside the sending, so that a long snapshot delays no commit.
    async fn keep_up(&self) -> Infallible {
        let clock = self.store.clock();
        self.archive.bucket.sweep().await;
        loop {
            let began = clock.now();
            let outcome = self.upkeep(false).await;
            // A snapshot that cannot be sent must not keep the disk busy all the time.
            let rest = if outcome.is_ok() { INTERVAL } else { INTERVAL.max(clock.now() - began) };
            note(&mut self.state.lock().upkeep, outcome);
            self.pause(rest).await;
        }
    }

    /// Takes a snapshot if one is due, and deletes what has expired.
    async fn upkeep(&self, forces_snapshot: bool) -> Result<()> {
        let bucket = &self.archive.bucket;
        let writer = self.writer.lock().await;
        let Some(before) = writer.view().cloned() else { return Ok(()) };
        let is_outdated = writer.is_catalog_outdated();
        drop(writer);

        let is_due = forces_snapshot
            || before.catalog.is_due_a_snapshot()
            || self.has_lost_objects(&before).await?;
        let snapshot = if is_due {
            Some((bucket.upload(&self.journal, before.catalog_at).await?, before.tip))
        } else if is_outdated {
            None
        } else {
            return Ok(());
        };
        let mut writer = self.writer.lock().await;
        let has_changed = writer.revise_catalog(snapshot).await?;
        self.state.lock().archived = writer.archived;
        let Some(after) = writer.view().filter(|_| has_changed).cloned() else { return Ok(()) };
        drop(writer);

        let is_listed = |id| after.catalog.snapshots.iter().any(|snapshot| snapshot.id == id);
        let is_unused = |id: SnapshotId| id.catalog < after.catalog_at && !is_listed(id);
        bucket.delete(SNAPSHOTS, |name| SnapshotId::of_part(name).is_some_and(is_unused)).await?;
        let floor = after.catalog.floor;
        if floor > before.catalog.floor {
            bucket
                .delete(LOG, |name| record_number(name).is_some_and(|number| number < floor))
                .await?;
        }
        Ok(())
    }

    /// Audits the archive, if that is due.
    async fn has_lost_objects(&self, view: &View) -> Result<bool> {
        let now = self.store.clock().now();
        if self.audited.lock().is_some_and(|(at, end)| end == view.end || now < at + AUDIT_INTERVAL)
        {
            return Ok(false);
        }
        let Some(damage) = self.archive.bucket.audit(view).await? else {
            *self.audited.lock() = Some((now, view.end));
            return Ok(false);
        };
        let trouble =
            format!("{damage}, so some moments cannot be restored; taking a new snapshot");
        tracing::warn!("{trouble}");
        self.state.lock().upkeep = Some(trouble);
        Ok(true)
    }

    async fn keep_reporting(&self) -> Infallible {
        let clock = self.store.clock();
        let mut last: Option<(State, Duration)> = None;
        loop {
            let state = self.state.lock().clone();
            if last
                .as_ref()
                .is_none_or(|(sent, at)| *sent != state || clock.now() >= *at + HEARTBEAT)
            {
                self.report(true).await;
                last = Some((state, clock.now()));
            }
            self.pause(INTERVAL / 4).await;
        }
    }

    /// Tells the store how the archive stands. If that fails, the silence tells.
    async fn report(&self, is_continuous: bool) {
        let State { archived, sending, upkeep } = self.state.lock().clone();
        let position = match archived {
            Some(position) => position,
            None => self.last_report().await.ok().flatten().map_or(0, |last| last.position),
        };
        let name = self.archive.name().to_owned();
        let trouble = sending.or(upkeep);
        let progress =
            Progress { kind: DownstreamKind::Archive, name, position, trouble, is_continuous };
        let _ = self.journal.report(progress).await;
    }

    async fn last_report(&self) -> Result<Option<Progress>> {
        let mut reports = self.journal.downstreams().await?.into_iter().map(|own| own.progress);
        Ok(reports
            .find(|own| own.kind == DownstreamKind::Archive && own.name == self.archive.name()))
    }
}

/// Whether trying again cannot help. Credentials may be renewed, so a denial is not final.
fn is_final(error: &Error) -> bool {
    use ErrorKind::{Closed, Conflict, Incompatible, Invalid};
    matches!(error.kind(), Closed | Conflict | Incompatible | Invalid)
}

/// Keeps an outcome as the present trouble, and logs each change.
fn note(trouble: &mut Option<String>, outcome: Result<()>) {
    let new = outcome.err().map(|error| error.to_string());
    match (&*trouble, &new) {
        (old, Some(error)) if *old != new => tracing::warn!("{error}; the archiver keeps trying"),
        (Some(_), None) => tracing::info!("archiving works again"),
        _ => {}
    }
    *trouble = new;
}
