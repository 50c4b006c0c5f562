//! Keeping a store a replica of its source.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use lockstead_core::{Error, ErrorKind, Remedy, Result};

use super::{
    Comparison, Entry, Feed, Following, Journal, JournalBuffer, Role, Standing, Transport,
    buffer::new_replica,
    judge::{Relation, judge, trouble_of},
};
use crate::{
    context::{Backoff, millis},
    store::Store,
};

/// How long one fetch waits for news, and so how often an idle replica notes that all is well.
const WAIT: Duration = Duration::from_secs(1);

/// Makes an embedded store a replica of a source, and keeps it so. All its state is in the store,
/// so another can carry on after any crash.
pub struct Follower {
    pub(super) store: Store,
    pub(super) journal: Journal,
    pub(super) transport: Box<dyn Transport>,
    /// Until it has once got in step: a later fork, or a promotion, is not what was agreed to.
    rejoins: AtomicBool,
    /// Once it has seen the store as a replica, a primary there has been promoted.
    has_followed: AtomicBool,
}

impl std::fmt::Debug for Follower {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Follower").finish_non_exhaustive()
    }
}

impl Follower {
    /// Does no I/O. Fails unless the store is embedded.
    pub fn new(replica: &Store, source: impl Transport + 'static) -> Result<Self> {
        let journal = replica.journal()?;
        let transport = Box::new(source);
        let rejoins = false.into();
        let has_followed = false.into();
        Ok(Self { store: replica.clone(), journal, transport, rejoins, has_followed })
    }

    /// Lets it make a replica of a primary, and start again from a snapshot if the store has forked
    /// from its source. What is replaced is first kept in a file beside the store.
    #[must_use]
    pub fn rejoin(self) -> Self {
        Self { rejoins: true.into(), ..self }
    }

