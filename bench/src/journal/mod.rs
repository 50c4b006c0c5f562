//! The `journal` area: what recording and archiving cost, and how fast a journal is replayed.

mod archiving;
mod commits;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockstead::{
    Store,
    replica::{FileTransport, Follower},
};

use self::commits::{Committer, Entries};
use crate::{
    options::Options,
    report::{Better, Report, Row},
};

/// The sides take turns this often, since the differences are smaller than the disk's drift.
const SLICE: Duration = Duration::from_millis(20);

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let [mut without, mut in_memory, mut stored, mut catch_up] = [(); 4].map(|()| Vec::new());
    let [mut archived, mut unarchived, mut restored] = [(); 3].map(|()| Vec::new());
    for _ in 0..options.rounds {
        let rates = archiving::measure(options.run_length(4)).await?;
        archived.push(rates.archived);
        unarchived.push(rates.unarchived);
        restored.push(rates.restored);

        let folder = tempfile::tempdir()?;
        let mut sides = Vec::new();
        for entries in [Entries::Discarded, Entries::Stored] {
            sides.push((Committer::open(folder.path(), entries).await?, Duration::ZERO));
        }
        for turn in 0..2 * options.run_length(3).div_duration_f64(SLICE) as usize {
            let (committer, spent) = &mut sides[(turn + turn / 2) % 2];
            let began = Instant::now();
            while began.elapsed() < SLICE {
                committer.commit().await?;
            }
            *spent += began.elapsed();
        }
        let (discarding, spent) = &mut sides[0];
        let began = Instant::now();
        (0..discarding.commits).try_for_each(|_| discarding.record())?;
        without.push(rate(discarding, spent.saturating_sub(began.elapsed())));
        in_memory.push(rate(discarding, *spent));
        let (storing, spent) = &sides[1];
        stored.push(rate(storing, *spent));
        catch_up.push(replay(storing).await?);
    }
    let rows = [
        ("record", 0.97, [in_memory, without.clone()]),
        ("durable", 0.8, [stored.clone(), without]),
        ("catch_up", 10.0, [catch_up, stored]),
        ("archiving", 0.9, [archived, unarchived.clone()]),
        ("restore", 10.0, [restored, unarchived]),
    ];
    let rows = rows.map(|(name, target, sides)| {
        Row::new(format!("journal.{name}"), "commits/s", Some(target), &sides)
    });
    let mut wanted = rows.into_iter().chain(allocations()?).filter(|row| options.wants(&row.case));
    wanted.try_for_each(|row| report.add(row))
}

fn rate(committer: &Committer, spent: Duration) -> f64 {
    f64::from(committer.commits) / spent.as_secs_f64()
}

async fn replay(primary: &Committer) -> Result<f64> {
    let replica =
        Store::open(&primary.path.with_extension("replica").display().to_string()).await?;
    let follower = Follower::new(&replica, FileTransport::new(&primary.path)?)?;
    let began = Instant::now();
    follower.catch_up().await?;
    let rate = rate(primary, began.elapsed());
    let found = follower.verify().await?;
    ensure!(
        (found.different, found.documents) == (0, primary.commits.into()),
        "the replica differs"
    );
    replica.shutdown().await?;
    Ok(rate)
}

fn allocations() -> Result<[Row; 2]> {
    let program = std::env::current_exe()?.with_file_name("lockstead-bench-allocations");
    let output = String::from_utf8(std::process::Command::new(program).output()?.stdout)?;
    let bytes: Vec<f64> = output.lines().map(str::parse).collect::<Result<_, _>>()?;
    ensure!(bytes.len() == 3, "the allocations were not counted");
    Ok([("record", bytes[1], Some(0.8)), ("durable", bytes[2], None)].map(
        |(name, ours, target)| Row {
            better: Better::Lower,
            ..Row::new(
                format!("journal.{name}.allocated"),
                "bytes/commit",
                target,
                &[vec![ours], vec![bytes[0]]],
            )
        },
    ))
}
