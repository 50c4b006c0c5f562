//! The usual MongoDB lock: an upsert acquires, a delete releases, and a waiter retries.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::{DateTime, Document, doc, oid::ObjectId};
use futures_util::future::{join_all, try_join_all};
use lockstead::lock::DEFAULT_LEASE;
use mongodb::{
    Client, Collection,
    error::{Error, ErrorKind, WriteFailure},
};

use super::{
    cases::Shape,
    contest::{self, Contender, Cycle, Tally},
    objects::{self, Object, PlainObjects},
};
use crate::mongo;

const RETRY: Duration = Duration::from_millis(10);
const DUPLICATE_KEY: i32 = 11000;

pub struct Polling {
    clients: Vec<Client>,
    shape: Shape,
}

impl Polling {
    pub async fn open(url: &str, shape: Shape) -> Result<Self> {
        let clients = try_join_all((0..shape.processes).map(|_| mongo::bare_client(url))).await?;
        Ok(Self { clients, shape })
    }

    /// One run of plain writes under the lock, on documents of its own.
    pub async fn contest(&self, length: Duration) -> Result<Vec<Tally>> {
        let objects = PlainObjects::load(&self.clients[0]).await?;
        let task = |client: &Client| {
            let database = client.database(PlainObjects::DATABASE);
            Task {
                locks: database.collection("locks"),
                objects: database.collection(objects.name()),
                owner: ObjectId::new(),
            }
        };
        let contenders = self.clients.iter().cycle().take(self.shape.tasks).map(task).collect();
        let tallies = contest::run(contenders, self.shape, length).await?;
        objects::check_counters(objects.total().await?, contest::cycles(&tallies))?;
        Ok(tallies)
    }

    pub async fn close(self) {
        join_all(self.clients.into_iter().map(async |client| client.shutdown().await)).await;
    }
}

struct Task {
    locks: Collection<Document>,
    objects: Collection<Object>,
    owner: ObjectId,
}

impl Task {
    async fn acquire(&self, name: &str) -> Result<()> {
        loop {
            let now = DateTime::now();
            let expired = doc! { "_id": name, "expires": { "$lt": now } };
            let expires = now.saturating_add_duration(DEFAULT_LEASE);
            let claim = doc! { "$set": { "owner": self.owner, "expires": expires } };
            match self.locks.update_one(expired, claim).upsert(true).await {
                Ok(_) => return Ok(()),
                Err(error) if is_taken(&error) => tokio::time::sleep(RETRY).await,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Contender for Task {
    async fn run(&mut self, cycle: &mut Cycle<'_>) -> Result<()> {
        self.acquire(&cycle.lock).await?;
        let selector = doc! { "_id": &cycle.key };
        let write = async {
            let found = self.objects.find_one(selector.clone()).await?;
            let mut object = found.context("a document is missing")?;
            object.counter += 1;
            self.objects.replace_one(selector, object).await?;
            Ok(())
        };
        cycle.enter(None, write).await?;
        let own = doc! { "_id": &cycle.lock, "owner": self.owner };
        ensure!(self.locks.delete_one(own).await?.deleted_count == 1, "the lock was lost");
        Ok(())
    }
}

fn is_taken(error: &Error) -> bool {
    matches!(&*error.kind, ErrorKind::Write(WriteFailure::WriteError(e)) if e.code == DUPLICATE_KEY)
}
