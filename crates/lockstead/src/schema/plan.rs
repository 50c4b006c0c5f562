//! The difference between what is declared and what exists. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use lockstead_core::{
    CollectionName, FieldPath, IndexSpec, Result,
    seam::{IndexState, Observed, ObservedIndex, Progress, Record, Step},
};
use serde::{Deserialize, Serialize};

use super::{CollectionSpec, TypeTag};
use crate::stored::{self, Format};

/// One piece of storage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Resource {
    /// A physical collection.
    Collection { collection: CollectionName },
    /// An index, under the name that it has or will have in the store.
    Index { collection: CollectionName, name: String, definition: String },
    /// The mark that tells every writer of a collection to take document locks.
    DocumentLocks { collection: CollectionName },
    /// The list of a collection's fields that other services may read.
    PublicView { collection: CollectionName, fields: Vec<FieldPath> },
}

impl Resource {
    /// The collection that it belongs to.
    pub fn collection(&self) -> &CollectionName {
        let (Self::Collection { collection }
        | Self::Index { collection, .. }
        | Self::DocumentLocks { collection }
        | Self::PublicView { collection, .. }) = self;
        collection
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collection { .. } => f.write_str("collection"),
            Self::Index { name, definition, .. } => write!(f, "index {name} {definition}"),
            Self::DocumentLocks { .. } => f.write_str("document locks"),
            Self::PublicView { fields, .. } => {
                let fields: Vec<_> = fields.iter().map(FieldPath::to_string).collect();
                write!(f, "public view ({})", fields.join(", "))
            }
        }
    }
}

/// How a piece of storage stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum State {
    /// It is declared and usable.
    Ready,
    /// It is declared and does not exist as declared.
    Missing,
    /// It exists and is not usable yet.
    Building { progress: Option<Progress> },
    /// It exists and nothing here declares it. It is left alone.
    Undeclared,
}

/// One line of a plan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Item {
    /// What it is about.
    #[serde(flatten)]
    pub resource: Resource,
    /// How that stands.
    #[serde(flatten)]
    pub state: State,
    #[serde(skip)]
    pub(super) action: Option<Action>,
}

