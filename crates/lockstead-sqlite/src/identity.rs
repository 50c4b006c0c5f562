//! Which files a process has open, and telling other processes so.
//!
//! SQLite finds its log by name. If the store's file is replaced while it is in use, a newcomer would
//! apply the old log to the new file. So each process registers the files that it has open, and a
//! newcomer waits while anybody has others open under the same name.

use std::{
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
};

/// A file's device and inode, or `None` if there is no such file.
type FileId = Option<(u64, u64)>;

/// One of a store's files, as it was when the store was opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub path: PathBuf,
    pub id: FileId,
}

fn id_at(path: &Path) -> io::Result<FileId> {
    match fs::metadata(path) {
        Ok(found) => Ok(Some((found.dev(), found.ino()))),
        Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(e) => Err(e),
    }
}

/// What is at a part's path now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Unchanged,
    Deleted,
    Replaced,
}

impl Part {
    fn at(path: PathBuf) -> io::Result<Self> {
        Ok(Self { id: id_at(&path)?, path })
    }

    /// A path that cannot be examined just now is taken to be unchanged.
    pub(crate) fn fate(&self) -> Fate {
        match id_at(&self.path) {
            Ok(None) if self.id.is_some() => Fate::Deleted,
            Ok(id) if id != self.id => Fate::Replaced,
            _ => Fate::Unchanged,
        }
    }
}

/// The files that make up a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub database: Part,
    pub log: Part,
    pub log_index: Part,
}

impl Identity {
    /// The files that are at a store's path now.
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        // SQLite puts the other two beside the file that a link leads to.
        let resolved = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let beside = |suffix| {
            let mut name = resolved.clone().into_os_string();
            name.push(suffix);
            Part::at(name.into())
        };
        Ok(Self {
            database: Part::at(path.to_owned())?,
            log: beside("-wal")?,
            log_index: beside("-shm")?,
        })
    }

    pub(crate) fn exists(&self) -> bool {
        self.database.id.is_some()
    }

    pub(crate) fn parts(&self) -> [&Part; 3] {
        [&self.database, &self.log, &self.log_index]
    }

    /// The first part that is no longer at its path.
    pub(crate) fn displaced(&self) -> Option<(&Part, Fate)> {
        let fates = self.parts().into_iter().map(|part| (part, part.fate()));
        fates.into_iter().find(|(_, fate)| *fate != Fate::Unchanged)
    }

    /// Whether any process has registered other files under this store's name.
    pub(crate) fn has_rivals(&self) -> bool {
        let Some(folder) = self.folder() else { return false };
        let (start, own, end) = self.lock_offsets();
        [(start, own), (own + 1, end)].into_iter().any(|(from, to)| {
            let mut probe = byte_range(libc::F_WRLCK, from, to);
            fcntl(&folder, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok()
                && i32::from(probe.l_type) != libc::F_UNLCK
        })
    }

    /// Registers these files until the result is dropped or the process ends.
    ///
    /// It is a shared lock on one byte of the folder, which outlasts any deletion of the files. There
    /// is none if the folder cannot be read or locked.
    pub(crate) fn register(&self) -> Option<File> {
        let folder = self.folder()?;
        let (_, own, _) = self.lock_offsets();
        fcntl(&folder, FcntlArg::F_OFD_SETLK(&byte_range(libc::F_RDLCK, own, own + 1))).ok()?;
        Some(folder)
    }

    fn folder(&self) -> Option<File> {
        File::open(self.log.path.parent()?).ok()
    }

    /// The name chooses a range of offsets, and the files choose one inside it: start, own and end.
    fn lock_offsets(&self) -> (i64, i64, i64) {
        const RANGE: i64 = 1 << 32;
        let hash = |bytes: &[u8]| {
            let [a, b, c, d, ..] = *blake3::hash(bytes).as_bytes();
            i64::from(u32::from_le_bytes([a, b, c, d]) >> 2)
        };
        let ids = self.parts().map(|part| part.id.unwrap_or_default().1.to_le_bytes());
        let start = hash(self.log.path.file_name().unwrap_or_default().as_bytes()) * RANGE;
        (start, start + 1 + hash(ids.as_flattened()), start + RANGE)
    }
}

fn byte_range(kind: i32, from: i64, to: i64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: from,
        l_len: to - from,
        l_pid: 0,
    }
}
