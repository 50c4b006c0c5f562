//! The statements of one transaction that carries several commits.
//!
//! Changes of one kind that follow each other in one collection are a *run*, and share a command.
//! Whatever is out of the ordinary is declined: its commit then goes by itself, and gets its own
//! answer.

use std::sync::Arc;

use bson::{RawArrayBuf, rawdoc};
use lockstead_core::seam::{Change, Commit, Expect, Lookup};
use mongodb::Database;

use crate::{
    link::{Link, first_batch},
    lookup, register,
    statement::{self, KeySource, Verb},
    transaction::{Staged, Transaction, TransactionError},
};

/// A run ends once it has this much JSON, since a command takes 16 MiB of BSON.
const MAX_RUN_BYTES: usize = 2 << 20;

/// A change, and its commit.
struct Member<'a> {
    place: usize,
    commit: &'a Commit,
    change: &'a Change,
}

impl Member<'_> {
    fn is_conditional(&self) -> bool {
        self.change.expect != Expect::Anything
    }

    /// A run's conditions are checked before any of its writes. A collation may make two keys one,
    /// so no write without a condition shares their run.
    fn shares_run_with(&self, next: &Self) -> bool {
        self.change.collection == next.change.collection
            && Verb::of(self.change) == Verb::of(next.change)
            && self.is_conditional() == next.is_conditional()
    }
}

/// Fails if there is any place.
fn decline(places: impl IntoIterator<Item = usize>) -> Result<(), TransactionError> {
    let places: Vec<_> = places.into_iter().collect();
    if places.is_empty() { Ok(()) } else { Err(TransactionError::Declined(places)) }
}

fn places_where(
    commits: &[Arc<Commit>],
    is_at_fault: impl Fn(&Commit) -> bool,
) -> impl Iterator<Item = usize> {
    commits
        .iter()
        .enumerate()
        .filter(move |(_, commit)| is_at_fault(commit))
        .map(|(place, _)| place)
}

/// Checks the commits' fences and conditions, and writes their changes.
pub(crate) async fn stage(
    link: Link,
    database: Database,
    commits: Vec<Arc<Commit>>,
    fences: Vec<String>,
) -> Result<Staged, TransactionError> {
    let mut transaction = Transaction::begin(&database, None).await?;
    let mut members = Vec::new();
    for (place, commit) in commits.iter().enumerate() {
        members.extend(commit.changes.iter().map(|change| Member { place, commit, change }));
    }
    let mut bytes = 0;
    let fits_run = |member: &Member<'_>, next: &Member<'_>| {
        bytes += member.change.body.as_ref().map_or(0, |body| body.as_str().len());
        let fits = bytes < MAX_RUN_BYTES && member.shares_run_with(next);
        if !fits {
            bytes = 0;
        }
        fits
    };
    let runs: Vec<_> = members.chunk_by(fits_run).collect();
    let staged = async {
        if !transaction.touch_fences(&fences).await? {
            let gone = missing_fences(&mut transaction, &fences).await?;
            let is_refused = |commit: &Commit| commit.fences.iter().any(|one| gone.contains(&one));
            return Err(TransactionError::Declined(places_where(&commits, is_refused).collect()));
        }
        decline(places_where(&commits, |commit| !transaction.is_in_epoch(&link, commit)))?;
        for run in runs {
            apply(&mut transaction, run).await?;
        }
        Ok(None)
    };
    let staged = staged.await;
    transaction.into_staged(staged).await
}

async fn missing_fences<'a>(
    transaction: &mut Transaction<'_>,
    fences: &'a [String],
) -> Result<Vec<&'a String>, TransactionError> {
    let keys = RawArrayBuf::from_iter(fences.iter().map(String::as_str));
    let find = rawdoc! {
        "find": register::COLLECTION, "filter": { "_id": { "$in": keys } },
        "projection": { "_id": 1 }, "batchSize": fences.len() as i64, "singleBatch": true,
    };
    let reply = transaction.run(find).await?;
    let rows = first_batch(&reply)?;
    let exists = |key: &str| rows.iter().any(|row| row.get_str("_id").is_ok_and(|id| id == key));
    Ok(fences.iter().filter(|key| !exists(key)).collect())
}

async fn apply(
    transaction: &mut Transaction<'_>,
    run: &[Member<'_>],
) -> Result<(), TransactionError> {
    let Some(first) = run.first() else { return Ok(()) };
    let collection = first.change.collection.as_str();
    if first.is_conditional() {
        let keys: Vec<_> = run.iter().map(|member| &member.change.key).collect();
        let find = lookup::find(collection, keys.into_iter())?;
        let current = lookup::found(&transaction.run(find).await?)?;
        let is_unmet = |member: &&Member<'_>| match current.get(&member.change.key) {
            Some(Lookup::Declined) => true,
            Some(Lookup::Done(Some(found))) => member.change.check(Some(found.revision)).is_err(),
            _ => member.change.check(None).is_err(),
        };
        decline(run.iter().filter(is_unmet).map(|member| member.place))?;
    }

    let mut statements = RawArrayBuf::new();
    for member in run {
        match statement::of(member.change, KeySource::Change) {
            Ok(statement) => statements.push(statement),
            Err(_) => return decline([member.place]),
        }
    }
    let written = transaction.write(Verb::of(first.change).command(collection, statements)).await?;
    if let Some(refusal) = written.refusal() {
        return decline([run.get(refusal.index).unwrap_or(first).place]);
    }
    // A commit of several changes must hold a document that it leaves as it is.
    let may_need_hold =
        |member: &&Member<'_>| member.commit.changes.len() > 1 && written.changed() < run.len();
    decline(run.iter().filter(may_need_hold).map(|member| member.place))
}
