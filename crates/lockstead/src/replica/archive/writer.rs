//! Appending to an archive's log.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use lockstead_core::{Error, Result, time::Clock};
use object_store::PutPayload;

use super::{
    admit::{Admission, admit, check_role},
    bucket::Bucket,
    catalog::{Catalog, Origin},
    object,
    record::{Record, Tip},
    snapshot::{Uploaded, blocking},
    view::{Search, View},
};
use crate::replica::{Entry, Feed, Journal, Moment, Standing};

/// A record's number is free again once the record has expired. So a writer that has not looked for
/// this long makes sure that the log still ends where it thinks, before it writes.
const VIEW_FRESH_FOR: Duration = Duration::from_secs(10);

/// A write that finds its number taken looks again. After this many in a row it gives up for now.
const MAX_RACES: usize = 20;

/// One archiver's view of the archive, and every write that changes the log.
pub(super) struct Writer {
    bucket: Bucket,
    journal: Journal,
    clock: Arc<dyn Clock>,
    /// What the user asked to keep, if anything.
    pub keep: Option<Duration>,
    /// `None` if the archive is empty, or has not been looked at.
    view: Option<View>,
    /// When it last looked, or `None` if the view cannot be trusted.
    looked: Option<Duration>,
    has_listed: bool,
    /// The number that it last wrote to `latest`.
    announced: u64,
    has_proved_conditions: bool,
    /// Whether the store's journal leads on from the archive's last commit.
    is_in_step: bool,
    /// The store's last commit that the archive is known to have.
    pub archived: Option<u64>,
}

impl Writer {
    pub(super) fn new(bucket: Bucket, journal: Journal, clock: Arc<dyn Clock>) -> Self {
        Self {
            bucket,
            journal,
            clock,
            keep: None,
            view: None,
            looked: None,
            has_listed: false,
            announced: 0,
            has_proved_conditions: false,
            is_in_step: false,
            archived: None,
        }
    }

    /// The archive, if the store is the one that writes to it.
    pub(super) fn view(&self) -> Option<&View> {
        self.view.as_ref().filter(|_| self.is_in_step && self.looked.is_some())
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.clock.wall()
    }

    async fn look(&mut self) -> Result<()> {
        self.looked = None;
        let began = self.clock.now();
        let search = if self.has_listed { Search::Quick } else { Search::Thorough };
        self.view = match self.bucket.find_end(search).await? {
            Some(end) => Some(self.bucket.view_at(end).await?),
            None => None,
        };
        self.has_listed = true;
        self.looked = Some(began);
        Ok(())
    }

    fn is_fresh(&self) -> bool {
        self.looked.is_some_and(|at| self.clock.now() < at + VIEW_FRESH_FOR)
    }

    /// Judges the store against the archive, and reads the commits that the archive lacks. An idle
    /// store causes no request.
    pub(super) async fn judge(&mut self) -> Result<(Admission, Feed)> {
        self.is_in_step = false;
        let mut has_just_looked = self.looked.is_none();
        if has_just_looked {
            self.look().await?;
        }
        loop {
            let after = self.view.as_ref().map_or(0, |view| view.tip.position());
            let feed = self.journal.feed(after, Duration::ZERO).await?;
            check_role(&feed.standing.role)?;
            let admission = match &self.view {
                None if feed.standing.position == 0 => Ok(Admission::Wait),
                None => Ok(Admission::NewTimeline),
                Some(view) => {
                    admit(&view.tip, &view.catalog, &feed).map(|admission| match admission {
                        Admission::Continue if view.damage.is_some() => Admission::NewTimeline,
                        other => other,
                    })
                }
            };
            let needs_look = match admission {
                Ok(Admission::Wait) => false,
                Ok(Admission::Continue) => !feed.entries.is_empty() && !self.is_fresh(),
                Ok(Admission::NewTimeline) | Err(_) => true,
            };
            if has_just_looked || !needs_look {
                return admission.map(|admission| (admission, feed));
            }
            self.look().await?;
            has_just_looked = true;
        }
    }

    /// Sends every commit that the store had when this was called.
    pub(super) async fn send(&mut self) -> Result<()> {
        let mut goal = None;
        let mut races = 0;
        loop {
            let (admission, feed) = self.judge().await?;
            let position = feed.standing.position;
            let goal = position.min(*goal.get_or_insert(position));
            let archived = self.view.as_ref().map_or(0, |view| view.tip.position());
            let is_written = match admission {
                Admission::Wait => {
                    self.archived = Some(position);
                    return Ok(());
                }
                Admission::Continue if archived >= goal || feed.entries.is_empty() => {
                    self.is_in_step = true;
                    self.archived = Some(archived);
                    return self.announce().await;
                }
                Admission::Continue => {
                    self.archived = Some(archived);
                    self.append_commits(feed).await?
                }
                Admission::NewTimeline => self.open_timeline(&feed.standing).await?,
            };
            races = if is_written { 0 } else { races + 1 };
            if races == MAX_RACES {
                return Err(Error::unavailable(
                    "another archiver keeps writing to the archive first",
                ));
            }
        }
    }

