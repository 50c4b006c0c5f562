//! Restoring a store: a copy is rolled forward in private, and then takes the store's place at once.

use std::{
    path::{Path, PathBuf},
    pin::pin,
    time::{Duration, SystemTime},
};

use futures_util::{Stream, StreamExt, TryStreamExt};
use lockstead_core::{Error, ErrorKind, OnExistingData, Result};
use lockstead_sqlite::journal::WorkingCopy;

use super::{
    Entry, Journal, Moment, Standing, Transport, commits,
    judge::{Relation, judge},
    moment::describe,
};
use crate::{grants, store::Store};

/// How a restore went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    /// The position of the last commit that was restored.
    pub stopped_at: u64,
    /// That commit's time, if it has one.
    pub time: Option<SystemTime>,
    /// Where the store stands now. The restore has added a few commits of its own.
    pub standing: Standing,
}

impl Store {
    /// Checks a backup, and then makes it the contents of this embedded store, all at once.
    ///
    /// Every grant is dropped, tokens go on rising, and no revision from the lost history recurs.
    pub async fn restore(
        &self,
        file: impl AsRef<Path>,
        on_existing: OnExistingData,
    ) -> Result<Standing> {
        Ok(self.restore_backup(file, None, None, on_existing).await?.standing)
    }

    /// [Restores](Self::restore) a backup with the commits that followed it in a `journal`, up to
    /// and including `until`, or else all of them. The journal may be this store's own, through a
    /// [`LocalTransport`](super::LocalTransport).
    pub async fn restore_backup(
        &self,
        file: impl AsRef<Path>,
        journal: Option<&dyn Transport>,
        until: Option<Moment>,
        on_existing: OnExistingData,
    ) -> Result<Restored> {
        until.map(Moment::check_no_timeline).transpose()?;
        let file = file.as_ref();
        let rebuild = |path| async move {
            let copy = WorkingCopy::of_backup(file.to_owned(), path).await?;
            let own = copy.standing().await?;
            let time = copy.time().await?;
            if let Some(until) = until.filter(|until| until.precedes(own.position, time)) {
                let end = describe(own.position, time);
                return Err(Error::invalid(format!(
                    "the backup ends at {end}, which is after {until}; use an earlier backup"
                )));
            }
            if until != Some(Moment::Position(own.position)) {
                match journal {
                    Some(journal) => roll_forward_from(journal, &copy, &own, until).await?,
                    None if until.is_none() => {}
                    None => return Err(Error::invalid("rolling a backup forward needs a journal")),
                }
            }
            check_reached(&copy, until).await.map(|()| copy)
        };
        self.restore_rebuilt(rebuild, Some(file.to_owned()), until, on_existing).await
    }

    /// Restores what `rebuild` makes at the path that it is given.
    pub(super) async fn restore_rebuilt<F: Future<Output = Result<WorkingCopy>>>(
        &self,
        rebuild: impl FnOnce(PathBuf) -> F,
        source: Option<PathBuf>,
        until: Option<Moment>,
        on_existing: OnExistingData,
    ) -> Result<Restored> {
        let journal = &self.journal()?;
        journal.check_restorable(on_existing).await?;
        let restore = journal.staged(|folder| async move {
            let copy = rebuild(folder.join("restored.db")).await?;
            let reached = copy.standing().await?;
            if let Some(until @ Moment::Time(_)) = until {
                check_source_is_not_behind(journal, &reached, until).await?;
            }
            let stopped_at = reached.position;
            let time = copy.time().await?;
            let standing = journal.restore(copy, source, on_existing, grants::dropped).await?;
            Ok(Restored { stopped_at, time, standing })
        });
        restore.await
    }
}

/// A source cannot tell that it ends too early. The store that would be replaced can, if it goes on
/// from there with a commit that the restore was meant to keep.
async fn check_source_is_not_behind(
    store: &Journal,
    reached: &Standing,
    until: Moment,
) -> Result<()> {
    let own = store.standing().await?;
    if own.history != reached.history || own.shared_with(reached) < reached.position {
        return Ok(());
    }
    let feed = store.feed(reached.position.max(own.reaches_back_to), Duration::ZERO).await?;
    match feed.entries.first().filter(|next| !until.precedes_entry(next)) {
        None => Ok(()),
        Some(next) => Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "the source ends at position {0}, and this store has a later commit that is not after {until}, at {1}; archive the store first, or restore to position {0}",
                reached.position,
                describe(next.position(), next.time())
            ),
        )),
    }
}

async fn roll_forward_from(
    journal: &dyn Transport,
    copy: &WorkingCopy,
    own: &Standing,
    until: Option<Moment>,
) -> Result<()> {
    let feed = journal.fetch(own.position, Duration::ZERO).await?;
    let end = feed.standing.position;
    let fault = match judge(own, &feed) {
        Ok(Relation::Prefix) => {
            let pages = commits::pages(journal, own.position, end);
            let pages = pages.map_ok(|entries| Page { origin: "the journal".into(), entries });
            return roll_forward(copy, pages, until.unwrap_or(Moment::Position(end))).await;
        }
        Ok(Relation::OutOfReach) => {
            format!("reaches back only to position {}", feed.standing.reaches_back_to)
        }
        Ok(Relation::Ahead) => format!("ends at position {end}"),
        Ok(Relation::Forked(shared)) => format!("took another course after position {shared}"),
        Err(_) if end == 0 => "is empty".to_owned(),
        Err(_) => "is that of an unrelated store".to_owned(),
    };
    Err(Error::new(
        ErrorKind::Conflict,
        format!(
            "the journal {fault}, so it cannot continue the backup from position {}",
            own.position
        ),
    ))
}

/// Consecutive commits, and what to blame if they do not fit.
pub(super) struct Page {
    pub origin: String,
    pub entries: Vec<Entry>,
}

/// Applies the commits that the copy lacks, up to and including `until` or the last page.
pub(super) async fn roll_forward(
    copy: &WorkingCopy,
    pages: impl Stream<Item = Result<Page>>,
    until: Moment,
) -> Result<()> {
    let mut position = copy.standing().await?.position;
    let mut pages = pin!(pages);
    let mut next = if until.position() == Some(position) { None } else { pages.next().await };
    while let Some(page) = next {
        let Page { origin, mut entries } = page?;
        entries.retain(|entry| entry.position() > position);
        let first_too_late = entries.iter().position(|entry| until.precedes_entry(entry));
        entries.truncate(first_too_late.unwrap_or(entries.len()));
        position = entries.last().map_or(position, Entry::position);

        // The next page is fetched while this one is applied.
        let is_last = first_too_late.is_some() || until.position() == Some(position);
        let fetch = async { if is_last { None } else { pages.next().await } };
        let applied;
        (applied, next) = tokio::join!(copy.apply(entries), fetch);
        applied.map_err(|error| match error.kind() {
            ErrorKind::Conflict => error.context(origin),
            _ => error,
        })?;
    }
    Ok(())
}

/// Fails unless a copy that has been rolled forward is the store as it was at `until`.
pub(super) async fn check_reached(copy: &WorkingCopy, until: Option<Moment>) -> Result<()> {
    let Some(until) = until else { return Ok(()) };
    let position = copy.standing().await?.position;
    let fault = match (until.position(), copy.time().await?) {
        _ if position == 0 => format!("the store had no commit yet at {until}"),
        (Some(wanted), time) if wanted != position => {
            format!("there is no position {wanted}: the last is {}", describe(position, time))
        }
        (None, None) => format!(
            "the commit at position {position} has no time, since an earlier version of Lockstead made it, so it may be before or after {until}; name a position instead"
        ),
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::NotFound, fault))
}
