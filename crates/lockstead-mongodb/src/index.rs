//! Between declared indexes and MongoDB's index definitions. Pure.

use std::collections::BTreeSet;

use bson::{Bson, Document, doc};
use lockstead_core::{CollectionName, Error, IndexField, IndexShape, IndexSpec, KEY_FIELD, Result};

use crate::side_index;

/// A field that no document has. It keeps a twin's keys different from any declared index's.
const TWIN_MARK: &str = "_lockstead";

/// The name of the index that every collection has.
pub(crate) const OF_KEYS: &str = "_id_";

/// MongoDB's limit for one collection.
const MAX_INDEXES: usize = 64;

/// Refuses a collection that would have more indexes than the server allows.
pub(crate) fn check_room(collection: &CollectionName, names: &BTreeSet<String>) -> Result<()> {
    if names.len() <= MAX_INDEXES {
        return Ok(());
    }
    let helpers = names.iter().filter(|name| name.starts_with(side_index::PREFIX)).count();
    Err(Error::invalid(format!(
        "`{collection}` would have {} indexes, and MongoDB allows {MAX_INDEXES}; {helpers} of them are side indexes, one for each indexed field and each unique index, so declare fewer",
        names.len()
    )))
}

/// The index, its twin if it is unique, and the side index of each of its fields, to be built in one pass.
pub(crate) fn definitions(IndexSpec { name, shape }: &IndexSpec) -> Vec<Document> {
    // Ending in the key lets an index break ties too.
    let mut sorted = keys(&shape.fields);
    sorted.insert(KEY_FIELD, 1);
    let mut definitions = if shape.unique {
        sorted.insert(TWIN_MARK, 1);
        let key = keys(shape.unique_fields());
        let filter = constrained(shape);
        vec![
            doc! { "name": name.as_str(), "key": key, "unique": true, "partialFilterExpression": filter },
            doc! { "name": twin_name(shape), "key": sorted },
        ]
    } else {
        vec![doc! { "name": name.as_str(), "key": sorted }]
    };
    definitions.extend(shape.fields.iter().filter_map(|field| match field {
        IndexField::Value(path) => Some(side_index::definition(path)),
        IndexField::Elements(..) => None,
    }));
    for definition in &mut definitions {
        definition.insert("collation", doc! { "locale": "simple" });
    }
    definitions
}

/// A unique index leaves documents out and cannot end in the key, so an ordinary twin serves sorts.
pub(crate) fn twin_name(shape: &IndexShape) -> String {
    let paths: Vec<_> = shape.fields.iter().map(IndexField::dotted).collect();
    format!("{}[{}]", side_index::PREFIX, paths.join(", "))
}

/// The names of the indexes that [`definitions`] adds to the declared one.
pub(crate) fn helper_names(shape: &IndexShape) -> impl Iterator<Item = String> {
    let sides = shape.fields.iter().filter_map(|field| match field {
        IndexField::Value(path) => Some(side_index::name(path)),
        IndexField::Elements(..) => None,
    });
    sides.chain(shape.unique.then(|| twin_name(shape)))
}

fn keys(fields: &[IndexField]) -> Document {
    fields.iter().map(|field| (field.dotted(), 1.into())).collect()
}

/// The documents that a unique index constrains. Left to itself, it would allow only one that
/// lacks the field.
fn constrained(shape: &IndexShape) -> Document {
    let tag = shape.fields.first().filter(|_| !shape.unique_among.is_empty());
    let tagged = tag.map(|tag| (tag.dotted(), doc! { "$in": &shape.unique_among }.into()));
    let present =
        shape.unique_fields().iter().map(|field| (field.dotted(), doc! { "$exists": true }.into()));
    tagged.into_iter().chain(present).collect()
}

/// The shape of an index, if Lockstead's queries can use it as they would a declared one.
pub(crate) fn shape(spec: &Document) -> Option<IndexShape> {
    let key = spec.get_document("key").ok()?;
    let is_set = |name| spec.get_bool(name).unwrap_or(false);
    let unique = is_set("unique");
    let filter = spec.get_document("partialFilterExpression").ok();
    let tag = filter.and_then(|filter| {
        let (field, test) = filter.iter().next()?;
        let tags = test.as_document()?.get_array("$in").ok()?;
        Some((field, tags.iter().filter_map(Bson::as_str).map(str::to_owned).collect()))
    });
    let (tag, unique_among) = tag.unzip();
    let mut paths: Vec<_> = tag.into_iter().chain(key.keys()).collect();
    if !unique {
        paths.pop_if(|last| *last == KEY_FIELD);
    }
    let fields = paths.into_iter().map(|path| path.parse().ok()).collect::<Option<_>>()?;
    let shape = IndexShape { fields, unique, unique_among: unique_among.unwrap_or_default() };

    let is_simple =
        |collation: &Document| collation.get_str("locale").is_ok_and(|locale| locale == "simple");
    // A hidden index of ours is in the way of a new one. Anybody else's can have one beside it.
    let is_ours = if unique { filter.is_some() } else { key.contains_key(KEY_FIELD) };
    let is_plain = key.values().all(|order| !matches!(order, Bson::String(_)))
        && (is_ours || !is_set("hidden"))
        && !is_set("sparse")
        && spec.get_document("collation").ok().is_none_or(is_simple)
        && filter.is_none_or(|filter| unique && *filter == constrained(&shape));
    is_plain.then_some(shape)
}

/// What an index does that one declared with the same fields would not, in words.
pub(crate) fn differences(spec: &Document) -> Vec<String> {
    let is_set = |name| spec.get_bool(name).unwrap_or(false);
    let mut differences = Vec::new();
    if spec.contains_key("expireAfterSeconds") {
        differences.push("lets documents expire");
    }
    if is_set("hidden") {
        differences.push("is hidden, so no query uses it");
    }
    if is_set("unique") && !is_set("sparse") && !spec.contains_key("partialFilterExpression") {
        differences.push("counts a missing field as null, so two documents cannot both lack it");
    }
    let is_descending = |order: &Bson| {
        order.as_i32().is_some_and(i32::is_negative)
            || order.as_i64().is_some_and(i64::is_negative)
            || order.as_f64().is_some_and(f64::is_sign_negative)
    };
    let key = spec.get_document("key").into_iter().flat_map(Document::values);
    if key.map(is_descending).collect::<BTreeSet<_>>().len() > 1 {
        differences.push("sorts its fields in different directions");
    }
    differences.into_iter().map(str::to_owned).collect()
}
