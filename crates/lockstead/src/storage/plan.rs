//! The difference between what is declared and what exists. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use lockstead_core::{
    CollectionName, FieldPath, IndexSpec, Result,
    seam::{
        BuildProgress, Capabilities, IndexState, NamespaceState, Observed, ObservedCollection,
        ObservedIndex, ReadOnlyKind, Record, Step, UserState,
    },
};
use serde::{Deserialize, Serialize};

use super::{CollectionSpec, Declarers, TypeTag, Wanted, manifest::Provision};
use crate::context::{self, Format};

/// One resource.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Resource {
    /// What holds the service's collections, such as a bucket and a scope. It is listed only while
    /// it is not ready.
    Namespace,
    /// The database user that is confined to the service.
    User,
    /// A physical collection.
    Collection { collection: CollectionName },
    /// An index, under the name that it has or will have in the store. That is empty for one that
    /// failed under another declaration.
    Index { collection: CollectionName, name: String, definition: String },
    /// The mark that tells every writer of a collection to take document locks.
    DocumentLocks { collection: CollectionName },
    /// The list of a collection's fields that other services may read.
    PublicView { collection: CollectionName, fields: Vec<FieldPath> },
    /// A schedule of the manifest.
    Schedule { name: String },
    /// Another program's collection, whose name Lockstead cannot use.
    Unnameable { name: String },
}

impl Resource {
    /// The collection that it belongs to, unless it is the whole service's.
    pub fn collection(&self) -> Option<&CollectionName> {
        match self {
            Self::Namespace | Self::User | Self::Schedule { .. } | Self::Unnameable { .. } => None,
            Self::Collection { collection }
            | Self::Index { collection, .. }
            | Self::DocumentLocks { collection }
            | Self::PublicView { collection, .. } => Some(collection),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Namespace => f.write_str("namespace"),
            Self::User => f.write_str("user"),
            Self::Collection { .. } => f.write_str("collection"),
            Self::Schedule { name } => write!(f, "schedule {name}"),
            Self::Unnameable { name } => write!(f, "collection {name:?}"),
            Self::Index { name, definition, .. } if name.is_empty() => {
                write!(f, "index {definition}")
            }
            Self::Index { name, definition, .. } => write!(f, "index {name} {definition}"),
            Self::DocumentLocks { .. } => f.write_str("document locks"),
            Self::PublicView { fields, .. } => {
                let fields: Vec<_> = fields.iter().map(FieldPath::to_string).collect();
                write!(f, "public view ({})", fields.join(", "))
            }
        }
    }
}

/// How a resource stands.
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
    Building { progress: Option<BuildProgress> },
    /// The store has given up on building it.
    Failed,
    /// It exists and nothing here declares it. It is left alone.
    Undeclared,
    /// It exists, and cannot be declared or cannot be dropped. Not even pruning touches it.
    Ignored,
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
    /// Why it has [failed](State::Failed), or is held up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// How it differs from what a declaration would have made, such as an index that is hidden.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// Its kind, if it is a collection that can only be read.
    #[serde(skip)]
    pub(crate) read_only: Option<ReadOnlyKind>,
    #[serde(skip)]
    pub(crate) action: Option<Action>,
    /// The state of its index, if it is one that exists.
    #[serde(skip)]
    pub(crate) observed: Option<IndexState>,
    /// Whether its index has a name that Lockstead gives, and so may be healed.
    #[serde(skip)]
    pub(crate) is_own: bool,
}

impl Item {
    pub(super) fn new(resource: Resource, state: State, action: Option<Action>) -> Self {
        Self {
            resource,
            state,
            cause: None,
            notes: Vec::new(),
            read_only: None,
            action,
            observed: None,
            is_own: false,
        }
    }

    pub(crate) fn schedule(name: String, state: State) -> Self {
        Self::new(Resource::Schedule { name }, state, None)
    }

