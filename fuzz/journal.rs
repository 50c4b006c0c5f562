//! Any bytes are refused, or are an entry that encodes to the same bytes and replays without a panic.

#![no_main]
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use lockstead_core::ErrorKind;
use lockstead_sqlite::{
    SqliteBackend,
    journal::{Entry, Feed, Following, Role},
};

/// The fuzzer would never guess a checksum.
fn sealed(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = parts.concat();
    bytes.extend(blake3::hash(&bytes).as_bytes());
    bytes
}

async fn replay(entry: Entry) {
    let replica = SqliteBackend::scratch().await.unwrap();
    replica.journal().change_role(|_| Ok(Role::Replica(Following::default()))).await.unwrap();
    if let Err(error) = replica.journal().replay([Arc::new(entry)], |_, _| {}).await {
        // A follower tries an unavailable store again, and would do so for good.
        assert_ne!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = (Entry::decode(bytes), Entry::decode(&sealed(&[b"LKSJ\x01", bytes])));
    if let Ok(feed) = Feed::decode(&sealed(&[b"LKSF\x01", bytes])) {
        assert_eq!(Feed::decode(&feed.encode()), Ok(feed));
    }
    // The first entry of the history whose id is all zeros.
    let first = sealed(&[b"LKSJ\x01", &[0; 16], &1u64.to_be_bytes(), &[0; 32], bytes]);
    if let Ok(entry) = Entry::decode(&first) {
        assert_eq!(entry.encode(), first);
        if !entry.operations().is_empty() {
            tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .build()
                .unwrap()
                .block_on(replay(entry));
        }
    }
});
