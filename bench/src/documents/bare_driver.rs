//! The MongoDB baseline: the official driver, and nothing else.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::Result;
use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::{Client, Collection, IndexModel};
use tokio::sync::mpsc;

use super::{
    data::{Keyed, Order, QUERY_LIMIT},
    workload::Orders,
};

pub const DATABASE: &str = "bare";

/// As many as Lockstead sends at once.
const BATCH_DOCUMENTS: usize = 2000;

pub struct BareDriver {
    reads: Collection<Order>,
    writes: Collection<Keyed>,
}

impl BareDriver {
    pub fn new(client: &Client) -> Self {
        let reads = client.database(DATABASE).collection("orders");
        Self { writes: reads.clone_with_type(), reads }
    }

    /// Parses straight to raw BSON on one thread while another inserts, and returns the count.
    pub async fn import(&self, path: &Path) -> Result<u64> {
        let file = BufReader::with_capacity(256 << 10, File::open(path)?);
        let (sender, mut batches) = mpsc::channel(1);
        let parser = tokio::task::spawn_blocking(move || {
            let mut lines = file.lines();
            loop {
                let batch = lines.by_ref().take(BATCH_DOCUMENTS);
                let batch = batch.map(|line| Ok(serde_json::from_str(&line?)?));
                let batch = batch.collect::<Result<Vec<RawDocumentBuf>>>()?;
                if batch.is_empty() || sender.blocking_send(batch).is_err() {
                    return anyhow::Ok(());
                }
            }
        });
        let target = self.reads.clone_with_type::<RawDocumentBuf>();
        let mut stored = 0;
        while let Some(batch) = batches.recv().await {
            stored += target.insert_many(&batch).await?.inserted_ids.len() as u64;
        }
        parser.await??;
        Ok(stored)
    }

    pub async fn create_index(&self) -> Result<()> {
        let index = IndexModel::builder().keys(doc! { "owner": 1, "created": 1 }).build();
        self.reads.create_index(index).await?;
        Ok(())
    }
}

impl Orders for BareDriver {
    async fn get(&self, key: String) -> Result<Option<Order>> {
        Ok(self.reads.find_one(doc! { "_id": key }).await?)
    }

    async fn put(&self, new: Keyed) -> Result<()> {
        self.writes.insert_one(new).await?;
        Ok(())
    }

    async fn query(&self, owner: String) -> Result<Vec<Order>> {
        let find = self.reads.find(doc! { "owner": owner }).sort(doc! { "created": 1 });
        Ok(find.limit(QUERY_LIMIT.into()).await?.try_collect().await?)
    }
}
