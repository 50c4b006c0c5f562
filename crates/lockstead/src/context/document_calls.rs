//! Reads by key and commits, as calls that share requests.

use std::{collections::HashSet, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use lockstead_core::{
    CollectionName, Document, Key, Namespace, Result, Revision,
    seam::{Backend, Change, Commit, Expect, GroupOutcome, Lookup},
};

use super::{
    Context,
    batcher::{Answer, Call, HEAVY, ITEM_WEIGHT},
    record_calls::answers,
};

/// A read of one document. All of a batcher's name one collection.
#[derive(Clone)]
pub(crate) struct Get(pub CollectionName, pub Key);

impl Call for Get {
    type Output = Option<Document>;

    fn weight(&self) -> usize {
        // Any other key, such as a regular expression, could mean something else in a list.
        if self.1.check_writable().is_ok() { ITEM_WEIGHT } else { usize::MAX }
    }

    async fn send(self, context: &Context) -> Result<Self::Output> {
        context.backend.read(|b| b.get(&context.namespace, &self.0, &self.1)).await
    }

    async fn send_together(calls: Vec<Self>, context: &Context) -> Vec<Answer<Self::Output>> {
        let Some(Self(collection, _)) = calls.first().cloned() else { return Vec::new() };
        let keys: Vec<_> = calls.into_iter().map(|Self(_, key)| key).collect();
        let answer = |lookup| match lookup {
            Lookup::Done(found) => Some(Ok(found)),
            Lookup::Declined => None,
        };
        match context.backend.read(|b| b.get_each(&context.namespace, &collection, &keys)).await {
            Ok(lookups) => lookups.into_iter().map(answer).collect(),
            Err(error) if error.is_transient() => answers(keys.len(), Err(error)),
            // One document may be the cause.
            Err(_) => keys.iter().map(|_| None).collect(),
        }
    }
}

fn weight<'a>(changes: impl IntoIterator<Item = &'a Change>) -> usize {
    let bytes = |change: &Change| change.body.as_ref().map_or(0, |body| body.as_str().len());
    changes.into_iter().map(|change| ITEM_WEIGHT + bytes(change)).sum::<usize>().max(ITEM_WEIGHT)
}

/// Whether a commit of these changes would keep the process's other commits waiting for long.
pub(crate) fn is_heavy<'a>(changes: impl IntoIterator<Item = &'a Change>) -> bool {
    weight(changes) > HEAVY
}

type Revisions = Vec<Option<Revision>>;

impl Call for Arc<Commit> {
    type Output = Revisions;

    fn weight(&self) -> usize {
        weight(&self.changes)
    }

    async fn send(self, context: &Context) -> Result<Revisions> {
        context.backend.write(|b| b.commit(&context.namespace, Self::unwrap_or_clone(self))).await
    }

    async fn send_together(calls: Vec<Self>, context: &Context) -> Vec<Answer<Revisions>> {
        let group = compatible(&calls);
        let places: Vec<_> = group.iter().map(|(place, _)| *place).collect();
        let applied = context
            .backend
            .write(|b| async { Ok(commit_group(b, &context.namespace, group).await) });
        let results = applied.await.unwrap_or_else(|error| {
            places.into_iter().map(|place| (place, Err(error.clone()))).collect()
        });
        let mut answers = vec![None; calls.len()];
        for (place, result) in results {
            answers[place] = Some(result);
        }
        answers
    }
}

/// Commits, each with its place in its batch.
type Group = Vec<(usize, Arc<Commit>)>;

/// The commits that can be applied together, with those of one kind side by side.
fn compatible(commits: &[Arc<Commit>]) -> Group {
    let log_epoch = commits.iter().filter_map(|commit| commit.log_epoch).max();
    let mut taken = HashSet::new();
    let mut group = Vec::new();
    for (place, commit) in commits.iter().enumerate() {
        let documents = || commit.changes.iter().map(|change| (&change.collection, &change.key));
        let is_in_epoch = commit.log_epoch.is_none() || commit.log_epoch == log_epoch;
        if is_in_epoch && !documents().any(|document| taken.contains(&document)) {
            taken.extend(documents());
            group.push((place, Arc::clone(commit)));
        }
    }
    group.sort_by_cached_key(|(_, commit)| {
        let Change { collection, expect, body, .. } = commit.changes.first()?;
        let kind = (body.is_some(), *expect == Expect::Absent, *expect == Expect::Anything);
        Some((collection.clone(), kind))
    });
    group
}

/// Applies as many of the commits as go together. One that gets no result has written nothing.
fn commit_group<'a>(
    backend: &'a dyn Backend,
    namespace: &'a Namespace,
    mut group: Group,
) -> BoxFuture<'a, Vec<(usize, Result<Revisions>)>> {
    let attempts = async move {
        while group.len() > 1 {
            let commits: Vec<_> = group.iter().map(|(_, commit)| Arc::clone(commit)).collect();
            match backend.commit_together(namespace, &commits).await {
                Ok(GroupOutcome::Applied(revisions)) => {
                    let mut revisions = revisions.into_iter();
                    let mut own = |count| revisions.by_ref().take(count).collect();
                    let results =
                        group.iter().map(|(place, one)| (*place, Ok(own(one.changes.len()))));
                    return results.collect();
                }
                Ok(GroupOutcome::Declined(at_fault)) if at_fault.is_empty() => {
                    let half = group.split_off(group.len() / 2);
                    let [first, second] =
                        [group, half].map(|half| commit_group(backend, namespace, half));
                    let (first, second) = tokio::join!(first, second);
                    return [first, second].concat();
                }
                Ok(GroupOutcome::Declined(at_fault)) => {
                    let rest =
                        group.into_iter().enumerate().filter(|(at, _)| !at_fault.contains(at));
                    group = rest.map(|(_, member)| member).collect();
                }
                Err(error) => {
                    return group.iter().map(|(place, _)| (*place, Err(error.clone()))).collect();
                }
            }
        }
        Vec::new()
    };
    attempts.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commits_go_together_unless_they_share_a_document_or_differ_in_epoch() {
        let commit = |keys: &[&str], log_epoch| {
            let delete = |key: &&str| Change {
                collection: "c".parse().unwrap(),
                key: (*key).into(),
                expect: Expect::Anything,
                body: None,
            };
            Arc::new(Commit { log_epoch, ..Commit::unfenced(keys.iter().map(delete).collect()) })
        };
        let commits = [
            commit(&["a"], Some(2)),
            commit(&["b", "a"], None),
            commit(&["b"], None),
            commit(&["c"], Some(1)),
        ];
        let places: Vec<_> = compatible(&commits).iter().map(|(place, _)| *place).collect();
        assert_eq!(places, [0, 2]);
    }
}
