//! Typed repositories: derived queries, writes, shared collections, and what a save keeps.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use lockstead::{
    DateTime, Document, Error,
    ErrorKind::{Conflict, Denied, Duplicate, Invalid, LockLost, NotFound, OutcomeUnknown},
    Fields, ObjectId, Repository, Result, Stored, Value, json,
    query::{Page, field},
    repository,
    repository::{Matches, Rows},
};
use serde::{Deserialize, Serialize};

use super::{Cases, assert_fails, body, export, import};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    a_type_declares_its_storage_and_keeps_its_key_out_of_the_body,
    each_keyword_finds_what_it_says,
    a_query_returns_what_its_signature_asks_for,
    an_argument_is_only_ever_a_value,
    every_kind_of_query_sees_the_write_before_it,
    a_type_can_declare_a_unique_index,
    a_save_checks_the_revision,
    concurrent_updates_all_count,
    an_update_gives_up_and_never_repeats_an_unknown_outcome,
    a_lost_fence_refuses_every_write,
    a_batch_and_a_transaction_are_all_or_nothing,
    a_locked_document_makes_writers_wait,
    get_find_and_count_agree_about_whose_a_document_is,
    numbers_are_exact_or_refused,
    dates_and_object_ids_are_fields_keys_and_arguments,
    another_service_sees_only_keys_and_public_fields,
    every_kind_of_save_keeps_what_the_struct_does_not_know,
    aliases_and_flattened_fields_survive_a_save,
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Style {
    Ale,
    Lager,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Fields)]
struct Brewery {
    city: String,
    recipe: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Document)]
#[document(collection = "beers", index(style, in_stock), index(tags[]), index(name))]
#[document(public(brewery.city))]
#[serde(rename_all = "camelCase")]
struct Beer {
    #[document(key)]
    id: String,
    #[document(public)]
    name: String,
    #[serde(rename = "kind")]
    style: Style,
    in_stock: i64,
    organic: bool,
    tags: Vec<String>,
    brewery: Option<Brewery>,
    #[serde(skip)]
    scratch: u8,
}

type Found = Result<Vec<Beer>>;

#[repository(Beer)]
trait Beers {
    async fn find_all(&self) -> Result<Vec<Beer>>;
    async fn find_by_style_and_organic_order_by_in_stock_desc(
        &self,
        style: Style,
        organic: bool,
    ) -> Result<Vec<Beer>>;
    async fn find_by_organic_false_or_style_not_and_in_stock_less_than(
        &self,
        style: Style,
        below: i64,
    ) -> Result<Vec<Beer>>;
    async fn find_by_in_stock_between(&self, low: i64, high: i64) -> Result<Vec<Beer>>;
    async fn find_by_in_stock_greater_than_equal(&self, low: i64) -> Result<Vec<Beer>>;
    async fn find_by_id_not_in(&self, ids: &[&str]) -> Result<Vec<Beer>>;
    async fn find_by_name_in_ignore_case(&self, names: &[&str]) -> Result<Vec<Beer>>;
    async fn find_by_name_like(&self, pattern: &str) -> Result<Vec<Beer>>;
    async fn find_by_name_starting_with(&self, text: &str) -> Result<Vec<Beer>>;
    async fn find_by_name_ending_with_ignore_case(&self, text: &str) -> Result<Vec<Beer>>;
    async fn find_by_name_containing(&self, text: &str) -> Result<Vec<Beer>>;
    async fn find_by_tags_containing(&self, tag: &str) -> Result<Vec<Beer>>;
    async fn find_by_tags_not_containing(&self, tag: &str) -> Result<Vec<Beer>>;
    async fn find_by_tags_is_empty(&self) -> Result<Vec<Beer>>;
    async fn find_by_brewery_is_null(&self) -> Result<Vec<Beer>>;
    async fn find_by_brewery_city_containing(&self, text: &str) -> Result<Vec<Beer>>;
    async fn find_by_brewery_city_not_containing(&self, text: &str) -> Result<Vec<Beer>>;
    async fn find_by_name(&self, name: &str) -> Result<Option<Stored<Beer>>>;
    async fn find_by_style(&self, style: Style) -> Result<Option<Beer>>;
    async fn find_first_by_style_order_by_in_stock_desc(
        &self,
        style: Style,
    ) -> Result<Option<Beer>>;
    async fn find_all_by_style(
        &self,
        style: Style,
        size: usize,
        cursor: Option<&str>,
    ) -> Result<Page<Beer>>;
    async fn stream_all_order_by_id_desc(&self) -> Result<Rows<Beer>>;
    async fn query_by_tags_containing(&self, tag: &str) -> Result<Matches<Beer>>;
    async fn count_by_style(&self, style: Style) -> Result<u64>;
    async fn exists_by_name(&self, name: &str) -> Result<bool>;
    async fn delete_by_style(&self, style: Style) -> Result<u64>;
    #[query("kind = $style AND brewery.recipe != $2 ORDER BY inStock DESC LIMIT $most")]
    async fn best(&self, style: Style, except: &str, most: u32) -> Result<Vec<Beer>>;
    #[query("inStock < $1", delete)]
    async fn clear_out(&self, below: i64) -> Result<bool>;

