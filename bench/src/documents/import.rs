//! The import case.

use std::{fs::File, path::Path, time::Instant};

use anyhow::{Result, ensure};
use lockstead::{Store, transfer::ImportOptions};

use super::{
    bare_driver::{self, BareDriver},
    data::STORED,
    ours::SERVICE,
};
use crate::{mongo, options::Options, report::Row, rounds::interleave};

pub const CASE: &str = "documents.mongodb.import";

pub async fn measure(file: &Path, options: &Options) -> Result<Row> {
    let sides: &[bool] = if options.ours { &[true] } else { &[true, false] };
    let rates = interleave(sides, options.rounds, async |&is_ours| {
        // A server each, or a run would pay for evicting and checkpointing the one before.
        let mongod = mongo::start().await?;
        let url = mongod.url();
        let (stored, seconds) =
            if is_ours { ours(&url, file).await? } else { bare(&url, file).await? };
        ensure!(stored == STORED, "an import stored {stored} of {STORED} documents");
        Ok(stored as f64 / seconds)
    });
    Ok(Row::new(CASE.into(), "documents/s", Some(0.9), &rates.await?))
}

async fn ours(url: &str, file: &Path) -> Result<(u64, f64)> {
    let store = Store::open(url).await?;
    let orders = store.service(SERVICE)?.collection("orders")?;
    let began = Instant::now();
    let imported = orders.import(File::open(file)?, ImportOptions::default(), |_| {}).await?;
    let seconds = began.elapsed().as_secs_f64();
    store.shutdown().await?;
    Ok((imported.stored, seconds))
}

async fn bare(url: &str, file: &Path) -> Result<(u64, f64)> {
    let client = mongo::bare_client(url).await?;
    // Opening a store connects, so this side connects before the clock starts too.
    client.database(bare_driver::DATABASE).run_command(bson::doc! { "ping": 1 }).await?;
    let began = Instant::now();
    let stored = BareDriver::new(&client).import(file).await?;
    let seconds = began.elapsed().as_secs_f64();
    client.shutdown().await;
    Ok((stored, seconds))
}
