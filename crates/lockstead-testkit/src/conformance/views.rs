//! Types that share a physical collection, and what other services may see.

use futures_util::TryStreamExt;
use lockstead::{
    ErrorKind::{Conflict, Denied, Duplicate, Invalid},
    json,
    query::Parameters,
};

use super::{Cases, assert_fails, body, export, import, refuses_unique_index, rows};
use crate::{named_async, world::World};

pub(super) const CASES: Cases = named_async![
    get_query_and_count_agree_about_whose_a_document_is,
    a_write_never_hits_another_types_document,
    a_unique_index_covers_all_of_its_type_and_no_other,
    an_internal_field_can_be_neither_read_nor_probed,
    the_owner_decides_what_is_public,
    pruning_withdraws_the_view_of_a_type_that_shared_its_collection,
];

const TYPES: &str = "[services.shop.collections.beers]
source = '_default'
type = { field = '_class', value = 'com.example.Beer', aliases = ['beer'] }
indexes = [{ name = 'beer_name', fields = ['name'] }]
[services.shop.collections.legacy]
source = '_default'
type = { field = '_class', value = 'com.example.Legacy', untagged = true }";

const MIXED: &str = r#"{"_id": "class", "_class": "com.example.Beer", "name": "a"}
    {"_id": "alias", "_class": "beer", "name": "b"} {"_id": "untagged", "name": "a"}
    {"_id": "other", "_class": "com.example.Brewery", "name": "a"}"#;

async fn get_query_and_count_agree_about_whose_a_document_is(world: &World) {
    import(&world.client().await.collection("_default"), MIXED).await.unwrap();
    let client = world.declaring(TYPES).await;
    client.service.apply(std::time::Duration::from_secs(60), |_| {}).await.unwrap();
    for (name, own) in [("beers", &["alias", "class"][..]), ("legacy", &["untagged"])] {
        for key in ["class", "alias", "untagged", "other"] {
            assert_eq!(
                body(&client.collection(name), key).await.is_some(),
                own.contains(&key),
                "{name} {key}"
            );
        }
        let expected: Vec<_> = own.iter().map(|key| json!({ "id": key })).collect();
        assert_eq!(
            rows(&client.service, &format!("SELECT META().id FROM {name} WHERE name > ''")).await,
            json!(expected)
        );
        assert_eq!(
            rows(&client.service, &format!("SELECT COUNT(*) AS n FROM {name}")).await,
            json!([{"n": own.len()}])
        );
        assert_eq!(export(&client.collection(name)).await.len(), own.len());
    }
}

async fn a_write_never_hits_another_types_document(world: &World) {
    let physical = world.client().await.collection("_default");
    import(&physical, MIXED).await.unwrap();
    let before = export(&physical).await;
    let beers = world.declaring(TYPES).await.collection("beers");
    assert_fails(beers.upsert("other", json!({})).await, Conflict, "another type");
    assert_fails(
        beers.insert("new", json!({"_class": "com.example.Brewery"})).await,
        Invalid,
        "not the type",
    );
    assert!(!beers.delete("other").await.unwrap());
    assert_eq!(export(&physical).await, before);

    beers.upsert("new", json!({"name": "c"})).await.unwrap();
    beers.upsert("new", json!({"name": "d"})).await.unwrap();
    assert_eq!(
        body(&physical, "new").await,
        Some(json!({"name": "d", "_class": "com.example.Beer"}))
    );
    assert_eq!(beers.select(beers.query()).unwrap().delete().await.unwrap(), 3);
    assert_eq!(export(&physical).await.len(), 2);
}

