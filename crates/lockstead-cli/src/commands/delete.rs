//! `lockstead delete`.

use lockstead::{json, lock::Fence};

use crate::{arguments::DocumentPath, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentPath,
    /// Delete only if this lock is still held; `lock run` sets $LOCKSTEAD_FENCE
    #[arg(long)]
    fence: Option<Fence>,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let collection = self.document.collection.open(&context.store)?;
        collection.require().await?;
        let key = self.document.resolve(&collection).await?;
        if !self
            .fence
            .iter()
            .fold(collection, |collection, fence| collection.fenced(fence))
            .delete(&key)
            .await?
        {
            return Err(self.document.not_found().into());
        }
        output::either(
            context.is_json,
            json!({ "deleted": key.value() }),
            format!("Deleted {key} from {}.", self.document.collection),
        )
        .await
    }
}
