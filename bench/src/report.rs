//! Results, as a table or as lines of JSON.

use std::io::Write;

use anyhow::{Result, ensure};
use serde_json::{Map, json};

use crate::rounds::Samples;

#[derive(Clone, Copy)]
pub enum Better {
    Higher,
    Lower,
}

pub struct Row {
    pub case: String,
    pub ours: Samples,
    pub baseline: Option<Samples>,
    pub unit: &'static str,
    pub better: Better,
    pub target: Option<f64>,
    /// What no run of ours may exceed. A row with a limit has no ratio or target.
    pub limit: Option<f64>,
    /// For each side, each client's percentage of the grants.
    pub shares: Vec<(&'static str, Vec<f64>)>,
}

impl Row {
    /// A rate, from our samples and then the baseline's, if that ran.
    pub fn new(case: String, unit: &'static str, target: Option<f64>, sides: &[Vec<f64>]) -> Self {
        let ours = Samples(sides[0].clone());
        let baseline = sides.get(1).cloned().map(Samples);
        let better = Better::Higher;
        Self { case, ours, baseline, unit, better, target, limit: None, shares: Vec::new() }
    }

    /// Against a limit it is the worst run, since a median would hide a breach.
    fn our_figure(&self) -> f64 {
        match self.limit {
            Some(_) => self.ours.0.iter().copied().fold(f64::MIN, f64::max),
            None => self.ours.median(),
        }
    }

    /// Higher is better, whatever the unit.
    fn ratio(&self) -> Option<f64> {
        if self.limit.is_some() {
            return None;
        }
        let ours = self.ours.median();
        let baseline = self.baseline.as_ref()?.median();
        Some(match self.better {
            Better::Higher => ours / baseline,
            Better::Lower => baseline / ours,
        })
    }

    fn is_met(&self) -> Option<bool> {
        match self.limit {
            Some(limit) => Some(self.our_figure() <= limit),
            None => Some(self.ratio()? >= self.target?),
        }
    }

    fn json(&self) -> serde_json::Value {
        let mut line = json!({
            "case": self.case,
            "ours": self.our_figure(),
            "baseline": self.baseline.as_ref().map(Samples::median),
            "unit": self.unit,
            "ratio": self.ratio(),
            "target": self.target,
            "met": self.is_met(),
            "runs": { "ours": self.ours, "baseline": self.baseline },
        });
        if let Some(limit) = self.limit {
            line["limit"] = json!(limit);
        }
        if !self.shares.is_empty() {
            let sides = self.shares.iter().map(|(side, shares)| (side.to_string(), json!(shares)));
            line["shares"] = sides.collect::<Map<_, _>>().into();
        }
        line
    }

    fn cells(&self) -> [String; 7] {
        let cell = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let limit = self.limit.map(|limit| format!("<= {limit}"));
        [
            self.case.clone(),
            figure(self.our_figure()),
            cell(self.baseline.as_ref().map(|baseline| figure(baseline.median()))),
            self.unit.into(),
            cell(self.ratio().map(|ratio| format!("{ratio:.2}"))),
            cell(self.target.map(|target| format!("{target:?}")).or(limit)),
            cell(self.is_met().map(|is_met| if is_met { "met" } else { "short" }.into())),
        ]
    }
}

fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0))
}

/// Prints each row as it is measured, so that a later failure loses none.
pub struct Report {
    is_json: bool,
    rows: Vec<Row>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, rows: Vec::new() }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.is_json {
            writeln!(std::io::stdout(), "{}", row.json())?;
        } else {
            if self.rows.is_empty() {
                let header = ["case", "ours", "baseline", "unit", "ratio", "target", "result"];
                print_cells(header.map(String::from))?;
            }
            print_cells(row.cells())?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        ensure!(!self.rows.is_empty(), "no case matches; docs/benchmarks.md lists their names");
        let mut out = std::io::stdout();
        for row in self.rows.iter().filter(|row| !self.is_json && !row.shares.is_empty()) {
            writeln!(out, "\n{}: each client's share of grants, %", row.case)?;
            for (side, shares) in &row.shares {
                for (line, shares) in shares.chunks(16).enumerate() {
                    let shares: String =
                        shares.iter().map(|share| format!("{share:5.1}")).collect();
                    writeln!(out, "  {:<22}{shares}", if line == 0 { side } else { "" })?;
                }
            }
        }
        Ok(())
    }
}

fn print_cells([case, ours, baseline, unit, ratio, target, result]: [String; 7]) -> Result<()> {
    Ok(writeln!(
        std::io::stdout(),
        "{case:<38} {ours:>8} {baseline:>8}  {unit:<13} {ratio:>6} {target:>6}  {result}"
    )?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_favours_the_better_side_and_needs_a_baseline() {
        let row = |sides: &[Vec<f64>]| Row::new("case".into(), "ms", Some(2.0), sides);
        let sides = [vec![10.0], vec![40.0]];
        assert_eq!((row(&sides).ratio(), row(&sides).is_met()), (Some(0.25), Some(false)));
        let wait = Row { better: Better::Lower, ..row(&sides) };
        assert_eq!((wait.ratio(), wait.is_met()), (Some(4.0), Some(true)));
        assert_eq!(row(&sides[..1]).is_met(), None);
    }

    #[test]
    fn a_limit_must_hold_in_every_run() {
        let row = |runs: Vec<f64>| Row {
            limit: Some(0.0),
            ..Row::new("case".into(), "calls", None, &[runs])
        };
        assert_eq!(row(vec![0.0, 0.0, 0.0]).is_met(), Some(true));
        assert_eq!(row(vec![0.0, 1.0, 0.0]).is_met(), Some(false));
    }
}
