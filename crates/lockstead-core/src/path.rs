//! Paths to nested fields.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, value};

/// The names that lead to a nested field, written `brewery.city`.
///
/// Every back end can address such a path: no name is empty, has a dot or starts with `$`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct FieldPath(Vec<String>);

impl FieldPath {
    /// The path through `names`, or `None` if a back end could not address it.
    pub fn new(names: Vec<String>) -> Option<Self> {
        let is_plain = |name: &String| {
            !name.is_empty() && !name.starts_with('$') && !name.contains(['.', '\0', '[', ']'])
        };
        (!names.is_empty() && names.iter().all(is_plain)).then_some(Self(names))
    }

    /// The names, outermost first.
    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// The object that has each value at its path. The values must come from one document.
    pub fn nest<'a>(values: impl IntoIterator<Item = (&'a Self, Value)>) -> Value {
        let mut root = Value::Object(serde_json::Map::new());
        for (path, value) in values {
            // Every parent was an object in the document, so indexing only ever meets objects and nulls.
            *path.0.iter().fold(&mut root, |parent, name| &mut parent[name]) = value;
        }
        root
    }

    /// The value at this path, or `None` where SQL++ says MISSING.
    pub fn find<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(root, |parent, name| value::field(parent, name))
    }
}

impl FromStr for FieldPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(text.split('.').map(str::to_owned).collect())
            .filter(|path| path.0.iter().all(|name| name.trim() == name))
            .ok_or_else(|| {
                Error::invalid(format!(
                    "{text:?} is not a field path: join names with dots, as in `brewery.city`"
                ))
            })
    }
}

impl TryFrom<String> for FieldPath {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<FieldPath> for String {
    fn from(path: FieldPath) -> Self {
        path.to_string()
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}
