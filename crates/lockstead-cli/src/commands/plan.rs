//! `lockstead plan`.

use lockstead::{Service, ServiceName, schema::State};

use crate::{
    context::Context,
    error::{CommandError, CommandResult},
    output,
    plan_lines::{Line, diff},
};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every service of the manifest]
    #[arg(value_name = "SERVICE")]
    services: Vec<ServiceName>,
    /// Exit 1 if it shows anything
    #[arg(long)]
    check: bool,
    /// Also show what `apply --prune` would remove
    #[arg(long)]
    prune: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let services = context.declared(&self.services)?;
        context.store.check_services(&services).await?;
        let mut lines = Line::all(&services, Service::plan).await?;
        lines.iter().for_each(Line::warn);
        lines.retain(|line| {
            line.item.is_pending() || self.prune && line.item.state == State::Undeclared
        });
        let changes = output::counted(lines.len() as u64, "change");
        let flag = if self.prune { " --prune" } else { "" };
        let text = match lines.is_empty() {
            true => "Nothing to do: the store has all that the manifest declares.".to_owned(),
            false => format!("{}\n{changes} for `lockstead apply{flag}`.", diff(&lines)),
        };
        output::either(context.is_json, &lines, text).await?;
        if self.check && !lines.is_empty() { Err(CommandError::silent(1)) } else { Ok(()) }
    }
}
