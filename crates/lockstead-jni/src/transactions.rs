//! Transactions. The library runs a closure, and this one takes its steps from Java.

use lockstead::{Error, Key, Result, Service, Transaction};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    documents::{Json, Place, fenced},
    handles::{self, Handle, Kept},
    leases::FenceRef,
    reply::Reply,
    stores::ServiceRef,
};

enum Step {
    Use(Box<dyn FnOnce(&mut Transaction) + Send>),
    Commit,
    Abort,
}

pub(crate) struct OpenTransaction {
    service: Service,
    fences: Vec<FenceRef>,
    steps: mpsc::Sender<Step>,
    task: Mutex<Option<AbortOnDropHandle<Result<()>>>>,
}

impl Kept for OpenTransaction {
    fn gone() -> Error {
        handles::closed("the transaction")
    }
}

impl OpenTransaction {
    async fn with<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Transaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let step = Box::new(|transaction: &mut Transaction| drop(reply.send(step(transaction))));
        let _ = self.steps.send(Step::Use(step)).await;
        match result.await {
            Ok(result) => result,
            // The closure has been dropped, and the task says why.
            Err(_) => self.outcome().await.and(Err(Self::gone())),
        }
    }

    async fn outcome(&self) -> Result<()> {
        let task = self.task.lock().take().ok_or_else(Self::gone)?;
        task.await.map_err(|cause| Error::internal(format!("a transaction: {cause}")))?
    }
}

#[derive(Deserialize)]
pub(crate) struct Begin {
    service: ServiceRef,
    places: Vec<Place>,
    /// Those of the collections that it was named with. They hold for all of its writes.
    fences: Vec<FenceRef>,
}

impl Begin {
    pub(crate) async fn run(self) -> Result<Reply> {
        let service = self.service.get()?;
        let places = self.places.into_iter().map(|place| place.resolve(&service));
        let (collections, keys): (Vec<_>, Vec<Key>) = places.collect::<Result<_>>()?;
        let (steps, mut inbox) = mpsc::channel(1);
        let work = async move |transaction: &mut Transaction| loop {
            match inbox.recv().await {
                Some(Step::Use(step)) => step(transaction),
                Some(Step::Commit) => return Ok(()),
                Some(Step::Abort) | None => return Err(OpenTransaction::gone()),
            }
        };
        let own = service.clone();
        let run = async move { own.transaction(collections.iter().zip(keys), work).await };
        let task = Some(AbortOnDropHandle::new(tokio::spawn(run))).into();
        let open = OpenTransaction { service, fences: self.fences, steps, task };
        // The first step is taken once the documents are locked and read.
        open.with(|_| Ok(())).await?;
        Reply::of(Handle::new(open, Some(self.service.0)))
    }
}

#[derive(Deserialize)]
pub(crate) struct Read {
    transaction: Handle<OpenTransaction>,
    place: Place,
    with_key: bool,
}

impl Read {
    pub(crate) async fn run(self) -> Result<Reply> {
        let open = self.transaction.get()?;
        let (collection, key) = self.place.resolve(&open.service)?;
        let read = move |transaction: &mut Transaction| match transaction.get(&collection, &key)? {
            Some(body) => Reply::empty().and_body(&body, self.with_key.then_some(&key)),
            None => Ok(Reply::empty()),
        };
        open.with(read).await
    }
}

#[derive(Deserialize)]
enum Change {
    Put(Json),
    /// What the user's type made of the document, and the value now.
    Merge(Json, Json),
    Delete,
}

#[derive(Deserialize)]
pub(crate) struct Stage {
    transaction: Handle<OpenTransaction>,
    fences: Vec<FenceRef>,
    place: Place,
    change: Change,
}

impl Stage {
    pub(crate) async fn run(self) -> Result<Reply> {
        let open = self.transaction.get()?;
        let (collection, key) = self.place.resolve(&open.service)?;
        let collection = fenced(fenced(collection, &open.fences)?, &self.fences)?;
        let stage = move |transaction: &mut Transaction| {
            let document = match (self.change, transaction.get(&collection, &key)?) {
                (Change::Delete, _) => return transaction.delete(&collection, key),
                (Change::Merge(before, after), Some(stored)) => {
                    after.over(&collection, &stored, &before)?
                }
                (Change::Put(document) | Change::Merge(_, document), _) => document.parse()?,
            };
            transaction.put(&collection, key, document)
        };
        open.with(stage).await.map(|()| Reply::empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct End {
    transaction: Handle<OpenTransaction>,
    commit: bool,
}

impl End {
    pub(crate) async fn run(self) -> Result<Reply> {
        let open = self.transaction.take()?;
        let _ = open.steps.send(if self.commit { Step::Commit } else { Step::Abort }).await;
        match open.outcome().await {
            Err(error) if self.commit => Err(error),
            _ => Ok(Reply::empty()),
        }
    }
}
