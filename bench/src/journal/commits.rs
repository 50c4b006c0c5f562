//! One caller's durable commits, each of a new 500-byte document, straight at the seam.

use std::path::{Path, PathBuf};

use anyhow::Result;
use lockstead_core::{
    Body, CollectionName, Namespace,
    seam::{Admin, Change, Commit, Documents, Expect, Step},
};
use lockstead_sqlite::{Recording, SqliteBackend};

pub const RECORDINGS: [Recording; 3] = [Recording::Off, Recording::InMemory, Recording::Stored];

pub struct Committer {
    pub path: PathBuf,
    backend: SqliteBackend,
    place: (Namespace, CollectionName),
    pub commits: u32,
}

impl Committer {
    pub async fn open(folder: &Path, recording: Recording) -> Result<Self> {
        let path = folder.join(format!("{recording:?}.db"));
        let backend = SqliteBackend::open_to_measure(&path, recording).await?;
        let place = (Namespace::main_of(&"bench".parse()?), "items".parse::<CollectionName>()?);
        backend.apply(&place.0, &Step::CreateCollection(place.1.clone())).await?;
        Ok(Self { path, backend, place, commits: 0 })
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.commits += 1;
        let body = Body::stored(format!("{{\"text\":\"{:0489}\"}}", self.commits));
        let (collection, key) = (self.place.1.clone(), format!("{:010}", self.commits).into());
        let changes = vec![Change { collection, key, expect: Expect::Absent, body: Some(body) }];
        self.backend.commit(&self.place.0, Commit { fences: Vec::new(), changes }).await?;
        Ok(())
    }
}
