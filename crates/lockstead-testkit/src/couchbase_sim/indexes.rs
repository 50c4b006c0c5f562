//! Indexes: their builds, how they are reported, and which queries may use them.

use std::time::Instant;

use lockstead_core::query::{Comparison, Expr, Function, Quantifier, Test};
use serde_json::{Value, json};

use super::{
    Build, Version,
    state::{Cluster, DEFAULT},
};

/// The message of an index whose build waits for another.
pub(super) const BEHIND: &str = "Encountered transient error. Index will retry building in the background for reason: Build Already In Progress.";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Deferred,
    /// Its build was asked for during another of its collection's, and follows that.
    Behind,
    Building(Instant),
    Online,
    Offline,
}

pub(super) struct Index {
    pub name: String,
    /// The statement that created it.
    pub statement: String,
    /// None, for a primary index. An array key is an `ANY` whose condition is the indexed value.
    pub keys: Vec<Expr>,
    /// These two show in its definition. The simulator's planner makes no use of them.
    pub includes_missing: bool,
    pub ends_with_id: bool,
    pub condition: Option<Expr>,
    pub build: Build,
    pub phase: Phase,
    /// How many copies it should have beyond the first.
    pub replicas: usize,
    /// The nodes that have a copy.
    pub nodes: Vec<usize>,
}

impl Index {
    pub(super) fn is_building(&self) -> bool {
        matches!(self.phase, Phase::Building(_))
            && !matches!(self.build, Build::Queued | Build::Errs(_))
    }

    /// Its state in `system:indexes`, its status in `/indexStatus`, its progress and its message.
    fn standing(&self) -> (&str, &str, u8, Option<&str>) {
        match (self.phase, &self.build) {
            (Phase::Online, _) => ("online", "Ready", 100, None),
            (Phase::Offline, Build::Fails(cause)) => ("offline", "Error", 0, Some(cause)),
            (Phase::Offline, _) => ("offline", "Error", 0, None),
            (_, Build::Queued) => ("scheduled for creation", "Scheduled for Creation", 0, None),
            (Phase::Deferred, _) => ("deferred", "Created", 0, None),
            (Phase::Behind, _) => ("deferred", "Error", 0, Some(BEHIND)),
            (_, Build::Errs(cause)) => ("deferred", "Error", 0, Some(cause)),
            (_, Build::ErrsWhileBuilding(cause)) => ("building", "Error", 0, Some(cause)),
            (_, Build::Paused) => ("building", "Paused", 0, None),
            (_, Build::Stuck(percent)) => ("building", "Building", *percent, None),
            (Phase::Building(since), Build::Takes(time)) => (
                "building",
                "Building",
                (since.elapsed().div_duration_f64(*time) * 100.0).min(99.0) as u8,
                None,
            ),
            (_, Build::Fails(_)) => ("building", "Building", 0, None),
        }
    }

    fn spelt_keys(&self) -> Vec<String> {
        let mut keys: Vec<_> = self.keys.iter().map(respelt).collect();
        if self.includes_missing {
            keys[0] += " INCLUDE MISSING";
        }
        keys.extend(self.ends_with_id.then(|| "(meta().`id`)".to_owned()));
        keys
    }

    /// Whether a query with this condition may use the index.
    pub(super) fn is_eligible(&self, filter: Option<&Expr>) -> bool {
        self.phase == Phase::Online
            && self.keys.first().is_none_or(|key| {
                filter.is_some_and(|filter| holds(filter, &|leaf| constrains(leaf, key)))
            })
            && self.condition.as_ref().is_none_or(|own| {
                filter.is_some_and(|filter| holds(filter, &|leaf| implies(leaf, own)))
            })
    }

    /// How many of its keys the condition narrows.
    pub(super) fn usefulness(&self, filter: Option<&Expr>) -> usize {
        self.keys
            .iter()
            .filter(|key| filter.is_some_and(|filter| holds(filter, &|leaf| constrains(leaf, key))))
            .count()
    }
}

/// Whether every way of meeting a condition passes through a part that `test` accepts.
fn holds(condition: &Expr, test: &dyn Fn(&Expr) -> bool) -> bool {
    match condition {
        Expr::And(parts) => parts.iter().any(|part| holds(part, test)),
        Expr::Or(parts) => parts.iter().all(|part| holds(part, test)),
        leaf => test(leaf),
    }
}

/// Whether a test rules out the documents that lack a key, which its index leaves out.
fn constrains(leaf: &Expr, key: &Expr) -> bool {
    match (leaf, key) {
        _ if let Some((Quantifier::Any, variable, array, condition)) = leaf.as_quantified()
            && let Some((_, own_variable, own_array, element)) = key.as_quantified() =>
        {
            (variable, array) == (own_variable, own_array)
                && holds(condition, &|leaf| constrains(leaf, element))
        }
        (Expr::Compare(_, left, right), _) => **left == *key && matches!(**right, Expr::Literal(_)),
        (Expr::Call(Function::In | Function::Between, arguments), _) => arguments[0] == *key,
        (Expr::Not(test), _) => {
            matches!(&**test, Expr::Is(Test::Missing, operand) if **operand == *key)
        }
        (Expr::Is(Test::Null | Test::Valued, operand), _) => **operand == *key,
        _ => false,
    }
}

