//! One caller's durable commits, each of a new 500-byte document, straight at the seam.
//!
//! The store always journals, so the cost of that is measured from outside. A trigger makes one side
//! discard its entries. The work of making an entry is [repeated](Committer::record) by itself, so that
//! it can be subtracted.

use std::{
    hint::black_box,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Result;
use lockstead_core::{
    Body, CollectionName, Namespace,
    seam::{Admin, Change, Commit, Documents, Expect, Step},
};
use lockstead_sqlite::{SqliteBackend, journal::Operation};

/// What becomes of a side's journal entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entries {
    Discarded,
    Stored,
}

pub struct Committer {
    pub path: PathBuf,
    backend: SqliteBackend,
    namespace: Namespace,
    collection: CollectionName,
    /// The text of a document, for making entries by themselves.
    sample: String,
    /// The buffers for that, which are used again as the writer's are.
    operations: Vec<Operation>,
    bytes: Vec<u8>,
    pub commits: u32,
}

fn body(number: u32) -> String {
    format!("{{\"text\":\"{number:0489}\"}}")
}

impl Committer {
    pub async fn open(folder: &Path, entries: Entries) -> Result<Self> {
        let path = folder.join(format!("{entries:?}.db"));
        let backend = SqliteBackend::open(&path).await?;
        let namespace = Namespace::main_of(&"bench".parse()?);
        let collection: CollectionName = "items".parse()?;
        backend.apply(&namespace, &Step::CreateCollection(collection.clone())).await?;
        if entries == Entries::Discarded {
            rusqlite::Connection::open(&path)?.execute_batch(
                "CREATE TRIGGER discard BEFORE INSERT ON journal BEGIN SELECT RAISE(IGNORE); END",
            )?;
        }
        let (operations, bytes) = Default::default();
        let sample = body(0);
        let mut committer =
            Self { path, backend, namespace, collection, sample, operations, bytes, commits: 0 };
        committer.record().map(|()| committer)
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.commits += 1;
        let changes = vec![Change {
            collection: self.collection.clone(),
            key: format!("{:010}", self.commits).into(),
            expect: Expect::Absent,
            body: Some(Body::stored(body(self.commits))),
        }];
        self.backend.commit(&self.namespace, Commit::unfenced(changes)).await?;
        Ok(())
    }

    /// Does what the store's writer does to make one commit's entry: copy, encode and hash.
    pub fn record(&mut self) -> Result<()> {
        self.operations.clear();
        self.bytes.clear();
        self.operations.push(Operation::PutDocument {
            collection: self.collection.clone(),
            key: String::new(),
            body: self.sample.clone(),
        });
        let time = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
        postcard::to_io(&(&self.namespace, &self.operations, time), &mut self.bytes)?;
        black_box(blake3::hash(&self.bytes));
        Ok(())
    }
}
