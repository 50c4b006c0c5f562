//! A server that turns requests down, as a full disk or Atlas does. Fail points play both.
//!
//! A server has one fail point, so each of these tests has a server of its own.

use std::time::Duration;

use bson::{Document, doc};
use lockstead::{
    ErrorKind::{Denied, Internal, OutcomeUnknown, Unavailable},
    Store, json,
    schema::{BudgetScope, State},
    workflow::{Attempt, Graph, RunState, Task},
};
use lockstead_testkit::{
    conformance::{assert_fails, body, import},
    harness::{Suite, block_on},
    mongod::Mongod,
    named_async,
};

use super::{Cases, Site};

const OUT_OF_DISK: i32 = 14031;
const ATLAS: i32 = 8000;
const UNHEARD_OF: i32 = 9_999_901;

const CASES: Cases = named_async![
    a_write_that_no_majority_confirms_is_reported_as_unknown,
    a_write_whose_reply_is_lost_is_applied_once,
    a_servers_trouble_is_not_the_callers_fault,
    storage_is_created_once_the_server_has_room_again,
    a_result_is_recorded_once_the_server_has_room_again,
    an_abandoned_query_is_stopped_on_the_server,
    atlas_denials_are_denials,
    without_current_op_a_build_is_still_awaited,
];

pub fn add(suite: &mut Suite) {
    for (name, case) in CASES {
        suite.add(format!("mongodb::refusals::{name}"), &["mongod"], move || {
            let mongod = Mongod::replica_set();
            block_on(async { case(&Site::new(mongod.address()).await).await });
        });
    }
}

impl Site {
    /// Fails Lockstead's commands as `data` says, `times` times. Returns how often it had before.
    async fn fail(&self, times: i32, commands: &[&str], mut data: Document) -> i64 {
        data.extend(doc! { "failCommands": commands, "appName": "lockstead" });
        let set =
            doc! { "configureFailPoint": "failCommand", "mode": { "times": times }, "data": data };
        let reply = self.admin(set).await;
        reply.get_i64("count").or(reply.get_i32("count").map(i64::from)).unwrap()
    }

    async fn fail_with(&self, commands: &[&str], code: i32) -> i64 {
        self.fail(i32::MAX, commands, doc! { "errorCode": code }).await
    }

    async fn await_failures(&self, count: i64) {
        let wait =
            doc! { "waitForFailPoint": "failCommand", "timesEntered": count, "maxTimeMS": 60_000 };
        self.admin(wait).await;
    }

    async fn recover(&self) {
        self.admin(doc! { "configureFailPoint": "failCommand", "mode": "off" }).await;
    }
}

async fn a_write_that_no_majority_confirms_is_reported_as_unknown(site: &Site) {
    let service = site.service("", "").await;
    let items = service.collection("c").unwrap();
    items.insert("warm", json!({})).await.unwrap();
    service.lock("l").acquire().await.unwrap().release().await.unwrap();
    let unconfirmed = doc! { "writeConcernError": { "code": 64, "errmsg": "timed out" } };
    // The sweep that the lock has started inserts too.
    let mut of_items = unconfirmed.clone();
    of_items.insert("namespace", format!("{}.c", site.database.name()));
    site.fail(1, &["insert"], of_items).await;
    assert_fails(items.insert("k", json!({})).await, OutcomeUnknown, "may or may not");

    site.fail(1, &["update"], unconfirmed.clone()).await;
    let guard = service.lock("l").try_acquire().await.unwrap();
    site.fail(1, &["commitTransaction"], unconfirmed).await;
    items.fenced(&guard).insert("once", json!({})).await.unwrap();
    let status = service.lock("l").status().await.unwrap();
    assert_eq!((status.holders.len(), status.waiters.len()), (1, 0));
}

async fn a_write_whose_reply_is_lost_is_applied_once(site: &Site) {
    let items = site.service("", "").await.collection("c").unwrap();
    items.insert("warm", json!({})).await.unwrap();
    // The write is carried out, and then the primary seems to step down.
    let stepped_down = doc! { "writeConcernError": { "code": 189, "errmsg": "stepped down" } };
    site.fail(2, &["insert"], stepped_down.clone()).await;
    items.insert("k", json!({})).await.unwrap();
    site.fail(1, &["delete"], stepped_down).await;
    assert!(items.delete("k").await.unwrap());
    site.fail(2, &["update"], doc! { "closeConnection": true }).await;
    items.upsert("k", json!({ "n": 1 })).await.unwrap();
    assert_eq!(body(&items, "k").await, Some(json!({ "n": 1 })));
}

async fn a_servers_trouble_is_not_the_callers_fault(site: &Site) {
    let service = site.service("", "").await;
    let items = service.collection("c").unwrap();
    items.insert("warm", json!({})).await.unwrap();
    for (code, kind) in [(OUT_OF_DISK, Unavailable), (UNHEARD_OF, Internal)] {
        site.fail_with(&["insert", "find"], code).await;
        let phrase = code.to_string();
        assert_fails(items.insert("k", json!({})).await, kind, &phrase);
        assert_fails(items.get("k").await, kind, &phrase);
        let batch = service.batch().insert(&items, "a", json!({})).insert(&items, "b", json!({}));
        assert_fails(batch.commit().await, kind, &phrase);
    }
}

