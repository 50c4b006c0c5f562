//! A server's collections, indexes and documents as canonical Extended JSON, and back.

use bson::{Bson, Document, doc};
use serde_json::Value;

use super::Mongod;

impl Mongod {
    /// Everything in the databases that are not the server's own. It suits small data.
    pub fn dump(&self) -> Value {
        let own = doc! { "name": { "$nin": ["admin", "config", "local"] } };
        let databases = self.command("admin", doc! { "listDatabases": 1, "filter": own }).unwrap();
        let mut collections = Vec::new();
        for database in names(databases.get_array("databases").unwrap()) {
            for name in names(&self.rows(&database, doc! { "listCollections": 1 })) {
                collections.push(doc! {
                    "database": &database,
                    "collection": &name,
                    "indexes": self.rows(&database, doc! { "listIndexes": &name }),
                    "documents": self.rows(&database, doc! { "find": &name }),
                });
            }
        }
        Bson::from(collections).into_canonical_extjson()
    }

    /// Creates what a [dump](Self::dump) holds.
    pub fn restore(&self, dump: Value) {
        let dump = Bson::try_from(dump).unwrap();
        for collection in dump.as_array().unwrap().iter().filter_map(Bson::as_document) {
            let database = collection.get_str("database").unwrap();
            let name = collection.get_str("collection").unwrap();
            let indexes = collection.get_array("indexes").unwrap();
            self.command(database, doc! { "createIndexes": name, "indexes": indexes }).unwrap();
            let documents = collection.get_array("documents").unwrap();
            if !documents.is_empty() {
                self.command(database, doc! { "insert": name, "documents": documents }).unwrap();
            }
        }
    }

    /// The rows of a command whose cursor ends with its first batch.
    pub fn rows(&self, database: &str, command: Document) -> Vec<Bson> {
        let reply = self.command(database, command).unwrap();
        let cursor = reply.get_document("cursor").unwrap();
        assert_eq!(cursor.get_i64("id").unwrap(), 0, "there are more rows than one batch holds");
        cursor.get_array("firstBatch").unwrap().clone()
    }
}

fn names(rows: &[Bson]) -> Vec<String> {
    let name = |row: &Bson| row.as_document().unwrap().get_str("name").unwrap().to_owned();
    let mut names: Vec<_> = rows.iter().map(name).collect();
    names.sort();
    names
}
