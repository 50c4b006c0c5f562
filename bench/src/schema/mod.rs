//! The `schema` area: what a fleet's start costs the server.

mod bare_driver;
mod chart;
mod fleet;
mod layout;
pub mod member;
mod server_log;
mod start;

use anyhow::{Context, Result, ensure};

use self::{member::Code, start::Start};
use crate::{
    mongo,
    options::Options,
    report::{Better, Report, Row},
    rounds::interleave,
};

const PROCESSES: usize = 30;

/// Lockstead's default, in calls a second.
const BUDGET: usize = 10;

const CALLS: &str = "schema.calls";
const COLD_START: &str = "schema.cold_start";
const PEAK: &str = "schema.peak";
const READY: &str = "schema.ready";
const CREATIONS: &str = "schema.creations";
const WARM_START: &str = "schema.warm_start";

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Fleet,
    Baseline,
    Alone,
    /// Runs straight after `Fleet`, on the storage that it left.
    Warm,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let wants_any = |cases: &[&str]| cases.iter().any(|case| options.wants(case));
    if !wants_any(&[CALLS, COLD_START, PEAK, READY, CREATIONS, WARM_START]) {
        return Ok(());
    }
    let mut sides = vec![Side::Fleet];
    if !options.ours && (options.svg.is_some() || wants_any(&[CALLS, PEAK, READY, CREATIONS])) {
        sides.push(Side::Baseline);
    }
    if !options.ours && options.wants(COLD_START) {
        sides.push(Side::Alone);
    }
    let runs =
        interleave(&sides, options.rounds, async |&side| on_a_new_server(side).await).await?;
    let starts: Vec<(Side, Start)> = runs.into_iter().flatten().flatten().collect();

    for row in rows(&starts).into_iter().filter(|row| options.wants(&row.case)) {
        report.add(row)?;
    }
    if let Some(file) = &options.svg {
        let ours = median(&starts, Side::Fleet)?;
        let baseline = median(&starts, Side::Baseline)?;
        std::fs::write(file, chart::draw(ours, baseline, PROCESSES, BUDGET)?)
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

/// A server each, because the budget's own storage must start cold too.
async fn on_a_new_server(side: Side) -> Result<Vec<(Side, Start)>> {
    let mongod = mongo::start().await?;
    let url = mongod.url();
    let client = mongo::bare_client(&url).await?;
    let code = if side == Side::Baseline { Code::BareDriver } else { Code::Lockstead };
    let size = if side == Side::Alone { 1 } else { PROCESSES };
    let cold = Start::measure(&client, &url, code, size).await?;
    ensure!(!cold.creations.contains(&0), "an index exists whose creation was not logged");
    let mut starts = vec![(side, cold)];
    if side == Side::Fleet {
        starts.push((Side::Warm, Start::measure(&client, &url, code, size).await?));
    }
    client.shutdown().await;
    Ok(starts)
}

fn of(starts: &[(Side, Start)], side: Side) -> Vec<&Start> {
    starts.iter().filter(|(whose, _)| *whose == side).map(|(_, start)| start).collect()
}

/// The run that took the median time.
fn median(starts: &[(Side, Start)], side: Side) -> Result<&Start> {
    let mut runs = of(starts, side);
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    runs.get(runs.len() / 2).copied().context("the chart needs both sides")
}

fn rows(starts: &[(Side, Start)]) -> [Row; 6] {
    let row = |case: &str, unit: &'static str, sides: &[Side], figure: fn(&Start) -> f64| {
        let samples: Vec<Vec<f64>> = sides
            .iter()
            .map(|&side| of(starts, side).into_iter().map(figure).collect::<Vec<f64>>())
            .filter(|runs| !runs.is_empty())
            .collect();
        Row { better: Better::Lower, ..Row::new(case.into(), unit, None, &samples) }
    };
    let calls: fn(&Start) -> f64 = |start| start.calls.len() as f64;
    let seconds: fn(&Start) -> f64 = |start| start.seconds;
    let peak: fn(&Start) -> f64 = |start| start.peak() as f64;
    let creations: fn(&Start) -> f64 =
        |start| start.creations.iter().copied().max().unwrap_or(0) as f64;
    let both = [Side::Fleet, Side::Baseline];
    [
        Row { target: Some(20.0), ..row(CALLS, "calls", &both, calls) },
        Row { target: Some(0.6), ..row(COLD_START, "s", &[Side::Fleet, Side::Alone], seconds) },
        Row { limit: Some(BUDGET as f64), ..row(PEAK, "calls/s", &both, peak) },
        Row { limit: Some(10.0), ..row(READY, "s", &both, seconds) },
        Row { limit: Some(1.0), ..row(CREATIONS, "per index", &both, creations) },
        Row { limit: Some(0.0), ..row(WARM_START, "calls", &[Side::Warm], calls) },
    ]
}
