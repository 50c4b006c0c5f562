//! `lockstead lock`.

mod list;
mod revoke;
mod run;

use crate::{context::Context, error::CommandResult};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command under a lock, with $LOCKSTEAD_TOKEN and $LOCKSTEAD_FENCE set
    Run(run::Args),
    /// Show holders and waiters
    List(list::Args),
    /// Depose a holder: fence it at once, and pass the lock on when that is safe
    Break(revoke::Args),
}

impl Command {
    pub async fn run(self, context: &Context) -> CommandResult {
        match self {
            Self::Run(args) => args.run(context).await,
            Self::List(args) => args.run(context).await,
            Self::Break(args) => args.run(context).await,
        }
    }
}
