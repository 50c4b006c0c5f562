//! The side index of a field: the documents whose value there MongoDB would compare or sort
//! differently from SQL++. It is usually empty.
//!
//! An ordinary index cannot find arrays, so without this `field > 5` would read all of it. And
//! while it is empty, MongoDB's own sort on the field is right.

use bson::{Document, doc};
use lockstead_core::{FieldPath, value::Kind};

use crate::filter::{self, Class};

/// Starts the name of every index that Lockstead adds for its own use.
pub(crate) const PREFIX: &str = "lockstead:";

pub(crate) fn name(path: &FieldPath) -> String {
    format!("{PREFIX}{path}")
}

pub(crate) fn definition(path: &FieldPath) -> Document {
    let kinds = [Kind::Null].into_iter().chain(Kind::VALUED);
    let odd = kinds.filter(|kind| *kind != Kind::Array && Class::of(*kind) != Class::Regular);
    let types: Vec<_> = odd.flat_map(filter::type_names).copied().collect();
    // The array arms are spelt as queries spell them, or the planner would not match them up.
    let arrays =
        filter::parents(path).chain([path.to_string()]).map(|at| doc! { at: filter::is_array() });
    let arms: Vec<_> = arrays.chain([doc! { path.to_string(): { "$type": types } }]).collect();
    doc! { "name": name(path), "key": { path.to_string(): 1 }, "partialFilterExpression": { "$or": arms } }
}
