//! Moving a service between an embedded store and the store under test, and replaying into that.

use std::time::Duration;

use futures_util::TryStreamExt;
use lockstead::{
    ErrorKind::{Conflict, Invalid, Unavailable},
    OnExistingData, Service, Store, json,
    query::Parameters,
    schema::{CollectionSpec, Item},
    workflow::Graph,
};

use super::{
    Cases, assert_fails, body, export, import,
    workflows::{claimant, task},
};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{SERVICE, World},
};

pub(super) const CASES: Cases = named_async![
    a_service_goes_there_and_back_whole,
    an_interrupted_copy_resumes,
    a_copy_onto_itself_destroys_no_run,
    a_source_that_changes_fails_the_copy,
    a_branch_is_seeded_from_a_source_in_use_and_gets_none_of_its_runs,
    other_documents_in_the_target_are_left_alone_unless_told,
    tokens_rise_through_a_copy_whatever_the_clock_says,
    a_journal_is_replayed_with_writes_of_the_callers_own,
];

const MANIFEST: &str = r#"
[services.shop.collections.items]
public = ["n"]
indexes = [{ name = "by_n", fields = ["n"] }, { name = "by_tag", fields = ["tags[]"] }]
"#;

const DOCUMENTS: &str = r#"
{"_id": "a", "n": 9007199254740993, "tags": ["x"], "secret": 1.0}
{"_id": 7, "n": -9223372036854775808, "bytes": {"$binary": {"base64": "AP8=", "subType": "00"}}}
{"_id": {"$oid": "507f1f77bcf86cd799439011"}, "at": {"$date": "2020-01-02T03:04:05Z"}}
"#;

async fn filled_file() -> (Store, Service) {
    let store = Store::builder().manifest(MANIFEST.parse().unwrap()).open("memory:").await.unwrap();
    let service = store.service(SERVICE).unwrap();
    import(&service.collection("items").unwrap(), DOCUMENTS).await.unwrap();
    (store, service)
}

async fn empty_file() -> Service {
    Store::open("memory:").await.unwrap().service(SERVICE).unwrap()
}

async fn items(service: &Service) -> Vec<String> {
    export(&service.collection("items").unwrap()).await
}

async fn a_branch_is_seeded_from_a_source_in_use_and_gets_none_of_its_runs(world: &World) {
    let (_store, main) = filled_file().await;
    main.workflows().submit(&Graph::new([task("a")])).await.unwrap();
    let before = items(&main).await;
    let branch = world.client().await;
    let mut has_written = false;
    let write_meanwhile = |progress: lockstead::transfer::CopyProgress<'_>| {
        if progress.phase == "copying" && !std::mem::replace(&mut has_written, true) {
            let items = main.collection("items").unwrap();
            let write = move || crate::harness::block_on(items.delete("a")).unwrap();
            std::thread::spawn(write).join().unwrap();
        }
    };
    let seeded = main.seed(&branch.service, OnExistingData::Refuse, write_meanwhile).await.unwrap();
    assert!(seeded.has_source_changed);
    assert_eq!(items(&branch.service).await, before);
    assert!(branch.service.workflows().claim(&claimant(), Duration::ZERO).await.unwrap().is_none());
}

async fn a_copy_onto_itself_destroys_no_run(world: &World) {
    let [source, same] = world.clients().await;
    let workflows = source.service.workflows();
    workflows.submit(&Graph::new([task("a")])).await.unwrap();
    let attempt = workflows.claim(&claimant(), Duration::MAX).await.unwrap().unwrap();
    for on_existing in [OnExistingData::Refuse, OnExistingData::Replace] {
        let copied = source.service.copy_to(&same.service, on_existing, |_| {}).await;
        assert_fails(copied, Invalid, "the source itself");
    }
    workflows.complete(attempt.fence(), Ok(json!(1))).await.unwrap();
}

