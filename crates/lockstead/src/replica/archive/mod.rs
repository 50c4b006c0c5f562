//! An archive: a store's snapshots and journal, in a folder or in object storage.
//!
//! Its log is a run of numbered records, each of which is written once and only if its number is
//! free. That alone orders all writers. A record holds either commits or a new catalog, and the
//! catalog lists the timelines and the snapshots. `docs/formats.md` has the bytes.

mod admit;
mod archiver;
mod audit;
mod bucket;
mod catalog;
mod failure;
mod location;
mod object;
mod plan;
mod read;
mod record;
mod snapshot;
mod transport;
mod view;
mod writer;

use std::sync::Arc;

use futures_util::TryStreamExt;
use lockstead_core::{Error, Result};
pub use object_store;
use object_store::ObjectStore;

pub use self::{archiver::Archiver, read::ArchivedCommit};
use self::{
    bucket::Bucket,
    object::{SNAPSHOTS, SnapshotId},
    transport::Cursor,
    view::Search,
};

/// Where an [`Archiver`] sends a store's history. [`Store::restore_archive`](crate::Store::restore_archive)
/// restores any moment of it, and a [`Follower`](super::Follower) can follow it. Clones are cheap.
#[derive(Clone)]
pub struct Archive {
    bucket: Bucket,
    cursor: Arc<tokio::sync::Mutex<Cursor>>,
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Archive").field(&self.name()).finish()
    }
}

impl Archive {
    /// Opens a folder, `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or `az://CONTAINER/PREFIX`. It
    /// creates nothing, and sends no request. Credentials come from the variables that start with
    /// `AWS_`, `GOOGLE_` or `AZURE_`.
    pub async fn open(location: &str) -> Result<Self> {
        let location = location.to_owned();
        let bucket = snapshot::blocking(move || location::open(&location)).await?;
        Ok(Self { bucket, cursor: Arc::default() })
    }

    /// An archive in an object store that you have set up. Its `name` is for messages and `status`.
    pub fn on(objects: Arc<dyn ObjectStore>, name: impl Into<String>) -> Self {
        Self { bucket: Bucket::new(objects, name.into(), None), cursor: Arc::default() }
    }

    /// Whether this is the URL of an archive, as opposed to a path or another URL.
    pub fn is_url(location: &str) -> bool {
        location::is_url(location)
    }

    /// Its absolute path or its URL.
    pub fn name(&self) -> &str {
        self.bucket.name()
    }

    /// Whether nothing has been archived yet. A damaged archive never counts as empty.
    pub async fn is_empty(&self) -> Result<bool> {
        if self.bucket.find_end(Search::Thorough).await?.is_some() {
            return Ok(false);
        }
        // Only a first snapshot is sent before there is a log.
        let has_had_log = |name: String| async move {
            SnapshotId::of_part(&name).is_some_and(|id| id.catalog > 0)
        };
        if self.bucket.names(SNAPSHOTS, None).try_any(has_had_log).await? {
            return Err(Error::incompatible(format!(
                "{} has snapshots, but its log is missing",
                self.name()
            )));
        }
        Ok(true)
    }
}
