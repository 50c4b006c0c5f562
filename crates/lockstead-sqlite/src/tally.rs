//! Counting the documents that agree in some fields, without parsing the rest of them.

use std::collections::HashMap;

use lockstead_core::{Body, FieldPath, seam::Tally};
use rusqlite::Row;

use crate::{
    cut::cut_down,
    error::{SqlResult, damaged},
    pager::{BATCH_BYTES, Pager},
};

/// The counts are handed over after this many documents, so that a reader who has gone is noticed.
const DOCUMENTS_PER_ROUND: usize = 1 << 17;

/// What a count takes besides its text.
const ENTRY_BYTES: usize = 64;

pub(crate) struct Counter<'a> {
    paths: Vec<&'a [String]>,
    /// By the text of a document with only those fields.
    counts: HashMap<String, u64>,
    bytes: usize,
    documents: usize,
    text: String,
}

impl<'a> Counter<'a> {
    pub(crate) fn new(fields: &'a [FieldPath]) -> Self {
        let paths = fields.iter().map(FieldPath::names).collect();
        Self { paths, counts: HashMap::new(), bytes: 0, documents: 0, text: String::new() }
    }

    /// Counts the document in a row, and says whether to go on.
    pub(crate) fn count(&mut self, row: &Row<'_>, pager: &mut Pager<Tally>) -> SqlResult<bool> {
        let body = row.get_ref(2)?.as_str().map_err(|e| damaged("a document", e))?;
        self.text.clear();
        cut_down(body, &self.paths, &mut self.text).map_err(|e| damaged("a document", e))?;
        match self.counts.get_mut(&self.text) {
            Some(count) => *count += 1,
            None => {
                self.bytes += ENTRY_BYTES + self.text.len();
                self.counts.insert(self.text.clone(), 1);
            }
        }
        self.documents += 1;
        if self.bytes < BATCH_BYTES && self.documents < DOCUMENTS_PER_ROUND {
            return Ok(true);
        }
        Ok(self.hand_over(pager)? && pager.flush()?)
    }

    /// Gives the counts so far to the pager, and says whether to go on.
    pub(crate) fn hand_over(&mut self, pager: &mut Pager<Tally>) -> SqlResult<bool> {
        self.bytes = 0;
        self.documents = 0;
        for (fields, count) in self.counts.drain() {
            if !pager.push(Tally { fields: Body::stored(fields), count })? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
