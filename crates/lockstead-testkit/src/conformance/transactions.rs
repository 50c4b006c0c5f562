//! Document locks and transactions.

use std::time::Duration;

use futures_util::future::join_all;
use lockstead::{
    Collection, Error,
    ErrorKind::{Conflict, Invalid, LockLost},
    Result, Service, Transaction, json,
};

use super::{Cases, assert_fails, body, export, rows};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::World,
};

pub(super) const CASES: Cases = named_async![
    a_locked_document_makes_every_writer_wait,
    a_document_lock_ends_with_its_document,
    racing_to_create_and_lock_makes_one_document,
    opposite_transfers_neither_deadlock_nor_lose_money,
    a_failed_transaction_writes_nothing,
    a_fence_that_is_given_inside_a_transaction_counts,
    a_transaction_that_stalls_blocks_nobody_for_long_and_commits_nothing,
];

const LOCKABLE: &str = "services.shop.collections.accounts.lockable = true";

async fn a_locked_document_makes_every_writer_wait(world: &World) {
    let accounts = world.declaring(LOCKABLE).await.collection("accounts");
    accounts.insert("a", json!({"by": "nobody"})).await.unwrap();
    let mut locked = accounts.get_and_lock("a").await.unwrap().unwrap();

    // This process declares nothing, and learns from the store that it must wait.
    let other = world.client().await;
    let theirs = other.collection("accounts");
    theirs.upsert("b", json!({})).await.unwrap();
    assert!(body(&theirs, "a").await.is_some());
    let write = world.start(async move { theirs.upsert("a", json!({"by": "other"})).await }).await;
    for by in ["holder", "holder again"] {
        locked.replace(json!({ "by": by })).await.unwrap();
    }
    world.pass(Duration::from_secs(5)).await;
    assert!(write.is_pending());
    locked.release().await.unwrap();
    write.await.unwrap();
    assert_eq!(body(&accounts, "a").await, Some(json!({"by": "other"})));

    assert_fails(
        other.collection("plain").get_and_lock("a").await,
        Invalid,
        "not declared lockable",
    );
}

async fn a_document_lock_ends_with_its_document(world: &World) {
    let client = world.declaring(LOCKABLE).await;
    let accounts = client.collection("accounts");
    let locked = accounts.get_or_create_and_lock("a", json!({})).await.unwrap();
    let next =
        world.start(async move { accounts.get_and_lock("a").await.unwrap().is_none() }).await;
    assert!(next.is_pending());
    locked.delete().await.unwrap();
    assert!(next.await);
    assert!(client.service.locks().await.unwrap().is_empty());
}

async fn racing_to_create_and_lock_makes_one_document(world: &World) {
    let clients = join_all((0..4).map(|_| world.declaring(LOCKABLE))).await;
    let increments = clients.iter().cycle().take(8).map(async |client| {
        let mut locked = client
            .collection("accounts")
            .get_or_create_and_lock("a", json!({"n": 0}))
            .await
            .unwrap();
        let n = locked.document().body.json().unwrap()["n"].as_i64().unwrap();
        locked.replace(json!({"n": n + 1})).await.unwrap();
        locked.release().await.unwrap();
    });
    join_all(increments).await;
    assert_eq!(body(&clients[0].collection("accounts"), "a").await, Some(json!({"n": 8})));
}

fn add(transaction: &mut Transaction, accounts: &Collection, key: &str, amount: i64) -> Result<()> {
    let balance = transaction
        .get(accounts, key)?
        .map_or(0, |body| body.json().unwrap()["balance"].as_i64().unwrap());
    transaction.put(accounts, key, json!({"balance": balance + amount}))
}

async fn transfer(service: Service, from: &'static str, to: &'static str) -> Result<()> {
    let accounts = service.collection("accounts")?;
    let work = async |transaction: &mut Transaction| {
        add(transaction, &accounts, from, -1)?;
        add(transaction, &accounts, to, 1)
    };
    service.transaction([(&accounts, from), (&accounts, to)], work).await
}

async fn opposite_transfers_neither_deadlock_nor_lose_money(world: &World) {
    let clients = world.clients::<3>().await;
    let routes = [("a", "b"), ("b", "a"), ("b", "c"), ("a", "c")].into_iter().cycle().take(16);
    let transfers = clients
        .iter()
        .cycle()
        .zip(routes)
        .map(|(client, (from, to))| transfer(client.service.clone(), from, to));
    for done in join_all(transfers).await {
        done.unwrap();
    }
    let expected = json!([{"balance": -4}, {"balance": -4}, {"balance": 8}]);
    assert_eq!(rows(&clients[0].service, "SELECT balance FROM accounts").await, expected);
}

async fn a_fence_that_is_given_inside_a_transaction_counts(world: &World) {
    let client = world.client().await;
    let accounts = client.collection("accounts");
    let guard = client.service.lock("l").acquire().await.unwrap();
    let fenced = accounts.fenced(&guard);
    let put = |n: i64| {
        let fenced = fenced.clone();
        client.service.transaction([(&accounts, "a")], async move |tx| {
            tx.put(&fenced, "a", json!({ "n": n }))
        })
    };
    put(1).await.unwrap();
    guard.release().await.unwrap();
    let _successor = client.service.lock("l").acquire().await.unwrap();
    assert_fails(put(2).await, LockLost, "fence");
    assert_eq!(body(&accounts, "a").await, Some(json!({ "n": 1 })));
}

async fn a_failed_transaction_writes_nothing(world: &World) {
    let client = world.client().await;
    let accounts = client.collection("accounts");
    let both = [(&accounts, "a"), (&accounts, "b")];
    let gave_up = client.service.transaction(both, async |transaction| {
        add(transaction, &accounts, "a", 1)?;
        Err::<(), _>(Error::invalid("changed my mind"))
    });
    assert_fails(gave_up.await, Invalid, "changed my mind");
    let strayed =
        client.service.transaction(both, async |transaction| add(transaction, &accounts, "c", 1));
    assert_fails(strayed.await, Invalid, "not one that the transaction named");

    let overtaken = client.service.transaction(both, async |transaction| {
        accounts.insert("b", json!({})).await?;
        add(transaction, &accounts, "a", 1)?;
        add(transaction, &accounts, "b", 1)
    });
    assert_fails(overtaken.await, Conflict, "already exists");
    assert_eq!(export(&accounts).await, [r#"{"_id":"b"}"#]);
}

async fn a_transaction_that_stalls_blocks_nobody_for_long_and_commits_nothing(world: &World) {
    let [paused, other] = world.clients().await;
    let mut is_frozen = false;
    paused.faults.set(move |call| {
        is_frozen |= *call == Call::WriteDocuments;
        is_frozen.then_some(Fault::Hang)
    });
    let stalled = world.start(transfer(paused.service.clone(), "a", "b")).await;
    world.pass(Duration::from_secs(5)).await;
    // The successor only reads, so nothing but the fence can stop the stalled commit.
    let accounts = other.collection("accounts");
    let looked = other
        .service
        .transaction([(&accounts, "a")], async |transaction| transaction.get(&accounts, "a"));
    assert_eq!(world.until(looked).await.0.unwrap(), None);

    paused.faults.heal();
    assert_fails(world.until(stalled).await.0, LockLost, "refused");
    assert!(export(&accounts).await.is_empty());
}
