//! The side index of a field: the documents whose value there MongoDB would compare or sort
//! differently from SQL++. It is usually empty.
//!
//! An ordinary index cannot find arrays, so without this `field > 5` would read all of it. And
//! while it is empty, MongoDB's own sort on the field is right.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use bson::{Document, Timestamp, doc};
use lockstead_core::{FieldPath, Result, value::Kind};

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

/// A snapshot at which the side index is empty, or `None` if it is not or does not exist.
pub(crate) type Probe = Option<Timestamp>;

/// The last look at a side index, and when it began.
type Latest = tokio::sync::Mutex<Option<(Instant, Probe)>>;

/// Lets concurrent queries share a look at a side index.
#[derive(Default)]
pub(crate) struct Probes(Mutex<HashMap<String, Arc<Latest>>>);

impl Probes {
    /// The result of a look that began after this call did, and so missed no acknowledged write.
    pub(crate) async fn share(
        &self,
        index: String,
        look: impl Future<Output = Result<Probe>>,
    ) -> Result<Probe> {
        /// Past this many entries, those that nobody is using go.
        const MAX_IDLE: usize = 1024;
        let asked = Instant::now();
        let latest = {
            let mut probes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if probes.len() > MAX_IDLE {
                probes.retain(|_, latest| Arc::strong_count(latest) > 1);
            }
            Arc::clone(probes.entry(index).or_default())
        };
        let mut latest = latest.lock().await;
        if let Some((_, probe)) = latest.filter(|(began, _)| *began > asked) {
            return Ok(probe);
        }
        let began = Instant::now();
        let probe = look.await?;
        *latest = Some((began, probe));
        Ok(probe)
    }
}