    async fn has_ale(&self) -> Result<bool> {
        Ok(self.count_by_style(Style::Ale).await? > 0)
    }
}

fn beer(id: &str, name: &str, style: Style, in_stock: i64) -> Beer {
    let (id, name) = (id.to_owned(), name.to_owned());
    Beer { id, name, style, in_stock, organic: true, tags: Vec::new(), brewery: None, scratch: 0 }
}

/// A client, and a repository with the beers a to d.
async fn cellar(world: &World) -> (Client, Repository<Beer>) {
    let client = world.client().await;
    let beers = client.service.repository::<Beer>().await.unwrap();
    let from = |city: &str| Some(Brewery { city: city.into(), recipe: "MARKER".into() });
    let tags = |tags: &[&str]| tags.iter().map(|&tag| tag.to_owned()).collect();
    for beer in [
        Beer {
            tags: tags(&["dark"]),
            brewery: from("Ghent"),
            ..beer("a", "100% Malt", Style::Ale, 5)
        },
        Beer {
            tags: tags(&["darker"]),
            brewery: from("Leuven"),
            ..beer("b", "1000 Hops", Style::Ale, 9)
        },
        Beer { organic: false, ..beer("c", "Pils_ner", Style::Lager, 7) },
        beer("d", r"Pils\ner", Style::Lager, 1),
    ] {
        beers.insert(&beer).await.unwrap();
    }
    (client, beers)
}

fn ids(found: Found) -> String {
    found.unwrap().into_iter().map(|beer| beer.id).collect()
}

