//! `lockstead put`.

use lockstead::{Error, Key, Value, json, lock::Fence};

use crate::{arguments::DocumentPath, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentPath,
    /// The document: a JSON object
    #[arg(value_name = "JSON")]
    body: String,
    /// Write only if this lock is still held; `lock run` sets $LOCKSTEAD_FENCE
    #[arg(long)]
    fence: Option<Fence>,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let body: Value = serde_json::from_str(&self.body)
            .map_err(|e| Error::invalid(format!("the document is not valid JSON: {e}")))?;
        let collection = self.document.collection.open(&context.store)?;
        // What `get` printed names its key exactly, even where the text alone would be ambiguous.
        let own = body.get("_id").and_then(|id| Key::new(id.clone()).ok());
        let key = match own.filter(|own| self.document.keys().contains(own)) {
            Some(key) => key,
            None => self.document.resolve(&collection).await?,
        };
        self.fence
            .iter()
            .fold(collection, |collection, fence| collection.fenced(fence))
            .upsert(&key, body)
            .await?;
        output::either(
            context.is_json,
            json!({ "stored": key.value() }),
            format!("Stored {key} in {}.", self.document.collection),
        )
        .await
    }
}
