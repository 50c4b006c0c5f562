//! What an index is made of.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, FieldPath, IndexName, KEY_FIELD, Result};

/// One column of an index.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum IndexField {
    /// The value at a path: `style`.
    Value(FieldPath),
    /// Each element of an array, `tags[]`, or a field of each, `children[].age`.
    Elements(FieldPath, Option<FieldPath>),
}

impl IndexField {
    /// The values that a document has in this column; `None` stands for MISSING.
    pub fn values<'a>(&self, body: &'a Value) -> Vec<Option<&'a Value>> {
        match self {
            Self::Value(path) => vec![path.find(body)],
            Self::Elements(array, inner) => {
                let elements = array.find(body).and_then(Value::as_array).into_iter().flatten();
                elements.map(|e| inner.as_ref().map_or(Some(e), |path| path.find(e))).collect()
            }
        }
    }

    /// Reads a field as somebody declares it. One that seems to have a direction is refused, unless
    /// it is in backticks.
    pub fn from_declaration(text: &str) -> Result<Self> {
        if let Some(quoted) = text.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')) {
            return quoted.parse();
        }
        let fault = match without_direction(text) {
            _ if text.contains(',') => "list each field by itself".to_owned(),
            _ if is_call(text) => "an index is on fields, not on functions".to_owned(),
            Some(field) => format!("an index serves both directions, so write {field:?}"),
            None => return text.parse(),
        };
        Err(Error::invalid(format!(
            "{text:?} would index a field of that very name: {fault}, or else put the name in backticks"
        )))
    }

    /// What [`from_declaration`](Self::from_declaration) reads as this field.
    pub fn to_declaration(&self) -> String {
        let plain = self.to_string();
        if Self::from_declaration(&plain).as_ref() == Ok(self) {
            plain
        } else {
            format!("`{plain}`")
        }
    }

    /// The path without its `[]`.
    pub fn dotted(&self) -> String {
        self.to_string().replace("[]", "")
    }

    /// Whether a document can have several values in this column.
    pub fn is_array(&self) -> bool {
        matches!(self, Self::Elements(..))
    }
}

/// Whether it looks like `LOWER(name)`.
fn is_call(text: &str) -> bool {
    let function = text.strip_suffix(')').and_then(|text| text.split_once('('));
    function.is_some_and(|(name, _)| name.chars().all(|c| c.is_ascii_alphabetic() || c == '_'))
}

/// The field in `total DESC`, `total: -1`, `-total` and their like.
fn without_direction(text: &str) -> Option<&str> {
    let is_direction = |word: &str| {
        ["asc", "desc", "ascending", "descending", "-1"]
            .iter()
            .any(|own| word.eq_ignore_ascii_case(own))
    };
    match text.rsplit_once([' ', '\t', ':']) {
        Some((field, word)) if is_direction(word) => Some(field.trim_end_matches([' ', ':'])),
        _ => text.strip_suffix(":1").or(text.strip_suffix(": 1")).or(text.strip_prefix(['-', '+'])),
    }
}

impl FromStr for IndexField {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.split(['.', '[']).next() == Some(KEY_FIELD) {
            return Err(Error::invalid("`_id` is the key, which is always indexed"));
        }
        Ok(match (text.strip_suffix("[]"), text.split_once("[].")) {
            (Some(array), _) => Self::Elements(array.parse()?, None),
            (None, Some((array, inner))) => Self::Elements(array.parse()?, Some(inner.parse()?)),
            (None, None) => Self::Value(text.parse()?),
        })
    }
}

impl TryFrom<String> for IndexField {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<IndexField> for String {
    fn from(field: IndexField) -> Self {
        field.to_string()
    }
}

impl fmt::Display for IndexField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(path) => write!(f, "{path}"),
            Self::Elements(array, None) => write!(f, "{array}[]"),
            Self::Elements(array, Some(inner)) => write!(f, "{array}[].{inner}"),
        }
    }
}

/// An index without its name. Two indexes of one shape are interchangeable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IndexShape {
    /// The columns, most significant first.
    pub fields: Vec<IndexField>,
    /// Whether two documents may not agree on every column. One that lacks a column is exempt.
    pub unique: bool,
    /// If not empty, the first column is a type tag, and the index is about the documents that have
    /// any of these tags: the other columns are unique among them, or it is a partial index.
    pub unique_among: Vec<String>,
}

impl IndexShape {
    /// The most columns in an index.
    const MAX_FIELDS: usize = 16;

    /// A shape that every back end can build.
    pub fn new(fields: Vec<IndexField>, unique: bool) -> Result<Self> {
        let arrays = fields.iter().filter(|field| field.is_array()).count();
        let paths: std::collections::BTreeSet<_> = fields.iter().map(IndexField::dotted).collect();
        let fault = if !(1..=Self::MAX_FIELDS).contains(&fields.len()) {
            format!("an index has 1 to {} fields", Self::MAX_FIELDS)
        } else if paths.len() < fields.len() {
            "an index names each field once".to_owned()
        } else if arrays > 1 {
            "an index has at most one array field".to_owned()
        } else if unique && arrays > 0 {
            "a unique index has no array field".to_owned()
        } else {
            return Ok(Self { fields, unique, unique_among: Vec::new() });
        };
        Err(Error::invalid(fault))
    }

    /// The columns that a unique index allows each combination of once.
    pub fn unique_fields(&self) -> &[IndexField] {
        self.fields.get(usize::from(!self.unique_among.is_empty())..).unwrap_or_default()
    }

    /// A document's values in those columns, as `{ sku: 7 }`, or `None` if it is exempt.
    pub fn unique_values(&self, body: &Value) -> Option<String> {
        if !self.unique_among.is_empty() {
            let tag = self.fields.first()?.values(body).pop()??;
            self.unique_among.iter().find(|own| tag == *own)?;
        }
        let shown = |field: &IndexField| Some(format!("{field}: {}", field.values(body).pop()??));
        let values: Vec<_> = self.unique_fields().iter().map(shown).collect::<Option<_>>()?;
        Some(format!("{{ {} }}", values.join(", ")))
    }
}

impl fmt::Display for IndexShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields: Vec<_> = self.fields.iter().map(IndexField::to_string).collect();
        write!(f, "({}){}", fields.join(", "), if self.unique { " unique" } else { "" })?;
        if self.unique_among.is_empty() {
            Ok(())
        } else {
            write!(f, " among {}", self.unique_among.join(", "))
        }
    }
}

/// A named index.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IndexSpec {
    /// Its name within the collection.
    pub name: IndexName,
    /// What it indexes.
    pub shape: IndexShape,
}

impl fmt::Display for IndexSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_refused_unless_it_is_quoted_as_part_of_the_name() {
        assert!(IndexField::from_declaration("LOWER(name)").is_err());
        assert_eq!(IndexField::from_declaration("`size (m)`"), "size (m)".parse());
    }

    #[test]
    fn a_direction_is_refused_unless_it_is_quoted_as_part_of_the_name() {
        for text in ["total DESC", "total asc", "total: -1", "total:1", "-total"] {
            let message = IndexField::from_declaration(text).unwrap_err().to_string();
            assert!(message.contains(r#"both directions, so write "total""#), "{message}");
            let stored: IndexField = text.parse().unwrap();
            assert_eq!(IndexField::from_declaration(&stored.to_declaration()), Ok(stored));
        }
        assert!(IndexField::from_declaration("team, total").is_err());
        for text in ["desc", "item.desc", "line 1", "unit price", "tags[]"] {
            assert_eq!(IndexField::from_declaration(text).unwrap().to_declaration(), text);
        }
    }
}
