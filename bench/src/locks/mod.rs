//! The `locks` area: Lockstead against Curator and against a polling lock on MongoDB.

mod cases;
pub mod contest;
pub mod curator;
mod ours;
mod polling;
mod sides;

use anyhow::Result;

use self::{
    cases::{Metric, Workload},
    sides::{Arena, Runs, Side},
};
use crate::{
    mongo,
    options::Options,
    report::{Report, Row},
    rounds::Samples,
};

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let mut arena = Arena::new(options.rounds);
    for workload in cases::EMBEDDED {
        embedded(workload, &mut arena, options, report).await?;
    }
    for workload in cases::MONGODB {
        mongodb(workload, &mut arena, options, report).await?;
    }
    Ok(())
}

async fn embedded(
    workload: &Workload,
    arena: &mut Arena,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let sides: &[Side] = match (options.ours, workload.shape.clients) {
        (true, _) => &[Side::Lockstead],
        (false, 1) => &[Side::Lockstead, Side::Curator],
        (false, _) => &[Side::Lockstead, Side::Curator, Side::CuratorOneSession],
    };
    for &(name, metric, target) in workload.cases {
        let case = format!("locks.embedded.{name}");
        if !options.wants(&case) {
            continue;
        }
        let folder = tempfile::tempdir()?;
        let url = format!("file:{}", folder.path().join("locks.db").display());
        let runs = arena.compare(&url, sides, workload.shape, options.run_length(2)).await?;
        // Threads of one process may share a session or not, so the faster way is the baseline.
        let rate = |runs: &Runs| Samples(runs.samples(metric)).median();
        let baseline = runs[1..].iter().max_by(|a, b| rate(a).total_cmp(&rate(b)));
        let row = row(case, metric, Some(target), &runs[0], baseline);
        report.add(Row { shares: shares(&runs, metric), ..row })?;
    }
    Ok(())
}

async fn mongodb(
    workload: &Workload,
    arena: &mut Arena,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let wants_any = |prefix: &str| {
        workload.cases.iter().any(|(name, ..)| options.wants(&format!("{prefix}.{name}")))
    };
    let baselines = [("locks.mongodb", Side::Polling), ("locks.mongodb.curator", Side::Curator)];
    let wanted: Vec<_> = baselines.into_iter().filter(|(prefix, _)| wants_any(prefix)).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    let mut sides = vec![Side::Lockstead];
    sides.extend(wanted.iter().map(|(_, side)| side).filter(|_| !options.ours));

    let mongod = mongo::start().await?;
    let runs = arena.compare(&mongod.url(), &sides, workload.shape, options.run_length(3)).await?;
    for &(name, metric, target) in workload.cases {
        let mut shares = shares(&runs, metric);
        for (prefix, side) in &wanted {
            let case = format!("{prefix}.{name}");
            let baseline = runs.iter().find(|runs| runs.side == *side);
            let target = (*side == Side::Polling).then_some(target);
            if options.wants(&case) && (target.is_some() || baseline.is_some()) {
                let row = row(case, metric, target, &runs[0], baseline);
                report.add(Row { shares: std::mem::take(&mut shares), ..row })?;
            }
        }
    }
    Ok(())
}

fn row(
    case: String,
    metric: Metric,
    target: Option<f64>,
    ours: &Runs,
    baseline: Option<&Runs>,
) -> Row {
    let sides: Vec<_> = [ours].into_iter().chain(baseline).map(|r| r.samples(metric)).collect();
    let (unit, better) = metric.unit();
    Row { better, ..Row::new(case, unit, target, &sides) }
}

fn shares(runs: &[Runs], metric: Metric) -> Vec<(&'static str, Vec<f64>)> {
    match metric {
        Metric::Handovers => runs.iter().map(|r| (r.side.name(), r.shares(metric))).collect(),
        Metric::Cycles | Metric::WorstWait => Vec::new(),
    }
}
