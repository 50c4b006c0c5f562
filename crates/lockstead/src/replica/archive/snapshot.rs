//! Sending a snapshot to an archive in parts, and fetching one.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Error, Result};
use lockstead_sqlite::journal::{WorkingCopy, file_error};

use super::{
    bucket::Bucket,
    catalog::Snapshot,
    object::{self, SnapshotId},
    record::Tip,
};
use crate::{
    context::random_id,
    replica::{Journal, Standing},
};

/// How much of the store's file one part holds.
const PART_BYTES: u64 = 4 << 20;
const PARTS_AT_ONCE: usize = 4;

/// Runs work that would hold up the runtime, such as compressing.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::internal(error.to_string()))?
}

/// A snapshot whose parts are in the archive. It counts once a catalog lists it.
pub(super) struct Uploaded {
    pub id: SnapshotId,
    pub standing: Standing,
    pub time: Option<SystemTime>,
    size: u64,
}

impl Uploaded {
    /// Its entry in the catalog. `tip` is a record of its timeline that has no commit beyond it.
    pub(super) fn listed(&self, timeline: u32, tip: &Tip, taken: SystemTime) -> Snapshot {
        Snapshot {
            id: self.id,
            parts: self.size.div_ceil(PART_BYTES),
            size: self.size,
            timeline,
            sequence: tip.sequence,
            log_bytes: tip.bytes,
            position: self.standing.position,
            time: self.time,
            taken,
        }
    }
}

impl Bucket {
    /// Takes a snapshot of a store and sends it. `catalog` is the number of the catalog in force.
    pub(super) async fn upload(&self, journal: &Journal, catalog: u64) -> Result<Uploaded> {
        let upload = journal.staged(|folder| async move {
            let path = folder.join("snapshot.db");
            let copy = journal.bare_snapshot(path.clone()).await?;
            let standing = copy.standing().await?;
            let time = copy.time().await?;
            drop(copy);

            let id = SnapshotId { catalog, random: random_id() };
            let failed = |error| file_error(&path, error);
            let file = tokio::fs::File::open(&path).await.map_err(failed)?;
            let size = file.metadata().await.map_err(failed)?.len();
            let file = Arc::new(file.into_std().await);
            let parts = stream::iter(0..size.div_ceil(PART_BYTES)).map(Ok);
            let send = |part| {
                self.upload_part(
                    Arc::clone(&file),
                    &path,
                    id.part_name(part),
                    part * PART_BYTES,
                    size,
                )
            };
            parts.try_for_each_concurrent(PARTS_AT_ONCE, send).await?;
            Ok(Uploaded { id, standing, time, size })
        });
        upload.await
    }

    async fn upload_part(
        &self,
        file: Arc<File>,
        path: &Path,
        name: String,
        start: u64,
        size: u64,
    ) -> Result<()> {
        let path = path.to_owned();
        let seal = move || {
            let mut content = vec![0; PART_BYTES.min(size - start) as usize];
            file.read_exact_at(&mut content, start).map_err(|error| file_error(&path, error))?;
            object::seal(&name, &content).map(|sealed| (name, sealed))
        };
        let (name, sealed) = blocking(seal).await?;
        self.put(&name, sealed).await
    }

    /// Fetches a snapshot into a new file.
    pub(super) async fn download(&self, snapshot: &Snapshot, path: PathBuf) -> Result<WorkingCopy> {
        let created = tokio::fs::File::create_new(&path).await;
        let file = Arc::new(created.map_err(|error| file_error(&path, error))?.into_std().await);
        let fetch = |part| {
            let file = Arc::clone(&file);
            let path = path.clone();
            async move {
                let content = self.read(snapshot.id.part_name(part), None, Ok).await??;
                let write = move || {
                    let written = file.write_all_at(&content, part * PART_BYTES);
                    written.map_err(|error| file_error(&path, error))
                };
                blocking(write).await
            }
        };
        stream::iter(0..snapshot.parts)
            .map(Ok)
            .try_for_each_concurrent(PARTS_AT_ONCE, fetch)
            .await?;
        // Closed first, since closing any descriptor of a file drops SQLite's locks on it.
        drop(file);
        WorkingCopy::open(path).await
    }
}
