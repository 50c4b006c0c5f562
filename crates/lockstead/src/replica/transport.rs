//! How a follower reaches its source.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use lockstead_core::{Error, ErrorKind, Result, seam::Backend};
use lockstead_sqlite::SqliteBackend;

use super::{Feed, Journal, Progress, Role, Standing};
use crate::store::Store;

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

    /// The source's standing alone.
    async fn standing(&self) -> Result<Standing> {
        // No journal gets so far.
        Ok(self.fetch(u64::MAX >> 1, Duration::ZERO).await?.standing)
    }

    /// Writes a snapshot of the source to a new file.
    async fn snapshot(&self, to: &Path) -> Result<()>;

    /// Makes the source refuse writes for good, for the replica with this id to take over. Without
    /// this, only a forced promotion is possible.
    async fn demote(&self, _successor: u64) -> Result<Standing> {
        Err(Error::invalid("this transport cannot demote its source"))
    }

    /// Tells the source how its replica stands, so that it can say when the replica stops.
    async fn report(&self, _progress: Progress) -> Result<()> {
        Ok(())
    }

    /// The source's path or URL, without secrets, for `status` and `replica promote`.
    fn source(&self) -> Option<String> {
        None
    }

    /// The source's file, if it is on this machine. A replica is made no more open than that.
    fn file(&self) -> Option<PathBuf> {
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

    async fn report(&self, progress: Progress) -> Result<()> {
        T::report(self, progress).await
    }

    fn source(&self) -> Option<String> {
        T::source(self)
    }

    fn file(&self) -> Option<PathBuf> {
        T::file(self)
    }

    async fn close(&self) {
        T::close(self).await;
    }
}

/// Follows a store that this process has open.
#[derive(Clone, Debug)]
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

    async fn report(&self, progress: Progress) -> Result<()> {
        self.0.report(progress).await
    }

    fn file(&self) -> Option<PathBuf> {
        Some(self.0.path().to_owned())
    }
}

/// Follows a file that other processes write to.
#[derive(Debug)]
pub struct FileTransport {
    path: PathBuf,
    open: tokio::sync::Mutex<Option<SqliteBackend>>,
}

impl FileTransport {
    /// Does no I/O.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = std::path::absolute(path)
            .map_err(|e| Error::invalid(format!("the source's path is not usable: {e}")))?;
        Ok(Self { path, open: tokio::sync::Mutex::default() })
    }

    /// Makes a call to the store that is at the path now.
    async fn call<T>(&self, call: impl AsyncFnOnce(LocalTransport) -> Result<T>) -> Result<T> {
        let mut open = self.open.lock().await;
        if let Some(backend) = open.as_ref()
            && backend.journal().check_open().await.is_err()
        {
            backend.close().await;
            *open = None;
        }
        let backend = match open.as_ref() {
            Some(backend) => backend,
            None => {
                tokio::fs::metadata(&self.path).await.map_err(|error| {
                    Error::unavailable(format!(
                        "cannot reach the source {}: {error}",
                        self.path.display()
                    ))
                })?;
                open.insert(SqliteBackend::open(&self.path).await?)
            }
        };
        let source = LocalTransport(backend.journal().clone());
        drop(open);
        call(source).await.map_err(|error| match error.kind() {
            ErrorKind::Closed => Error::unavailable("the source's file was deleted or replaced"),
            _ => error,
        })
    }
}

#[async_trait::async_trait]
impl Transport for FileTransport {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        self.call(async |source| source.fetch(after, wait).await).await
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.call(async |source| source.snapshot(to).await).await
    }

    async fn demote(&self, successor: u64) -> Result<Standing> {
        self.call(async |source| source.demote(successor).await).await
    }

    async fn report(&self, progress: Progress) -> Result<()> {
        self.call(async |source| source.report(progress).await).await
    }

    fn file(&self) -> Option<PathBuf> {
        Some(self.path.clone())
    }

    fn source(&self) -> Option<String> {
        Some(self.path.display().to_string())
    }

    async fn close(&self) {
        if let Some(backend) = self.open.lock().await.take() {
            backend.close().await;
        }
    }
}