    /// The item for an index that exists, or for a collection by its index of keys.
    fn built(resource: Resource, observed: &IndexState) -> Self {
        let (state, cause) = match observed {
            IndexState::Ready => (State::Ready, None),
            IndexState::Building(progress) | IndexState::Unbuilt(progress) => {
                (State::Building { progress: *progress }, None)
            }
            IndexState::Waiting => (State::Building { progress: None }, None),
            IndexState::Erring(cause, progress) => {
                (State::Building { progress: *progress }, Some(cause.clone()))
            }
            IndexState::Failed(cause) => (State::Failed, Some(cause.clone())),
        };
        Self { cause, observed: Some(observed.clone()), ..Self::new(resource, state, None) }
    }

    /// How far its build has come.
    pub(crate) fn progress(&self) -> Option<BuildProgress> {
        if let State::Building { progress } = self.state { progress } else { None }
    }

    pub(crate) fn done(&self) -> Option<u64> {
        self.progress().map(|progress| progress.done)
    }

    pub(crate) fn describe(&self, service: &str) -> String {
        match self.resource.collection() {
            Some(collection) => format!("{service}/{collection} {}", self.resource),
            None => format!("{service} {}", self.resource),
        }
    }

    /// Its notes as sentences, if something declares it.
    pub fn warnings(&self, service: &str) -> impl Iterator<Item = String> {
        let notes = self.notes.iter().filter(|_| self.state != State::Undeclared);
        notes.map(move |note| format!("{} {note}", self.describe(service)))
    }