async fn storage_is_created_once_the_server_has_room_again(site: &Site) {
    for (field, code) in [("a", OUT_OF_DISK), ("b", UNHEARD_OF)] {
        let service = site
            .service("", &format!("indexes = [{{ name = '{field}', fields = ['{field}'] }}]"))
            .await;
        site.fail_with(&["createIndexes"], code).await;
        let items = service.collection("c").unwrap();
        let write = tokio::spawn(async move { items.insert(field, json!({})).await });
        let is_explained = |item: &lockstead::schema::Item| {
            item.state == State::Missing
                && item.cause.as_ref().is_some_and(|cause| cause.contains(&code.to_string()))
        };
        while !service.status().await.unwrap().iter().any(is_explained) {}
        site.recover().await;
        write.await.unwrap().unwrap();
    }
}

async fn a_result_is_recorded_once_the_server_has_room_again(site: &Site) {
    for code in [OUT_OF_DISK, UNHEARD_OF] {
        let workflows = site.service("", "").await.workflows();
        let kind = format!("t{code}");
        let run = workflows.submit(&Graph::new([Task::new("t", kind.as_str())])).await.unwrap();
        let (started, mut starts) = tokio::sync::mpsc::channel(1);
        let handler = move |_: Attempt, (): ()| {
            let started = started.clone();
            async move {
                let (finish, finished) = tokio::sync::oneshot::channel::<()>();
                started.send(finish).await.unwrap();
                finished.await.unwrap();
                // Long enough for a record of its own.
                Ok("x".repeat(200))
            }
        };
        tokio::spawn(workflows.worker().handle(kind.as_str(), 1, handler).run());
        let finish = starts.recv().await.unwrap();
        let before = site.fail_with(&["update"], code).await;
        finish.send(()).unwrap();
        site.await_failures(before + 1).await;
        site.recover().await;
        assert_eq!(run.wait().await.unwrap().state, RunState::Succeeded);
    }
}

async fn an_abandoned_query_is_stopped_on_the_server(site: &Site) {
    // A view that takes ten minutes to read.
    site.run(doc! { "insert": "one", "documents": [{}] }).await;
    let slow =
        doc! { "body": "function() { sleep(600000); return true; }", "args": [], "lang": "js" };
    let pipeline = vec![doc! { "$match": { "$expr": { "$function": slow } } }];
    site.run(doc! { "create": "c", "viewOn": "one", "pipeline": pipeline }).await;
    let items = site.service("", "").await.collection("c").unwrap();
    let is_at_work = async || {
        let filter = doc! { "currentOp": 1, "appName": "lockstead", "command.find": "c" };
        !site.admin(filter).await.get_array("inprog").unwrap().is_empty()
    };
    tokio::select! {
        ended = items.export() => panic!("the query ended: {:?}", ended.err()),
        () = async { while !is_at_work().await {} } => {}
    }
    while is_at_work().await {}
}

async fn atlas_denials_are_denials(site: &Site) {
    let name = site.database.name();
    let url = format!("mongodb://{}", site.address);
    // The user has no role on the shared database.
    site.fail(
        i32::MAX,
        &["find"],
        doc! { "errorCode": ATLAS, "namespace": "lockstead._lockstead" },
    )
    .await;
    let store = Store::open(&url).await.unwrap();
    let service = store.service(name).unwrap();
    let items = service.collection("c").unwrap();
    items.insert("k", json!({})).await.unwrap();
    assert_eq!(service.budget().await.unwrap().1, BudgetScope::Service);
    assert_eq!(store.services().await.unwrap().len(), 1);

    site.fail_with(&["find", "insert"], ATLAS).await;
    assert_fails(items.get("k").await, Denied, "readWrite");
    assert_fails(items.insert("l", json!({})).await, Denied, "readWrite");

    // Any variable that is set will do for a password.
    let manifest = format!("[services.{name}]\npassword_env = 'PATH'");
    let store = Store::builder().manifest(manifest.parse().unwrap()).open(&url).await.unwrap();
    for command in ["usersInfo", "createUser"] {
        site.fail_with(&[command], ATLAS).await;
        let applied = store.service(name).unwrap().apply(Duration::from_secs(60), |_| {}).await;
        assert_fails(applied, Denied, "Atlas keeps its users itself");
    }
}

async fn without_current_op_a_build_is_still_awaited(site: &Site) {
    import(&site.service("", "").await.collection("c").unwrap(), "{}{}").await.unwrap();
    let hang = |mode| {
        site.admin(doc! { "configureFailPoint": "hangAfterStartingIndexBuild", "mode": mode })
    };
    hang("alwaysOn").await;
    let before = site.fail_with(&["aggregate"], ATLAS).await;
    let service = site.service("", "indexes = [{ name = 'a', fields = ['a'] }]").await;
    let finish = async {
        site.await_failures(before + 2).await;
        while service.status().await.unwrap()[1].state != (State::Building { progress: None }) {}
        hang("off").await;
    };
    tokio::join!(service.ready(), finish).0.unwrap();
}
