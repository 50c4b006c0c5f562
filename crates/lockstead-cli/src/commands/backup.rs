//! `lockstead backup`.

use std::path::PathBuf;

use lockstead::json;

use crate::{context::Context, failure::Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// A new file, or an earlier backup to replace
    file: PathBuf,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let position = context.store.backup(&self.file).await?.position;
        let text = format!("Backed up to {}, at position {position}.", self.file.display());
        output::either(context.is_json, json!({ "position": position }), text).await
    }
}
