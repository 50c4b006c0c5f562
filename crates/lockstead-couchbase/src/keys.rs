//! Between keys and Couchbase's document ids, which are text of at most 246 bytes. Pure.
//!
//! Ordinary text is its own id, as in Spring Data. Any other key starts with a character that sorts
//! before or after all such text, and goes on with its sort bytes, so ids sort as their keys do.

use lockstead_core::{
    Key,
    value::{self, Kind},
};
use serde_json::Value;

use crate::place::Place;

/// The server takes four bytes of an id for its collection, except in `_default._default`.
const MAX_BYTES: usize = 246;
const MAX_BYTES_IN_DEFAULT: usize = 250;

const LOW: char = '\u{1}';
pub(crate) const HIGH: char = char::MAX;

/// A long id keeps up to this many bytes, and then has [`LOW`] and a hash.
const KEPT_BYTES: usize = 200;
const HASH_BYTES: usize = 32;

/// Ids are in the order of their keys unless they agree on this many bytes.
const ORDERED_BYTES: usize = KEPT_BYTES - 4;

fn is_shortened(id: &str) -> bool {
    id.len() > ORDERED_BYTES + HASH_BYTES
        && id.as_bytes().get(id.len() - HASH_BYTES - 1) == Some(&1)
}

/// A record's key as an id.
pub(crate) fn fitted(text: &str) -> String {
    fitted_to(MAX_BYTES, text)
}

/// Text as an id: cut if it is too long, with a hash to tell it from its like.
fn fitted_to(max_bytes: usize, text: &str) -> String {
    if text.len() <= max_bytes && !is_shortened(text) {
        return text.to_owned();
    }
    let kept = &text[..text.floor_char_boundary(KEPT_BYTES)];
    format!("{kept}{LOW}{:.HASH_BYTES$}", blake3::hash(text.as_bytes()).to_hex())
}

/// The one spelling that an id holds of a key, where that can be told from the key's value.
fn spelling(key: &Key) -> Option<Value> {
    let json = key.value();
    match Kind::of(json) {
        Kind::String => value::text(json).map(Value::from),
        Kind::Number => {
            let digits = || json.get("$numberDecimal")?.as_str()?.split('.').next()?.parse().ok();
            let whole =
                json.as_i64().or_else(digits).or(value::approximate(json).map(|n| n as i64))?;
            (Key::from(whole) == *key).then(|| whole.into())
        }
        Kind::Array | Kind::Object | Kind::Other => None,
        _ => Some(json.clone()),
    }
}

/// The id of a key. Equal keys have one id.
pub(crate) fn id(place: &Place, key: &Key) -> String {
    id_within(if place.is_default() { MAX_BYTES_IN_DEFAULT } else { MAX_BYTES }, key)
}

/// The id that a key has in any collection, unless that depends on the collection.
pub(crate) fn common_id(key: &Key) -> Option<String> {
    Some(id_within(MAX_BYTES, key)).filter(|id| *id == id_within(MAX_BYTES_IN_DEFAULT, key))
}

fn id_within(max_bytes: usize, key: &Key) -> String {
    let mark = match value::text(key.value()) {
        Some(text) if text.starts_with(HIGH) => HIGH,
        Some(text) if text.starts_with(|first| first > LOW) => return fitted_to(max_bytes, text),
        _ if *key < Key::from("a") => LOW,
        _ => HIGH,
    };
    let spelling = spelling(key).map(|json| json.to_string()).unwrap_or_default();
    fitted_to(max_bytes, &format!("{mark}{} {spelling}", hex::encode(key.as_bytes())))
}

/// What an id says of its key.
#[derive(Debug, PartialEq)]
pub(crate) enum Reading {
    Exactly(Key),
    /// A key that has the id, unless a spelling record says that it was written another way.
    Unless(Key),
}

/// An id that Lockstead did not make is the text that it is.
pub(crate) fn read(stored: &str) -> Reading {
    let is_marked = stored.starts_with([LOW, HIGH]);
    let json = stored
        .split_once(' ')
        .filter(|_| is_marked)
        .and_then(|(_, json)| serde_json::from_str(json).ok());
    match json.map(Key::stored).filter(|key| id_within(MAX_BYTES_IN_DEFAULT, key) == stored) {
        Some(key) if key.value().is_number() => Reading::Unless(key),
        Some(key) => Reading::Exactly(key),
        None if is_marked || is_shortened(stored) => Reading::Unless(stored.into()),
        None => Reading::Exactly(stored.into()),
    }
}

/// Whether an id compares with every other as its key does.
pub(crate) fn is_ordered(id: &str) -> bool {
    id.len() < ORDERED_BYTES
}

/// Ids that agree in this may be in another order than their keys.
pub(crate) fn ordered_part(id: &str) -> &[u8] {
    &id.as_bytes()[..id.len().min(ORDERED_BYTES)]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn id(key: &Key) -> String {
        id_within(MAX_BYTES, key)
    }

    fn key(json: &Value) -> Key {
        Key::new(json.clone()).unwrap()
    }

    #[test]
    fn ids_fit_and_sort_as_their_keys_do() {
        let ascending = json!([
            null, -1.5, -1, 2, 10, 1e300, "", "\0", "\u{1}x", "\u{2}", " ", "a", "b".repeat(1024), "é".repeat(300),
            "\u{10FFFF}", {"a": 1}, {"b": "x".repeat(900)}, {"$oid": "000000000000000000000001"}, true,
            {"$date": "2020-01-01T00:00:00Z"},
        ]);
        let keys: Vec<_> = ascending.as_array().unwrap().iter().map(key).collect();
        assert!(keys.is_sorted());
        let ids: Vec<_> = keys.iter().map(id).collect();
        assert!(ids.is_sorted_by(|a, b| a < b), "{ids:?}");
        for (key, id) in keys.iter().zip(ids) {
            assert!((1..=MAX_BYTES).contains(&id.len()));
            assert!(!matches!(read(&id), Reading::Exactly(read) if read != *key), "{key}");
        }
    }

    #[test]
    fn plain_text_is_its_own_id_and_no_text_is_another_keys() {
        for text in ["42", "beer::7", "nul\0nul", &"x".repeat(246)] {
            assert_eq!(
                (id(&text.into()), read(text)),
                (text.to_owned(), Reading::Exactly(text.into()))
            );
        }
        for other in [Key::from(42), key(&json!(true)), "x".repeat(247).into()] {
            assert_ne!(id(&id(&other).into()), id(&other));
        }
    }

    #[test]
    fn equal_numbers_have_one_id() {
        for spelling in [json!(2.0), json!({"$numberLong": "2"}), json!({"$numberDecimal": "2.00"})]
        {
            assert_eq!(read(&id(&key(&spelling))), Reading::Unless(2.into()));
        }
        assert_eq!(id(&key(&json!(2.5))), id(&key(&json!({"$numberDecimal": "2.50"}))));
    }
}
