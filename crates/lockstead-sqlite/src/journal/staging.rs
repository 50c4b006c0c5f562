//! Folders for files that are not complete yet, beside the place that they are meant for.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use lockstead_core::{Error, ErrorKind, Result};
use tempfile::TempDir;

const PREFIX: &str = ".lockstead-staging-";
const IN_USE: &str = "in-use";

/// A private folder that goes when this is dropped. One that a killed process has left goes when
/// the next is made.
pub struct Staging {
    folder: TempDir,
    /// Locked for as long as the folder is in use.
    _in_use: File,
}

impl Staging {
    pub(crate) fn beside(path: &Path) -> Result<Self> {
        let make = || {
            let path = std::path::absolute(path)?;
            let parent = path.parent().unwrap_or(&path);
            for sibling in fs::read_dir(parent)?.flatten() {
                if sibling.file_name().to_string_lossy().starts_with(PREFIX)
                    && File::open(sibling.path().join(IN_USE))
                        .is_ok_and(|mark| mark.try_lock().is_ok())
                {
                    let _ = fs::remove_dir_all(sibling.path());
                }
            }
            let folder = crate::file::private_folder(PREFIX, parent)?;
            // It gets its name only once it is locked, or a sweep could come in between.
            let in_use = tempfile::NamedTempFile::new_in(&folder)?;
            in_use.as_file().lock()?;
            let in_use = in_use.persist(folder.path().join(IN_USE))?;
            Ok(Self { folder, _in_use: in_use })
        };
        make().map_err(|error| file_error(path, &error))
    }

    /// A path in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

/// Moves a finished file into place, so that a crash leaves either all of it or what was there.
pub(crate) fn publish(staged: &Path, path: &Path) -> Result<()> {
    let publish = || {
        File::open(staged)?.sync_all()?;
        fs::rename(staged, path)?;
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
    };
    publish().map_err(|error| file_error(path, &error))
}

/// A failure to read or write a file, by what the caller should do.
pub fn file_error(path: &Path, error: &io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::NotFound => ErrorKind::NotFound,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorKind::Denied,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("{}: {error}", path.display()))
}
