//! The conformance suite: what Lockstead promises, as tests that never ask which store they are on.

mod busy;
mod copy;
mod detached;
mod documents;
mod election;
mod fences;
mod lock_faults;
mod locks;
mod manager;
mod minimum_hold;
mod monitor;
mod mutations;
mod placement;
mod queries;
mod query_generator;
mod random_queries;
mod register;
mod repositories;
mod schedules;
mod schema;
mod transactions;
mod transfer;
mod views;
mod workflow_cost;
mod workflow_faults;
mod workflows;

use futures_util::{TryStreamExt, future::LocalBoxFuture};
use lockstead::{
    Collection, ErrorKind, Result, Service, Value,
    lock::{Guard, Lock},
    query::Parameters,
    transfer::{ImportFailure, ImportOptions, Imported},
};

use crate::{
    harness::{Suite, block_on},
    world::{Connect, Started, UniqueIndexes, World},
};

/// Named tests.
pub type Cases = &'static [(&'static str, for<'a> fn(&'a World) -> LocalBoxFuture<'a, ()>)];

const GROUPS: &[(&str, Cases)] = &[
    ("register", register::CASES),
    ("documents", documents::CASES),
    ("schema", schema::CASES),
    ("manager", manager::CASES),
    ("placement", placement::CASES),
    ("queries", queries::CASES),
    ("queries", random_queries::CASES),
    ("mutations", mutations::CASES),
    ("views", views::CASES),
    ("repositories", repositories::CASES),
    ("repositories", repositories::statements::CASES),
    ("repositories", repositories::types::CASES),
    ("repositories", repositories::writes::CASES),
    ("transfer", transfer::CASES),
    ("copy", copy::CASES),
    ("locks", locks::CASES),
    ("locks", lock_faults::CASES),
    ("locks", detached::CASES),
    ("locks", minimum_hold::CASES),
    ("fences", fences::CASES),
    ("busy", busy::CASES),
    ("transactions", transactions::CASES),
    ("election", election::CASES),
    ("workflows", workflows::CASES),
    ("workflows", workflow_faults::CASES),
    ("workflows", workflow_cost::CASES),
    ("schedules", schedules::CASES),
    ("monitor", monitor::CASES),
];

/// Adds the whole suite for one back end. `empty_store` is called once a test, outside any runtime.
pub fn add(
    suite: &mut Suite,
    backend: &str,
    needs: &[&str],
    unique_indexes: UniqueIndexes,
    empty_store: impl Fn() -> Connect + Clone + Send + 'static,
) {
    let long = (backend == "model").then_some(&("schedules", schedules::LONG_CASES));
    for (group, cases) in GROUPS.iter().chain(long) {
        for (name, case) in *cases {
            let empty_store = empty_store.clone();
            suite.add(format!("{backend}::{group}::{name}"), needs, move || {
                let world = World::new(empty_store(), unique_indexes);
                block_on(async {
                    case(&world).await;
                    world.close().await;
                });
            });
        }
    }
}

/// Asserts that a call failed in a certain way, with a message that has `phrase` in it.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, phrase: &str) {
    let Err(error) = result else {
        panic!("expected {kind:?} about {phrase:?}, but the call succeeded")
    };
    assert!(
        error.kind() == kind && error.to_string().contains(phrase),
        "expected {kind:?} about {phrase:?}, got {error:?}"
    );
}

/// The body of a document, if it exists.
pub async fn body(collection: &Collection, key: &str) -> Option<Value> {
    collection.get(key).await.unwrap().map(|document| document.body.json().unwrap().clone())
}

/// The rows of a statement, as one array.
pub async fn rows(service: &Service, statement: &str) -> Value {
    service.query(statement, &Parameters::new()).unwrap().all().await.unwrap().into()
}

/// Imports text with the default options.
pub async fn import(
    collection: &Collection,
    text: impl Into<String>,
) -> Result<Imported, ImportFailure> {
    collection.import(std::io::Cursor::new(text.into()), ImportOptions::default(), |_| {}).await
}

/// The lines that a collection exports.
pub async fn export(collection: &Collection) -> Vec<String> {
    collection.export().await.unwrap().try_collect().await.unwrap()
}

/// Whether the store has no unique indexes. If so, asserts that it refuses the one that `service`
/// declares, names the way out, and creates nothing.
async fn refuses_unique_index(world: &World, service: &Service) -> bool {
    if world.unique_indexes == UniqueIndexes::Enforced {
        return false;
    }
    let backend = world.backend().await;
    let namespace = world.namespace();
    let before = backend.observe(&namespace, None).await.unwrap();
    assert_fails(service.plan().await, ErrorKind::Invalid, "no unique indexes");
    let applied = service.apply(std::time::Duration::from_secs(60), |_| {}).await;
    assert_fails(applied, ErrorKind::Invalid, "the document's key");
    assert_eq!(backend.observe(&namespace, None).await.unwrap(), before);
    true
}

/// Starts waiting for a lock.
async fn queue(world: &World, lock: Lock) -> Started<Guard> {
    world.start(async move { lock.acquire().await.unwrap() }).await
}
