//! From a SOURCE argument to a transport.

use std::sync::Arc;

use lockstead::{
    Error, Result,
    replica::{FileTransport, Follower, Transport},
};

use lockstead_server::HttpTransport;

use crate::{
    commands::serve::{OPERATOR_TOKEN, read},
    context::Context,
};

pub async fn follower(context: &Context, source: &str) -> Result<Follower> {
    let transport: Arc<dyn Transport> = match source.split_once("://") {
        Some(("file", _)) | None => {
            let path = source.strip_prefix("file:").unwrap_or(source);
            let resolved = tokio::fs::canonicalize(path).await.ok();
            let own = tokio::fs::canonicalize(context.store.journal()?.path()).await.ok();
            if own.is_some() && own == resolved {
                return Err(Error::invalid(
                    "the source is the store itself; --store names the replica",
                ));
            }
            Arc::new(FileTransport::new(resolved.unwrap_or(path.into()))?)
        }
        Some(("http" | "https", _)) => {
            let unset = |_| {
                Error::invalid(format!(
                    "set {OPERATOR_TOKEN} to the token of the source's operator"
                ))
            };
            let token = std::env::var(OPERATOR_TOKEN).map_err(unset)?;
            let authorities = match std::env::var_os("LOCKSTEAD_CA_FILE") {
                Some(path) => Some(read(path.as_ref()).await?),
                None => None,
            };
            Arc::new(HttpTransport::new(source, &token, authorities.as_deref())?)
        }
        Some(_) => return Err(Error::invalid("a source is a store's file, or a server's URL")),
    };
    Follower::new(&context.store, transport)
}