    /// Follows until the replica is promoted or its store shuts down. It rides out outages of the
    /// source and a full disk, and fails on a fork or a source that it may not follow.
    pub async fn run(&self) -> Result<()> {
        let dependent = self.store.dependent();
        let clock = self.store.clock();
        let follow = async {
            let mut is_following = false;
            let mut last_trouble = None;
            let mut backoff = Backoff::after_failure();
            while !self.is_promoted().await? {
                let wait = if is_following { WAIT } else { Duration::ZERO };
                match self.advance(wait, !is_following).await {
                    Ok(_) => {
                        is_following = true;
                        last_trouble = None;
                        backoff.reset();
                    }
                    Err(_) if self.is_promoted().await? => {}
                    Err(error) if error.is_transient() => {
                        if last_trouble.replace(error.clone()).as_ref() != Some(&error) {
                            tracing::warn!("{error}; still following");
                        }
                        clock.sleep_until(clock.now() + backoff.next_pause()).await;
                    }
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        };
        let ending = tokio::select! {
            biased;
            () = dependent.stopping() => Ok(()),
            ending = follow => ending,
            never = self.keep_reporting() => match never {},
        };
        if ending.is_err() {
            self.report_progress(true).await;
        }
        ending
    }

    /// Brings the replica as far as its source was when this was called. Any error ends it, and so
    /// does a promotion, which shows in the role that is returned.
    pub async fn catch_up(&self) -> Result<Standing> {
        if !self.is_promoted().await?
            && let Err(error) = self.drain(true).await
            && !self.is_promoted().await?
        {
            return Err(error);
        }
        self.report_progress(false).await;
        self.journal.standing().await
    }

    /// Lets go of the source. A source file's `-wal` is part of it until this, as until a store's
    /// shutdown.
    pub async fn close(&self) {
        self.transport.close().await;
    }

    async fn is_promoted(&self) -> Result<bool> {
        let role = self.journal.standing().await?.role;
        let has_followed = self.has_followed.fetch_or(matches!(role, Role::Replica(_)), Relaxed);
        Ok(has_followed && role == Role::Primary)
    }

    pub(super) async fn drain(&self, may_become_replica: bool) -> Result<()> {
        let (mut reached, goal) = self.advance(Duration::ZERO, may_become_replica).await?;
        while reached < goal {
            reached = self.advance(Duration::ZERO, false).await?.0;
        }
        Ok(())
    }

    /// Compares the replica's contents with the source's at one position, while both are in use.
    /// It needs room for a copy of each beside the replica.
    pub async fn verify(&self) -> Result<Comparison> {
        self.journal.staged(|folder| self.verify_in(folder)).await
    }

    async fn verify_in(&self, folder: PathBuf) -> Result<Comparison> {
        let ours = folder.join("replica.db");
        let theirs = folder.join("source.db");
        // In this order the source's copy is the later, and its journal closes the distance.
        let own_role = self.journal.standing().await?.following().cloned();
        let own = self.journal.backup(&ours).await?;
        let fault = match judge(&own, &self.transport.fetch(own.position, Duration::ZERO).await?)? {
            Relation::Forked(shared) => format!("has forked from the source, by position {shared}"),
            Relation::Ahead => "has commits that the source lacks".to_owned(),
            Relation::Prefix | Relation::OutOfReach => {
                self.transport.snapshot(&theirs).await?;
                let found = Journal::compare(ours, theirs).await?;
                let divergence = (found.different > 0).then(|| {
                    format!(
                        "it differed from its source at position {}; it must rejoin",
                        found.position
                    )
                });
                if own_role.is_some_and(|following| following.divergence != divergence) {
                    self.note(|following| following.divergence = divergence).await?;
                }
                return Ok(found);
            }
        };
        Err(Error::new(ErrorKind::Conflict, format!("this store {fault}")))
    }

    /// One fetch. Returns the replica's position and the source's.
    async fn advance(&self, wait: Duration, may_become_replica: bool) -> Result<(u64, u64)> {
        let own = self.journal.standing().await?;
        let rejoins = may_become_replica && self.rejoins.load(Relaxed);
        let advance = async {
            let feed = self.transport.fetch(own.position, wait).await?;
            let relation = judge(&own, &feed)?;
            let goal = feed.standing.position;
            if may_become_replica {
                self.become_replica(&own, &feed.standing, relation).await?;
                self.has_followed.store(true, Relaxed);
                self.journal.restrict_to(self.transport.file()).await?;
                self.journal.sweep_staging().await;
            }
            let following = self.journal.standing().await?.following().cloned().unwrap_or_default();
            let is_diverged = following.divergence.is_some();
            match relation {
                Relation::Prefix if !(rejoins && is_diverged) => {
                    return Ok((self.apply(own.position, &following, feed).await?, goal));
                }
                // No hash vouches that the source has all that this store has.
                Relation::Prefix | Relation::OutOfReach if is_diverged || following.was_primary => {
                    self.keep_whole(&own, own.position).await?;
                }
                Relation::Prefix | Relation::OutOfReach => {}
                Relation::Ahead if !rejoins => {
                    return Err(Error::unavailable(format!(
                        "the source is at position {goal}, behind this store's {}",
                        own.position
                    )));
                }
                Relation::Ahead => self.set_aside(&own, goal, true).await?,
                Relation::Forked(shared) => {
                    self.set_aside(&own, shared, rejoins).await?;
                }
            }
            Ok((self.start_from_snapshot(&following, &feed.standing).await?, goal))
        };
        let advanced = advance.await;
        match &advanced {
            Ok(_) => self.rejoins.store(false, Relaxed),
            Err(error) => self.report(error).await,
        }
        advanced
    }

    /// Makes the store a replica of this source. A primary must be empty or superseded, since two
    /// arguments in the wrong order must not stop the one that is in use.
    async fn become_replica(
        &self,
        seen: &Standing,
        source: &Standing,
        relation: Relation,
    ) -> Result<()> {
        let was_primary = seen.role == Role::Primary;
        let is_replaced = source.has_replaced(seen);
        let rejoins = self.rejoins.load(Relaxed);
        let has_followed = self.has_followed.load(Relaxed);
        let name = self.transport.source();
        let heard = millis(self.store.clock().wall());
        let change = self.journal.change_role(move |own| {
            if let Role::Backup { .. } = own.role {
                return Err(Error::invalid("this store is a backup; follow into a new file"));
            }
            let may_step_down =
                was_primary && !has_followed && (own.position == 0 || is_replaced || rejoins);
            if own.role == Role::Primary && !may_step_down {
                let how = match relation {
                    Relation::Forked(_) => "has forked from it, but has not superseded it",
                    _ => "has not superseded it",
                };
                return Err(Error::invalid(format!(
                    "this store is a primary, and the source {how}; check which is which"
                ))
                .with_remedy(Remedy::Rejoin));
            }
            Ok(new_replica(own, name, heard))
        });
        // A primary may have written since it was judged, and that must be judged too. A replica
        // moves on only because another follower is at work.
        if change.await?.position == seen.position || seen.following().is_some() {
            Ok(())
        } else {
            Err(Error::unavailable("the store took a write as it became a replica"))
        }
    }

    /// A buffer whose flush records how far the source is, and what is wrong with it.
    fn buffer(&self, position: u64, own: &Following, source: &Standing) -> Result<JournalBuffer> {
        let mut buffer = JournalBuffer::at(&self.store, position)?;
        buffer.hear(source.position, trouble_of(source, own.bid, self.store.clock().wall()));
        Ok(buffer)
    }

    async fn apply(&self, position: u64, own: &Following, feed: Feed) -> Result<u64> {
        let Feed { standing, entries } = feed;
        // Whatever does not fit, or waits behind a gap, is fetched again.
        let mut buffer = self.buffer(position, own, &standing)?;
        for entry in entries {
            match buffer.hold(entry).await {
                Err(full) if full.kind() == ErrorKind::Busy => {}
                held => drop(held?),
            }
        }
        let flushed = buffer.flush().await?;
        if flushed.position == position && position < standing.position {
            let next = position + 1;
            return Err(Error::unavailable(format!(
                "entry {next} has not arrived from the source"
            )));
        }
        Ok(flushed.position)
    }

    async fn start_from_snapshot(&self, own: &Following, source: &Standing) -> Result<u64> {
        // Made now, since the source's standing is stale by the end of a long snapshot.
        let mut buffer = self.buffer(0, own, source)?;
        let goal = source.position;
        let announce = self.note(move |following| {
            following.source_position = goal;
            following.trouble.get_or_insert_with(|| "it is starting from a snapshot".to_owned());
        });
        announce.await?;
        let install = self.journal.staged(|folder| async move {
            let snapshot = folder.join("snapshot.db");
            self.transport.snapshot(&snapshot).await?;
            self.journal.install(snapshot, source.clone()).await
        });
        install.await?;
        Ok(buffer.flush().await?.position)
    }

    /// Puts an error into the replica's standing. If that fails too, its silence tells.
    async fn report(&self, error: &Error) {
        let trouble = Some(error.to_string());
        let standing = self.journal.standing().await.unwrap_or_default();
        if standing.following().is_some_and(|following| following.trouble != trouble) {
            let _ = self.note(|following| following.trouble = trouble).await;
        }
    }

    pub(super) async fn note(
        &self,
        change: impl FnOnce(&mut Following) + Send + 'static,
    ) -> Result<()> {
        self.journal.replay(Vec::<Entry>::new(), |following, _| change(following)).await.map(drop)
    }
}
