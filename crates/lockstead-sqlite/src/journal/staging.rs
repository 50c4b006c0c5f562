//! Folders for files that are not complete yet, beside the place that they are meant for.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use lockstead_core::{Error, ErrorKind, Result};
use tempfile::{NamedTempFile, TempDir};

use crate::file::private_folder;

const PREFIX: &str = ".lockstead-staging-";
const MARK_EXTENSION: &str = "lock";

/// A private folder that goes when this is dropped. One that a killed process has left goes when
/// the next is made.
pub(crate) struct Staging {
    folder: TempDir,
    /// A locked file beside the folder. It is made first and dropped last, so a folder is in use
    /// only while its mark is locked, wherever a kill falls.
    _mark: NamedTempFile,
}

impl Staging {
    pub(crate) fn beside(path: &Path) -> Result<Self> {
        let make = || {
            let path = std::path::absolute(path)?;
            let parent = path.parent().unwrap_or(&path);
            sweep(parent)?;
            let mark = new_mark(parent)?;
            let name = mark.path().file_stem().unwrap_or_default();
            let folder = private_folder().prefix(name).rand_bytes(0).tempdir_in(parent)?;
            Ok(Self { folder, _mark: mark })
        };
        make().map_err(|error| file_error(path, error))
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A path in the folder.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }
}

fn new_mark(parent: &Path) -> io::Result<NamedTempFile> {
    let suffix = format!(".{MARK_EXTENSION}");
    loop {
        let mark = tempfile::Builder::new().prefix(PREFIX).suffix(&suffix).tempfile_in(parent)?;
        // Until it is locked, another's sweep may take it for abandoned.
        match mark.as_file().try_lock() {
            Ok(()) if mark.path().try_exists()? => return Ok(mark),
            Ok(()) | Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// Removes the folders and marks that nobody uses. What cannot be removed is left for the next sweep.
pub(super) fn sweep(parent: &Path) -> io::Result<()> {
    let siblings = fs::read_dir(parent)?.flatten();
    for sibling in siblings.filter(|found| found.file_name().to_string_lossy().starts_with(PREFIX))
    {
        let mark = sibling.path().with_extension(MARK_EXTENSION);
        // NFS gives an exclusive lock only on a file that is open for writing.
        let _locked = match File::options().read(true).write(true).open(&mark) {
            Ok(file) if file.try_lock().is_ok() => Some(file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            _ => continue,
        };
        let _ = fs::remove_dir_all(mark.with_extension(""));
        let _ = fs::remove_file(mark);
    }
    Ok(())
}

/// Moves a finished file into place, so that a crash leaves either all of it or what was there.
pub(crate) fn publish(staged: &Path, path: &Path) -> Result<()> {
    let publish = || {
        File::open(staged)?.sync_all()?;
        fs::rename(staged, path)?;
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
    };
    publish().map_err(|error| file_error(path, error))
}

/// A failure to read or write a file, by what the caller should do.
pub fn file_error(path: &Path, error: io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::NotFound => ErrorKind::NotFound,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorKind::Denied,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("{}: {error}", path.display())).with_source(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let names = fs::read_dir(folder).unwrap().map(|found| found.unwrap().file_name());
        names.map(|name| name.into_string().unwrap()).collect()
    }

    #[test]
    fn whatever_a_kill_leaves_is_swept_and_nothing_else() {
        let parent = tempfile::tempdir().unwrap();
        let at = |name: &str| parent.path().join(format!("{PREFIX}{name}"));
        let store = parent.path().join("store.db");
        fs::write(&store, "").unwrap();
        let in_use = Staging::beside(&store).unwrap();
        fs::write(in_use.path("snapshot"), "whole").unwrap();
        for folder in ["empty", "unmarked", "marked"] {
            fs::create_dir(at(folder)).unwrap();
        }
        for file in ["unmarked/snapshot", "marked/snapshot", "marked.lock", "alone.lock"] {
            fs::write(at(file), "").unwrap();
        }

        drop(Staging::beside(&store).unwrap());
        assert_eq!(fs::read_to_string(in_use.path("snapshot")).unwrap(), "whole");
        drop(in_use);
        assert_eq!(names(parent.path()), ["store.db"]);
    }

    #[test]
    fn no_sweep_takes_a_folder_that_is_being_made() {
        let parent = tempfile::tempdir().unwrap();
        let stage_often = || {
            for _ in 0..1000 {
                let staging = Staging::beside(&parent.path().join("store.db")).unwrap();
                fs::write(staging.path("snapshot"), "whole").unwrap();
                assert_eq!(fs::read_to_string(staging.path("snapshot")).unwrap(), "whole");
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(stage_often))));
        assert_eq!(names(parent.path()), [""; 0]);
    }
}
