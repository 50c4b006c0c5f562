//! Declaring storage and converging on it.

use std::time::Duration;

use futures_util::future::join_all;
use lockstead::{
    ErrorKind::{Duplicate, Invalid, Unavailable},
    Result, Service, json,
    schema::{ApplyEvent, CollectionSpec, State},
};
use lockstead_core::seam::{NamespaceSettings, Step};

use super::{Cases, assert_fails, body, import, refuses_unique_index, rows};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    apply_creates_what_plan_lists_and_then_nothing,
    racing_processes_converge,
    an_index_covers_documents_from_before_and_during_its_build,
    an_index_that_cannot_be_built_names_the_value_and_blocks_no_other,
    old_and_new_declarations_do_not_undo_each_other,
    an_apply_that_times_out_says_what_is_left_and_the_next_carries_on,
    undeclared_names_and_contradictions_are_refused,
    each_drop_removes_what_it_names_and_can_be_repeated,
];

const BEERS: &str =
    "services.shop.collections.beers.indexes = [{ name = 'by_style', fields = ['style', 'abv'] }]";

async fn apply(service: &Service) -> Result<Vec<String>> {
    let mut created = Vec::new();
    service
        .apply(Duration::from_secs(60), |event| {
            if let ApplyEvent::Created(item) = event {
                created.push(item.resource.to_string());
            }
        })
        .await?;
    Ok(created)
}

/// A client whose namespace is ready, since only some stores need a step for that.
async fn declaring_in_namespace(world: &World, manifest: &str) -> Client {
    let step = Step::CreateNamespace(NamespaceSettings::default());
    world.backend().await.apply(&world.namespace(), &step).await.unwrap();
    world.declaring(manifest).await
}

async fn states(service: &Service) -> Vec<State> {
    service.plan().await.unwrap().iter().map(|item| item.state).collect()
}

async fn apply_creates_what_plan_lists_and_then_nothing(world: &World) {
    let client = declaring_in_namespace(world, BEERS).await;
    assert_eq!(states(&client.service).await, [State::Missing; 2]);
    assert_eq!(
        apply(&client.service).await.unwrap(),
        ["collection", "index by_style (style, abv)"]
    );
    assert_eq!(states(&client.service).await, [State::Ready; 2]);

    client
        .faults
        .set(|call| (*call == Call::Apply).then(|| panic!("a converged store needs no {call:?}")));
    assert!(apply(&client.service).await.unwrap().is_empty());
}

async fn racing_processes_converge(world: &World) {
    let clients = join_all((0..4).map(|_| world.declaring(BEERS))).await;
    for result in join_all(clients.iter().map(|client| apply(&client.service))).await {
        result.unwrap();
    }
    assert_eq!(states(&clients[0].service).await, [State::Ready; 2]);
}

