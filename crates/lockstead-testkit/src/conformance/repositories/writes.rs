//! Writing through a repository: revisions, fences, transactions, and what a save keeps.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use lockstead::{
    Document, Error,
    ErrorKind::{Conflict, Invalid, LockLost, NotFound, OutcomeUnknown},
    Fields, Result, Value, json, repository,
};
use serde::{Deserialize, Serialize};

use super::{Beer, Beers, Brewery, Counter, Style, beer, cellar, ids};
use crate::{
    conformance::{Cases, assert_fails, body, export},
    faults::{Call, Fault},
    named_async,
    world::World,
};

pub(in crate::conformance) const CASES: Cases = named_async![
    a_save_checks_the_revision,
    concurrent_updates_all_count,
    an_update_gives_up_and_never_repeats_an_unknown_outcome,
    a_lost_fence_refuses_every_write,
    a_batch_and_a_transaction_are_all_or_nothing,
    a_locked_document_makes_writers_wait,
    every_kind_of_save_keeps_what_the_struct_does_not_know,
    aliases_and_flattened_fields_survive_a_save,
];

async fn a_save_checks_the_revision(world: &World) {
    let (_client, beers) = cellar(world).await;
    let mut mine = beers.find_by_name("100% Malt").await.unwrap().unwrap();
    let mut stale = beers.get("a").await.unwrap().unwrap();
    for in_stock in [20, 21] {
        mine.in_stock = in_stock;
        beers.save(&mut mine).await.unwrap();
    }
    assert_fails(beers.save(&mut stale).await, Conflict, "has changed");
    assert_fails(beers.replace(&stale, stale.revision()).await, Conflict, "has changed");
    assert_fails(beers.delete_at("a", stale.revision()).await, Conflict, "has changed");
    assert_eq!(*beers.get("a").await.unwrap().unwrap(), *mine);

    mine.id = "z".into();
    assert_fails(beers.save(&mut mine).await, Invalid, "was changed to");
    beers.delete_at("a", mine.revision()).await.unwrap();
    assert!(beers.get("a").await.unwrap().is_none());
    assert!(beers.delete("b").await.unwrap() && !beers.delete("b").await.unwrap());
    assert_fails(beers.update("b", |_| {}).await, NotFound, "does not exist");
}

async fn concurrent_updates_all_count(world: &World) {
    let (_client, beers) = cellar(world).await;
    let tasks = (0..12).map(|_| {
        let beers = beers.clone();
        tokio::spawn(async move { beers.update("d", |beer| beer.in_stock += 1).await.unwrap() })
    });
    let counts = join_all(tasks).await.into_iter().map(|beer| beer.unwrap().in_stock);
    assert_eq!(counts.collect::<BTreeSet<_>>(), (2..=13).collect());
}

async fn an_update_gives_up_and_never_repeats_an_unknown_outcome(world: &World) {
    let (client, beers) = cellar(world).await;
    client.faults.once(|call| *call == Call::WriteDocuments, Fault::LoseReply);
    assert_fails(
        beers.update("d", |beer| beer.in_stock += 1).await,
        OutcomeUnknown,
        "may or may not",
    );
    let refuse = |beer: &mut Beer| {
        beer.in_stock = 0;
        Err(Error::invalid("sold out"))
    };
    assert_fails(beers.try_update("d", refuse).await, Invalid, "sold out");
    assert_eq!(beers.get("d").await.unwrap().unwrap().in_stock, 2);

    // A rival gets in before every write.
    let rival = world.client().await.service.repository::<Beer>().await.unwrap();
    let (tried, mut attempts) = tokio::sync::mpsc::unbounded_channel();
    let update = beers.update("d", |_| {
        client.faults.once(|call| *call == Call::WriteDocuments, Fault::Hang);
        tried.send(()).unwrap();
    });
    let interfere = async {
        while attempts.recv().await.is_some() {
            rival.update("d", |beer| beer.in_stock += 1).await.unwrap();
            client.faults.heal();
        }
    };
    tokio::select! {
        result = update => assert_fails(result, Conflict, "gave up after 32 attempts"),
        () = interfere => unreachable!(),
    }
}