impl Item {
    /// Whether `apply` has anything to do or to wait for here.
    pub fn is_pending(&self) -> bool {
        matches!(self.state, State::Missing | State::Building { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Step(Step),
    /// Writes a record over the one that was observed, if any.
    Publish {
        key: String,
        value: String,
        over: Option<Record>,
    },
}

/// What exists: storage, and the records through which declarations reach other processes.
#[derive(Default)]
pub(super) struct Actual {
    pub storage: Observed,
    pub records: BTreeMap<String, Record>,
}

/// What another service needs in order to read a collection.
#[derive(Serialize, Deserialize)]
pub(crate) struct PublishedView {
    pub format: Format,
    pub source: CollectionName,
    pub tag: Option<TypeTag>,
    pub public: Vec<FieldPath>,
}

pub(crate) fn view_key(collection: &CollectionName) -> String {
    format!("schema/view/{collection}")
}

pub(super) fn lockable_key(source: &CollectionName) -> String {
    format!("schema/lockable/{source}")
}

/// Every declared and every observed piece of storage, each collection before what depends on it.
pub(super) fn plan(desired: &[&CollectionSpec], observed: &Actual) -> Result<Vec<Item>> {
    let sources: BTreeSet<_> =
        desired.iter().map(|spec| &spec.source).chain(observed.storage.keys()).collect();
    let mut items = Vec::new();
    for source in sources {
        let specs: Vec<_> = desired.iter().filter(|spec| spec.source == *source).collect();
        let existing = observed.storage.get(source);
        let (state, step) = match (existing, specs.is_empty()) {
            (None, _) => (State::Missing, Some(Step::CreateCollection(source.clone()))),
            (Some(_), false) => (State::Ready, None),
            (Some(_), true) => (State::Undeclared, None),
        };
        let collection = source.clone();
        items.push(Item {
            resource: Resource::Collection { collection },
            state,
            action: step.map(Action::Step),
        });

        let wanted =
            specs.iter().map(|spec| spec.physical_indexes()).collect::<Result<Vec<_>>>()?;
        items.extend(plan_indexes(source, &wanted.concat(), existing.map_or(&[], Vec::as_slice))?);

        if specs.iter().any(|spec| spec.lockable) {
            let resource = Resource::DocumentLocks { collection: source.clone() };
            items.push(published(
                resource,
                lockable_key(source),
                serde_json::json!({ "format": Format }).to_string(),
                observed,
            ));
        }
        for spec in specs {
            let key = view_key(&spec.name);
            // A view that is no longer declared is published as empty, which withdraws it.
            if !spec.public.is_empty() || observed.records.contains_key(&key) {
                let mut public = spec.public.clone();
                public.sort();
                let resource =
                    Resource::PublicView { collection: spec.name.clone(), fields: public.clone() };
                let view = PublishedView {
                    format: Format,
                    source: source.clone(),
                    tag: spec.tag.clone(),
                    public,
                };
                items.push(published(resource, key, stored::encode(&view), observed));
            }
        }
    }
    Ok(items)
}

fn published(resource: Resource, key: String, value: String, observed: &Actual) -> Item {
    match observed.records.get(&key) {
        Some(record) if record.value == value => {
            Item { resource, state: State::Ready, action: None }
        }
        over => Item {
            resource,
            state: State::Missing,
            action: Some(Action::Publish { key, value, over: over.cloned() }),
        },
    }
}

/// An index that does a declared one's job is adopted, whatever its name. If a declared name is
/// taken by a different index, the new one is built beside it.
fn plan_indexes(
    collection: &CollectionName,
    wanted: &[IndexSpec],
    existing: &[ObservedIndex],
) -> Result<Vec<Item>> {
    let item = |name: &str, definition: String, state, step: Option<Step>| Item {
        resource: Resource::Index {
            collection: collection.clone(),
            name: name.to_owned(),
            definition,
        },
        state,
        action: step.map(Action::Step),
    };
    let mut taken: BTreeSet<String> = existing.iter().map(|index| index.name.clone()).collect();
    let mut items = Vec::new();
    for (place, IndexSpec { name, shape }) in wanted.iter().enumerate() {
        if wanted[..place].iter().any(|earlier| earlier.shape == *shape) {
            continue;
        }
        let adopted = existing
            .iter()
            .filter(|index| index.serves(shape))
            .min_by_key(|index| index.state != IndexState::Ready);
        let name = match adopted {
            Some(index) => index.name.clone(),
            None if taken.insert(name.to_string()) => name.to_string(),
            None => {
                format!("{name:.100}_{:.8}", blake3::hash(shape.to_string().as_bytes()).to_hex())
            }
        };
        let spec = || name.parse().map(|name| IndexSpec { name, shape: shape.clone() });
        let (state, step) = match adopted.map(|index| index.state) {
            None => (State::Missing, Some(Step::CreateIndex(collection.clone(), spec()?))),
            Some(IndexState::Ready) => (State::Ready, None),
            Some(IndexState::Building(progress)) => (State::Building { progress }, None),
            Some(IndexState::Unbuilt(progress)) => {
                (State::Building { progress }, Some(Step::BuildIndex(collection.clone(), spec()?)))
            }
        };
        items.push(item(&name, shape.to_string(), state, step));
    }
    for index in
        existing.iter().filter(|index| !wanted.iter().any(|spec| index.serves(&spec.shape)))
    {
        let definition = index
            .shape
            .as_ref()
            .map_or_else(|| "(of another kind)".to_owned(), ToString::to_string);
        items.push(item(&index.name, definition, State::Undeclared, None));
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beers(fields: &[&str]) -> CollectionSpec {
        CollectionSpec::new("beers".parse().unwrap()).index("by_style", fields).unwrap()
    }

    fn planned(
        spec: &CollectionSpec,
        existing: Option<(&str, &[&str], IndexState)>,
    ) -> Vec<(String, State, bool)> {
        let mut actual = Actual::default();
        if let Some((name, fields, state)) = existing {
            let shape = Some(beers(fields).indexes.remove(0).shape);
            let index = ObservedIndex { name: name.into(), shape, descends_arrays: false, state };
            actual.storage.insert(spec.name.clone(), vec![index]);
        }
        let items = plan(&[spec], &actual).unwrap();
        items
            .into_iter()
            .map(|item| (item.resource.to_string(), item.state, item.action.is_some()))
            .collect()
    }

    #[test]
    fn an_empty_store_gets_the_collection_before_its_index() {
        let expected = [
            ("collection".into(), State::Missing, true),
            ("index by_style (style)".into(), State::Missing, true),
        ];
        assert_eq!(planned(&beers(&["style"]), None), expected);
    }

    #[test]
    fn an_equivalent_index_is_adopted_under_its_own_name() {
        let items = planned(&beers(&["style"]), Some(("theirs", &["style"], IndexState::Ready)));
        assert_eq!(items[1..], [("index theirs (style)".into(), State::Ready, false)]);
    }

    #[test]
    fn a_changed_index_is_built_beside_the_old_one() {
        let items =
            planned(&beers(&["style", "abv"]), Some(("by_style", &["style"], IndexState::Ready)));
        assert!(items[1].0.starts_with("index by_style_") && items[1].2, "{items:?}");
        assert_eq!(items[2], ("index by_style (style)".into(), State::Undeclared, false));
    }

    #[test]
    fn only_a_build_that_nobody_drives_needs_a_step() {
        let needs_step =
            |state| planned(&beers(&["style"]), Some(("by_style", &["style"], state)))[1].2;
        assert!(needs_step(IndexState::Unbuilt(None)));
        assert!(!needs_step(IndexState::Building(None)));
    }
}