async fn an_index_covers_documents_from_before_and_during_its_build(world: &World) {
    let beers = world.client().await.collection("beers");
    let lines = (0..4500).map(|n| format!(r#"{{"_id": {n}, "style": "Porter", "abv": 1}}"#));
    import(&beers, lines.collect::<String>()).await.unwrap();

    let client = world.declaring(BEERS).await;
    let edits = async {
        for n in (0..4500).step_by(100) {
            beers.upsert(n, json!({"style": "Stout", "abv": 2})).await.unwrap();
        }
    };
    tokio::join!(apply(&client.service), edits).0.unwrap();
    for (style, count) in [("Porter", 4455), ("Stout", 45)] {
        let statement = format!("SELECT COUNT(*) AS n FROM beers WHERE style = '{style}'");
        assert_eq!(rows(&client.service, &statement).await, json!([{ "n": count }]));
    }
}

async fn an_index_that_cannot_be_built_names_the_value_and_blocks_no_other(world: &World) {
    let beers = world.client().await.collection("beers");
    import(&beers, r#"{"_id": "a", "sku": "twin"} {"_id": "b", "sku": "twin"}"#).await.unwrap();
    let manifest = "services.shop.collections.beers.indexes = [
        { name = 'by_sku', fields = ['sku'], unique = true }, { name = 'by_name', fields = ['name'] }]";
    let client = world.declaring(manifest).await;
    if refuses_unique_index(world, &client.service).await {
        return;
    }
    assert_fails(apply(&client.service).await, Duplicate, r#"{ sku: "twin" }"#);
    assert_eq!(states(&client.service).await, [State::Ready, State::Failed, State::Ready]);

    // A failure goes with its declaration.
    let without = world.declaring("services.shop.collections.beers = {}").await.service;
    apply(&without).await.unwrap();
    assert!(
        without
            .storage_report()
            .await
            .unwrap()
            .resources
            .iter()
            .all(|resource| resource.state == "ready")
    );

    beers.delete("b").await.unwrap();
    assert_eq!(apply(&client.service).await.unwrap(), ["index by_sku (sku) unique"]);
}

async fn old_and_new_declarations_do_not_undo_each_other(world: &World) {
    let old = world.declaring(BEERS).await;
    let new = world.declaring(&BEERS.replace("'abv'", "'name'")).await;
    apply(&old.service).await.unwrap();
    assert_eq!(apply(&new.service).await.unwrap().len(), 1);
    for client in [old, new] {
        assert!(apply(&client.service).await.unwrap().is_empty());
        assert_eq!(states(&client.service).await, [State::Ready, State::Ready, State::Undeclared]);
    }
}

async fn an_apply_that_times_out_says_what_is_left_and_the_next_carries_on(world: &World) {
    world.client().await.collection("beers").insert("k", json!({})).await.unwrap();
    let client = world.declaring(BEERS).await;
    client.faults.set(|call| (*call == Call::Apply).then_some(Fault::Refuse));
    // The round is over when it reports, so tokio may skip ahead to the timeout.
    let (waiting, mut is_waiting) = tokio::sync::watch::channel(false);
    let mut applying =
        Box::pin(client.service.apply(Duration::from_secs(60), |_| {
            waiting.send_modify(|is_waiting| *is_waiting = true)
        }));
    tokio::select! {
        ended = &mut applying => panic!("{ended:?}"),
        _ = is_waiting.changed() => client.faults.set(|_| Some(Fault::Hang)),
    }
    world.settle().await;
    tokio::time::pause();
    let result = applying.await;
    tokio::time::resume();
    assert_fails(result, Unavailable, "not ready in time: shop/beers index by_style (style, abv)");

    assert_eq!(
        apply(&world.declaring(BEERS).await.service).await.unwrap(),
        ["index by_style (style, abv)"]
    );
}

async fn undeclared_names_and_contradictions_are_refused(world: &World) {
    let client = world.declaring(BEERS).await;
    assert_fails(client.service.collection("beer"), Invalid, "did you mean `beers`?");
    assert_fails(
        client.store.service("shpo").unwrap().collection("beers"),
        Invalid,
        "did you mean `shop`?",
    );

    let beers = || CollectionSpec::new("beers".parse().unwrap());
    let different = client.service.declare(beers().index("by_style", &["style"]).unwrap()).await;
    assert_fails(different, Invalid, "disagree about the index `by_style`");
    client.service.declare(beers().index("by_name", &["name"]).unwrap()).await.unwrap();
    assert_eq!(states(&client.service).await, [State::Ready; 3]);
}

async fn each_drop_removes_what_it_names_and_can_be_repeated(world: &World) {
    let client = world.declaring(BEERS).await;
    let backend = world.backend().await;
    let elsewhere = format!("{}/kept", world.namespace().environment).parse().unwrap();
    let elsewhere = world.client_with(|builder| builder.environment(elsewhere)).await;
    for client in [&client, &elsewhere] {
        client.collection("beers").insert("a", json!({"style": "Porter"})).await.unwrap();
    }
    client.service.lock("l").acquire().await.unwrap().release().await.unwrap();
    world.settle().await;
    let take_twice = async |step: Step| {
        let mut taken = 0;
        while taken < 2 {
            match backend.apply(&world.namespace(), &step).await {
                // A busy server may put a step off, and the reconciler would then come again.
                Err(error) if error.kind() == lockstead::ErrorKind::Unavailable => {}
                applied => taken += applied.map(|()| 1).unwrap(),
            }
        }
    };
    let porters = "SELECT style FROM beers WHERE style = 'Porter'";
    let beers = || "beers".parse().unwrap();

    take_twice(Step::DropIndex(beers(), "by_style".into())).await;
    assert_eq!(states(&client.service).await, [State::Ready, State::Missing]);
    assert_eq!(rows(&client.service, porters).await, json!([{"style": "Porter"}]));

    take_twice(Step::DropCollection(beers())).await;
    assert_eq!(states(&client.service).await, [State::Missing; 2]);
    apply(&client.service).await.unwrap();
    assert_eq!(rows(&client.service, porters).await, json!([]));

    take_twice(Step::DropNamespace).await;
    assert!(backend.observe(&world.namespace(), None).await.unwrap().collections.is_empty());
    assert_eq!(backend.list_records(&world.namespace(), "a", "z", 9).await.unwrap(), []);
    assert!(body(&elsewhere.collection("beers"), "a").await.is_some());
}
