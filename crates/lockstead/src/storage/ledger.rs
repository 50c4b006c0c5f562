//! What a service's processes tell each other about its storage, in one record. Pure.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use lockstead_core::{CollectionName, Error, ErrorKind, IndexShape, Result, seam::ReadOnlyKind};
use serde::{Deserialize, Serialize};

use super::{Budget, Item, Resource, State, Wanted};
use crate::context::{Format, millis};

pub(crate) const LEDGER_KEY: &str = "schema/ledger";

/// How often a failed or stuck index is dropped and created again.
pub(super) const MAX_HEALS: u32 = 3;

/// Whether declared storage can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// It can.
    Ready,
    /// This process or another is working on it.
    Reconciling,
    /// It cannot be made ready until somebody acts on the cause.
    Failed(Error),
}

/// Names a need, the same in every process and on every store. As it is stored, it is a
/// collection's name, and for a part of the collection a space and that part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct NeedId(String);

impl NeedId {
    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn collection(&self) -> &str {
        self.0.split_once(' ').map_or(&self.0, |(collection, _)| collection)
    }

    /// Whether it names a public view, and so ends in a hash of the view's fields.
    pub(super) fn is_view(&self) -> bool {
        self.0[self.collection().len()..].starts_with(" view ")
    }

    /// What it names, as far as the id tells.
    fn resource(&self) -> Option<Resource> {
        let collection: CollectionName = self.collection().parse().ok()?;
        Some(match self.0.split_once(' ') {
            None => Resource::Collection { collection },
            Some((_, "locks")) => Resource::DocumentLocks { collection },
            Some(_) if self.is_view() => Resource::PublicView { collection, fields: Vec::new() },
            Some((_, definition)) => Resource::Index {
                collection,
                name: String::new(),
                definition: definition.to_owned(),
            },
        })
    }

    fn is_array_index(&self) -> bool {
        self.0.contains("[]")
    }
}

impl Borrow<str> for NeedId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// One thing that a declaration needs. Declarations that overlap have needs in common.
#[derive(Clone, Debug)]
pub(super) struct Need {
    pub id: NeedId,
    /// The [`label`] of the item that meets it.
    pub label: String,
    pub source: CollectionName,
}

/// Names an item without regard to the name that its index has in the store.
pub(super) fn label(item: &Item) -> String {
    match &item.resource {
        Resource::Index { collection, definition, .. } => format!("{collection} {definition}"),
        Resource::DocumentLocks { collection } => format!("{collection} locks"),
        Resource::PublicView { collection, .. } => format!("{collection} view"),
        Resource::Collection { collection } => collection.to_string(),
        whole_service => format!(" {whole_service}"),
    }
}

