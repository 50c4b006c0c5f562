//! `lockstead replica`.

pub(super) mod archive;
mod follow;
mod promote;
mod verify;

use lockstead::{
    Error, ErrorKind, Result, json,
    replica::{Archive, Follower},
};

use crate::{
    context::Context,
    error::CommandResult,
    output,
    source::{Source, as_path},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the store a read-only replica of SOURCE, and keep it up to date
    Follow(follow::Args),
    /// Compare the store's contents with SOURCE's, and name what differs
    Verify(verify::Args),
    /// Demote the source, take over all that it has, and become the primary
    Promote(promote::Args),
    /// Send snapshots and the journal to a folder or to object storage, for `restore`
    Archive(archive::Args),
    /// Stop expecting a replica or an archive of the store to keep up. Its data stays
    Forget {
        /// As `status` shows it
        name: String,
    },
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
            Self::Archive(args) => args.run(context).await,
            Self::Forget { name } => forget(context, &name).await,
            Self::Retain { mebibytes } => {
                context.store.journal()?.retain(u64::from(mebibytes) << 20).await?;
                let text = format!("The journal keeps its newest {mebibytes} MiB.");
                output::either(context.is_json, json!({ "retained_mib": mebibytes }), text).await
            }
        }
    }
}

async fn forget(context: &Context, name: &str) -> CommandResult {
    let journal = context.store.journal()?;
    // An archive's folder is known by its absolute path.
    let in_full = Archive::open(name).await.map(|archive| archive.name().to_owned());
    if !journal.forget(name).await? && !journal.forget(in_full.as_deref().unwrap_or(name)).await? {
        let known = journal.downstreams().await?;
        let names: Vec<_> =
            known.iter().map(|known| format!("{:?}", known.progress.name)).collect();
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let fault = format!("the store has no replica or archive {name:?}; it has {known}");
        return Err(Error::new(ErrorKind::NotFound, fault).into());
    }
    let text = format!("Forgot {name}. If it is still running, it will report again.");
    output::either(context.is_json, json!({ "forgotten": name }), text).await
}

async fn follower(context: &Context, source: &str) -> Result<Follower> {
    let own = tokio::fs::canonicalize(context.store.journal()?.path()).await.ok();
    if let Some((path, own)) = as_path(source).zip(own)
        && tokio::fs::canonicalize(path).await.is_ok_and(|path| path == own)
    {
        return Err(Error::invalid("the source is the store itself; --store names the replica"));
    }
    Follower::new(&context.store, Source::open(source).await?.into_transport())
}
