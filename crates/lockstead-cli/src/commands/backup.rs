//! `lockstead backup`.

use std::path::PathBuf;

use lockstead::json;

use crate::{arguments::SourceHealth, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    /// A new file, or an earlier backup to replace
    file: PathBuf,
    #[command(flatten)]
    health: SourceHealth,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        self.health.check(&context.store).await?;
        let position = context.store.journal()?.backup(&self.file).await?.position;
        let text = format!("Backed up to {}, at position {position}.", self.file.display());
        output::either(context.is_json, json!({ "position": position }), text).await
    }
}
