//! From a SOURCE argument to the store, the server or the archive that it names.

use std::{path::Path, sync::Arc};

use lockstead::{
    Error, Result,
    replica::{Archive, FileTransport, Transport},
};
use lockstead_server::HttpTransport;

use crate::commands::{OPERATOR_TOKEN, read_file};

pub enum Source {
    Archive(Archive),
    /// A store's file, or its server.
    Store(Arc<dyn Transport>),
}

pub fn is_server_url(text: &str) -> bool {
    matches!(text.trim().split_once("://"), Some(("http" | "https", _)))
}

/// The path that the text names, unless it is the URL of something else.
pub fn as_path(text: &str) -> Option<&Path> {
    match text.split_once("://") {
        Some(("file", path)) => Some(path.as_ref()),
        Some(_) => None,
        None => Some(text.strip_prefix("file:").unwrap_or(text).as_ref()),
    }
}

impl Source {
    pub async fn open(text: &str) -> Result<Self> {
        match as_path(text) {
            Some(path) if !tokio::fs::metadata(path).await.is_ok_and(|found| found.is_dir()) => {
                let resolved = tokio::fs::canonicalize(path).await.unwrap_or(path.to_owned());
                Ok(Self::Store(Arc::new(FileTransport::new(resolved)?)))
            }
            Some(_) => Archive::open(text).await.map(Self::Archive),
            None if Archive::is_url(text) => Archive::open(text).await.map(Self::Archive),
            None if is_server_url(text) => Ok(Self::Store(Arc::new(server(text.trim()).await?))),
            None => Err(Error::invalid(
                "a source is a store's file, a server's URL, or an archive's folder or s3://, gs:// or az:// URL",
            )),
        }
    }

    pub fn into_transport(self) -> Arc<dyn Transport> {
        match self {
            Self::Archive(archive) => Arc::new(archive),
            Self::Store(transport) => transport,
        }
    }
}

async fn server(url: &str) -> Result<HttpTransport> {
    let unset =
        |_| Error::invalid(format!("set {OPERATOR_TOKEN} to the token of the source's operator"));
    let token = std::env::var(OPERATOR_TOKEN).map_err(unset)?;
    let authorities = match std::env::var_os("LOCKSTEAD_CA_FILE") {
        Some(path) => Some(read_file(path.as_ref()).await?),
        None => None,
    };
    HttpTransport::new(url, &token, authorities.as_deref())
}
