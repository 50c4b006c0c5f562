//! The `guarded` area: work under a lock, against Curator around MongoDB's Java driver.

pub mod cases;
pub mod contest;
pub mod curator;
pub mod jvm;
pub mod objects;
pub mod ours;
mod polling;

use std::time::Duration;

use anyhow::Result;
use lockstead_testkit::mongod::{Release, ReplicaSet};
use tokio::task::spawn_blocking;

use self::{
    cases::{CASES, Shape, Work},
    contest::Tally,
    curator::Curator,
    ours::Ours,
    polling::Polling,
};
use crate::{
    mongo::Site,
    options::Options,
    report::{Better, Report, Row},
    rounds::interleave,
};

/// How long each side runs a case before it is timed.
pub const WARM_UP: Duration = Duration::from_millis(500);

/// The one-way delay between the members of the set of three.
const MEMBER_DELAY: Duration = Duration::from_millis(1);

/// One side's tallies in each round.
type Rounds = Vec<Vec<Tally>>;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let mut curator = None;
    for case in &CASES {
        let stores = [("embedded", case.embedded_target), ("mongodb", case.mongodb_target)];
        let mut wanted = Vec::new();
        for (kind, target) in stores {
            let name = format!("guarded.{kind}.{}", case.name);
            if options.wants(&name) {
                wanted.push((name, target, Site::new(kind).await?));
            }
        }
        if wanted.is_empty() {
            continue;
        }
        if curator.is_none() && !options.ours {
            curator = Some(Curator::start().await?);
        }
        let mut sides = Vec::new();
        for (.., site) in &wanted {
            sides.push(Side::Ours(Ours::open(&site.url, case.shape).await?));
        }
        sides.extend(curator.as_ref().map(|curator| Side::Curator(curator, case.shape)));
        let rounds = compare(sides, options).await?;
        let baseline = rounds.get(wanted.len()).map(|rounds| ("Curator", rounds));
        for ((name, target, _), ours) in wanted.into_iter().zip(&rounds) {
            add_rows(report, options, (name, Some(target)), case.shape, ours, baseline)?;
        }
    }
    Ok(())
}

/// The `replicated` area: the same writes on three MongoDB members, against a polling lock.
pub async fn run_replicated(options: &Options, report: &mut Report) -> Result<()> {
    let set = spawn_blocking(|| ReplicaSet::start(Release::USUAL)).await?;
    set.links.set_delay(MEMBER_DELAY);
    let url = set.url_at(0);
    for case in CASES.iter().filter(|case| case.shape.work == Work::Write) {
        let name = format!("replicated.{}", case.name);
        if !options.wants(&name) {
            continue;
        }
        let mut sides = vec![Side::Ours(Ours::open(&url, case.shape).await?)];
        if !options.ours {
            sides.push(Side::Polling(Polling::open(&url, case.shape).await?));
        }
        let rounds = compare(sides, options).await?;
        let baseline = rounds.get(1).map(|rounds| ("polling lock", rounds));
        add_rows(report, options, (name, None), case.shape, &rounds[0], baseline)?;
    }
    Ok(())
}

enum Side<'a> {
    Ours(Ours),
    Curator(&'a Curator, Shape),
    Polling(Polling),
}

impl Side<'_> {
    async fn contest(&self, length: Duration) -> Result<Vec<Tally>> {
        match self {
            Self::Ours(ours) => ours.contest(length).await,
            Self::Curator(curator, shape) => curator.contest(*shape, length).await,
            Self::Polling(polling) => polling.contest(length).await,
        }
    }
}

fn run_length(options: &Options) -> Duration {
    options.run_length(1)
}

async fn compare(sides: Vec<Side<'_>>, options: &Options) -> Result<Vec<Rounds>> {
    for side in &sides {
        side.contest(WARM_UP).await?;
    }
    let length = run_length(options);
    let rounds =
        interleave(&sides, options.rounds, async |side| side.contest(length).await).await?;
    for side in sides {
        match side {
            Side::Ours(ours) => ours.close().await?,
            Side::Curator(..) => {}
            Side::Polling(polling) => polling.close().await,
        }
    }
    Ok(rounds)
}

/// Reports the rate and, for a hand-over, each process's share and the worst wait.
fn add_rows(
    report: &mut Report,
    options: &Options,
    (name, target): (String, Option<f64>),
    shape: Shape,
    ours: &Rounds,
    baseline: Option<(&'static str, &Rounds)>,
) -> Result<()> {
    let sides: Vec<_> = [("Lockstead", ours)].into_iter().chain(baseline).collect();
    let samples = |figure: &dyn Fn(&[Tally]) -> f64| -> Vec<Vec<f64>> {
        let of_side = |rounds: &Rounds| rounds.iter().map(|tallies| figure(tallies)).collect();
        sides.iter().map(|(_, rounds)| of_side(rounds)).collect()
    };
    let rates = samples(&|tallies| contest::rate(tallies, run_length(options)));
    let row = Row::new(name.clone(), "cycles/s", target, &rates);
    if !shape.is_handover() {
        return report.add(row);
    }
    let shares = sides.iter().map(|(side, rounds)| (*side, shares(rounds))).collect();
    report.add(Row { shares, ..row })?;
    let waits =
        samples(&|tallies| tallies.iter().map(|tally| tally.worst_wait_ms).fold(0.0, f64::max));
    report
        .add(Row { better: Better::Lower, ..Row::new(format!("{name}.wait"), "ms", None, &waits) })
}

/// Each task's percentage of the cycles in the median run. A sum over the runs would even out
/// unfairness.
fn shares(rounds: &Rounds) -> Vec<f64> {
    let mut rounds: Vec<_> = rounds.iter().collect();
    rounds.sort_by_key(|tallies| contest::cycles(tallies));
    let tallies = rounds[rounds.len() / 2];
    let total = contest::cycles(tallies).max(1);
    tallies.iter().map(|tally| 100.0 * tally.all as f64 / total as f64).collect()
}
