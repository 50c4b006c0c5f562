//! Records that spell the keys which a document's id alone cannot.

use lockstead_core::{Error, Key, Result};
use serde_json::{Value, json};

use crate::{
    CouchbaseBackend,
    keys::{self, Reading},
    place::{Place, RECORDS},
};

/// The id of the record that spells a key which its own id cannot.
fn spelling_id(place: &Place, id: &str) -> String {
    format!("%key/{:.32}", blake3::hash(format!("{}/{id}", place.collection).as_bytes()).to_hex())
}

impl CouchbaseBackend {
    /// The key that a document was created under.
    pub(crate) async fn key_of(&self, place: &Place, id: &str) -> Result<Key> {
        let usual = match keys::read(id) {
            Reading::Exactly(key) => return Ok(key),
            Reading::Unless(key) => key,
        };
        let Some(records) = self.open(&place.beside(RECORDS)).await? else { return Ok(usual) };
        let record = records.read(&spelling_id(place, id)).await?;
        let spelt = || {
            serde_json::from_str(
                serde_json::from_slice::<Value>(&record?.bytes).ok()?["spelling"].as_str()?,
            )
            .ok()
        };
        Ok(spelt().map_or(usual, Key::stored))
    }

    /// Makes sure, before a document is created, that its id will read back as its key.
    pub(crate) async fn note_spelling(&self, place: &Place, id: &str, key: &Key) -> Result<()> {
        if matches!(keys::read(id), Reading::Exactly(_))
            || self.key_of(place, id).await?.to_string() == key.to_string()
        {
            return Ok(());
        }
        let records = place.beside(RECORDS);
        let kv = self.open(&records).await?.ok_or_else(|| records.missing())?;
        let noted = kv
            .overwrite(&spelling_id(place, id), &json!({ "spelling": key.to_string() }).to_string())
            .await;
        noted.map_err(|error| {
            if error.is_transient() {
                Error::unavailable("Couchbase did not answer; nothing was written")
            } else {
                error
            }
        })
    }
}
