//! The command line.

use std::{path::PathBuf, time::Duration};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Area {
    Guarded,
    Replicated,
    Documents,
    Schema,
    Journal,
    Workflow,
    Http,
    Java,
    Scale,
    // The baseline that `Http` starts.
    #[value(hide = true)]
    BareAxum,
    // One of the processes that `Schema` starts.
    #[value(hide = true)]
    SchemaMember,
}

/// Measures Lockstead beside its baselines.
#[derive(clap::Parser)]
#[command(bin_name = "bench/run")]
pub struct Options {
    pub area: Area,
    /// Run only the cases whose names contain one of these
    #[arg(value_name = "TEXT")]
    filters: Vec<String>,
    /// Print a line of JSON for each case
    #[arg(long)]
    pub json: bool,
    /// Run no baseline, so that a profile shows only Lockstead
    #[arg(long)]
    pub ours: bool,
    /// How many runs each median is taken over
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(3..))]
    pub rounds: u16,
    /// How long each timed run lasts [default: 1 to 3, by case]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: Option<u64>,
    /// Draw the schema area's calls per second over time into this file
    #[arg(long, value_name = "FILE", conflicts_with = "ours")]
    pub svg: Option<PathBuf>,
}

impl Options {
    pub fn wants(&self, case: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|text| case.contains(text))
    }

    pub fn run_length(&self, default_seconds: u64) -> Duration {
        Duration::from_secs(self.seconds.unwrap_or(default_seconds))
    }
}
