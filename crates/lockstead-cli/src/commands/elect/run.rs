//! `lockstead elect run`.

use std::time::Duration;

use lockstead::{Environment, election::Election};

use super::kubernetes::Kubernetes;
use crate::{
    arguments::Qualified,
    context::Options,
    error::CommandResult,
    supervise::{self, Ending, Job, Signals, supervise},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/NAME")]
    election: Qualified<String>,
    /// The lease: how long a leader that has died goes unreplaced
    #[arg(long, default_value = "45s", value_parser = humantime::parse_duration, value_name = "DURATION")]
    ttl: Duration,
    #[command(flatten)]
    pub kubernetes: Kubernetes,
    #[command(flatten)]
    job: Job,
}

impl Args {
    pub async fn run(self, options: Options) -> CommandResult {
        let seat = self.kubernetes.seat(&self.election, &options.env, self.ttl).await?;
        let outcome = match seat.clone() {
            // The default store is a local file, which would fence nothing across pods.
            Some(seat) if options.store.is_none() => {
                self.lead(&options.env, Election::on(seat)).await
            }
            seat => {
                options
                    .with_store(async |context| {
                        let service = self.election.service(&context.store)?;
                        let name = &self.election.name;
                        self.lead(
                            &context.environment,
                            match seat {
                                Some(seat) => service.election_on(name, seat),
                                None => service.election(name).lease(self.ttl),
                            },
                        )
                        .await
                    })
                    .await
            }
        };
        if let Some(seat) = seat {
            seat.flush().await;
        }
        outcome
    }

    async fn lead(&self, environment: &Environment, election: Election) -> CommandResult {
        let mut signals = Signals::listen().await?;
        loop {
            let leadership = signals.interrupt(election.campaign()).await??;
            match supervise(&self.job, environment, &*leadership, &mut signals).await? {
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
