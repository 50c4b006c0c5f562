//! The names of an archive's objects, and the envelope that each has. Pure.

use std::{fmt, io::Read};

use lockstead_core::{Error, Result};

const MAGIC: &[u8; 4] = b"LKSA";
const FORMAT: u8 = 1;

/// A fast level, since an archiver shares its machine with the store.
const COMPRESSION_LEVEL: i32 = 1;

/// Far more than any object holds.
const MAX_CONTENT_BYTES: u64 = 1 << 30;

pub(super) const LOG: &str = "log";
pub(super) const SNAPSHOTS: &str = "snapshots";
pub(super) const EXTENSION: &str = ".lksa";

/// Names the last record, so that the loss of that is noticed.
pub(super) const LATEST: &str = "latest.lksa";

pub(super) fn record_name(sequence: u64) -> String {
    format!("{LOG}/{sequence:020}{EXTENSION}")
}

/// The number of the record with this name, if it is a record's.
pub(super) fn record_number(name: &str) -> Option<u64> {
    let digits = name.strip_prefix(LOG)?.strip_prefix('/')?.strip_suffix(EXTENSION)?;
    digits.parse().ok().filter(|sequence| record_name(*sequence) == name)
}

/// What all the parts of one snapshot are named after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct SnapshotId {
    /// The catalog that was in force when it was begun. Only the next one can list it.
    pub catalog: u64,
    pub random: u64,
}

impl SnapshotId {
    pub(super) fn part_name(self, part: u64) -> String {
        format!("{SNAPSHOTS}/{:020}-{:016x}-{part:06}{EXTENSION}", self.catalog, self.random)
    }

    /// The snapshot that this names a part of, if it does.
    pub(super) fn of_part(name: &str) -> Option<Self> {
        let stem = name.strip_prefix(SNAPSHOTS)?.strip_prefix('/')?.strip_suffix(EXTENSION)?;
        let [catalog, random, part] = stem.split('-').collect::<Vec<_>>().try_into().ok()?;
        let id =
            Self { catalog: catalog.parse().ok()?, random: u64::from_str_radix(random, 16).ok()? };
        (id.part_name(part.parse().ok()?) == name).then_some(id)
    }
}

/// An object that is not as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Damage {
    pub object: String,
    pub fault: String,
}

impl Damage {
    pub(super) fn new(object: &str, fault: impl fmt::Display) -> Self {
        Self { object: object.to_owned(), fault: fault.to_string() }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the archive's object {} {}", self.object, self.fault)
    }
}

impl From<Damage> for Error {
    fn from(damage: Damage) -> Self {
        Self::incompatible(damage.to_string())
    }
}

/// What an object holds, unless it is damaged. Callers tell that from a failure to read it.
pub(super) type Checked<T> = std::result::Result<T, Damage>;

/// The checksum covers the name too, so that no object passes for another.
fn checksum(name: &str, bytes: &[u8]) -> blake3::Hash {
    blake3::Hasher::new().update(name.as_bytes()).update(bytes).finalize()
}

/// Compresses an object's content, and adds the format and a checksum.
pub(super) fn seal(name: &str, content: &[u8]) -> Result<Vec<u8>> {
    let compressed = zstd::bulk::compress(content, COMPRESSION_LEVEL)
        .map_err(|error| Error::internal(format!("cannot compress {name}: {error}")))?;
    let mut bytes = [&MAGIC[..], &[FORMAT], &compressed].concat();
    bytes.extend(checksum(name, &bytes).as_bytes());
    Ok(bytes)
}

/// The content of what was [sealed](seal). A newer format is an error, and no damage.
pub(super) fn unseal(name: &str, bytes: &[u8]) -> Result<Checked<Vec<u8>>> {
    let whole = bytes.split_last_chunk().filter(|(rest, sum)| checksum(name, rest) == **sum);
    let parts = whole.and_then(|(rest, _)| rest.strip_prefix(MAGIC)?.split_first());
    let Some((format, compressed)) = parts else {
        return Ok(Err(Damage::new(name, "is truncated or altered: its checksum is wrong")));
    };
    if *format != FORMAT {
        return Err(Error::incompatible(format!(
            "the archive's object {name} has format {format}, and this version of Lockstead reads {FORMAT}; upgrade Lockstead"
        )));
    }
    let mut content = Vec::new();
    let read = zstd::Decoder::with_buffer(compressed)
        .and_then(|decoder| decoder.take(MAX_CONTENT_BYTES).read_to_end(&mut content));
    Ok(read.map(|_| content).map_err(|error| Damage::new(name, format!("is damaged: {error}"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_or_missing_byte_or_another_name_is_damage() {
        let bytes = seal("a", b"content").unwrap();
        assert_eq!(unseal("a", &bytes), Ok(Ok(b"content".to_vec())));
        assert!(unseal("b", &bytes).unwrap().is_err());
        for place in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[place] ^= 1;
            assert!(unseal("a", &changed).unwrap().is_err());
            assert!(unseal("a", &bytes[..place]).unwrap().is_err());
        }
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        let mut bytes = b"LKSA\x02".to_vec();
        bytes.extend(checksum("a", &bytes).as_bytes());
        assert!(unseal("a", &bytes).unwrap_err().to_string().ends_with("upgrade Lockstead"));
    }

    #[test]
    fn only_our_own_names_are_recognised() {
        let id = SnapshotId { catalog: 7, random: 0xabc };
        assert_eq!(record_number(&record_name(12)), Some(12));
        assert_eq!(SnapshotId::of_part(&id.part_name(3)), Some(id));
        for name in ["log/12.lksa", "log/notes.txt", "snapshots/7-abc-3.lksa", "snapshots/monday"] {
            assert_eq!((record_number(name), SnapshotId::of_part(name)), (None, None));
        }
    }
}
