//! Types that share a collection, and values that JSON has no plain spelling for.

use lockstead::{
    DateTime, Document,
    ErrorKind::{Conflict, Invalid},
    Fields, ObjectId, Result, json,
    query::field,
    repository,
};
use serde::{Deserialize, Serialize};

use super::Counter;
use crate::{
    conformance::{Cases, assert_fails, body, export, import},
    named_async,
    world::World,
};

pub(in crate::conformance) const CASES: Cases = named_async![
    get_find_and_count_agree_about_whose_a_document_is,
    numbers_are_exact_or_refused,
    dates_and_object_ids_are_fields_keys_and_arguments,
    the_builder_takes_rusts_names_and_refuses_unknown_ones,
];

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

#[derive(Serialize, Deserialize, Fields)]
#[serde(rename_all = "camelCase")]
struct Step {
    exit_code: i32,
}

#[derive(Serialize, Deserialize, Document)]
#[document(collection = "jobs", type = "job")]
#[serde(rename_all = "camelCase")]
struct Job {
    #[document(key)]
    job_id: String,
    env_id: String,
    all_steps: Vec<Step>,
}

async fn the_builder_takes_rusts_names_and_refuses_unknown_ones(world: &World) {
    let jobs = world.client().await.service.repository::<Job>().await.unwrap();
    let job =
        Job { job_id: "j".into(), env_id: "e".into(), all_steps: vec![Step { exit_code: 3 }] };
    jobs.insert(&job).await.unwrap();
    for condition in [
        field("env_id").eq("e"),
        field("envId").eq("e"),
        field("job_id").eq("j"),
        field("_class").eq("job"),
        field("all_steps").any(|step| step.dot("exit_code").eq(3)),
    ] {
        assert_eq!(jobs.find(condition).unwrap().count().await.unwrap(), 1);
    }
    assert_fails(jobs.find(field("envid").eq("e")), Invalid, "did you mean `envId`?");
    assert_fails(
        jobs.select(jobs.query().order_by(field("all_steps.code").asc())),
        Invalid,
        "`Step` stores no field",
    );
}
