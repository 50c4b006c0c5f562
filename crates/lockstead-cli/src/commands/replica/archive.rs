//! `lockstead replica archive`.

use std::time::Duration;

use lockstead::{
    Error, ErrorKind, Result, Store, json,
    replica::{Archive, Archiver},
};

use crate::{context::Context, error::CommandResult, output, supervise::Signals};

#[derive(clap::Args)]
#[command(
    after_help = "Credentials come from the variables that start with AWS_, GOOGLE_ or AZURE_. Another \
    server than Amazon's is named in AWS_ENDPOINT_URL."
)]
pub struct Args {
    /// A folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX
    destination: String,
    /// Stop once the archive has all that the store had at the start
    #[arg(long)]
    once: bool,
    /// Take a snapshot even if none is due
    #[arg(long, requires = "once")]
    snapshot: bool,
    /// How far back a restore can go [default: as before, and 7d for a new archive]
    #[arg(long, value_parser = parse_keep, value_name = "DURATION")]
    keep: Option<Duration>,
}

pub fn parse_keep(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(100 * 365 * 24 * 3600);
    let keep = humantime::parse_duration(text).ok().filter(|keep| allowed.contains(keep));
    keep.ok_or("write a duration from 1s to 99y, such as 36h or 7d")
}

pub async fn archiver(
    store: &Store,
    destination: &str,
    keep: Option<Duration>,
) -> Result<Archiver> {
    let archiver = Archiver::new(store, &Archive::open(destination).await?)?;
    Ok(keep.into_iter().fold(archiver, Archiver::keep))
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let archiver = archiver(&context.store, &self.destination, self.keep).await?;
        let journal = context.store.journal()?;
        if journal.standing().await?.position == 0 {
            let fault = format!("there is no store at {}", journal.path().display());
            if self.once {
                return Err(Error::new(ErrorKind::NotFound, fault).into());
            }
            tracing::warn!("{fault} yet");
        }

        let mut signals = Signals::to_stop().await?;
        let position = if self.snapshot {
            signals.interrupt(archiver.snapshot()).await??
        } else if self.once {
            signals.interrupt(archiver.catch_up()).await??
        } else {
            // An outage is waited out, but a destination that has never answered is likelier a typo.
            if !archiver.is_known().await? {
                signals.interrupt(archiver.check()).await??;
            }
            archiver.run(signals.stop()).await?
        };
        let text = format!("The archive is at position {position}.");
        output::either(context.is_json, json!({ "position": position }), text).await
    }
}
