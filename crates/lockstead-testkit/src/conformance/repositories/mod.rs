//! Typed repositories: declarations and derived queries, and the beers that other cases use.

pub(super) mod statements;
pub(super) mod types;
pub(super) mod writes;

use std::collections::BTreeMap;

use lockstead::{
    Document,
    ErrorKind::{Conflict, Denied, Duplicate, Invalid},
    Fields, Repository, Result, Stored, Value, json,
    query::{Page, field},
    repository,
    repository::{Matches, Rows},
};
use serde::{Deserialize, Serialize};

use super::{Cases, assert_fails, body};
use crate::{
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    a_type_declares_its_storage_and_keeps_its_key_out_of_the_body,
    a_type_can_declare_a_unique_index,
    each_keyword_finds_what_it_says,
    a_query_returns_what_its_signature_asks_for,
    an_argument_is_only_ever_a_value,
    every_kind_of_query_sees_the_write_before_it,
    another_service_sees_only_keys_and_public_fields,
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

#[derive(Debug, PartialEq, Serialize, Deserialize, Document)]
#[document(collection = "counters", lockable)]
struct Counter {
    #[document(key)]
    number: u64,
    count: i64,
}

fn beer(id: &str, name: &str, style: Style, in_stock: i64) -> Beer {
    let id = id.to_owned();
    let name = name.to_owned();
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
    let labels = labels.unwrap();
    let label = |id: &str| Label { id: id.into(), name: "Pils".into() };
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

    let mut rows = beers.stream_all_order_by_id_desc().await.unwrap();
    let mut streamed = String::new();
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
