//! `lockstead elect who`.

use lockstead::{
    Error, ErrorKind,
    election::{Election, Leader, kubernetes::DEFAULT_LEASE},
    json,
};

use super::kubernetes::Kubernetes;
use crate::{arguments::Qualified, context::Options, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/NAME")]
    election: Qualified<String>,
    #[command(flatten)]
    pub kubernetes: Kubernetes,
}

impl Args {
    pub async fn run(self, options: Options) -> CommandResult {
        if let Some(seat) =
            self.kubernetes.seat(&self.election, &options.env, DEFAULT_LEASE).await?
        {
            return self.show(Election::on(seat), options.json).await;
        }
        options
            .with_store(async |context| {
                let election = self.election.service(&context.store)?.election(&self.election.name);
                self.show(election, context.is_json).await
            })
            .await
    }

    async fn show(&self, election: Election, is_json: bool) -> CommandResult {
        let leader = election.leader().await?;
        let nobody = || {
            Error::new(
                ErrorKind::NotFound,
                format!("{:?} has no leader", self.election.to_string()),
            )
        };
        let Leader { identity, term } = leader.ok_or_else(nobody)?;
        output::either(
            is_json,
            json!({ "identity": identity, "term": term.to_string() }),
            output::printable(&identity),
        )
        .await
    }
}
