//! Reading, writing and locking documents.

use lockstead::{Body, Collection, Error, ErrorKind, Key, Result, StoredDocument, Value};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    leases::{FenceRef, Held},
    reply::Reply,
    request::refusal,
    stores::ServiceRef,
};

/// A value of the user's. It is parsed by itself, so that the request adds nothing to its depth.
#[derive(Deserialize)]
pub(crate) struct Json(Box<RawValue>);

impl Json {
    pub(crate) fn parse(&self) -> Result<Value> {
        serde_json::from_str(self.0.get()).map_err(refusal)
    }

    /// What to store in place of `stored`, of which the user's type made `before`.
    pub(crate) fn over(
        &self,
        collection: &Collection,
        stored: &Body,
        before: &Self,
    ) -> Result<Value> {
        collection.merged(stored, before.parse()?, self.parse()?)
    }
}

/// One document of a service.
#[derive(Deserialize)]
pub(crate) struct Place {
    collection: String,
    key: Value,
}

impl Place {
    pub(crate) fn resolve(self, service: &lockstead::Service) -> Result<(Collection, Key)> {
        let key = Key::new(self.key).map_err(|e| e.context("the key"))?;
        Ok((service.collection(&self.collection)?, key))
    }
}

pub(crate) fn fenced(collection: Collection, fences: &[FenceRef]) -> Result<Collection> {
    fences.iter().try_fold(collection, |collection, fence| Ok(collection.fenced(fence.get()?)))
}

fn and_document(reply: Reply, document: &StoredDocument, with_key: bool) -> Result<Reply> {
    let key = with_key.then_some(&document.key);
    reply.and(document.revision.to_string())?.and_body(&document.body, key)
}

#[derive(Deserialize)]
pub(crate) struct Get {
    service: ServiceRef,
    place: Place,
    with_key: bool,
}

impl Get {
    pub(crate) async fn run(self) -> Result<Reply> {
        let (collection, key) = self.place.resolve(&self.service.get()?)?;
        match collection.get(key).await? {
            Some(document) => and_document(Reply::empty(), &document, self.with_key),
            None => Ok(Reply::empty()),
        }
    }
}

#[derive(Deserialize)]
enum Write {
    Insert(Place, Json),
    Upsert(Place, Json),
    Replace(Place, Json, String),
    Delete(Place, Option<String>),
}

#[derive(Deserialize)]
pub(crate) struct Commit {
    service: ServiceRef,
    fences: Vec<FenceRef>,
    writes: Vec<Write>,
}

impl Commit {
    pub(crate) async fn run(self) -> Result<Reply> {
        let service = self.service.get()?;
        let mut batch = service.batch();
        for fence in &self.fences {
            batch = batch.fenced(fence.get()?);
        }
        for write in self.writes {
            batch = match write {
                Write::Insert(place, document) => {
                    let (collection, key) = place.resolve(&service)?;
                    batch.insert(&collection, key, document.parse()?)
                }
                Write::Upsert(place, document) => {
                    let (collection, key) = place.resolve(&service)?;
                    batch.upsert(&collection, key, document.parse()?)
                }
                Write::Replace(place, document, revision) => {
                    let (collection, key) = place.resolve(&service)?;
                    batch.replace(&collection, key, document.parse()?, revision.parse()?)
                }
                Write::Delete(place, revision) => {
                    let (collection, key) = place.resolve(&service)?;
                    match revision {
                        Some(revision) => batch.delete_at(&collection, key, revision.parse()?),
                        None => batch.delete(&collection, key),
                    }
                }
            };
        }
        let revisions = batch.commit().await?;
        revisions.iter().flatten().try_fold(Reply::empty(), |reply, new| reply.and(new.to_string()))
    }
}

/// Stores what has changed in a value since it was read.
#[derive(Deserialize)]
pub(crate) struct Save {
    service: ServiceRef,
    fences: Vec<FenceRef>,
    place: Place,
    revision: String,
    before: Json,
    after: Json,
}

impl Save {
    pub(crate) async fn run(self) -> Result<Reply> {
        let (collection, key) = self.place.resolve(&self.service.get()?)?;
        let collection = fenced(collection, &self.fences)?;
        let revision = self.revision.parse()?;
        // Only the store can tell whether a revision still holds, and the write asks it.
        let Some(stored) = collection.get(&key).await? else {
            let fault = format!("document {key} in `{}` has changed", collection.name());
            return Err(Error::new(ErrorKind::Conflict, format!("{fault}; read it again")));
        };
        let merged = self.after.over(&collection, &stored.body, &self.before)?;
        Reply::of(collection.replace(key, merged, revision).await?.to_string())
    }
}

#[derive(Deserialize)]
pub(crate) struct Delete {
    service: ServiceRef,
    fences: Vec<FenceRef>,
    place: Place,
}

impl Delete {
    pub(crate) async fn run(self) -> Result<Reply> {
        let (collection, key) = self.place.resolve(&self.service.get()?)?;
        Reply::of(fenced(collection, &self.fences)?.delete(key).await?)
    }
}

#[derive(Deserialize)]
pub(crate) struct LockDocument {
    service: ServiceRef,
    fences: Vec<FenceRef>,
    place: Place,
    initial: Option<Json>,
    with_key: bool,
}

impl LockDocument {
    pub(crate) async fn run(self) -> Result<Reply> {
        let (collection, key) = self.place.resolve(&self.service.get()?)?;
        let collection = fenced(collection, &self.fences)?;
        let locked = match self.initial {
            Some(initial) => Some(collection.get_or_create_and_lock(key, initial.parse()?).await?),
            None => collection.get_and_lock(key).await?,
        };
        let Some(locked) = locked else { return Ok(Reply::empty()) };
        let document = locked.document().clone();
        // A damaged body must be refused before there is a handle to lose.
        document.body.json()?;
        and_document(Held::Document(locked).keep(Some(self.service.0))?, &document, self.with_key)
    }
}
