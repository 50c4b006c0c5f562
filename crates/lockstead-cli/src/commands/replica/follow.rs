//! `lockstead replica follow`.

use lockstead::{ErrorKind, json, replica::Follower};

use crate::{context::Context, error::CommandResult, output, supervise::Signals};

#[derive(clap::Args)]
pub struct Args {
    /// The primary's file, the URL of its server, or its archive
    source: String,
    /// Stop once the replica has all that the source had at the start
    #[arg(long)]
    once: bool,
    /// If the store is a primary, has forked or has failed `verify`, keep its contents in a file beside it and start again from the source
    #[arg(long)]
    rejoin: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let follower = super::follower(context, &self.source).await?;
        let follower = if self.rejoin { follower.rejoin() } else { follower };
        let followed = self.follow(context, &follower).await;
        follower.close().await;
        followed
    }

    async fn follow(&self, context: &Context, follower: &Follower) -> CommandResult {
        let journal = context.store.journal()?;
        let mut signals = Signals::listen().await?;
        match signals.interrupt(follower.catch_up()).await? {
            // An outage is waited out, but a source that has never answered is likelier a typo.
            Err(error) if error.kind() == ErrorKind::Unavailable && !self.once => {
                journal.standing().await?.following().ok_or(error)?;
            }
            caught_up => drop(caught_up?),
        }
        if !self.once {
            // Being asked to stop is how following ends.
            signals.interrupt(follower.run()).await.unwrap_or(Ok(()))?;
        }
        let standing = journal.standing().await?;
        let role = standing.role.name();
        let position = standing.position;
        let text = format!("The store is a {role} at position {position}.");
        output::either(context.is_json, json!({ "role": role, "position": position }), text).await
    }
}