    async fn announce(&mut self) -> Result<()> {
        if let Some(end) =
            self.view.as_ref().map(|view| view.end).filter(|end| *end != self.announced)
        {
            if self.announced > 0 || self.bucket.latest().await? != Some(Ok(end)) {
                self.bucket.set_latest(end).await?;
            }
            self.announced = end;
        }
        Ok(())
    }

    /// The tip of a record that adds nothing.
    fn next_tip(&self) -> Tip {
        match &self.view {
            Some(view) => Tip { sequence: view.end + 1, ..view.tip.clone() },
            None => Tip { sequence: 1, ..Tip::default() },
        }
    }

    fn catalog(&self) -> Catalog {
        let mut catalog = self.view.as_ref().map(|view| view.catalog.clone()).unwrap_or_default();
        catalog.keep = self.keep.unwrap_or(catalog.keep);
        catalog
    }

    async fn append_commits(&mut self, Feed { standing, entries }: Feed) -> Result<bool> {
        let mut tip = self.next_tip();
        if let Some(last) = entries.last() {
            tip.standing = standing.at(last.position(), last.hash());
            tip.time = last.time();
            tip.bytes += entries.iter().map(Entry::footprint).sum::<usize>() as u64 / 2;
        }
        let catalog_at = self.view.as_ref().map_or(0, |view| view.catalog_at);
        self.append(Record { tip, catalog_at, catalog: None, entries }).await
    }

    async fn append_catalog(&mut self, tip: Tip, mut catalog: Catalog) -> Result<bool> {
        catalog.advance_to(&tip);
        let catalog_at = tip.sequence;
        self.append(Record { tip, catalog_at, catalog: Some(catalog), entries: Vec::new() }).await
    }

    /// Writes the next record. Says whether its number was still free.
    async fn append(&mut self, record: Record) -> Result<bool> {
        let name = record.name();
        let seal = move || {
            let sealed = object::seal(&record.name(), &record.encode()?)?;
            Ok((Record { entries: Vec::new(), ..record }, PutPayload::from(sealed)))
        };
        let (record, sealed) = blocking(seal).await?;

        // Unless this succeeds, anything may be there.
        let looked = self.looked.take();
        if !self.bucket.create(&name, sealed.clone()).await? {
            return Ok(false);
        }
        // Some servers that speak S3 ignore the condition.
        if !self.has_proved_conditions && self.bucket.create(&name, sealed).await? {
            return Err(Error::invalid(format!(
                "{} ignores conditional writes, so two stores could overwrite each other there; use a server that honours If-None-Match",
                self.bucket.name()
            )));
        }
        self.has_proved_conditions = true;
        let catalog = record.catalog.clone().or(self.view.take().map(|view| view.catalog));
        self.view = Some(View::new(&record, catalog.unwrap_or_default()));
        self.looked = looked;
        Ok(true)
    }

    /// Begins a timeline. It starts from what the archive has, if the store's journal leads on from
    /// there, and otherwise from a snapshot.
    async fn open_timeline(&mut self, store: &Standing) -> Result<bool> {
        let mut catalog = self.catalog();
        let mut tip = self.next_tip();
        if let Some(damage) = self.view.as_ref().and_then(|view| view.damage.as_ref()) {
            tracing::warn!("{damage}; the archive goes on in a new timeline");
        }
        if let Some((origin, start, began)) = self.starting_point(store).await? {
            if let Some(left) =
                tip.position().checked_sub(start.position()).filter(|left| *left > 0)
            {
                tracing::warn!(
                    "this store takes the archive over after position {}, and leaves {left} of its commits in an older timeline; any other store that writes there is refused from now on",
                    start.position()
                );
            }
            tip = Tip { sequence: tip.sequence, bytes: tip.bytes, ..start };
            catalog.open_timeline(origin, &tip, began, self.now());
            return self.append_catalog(tip, catalog).await;
        }

        if let Some(view) = &self.view {
            tracing::warn!(
                "the store's journal does not lead on from the archive's position {}, so the archive goes on from a snapshot",
                view.tip.position()
            );
        }
        let catalog_at = self.view.as_ref().map_or(0, |view| view.catalog_at);
        let uploaded = self.bucket.upload(&self.journal, catalog_at).await?;
        if uploaded.standing.history != store.history
            || !uploaded.standing.epoch_ids().eq(store.epoch_ids())
        {
            // The store was restored meanwhile, and has to be judged again.
            return Ok(false);
        }
        tip.standing = uploaded.standing.at(uploaded.standing.position, uploaded.standing.hash);
        tip.time = uploaded.time;
        let number = catalog.open_timeline(Origin::Snapshot, &tip, tip.time, self.now());
        catalog.snapshots.push(uploaded.listed(number, &tip, self.now()));
        self.append_catalog(tip, catalog).await
    }

