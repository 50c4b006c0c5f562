//! The `lockstead` command.

mod arguments;
mod commands;
mod context;
mod failure;
mod output;
mod supervise;

use std::process::ExitCode;

use clap::Parser;

use crate::{commands::Command, context::Options};

/// Documents, queries, fenced locks and leader election on the database you already run.
#[derive(Parser)]
#[command(name = "lockstead", version, after_help = failure::EXIT_CODES)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let Cli { options, command } =
        Cli::try_parse().unwrap_or_else(|error| arguments::without_secrets(error).exit());
    let warnings =
        tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN);
    warnings.with_writer(std::io::stderr).without_time().with_target(false).init();

    let is_json = options.json;
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(command.run(options));
        // A read of standard input cannot be cancelled, and must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(|failure| failure.report(is_json), |()| ExitCode::SUCCESS)
}