async fn a_lost_fence_refuses_every_write(world: &World) {
    let (client, beers) = cellar(world).await;
    let guard = client.service.lock("quota").acquire().await.unwrap();
    let fenced = beers.fenced(&guard);
    let new = beer("e", "New", Style::Ale, 0);
    let mut stored = fenced.update("a", |beer| beer.in_stock = 0).await.unwrap();
    guard.release().await.unwrap();

    let before = export(beers.collection()).await;
    assert_fails(fenced.insert(&new).await, LockLost, "");
    assert_fails(fenced.upsert(&new).await, LockLost, "");
    assert_fails(fenced.overwrite(&new).await, LockLost, "");
    assert_fails(fenced.save(&mut stored).await, LockLost, "");
    assert_fails(fenced.update("a", |beer| beer.in_stock = 1).await, LockLost, "");
    assert_fails(fenced.delete("a").await, LockLost, "");
    assert_fails(fenced.delete_by_style(Style::Ale).await, LockLost, "");
    assert_fails(client.service.batch().insert_typed(&fenced, &new).commit().await, LockLost, "");
    assert_eq!(export(beers.collection()).await, before);
}

async fn a_batch_and_a_transaction_are_all_or_nothing(world: &World) {
    let (client, beers) = cellar(world).await;
    let service = &client.service;
    let new = beer("e", "New", Style::Ale, 0);
    let stale = beers.get("a").await.unwrap().unwrap();
    let current = beers.update("a", |beer| beer.in_stock = 6).await.unwrap();
    let batch = || service.batch().overwrite_typed(&beers, &new).delete_typed(&beers, "b");
    assert_fails(batch().save_typed(&beers, &stale).commit().await, Conflict, "has changed");
    assert_eq!(ids(beers.find_all().await), "abcd");
    batch().delete_typed_at(&beers, "a", current.revision()).commit().await.unwrap();
    assert_eq!(ids(beers.find_all().await), "cde");

    for (key, is_taken, after) in [("e", true, "cde"), ("f", false, "cef")] {
        let entries = ["c", "d", key].map(|key| beers.entry(key).unwrap());
        let result = service.transaction(entries, async |transaction| {
            let moved = transaction.get_typed(&beers, "d")?.unwrap().in_stock;
            transaction.update_typed(&beers, "c", |beer| beer.in_stock += moved)?;
            transaction.delete_typed(&beers, "d")?;
            transaction.insert_typed(&beers, &beer(key, "Newer", Style::Ale, 0))
        });
        assert_eq!(result.await.err().map(|e| e.kind()), is_taken.then_some(Conflict));
        assert_eq!(ids(beers.find_all().await), after);
    }
    assert_eq!(beers.get("c").await.unwrap().unwrap().in_stock, 8);
}

async fn a_locked_document_makes_writers_wait(world: &World) {
    let [holder, writer] = world.clients().await;
    let counters = holder.service.repository::<Counter>().await.unwrap();
    let theirs = writer.service.repository::<Counter>().await.unwrap();
    assert!(counters.get_and_lock(&7).await.unwrap().is_none());
    let mut locked =
        counters.get_or_create_and_lock(&Counter { number: 7, count: 1 }).await.unwrap();
    let doubling = world.start(async move { theirs.update(&7, |c| c.count *= 2).await }).await;
    locked.count += 10;
    locked.save().await.unwrap();
    assert!(doubling.is_pending());
    locked.release().await.unwrap();
    assert_eq!(world.until(doubling).await.0.unwrap().count, 22);

    counters.get_and_lock(&7).await.unwrap().unwrap().delete().await.unwrap();
    assert!(counters.get(&7).await.unwrap().is_none());
}

