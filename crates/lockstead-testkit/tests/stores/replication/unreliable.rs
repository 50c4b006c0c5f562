//! A seeded transport that drops, repeats, reorders, truncates and corrupts entries.

use std::{collections::BTreeMap, path::Path, sync::Mutex, time::Duration};

use lockstead::{
    Error, Result, Store, json,
    replica::{Entry, Feed, Follower, JournalBuffer, LocalTransport, Transport},
};
use lockstead_testkit::{conformance::export, harness::seeds, named_async};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{Cases, entries, items, standing, trouble};

pub const CASES: Cases = named_async![
    a_buffer_keeps_its_replica_a_prefix_whatever_arrives,
    a_follower_converges_over_an_unreliable_transport,
];

fn mangle(entries: &[Entry], rng: &mut StdRng) -> Vec<Entry> {
    let mut arrived = Vec::new();
    for entry in entries {
        let mut bytes = entry.encode();
        let place = rng.random_range(0..bytes.len());
        let fate = rng.random_range(0..25);
        match fate {
            0 => continue,
            1 => bytes.truncate(place),
            2 => bytes[place] ^= 1 << rng.random_range(0..8),
            3..6 => arrived.push(entry.clone()),
            _ => {}
        }
        let decoded = Entry::decode(&bytes);
        assert_eq!(decoded.is_err(), matches!(fate, 1 | 2));
        arrived.extend(decoded);
    }
    if rng.random() {
        arrived.shuffle(rng);
    }
    arrived
}

struct Unreliable(LocalTransport, Mutex<StdRng>);

#[async_trait::async_trait]
impl Transport for Unreliable {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        let early = self.1.lock().unwrap().random_range(0..3);
        let feed = self.0.fetch(after.saturating_sub(early), wait).await?;
        Ok(Feed { entries: mangle(&feed.entries, &mut self.1.lock().unwrap()), ..feed })
    }

    async fn snapshot(&self, _: &Path) -> Result<()> {
        Err(Error::invalid("the whole journal is there"))
    }
}

/// A primary, and what its documents were after each position at which they changed.
struct Source {
    store: Store,
    states: BTreeMap<u64, Vec<String>>,
}

impl Source {
    async fn random(rng: &mut StdRng) -> Self {
        let store = Store::open("memory:").await.unwrap();
        let items = items(&store);
        let journal = store.journal().unwrap();
        let mut states = BTreeMap::from([(0, Vec::new())]);
        for n in 0..30 {
            let [put, deleted] = [0, 1].map(|_| rng.random_range(0..6_i64));
            let mut batch =
                store.service("shop").unwrap().batch().upsert(&items, put, json!({ "n": n }));
            if deleted != put {
                batch = batch.delete(&items, deleted);
            }
            let revision = batch.commit().await.unwrap()[0].unwrap();
            let position = journal.entry_of(revision).await.unwrap().unwrap().position();
            states.insert(position, export(&items).await);
        }
        Self { store, states }
    }

    /// Says whether the replica is all of it.
    async fn assert_prefix(&self, replica: &Store, seed: u64) -> bool {
        let own = standing(replica).await;
        let (_, expected) = self.states.range(..=own.position).next_back().unwrap();
        assert_eq!(export(&items(replica)).await, *expected, "seed {seed}");
        let hash = self.store.journal().unwrap().hash_at(own.position).await.unwrap();
        assert!(own.position == 0 || hash == Some(own.hash), "seed {seed}");
        own.position >= *self.states.keys().next_back().unwrap()
    }
}

async fn a_buffer_keeps_its_replica_a_prefix_whatever_arrives(_: &Path) {
    let mut gaps = 0;
    for seed in seeds(20) {
        let mut rng = StdRng::seed_from_u64(seed);
        let source = Source::random(&mut rng).await;
        let replica = Store::open("memory:").await.unwrap();
        let all = entries(&source.store).await;
        let mut buffer = JournalBuffer::open(&replica).await.unwrap();
        let mut highest = 0;
        while !source.assert_prefix(&replica, seed).await {
            for entry in mangle(&all, &mut rng) {
                highest = highest.max(entry.position());
                let _ = buffer.push(entry).await.unwrap();
                source.assert_prefix(&replica, seed).await;
                let has_gap = standing(&replica).await.position < highest;
                assert_eq!(trouble(&replica).await.is_some(), has_gap, "seed {seed}");
                gaps += usize::from(has_gap);
            }
        }
    }
    assert!(gaps > 0);
}

async fn a_follower_converges_over_an_unreliable_transport(_: &Path) {
    for seed in seeds(20) {
        let mut rng = StdRng::seed_from_u64(seed);
        let source = Source::random(&mut rng).await;
        let replica = Store::open("memory:").await.unwrap();
        let transport = Unreliable(LocalTransport::new(&source.store).unwrap(), rng.into());
        let follower = Follower::new(&replica, transport).unwrap();
        while let Err(error) = follower.catch_up().await {
            assert!(
                error.is_transient() && trouble(&replica).await.is_some(),
                "seed {seed}: {error}"
            );
            source.assert_prefix(&replica, seed).await;
        }
        assert!(source.assert_prefix(&replica, seed).await, "seed {seed}");
    }
}
