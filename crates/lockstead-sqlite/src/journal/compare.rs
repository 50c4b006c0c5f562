//! Finding where the contents of two stores differ.

use std::{fmt, os::unix::ffi::OsStrExt, path::Path};

use rusqlite::Connection;
use serde::Serialize;

use crate::error::SqlResult;

/// How many differences are named. All are counted.
const NAMED: usize = 1000;

/// For each kind of thing, a query for its namespace, collection and name, and its content. `X` is
/// the database.
const THINGS: [(&str, &str); 5] = [
    ("collection", "SELECT namespace, name AS collection, '' AS name, '' AS content FROM X.collections"),
    (
        "document",
        "SELECT namespace, c.name AS collection, key_json AS name, revision || hex(key) || body AS content
         FROM X.documents JOIN X.collections c ON c.id = collection",
    ),
    (
        "index",
        "SELECT namespace, c.name AS collection, i.name, shape || quote(built_through) AS content
         FROM X.indexes i JOIN X.collections c ON c.id = collection",
    ),
    (
        "index entry",
        "SELECT namespace, c.name AS collection, i.name || ' of ' || coalesce(key_json, 'nothing') AS name, entry AS content
         FROM X.entries JOIN X.indexes i ON i.id = idx JOIN X.collections c ON c.id = i.collection
         LEFT JOIN X.documents d ON d.id = document",
    ),
    (
        "record",
        "SELECT namespace, '' AS collection, key AS name, version || value AS content
         FROM X.records WHERE namespace != ''",
    ),
];

/// One thing that two stores disagree about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// `collection`, `document`, `index`, `index entry`, or `record` for one of Lockstead's own.
    pub kind: &'static str,
    /// The service, a slash and the environment.
    pub namespace: String,
    /// Its collection, if it has one.
    pub collection: String,
    /// A document's key as JSON, or a name.
    pub name: String,
    /// Whether the replica has a version of it.
    pub in_replica: bool,
    /// Whether the source has one.
    pub in_source: bool,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match (self.in_replica, self.in_source) {
            (true, true) => "differs",
            (true, false) => "is only in the replica",
            _ => "is missing from the replica",
        };
        let namespace = self.namespace.strip_suffix("/main").unwrap_or(&self.namespace);
        let words = [namespace, &self.collection, self.kind, &self.name, how];
        f.write_str(&words.into_iter().filter(|w| !w.is_empty()).collect::<Vec<_>>().join(" "))
    }
}

/// What a comparison found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The position that both were at.
    pub position: u64,
    /// How many documents the source has there.
    pub documents: u64,
    /// How many things differ.
    pub different: u64,
    /// The first thousand of them.
    pub differences: Vec<Difference>,
}

/// SQLite sorts in temporary files, so memory does not grow with the stores.
pub(super) fn compare(replica: &Connection, source: &Path, position: u64) -> SqlResult<Comparison> {
    replica.execute("ATTACH CAST(? AS TEXT) AS source", [source.as_os_str().as_bytes()])?;
    let documents: i64 =
        replica.query_row("SELECT count(*) FROM source.documents", [], |row| row.get(0))?;
    let mut found =
        Comparison { position, documents: documents.unsigned_abs(), ..Comparison::default() };
    for (kind, things) in THINGS {
        let [ours, theirs] = ["main.", "source."].map(|database| things.replace("X.", database));
        let mut select = replica.prepare(&format!(
            "SELECT namespace, collection, name, min(side) = 0, max(side) = 1 FROM (
                 SELECT namespace, collection, name, side
                 FROM (SELECT *, 0 AS side FROM ({ours}) UNION ALL SELECT *, 1 FROM ({theirs}))
                 GROUP BY namespace, collection, name, content HAVING count(*) = 1
             ) GROUP BY namespace, collection, name"
        ))?;
        let differences = select.query_map([], |row| {
            Ok(Difference {
                kind,
                namespace: row.get(0)?,
                collection: row.get(1)?,
                name: row.get(2)?,
                in_replica: row.get(3)?,
                in_source: row.get(4)?,
            })
        })?;
        for difference in differences {
            found.different += 1;
            let difference = difference?;
            if found.differences.len() < NAMED {
                found.differences.push(difference);
            }
        }
    }
    Ok(found)
}