    /// Whether `apply` has anything to do or to wait for here.
    pub fn is_pending(&self) -> bool {
        matches!(self.state, State::Missing | State::Building { .. } | State::Failed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Step(Step),
    /// Creates or extends the user, with the password in this environment variable.
    GrantUser(String),
    /// Writes a record over the one that was observed, if any.
    Publish {
        key: String,
        value: String,
        over: Option<Record>,
    },
}

/// What exists: storage, and the records through which declarations reach other processes.
#[derive(Default)]
pub(crate) struct Actual {
    pub storage: Observed,
    pub capabilities: Capabilities,
    /// `None` if the user is not to be planned.
    pub user: Option<UserState>,
    pub records: BTreeMap<String, Record>,
}

/// What another service needs in order to read a collection.
#[derive(Serialize, Deserialize)]
pub(crate) struct PublishedView {
    pub format: Format,
    pub source: CollectionName,
    pub tag: Option<TypeTag>,
    pub public: Vec<FieldPath>,
    /// Where its publisher had the declaration from. Older records do not say.
    #[serde(default, skip_serializing_if = "context::is_default")]
    pub by: Declarers,
}

impl PublishedView {
    pub(crate) fn of(spec: &CollectionSpec, by: Declarers) -> Self {
        let mut public = spec.public.clone();
        public.sort();
        Self { format: Format, source: spec.source.clone(), tag: spec.tag.clone(), public, by }
    }

    fn shows_the_same_as(&self, other: &Self) -> bool {
        (&self.source, &self.tag, &self.public) == (&other.source, &other.tag, &other.public)
    }
}

/// The keys of views lie between these.
pub(crate) const VIEW_KEYS: [&str; 2] = ["schema/view/", "schema/view0"];

pub(crate) fn view_key(collection: &CollectionName) -> String {
    format!("{}{collection}", VIEW_KEYS[0])
}

pub(crate) fn lockable_key(source: &CollectionName) -> String {
    format!("schema/lockable/{source}")
}

/// Every declared and every observed resource, each before what depends on it.
pub(crate) fn plan(
    provision: &Provision,
    wanted: &[Wanted],
    observed: &Actual,
) -> Result<Vec<Item>> {
    let desired: Vec<_> = wanted.iter().map(|one| &one.spec).collect();
    let Observed { namespace, collections, unnameable } = &observed.storage;
    let sources: BTreeSet<_> =
        desired.iter().map(|spec| &spec.source).chain(collections.keys()).collect();
    let mut items = Vec::new();
    if !desired.is_empty() || provision.password_env.is_some() {
        let create = Action::Step(Step::CreateNamespace(provision.settings));
        items.extend(match namespace {
            NamespaceState::Absent => {
                Some(Item::new(Resource::Namespace, State::Missing, Some(create)))
            }
            NamespaceState::Starting => {
                Some(Item::new(Resource::Namespace, State::Building { progress: None }, None))
            }
            NamespaceState::Ready => None,
        });
    }
    // A type that shares its physical collection has nothing but its view to be removed.
    for (key, record) in &observed.records {
        let Some(Ok(collection)) = key.strip_prefix(VIEW_KEYS[0]).map(str::parse) else { continue };
        if desired.iter().all(|spec| spec.name != collection)
            && let PublishedView { public: fields, source, .. } = context::decode(record)?
            && !fields.is_empty()
            && (source != collection || desired.iter().any(|spec| spec.source == source))
        {
            items.push(Item::new(
                Resource::PublicView { collection, fields },
                State::Undeclared,
                None,
            ));
        }
    }
    for source in sources {
        let specs: Vec<_> = desired.iter().filter(|spec| spec.source == *source).collect();
        let existing = collections.get(source);
        let first = items.len();
        let resource = Resource::Collection { collection: source.clone() };
        let mut item = match existing.and_then(|existing| existing.key_index.as_ref()) {
            _ if specs.is_empty() && existing.is_some_and(|existing| existing.is_permanent) => {
                let cause = Some("the store needs it, so it is never dropped".into());
                Item { cause, ..Item::new(resource, State::Ignored, None) }
            }
            _ if specs.is_empty() => Item::new(resource, State::Undeclared, None),
            state @ (None | Some(IndexState::Failed(_))) => {
                let create = Action::Step(Step::CreateCollection(source.clone()));
                Item {
                    observed: state.cloned(),
                    ..Item::new(resource, State::Missing, Some(create))
                }
            }
            Some(state) => Item::built(resource, state),
        };
        if let Some(existing) = existing {
            item.notes = existing.notes().collect();
            item.read_only = existing.read_only;
        }
        items.push(item);

        let declared = specs
            .iter()
            .map(|spec| spec.physical_indexes(observed.capabilities.narrows_indexes))
            .collect::<Result<Vec<_>>>()?;
        let indexes = existing.map_or(&[][..], |existing| &existing.indexes);
        items.extend(plan_indexes(source, &declared.concat(), indexes)?);
        if let Some(existing) = existing {
            add_build(source, &mut items[first..], existing);
        }

        if specs.iter().any(|spec| spec.lockable) {
            let resource = Resource::DocumentLocks { collection: source.clone() };
            items.push(published(
                resource,
                lockable_key(source),
                serde_json::json!({ "format": Format::<1> }).to_string(),
                observed,
            ));
        }
        for one in wanted.iter().filter(|one| one.spec.source == *source) {
            items.extend(plan_view(one, observed)?);
        }
    }
    for name in unnameable {
        let item = Item::new(Resource::Unnameable { name: name.clone() }, State::Ignored, None);
        items.push(Item { cause: Some("Lockstead cannot use its name".into()), ..item });
    }
    // Last, because a store may refuse a role on what does not exist.
    if let Some((variable, user)) = provision.password_env.as_ref().zip(observed.user) {
        items.extend(match user {
            UserState::Unsupported => None,
            UserState::Ready => Some(Item::new(Resource::User, State::Ready, None)),
            UserState::Absent | UserState::WithoutAccess => Some(Item::new(
                Resource::User,
                State::Missing,
                Some(Action::GrantUser(variable.clone())),
            )),
        });
    }
    Ok(items)
}

/// Gives the first item of a collection that waits for a build the one step that builds them all.
fn add_build(collection: &CollectionName, items: &mut [Item], existing: &ObservedCollection) {
    let is_unbuilt = |item: &&mut Item| {
        let state = match &item.resource {
            Resource::Index { name, .. } => {
                existing.indexes.iter().find(|index| index.name == *name).map(|index| &index.state)
            }
            _ => existing.key_index.as_ref(),
        };
        item.is_pending() && matches!(state, Some(IndexState::Unbuilt(_)))
    };
    let mut unbuilt: Vec<_> = items.iter_mut().filter(is_unbuilt).collect();
    let names = unbuilt.iter().filter_map(|item| match &item.resource {
        Resource::Index { name, .. } => Some(name.clone()),
        _ => None,
    });
    let step = Step::BuildIndexes(collection.clone(), names.collect());
    if let Some(first) = unbuilt.first_mut() {
        first.action = Some(Action::Step(step));
    }
}

/// The item for a collection's public view, if it has or needs one.
///
/// A view is withdrawn by publishing an empty one. A declaration without public fields does that only
/// if it is from everywhere that the view was: a manifest's silence does not undo what code has said.
fn plan_view(Wanted { spec, declarers }: &Wanted, observed: &Actual) -> Result<Option<Item>> {
    let key = view_key(&spec.name);
    let over = observed.records.get(&key).cloned();
    let current: Option<PublishedView> = over.as_ref().map(context::decode).transpose()?;
    let view = PublishedView::of(spec, *declarers);
    let resource = |view: &PublishedView| Resource::PublicView {
        collection: spec.name.clone(),
        fields: view.public.clone(),
    };
    let may_withdraw = |current: &PublishedView| {
        current.public.is_empty() || current.by.any() && declarers.includes(current.by)
    };
    Ok(match current {
        None if view.public.is_empty() => None,
        Some(current) if current.shows_the_same_as(&view) => {
            Some(Item::new(resource(&view), State::Ready, None))
        }
        Some(current) if view.public.is_empty() && !may_withdraw(&current) => {
            Some(Item::new(resource(&current), State::Undeclared, None))
        }
        _ => {
            let publish = Action::Publish { key, value: context::encode(&view), over };
            Some(Item::new(resource(&view), State::Missing, Some(publish)))
        }
    })
}

fn published(resource: Resource, key: String, value: String, observed: &Actual) -> Item {
    match observed.records.get(&key) {
        Some(record) if record.value == value => Item::new(resource, State::Ready, None),
        over => Item::new(
            resource,
            State::Missing,
            Some(Action::Publish { key, value, over: over.cloned() }),
        ),
    }
}

/// An index that does a declared one's job is adopted, whatever its name. If a declared name is
/// taken by a different index, the new one is built beside it.
fn plan_indexes(
    collection: &CollectionName,
    wanted: &[IndexSpec],
    existing: &[ObservedIndex],
) -> Result<Vec<Item>> {
    let resource = |name: &str, definition: String| Resource::Index {
        collection: collection.clone(),
        name: name.to_owned(),
        definition,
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
            .min_by_key(|index| (index.state != IndexState::Ready, index.differences.len()));
        let beside =
            format!("{name:.100}_{:.8}", blake3::hash(shape.to_string().as_bytes()).to_hex());
        let is_own =
            adopted.is_some_and(|index| index.name == name.as_str() || index.name == beside);
        let name = match adopted {
            Some(index) => index.name.clone(),
            None if taken.insert(name.to_string()) => name.to_string(),
            None => beside,
        };
        let resource = resource(&name, shape.to_string());
        items.push(match adopted {
            Some(index) => Item {
                is_own,
                notes: index.differences.clone(),
                ..Item::built(resource, &index.state)
            },
            None => {
                let spec = IndexSpec { name: name.parse()?, shape: shape.clone() };
                Item::new(
                    resource,
                    State::Missing,
                    Some(Action::Step(Step::CreateIndex(collection.clone(), spec))),
                )
            }
        });
    }
    for index in
        existing.iter().filter(|index| !wanted.iter().any(|spec| index.serves(&spec.shape)))
    {
        let definition = index
            .shape
            .as_ref()
            .map_or_else(|| "(of another kind)".to_owned(), ToString::to_string);
        let item = Item::new(resource(&index.name, definition), State::Undeclared, None);
        items.push(Item { notes: index.differences.clone(), ..item });
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared(spec: &CollectionSpec) -> [Wanted; 1] {
        [Wanted { spec: spec.clone(), declarers: Declarers::MANIFEST }]
    }

    #[test]
    fn silence_withdraws_a_view_only_where_it_was_declared() {
        let manifest = Declarers::MANIFEST;
        let code = Declarers::CODE;
        let silent = CollectionSpec::new("beers".parse().unwrap());
        let public = CollectionSpec { public: vec!["name".parse().unwrap()], ..silent.clone() };
        for (published_by, declarers, expected) in [
            (manifest, manifest, State::Missing),
            (code, manifest.and(code), State::Missing),
            (code, manifest, State::Undeclared),
            (Declarers::SHARED, manifest.and(code), State::Undeclared),
            (Declarers::NONE, manifest, State::Undeclared),
        ] {
            let key = view_key(&silent.name);
            let value = context::encode(&PublishedView::of(&public, published_by));
            let record =
                Record { key: key.clone(), version: lockstead_core::seam::Version(1), value };
            let actual = Actual { records: [(key, record)].into(), ..Actual::default() };
            let item = plan_view(&Wanted { spec: silent.clone(), declarers }, &actual).unwrap();
            assert_eq!(item.unwrap().state, expected, "{published_by:?}, {declarers:?}");
        }
    }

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
            let index = ObservedIndex::new(name.into(), shape, state);
            actual
                .storage
                .collections
                .insert(spec.name.clone(), ObservedCollection::keyed(vec![index]));
        }
        let items = plan(&Provision::default(), &declared(spec), &actual).unwrap();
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
        for state in
            [IndexState::Building(None), IndexState::Waiting, IndexState::Failed("no".into())]
        {
            assert!(!needs_step(state));
        }
    }

    #[test]
    fn one_step_builds_every_declared_index_of_a_collection_and_no_other() {
        let spec = beers(&["style"]).index("by_abv", &["abv"]).unwrap();
        let all = spec.clone().index("theirs", &["name"]).unwrap().indexes;
        let indexes = all.into_iter().map(|IndexSpec { name, shape }| {
            ObservedIndex::new(name.into(), Some(shape), IndexState::Unbuilt(None))
        });
        let existing = ObservedCollection {
            key_index: Some(IndexState::Unbuilt(None)),
            indexes: indexes.collect(),
            ..ObservedCollection::default()
        };
        let mut actual = Actual::default();
        actual.storage.collections.insert(spec.name.clone(), existing);
        let items = plan(&Provision::default(), &declared(&spec), &actual).unwrap();
        let actions: Vec<_> = items.into_iter().filter_map(|item| item.action).collect();
        let build = Step::BuildIndexes(spec.name, vec!["by_style".into(), "by_abv".into()]);
        assert_eq!(actions, [Action::Step(build)]);
    }

    #[test]
    fn the_namespace_comes_first_and_the_user_last() {
        let provision = Provision { password_env: Some("P".into()), ..Provision::default() };
        let mut actual = Actual { user: Some(UserState::WithoutAccess), ..Actual::default() };
        actual.storage.namespace = NamespaceState::Absent;
        let items = plan(&provision, &declared(&beers(&["style"])), &actual).unwrap();
        let names: Vec<_> = items.iter().map(|item| item.resource.to_string()).collect();
        assert_eq!(names, ["namespace", "collection", "index by_style (style)", "user"]);
    }
}
