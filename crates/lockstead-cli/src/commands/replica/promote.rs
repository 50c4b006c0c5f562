//! `lockstead replica promote`.

use lockstead::{Error, json};

use crate::{
    context::Context,
    error::{CommandError, CommandResult},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// Go ahead even if the source cannot be demoted, and lose what has not arrived from it
    #[arg(long)]
    force: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let store = &context.store;
        // Refuses a store that cannot be promoted either way.
        store.promotion_risk().await?;
        let standing = store.journal()?.standing().await?;
        let orderly = async {
            let source = standing.following().and_then(|following| following.source.as_ref());
            let source = source.ok_or_else(|| Error::invalid("this store follows no source"))?;
            let follower = super::follower(context, source).await?;
            let promotion = follower.promote().await;
            follower.close().await;
            promotion
        };
        let promotion = match orderly.await {
            Ok(promotion) => promotion,
            Err(error) if self.force => {
                tracing::warn!("{error}");
                store.force_promotion().await?
            }
            Err(error) => {
                let risk = store.promotion_risk().await?;
                return Err(CommandError::new(format!("{error}. With --force, {risk}")));
            }
        };
        let after = promotion.after;
        let risk = promotion.risk;
        let text = match &risk {
            None => format!(
                "Promoted after position {after}. The old primary is demoted, and nothing was lost."
            ),
            Some(risk) => format!("Promoted by force: {risk}."),
        };
        output::either(context.is_json, json!({ "after": after, "risk": risk }), text).await
    }
}
