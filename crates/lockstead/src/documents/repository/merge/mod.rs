//! The three-way merge behind a save. What a struct changed is the difference between its value
//! now and the value that it read, and only that is applied to the stored document.

mod elements;
#[cfg(test)]
mod tests;

use lockstead_core::value::{is_long, object, widened};
use serde_json::{Map, Value};

use super::shape::Shape;

/// `stored`, with the changes that lead from `base` to `mine`. `base` is what the struct makes of
/// `stored`, and all three are in normal form. `is_bson` is whether the store has BSON types.
pub(super) fn merge(
    stored: &Value,
    base: &Value,
    mine: Value,
    shape: Option<&Shape>,
    is_bson: bool,
) -> Value {
    match (object(stored), object(base), mine) {
        (Some(stored), Some(base), mine) if object(&mine).is_some() => {
            let mine = if let Value::Object(fields) = mine { fields } else { Map::new() };
            merge_fields(stored, base, mine, shape, is_bson).into()
        }
        (.., mine) if mine == *base => stored.clone(),
        (.., mine) => match (stored, base, mine) {
            (Value::Array(stored), Value::Array(base), Value::Array(mine)) => {
                merge_elements(stored, base, mine, shape, is_bson)
            }
            (.., mine) => widened(mine, is_long(stored, is_bson)),
        },
    }
}

fn merge_fields(
    stored: &Map<String, Value>,
    base: &Map<String, Value>,
    mine: Map<String, Value>,
    shape: Option<&Shape>,
    is_bson: bool,
) -> Map<String, Value> {
    let field = |name: &str| shape.and_then(|shape| shape.field(name));
    // A field that was read from an alias stays there: serde refuses a document with both names.
    let stored_name = |name: &str| {
        let aliases = field(name).into_iter().flat_map(|field| field.aliases);
        aliases.copied().find(|alias| stored.contains_key(*alias)).unwrap_or(name).to_owned()
    };
    let removed = base.keys().filter(|name| !mine.contains_key(*name));
    let removed: std::collections::HashSet<_> = removed.map(|name| stored_name(name)).collect();
    let kept = stored.iter().filter(|(name, _)| !removed.contains(*name));
    let mut merged: Map<_, _> = kept.map(|(name, value)| (name.clone(), value.clone())).collect();

    for (name, mine) in mine {
        let place = stored_name(&name);
        let inner = field(&name).and_then(|field| field.shape);
        let value = match (stored.get(&place), base.get(&name)) {
            (Some(stored), Some(base)) => merge(stored, base, mine, inner, is_bson),
            // The struct wrote nothing for it before, so all that it writes now is new.
            (Some(stored), None) if object(&mine).is_some() && object(stored).is_some() => {
                merge(stored, &Map::new().into(), mine, inner, is_bson)
            }
            (Some(stored), None) => widened(mine, is_long(stored, is_bson)),
            // An absent option stays absent. Any other default is written, for queries to see.
            (None, Some(Value::Null)) if mine.is_null() => continue,
            (None, _) => mine,
        };
        merged.insert(place, value);
    }
    merged
}

fn merge_elements(
    stored: &[Value],
    base: &[Value],
    mine: Vec<Value>,
    shape: Option<&Shape>,
    is_bson: bool,
) -> Value {
    let sources = elements::sources(stored, base);
    let origins = elements::origins(base, &mine);
    let all_long = !stored.is_empty() && stored.iter().all(|item| is_long(item, is_bson));
    let merged = mine.into_iter().zip(origins).map(|(mine, origin)| {
        match origin.and_then(|origin| Some((&stored[sources[origin]?], &base[origin]))) {
            Some((stored, base)) => merge(stored, base, mine, shape, is_bson),
            None => widened(mine, all_long),
        }
    });
    merged.collect()
}
