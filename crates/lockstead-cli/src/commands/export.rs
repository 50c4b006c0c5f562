//! `lockstead export`.

use std::io::IsTerminal;

use futures_util::StreamExt;
use indicatif::ProgressBar;

use crate::{arguments::CollectionPath, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/COLLECTION")]
    collection: CollectionPath,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let collection = self.collection.open(&context.store)?;
        collection.require().await?;
        // On a terminal the documents themselves show the progress.
        let spinner = match std::io::stdout().is_terminal() {
            true => ProgressBar::hidden(),
            false => output::progress(None, "{spinner} {human_pos} documents"),
        };
        output::lines(collection.export().await?.inspect(|_| spinner.inc(1))).await
    }
}
