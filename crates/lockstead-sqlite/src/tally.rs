//! Counting the documents that agree in some fields, without parsing the rest of them.

use std::{collections::HashMap, fmt};

use lockstead_core::{Body, FieldPath, seam::Tally, value::Name};
use rusqlite::Row;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{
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

/// Appends an object with only the fields at some paths.
fn cut_down(object: &str, paths: &[&[String]], out: &mut String) -> serde_json::Result<()> {
    CutDown { paths, out }.deserialize(&mut serde_json::Deserializer::from_str(object))
}

struct CutDown<'a> {
    paths: &'a [&'a [String]],
    out: &'a mut String,
}

impl<'de> DeserializeSeed<'de> for CutDown<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for CutDown<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        use serde::de::Error;
        self.out.push('{');
        let start = self.out.len();
        while let Some(Name(name)) = fields.next_key()? {
            let own = self.paths.iter().filter_map(|path| path.split_first());
            let mut rests =
                own.filter(|(first, _)| **first == name).map(|(_, rest)| rest).peekable();
            let Some(is_wanted_whole) = rests.peek().map(|rest| rest.is_empty()) else {
                fields.next_value::<IgnoredAny>()?;
                continue;
            };
            let value = fields.next_value::<&RawValue>()?.get();
            // Only an object has fields further in.
            if !is_wanted_whole && !value.starts_with('{') {
                continue;
            }
            self.out.extend((self.out.len() > start).then_some(','));
            self.out.push_str(&serde_json::to_string(&name).map_err(A::Error::custom)?);
            self.out.push(':');
            match is_wanted_whole {
                true => self.out.push_str(value),
                false => cut_down(value, &rests.collect::<Vec<_>>(), self.out)
                    .map_err(A::Error::custom)?,
            }
        }
        self.out.push('}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wanted_fields_are_kept_as_they_are_spelt() {
        let fields: Vec<FieldPath> =
            ["a", "o.x", "list.x", "q\""].map(|path| path.parse().unwrap()).into();
        let mut out = String::new();
        let body =
            r#"{"b":1,"a":{"$numberLong":"5"},"o":{"y":2,"x":[1.0]},"list":[{"x":1}],"q\"":null}"#;
        cut_down(body, &Counter::new(&fields).paths, &mut out).unwrap();
        assert_eq!(out, r#"{"a":{"$numberLong":"5"},"o":{"x":[1.0]},"q\"":null}"#);
    }
}