async fn a_unique_index_covers_all_of_its_type_and_no_other(world: &World) {
    import(&world.client().await.collection("_default"), MIXED).await.unwrap();
    let client = world.declaring(&TYPES.replace("['name']", "['name'], unique = true")).await;
    if refuses_unique_index(world, &client.service).await {
        return;
    }
    let beers = client.collection("beers");
    let legacy = client.collection("legacy");
    assert_fails(beers.insert("new", json!({"name": "b"})).await, Duplicate, r#"{ name: "b" }"#);
    beers.upsert("alias", json!({"name": "b"})).await.unwrap();
    for key in ["first", "second"] {
        legacy.insert(key, json!({"name": "b"})).await.unwrap();
    }
    assert!(client.service.plan().await.unwrap().iter().all(|item| !item.is_pending()));
}

const PUBLIC: &str = "services.shop.collections.beers.public = ['name', 'brewery.city']";

async fn an_internal_field_can_be_neither_read_nor_probed(world: &World) {
    let documents = r#"{"_id": "a", "name": "A", "cost": "MARKER", "brewery": {"city": "Ghent", "recipe": {"x": "MARKER"}}}
        {"_id": "b", "name": "B", "brewery": "MARKER"} {"_id": "c", "name": "C", "brewery": [{"city": "MARKER"}]}"#;
    import(&world.declaring(PUBLIC).await.collection("beers"), documents).await.unwrap();
    let view = world.client().await.service.public_view();
    let query = async |statement: &str| view.query(statement, &Parameters::new()).await;

    let public = json!([{"name": "A", "brewery": {"city": "Ghent"}}, {"name": "B"}, {"name": "C"}]);
    for statement in ["SELECT b.* FROM beers b", "SELECT name, brewery FROM beers ORDER BY name"] {
        assert_eq!(json!(query(statement).await.unwrap().all().await.unwrap()), public);
    }
    let everything = query(
        "SELECT *, [brewery, beers] AS x, brewery[0] AS y FROM beers ORDER BY brewery.city DESC",
    )
    .await
    .unwrap();
    let documents: Vec<_> = everything.documents().await.unwrap().try_collect().await.unwrap();
    let shown = format!(
        "{:?}",
        (
            everything.all().await,
            everything.page(1, None).await,
            documents,
            view.get("beers", "a").await
        )
    );
    assert!(shown.contains("Ghent") && !shown.contains("MARKER"), "{shown}");

    for statement in [
        "SELECT cost FROM beers",
        "SELECT brewery.recipe.* FROM beers",
        "SELECT name FROM beers WHERE brewery.recipe.x LIKE 'M%'",
        "SELECT name FROM beers WHERE brewery = 'guess'",
        "SELECT name FROM beers b WHERE [b][0].cost IS VALUED",
        "SELECT name FROM beers WHERE ANY e IN [brewery] SATISFIES e.recipe IS VALUED END",
        "SELECT COUNT(*) FROM beers WHERE no_such_field IS MISSING",
        "SELECT name FROM beers ORDER BY cost",
        "SELECT brewery AS x FROM beers ORDER BY x",
    ] {
        assert_fails(query(statement).await, Denied, "is not a public field");
    }
    assert_fails(everything.delete().await, Denied, "read-only");
    assert_fails(everything.explain().await, Denied, "internal");
}

async fn pruning_withdraws_the_view_of_a_type_that_shared_its_collection(world: &World) {
    let before = world.declaring(&format!("{TYPES}\npublic = ['name']")).await;
    before.collection("legacy").insert("a", json!({"name": "A"})).await.unwrap();
    let view = before.service.public_view();
    assert!(view.get("legacy", "a").await.unwrap().is_some());

    let (without_legacy, _) = TYPES.split_once("[services.shop.collections.legacy]").unwrap();
    let after = world.declaring(without_legacy).await.service;
    let removed = after.prune(&after.plan().await.unwrap()).await.unwrap();
    assert_eq!(
        Vec::from_iter(removed.iter().map(|item| item.resource.to_string())),
        ["public view (name)"]
    );
    assert_fails(view.get("legacy", "a").await, Denied, "no public fields");
}

async fn the_owner_decides_what_is_public(world: &World) {
    world
        .declaring(PUBLIC)
        .await
        .collection("beers")
        .insert("a", json!({"name": "A", "cost": 1}))
        .await
        .unwrap();
    let greedy = world
        .declaring("services.shop.collections.beers.public = ['cost']")
        .await
        .service
        .public_view();
    assert_eq!(greedy.get("beers", "a").await.unwrap().unwrap().body.as_str(), r#"{"name":"A"}"#);

    let withdrawing = world.declaring("services.shop.collections.beers = {}").await;
    withdrawing.service.apply(std::time::Duration::from_secs(60), |_| {}).await.unwrap();
    assert_fails(greedy.get("beers", "a").await, Denied, "no public fields");
}
