//! Replaying an entry as ordinary writes, into a store of any kind.

use std::collections::BTreeMap;

use lockstead_core::{
    Body, Error, Key, Result,
    seam::{Expect, Step},
};

use super::{Entry, Operation};
use crate::documents::{Batch, Collection};

impl Batch {
    /// Adds what a journal entry did to documents, so that it commits together with this batch's
    /// own writes, in this batch's service. Its schema steps are taken first, and stay if the commit
    /// fails. Lockstead's own records, such as locks, belong to their store and are left out.
    pub fn replay(self, entry: &Entry) -> Self {
        let mut batch = self;
        let mut documents = BTreeMap::new();
        for operation in entry.operations() {
            match operation {
                Operation::PutDocument { collection, key, body } => {
                    documents.insert((collection, key), Some(body));
                }
                Operation::DeleteDocument { collection, key } => {
                    documents.insert((collection, key), None);
                }
                Operation::Schema(change) => batch.steps.push(change.clone().into()),
                Operation::AbandonIndex { collection, name } => {
                    batch.steps.push(Step::DropIndex(collection.clone(), name.to_string()));
                }
                _ => {}
            }
        }
        let mut collections = BTreeMap::new();
        for ((name, key), body) in documents {
            let collection = collections
                .entry(name)
                .or_insert_with(|| Collection::physical(&batch.storage, name));
            batch = match parse(key, body) {
                Ok((key, body)) => batch.push(collection, key, Expect::Anything, body),
                Err(error) => batch.fail(error),
            };
        }
        batch
    }
}

fn parse(key: &str, body: Option<&String>) -> Result<(Key, Option<Body>)> {
    let key =
        key.parse().map_err(|e| Error::incompatible(format!("an entry's key is damaged: {e}")));
    Ok((Key::new(key?)?, body.cloned().map(Body::stored)))
}
