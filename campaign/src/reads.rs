//! A client's reads, of every kind, of what it and the others have written.
//!
//! Each value that is read only ever rises, so the checker can tell an old one.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use lockstead::{Error, Result, Value, json, query::Parameters};

use crate::{
    client::{Client, SERVICE},
    fleet::CLIENTS,
    history::{Event, Time, now},
};

/// The collection of counters, one for each client's host.
pub const TALLIES: &str = "tallies";

/// The register that stands for the number of documents in `writes`.
pub const WRITES: &str = "writes";

impl Client {
    pub fn note_written(&self, register: String, value: u64) {
        self.log.record(&Event::Wrote { register, value, at: now() });
    }

    pub fn note_read(&self, how: &str, register: String, value: u64, began: Time) {
        self.log.record(&Event::Read { how: how.into(), register, value, began });
    }

    /// Reads a field that only rises, through the other instance. It counts as 0 at first.
    pub async fn read_rising(&self, collection: &str, key: &str, field: &str) -> Result<Value> {
        let began = now();
        let found = self.reader.collection(collection)?.get(key).await?;
        let body = found.map(|found| found.body.json().cloned()).transpose()?.unwrap_or_default();
        self.note_read(
            "get",
            format!("{collection}/{key}"),
            body[field].as_u64().unwrap_or(0),
            began,
        );
        Ok(body)
    }

    /// Raises this host's counter. The write is conditional, so one that lands late cannot lower it.
    pub async fn raise_tally(&self) -> Result<()> {
        let tallies = self.service.collection(TALLIES)?;
        let key = self.name.split('.').next().unwrap_or_default();
        let began = now();
        let found =
            tallies.get(key).await?.ok_or_else(|| Error::incompatible("a tally is gone"))?;
        let n = found.body.json()?["n"].as_u64().unwrap_or(0);
        self.note_read("get", format!("{TALLIES}/{key}"), n, began);
        tallies.replace(key, json!({ "host": key, "n": n + 1 }), found.revision).await?;
        self.note_written(format!("{TALLIES}/{key}"), n + 1);
        Ok(())
    }

    /// Reads the counters in one of the ways that there are.
    pub async fn read_tallies(&self) -> Result<()> {
        let statement = "SELECT host, n FROM tallies ORDER BY n DESC LIMIT 10";
        let none = Parameters::new();
        let key = rand::random_range(0..CLIENTS).to_string();
        let began = now();
        let (how, rows) = match (&self.bare_driver, rand::random_range(0..5)) {
            (Some(driver), _) => ("get", vec![get_unproven(driver, &key).await?]),
            (None, 0) => return self.read_rising(TALLIES, &key, "n").await.map(drop),
            (None, 1) => ("query", self.reader.query(statement, &none)?.all().await?),
            (None, 2) => {
                let view = self.reader.public_view();
                ("public view", view.query(statement, &none).await?.all().await?)
            }
            (None, 3) => {
                let lines = self.reader.collection(TALLIES)?.export().await?;
                let rows = lines.map_ok(|line| serde_json::from_str(&line).unwrap_or_default());
                ("export", rows.try_collect().await?)
            }
            (None, _) => {
                let writes = self.reader.collection(WRITES)?;
                let count = writes.select(writes.query())?.count().await?;
                self.note_read("count", WRITES.into(), count, began);
                return Ok(());
            }
        };
        let hosts =
            if how == "get" { vec![key] } else { (0..CLIENTS).map(|n| n.to_string()).collect() };
        for host in hosts {
            let n = rows.iter().find(|row| row["host"] == *host).and_then(|row| row["n"].as_u64());
            self.note_read(how, format!("{TALLIES}/{host}"), n.unwrap_or(0), began);
        }
        Ok(())
    }
}

/// A `get` as Lockstead sends it, a majority read of the primary, with no proof that it is fresh.
async fn get_unproven(driver: &mongodb::Client, key: &str) -> Result<Value> {
    let tallies = driver.database(SERVICE).collection::<Document>(TALLIES);
    let find = tallies.find_one(doc! { "_id": key });
    let found = find.read_concern(mongodb::options::ReadConcern::majority()).await;
    Ok(json!(found.map_err(|error| Error::unavailable(error.to_string()))?))
}
