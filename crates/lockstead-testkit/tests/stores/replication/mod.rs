//! The journal, replicas and backups of the embedded store.

mod archiving;
mod following;
mod takeover;
mod unreliable;

use std::path::Path;

use futures_util::{TryStreamExt, future::LocalBoxFuture};
use lockstead::{
    Collection, Store, json,
    replica::{Entry, FileTransport, Follower, Standing},
};
use lockstead_testkit::harness::{Suite, block_on};

type Cases = &'static [(&'static str, for<'a> fn(&'a Path) -> LocalBoxFuture<'a, ()>)];

pub fn add(suite: &mut Suite) {
    for (name, case) in
        [archiving::CASES, following::CASES, takeover::CASES, unreliable::CASES].concat()
    {
        suite.add(format!("replication::{name}"), &[], move || {
            block_on(case(tempfile::tempdir().unwrap().path()))
        });
    }
}

async fn open(folder: &Path, name: &str) -> Store {
    Store::open(folder.join(name).to_str().unwrap()).await.unwrap()
}

fn items(store: &Store) -> Collection {
    store.service("shop").unwrap().collection("items").unwrap()
}

async fn put(store: &Store, key: &str) {
    items(store).upsert(key, json!({})).await.unwrap();
}

async fn has(store: &Store, key: &str) -> bool {
    items(store).get(key).await.unwrap().is_some()
}

async fn standing(store: &Store) -> Standing {
    store.journal().unwrap().standing().await.unwrap()
}

async fn trouble(store: &Store) -> Option<String> {
    let following = standing(store).await.following().cloned().unwrap();
    following.divergence.or(following.trouble)
}

async fn entries(store: &Store) -> Vec<Entry> {
    store.journal().unwrap().since(0).try_collect().await.unwrap()
}

fn follower(replica: &Store, source: &Store) -> Follower {
    Follower::new(replica, FileTransport::new(source.journal().unwrap().path()).unwrap()).unwrap()
}

/// A primary with the document `first`, and a replica of it.
async fn pair(folder: &Path) -> (Store, Store) {
    let primary = open(folder, "primary").await;
    let replica = open(folder, "replica").await;
    put(&primary, "first").await;
    follower(&replica, &primary).catch_up().await.unwrap();
    (primary, replica)
}

async fn assert_converges(replica: &Store, source: &Store) {
    let follower = follower(replica, source);
    follower.catch_up().await.unwrap();
    assert_eq!(follower.verify().await.unwrap().differences, []);
    assert_eq!(trouble(replica).await, None);
}
