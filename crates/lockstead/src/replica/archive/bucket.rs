//! Reading and writing an archive's objects, in a folder or in object storage alike.

use std::{fs, os::unix::fs::DirBuilderExt, path::PathBuf, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use lockstead_core::{Error, Result};
use lockstead_sqlite::journal::file_error;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload, path::Path};

use super::{
    failure,
    object::{self, Checked, Damage, EXTENSION, LOG, SNAPSHOTS},
    snapshot::blocking,
};

/// A file that was begun this long ago will not be finished.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// An object's bytes as they are stored.
pub(super) type Sealed = Vec<u8>;

#[derive(Clone)]
pub(super) struct Bucket {
    objects: Arc<dyn ObjectStore>,
    name: Arc<str>,
    folder: Option<PathBuf>,
}

impl Bucket {
    pub(super) fn new(
        objects: Arc<dyn ObjectStore>,
        name: String,
        folder: Option<PathBuf>,
    ) -> Self {
        Self { objects, name: name.into(), folder }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    fn failed(&self, error: object_store::Error) -> Error {
        failure::describe(&self.name, &error)
    }

    fn if_found<T>(&self, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            other => other.map(Some).map_err(|error| self.failed(error)),
        }
    }

    pub(super) async fn has(&self, name: &str) -> Result<bool> {
        Ok(self.if_found(self.objects.head(&name.into()).await)?.is_some())
    }

    /// An object, if it is there and takes at most `max_bytes`.
    pub(super) async fn fetch(&self, name: &str, max_bytes: u64) -> Result<Option<Sealed>> {
        match self.if_found(self.objects.get(&name.into()).await)? {
            Some(found) if found.meta.size <= max_bytes => {
                Ok(self.if_found(found.bytes().await)?.map(Into::into))
            }
            _ => Ok(None),
        }
    }

    /// Reads an object and checks it. `fetched` is its bytes, if the caller has them already.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        name: String,
        fetched: Option<Sealed>,
        decode: impl FnOnce(Vec<u8>) -> Checked<T> + Send + 'static,
    ) -> Result<Checked<T>> {
        let sealed = if fetched.is_some() { fetched } else { self.fetch(&name, u64::MAX).await? };
        let Some(sealed) = sealed else { return Ok(Err(Damage::new(&name, "is missing"))) };
        blocking(move || Ok(object::unseal(&name, &sealed)?.and_then(decode))).await
    }

    /// Writes an object, whatever is there.
    pub(super) async fn put(&self, name: &str, sealed: Sealed) -> Result<()> {
        self.make_folders().await?;
        let put = self.objects.put(&name.into(), sealed.into()).await;
        put.map(drop).map_err(|error| self.failed(error))
    }

    /// Writes an object only if none has its name, and says whether it did.
    pub(super) async fn create(&self, name: &str, sealed: PutPayload) -> Result<bool> {
        self.make_folders().await?;
        match self.objects.put_opts(&name.into(), sealed, PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(self.failed(error)),
        }
    }

    /// The names under a prefix that sort after `after`, in any order.
    pub(super) fn names(
        &self,
        prefix: &str,
        after: Option<&str>,
    ) -> impl Stream<Item = Result<String>> + use<'_> {
        let prefix = Path::from(prefix);
        let listing = match after {
            Some(after) => self.objects.list_with_offset(Some(&prefix), &after.into()),
            None => self.objects.list(Some(&prefix)),
        };
        listing
            .map(|found| found.map(|own| own.location.into()).map_err(|error| self.failed(error)))
    }

    /// Deletes the objects under a prefix that `is_garbage` picks.
    pub(super) async fn delete(
        &self,
        prefix: &str,
        is_garbage: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let garbage =
            self.names(prefix, None).try_filter(|name| std::future::ready(is_garbage(name)));
        let mut batches = std::pin::pin!(garbage.try_chunks(1000));
        while let Some(names) = batches.try_next().await.map_err(|failed| failed.1)? {
            let paths = stream::iter(names).map(|name| Ok(Path::from(name))).boxed();
            let mut deleted = self.objects.delete_stream(paths);
            while let Some(outcome) = deleted.next().await {
                self.if_found(outcome)?;
            }
        }
        Ok(())
    }

    /// `object_store` would make folders that every user can read, and would make their parents too.
    async fn make_folders(&self) -> Result<()> {
        let Some(root) = self.folder.clone() else { return Ok(()) };
        blocking(move || {
            for folder in [root.clone(), root.join(LOG), root.join(SNAPSHOTS)] {
                match fs::DirBuilder::new().mode(0o700).create(&folder) {
                    Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                    made => made
                        .and_then(|()| fs::File::open(folder.join(".."))?.sync_all())
                        .map_err(|error| file_error(&folder, error))?,
                }
            }
            Ok(())
        })
        .await
    }

    /// Removes the half-written files that kills have left in a folder, which no listing shows.
    pub(super) async fn sweep(&self) {
        let Some(root) = self.folder.clone() else { return };
        let sweep = move || {
            let folders = [root.join(LOG), root.join(SNAPSHOTS), root];
            for file in
                folders.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten()
            {
                let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
                let is_unfinished =
                    file.file_name().to_string_lossy().contains(&format!("{EXTENSION}#"));
                if is_unfinished && age() >= Some(ABANDONED_AFTER) {
                    let _ = fs::remove_file(file.path());
                }
            }
            Ok(())
        };
        let _ = blocking(sweep).await;
    }
}
