//! `lockstead elect run`.

use std::{ffi::OsString, time::Duration};

use crate::{
    arguments::Qualified,
    context::Context,
    failure::Outcome,
    supervise::{self, Ending, Signals, supervise},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/NAME")]
    election: Qualified<String>,
    /// The lease: how long a leader that has died goes unreplaced
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    ttl: Duration,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let election =
            self.election.service(&context.store)?.election(&self.election.name).lease(self.ttl);
        let mut signals = Signals::listen()?;
        loop {
            let leadership = signals.interrupt(election.campaign()).await??;
            match supervise(&self.command, &*leadership, &mut signals).await? {
                Ending::Exited(outcome) => {
                    if let Err(error) = leadership.resign().await {
                        tracing::warn!("{error}");
                    }
                    return outcome;
                }
                Ending::Lost { stop_signal: Some(signal) } => {
                    return Err(supervise::killed_by(signal));
                }
                Ending::Lost { stop_signal: None } => {
                    tracing::warn!("no longer the leader; stopped the command, and standing again")
                }
            }
        }
    }
}
