//! The usual MongoDB lock: an upsert acquires, a delete releases, and a waiter retries.

use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{DateTime, Document, doc, oid::ObjectId};
use futures_util::future::{join_all, try_join_all};
use lockstead::lock::DEFAULT_LEASE;
use mongodb::{
    Client, Collection,
    error::{Error, ErrorKind, WriteFailure},
};

use super::contest::{Contender, Shape};
use crate::mongo;

const RETRY: Duration = Duration::from_millis(10);
const DUPLICATE_KEY: i32 = 11000;

pub struct Polling {
    clients: Vec<Client>,
    pub contenders: Vec<PollingLock>,
}

impl Polling {
    pub async fn open(url: &str, shape: Shape) -> Result<Self> {
        let clients = try_join_all((0..shape.connections).map(|_| mongo::bare_client(url))).await?;
        let lock = |client: usize| PollingLock {
            records: clients[client % shape.connections].database("polling").collection("locks"),
            name: shape.lock_name(client),
            owner: ObjectId::new(),
        };
        let contenders = (0..shape.clients).map(lock).collect();
        Ok(Self { clients, contenders })
    }

    pub async fn close(self) {
        join_all(self.clients.into_iter().map(async |client| client.shutdown().await)).await;
    }
}

#[derive(Clone)]
pub struct PollingLock {
    records: Collection<Document>,
    name: String,
    owner: ObjectId,
}

impl Contender for PollingLock {
    type Held = ();

    async fn acquire(&self) -> Result<()> {
        loop {
            let now = DateTime::now();
            let expired = doc! { "_id": &self.name, "expires": { "$lt": now } };
            let expires = now.saturating_add_duration(DEFAULT_LEASE);
            let claim = doc! { "$set": { "owner": self.owner, "expires": expires } };
            match self.records.update_one(expired, claim).upsert(true).await {
                Ok(_) => return Ok(()),
                Err(error) if is_taken(&error) => tokio::time::sleep(RETRY).await,
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn release(&self, (): ()) -> Result<()> {
        let own = doc! { "_id": &self.name, "owner": self.owner };
        ensure!(self.records.delete_one(own).await?.deleted_count == 1, "the lock was lost");
        Ok(())
    }
}

fn is_taken(error: &Error) -> bool {
    matches!(&*error.kind, ErrorKind::Write(WriteFailure::WriteError(e)) if e.code == DUPLICATE_KEY)
}
