//! Commits: one plain write where that is enough, else a transaction.

use std::{sync::Arc, time::Duration};

use bson::oid::ObjectId;
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Change, Commit, Expect},
};
use mongodb::{
    ClientSession,
    error::{self as driver, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT},
    options::ServerAddress,
};

use crate::{
    MongoBackend, Target, error, group,
    link::{self, Link, Needs, Sent},
    register,
    statement::{self, KeySource},
    transaction::{self, Staged, TransactionError},
};

const MIN_BACKOFF: Duration = Duration::from_millis(1);

/// Each attempt takes its fence's turn, so many blocked commits must not come back often.
const MAX_BACKOFF: Duration = Duration::from_millis(500);

/// From this many changes, a commit is first tried as a [`group`] of one, whose changes share commands.
const MIN_CHANGES_IN_RUNS: usize = 8;

/// How one transaction ended.
enum CommitAttempt {
    /// A majority has confirmed its changes.
    Changed { term: Option<ObjectId> },
    /// It changed nothing. Its result is only as fresh as the data of `server`.
    Unchanged { result: Result<()>, server: Option<ServerAddress> },
    /// Nothing was written, and another may succeed.
    Failed(TransactionError),
}

impl MongoBackend {
    pub(crate) async fn apply_commit(
        &self,
        namespace: &Namespace,
        commit: Arc<Commit>,
    ) -> Result<()> {
        let first = commit.changes.first().map(|change| change.collection.as_str());
        let target = self.collection(namespace, first.unwrap_or(register::COLLECTION));
        match (&*commit.fences, &*commit.changes) {
            ([], []) => Ok(()),
            ([], [change]) if !matches!(change.expect, Expect::Revision(_)) => {
                write_alone(&self.link, &target, change).await
            }
            (_, changes) => {
                // Whatever that declines is left unwritten, and gets its answer the longer way.
                if changes.len() >= MIN_CHANGES_IN_RUNS
                    && self.apply_group(namespace, std::slice::from_ref(&commit)).await?.is_ok()
                {
                    return Ok(());
                }
                self.transact(&target, &commit).await
            }
        }
    }

    async fn transact(&self, target: &Target, commit: &Arc<Commit>) -> Result<()> {
        let database = crate::database_of(target);
        let mut freshness = self.link.freshness(target);
        let mut retry = self.link.retry();
        let mut backoff = MIN_BACKOFF;
        let mut key_source = KeySource::Change;
        loop {
            // Given up between attempts, so that a commit that has to wait holds up no other.
            let turns = self.fence_turns.take(&commit.fences).await;
            let stage = transaction::stage(
                self.link.clone(),
                database.clone(),
                Arc::clone(commit),
                key_source,
                freshness.after(),
            );
            let attempt = self.attempt(stage).await?;
            drop(turns);
            match attempt {
                CommitAttempt::Changed { term } => {
                    self.link.await_old_read_leases(term).await;
                    return Ok(());
                }
                CommitAttempt::Unchanged { result, server } => {
                    if freshness.accepts(server.as_ref()) {
                        return result;
                    }
                    freshness.prove().await?;
                }
                CommitAttempt::Failed(TransactionError::Refused(error)) => return Err(error),
                CommitAttempt::Failed(TransactionError::NeedsLongerWay) => {
                    key_source = KeySource::Stored
                }
                CommitAttempt::Failed(TransactionError::Failover(cause)) => {
                    retry.after(cause).await?
                }
                // The caller's own deadline ends this wait.
                CommitAttempt::Failed(
                    TransactionError::Conflict | TransactionError::Declined(_),
                ) => {
                    tokio::time::sleep(backoff.mul_f64(rand::random())).await;
                    backoff = MAX_BACKOFF.min(backoff * 2);
                }
            }
        }
    }

