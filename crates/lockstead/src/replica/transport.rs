//! How a follower reaches its source.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use lockstead_core::{Error, ErrorKind, Result, seam::Backend};
use lockstead_sqlite::SqliteBackend;

use super::{Feed, Journal, Role, Standing};
use crate::Store;

/// Carries a source's journal to a follower. [`LocalTransport`] is the source's side of any other:
/// call it there, and send what it returns with [`Feed::encode`].
///
/// A transport may lose, repeat and reorder entries, and should end every call. The follower tries
/// again after a [transient](Error::is_transient) error.
#[async_trait::async_trait]
pub trait Transport: Send + Sync {
    /// The source's standing and its first entries after a position. If it has none yet, this may
    /// wait up to `wait` for some.
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed>;

    /// Writes a snapshot of the source to a new file.
    async fn snapshot(&self, to: &Path) -> Result<()>;

    /// Makes the source refuse writes for good, for the replica with this id to take over. Without
    /// this, only a forced promotion is possible.
    async fn demote(&self, _successor: u64) -> Result<Standing> {
        Err(Error::invalid("this transport cannot demote its source"))
    }

    /// The source's path or URL, without secrets, for `status` and `replica promote`.
    fn source(&self) -> Option<String> {
        None
    }

    /// Lets go of whatever it has open.
    async fn close(&self) {}
}

#[async_trait::async_trait]
impl<T: Transport + ?Sized> Transport for Arc<T> {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        T::fetch(self, after, wait).await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        T::snapshot(self, to).await
    }

    async fn demote(&self, successor: u64) -> Result<Standing> {
        T::demote(self, successor).await
    }

    fn source(&self) -> Option<String> {
        T::source(self)
    }

    async fn close(&self) {
        T::close(self).await;
    }
}

/// Follows a store that this process has open.
#[derive(Clone)]
pub struct LocalTransport(Journal);

impl LocalTransport {
    /// Fails unless the store is embedded.
    pub fn new(source: &Store) -> Result<Self> {
        source.journal().map(Self)
    }
}

#[async_trait::async_trait]
impl Transport for LocalTransport {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        self.0.feed(after, wait).await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.0.snapshot(to).await
    }

    async fn demote(&self, successor: u64) -> Result<Standing> {
        let demoted = Role::Demoted { successor };
        let change = self.0.change_role(move |standing| {
            let fault = match &standing.role {
                role if *role == demoted || *role == Role::Primary => return Ok(demoted),
                Role::Demoted { .. } => "has already made way for another replica; follow that one",
                _ => "is not the primary; follow the primary first",
            };
            Err(Error::new(ErrorKind::Conflict, format!("the source {fault}")))
        });
        let standing = change.await?;
        // The file may be moved next, and without its log it must not be a primary again.
        self.0.fold_log().await;
        Ok(standing)
    }
}

/// Follows a file that other processes write to.
pub struct FileTransport {
    path: PathBuf,
    /// The file as it was last opened, with its device and inode.
    open: tokio::sync::Mutex<Option<((u64, u64), SqliteBackend)>>,
}

impl FileTransport {
    /// Does no I/O.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = std::path::absolute(path)
            .map_err(|e| Error::invalid(format!("the source's path is not usable: {e}")))?;
        Ok(Self { path, open: tokio::sync::Mutex::default() })
    }

    /// An open connection would go on reading a file that has been deleted or replaced.
    async fn current(&self) -> Result<LocalTransport> {
        let mut open = self.open.lock().await;
        let found = tokio::fs::metadata(&self.path).await.map_err(|error| {
            // Holding on to a deleted file's log would keep a new store from taking its place.
            *open = None;
            Error::unavailable(format!("cannot reach the source {}: {error}", self.path.display()))
        })?;
        let identity = (found.dev(), found.ino());
        let (_, backend) = match open.take().filter(|(opened, _)| *opened == identity) {
            Some(same) => open.insert(same),
            None => open.insert((identity, SqliteBackend::open(&self.path).await?)),
        };
        Ok(LocalTransport(backend.journal().clone()))
    }
}

#[async_trait::async_trait]
impl Transport for FileTransport {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        self.current().await?.fetch(after, wait).await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.current().await?.snapshot(to).await
    }

    async fn demote(&self, successor: u64) -> Result<Standing> {
        self.current().await?.demote(successor).await
    }

    fn source(&self) -> Option<String> {
        Some(self.path.display().to_string())
    }

    async fn close(&self) {
        if let Some((_, backend)) = self.open.lock().await.take() {
            backend.close().await;
        }
    }
}
