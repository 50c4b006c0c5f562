//! `lockstead restore`.

use std::path::PathBuf;

use lockstead::json;

use crate::{context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    /// What `backup` wrote
    file: PathBuf,
    /// Overwrite a store that holds data
    #[arg(long)]
    replace: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let position =
            context.store.restore(&self.file, super::on_existing(self.replace)).await?.position;
        let text = format!(
            "Restored {}. The store is a primary at position {position}, and no lock is held.",
            self.file.display()
        );
        output::either(context.is_json, json!({ "position": position }), text).await
    }
}
