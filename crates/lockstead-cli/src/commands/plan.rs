//! `lockstead plan`.

use lockstead::{Service, schema::State};

use crate::{
    context::Context,
    error::CommandResult,
    output,
    plan_lines::{Line, diff},
};

#[derive(clap::Args)]
pub struct Args {
    /// Also show what `apply --prune` would remove
    #[arg(long)]
    prune: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        context.store.check().await?;
        let mut lines = Line::all(&context.store.declared_services()?, Service::plan).await?;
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
        output::either(context.is_json, &lines, text).await
    }
}
