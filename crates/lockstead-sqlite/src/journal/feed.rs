//! What a source tells a follower. Pure.

use lockstead_core::Result;

use super::{
    Entry, Standing,
    entry::{damaged, seal, unseal},
};

const MAGIC: &[u8; 4] = b"LKSF";

/// Where a store stands, and some of its entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Feed {
    /// Where it stood when the entries were read.
    pub standing: Standing,
    /// The first few after the position that was asked for. There are none if the journal ends
    /// there, or does not reach back so far.
    pub entries: Vec<Entry>,
}

impl Feed {
    /// The feed as versioned, checksummed bytes.
    pub fn encode(&self) -> Vec<u8> {
        let standing = serde_json::json!(self.standing).to_string().into_bytes();
        let mut framed = Vec::new();
        for part in [standing].into_iter().chain(self.entries.iter().map(Entry::encode)) {
            framed.extend((part.len() as u64).to_be_bytes());
            framed.extend(part);
        }
        seal(MAGIC, &[&framed])
    }

    /// Reads what [`encode`](Self::encode) wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut rest = unseal(MAGIC, bytes)?;
        let standing = serde_json::from_slice(next_part(&mut rest)?).map_err(damaged)?;
        let mut entries = Vec::new();
        while !rest.is_empty() {
            entries.push(Entry::decode(next_part(&mut rest)?)?);
        }
        Ok(Self { standing, entries })
    }
}

fn next_part<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8]> {
    let split = rest.split_first_chunk().and_then(|(length, rest)| {
        rest.split_at_checked(u64::from_be_bytes(*length).try_into().ok()?)
    });
    let (part, after) = split.ok_or_else(|| damaged("its frame is cut short"))?;
    *rest = after;
    Ok(part)
}