async fn a_service_goes_there_and_back_whole(world: &World) {
    let (_, file) = filled_file().await;
    let there = world.client().await;
    let back = empty_file().await;
    let copied = file.copy_to(&there.service, OnExistingData::Refuse, |_| {}).await.unwrap();
    let same = world.client().await.service;
    assert_fails(
        there.service.copy_to(&same, OnExistingData::Refuse, |_| {}).await,
        Invalid,
        "the source itself",
    );
    let declaring = world.declaring(MANIFEST).await;
    assert!(!declaring.service.status().await.unwrap().iter().any(Item::is_pending));

    let returned = declaring.service.copy_to(&back, OnExistingData::Refuse, |_| {}).await.unwrap();
    let [first, second] = [&copied, &returned].map(|copy| &copy.collections[0]);
    assert_eq!((first.documents, first.indexes, &first.checksum), (3, 2, &second.checksum));
    assert_eq!(items(&back).await, items(&file).await);
    let by_tag = "SELECT * FROM items WHERE ANY t IN tags SATISFIES t = 'x' END";
    let plan = back.query(by_tag, &Parameters::new()).unwrap().explain().await.unwrap();
    assert_eq!(plan.index.unwrap(), "by_tag (tags[])");
    let seen = back.public_view().get("items", "a").await.unwrap().unwrap();
    assert_eq!(seen.body.as_str(), r#"{"n":9007199254740993}"#);
}

async fn an_interrupted_copy_resumes(world: &World) {
    let file = empty_file().await;
    let target = world.client().await;
    let lines: String = (0..1200).map(|key| format!("{{\"_id\": {key}}}")).collect();
    import(&file.collection("items").unwrap(), lines).await.unwrap();
    let faults = &target.faults;
    let cut = file.copy_to(&target.service, OnExistingData::Refuse, |progress| {
        if progress.phase == "copying" {
            faults.set(|call| (*call == Call::WriteDocuments).then_some(Fault::Refuse));
        }
    });
    assert_fails(cut.await, Unavailable, "copying `shop`");
    faults.heal();
    let copied = file.copy_to(&target.service, OnExistingData::Refuse, |_| {}).await.unwrap();
    assert_eq!((copied.collections[0].documents, copied.collections[0].written), (1200, 200));
}

async fn a_source_that_changes_fails_the_copy(world: &World) {
    let (_, file) = filled_file().await;
    let target = world.client().await;
    let (reached, at_the_load) = tokio::sync::oneshot::channel();
    let mut reached = Some(reached);
    target.faults.set(move |call| {
        reached.take_if(|_| *call == Call::WriteDocuments)?.send(()).ok().map(|()| Fault::Hang)
    });
    let write = async {
        at_the_load.await.unwrap();
        file.collection("items").unwrap().upsert("a", json!({ "n": 2 })).await.unwrap();
        target.faults.heal();
    };
    let (copied, ()) =
        tokio::join!(file.copy_to(&target.service, OnExistingData::Refuse, |_| {}), write);
    assert_fails(copied, Conflict, "the source changed meanwhile, in `items`");
    file.copy_to(&target.service, OnExistingData::Replace, |_| {}).await.unwrap();
    assert_eq!(items(&target.service).await, items(&file).await);
}

async fn other_documents_in_the_target_are_left_alone_unless_told(world: &World) {
    let (_, file) = filled_file().await;
    let target = world.client().await;
    target.collection("items").insert("theirs", json!({})).await.unwrap();
    assert_fails(
        file.copy_to(&target.service, OnExistingData::Refuse, |_| {}).await,
        Conflict,
        "\"theirs\"",
    );
    assert_eq!(items(&target.service).await, [r#"{"_id":"theirs"}"#]);
    file.copy_to(&target.service, OnExistingData::Replace, |_| {}).await.unwrap();
    assert_eq!(items(&target.service).await, items(&file).await);
}

async fn tokens_rise_through_a_copy_whatever_the_clock_says(world: &World) {
    let source = world.client().await;
    let target = empty_file().await;
    source.clock.wall.set_skew(100 * 365 * 24 * 3600);
    target.lock("l").acquire().await.unwrap().release().await.unwrap();
    let held = source.service.lock("l").acquire().await.unwrap();
    source.service.copy_to(&target, OnExistingData::Refuse, |_| {}).await.unwrap();
    let next = target.lock("l").acquire_within(Duration::ZERO).await.unwrap();
    assert!(next.token() > held.token());
}

async fn a_journal_is_replayed_with_writes_of_the_callers_own(world: &World) {
    let (store, file) = filled_file().await;
    let target = world.client().await;
    file.collection("items").unwrap().delete(7).await.unwrap();
    file.declare(CollectionSpec::new("unused".parse().unwrap())).await.unwrap();
    let marks = target.collection("marks");
    let mut entries = store.journal().unwrap().since(0);
    let mut last = None;
    while let Some(entry) = entries.try_next().await.unwrap() {
        if entry.namespace().service == *file.name() {
            let batch = target.service.batch().replay(&entry);
            batch.upsert(&marks, "at", json!({ "at": entry.position() })).commit().await.unwrap();
            last = Some(entry.position());
        }
    }
    assert_eq!(items(&target.service).await, items(&file).await);
    assert_eq!(body(&marks, "at").await, Some(json!({ "at": last })));
    target.collection("unused").require().await.unwrap();

    let revision = file.collection("items").unwrap().insert("new", json!({})).await.unwrap();
    let entry = store.journal().unwrap().entry_of(revision).await.unwrap().unwrap();
    let refused = target.service.batch().replay(&entry).insert(&marks, "at", json!({}));
    assert_fails(refused.commit().await, Conflict, "already exists");
    assert_eq!(body(&target.collection("items"), "new").await, None);
}
