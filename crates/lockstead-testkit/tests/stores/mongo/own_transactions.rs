//! Fencing transactions that an application runs through its own driver.

use std::time::Duration;

use bson::{Document, doc};
use lockstead::{
    Error,
    ErrorKind::{self, Invalid, LockLost},
    Service,
    lock::{Guard, MIN_LEASE},
};
use lockstead_testkit::named_async;
use mongodb::{ClientSession, error as driver};

use super::{Cases, Site};

pub(super) const CASES: Cases = named_async![
    a_drivers_transaction_commits_only_under_its_lock,
    a_drivers_stalled_transaction_is_aborted_and_no_other,
    a_drivers_busy_transaction_is_aborted_too,
];

fn kind_of(result: driver::Result<()>) -> ErrorKind {
    result.unwrap_err().get_custom::<Error>().unwrap().kind()
}

impl Site {
    async fn open_transaction(&self) -> ClientSession {
        let mut session = self.database.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        session
    }

    async fn insert(&self, key: &str, session: &mut ClientSession) {
        let own = self.database.collection::<Document>("own");
        own.insert_one(doc! { "_id": key }).session(session).await.unwrap();
    }

    async fn keys(&self) -> Vec<bson::Bson> {
        self.database.collection::<Document>("own").distinct("_id", doc! {}).await.unwrap()
    }

    async fn insert_under(&self, service: &Service, guard: &Guard, key: &str) -> ClientSession {
        let mut session = self.open_transaction().await;
        service.fence_transaction(guard, &mut session).await.unwrap();
        self.insert(key, &mut session).await;
        session
    }
}

async fn a_drivers_transaction_commits_only_under_its_lock(site: &Site) {
    let service = site.service("", "").await;
    site.run(doc! { "create": "own" }).await;
    let guard = service.lock("l").acquire().await.unwrap();
    let mut session = site.insert_under(&service, &guard, "held").await;
    // Asking again inside the transaction must not wait for it.
    service.fence_transaction(&guard, &mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    assert_eq!(kind_of(service.fence_transaction(&guard, &mut session).await), Invalid);

    let statement = service.driver_fence(&guard, bson::Uuid::new()).await.unwrap();
    let fence = guard.fence().clone();
    guard.release().await.unwrap();
    let mut late = site.open_transaction().await;
    assert_eq!(kind_of(service.fence_transaction(&fence, &mut late).await), LockLost);
    let command = bson::serialize_to_document(&statement.command).unwrap();
    let refusal = site.database.run_command(command).session(&mut late).await.unwrap_err();
    let driver::ErrorKind::Command(refusal) = *refusal.kind else { panic!("{refusal}") };
    assert_eq!(refusal.code, statement.refusal_code);
    assert!(refusal.message.contains("no longer held"), "{refusal}");
    assert!(late.commit_transaction().await.is_err());
    assert_eq!(site.keys().await, ["held".into()]);
}

async fn a_drivers_stalled_transaction_is_aborted_and_no_other(site: &Site) {
    let holder = site.service("", "").await;
    site.run(doc! { "create": "own" }).await;
    let innocent = holder.lock("other").acquire().await.unwrap();
    let mut waiting = site.insert_under(&holder, &innocent, "innocent").await;
    let unrenewed = holder.lock("l").lease(4 * MIN_LEASE);
    let held = unrenewed.acquire_detached("r", Duration::ZERO).await.unwrap();
    // A session that was fenced earlier is back at other work, as a pool would have it.
    let mut reused = site.open_transaction().await;
    holder.fence_transaction(&held.fence, &mut reused).await.unwrap();
    reused.commit_transaction().await.unwrap();
    reused.start_transaction().await.unwrap();
    site.insert("reused", &mut reused).await;
    let mut stalled = site.open_transaction().await;
    holder.fence_transaction(&held.fence, &mut stalled).await.unwrap();
    site.insert("stalled", &mut stalled).await;

    // The server itself would end that transaction only after a minute.
    let rival = site.service("", "").await;
    let next = rival.lock("l").acquire_within(Duration::from_secs(40)).await.unwrap();
    site.insert_under(&rival, &next, "successor").await.commit_transaction().await.unwrap();
    assert!(stalled.commit_transaction().await.is_err());
    waiting.commit_transaction().await.unwrap();
    reused.commit_transaction().await.unwrap();
    assert_eq!(site.keys().await, ["innocent", "reused", "successor"].map(bson::Bson::from));
}

async fn a_drivers_busy_transaction_is_aborted_too(site: &Site) {
    let service = site.service("", "").await;
    site.run(doc! { "create": "own" }).await;
    let guard = service.lock("l").acquire().await.unwrap();
    let mut session = site.insert_under(&service, &guard, "busy").await;
    let own = site.database.collection::<Document>("own");
    let work = async { while own.find_one(doc! {}).session(&mut session).await.is_ok() {} };
    let (released, ()) = tokio::join!(guard.release(), work);
    released.unwrap();
    assert!(session.commit_transaction().await.is_err());
}
