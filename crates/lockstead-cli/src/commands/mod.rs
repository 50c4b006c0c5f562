//! One file a command.

mod apply;
mod backup;
mod copy;
mod delete;
mod demo;
mod elect;
mod env;
mod export;
mod get;
mod import;
mod init;
mod journal;
mod lock;
mod mutate;
mod plan;
mod put;
mod query;
mod replica;
mod restore;
mod serve;
mod status;
mod workflow;

use clap::CommandFactory;
use lockstead::OnExistingData;

pub use self::serve::{OPERATOR_TOKEN, read_file};
use crate::{
    context::Options,
    error::CommandResult,
    global_options::{Global, Ignored},
    output, supervise,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what Lockstead is for, on a scratch store
    Demo,
    /// Write a manifest, from an existing store if one is given
    Init(init::Args),
    /// Show what `apply` would create
    Plan(plan::Args),
    /// Create the storage that the manifest declares, and wait until it is ready
    Apply(apply::Args),
    /// Show what is ready, building, missing or undeclared, or check that all is well
    Status(status::Args),
    /// Load JSON, Extended JSON or a mongodump's BSON, plain or in gzip
    Import(import::Args),
    /// Print every document of a collection, one a line
    Export(export::Args),
    /// Print one document
    Get(get::Args),
    /// Store one document
    Put(put::Args),
    /// Delete one document
    Delete(delete::Args),
    /// Run a SELECT and print one JSON row a line, or run an UPDATE or a DELETE
    Query(query::Args),
    /// Run a command under a lock; list locks; break one
    #[command(subcommand)]
    Lock(lock::Command),
    /// Run a command only while leader; show who leads
    #[command(subcommand)]
    Elect(elect::Command),
    /// Start task graphs, do their tasks, and look after their runs
    #[command(subcommand)]
    Workflow(workflow::Command),
    /// List and remove branch environments
    #[command(subcommand)]
    Env(env::Command),
    /// Serve the HTTP API, metrics and the dashboard
    Serve(serve::Args),
    /// Follow, verify and promote a replica of an embedded store; archive one
    #[command(subcommand)]
    Replica(replica::Command),
    /// List an embedded store's commits
    #[command(subcommand)]
    Journal(journal::Command),
    /// Write a consistent copy of an embedded store, while it is in use
    Backup(backup::Args),
    /// Make a backup, or any moment of an archive, the store's contents
    Restore(restore::Args),
    /// Copy services to another store of any kind, or seed a branch's environment
    Copy(copy::Args),
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = supervise::WATCHDOG_COMMAND, hide = true)]
    Watchdog,
    #[command(name = demo::WORKER_COMMAND, hide = true)]
    DemoWorker(demo::WorkerArgs),
}

impl Command {
    /// The global options that it has no use for.
    pub fn ignores(&self, options: &Options) -> Ignored {
        use Global::{Env, Manifest, Store};
        match self {
            Self::Demo | Self::Completions { .. } | Self::Watchdog | Self::DemoWorker(_) => {
                Ignored::flags(&[Store, Manifest, Env], "it opens no store of yours")
            }
            Self::Init(args) => args.ignores(),
            Self::Env(command) => command.ignores(options),
            Self::Elect(command) => command.ignores(options),
            Self::Journal(journal::Command::List(args)) if args.source.is_some() => {
                Ignored::flags(&[Store, Manifest, Env], "it lists all of SOURCE")
            }
            Self::Journal(_) => {
                Ignored::flags(&[Manifest, Env], "it lists every service and environment")
            }
            Self::Backup(args) if args.source.is_some() => {
                Ignored::flags(&[Store, Manifest, Env], "it backs up all of SOURCE")
            }
            Self::Backup(_) | Self::Restore(_) | Self::Replica(_) => Ignored::new(
                &[Manifest, Env],
                "it acts on the whole file, with every service and environment",
            ),
            _ => Ignored::NONE,
        }
    }

    /// Whether it asks how things stand, as opposed to using them.
    fn only_looks(&self) -> bool {
        match self {
            Self::Init(_) | Self::Plan(_) | Self::Status(_) => true,
            Self::Lock(command) => matches!(command, lock::Command::List(_)),
            Self::Elect(command) => matches!(command, elect::Command::Who(_)),
            Self::Workflow(command) => command.only_looks(),
            _ => false,
        }
    }

    pub async fn run(self, mut options: Options) -> CommandResult {
        options.only_looks = self.only_looks();
        match self {
            Self::Demo => demo::run(options.json).await,
            Self::Init(args) => args.run(options).await,
            Self::Plan(args) => options.with_store(async |context| args.run(context).await).await,
            // Looking after environments is no use of one.
            Self::Env(command) => {
                let current = options.env.clone();
                options
                    .in_main()
                    .with_store(async |context| command.run(context, &current).await)
                    .await
            }
            Self::Apply(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Status(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Import(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Export(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Get(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Put(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Delete(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Query(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Lock(command) => {
                options.with_store(async |context| command.run(context).await).await
            }
            Self::Elect(command) => command.run(options).await,
            Self::Replica(command) => {
                options.with_store(async |context| command.run(context).await).await
            }
            Self::Journal(journal::Command::List(args)) => args.run(options).await,
            Self::Backup(args) => args.run(options).await,
            Self::Restore(args) => {
                options.with_store(async |context| args.run(context).await).await
            }
            Self::Copy(args) => args.run(options).await,
            Self::Workflow(command) => {
                options.with_store(async |context| command.run(context).await).await
            }
            Self::Serve(args) => options.with_store(async |context| args.run(context).await).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut crate::Cli::command(),
                    "lockstead",
                    &mut script,
                );
                output::line(String::from_utf8_lossy(&script).trim_end()).await
            }
            Self::Watchdog => supervise::watchdog().await,
            Self::DemoWorker(args) => args.run().await,
        }
    }
}

/// What `--replace` means.
fn on_existing(replace: bool) -> OnExistingData {
    if replace { OnExistingData::Replace } else { OnExistingData::Refuse }
}
