//! One commit as the journal has it, and as it travels. Pure.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use lockstead_core::{CollectionName, Error, IndexName, Namespace, Result};
use serde::{Deserialize, Serialize};

use super::SchemaChange;

const MAGIC: &[u8; 4] = b"LKSJ";
const FORMAT: u8 = 1;

/// What a store and all its replicas and backups have in common. It is drawn at the first write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History(pub(crate) [u8; 16]);

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// A link of the hash chain. Two journals with the same one agree up to there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hash(pub(crate) [u8; 32]);

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl Hash {
    /// What comes before the first entry: the history's id, and zeros.
    pub(crate) fn origin(history: History) -> Self {
        let mut bytes = [0; 32];
        bytes[..16].copy_from_slice(&history.0);
        Self(bytes)
    }

    /// The hash of the entry at `position` that follows this one.
    pub(crate) fn chain(&self, position: u64, payload: &[u8]) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(if position == 1 { &self.0[..16] } else { &self.0 });
        Self(hasher.update(&position.to_be_bytes()).update(payload).finalize().into())
    }
}

/// An after-image or a schema step. The order of variants and fields is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    /// A document as it now is. Its key and body are Extended JSON, binary values included.
    PutDocument { collection: CollectionName, key: String, body: String },
    /// A document was deleted.
    DeleteDocument { collection: CollectionName, key: String },
    /// One of Lockstead's own records, such as a lock's, as it now is.
    PutRecord { key: String, value: String, notify: Vec<String> },
    /// One of Lockstead's own records was deleted.
    DeleteRecord { key: String },
    /// A collection or index was created or dropped.
    Schema(SchemaChange),
    /// An index could not be built, and was removed.
    AbandonIndex { collection: CollectionName, name: IndexName },
    /// An index was built up to the key with these sort bytes, or with `None` to the end.
    BuildIndex { collection: CollectionName, name: IndexName, through: Option<Vec<u8>> },
    /// A replica was promoted, or a backup restored.
    BeginEpoch { offset: u64, is_restore: bool },
}

/// What one commit changed, and when.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Payload {
    pub namespace: Namespace,
    pub operations: Vec<Operation>,
    /// Microseconds since 1970. It comes last, where format 1 has nothing and its readers never look.
    pub time: Option<u64>,
}

/// A wall clock's reading as a commit's time.
pub(crate) fn micros(wall: Duration) -> u64 {
    u64::try_from(wall.as_micros()).unwrap_or(u64::MAX)
}

pub(crate) fn system_time(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
}

impl Payload {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.encode_into(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn encode_into(&self, bytes: &mut Vec<u8>) -> Result<()> {
        postcard::to_io(&(&self.namespace, &self.operations), &mut *bytes).map_err(damaged)?;
        self.time.map(|time| postcard::to_io(&time, bytes)).transpose().map(drop).map_err(damaged)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let ((namespace, operations), rest) = postcard::take_from_bytes(bytes).map_err(damaged)?;
        let time = (!rest.is_empty()).then(|| postcard::from_bytes(rest));
        Ok(Self { namespace, operations, time: time.transpose().map_err(damaged)? })
    }

    pub(crate) fn notifies(&self) -> bool {
        self.topics().next().is_some()
    }

    /// The topics that it notifies.
    pub(crate) fn topics(&self) -> impl Iterator<Item = &String> {
        self.operations.iter().flat_map(|operation| match operation {
            Operation::PutRecord { notify, .. } => notify.as_slice(),
            _ => &[],
        })
    }
}

/// One committed write transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub(crate) history: History,
    pub(crate) position: u64,
    pub(crate) previous: Hash,
    pub(crate) hash: Hash,
    pub(crate) payload: Payload,
    /// The payload as it was hashed.
    pub(crate) bytes: Vec<u8>,
}

impl Entry {
    pub(crate) fn new(
        history: History,
        position: u64,
        previous: Hash,
        bytes: Vec<u8>,
    ) -> Result<Self> {
        let hash = previous.chain(position, &bytes);
        let payload = Payload::decode(&bytes)?;
        Ok(Self { history, position, previous, hash, payload, bytes })
    }

    /// Whose journal it is from.
    pub fn history(&self) -> History {
        self.history
    }

    /// Its place there, counting from 1 without gaps.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The hash of the entry before it.
    pub fn previous(&self) -> Hash {
        self.previous
    }

    /// Its own hash, which covers every entry before it too.
    pub fn hash(&self) -> Hash {
        self.hash
    }

    /// When it was committed, by its primary's wall clock. That is never earlier than the time of
    /// the commit before it. A commit that a version without times made has none.
    pub fn time(&self) -> Option<SystemTime> {
        self.payload.time.map(system_time)
    }

    /// The service and environment that it changed.
    pub fn namespace(&self) -> &Namespace {
        &self.payload.namespace
    }

    /// What it changed, in order.
    pub fn operations(&self) -> &[Operation] {
        &self.payload.operations
    }

    /// About how many bytes it takes in memory.
    pub fn footprint(&self) -> usize {
        size_of::<Self>() + 2 * self.bytes.len() + size_of_val(self.operations())
    }

    /// The entry as versioned, checksummed bytes.
    pub fn encode(&self) -> Vec<u8> {
        let position = self.position.to_be_bytes();
        seal(MAGIC, &[&self.history.0, &position, &self.previous.0, &self.bytes])
    }

