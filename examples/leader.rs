//! Work that only the leader does. Start this twice, and stop the leader with Ctrl-C or `kill -9`.
//!
//! `cargo run --example leader`, with `LOCKSTEAD_STORE` set to use a store other than `lockstead.db`.

use std::time::Duration;

use lockstead::{Collection, ErrorKind, Result, Store, election::Term, json};

async fn compact(progress: &Collection, term: Term) -> Result<()> {
    let leader = term.leader();
    println!("{} leads", leader.identity);
    let progress =
        term.fence().iter().fold(progress.clone(), |progress, fence| progress.fenced(fence));
    for round in 1_u64.. {
        match progress.upsert("compactor", json!({ "by": leader.identity, "round": round })).await {
            Ok(_) => println!("round {round} done"),
            // If the term is over, this future is about to be dropped and the election goes on.
            Err(error) if error.is_transient() || error.kind() == ErrorKind::LockLost => {
                eprintln!("{error}")
            }
            Err(error) => return Err(error),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let store =
        Store::open(&std::env::var("LOCKSTEAD_STORE").unwrap_or("lockstead.db".into())).await?;
    let catalog = store.service("catalog")?;
    let progress = catalog.collection("progress")?;
    let election = catalog.election("compactor");

    println!("standing for election");
    let ctrl_c = async { drop(tokio::signal::ctrl_c().await) };
    let ending = election.run_until(ctrl_c, |term| compact(&progress, term)).await?;
    store.shutdown().await?;
    ending.unwrap_or(Ok(()))
}
