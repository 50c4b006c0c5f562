//! `lockstead elect`.

mod kubernetes;
mod run;
mod who;

use crate::{context::Options, failure::Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command only while leader, and again in each later term, until it exits by itself
    Run(run::Args),
    /// Show who leads
    Who(who::Args),
}

impl Command {
    pub async fn run(self, options: Options) -> Outcome {
        match self {
            Self::Run(args) => args.run(options).await,
            Self::Who(args) => args.run(options).await,
        }
    }
}