    /// Reads what [`encode`](Self::encode) wrote. Anything else is
    /// [`Incompatible`](lockstead_core::ErrorKind::Incompatible).
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let fields = || {
            let (history, rest) = unseal(MAGIC, bytes)?.split_first_chunk().ok_or_else(short)?;
            let (position, rest) = rest.split_first_chunk().ok_or_else(short)?;
            let (previous, payload) = rest.split_first_chunk().ok_or_else(short)?;
            Ok::<_, Error>((
                History(*history),
                u64::from_be_bytes(*position),
                Hash(*previous),
                payload,
            ))
        };
        let (history, position, previous, payload) = fields()?;
        if !(1..=MAX_POSITION).contains(&position) {
            return Err(damaged("its position is out of range"));
        }
        Self::new(history, position, previous, payload.to_vec())
    }

    /// Consecutive entries as bytes that compress well, since they hold only the first one's hash.
    /// They have no checksum.
    pub fn pack(entries: &[Self]) -> Result<Vec<u8>> {
        let Some(first) = entries.first() else { return Ok(Vec::new()) };
        let mut bytes = postcard::to_stdvec(&(first.history, first.position, first.previous));
        for entry in entries {
            bytes = bytes.and_then(|bytes| postcard::to_extend(&entry.bytes.len(), bytes));
            bytes.iter_mut().for_each(|bytes| bytes.extend(&entry.bytes));
        }
        bytes.map_err(damaged)
    }

    /// Reads what [`pack`](Self::pack) wrote.
    pub fn unpack(bytes: &[u8]) -> Result<Vec<Self>> {
        let mut entries = Vec::new();
        if bytes.is_empty() {
            return Ok(entries);
        }
        let ((history, mut position, mut previous), mut rest): ((_, u64, _), _) =
            postcard::take_from_bytes(bytes).map_err(damaged)?;
        while !rest.is_empty() {
            if !(1..=MAX_POSITION).contains(&position) {
                return Err(damaged("its position is out of range"));
            }
            let (payload, after): (&[u8], _) = postcard::take_from_bytes(rest).map_err(damaged)?;
            let entry = Self::new(history, position, previous, payload.to_vec())?;
            position += 1;
            previous = entry.hash;
            rest = after;
            entries.push(entry);
        }
        Ok(entries)
    }
}

/// Positions, and the offsets that make revisions of them, stay below this, and so their sum fits
/// SQLite's integers.
pub(crate) const MAX_POSITION: u64 = (1 << 62) - 1;

/// The magic, the format, the parts, and a checksum of them all.
pub(crate) fn seal(magic: &[u8; 4], parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = [&[&magic[..], &[FORMAT]], parts].concat().concat();
    bytes.extend(blake3::hash(&bytes).as_bytes());
    bytes
}

/// The parts of what was [sealed](seal).
pub(crate) fn unseal<'a>(magic: &[u8; 4], bytes: &'a [u8]) -> Result<&'a [u8]> {
    let (content, checksum) = bytes.split_last_chunk::<32>().ok_or_else(short)?;
    let content_after_magic = content.strip_prefix(magic).and_then(<[u8]>::split_first);
    let (format, parts) =
        content_after_magic.ok_or_else(|| damaged("it does not start as one does"))?;
    if blake3::hash(content) != *checksum {
        Err(damaged("its checksum is wrong"))
    } else if *format != FORMAT {
        Err(Error::incompatible(format!(
            "a journal entry has format {format}, and this version of Lockstead reads {FORMAT}; upgrade Lockstead"
        )))
    } else {
        Ok(parts)
    }
}

fn short() -> Error {
    damaged("it is cut short")
}

pub(crate) fn damaged(cause: impl fmt::Display) -> Error {
    Error::incompatible(format!("a journal entry is damaged: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry() -> Entry {
        let namespace = Namespace::main_of(&"shop".parse().unwrap());
        let payload = Payload {
            namespace,
            operations: vec![Operation::BeginEpoch { offset: 7, is_restore: false }],
            time: Some(1_800_000_000_000_000),
        };
        Entry::new(History([1; 16]), 2, Hash([3; 32]), payload.encode().unwrap()).unwrap()
    }

    #[test]
    fn any_changed_or_missing_byte_is_noticed() {
        let bytes = entry().encode();
        assert_eq!(Entry::decode(&bytes), Ok(entry()));
        for place in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[place] ^= 1;
            assert!(Entry::decode(&changed).is_err() && Entry::decode(&bytes[..place]).is_err());
        }
    }

    #[test]
    fn a_payload_of_format_1_has_no_time_and_its_readers_pass_over_one() {
        let timed = entry().payload;
        let format_1 = postcard::to_stdvec(&(&timed.namespace, &timed.operations)).unwrap();
        assert_eq!(Payload::decode(&format_1), Ok(Payload { time: None, ..timed.clone() }));
        let read: (Namespace, Vec<Operation>) = postcard::from_bytes(&entry().bytes).unwrap();
        assert_eq!(read, (timed.namespace, timed.operations));
    }

    #[test]
    fn packed_entries_come_back_with_their_hashes() {
        let first = entry();
        let second = Entry::new(first.history, 3, first.hash, first.bytes.clone()).unwrap();
        for entries in [vec![], vec![first, second]] {
            assert_eq!(Entry::unpack(&Entry::pack(&entries).unwrap()), Ok(entries));
        }
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        let mut bytes = entry().encode();
        bytes.truncate(bytes.len() - 32);
        bytes[4] = 2;
        bytes.extend(blake3::hash(&bytes).as_bytes());
        assert!(Entry::decode(&bytes).unwrap_err().to_string().ends_with("upgrade Lockstead"));
    }
}