    /// The last commit that the archive and the store's journal have in common, and the time from
    /// which the store went its own way.
    async fn starting_point(
        &self,
        store: &Standing,
    ) -> Result<Option<(Origin, Tip, Option<SystemTime>)>> {
        let (origin, start) =
            match self.view.as_ref().filter(|view| !view.catalog.timelines.is_empty()) {
                None => {
                    let Some(hash) = self.journal.hash_at(0).await? else { return Ok(None) };
                    (Origin::Empty, Tip { standing: store.at(0, hash), ..Tip::default() })
                }
                Some(view) => match self.fork_point(view, store).await? {
                    Some((parent, start)) => (Origin::Fork(parent), start),
                    None => return Ok(None),
                },
            };
        let Feed { standing, entries } =
            self.journal.feed(start.position(), Duration::ZERO).await?;
        let next = entries.first();
        let hash = next
            .map(Entry::previous)
            .or((standing.position == start.position()).then_some(standing.hash));
        let began = next.and_then(Entry::time).max(start.time);
        Ok((hash == Some(start.standing.hash)).then_some((origin, start, began)))
    }

    /// The timeline that the store has forked from, as it was there, if that can still be restored.
    async fn fork_point(&self, view: &View, store: &Standing) -> Result<Option<(u32, Tip)>> {
        let Some((parent, shared)) = view.catalog.closest_to(store) else { return Ok(None) };
        if shared < store.reaches_back_to
            || view.catalog.plan(parent, Moment::Position(shared)).is_none()
        {
            return Ok(None);
        }
        let find = async {
            let number =
                self.bucket.first_record(view, parent, |tip| tip.position() >= shared).await?;
            self.bucket.intact_record(view.tip.standing.history, number, None).await
        };
        let Record { mut tip, entries, .. } = match find.await {
            Err(damage) if damage.kind() == lockstead_core::ErrorKind::Incompatible => {
                tracing::warn!("{damage}");
                return Ok(None);
            }
            found => found?,
        };
        if let Some(entry) = entries.iter().find(|entry| entry.position() == shared) {
            tip.standing = tip.standing.at(shared, entry.hash());
            tip.time = entry.time();
        }
        Ok((tip.position() == shared).then_some((parent.number, tip)))
    }

    /// Lists a snapshot that was begun at the record `start`, if there is one, and drops what has
    /// expired. Says whether the catalog changed.
    pub(super) async fn revise_catalog(
        &mut self,
        snapshot: Option<(Uploaded, Tip)>,
    ) -> Result<bool> {
        for _ in 0..MAX_RACES {
            self.send().await?;
            let Some(view) = self.view() else { return Ok(false) };
            let mut catalog = self.catalog();
            // A catalog that came in between has let its parts be deleted.
            if let Some((uploaded, start)) = &snapshot
                && let Some(current) = catalog.timelines.last()
                && uploaded.id.catalog == view.catalog_at
                && uploaded.standing.history == view.tip.standing.history
                && uploaded.standing.position >= start.position()
                && uploaded.standing.shared_with(&view.tip.standing) == uploaded.standing.position
            {
                catalog.snapshots.push(uploaded.listed(current.number, start, self.now()));
            }
            catalog.expire(self.now());
            if catalog == view.catalog {
                return Ok(false);
            }
            if !self.is_fresh() {
                self.looked = None;
            } else if self.append_catalog(self.next_tip(), catalog).await? {
                return self.announce().await.map(|()| true);
            }
        }
        Err(Error::unavailable("another archiver keeps writing to the archive first"))
    }

    /// Whether [`revise_catalog`](Self::revise_catalog) has anything to do without a snapshot.
    pub(super) fn is_catalog_outdated(&self) -> bool {
        self.view().is_some_and(|view| {
            let mut catalog = self.catalog();
            catalog.expire(self.now());
            catalog != view.catalog
        })
    }
}
