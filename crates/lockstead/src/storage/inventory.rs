//! What a service has stored, as declarations, and what no declaration can say about it.

use lockstead_core::{
    CollectionName, FieldPath, IndexField, IndexName, IndexShape, IndexSpec, Result,
    seam::{ObservedCollection, ObservedIndex, ReadOnlyKind},
};

use super::{CollectionSpec, Storage, ledger::Ledger};

/// Everything in one service's namespace.
pub(crate) struct Inventory {
    pub collections: Vec<StoredCollection>,
    /// The collections whose names Lockstead cannot use.
    pub unnameable: Vec<String>,
}

/// One physical collection.
pub(crate) struct StoredCollection {
    /// Its name, and each index that can be declared.
    pub spec: CollectionSpec,
    pub read_only: Option<ReadOnlyKind>,
    /// What a collection made from `spec` would lack or do differently, a sentence each.
    pub differences: Vec<String>,
    /// The indexes of kinds that cannot be declared.
    pub undeclarable: Vec<String>,
    /// Whether the store made it by itself, and nobody has indexed it.
    pub looks_unused: bool,
}

impl Storage {
    /// A fresh look at everything.
    pub(crate) async fn inventory(&self) -> Result<Inventory> {
        let observed = self.backend().manage(|b| b.observe(self.namespace(), None)).await?;
        let (_, ledger) = self.reconciler.read_ledger().await?;
        let declared = self.collections.declared();
        let mut collections = Vec::new();
        for (name, collection) in &observed.collections {
            let mut shapes = Vec::new();
            for wanted in declared.iter().filter(|wanted| wanted.spec.source == *name) {
                shapes
                    .extend(wanted.spec.physical_indexes(false)?.into_iter().map(|one| one.shape));
            }
            collections.push(describe(name, collection, &shapes, &ledger)?);
        }
        Ok(Inventory { collections, unnameable: observed.unnameable })
    }
}

fn describe(
    name: &CollectionName,
    collection: &ObservedCollection,
    declared: &[IndexShape],
    ledger: &Ledger,
) -> Result<StoredCollection> {
    let mut spec = CollectionSpec::new(name.clone());
    let mut differences: Vec<_> =
        collection.notes().map(|note| format!("`{name}` {note}")).collect();
    let mut undeclarable = Vec::new();
    for index in &collection.indexes {
        let declaration = declared.iter().find(|shape| index.serves(shape)).cloned();
        let Some(shape) = declaration.or_else(|| shape_as_declared(name, index, ledger)) else {
            undeclarable.push(index.name.clone());
            continue;
        };
        let place = format!("the index {:?} of `{name}`", index.name);
        differences.extend(index.differences.iter().map(|note| format!("{place} {note}")));
        let name = declarable_name(&index.name, &spec.indexes)?;
        spec.indexes.push(IndexSpec { name, shape });
    }
    let looks_unused =
        collection.is_permanent && collection.key_index.is_none() && collection.indexes.is_empty();
    Ok(StoredCollection {
        spec,
        read_only: collection.read_only,
        differences,
        undeclarable,
        looks_unused,
    })
}

/// MongoDB does not say which field of an index is an array, but the ledger has each declaration.
fn shape_as_declared(
    collection: &CollectionName,
    index: &ObservedIndex,
    ledger: &Ledger,
) -> Option<IndexShape> {
    let observed = index.shape.clone()?;
    if !index.descends_arrays {
        return Some(observed);
    }
    let mut readings = vec![observed.clone()];
    for (place, field) in observed.fields.iter().enumerate() {
        let IndexField::Value(path) = field else { continue };
        readings.extend(as_arrays(path).map(|array| {
            let mut reading = observed.clone();
            reading.fields[place] = array;
            reading
        }));
    }
    Some(ledger.declared_among(collection, &readings).cloned().unwrap_or(observed))
}

/// Each way in which one name of a path can be an array: `a[].b` and `a.b[]`.
fn as_arrays(path: &FieldPath) -> impl Iterator<Item = IndexField> {
    (0..path.names().len()).filter_map(|place| {
        let mut names = path.names().to_vec();
        names[place] += "[]";
        names.join(".").parse().ok()
    })
}

/// An index is adopted by its fields, so a name that a manifest does not allow can be changed.
fn declarable_name(name: &str, earlier: &[IndexSpec]) -> Result<IndexName> {
    let allowed = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let name: String = name.chars().take(100).map(allowed).collect();
    match name.parse() {
        Ok(name) if earlier.iter().all(|index| index.name != name) => Ok(name),
        _ => format!("index{}_{name}", earlier.len()).parse(),
    }
}
