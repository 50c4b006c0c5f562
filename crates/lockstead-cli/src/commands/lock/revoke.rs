//! `lockstead lock break`.

use lockstead::lock::Participant;

use super::list::describe;
use crate::{arguments::Qualified, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    /// As `lock list` shows it
    #[arg(value_name = "SERVICE/NAME")]
    lock: Qualified<String>,
    /// Depose only the holder with this token [default: every holder]
    #[arg(long)]
    token: Option<u64>,
    /// The kind that `lock list` shows after the name
    #[arg(long, default_value = "named", value_parser = ["named", "document", "election", "seat"])]
    kind: String,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let service = self.lock.service(&context.store)?;
        let revoked = service.revoke_lock(&self.kind, &self.lock.name, self.token).await?;
        let line = |Participant { token, pid, host, .. }: &Participant| {
            format!(
                "Revoked token {} of process {pid} on {}.\n",
                token.unwrap_or_default(),
                output::printable(host)
            )
        };
        let next = if revoked.iter().all(|holder| holder.min_hold_left.is_some()) {
            "Its minimum hold has ended."
        } else {
            "Its fenced writes are refused. The lock passes on when it has stopped, or else after its lease."
        };
        let text = revoked.iter().map(line).collect::<String>() + next;
        output::either(context.is_json, revoked.iter().map(describe).collect::<Vec<_>>(), text)
            .await
    }
}
