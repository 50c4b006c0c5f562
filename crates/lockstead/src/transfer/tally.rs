//! Counts and checksums, by which a copy is compared with its source. Pure.

use lockstead_core::Document;

/// Sums of hashes, since stores may differ in the order that they read in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub(super) count: u64,
    pub(super) contents: u128,
    /// Notices a change that was undone, where the store's revisions do.
    revisions: u128,
}

pub(super) fn digest(parts: [&[u8]; 2]) -> u128 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&parts[0].len().to_be_bytes()).update(parts[0]).update(parts[1]);
    let mut bytes = [0; 16];
    hasher.finalize_xof().fill(&mut bytes);
    u128::from_be_bytes(bytes)
}

pub(super) fn digest_of(document: &Document) -> u128 {
    digest([document.key.as_bytes(), document.body.as_str().as_bytes()])
}

impl Tally {
    pub(super) fn add(&mut self, contents: u128, revision: u128) {
        self.count += 1;
        self.contents = self.contents.wrapping_add(contents);
        self.revisions = self.revisions.wrapping_add(revision);
    }

    pub(super) fn matches(self, other: Self) -> bool {
        (self.count, self.contents) == (other.count, other.contents)
    }
}