    /// Makes one attempt at several commits. The inner error has the places of those at fault.
    pub(crate) async fn apply_group(
        &self,
        namespace: &Namespace,
        commits: &[Arc<Commit>],
    ) -> Result<Result<(), Vec<usize>>> {
        let mut fences: Vec<_> = commits.iter().flat_map(|commit| &commit.fences).collect();
        fences.sort_unstable();
        fences.dedup();
        let fences: Vec<_> = fences.into_iter().cloned().collect();
        let turns = self.fence_turns.take(&fences).await;
        let stage =
            group::stage(self.link.clone(), self.database(namespace), commits.to_vec(), fences);
        let attempt = self.attempt(stage).await?;
        drop(turns);
        Ok(match attempt {
            CommitAttempt::Changed { term } => {
                self.link.await_old_read_leases(term).await;
                Ok(())
            }
            CommitAttempt::Failed(TransactionError::Declined(at_fault)) => Err(at_fault),
            // By itself, each proves its answer fresh and rides out a failover.
            CommitAttempt::Unchanged { .. }
            | CommitAttempt::Failed(TransactionError::Failover(_)) => {
                Err((0..commits.len()).collect())
            }
            CommitAttempt::Failed(_) => Err(Vec::new()),
        })
    }

    /// Stages a transaction and commits it.
    async fn attempt(
        &self,
        stage: impl Future<Output = Result<Staged, TransactionError>> + Send + 'static,
    ) -> Result<CommitAttempt> {
        let sent = link::now();
        let (staged, server) = match self.link.send(Needs::Majority, stage).await? {
            Sent::Done { output, server } => (output, server),
            // Nobody will commit it.
            Sent::Abandoned(cause) => {
                return Ok(CommitAttempt::Failed(TransactionError::Failover(cause)));
            }
        };
        let Staged { session, holder, term, has_changed } = match staged {
            Ok(staged) => staged,
            Err(TransactionError::Refused(error)) if transaction::depends_on_data(&error) => {
                return Ok(CommitAttempt::Unchanged { result: Err(error), server });
            }
            Err(failure) => return Ok(CommitAttempt::Failed(failure)),
        };
        let committed = self.finish(session).await;
        if let Some(holder) = holder {
            let _ = self.link.send(Needs::Primary, transaction::abort(holder)).await;
        }
        Ok(match committed? {
            Err(failure) => CommitAttempt::Failed(failure),
            Ok(_) if !has_changed => CommitAttempt::Unchanged { result: Ok(()), server },
            Ok(confirmer) if confirmer == server => {
                self.link.note_confirmed(server.as_ref(), sent);
                CommitAttempt::Changed { term }
            }
            // A later primary has confirmed it, and a commit's reply does not say in which term.
            Ok(_) => CommitAttempt::Changed { term: None },
        })
    }

    /// Commits, asking again for as long as the answer is in doubt. Returns the server that
    /// confirmed it, or why it has certainly not committed.
    async fn finish(
        &self,
        mut session: ClientSession,
    ) -> Result<Result<Option<ServerAddress>, TransactionError>> {
        let mut retry = self.link.retry();
        let mut was_sent = false;
        loop {
            let request = async move { (session.commit_transaction().await, session) };
            let failure: driver::Error = match self.link.send(Needs::Majority, request).await {
                Ok(Sent::Done { output: (Ok(()), _), server }) => return Ok(Ok(server)),
                Ok(Sent::Done { output: (Err(failure), returned), .. }) => {
                    session = returned;
                    failure
                }
                Err(unsent) if !was_sent => return Err(unsent),
                Ok(Sent::Abandoned(cause)) | Err(cause) => return Err(error::in_doubt(&cause)),
            };
            if failure.contains_label(TRANSIENT_TRANSACTION_ERROR) {
                return Ok(Err(failure.into()));
            }
            let is_worth_asking = failure.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT);
            let cause = match was_sent || is_worth_asking {
                true => Error::outcome_unknown(error::of_read(failure)),
                false => error::of_write(failure),
            };
            if !is_worth_asking {
                return Err(cause);
            }
            was_sent = true;
            retry.after(cause).await?;
        }
    }
}

/// Applies one change that expects no revision.
pub(crate) async fn write_alone(link: &Link, target: &Target, change: &Change) -> Result<()> {
    let write = async |key_source| {
        link.write(target, &change.key, statement::command(change, key_source)?).await
    };
    let mut written = write(KeySource::Change).await?;
    if statement::needs_stored_key(&written, KeySource::Change) {
        written = write(KeySource::Stored).await?;
    }
    statement::check(change, &written)
}
