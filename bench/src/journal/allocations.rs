//! Prints the bytes that Rust code allocates for a commit with no journal, with entries in memory,
//! and with stored entries. It is a program of its own, so that counting slows no other benchmark.

#[expect(dead_code, reason = "the timed cases use the rest")]
mod commits;

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use self::commits::{Committer, Entries};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const COMMITS: usize = 2000;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let mut totals = Vec::new();
    let mut recording = 0;
    for entries in [Entries::Discarded, Entries::Stored] {
        let mut committer = Committer::open(folder.path(), entries).await?;
        let mut region = Region::new(ALLOCATOR);
        for _ in 0..COMMITS {
            committer.commit().await?;
        }
        totals.push(region.change_and_reset().bytes_allocated / COMMITS);
        committer.record()?;
        recording = region.change().bytes_allocated;
    }
    println!("{}\n{}\n{}", totals[0] - recording, totals[0], totals[1]);
    Ok(())
}
