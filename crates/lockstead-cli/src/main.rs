//! The `lockstead` command.

mod allocator;
mod arguments;
mod commands;
mod context;
mod error;
mod global_options;
mod open_files;
mod output;
mod plan_lines;
mod source;
mod supervise;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{commands::Command, context::Options, error::CommandError};

/// Documents, queries, fenced locks, leader election and workflows on the database you already run.
#[derive(Parser)]
#[command(name = "lockstead", version, after_help = error::EXIT_CODES)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Command,
}

/// Only our own lines: a driver's repeat what our errors say.
fn start_logging(command: &Command) {
    let lines = || tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let (lines, level) = match command {
        Command::Serve(serve) => (lines().json().flatten_event(true).boxed(), serve.log),
        _ => (lines().without_time().boxed(), Level::WARN),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("lockstead", level))
        .init();
}

fn main() -> ExitCode {
    if arguments::has_misplaced_url(std::env::args_os()) {
        let message = "a URL with a password is out of place; a store's URL goes after --store";
        return CommandError::new(message).with_code(2).report(false);
    }
    let matches = Cli::command().get_matches();
    let Cli { mut options, command } = Cli::from_arg_matches(&matches).unwrap_or_else(|e| e.exit());
    options.has_env_flag =
        matches.value_source("env") == Some(clap::parser::ValueSource::CommandLine);
    if let Err(failure) = global_options::refuse_ignored(&command, &options, &matches) {
        return failure.with_code(2).report(options.json);
    }
    if let Command::Serve(_) = command {
        allocator::restart_with_settings();
    }
    start_logging(&command);

    let is_json = options.json;
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(command.run(options));
        // A read of standard input cannot be cancelled, and must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(|failure| failure.report(is_json), |()| ExitCode::SUCCESS)
}
