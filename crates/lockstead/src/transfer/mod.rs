//! Import and export. Both stream, so memory does not grow with the file.

mod import;
mod reader;

use std::io::Read;

use futures_util::{StreamExt, stream::BoxStream};
pub use import::{ImportFailure, ImportOptions, Imported, OnConflict};
use lockstead_core::Result;

use crate::Collection;

impl Collection {
    /// Every document as a line of Extended JSON, in key order. Importing the lines into any store
    /// gives the same keys, values and BSON types.
    pub async fn export(&self) -> Result<BoxStream<'static, Result<String>>> {
        let documents = self.select(self.query())?.documents().await?;
        Ok(documents.map(|document| document?.to_line()).boxed())
    }
}

/// A text file as UTF-8, whichever byte-order mark it starts with.
pub(crate) fn decoded(file: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}
