//! The baseline: start-up code in which each entity looks after its own storage.

use anyhow::Result;
use bson::{Document, doc};
use mongodb::{Database, IndexModel, error::ErrorKind, options::IndexOptions};

use super::layout::{self, INDEXES};

const NAMESPACE_EXISTS: i32 = 48;

pub async fn ensure_storage(database: &Database) -> Result<()> {
    for name in layout::collections() {
        ensure_collection(database, &name).await?;
        let collection = database.collection::<Document>(&name);
        for (index, fields) in INDEXES {
            if !collection.list_index_names().await?.iter().any(|listed| listed == index) {
                let [first, second] = fields;
                let options = IndexOptions::builder().name(index.to_owned()).build();
                let keys = doc! { first: 1, second: 1 };
                let model = IndexModel::builder().keys(keys).options(options).build();
                collection.create_index(model).await?;
            }
        }
    }
    Ok(())
}

async fn ensure_collection(database: &Database, name: &str) -> Result<()> {
    if !database.list_collection_names().filter(doc! { "name": name }).await?.is_empty() {
        return Ok(());
    }
    let Err(error) = database.create_collection(name).await else { return Ok(()) };
    // Another process may have got there since the check.
    if matches!(&*error.kind, ErrorKind::Command(cause) if cause.code == NAMESPACE_EXISTS) {
        return Ok(());
    }
    Err(error.into())
}