async fn a_type_declares_its_storage_and_keeps_its_key_out_of_the_body(world: &World) {
    let (client, beers) = cellar(world).await;
    assert!(client.service.plan().await.unwrap().iter().all(|item| !item.is_pending()));
    assert_eq!(
        body(beers.collection(), "c").await.unwrap(),
        json!({"name": "Pils_ner", "kind": "lager", "inStock": 7, "organic": false, "tags": [], "brewery": null})
    );
    assert_fails(beers.insert(&beer("a", "New", Style::Ale, 0)).await, Conflict, "already exists");

    beers.collection().insert("bad", json!({"name": 1})).await.unwrap();
    assert_fails(beers.get("bad").await, Invalid, r#"document "bad" in `beers` does not fit"#);
    beers.upsert(&beer("bad", "Mended", Style::Ale, 0)).await.unwrap();
    assert_eq!(beers.get("bad").await.unwrap().unwrap().name, "Mended");

    let disagreeing = world.declaring("services.shop.collections.beers.public = ['tags']").await;
    assert_fails(disagreeing.service.repository::<Beer>().await, Invalid, "disagree");
}

async fn a_type_can_declare_a_unique_index(world: &World) {
    #[derive(Serialize, Deserialize, Document)]
    #[document(collection = "labels", unique(name))]
    struct Label {
        #[document(key)]
        id: String,
        name: String,
    }
    let service = world.client().await.service;
    let labels = service.repository::<Label>().await;
    if super::refuses_unique_index(world, &service).await {
        return assert_fails(labels, Invalid, "no unique indexes");
    }
    let (labels, label) =
        (labels.unwrap(), |id: &str| Label { id: id.into(), name: "Pils".into() });
    labels.insert(&label("a")).await.unwrap();
    assert_fails(labels.insert(&label("b")).await, Duplicate, "unique_name");
}

async fn each_keyword_finds_what_it_says(world: &World) {
    let (_client, beers) = cellar(world).await;
    assert_eq!(ids(beers.find_all().await), "abcd");
    assert_eq!(
        ids(beers.find_by_style_and_organic_order_by_in_stock_desc(Style::Ale, true).await),
        "ba"
    );
    let either = beers.find_by_organic_false_or_style_not_and_in_stock_less_than(Style::Lager, 6);
    assert_eq!(ids(either.await), "ac");
    assert_eq!(ids(beers.find_by_in_stock_between(5, 7).await), "ac");
    assert_eq!(ids(beers.find_by_in_stock_greater_than_equal(7).await), "bc");
    assert_eq!(ids(beers.find_by_id_not_in(&["a", "d"]).await), "bc");
    assert_eq!(ids(beers.find_by_name_in_ignore_case(&["1000 HOPS"]).await), "b");
    assert_eq!(ids(beers.find_by_name_like("Pils_ner").await), "cd");
    assert_eq!(ids(beers.find_by_name_ending_with_ignore_case("MALT").await), "a");
    assert_eq!(ids(beers.find_by_tags_containing("dark").await), "a");
    assert_eq!(ids(beers.find_by_tags_not_containing("dark").await), "bcd");
    assert_eq!(ids(beers.find_by_tags_is_empty().await), "cd");
    assert_eq!(ids(beers.find_by_brewery_is_null().await), "cd");
    assert_eq!(ids(beers.find_by_brewery_city_containing("hen").await), "a");
    assert_eq!(ids(beers.find_by_brewery_city_not_containing("hen").await), "b");
    assert_eq!(ids(beers.best(Style::Ale, "other", 1).await), "b");
}

async fn a_query_returns_what_its_signature_asks_for(world: &World) {
    let (_client, beers) = cellar(world).await;
    let first = beers.find_first_by_style_order_by_in_stock_desc(Style::Ale).await.unwrap();
    assert_eq!(first.unwrap().id, "b");
    assert_fails(beers.find_by_style(Style::Ale).await, Invalid, "at most one");

    let page = beers.find_all_by_style(Style::Lager, 1, None).await.unwrap();
    let last = beers.find_all_by_style(Style::Lager, 1, page.next.as_deref()).await.unwrap();
    assert_eq!((ids(Ok(page.rows)), ids(Ok(last.rows)), last.next), ("c".into(), "d".into(), None));

    let (mut rows, mut streamed) =
        (beers.stream_all_order_by_id_desc().await.unwrap(), String::new());
    while let Some(beer) = rows.try_next().await.unwrap() {
        streamed += &beer.id;
    }
    assert_eq!(streamed, "dcba");
    assert_eq!(beers.query_by_tags_containing("dark").await.unwrap().count().await.unwrap(), 1);

    let built = beers.query().filter(field("id").gt("a")).order_by(field("inStock").asc());
    assert_eq!(ids(beers.select(built.clone()).unwrap().all().await), "dcb");
    assert_eq!(beers.select(built.clone()).unwrap().first().await.unwrap().unwrap().id, "d");
    assert_fails(beers.select(built.select([("n", field("name"))])), Invalid, "whole documents");

    assert!(beers.clear_out(2).await.unwrap() && !beers.clear_out(2).await.unwrap());

    // Compiles only if the futures are `Send` for every implementation of the trait.
    fn spawn(beers: impl Beers + Send + 'static) -> tokio::task::JoinHandle<Result<bool>> {
        tokio::spawn(async move {
            Ok(beers.has_ale().await? && beers.exists_by_name("Pils_ner").await?)
        })
    }
    assert!(spawn(beers).await.unwrap().unwrap());
}

async fn an_argument_is_only_ever_a_value(world: &World) {
    let (_client, beers) = cellar(world).await;
    assert!(!beers.exists_by_name("x' OR '' = '").await.unwrap());
    assert_eq!(ids(beers.find_by_name_starting_with("100%").await), "a");
    assert_eq!(ids(beers.find_by_name_containing("_").await), "c");
    assert_eq!(ids(beers.find_by_name_starting_with(r"Pils\").await), "d");
}

async fn every_kind_of_query_sees_the_write_before_it(world: &World) {
    let [writer, reader] = world.clients().await;
    let written = writer.service.repository::<Beer>().await.unwrap();
    let beers = reader.service.repository::<Beer>().await.unwrap();
    for round in 0..5 {
        let name = round.to_string();
        written.insert(&beer(&name, &name, Style::Ale, 0)).await.unwrap();
        assert!(beers.find_by_name(&name).await.unwrap().is_some());
        assert_eq!(beers.count_by_style(Style::Ale).await.unwrap(), 1);
        assert_eq!(beers.find_all_by_style(Style::Ale, 9, None).await.unwrap().rows.len(), 1);
        assert_eq!(beers.delete_by_style(Style::Ale).await.unwrap(), 1);
        assert!(!written.exists_by_name(&name).await.unwrap());
    }
}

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
    let (fenced, new) = (beers.fenced(&guard), beer("e", "New", Style::Ale, 0));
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
    let (service, new) = (&client.service, beer("e", "New", Style::Ale, 0));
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

#[derive(Debug, PartialEq, Serialize, Deserialize, Document)]
#[document(collection = "counters", lockable)]
struct Counter {
    #[document(key)]
    number: u64,
    count: i64,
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
macro_rules! cider {
    ($($name:ident)*) => {$(
        #[derive(Debug, Serialize, Deserialize, Document)]
        #[document(collection = "ciders", source = "_default", index(name))]
        #[document(type(value = "com.example.Cider", aliases = ["cider"]))]
        pub struct $name {
            #[document(key)]
            pub id: String,
            pub name: String,
        }
    )*};
}

mod elsewhere {
    use super::{Deserialize, Document, Serialize};

    cider!(Cider Renamed);
}

#[repository(elsewhere::Cider)]
trait Ciders {
    async fn find_by_name(&self, name: &str) -> Result<Vec<elsewhere::Cider>>;
    async fn count_all(&self) -> Result<u64>;
    async fn delete_all(&self) -> Result<()>;
}

#[derive(Debug, Serialize, Deserialize, Document)]
#[document(collection = "legacy", source = "_default", type(value = "legacy", untagged))]
struct Legacy {
    #[document(key)]
    id: String,
}

async fn get_find_and_count_agree_about_whose_a_document_is(world: &World) {
    use elsewhere::{Cider, Renamed};
    let client = world.client().await;
    let physical = client.collection("_default");
    let mixed = r#"{"_id": "class", "_class": "com.example.Cider", "name": "a"}
        {"_id": "alias", "_class": "cider", "name": "a"} {"_id": "untagged", "name": "a"}
        {"_id": "other", "_class": "com.example.Brewery", "name": "a"}"#;
    import(&physical, mixed).await.unwrap();
    let ciders = client.service.repository::<Cider>().await.unwrap();
    let legacy = client.service.repository::<Legacy>().await.unwrap();
    for key in ["class", "alias", "untagged", "other"] {
        assert_eq!(ciders.get(key).await.unwrap().is_some(), ["class", "alias"].contains(&key));
        assert_eq!(legacy.get(key).await.unwrap().is_some(), key == "untagged");
    }
    let found: Vec<_> = ciders.find_by_name("a").await.unwrap().into_iter().map(|c| c.id).collect();
    assert_eq!(found, ["alias", "class"]);
    assert_eq!(ciders.count_all().await.unwrap(), 2);
    assert_eq!(legacy.select(legacy.query()).unwrap().count().await.unwrap(), 1);

    assert_eq!(Renamed::spec(), Cider::spec());
    let renamed = client.service.repository::<Renamed>().await.unwrap();
    renamed.insert(&Renamed { id: "new".into(), name: "b".into() }).await.unwrap();
    renamed.update("alias", |cider| cider.name = "c".into()).await.unwrap();
    assert_eq!(
        body(&physical, "new").await,
        Some(json!({"name": "b", "_class": "com.example.Cider"}))
    );
    assert_eq!(body(&physical, "alias").await, Some(json!({"name": "c", "_class": "cider"})));

    let intruder = Cider { id: "other".into(), name: "d".into() };
    assert_fails(ciders.upsert(&intruder).await, Conflict, "another type");
    ciders.delete_all().await.unwrap();
    assert_eq!(export(&physical).await.len(), 2);
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, Document)]
#[document(collection = "numbers", index(signed))]
struct Numbers {
    #[document(key)]
    key: i64,
    signed: i64,
    unsigned: u64,
    ratio: Option<f64>,
}

#[repository(Numbers)]
trait NumberQueries {
    async fn find_by_signed(&self, signed: i64) -> Result<Vec<Numbers>>;
    async fn count_by_unsigned_or_ratio(&self, unsigned: u64, ratio: f64) -> Result<u64>;
}

async fn numbers_are_exact_or_refused(world: &World) {
    let service = world.client().await.service;
    let numbers = service.repository::<Numbers>().await.unwrap();
    let exact = [1 << 53, (1 << 53) + 1, i64::MIN, i64::MAX].map(|n: i64| Numbers {
        key: n,
        signed: n,
        unsigned: n.max(0).unsigned_abs(),
        ratio: Some(0.1 + 0.2),
    });
    for value in &exact {
        numbers.insert(value).await.unwrap();
    }
    for value in exact {
        assert_eq!(*numbers.get(&value.key).await.unwrap().unwrap(), value);
        assert_eq!(numbers.find_by_signed(value.signed).await.unwrap(), [value]);
    }

    let huge = Numbers { unsigned: u64::MAX, ..Numbers::default() };
    assert_fails(numbers.insert(&huge).await, Invalid, "does not fit");
    assert_fails(numbers.count_by_unsigned_or_ratio(u64::MAX, 0.0).await, Invalid, "does not fit");
    let counters = service.repository::<Counter>().await.unwrap();
    assert_fails(
        counters.insert(&Counter { number: u64::MAX, count: 0 }).await,
        Invalid,
        "the key",
    );
    for ratio in [f64::NAN, f64::INFINITY] {
        let value = Numbers { ratio: Some(ratio), ..Numbers::default() };
        assert_fails(numbers.insert(&value).await, Invalid, "not a finite");
        assert_fails(numbers.collection().insert("untyped", &value).await, Invalid, "not a finite");
        assert_fails(
            numbers.update(&i64::MAX, |n| n.ratio = Some(ratio)).await,
            Invalid,
            "not a finite",
        );
        assert_fails(numbers.count_by_unsigned_or_ratio(0, ratio).await, Invalid, "`ratio`");
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Document)]
#[document(collection = "events", index(at))]
struct Event {
    #[document(key)]
    #[serde(rename = "_id")]
    id: ObjectId,
    at: DateTime,
    cause: ObjectId,
}

#[repository(Event)]
trait Events {
    async fn find_by_at_after_order_by_at_desc(&self, at: DateTime) -> Result<Vec<Event>>;
    async fn find_by_id_and_cause(&self, id: ObjectId, cause: ObjectId) -> Result<Option<Event>>;
}

async fn dates_and_object_ids_are_fields_keys_and_arguments(world: &World) {
    let events = world.client().await.service.repository::<Event>().await.unwrap();
    let [old, epoch, recent] = [-86_400_001, 0, 1_700_000_000_123].map(|millis| Event {
        id: ObjectId::new(),
        at: DateTime::from_millis(millis),
        cause: ObjectId::new(),
    });
    for event in [&old, &epoch, &recent] {
        events.insert(event).await.unwrap();
        assert_eq!(*events.get(&event.id).await.unwrap().unwrap(), *event);
    }
    let stored = events.collection().get(recent.id).await.unwrap().unwrap();
    let typed = json!({"at": {"$date": "2023-11-14T22:13:20.123Z"}, "cause": {"$oid": recent.cause.to_hex()}});
    assert_eq!(*stored.body.json().unwrap(), typed);
    assert_eq!(events.find_by_at_after_order_by_at_desc(old.at).await.unwrap(), [recent, epoch]);
    assert_eq!(events.find_by_id_and_cause(old.id, old.cause).await.unwrap(), Some(old));
}

/// A reader's idea of a beer, which takes whatever it is given.
#[derive(Debug, Serialize, Deserialize, Document)]
#[document(collection = "beers")]
struct Outside {
    #[document(key)]
    id: String,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

async fn another_service_sees_only_keys_and_public_fields(world: &World) {
    let _owner = cellar(world).await;
    let view = world.client().await.service.public_view();
    let one = view.get_typed::<Outside>("a").await.unwrap().unwrap();
    assert_eq!(json!(one), json!({"id": "a", "name": "100% Malt", "brewery": {"city": "Ghent"}}));

    let sorted = view.select_typed::<Outside>(|all| {
        all.filter(field("id").lt("c")).order_by(field("brewery.city").desc())
    });
    let sorted = sorted.await.unwrap();
    let shown = format!("{:?}", (sorted.all().await, sorted.page(1, None).await));
    let unfit = view.get_typed::<Beer>("a").await.unwrap_err().to_string();
    assert!(shown.contains("Leuven") && !(shown + &unfit).contains("MARKER"));

    let probe = view.select_typed::<Outside>(|all| all.filter(field("brewery.recipe").like("M%")));
    assert_fails(probe.await, Denied, "not a public field");
    let probe = view.select_typed::<Outside>(|all| all.order_by(field("brewery").asc()));
    assert_fails(probe.await, Denied, "not a public field");
    assert_fails(sorted.delete().await, Denied, "read-only");
}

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
