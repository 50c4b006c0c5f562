//! The documents that are written under the locks.

use anyhow::{Result, ensure};
use bson::doc;
use futures_util::TryStreamExt;
use lockstead::{Collection, json, transfer::ImportOptions};
use mongodb::Client;
use serde::{Deserialize, Serialize};

use super::cases::OBJECTS;

/// About 500 bytes with its key.
#[derive(Serialize, Deserialize)]
pub struct Object {
    pub counter: i64,
    text: String,
}

impl Object {
    fn new(number: usize) -> Self {
        Self { counter: 0, text: format!("{number:0450}") }
    }
}

pub fn key(number: usize) -> String {
    format!("object-{number}")
}

/// A text that no other run has.
pub fn unique() -> String {
    format!("{:08x}", rand::random::<u32>())
}

/// Fails unless the counters have been raised once for each cycle.
pub fn check_counters(total: i64, cycles: u64) -> Result<()> {
    ensure!(total.cast_unsigned() == cycles, "{cycles} cycles raised the counters by {total}");
    Ok(())
}

pub async fn load(collection: &Collection) -> Result<()> {
    let line = |number| {
        let mut document = json!(Object::new(number));
        document["_id"] = key(number).into();
        format!("{document}\n")
    };
    let lines: String = (0..OBJECTS).map(line).collect();
    let import = collection.import(std::io::Cursor::new(lines), ImportOptions::default(), |_| {});
    import.await.map_err(lockstead::Error::from)?;
    Ok(())
}

pub async fn total(collection: &Collection) -> Result<i64> {
    let mut lines = collection.export().await?;
    let mut total = 0;
    while let Some(line) = lines.try_next().await? {
        total += serde_json::from_str::<Object>(&line)?.counter;
    }
    Ok(total)
}

/// The same documents for a side that uses a bare driver.
pub struct PlainObjects(mongodb::Collection<Object>);

impl PlainObjects {
    pub const DATABASE: &str = "plain";

    pub async fn load(client: &Client) -> Result<Self> {
        let collection = client.database(Self::DATABASE).collection(&unique());
        let document = |number| {
            let Object { counter, text } = Object::new(number);
            doc! { "_id": key(number), "counter": counter, "text": text }
        };
        collection.insert_many((0..OBJECTS).map(document)).await?;
        Ok(Self(collection.clone_with_type()))
    }

    pub fn name(&self) -> &str {
        self.0.name()
    }

    pub async fn total(&self) -> Result<i64> {
        let changed = self.0.find(doc! { "counter": { "$ne": 0 } }).await?;
        Ok(changed.try_fold(0, async |total, object| Ok(total + object.counter)).await?)
    }
}
