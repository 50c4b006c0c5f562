//! A queue of batches in a temporary file, for a scan that must end its snapshot before its reader
//! is done.

use std::{collections::VecDeque, fs::File, os::unix::fs::FileExt};

use lockstead_core::{Body, Document, Error, Key, Result, Revision, seam::Tally};
use serde::{Serialize, de::DeserializeOwned};

use crate::file::StoreFile;

/// What a scan hands over in batches.
pub(crate) trait Paged: Sized + Send + 'static {
    type Spooled: Serialize + DeserializeOwned;

    fn bytes(&self) -> usize;
    fn to_spooled(&self) -> Self::Spooled;
    fn from_spooled(spooled: Self::Spooled) -> Result<Self>;
}

impl Paged for Document {
    type Spooled = (String, u128, String);

    fn bytes(&self) -> usize {
        self.body.as_str().len()
    }

    fn to_spooled(&self) -> Self::Spooled {
        (self.key.to_string(), self.revision.0, self.body.as_str().to_owned())
    }

    fn from_spooled((key, revision, body): Self::Spooled) -> Result<Self> {
        let key = Key::stored(serde_json::from_str(&key).map_err(failed)?);
        Ok(Self { key, revision: Revision(revision), body: Body::stored(body) })
    }
}

impl Paged for Tally {
    type Spooled = (String, u64);

    fn bytes(&self) -> usize {
        self.fields.as_str().len()
    }

    fn to_spooled(&self) -> Self::Spooled {
        (self.fields.as_str().to_owned(), self.count)
    }

    fn from_spooled((fields, count): Self::Spooled) -> Result<Self> {
        Ok(Self { fields: Body::stored(fields), count })
    }
}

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

    pub(crate) fn push<T: Paged>(&mut self, batch: &[T]) -> Result<()> {
        let bytes = postcard::to_stdvec(&batch.iter().map(T::to_spooled).collect::<Vec<_>>())
            .map_err(failed)?;
        self.file.write_all_at(&bytes, self.end).map_err(failed)?;
        self.batches.push_back((self.end, bytes.len()));
        self.end += bytes.len() as u64;
        Ok(())
    }

    /// The oldest batch, or an empty one if there is none.
    pub(crate) fn pop<T: Paged>(&mut self) -> Result<Vec<T>> {
        let Some((start, length)) = self.batches.pop_front() else { return Ok(Vec::new()) };
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start).map_err(failed)?;
        let rows: Vec<T::Spooled> = postcard::from_bytes(&bytes).map_err(failed)?;
        rows.into_iter().map(T::from_spooled).collect()
    }
}
