//! One process of a fleet. It reads its orders, connects, starts at the next line of its input,
//! and stays up until that input closes.

use std::{io::Write, time::Duration};

use anyhow::{Context, Result, ensure};
use lockstead::Store;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    bare_driver,
    layout::{self, SERVICE},
};
use crate::mongo;

pub const CONNECTED: &str = "connected";
pub const READY: &str = "ready";

/// Far beyond the limit, so that a slow start is a figure and only a hang is an error.
const TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Code {
    Lockstead,
    BareDriver,
}

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub code: Code,
    pub url: String,
}

pub async fn run() -> Result<()> {
    let Orders { code, url } = serde_json::from_str(&hear()?)?;
    match code {
        Code::Lockstead => {
            let store = Store::builder().manifest(layout::manifest().parse()?).open(&url).await?;
            take_part(async {
                store.service(SERVICE)?.ready().await?;
                anyhow::Ok(())
            })
            .await?;
            store.shutdown().await?;
        }
        Code::BareDriver => {
            let client = mongo::bare_client(&url).await?;
            let database = client.database(SERVICE);
            // Opening a store connects, so this side connects before the clock starts too.
            database.run_command(bson::doc! { "ping": 1 }).await?;
            take_part(bare_driver::ensure_storage(&database)).await?;
            client.shutdown().await;
        }
    }
    Ok(())
}

async fn take_part(start_up: impl Future<Output = Result<()>>) -> Result<()> {
    writeln!(std::io::stdout(), "{CONNECTED}")?;
    ensure!(!hear()?.is_empty(), "the benchmark ended before the start");
    timeout(TIMEOUT, start_up).await.context("the storage never became ready")??;
    writeln!(std::io::stdout(), "{READY}")?;
    // An early exit would take its background work, and its calls, out of the count.
    hear()?;
    Ok(())
}

/// Blocks only the main thread; background tasks run on the runtime's workers.
fn hear() -> Result<String> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    Ok(line)
}