/// One declaration under two names in Rust.
#[derive(Clone, Debug, Serialize, Deserialize, Document)]
#[document(collection = "orders", lockable, index(lines[].sku))]
struct OldOrder {
    #[document(key)]
    id: String,
    edits: i32,
    weight: f64,
    note: Option<String>,
    lines: Vec<OldLine>,
}

#[derive(Clone, Debug, Serialize, Deserialize, Fields)]
struct OldLine {
    sku: String,
    count: u32,
}

async fn every_kind_of_save_keeps_what_the_struct_does_not_know(world: &World) {
    let service = world.client().await.service;
    let orders = service.repository::<OldOrder>().await.unwrap();
    let long = |n: i32| json!({"$numberLong": n.to_string()});
    let line = |sku: &str, count| json!({"sku": sku, "tax": {"of": sku}, "count": long(count)});
    let newer = |edits, lines: Value| {
        json!({
            "price": {"$numberDecimal": "1.10"}, "edits": long(edits), "weight": 2, "lines": lines,
            "id": "a field, not the key", "seal": {"$binary": {"base64": "AQI=", "subType": "00"}},
        })
    };
    let lines = json!([line("a", 1), line("b", 1), line("c", 1)]);
    orders.collection().insert("o", newer(0, lines)).await.unwrap();
    let edited = async || {
        let mut order = orders.get("o").await.unwrap().unwrap();
        order.edits += 1;
        order
    };

    let mut order = edited().await;
    order.lines.swap_remove(0);
    order.lines[0].count = 5;
    orders.save(&mut order).await.unwrap();
    orders.update("o", |order| order.edits += 1).await.unwrap();
    orders.upsert(&*edited().await).await.unwrap();
    let order = edited().await;
    orders.replace(&order, order.revision()).await.unwrap();
    service.batch().save_typed(&orders, &edited().await).commit().await.unwrap();
    let order = edited().await;
    let both = service.transaction([orders.entry("o").unwrap()], async |transaction| {
        transaction.put_typed(&orders, &order)?;
        transaction.update_typed(&orders, "o", |order| order.edits += 1)
    });
    both.await.unwrap();
    let mut locked = orders.get_and_lock("o").await.unwrap().unwrap();
    locked.edits += 1;
    locked.save().await.unwrap();

    let expected = newer(8, json!([line("c", 5), line("b", 1)]));
    assert_eq!(body(orders.collection(), "o").await.unwrap().to_string(), expected.to_string());
}

#[derive(Debug, Serialize, Deserialize, Document)]
#[document(collection = "people", index(city))]
struct Person {
    #[document(key)]
    id: String,
    #[serde(alias = "fullName")]
    name: String,
    #[serde(flatten)]
    employer: Brewery,
    pet: Option<Pet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    children: Vec<Person>,
}

/// It does not derive `Fields`, so a save cannot know of its alias.
#[derive(Debug, Serialize, Deserialize)]
struct Pet {
    #[serde(alias = "kind")]
    species: String,
}

#[repository(Person)]
trait People {
    async fn count_by_city(&self, city: &str) -> Result<u64>;
}

async fn aliases_and_flattened_fields_survive_a_save(world: &World) {
    let people = world.client().await.service.repository::<Person>().await.unwrap();
    let stored = |name, city| json!({"fullName": name, "city": city, "recipe": "", "age": 36});
    people.collection().insert("p", stored("Ada", "Ghent")).await.unwrap();
    let change = |p: &mut Person| (p.name, p.employer.city) = ("Eve".into(), "Leuven".into());
    people.update("p", change).await.unwrap();
    assert_eq!(body(people.collection(), "p").await.unwrap(), stored("Eve", "Leuven"));
    assert_eq!(people.count_by_city("Leuven").await.unwrap(), 1);

    let owner = json!({"name": "", "city": "", "recipe": "", "pet": {"kind": "cat"}});
    people.collection().insert("q", &owner).await.unwrap();
    assert_fails(people.update("q", change).await, Invalid, "must derive `Fields`");
    assert_eq!(body(people.collection(), "q").await.unwrap(), owner);
}
