//! A cluster's collections, indexes and documents as JSON, and back.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Simulator,
    indexes::Phase,
    query,
    state::{Collection, Item, Path},
};

#[derive(Serialize, Deserialize)]
struct DumpedCollection {
    path: Path,
    /// The statements that created them.
    indexes: Vec<String>,
    documents: Vec<DumpedDocument>,
}

#[derive(Serialize, Deserialize)]
struct DumpedDocument {
    id: String,
    flags: u32,
    text: String,
}

impl Simulator {
    /// Every collection, without the documents that would expire.
    pub fn dump(&self) -> Value {
        let dump = |(path, collection): (&Path, &Collection)| {
            let lasting = collection.items.iter().filter(|(_, item)| item.expires.is_none());
            let documents = lasting.map(|(id, item)| DumpedDocument {
                id: id.clone(),
                flags: item.flags,
                text: String::from_utf8(item.bytes.clone()).unwrap(),
            });
            DumpedCollection {
                path: path.clone(),
                indexes: collection.indexes.iter().map(|index| index.statement.clone()).collect(),
                documents: documents.collect(),
            }
        };
        let collections: Vec<_> = self.shared.cluster().collections.iter().map(dump).collect();
        serde_json::to_value(collections).unwrap()
    }

    /// Creates what a [dump](Self::dump) holds.
    pub async fn restore(&self, dump: Value) {
        for dumped in serde_json::from_value::<Vec<DumpedCollection>>(dump).unwrap() {
            self.restore_documents(&dumped.path, dumped.documents);
            for statement in &dumped.indexes {
                query::run_as_administrator(&self.shared, statement).await;
            }
            let mut cluster = self.shared.cluster();
            for index in &mut cluster.collections.get_mut(&dumped.path).unwrap().indexes {
                index.phase = Phase::Online;
            }
        }
    }

    fn restore_documents(&self, path: &Path, documents: Vec<DumpedDocument>) {
        let mut cluster = self.shared.cluster();
        cluster.ensure_keyspace(path, 0);
        for DumpedDocument { id, flags, text } in documents {
            let cas = cluster.next_cas();
            cluster.store(
                path,
                &id,
                Some(Item { bytes: text.into(), flags, cas, ..Item::default() }),
            );
        }
    }
}
