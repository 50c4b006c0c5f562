//! Checking a quota under a lock. Eight tasks race for three places, and exactly three get one.
//!
//! `cargo run --example quota`, with `LOCKSTEAD_STORE` set to use a store other than a scratch one.

use lockstead::{Result, Service, Store, json, query::field};

const QUOTA: u64 = 3;

async fn add_dataset(catalog: &Service, team: &str, name: String) -> Result<bool> {
    let datasets = catalog.collection("datasets")?;
    let guard = catalog.lock(format!("quota/{team}")).acquire().await?;
    let has_room = datasets.find(field("team").eq(team))?.count().await? < QUOTA;
    if has_room {
        // However long this task was paused since it counted, the store takes this write only if
        // nobody else has had the lock meanwhile.
        datasets.fenced(&guard).insert(name, json!({ "team": team })).await?;
    }
    guard.release().await?;
    Ok(has_room)
}

#[tokio::main]
async fn main() -> Result<()> {
    let store = Store::open(&std::env::var("LOCKSTEAD_STORE").unwrap_or("memory:".into())).await?;
    let catalog = store.service("catalog")?;
    let requests = (1..=8).map(|n| add_dataset(&catalog, "maps", format!("tiles-{n}")));
    for (n, added) in (1..).zip(futures_util::future::try_join_all(requests).await?) {
        println!("tiles-{n}: {}", if added { "added" } else { "over the quota" });
    }
    store.shutdown().await
}
