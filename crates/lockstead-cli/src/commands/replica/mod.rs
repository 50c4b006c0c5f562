//! `lockstead replica`.

mod follow;
mod promote;
mod source;
mod verify;

use lockstead::json;

use crate::{context::Context, error::CommandResult, output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the store a read-only replica of SOURCE, and keep it up to date
    Follow(follow::Args),
    /// Compare the store's contents with SOURCE's, and name what differs
    Verify(verify::Args),
    /// Demote the source, take over all that it has, and become the primary
    Promote(promote::Args),
    /// Set how much of its journal the store keeps for replicas; 128 MiB at first
    Retain {
        #[arg(value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
        mebibytes: u32,
    },
}

impl Command {
    pub async fn run(self, context: &Context) -> CommandResult {
        match self {
            Self::Follow(args) => args.run(context).await,
            Self::Verify(args) => args.run(context).await,
            Self::Promote(args) => args.run(context).await,
            Self::Retain { mebibytes } => {
                context.store.journal()?.retain(u64::from(mebibytes) << 20).await?;
                let text = format!("The journal keeps its newest {mebibytes} MiB.");
                output::either(context.is_json, json!({ "retained_mib": mebibytes }), text).await
            }
        }
    }
}
