//! `lockstead replica verify`.

use crate::{
    context::Context,
    error::{CommandError, CommandResult},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The primary's file, the URL of its server, or its archive
    source: String,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let follower = super::follower(context, &self.source).await?;
        let found = follower.verify().await;
        follower.close().await;
        let found = found?;
        let position = found.position;
        let documents = output::counted(found.documents, "document");
        if found.different == 0 {
            let text =
                format!("The replica matches its source at position {position}: {documents}.");
            return output::either(context.is_json, found, text).await;
        }
        let lines: Vec<_> =
            found.differences.iter().map(|one| output::printable(&one.to_string())).collect();
        output::either(context.is_json, &found, lines.join("\n")).await?;
        Err(CommandError::new(format!(
            "{} at position {position}; `replica follow --rejoin` starts again from a snapshot",
            output::counted(found.different, "difference")
        )))
    }
}
