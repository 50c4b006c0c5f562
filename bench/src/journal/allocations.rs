//! Prints the bytes that Rust code allocates for a commit under each kind of recording. It is a
//! program of its own, so that counting slows no other benchmark.

#[expect(dead_code, reason = "the timed cases use the rest")]
mod commits;

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const COMMITS: usize = 2000;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    for recording in commits::RECORDINGS {
        let mut committer = commits::Committer::open(folder.path(), recording).await?;
        let region = Region::new(ALLOCATOR);
        for _ in 0..COMMITS {
            committer.commit().await?;
        }
        println!("{}", region.change().bytes_allocated / COMMITS);
    }
    Ok(())
}
