//! The storage that every side needs, and the check that it is there.

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use mongodb::Client;

/// Also the name of its database.
pub const SERVICE: &str = "shop";

const COLLECTIONS: usize = 20;

/// Each collection's indexes, by name.
pub const INDEXES: [(&str, [&str; 2]); 3] = [
    ("by_owner_created", ["owner", "created"]),
    ("by_status_total", ["status", "total"]),
    ("by_region_updated", ["region", "updated"]),
];

/// An index as the server sees it.
pub struct Index {
    pub collection: String,
    pub name: String,
    pub fields: Vec<String>,
}

impl Index {
    /// Goes by the fields, so that a second copy under another name is noticed.
    pub fn is(&self, collection: &str, fields: [&str; 2]) -> bool {
        // Lockstead may end an index with the document's key, to break ties.
        let own = self.fields.iter().map(String::as_str).filter(|field| *field != "_id");
        self.collection == collection && !self.name.starts_with("lockstead:") && own.eq(fields)
    }
}

pub fn collections() -> impl Iterator<Item = String> {
    (0..COLLECTIONS).map(|number| format!("entity{number:02}"))
}

/// The collection and fields of every declared index.
pub fn declared() -> impl Iterator<Item = (String, [&'static str; 2])> {
    collections().flat_map(|collection| INDEXES.map(|(_, fields)| (collection.clone(), fields)))
}

pub fn manifest() -> String {
    let indexes = INDEXES
        .map(|(name, fields)| format!("{{ name = {name:?}, fields = {fields:?} }}"))
        .join(", ");
    let tables: Vec<_> = collections()
        .map(|name| format!("[services.{SERVICE}.collections.{name}]\nindexes = [{indexes}]\n"))
        .collect();
    tables.join("\n")
}

/// Fails unless the server lists every declared index.
pub async fn verify(client: &Client) -> Result<()> {
    for name in collections() {
        let collection = client.database(SERVICE).collection::<bson::Document>(&name);
        let mut cursor = collection.list_indexes().await?;
        let mut present = Vec::new();
        while let Some(model) = cursor.try_next().await? {
            present.push(Index {
                collection: name.clone(),
                name: model.options.and_then(|options| options.name).unwrap_or_default(),
                fields: model.keys.keys().cloned().collect(),
            });
        }
        for (index, fields) in INDEXES {
            ensure!(present.iter().any(|found| found.is(&name, fields)), "{name} lacks {index}");
        }
    }
    Ok(())
}