fn choices(test: &Expr) -> Option<(&Expr, &[Value])> {
    match test {
        Expr::Compare(Comparison::Equal, subject, value) => match &**value {
            Expr::Literal(value) => Some((subject, std::slice::from_ref(value))),
            _ => None,
        },
        Expr::Call(Function::In, arguments) => match arguments.as_slice() {
            [subject, Expr::Literal(Value::Array(values))] => Some((subject, values)),
            _ => None,
        },
        _ => None,
    }
}

fn implies(leaf: &Expr, condition: &Expr) -> bool {
    match (choices(leaf), choices(condition)) {
        (Some((a, some)), Some((b, all))) => a == b && some.iter().all(|value| all.contains(value)),
        _ => leaf == condition,
    }
}

/// The server reports definitions in a spelling of its own.
fn respelt(expr: &Expr) -> String {
    let quoted = |name: &str| format!("`{}`", name.replace('\\', "\\\\").replace('`', "``"));
    match expr {
        Expr::Variable(name) => quoted(name),
        Expr::Field(parent, name) if **parent == Expr::Document => quoted(name),
        Expr::Field(parent, name) => format!("({}.{})", respelt(parent), quoted(name)),
        _ if let Some((_, variable, array, condition)) = expr.as_quantified() => {
            format!(
                "(distinct (array {} for {} in {} end))",
                respelt(condition),
                quoted(variable),
                respelt(array)
            )
        }
        Expr::Compare(Comparison::Equal, left, right) => {
            format!("({} = {})", respelt(left), respelt(right))
        }
        Expr::Call(Function::In, arguments) => {
            format!("({} in {})", respelt(&arguments[0]), respelt(&arguments[1]))
        }
        other => other.to_string(),
    }
}

impl Cluster {
    /// Brings every build up to the present.
    pub(super) fn advance_builds(&mut self) {
        let building = self
            .collections
            .values()
            .flat_map(|collection| &collection.indexes)
            .filter(|index| index.is_building());
        self.calls.peak_builds = self.calls.peak_builds.max(building.count());
        for indexes in self.collections.values_mut().map(|collection| &mut collection.indexes) {
            for index in indexes.iter_mut() {
                match (index.phase, &index.build) {
                    (Phase::Building(since), Build::Takes(time)) if since.elapsed() >= *time => {
                        index.phase = Phase::Online
                    }
                    (Phase::Building(_), Build::Fails(_)) => index.phase = Phase::Offline,
                    _ => {}
                }
            }
            if !indexes.iter().any(Index::is_building) {
                let behind = indexes.iter_mut().filter(|index| index.phase == Phase::Behind);
                behind.for_each(|index| index.phase = Phase::Building(Instant::now()));
            }
        }
    }

    /// The indexes of the collections on which a user has all of `roles`.
    fn visible_indexes<'a>(
        &'a self,
        user: &'a str,
        roles: &'a [&str],
    ) -> impl Iterator<Item = (&'a [String; 3], &'a Index)> {
        let visible = self
            .collections
            .iter()
            .filter(|(path, _)| roles.iter().all(|role| self.allows(user, role, *path)));
        visible.flat_map(|(path, collection)| {
            collection.indexes.iter().map(move |index| (path, index))
        })
    }

    pub(super) fn index_status(&mut self, user: &str) -> Value {
        self.advance_builds();
        let mut rows = Vec::new();
        for ([bucket, scope, collection], index) in
            self.visible_indexes(user, &["query_manage_index"])
        {
            let (_, status, progress, _) = index.standing();
            for (replica, node) in index.nodes.iter().map(|node| &self.nodes[*node]).enumerate() {
                rows.push(json!({
                    "indexName": index.name, "bucket": bucket, "scope": scope, "collection": collection,
                    "status": status, "progress": progress, "hosts": [node.name()],
                    "replicaId": replica, "numReplica": index.replicas, "stale": !node.is_running,
                }));
            }
        }
        json!({"indexes": rows, "warnings": []})
    }

    /// The rows of `system:indexes`. Those that a user may not see are left out without an error.
    pub(super) fn index_catalog(&self, user: &str) -> Vec<Value> {
        let row = |([bucket, scope, collection], index): (&[String; 3], &Index)| {
            let (state, _, _, message) = index.standing();
            let is_nested = scope != DEFAULT || collection != DEFAULT;
            let mut row = json!({
                "name": index.name, "using": "gsi", "namespace_id": "default", "state": state, "message": message,
                "bucket_id": is_nested.then_some(bucket), "scope_id": is_nested.then_some(scope),
                "keyspace_id": if is_nested { collection } else { bucket },
                "is_primary": index.keys.is_empty().then_some(true),
                "index_key": index.spelt_keys(),
                "condition": index.condition.as_ref().map(respelt),
                "metadata": (self.faults.version == Version::V7_6).then(|| json!({"num_replica": index.replicas})),
            });
            row.as_object_mut().unwrap().retain(|_, field| !field.is_null());
            row
        };
        self.visible_indexes(user, &["query_select", "query_manage_index"]).map(row).collect()
    }
}
