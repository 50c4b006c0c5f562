//! `lockstead elect who`.

use lockstead::{Error, ErrorKind, election::Leader, json};

use crate::{arguments::Qualified, context::Context, failure::Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/NAME")]
    election: Qualified<String>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let leader =
            self.election.service(&context.store)?.election(&self.election.name).leader().await?;
        let nobody = || {
            Error::new(
                ErrorKind::NotFound,
                format!("{:?} has no leader", self.election.to_string()),
            )
        };
        let Leader { identity, term } = leader.ok_or_else(nobody)?;
        output::either(
            context.is_json,
            json!({ "identity": identity, "term": term.to_string() }),
            output::printable(&identity),
        )
        .await
    }
}