/// `narrows` is what the store says of its indexes. It affects only labels.
pub(super) fn needs(wanted: &[Wanted], narrows: bool) -> Result<Vec<Need>> {
    let mut needs = Vec::new();
    for Wanted { spec, declarers } in wanted {
        let source = &spec.source;
        let mut add = |id: String, label: String| {
            needs.push(Need { id: NeedId(id), label, source: source.clone() })
        };
        add(source.to_string(), source.to_string());
        let index = |shape: &IndexShape| format!("{source} {shape}");
        for (exact, stored) in
            spec.physical_indexes(true)?.iter().zip(spec.physical_indexes(narrows)?)
        {
            add(index(&exact.shape), index(&stored.shape));
        }
        if spec.lockable {
            add(format!("{source} locks"), format!("{source} locks"));
        }
        if declarers.any() {
            let view = serde_json::json!([source, spec.tag, BTreeSet::from_iter(&spec.public)])
                .to_string();
            add(
                format!("{} view {:.12}", spec.name, blake3::hash(view.as_bytes()).to_hex()),
                format!("{} view", spec.name),
            );
        }
    }
    Ok(needs)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Ledger {
    format: Format,
    /// The needs that were met when last looked at.
    pub(super) ready: BTreeSet<NeedId>,
    /// The needs that are under way, each with the progress last seen.
    pub(super) pending: BTreeMap<NeedId, Pending>,
    /// What only an explicit `apply` tries again, so that no process repeats a doomed build.
    pub(super) failed: BTreeMap<NeedId, (ErrorKind, String)>,
    pub(super) heals: BTreeMap<NeedId, u32>,
    /// When each collection was last looked at, by wall clock, and by which client.
    pub(super) looked: BTreeMap<CollectionName, (u64, u64)>,
    /// The collections that were of a kind that can only be read.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) read_only: BTreeMap<CollectionName, ReadOnlyKind>,
    /// Indexes of arrays that were ready before a pruning. They tell how an index was declared.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    array_indexes: BTreeSet<NeedId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Pending {
    pub done: Option<u64>,
    #[serde(default)]
    pub total: Option<u64>,
    /// When that last changed, by wall clock. Only for people to read.
    pub since: u64,
    /// Why the latest attempt failed, if another may succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub setback: Option<String>,
}

impl Ledger {
    pub(super) fn readiness(&self, needs: &[Need]) -> Readiness {
        match needs.iter().find_map(|need| self.failed.get(&need.id)) {
            Some((kind, cause)) => Readiness::Failed(Error::new(
                *kind,
                format!("{cause}; mend that, then apply again"),
            )),
            None if needs.iter().all(|need| self.ready.contains(&need.id)) => Readiness::Ready,
            None => Readiness::Reconciling,
        }
    }

    /// The needs that somebody has to work on.
    pub(super) fn open<'a>(&self, needs: &'a [Need]) -> impl Iterator<Item = &'a Need> {
        needs
            .iter()
            .filter(|need| !self.ready.contains(&need.id) && !self.failed.contains_key(&need.id))
    }

    /// Why the latest attempt at one of these needs failed, if it did.
    pub(super) fn setback(&self, needs: &[Need]) -> Option<&str> {
        needs.iter().find_map(|need| self.pending.get(&need.id)?.setback.as_deref())
    }

    /// The first of some shapes that an index of this collection was declared with.
    pub(super) fn declared_among<'a>(
        &self,
        collection: &CollectionName,
        shapes: &'a [IndexShape],
    ) -> Option<&'a IndexShape> {
        [&self.ready, &self.array_indexes].into_iter().find_map(|ids| {
            shapes.iter().find(|shape| {
                // The id of one type's index goes on with its tags.
                let start = format!("{collection} {shape}");
                ids.range(NeedId(start.clone())..).next().is_some_and(|id| id.0.starts_with(&start))
            })
        })
    }

    /// Who looked at a collection less than `period` ago, if anybody did.
    pub(super) fn looked_within(
        &self,
        source: &CollectionName,
        period: Duration,
        wall: Duration,
    ) -> Option<u64> {
        self.looked
            .get(source)
            .filter(|(at, _)| at.abs_diff(millis(wall)) < millis(period))
            .map(|(_, client)| *client)
    }

    /// Forgets everything about storage that has been removed, so that whoever needs it looks again.
    pub(super) fn forget(&mut self, removed: &Resource) {
        let Some(collection) = removed.collection() else { return };
        // The views that were published are what keeps an old version from publishing its own again.
        let keeps_views = !matches!(removed, Resource::Collection { .. });
        let is_other =
            |id: &NeedId| id.collection() != collection.as_str() || keeps_views && id.is_view();
        let forgotten = self.ready.extract_if(.., |id| !is_other(id));
        self.array_indexes.extend(forgotten.filter(NeedId::is_array_index));
        if let Resource::Collection { .. } = removed {
            self.array_indexes.retain(is_other);
            self.read_only.remove(collection);
        }
        self.pending.retain(|id, _| is_other(id));
        self.failed.retain(|id, _| is_other(id));
        self.heals.retain(|id, _| is_other(id));
        self.looked.remove(collection);
    }

    /// Adds to a fresh look the failures that other declarations have met.
    pub(super) fn add_other_failures(&self, items: &mut Vec<Item>, needs: &[Need]) {
        for (id, (_, cause)) in &self.failed {
            let is_ours = needs.iter().any(|need| need.id == *id);
            if let Some(resource) = id.resource().filter(|_| !is_ours) {
                let cause = Some(cause.clone());
                insert(items, Item { cause, ..Item::new(resource, State::Failed, None) });
            }
        }
    }

    /// The collections and indexes that processes take for ready, and that a fresh look lacks.
    pub(super) fn lost(&self, items: &[Item]) -> Vec<(NeedId, Resource)> {
        let present: BTreeSet<_> =
            items.iter().filter_map(|item| outline(&item.resource)).collect();
        let is_lost =
            |resource: &Resource| outline(resource).is_some_and(|own| !present.contains(&own));
        let ready = self.ready.iter().filter_map(|id| Some((id.clone(), id.resource()?)));
        ready.filter(|(_, resource)| is_lost(resource)).collect()
    }

    /// Adds those to the look.
    pub(super) fn add_lost(&self, items: &mut Vec<Item>) {
        for (_, resource) in self.lost(items) {
            let cause =
                "something else dropped it; `apply` brings it back, and `apply --prune` forgets it";
            insert(
                items,
                Item { cause: Some(cause.into()), ..Item::new(resource, State::Missing, None) },
            );
        }
    }

    /// Adds to a fresh look at the store what only the ledger knows: why an index is missing, and
    /// how long a build has stood still.
    pub(super) fn annotate(
        &self,
        items: &mut [Item],
        needs: &[Need],
        budget: &Budget,
        wall: Duration,
    ) {
        for item in items.iter_mut().filter(|item| item.is_pending()) {
            let Some(Need { id, .. }) = needs.iter().find(|need| need.label == label(item)) else {
                continue;
            };
            let still = self
                .pending
                .get(id)
                .filter(|pending| pending.done.is_some() && pending.done == item.done());
            let still = still.map(|pending| {
                Duration::from_secs(millis(wall).saturating_sub(pending.since) / 1000)
            });
            let stuck = still.filter(|still| *still >= budget.stuck_after / 2);
            let notes = [
                item.cause.take(),
                self.pending.get(id).and_then(|pending| pending.setback.clone()),
                stuck.map(|still| format!("no progress for {}", humantime::format_duration(still))),
                self.heals
                    .get(id)
                    .map(|heals| format!("started again {heals} of {MAX_HEALS} times")),
            ];
            item.cause = notes.into_iter().flatten().reduce(|all, note| format!("{all}; {note}"));
            if let Some((_, cause)) = self.failed.get(id) {
                item.state = State::Failed;
                item.cause = Some(cause.clone());
            }
        }
    }
}

/// As much of a collection or an index as its declaration and any store's description agree on.
/// MongoDB does not say which field is an array, and stores differ in narrowing an index to a type.
fn outline(resource: &Resource) -> Option<String> {
    match resource {
        Resource::Collection { collection } => Some(collection.to_string()),
        Resource::Index { collection, definition, .. } => {
            let shape = definition.split(" among ").next()?;
            Some(format!("{collection} {}", shape.replace("[]", "")))
        }
        _ => None,
    }
}

/// Puts an item after the others of its collection.
fn insert(items: &mut Vec<Item>, item: Item) {
    let last =
        items.iter().rposition(|other| other.resource.collection() == item.resource.collection());
    items.insert(last.map_or(items.len(), |place| place + 1), item);
}
