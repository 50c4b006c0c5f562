//! Bulk loads: plain writes, several at a time. A transaction could overwrite another program's.

use std::{collections::HashSet, time::Duration};

use futures_util::future::join_all;
use lockstead_core::{
    Body, CollectionName, Error, ErrorKind, Key, Namespace, Result,
    seam::{Change, Commit, Expect, Loaded, OnExisting},
};
use tokio::time::Instant;

use crate::{
    CouchbaseBackend,
    commit::{IN_FLIGHT, each},
    keys,
    kv::{Kv, Stored},
};

/// A load begins no further writes after this long, since its caller has one deadline for them all.
const LOAD_TIME: Duration = Duration::from_secs(5);

impl CouchbaseBackend {
    pub(crate) async fn load_in_chunks(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let place = self.layout.place(namespace, collection);
        let kv = self.open(&place).await?.ok_or_else(|| place.missing())?;
        let changes: Vec<_> = on_existing.changes(collection, documents).collect();
        let mut stored = 0;
        let began = Instant::now();
        while stored < changes.len() && (stored == 0 || began.elapsed() < LOAD_TIME) {
            let chunk = chunk(&changes[stored..]);
            let (accepted, refusal) = match self.first_refusal(&kv, chunk).await {
                Ok(checked) => checked,
                Err(error) if stored == 0 => return Err(error),
                Err(error) => return cut_short(stored, error),
            };
            let write = async |change: &Change| {
                self.commit_changes(namespace, &Commit::unfenced(vec![change.clone()])).await
            };
            let results = join_all(chunk[..accepted].iter().map(write)).await;
            let unsure = results
                .iter()
                .find_map(|result| result.as_ref().err().filter(|error| error.is_transient()));
            if let Some(error) = unsure {
                return cut_short(stored, error.clone());
            }
            for result in results {
                match result {
                    Ok(_) => stored += 1,
                    Err(error) => return cut_short(stored, error),
                }
            }
            if refusal.is_some() {
                return Ok(Loaded { stored, refusal });
            }
        }
        Ok(Loaded { stored, refusal: None })
    }

    /// How many changes come before the first whose key is taken, and the error for that one.
    async fn first_refusal(&self, kv: &Kv, changes: &[Change]) -> Result<(usize, Option<Error>)> {
        let check = async |change: &Change| {
            if change.expect != Expect::Absent {
                return Ok(None);
            }
            let stored = self.read_committed(kv, &keys::id(kv.place(), &change.key)).await?;
            Ok(change.check(stored.as_ref().map(Stored::revision)).err())
        };
        let refusals = each(changes.iter().map(check).collect()).await?;
        let accepted = refusals.iter().take_while(|refusal| refusal.is_none()).count();
        Ok((accepted, refusals.into_iter().flatten().next()))
    }
}

/// The first few changes, no two of them to one document.
fn chunk(changes: &[Change]) -> &[Change] {
    let mut seen = HashSet::new();
    let is_new = |change: &&Change| seen.insert(change.key.as_bytes().to_vec());
    &changes[..changes.iter().take(IN_FLIGHT).take_while(is_new).count()]
}

/// How a load ends on an error that speaks only of its last write.
fn cut_short(stored: usize, error: Error) -> Result<Loaded> {
    match error.kind() {
        ErrorKind::Unavailable => {
            Err(Error::outcome_unknown(error.to_string().replace("; nothing was written", "")))
        }
        ErrorKind::OutcomeUnknown => Err(error),
        _ => Ok(Loaded { stored, refusal: Some(error) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_that_fails_midway_does_not_say_that_nothing_was_written() {
        let unknown = Error::outcome_unknown("no answer");
        for error in [Error::unavailable("no answer; nothing was written"), unknown.clone()] {
            assert_eq!(cut_short(250, error).unwrap_err(), unknown);
        }
        let Loaded { stored, refusal } = cut_short(250, Error::invalid("no")).unwrap();
        assert_eq!((stored, refusal), (250, Some(Error::invalid("no"))));
    }
}
