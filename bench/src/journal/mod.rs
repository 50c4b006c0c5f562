//! The `journal` area: what recording costs, and how fast a replica catches up.

mod commits;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockstead::{
    Store,
    replica::{FileTransport, Follower},
};
use lockstead_sqlite::Recording;

use self::commits::{Committer, RECORDINGS};
use crate::{
    options::Options,
    report::{Better, Report, Row},
};

/// The sides take turns this often, since the differences are smaller than the disk's drift.
const SLICE: Duration = Duration::from_millis(20);

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (mut rates, mut catch_up) = ([(); 3].map(|()| Vec::new()), Vec::new());
    for _ in 0..options.rounds {
        let (folder, mut sides) = (tempfile::tempdir()?, Vec::new());
        for recording in RECORDINGS {
            sides.push((Committer::open(folder.path(), recording).await?, Duration::ZERO));
        }
        for turn in 0..3 * options.run_length(3).div_duration_f64(SLICE) as usize {
            let ((committer, spent), began) = (&mut sides[(turn + turn / 3) % 3], Instant::now());
            while began.elapsed() < SLICE {
                committer.commit().await?;
            }
            *spent += began.elapsed();
        }
        for (rates, (committer, spent)) in rates.iter_mut().zip(&sides) {
            rates.push(f64::from(committer.commits) / spent.as_secs_f64());
        }
        catch_up.push(replay(&sides[Recording::Stored as usize].0).await?);
    }
    let [without, in_memory, stored] = rates;
    let rows = [
        ("record", 0.97, [in_memory, without.clone()]),
        ("durable", 0.8, [stored.clone(), without]),
        ("catch_up", 3.0, [catch_up, stored]),
    ];
    let rows = rows.map(|(name, target, sides)| {
        Row::new(format!("journal.{name}"), "commits/s", Some(target), &sides)
    });
    let mut wanted = rows.into_iter().chain(allocations()?).filter(|row| options.wants(&row.case));
    wanted.try_for_each(|row| report.add(row))
}

async fn replay(primary: &Committer) -> Result<f64> {
    let replica =
        Store::open(&primary.path.with_extension("replica").display().to_string()).await?;
    let (follower, began) =
        (Follower::new(&replica, FileTransport::new(&primary.path)?)?, Instant::now());
    follower.catch_up().await?;
    let rate = f64::from(primary.commits) / began.elapsed().as_secs_f64();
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
    ensure!(bytes.len() == RECORDINGS.len(), "the allocations were not counted");
    Ok([("record", bytes[1]), ("durable", bytes[2])].map(|(name, ours)| Row {
        better: Better::Lower,
        ..Row::new(
            format!("journal.{name}.allocated"),
            "bytes/commit",
            None,
            &[vec![ours], vec![bytes[0]]],
        )
    }))
}
