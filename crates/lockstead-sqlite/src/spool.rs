//! A queue of batches in a temporary file, for a scan that must end its snapshot before its reader
//! is done.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt};

use lockstead_core::{Body, Document, Error, Key, Result, Revision};

use crate::file::StoreFile;

pub(crate) struct Spool {
    file: File,
    /// Where each batch that is still queued starts, and its length.
    batches: VecDeque<(u64, usize)>,
    end: u64,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("a long scan could not be set aside in a temporary file: {cause}"))
}

impl Spool {
    pub(crate) fn beside(store: &StoreFile) -> Result<Self> {
        Ok(Self { file: store.temporary().map_err(failed)?, batches: VecDeque::new(), end: 0 })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub(crate) fn push(&mut self, batch: &[Document]) -> Result<()> {
        let rows = batch.iter().map(|one| (one.key.to_string(), one.revision.0, one.body.as_str()));
        let bytes = postcard::to_stdvec(&rows.collect::<Vec<_>>()).map_err(failed)?;
        self.file.write_all_at(&bytes, self.end).map_err(failed)?;
        self.batches.push_back((self.end, bytes.len()));
        self.end += bytes.len() as u64;
        Ok(())
    }

    /// The oldest batch, or an empty one if there is none.
    pub(crate) fn pop(&mut self) -> Result<Vec<Document>> {
        let Some((start, length)) = self.batches.pop_front() else { return Ok(Vec::new()) };
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start).map_err(failed)?;
        let rows: Vec<(&str, u128, String)> = postcard::from_bytes(&bytes).map_err(failed)?;
        let document = |(key, revision, body): (&str, u128, String)| {
            let key = Key::stored(serde_json::from_str(key)?);
            io::Result::Ok(Document { key, revision: Revision(revision), body: Body::stored(body) })
        };
        rows.into_iter().map(document).collect::<io::Result<_>>().map_err(failed)
    }
}
