//! The storage manager, with many processes on one store, and branch environments.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use lockstead::{
    Environment,
    ErrorKind::{Conflict, Invalid, NotFound, Unavailable},
    OnInUse, json,
    schema::{CollectionSpec, Readiness, State},
};
use lockstead_core::seam::Step;

use super::{Cases, assert_fails, body, export};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::{Client, World},
};

pub(super) const CASES: Cases = named_async![
    one_of_a_fleet_does_the_work_and_a_restart_makes_no_management_call,
    followers_wait_and_one_finishes_for_a_process_that_died,
    a_busy_server_means_wait,
    what_somebody_deletes_comes_back_and_checks_back_off,
    old_and_new_versions_do_not_undo_each_others_view,
    overlapping_declarations_all_become_ready,
    only_prune_removes_and_only_what_it_was_shown,
    a_branch_that_is_opened_while_its_drop_waits_is_kept,
    shutdown_finishes_pending_storage_and_waits_for_dependents,
    branches_are_listed_as_typed_and_dropped_only_when_idle,
    a_branch_stays_in_use_for_a_guard_that_outlives_its_store,
];

const MANIFEST: &str = "[services.shop.collections]
beers.indexes = [{ name = 'by_style', fields = ['style'] }, { name = 'by_abv', fields = ['abv'] }]
pubs.indexes = [{ name = 'by_city', fields = ['city'] }]";

/// Counts a client's management calls from now on.
fn count_management(client: &Client) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&count);
    client.faults.set(move |call| {
        counter.fetch_add(usize::from(matches!(call, Call::Observe | Call::Apply)), Relaxed);
        None
    });
    count
}

async fn is_all_ready(client: &Client) -> bool {
    client.service.status().await.unwrap().iter().all(|item| !item.is_pending())
}

async fn one_of_a_fleet_does_the_work_and_a_restart_makes_no_management_call(world: &World) {
    // On a store where the control namespace has to be created, that comes before any turn.
    world.client().await.collection("first").insert("k", json!({})).await.unwrap();
    let fleet = join_all((0..6).map(|_| world.declaring(MANIFEST))).await;
    let counts: Vec<_> = fleet.iter().map(count_management).collect();
    assert_eq!(fleet[0].service.readiness(), Readiness::Reconciling);
    for ready in join_all(fleet.iter().map(|client| client.service.ready())).await {
        ready.unwrap();
    }
    assert_eq!(counts.iter().filter(|count| count.load(Relaxed) > 0).count(), 1);
    assert!(fleet[5].service.readiness() == Readiness::Ready && is_all_ready(&fleet[5]).await);

    let restarted = world.declaring(MANIFEST).await;
    let count = count_management(&restarted);
    restarted.service.ready().await.unwrap();
    restarted.collection("beers").insert("k", json!({})).await.unwrap();
    world.pass(Duration::from_secs(30)).await;
    assert_eq!(count.load(Relaxed), 0);
}

async fn followers_wait_and_one_finishes_for_a_process_that_died(world: &World) {
    world.client().await.collection("first").insert("k", json!({})).await.unwrap();
    let doomed = world.declaring(MANIFEST).await;
    let follower = world.declaring(MANIFEST).await;
    let (died, mut has_died) = tokio::sync::watch::channel(false);
    // It dies as its first step lands: where builds are deferred, between create and build.
    doomed.faults.set(move |call| {
        let is_dead = *died.borrow();
        let fault = if is_dead {
            Some(Fault::Hang)
        } else {
            (*call == Call::Apply).then_some(Fault::HangReply)
        };
        fault.inspect(|_| died.send_modify(|died| *died = true))
    });
    assert_eq!(doomed.service.readiness(), Readiness::Reconciling);
    has_died.wait_for(|died| *died).await.unwrap();

    let service = follower.service.clone();
    let ready = world.start(async move { service.ready().await }).await;
    world.pass(Duration::from_secs(5)).await;
    assert!(ready.is_pending());
    world.pass(Duration::from_secs(7)).await;
    ready.await.unwrap();
    assert!(is_all_ready(&follower).await);
}

async fn a_busy_server_means_wait(world: &World) {
    let client = world.declaring(MANIFEST).await;
    let mut calls = 0;
    client.faults.set(move |call| {
        let is_management = matches!(call, Call::Observe | Call::Apply);
        calls += usize::from(is_management);
        (is_management && [1, 4, 5].contains(&calls)).then_some(if calls == 5 {
            Fault::LoseReply
        } else {
            Fault::Refuse
        })
    });
    client.service.ready().await.unwrap();
    assert!(is_all_ready(&client).await);
}

async fn what_somebody_deletes_comes_back_and_checks_back_off(world: &World) {
    let client = world.declaring(MANIFEST).await;
    client.service.ready().await.unwrap();
    world.pass(Duration::from_secs(100)).await;
    let count = count_management(&client);
    world.pass(Duration::from_secs(180)).await;
    assert!((2..=3).contains(&count.load(Relaxed)), "{count:?} looks in three minutes");

    let backend = world.backend().await;
    for step in [
        Step::DropIndex("beers".parse().unwrap(), "by_abv".into()),
        Step::DropCollection("pubs".parse().unwrap()),
    ] {
        backend.apply(&world.namespace(), &step).await.unwrap();
    }
    assert!(!is_all_ready(&client).await, "status looks at the store, not at the ledger");
    world.pass(Duration::from_secs(60)).await;
    while !is_all_ready(&client).await {}

    // However long the pause has grown, a new declaration needs no time to pass.
    let spec = CollectionSpec::new("late".parse().unwrap()).index("by_a", &["a"]).unwrap();
    assert_eq!(client.service.declare(spec).await.unwrap().readiness(), Readiness::Ready);
}

async fn old_and_new_versions_do_not_undo_each_others_view(world: &World) {
    let version = |public: &str| format!("services.shop.collections.beers.public = [{public}]");
    let index = "services.shop.collections.beers.indexes = [{ name = 'a', fields = ['a'] }]";
    let old = world.declaring(&format!("{}\n{index}", version("'name', 'cost'"))).await;
    old.collection("beers").insert("k", json!({"name": "A", "cost": 1})).await.unwrap();
    let new = world.declaring(&version("'name'")).await.service;
    new.ready().await.unwrap();
    assert_eq!(new.prune(&new.plan().await.unwrap()).await.unwrap().len(), 1);

    world.declaring(&version("'name', 'cost'")).await.service.ready().await.unwrap();
    world.pass(Duration::from_secs(130)).await;
    assert_eq!(
        old.service.public_view().get("beers", "k").await.unwrap().unwrap().body.as_str(),
        r#"{"name":"A"}"#
    );
}

async fn overlapping_declarations_all_become_ready(world: &World) {
    let client = world.client().await;
    let narrow = CollectionSpec::new("beers".parse().unwrap());
    let mut wide = narrow.clone().index("by_a", &["a"]).unwrap();
    wide.public = vec!["a".parse().unwrap()];
    let (older, newer) = tokio::join!(client.service.declare(narrow), client.service.declare(wide));
    older.unwrap().insert("k", json!({})).await.unwrap();
    assert!(newer.unwrap().readiness() == Readiness::Ready && is_all_ready(&client).await);
}

async fn a_branch_that_is_opened_while_its_drop_waits_is_kept(world: &World) {
    let open = async |environment: &str| {
        let client =
            world.client_with(|builder| builder.environment(environment.parse().unwrap())).await;
        let name = format!("late-{}", world.namespace().environment.tag().unwrap());
        (client.store.service(&name).unwrap(), client)
    };
    let (branch, first) = open("b").await;
    branch.collection("c").unwrap().insert("k", json!({})).await.unwrap();
    first.store.shutdown().await.unwrap();

    let (blocker, blocked) = open("main").await;
    let (stalls, mut has_stalled) = tokio::sync::watch::channel(false);
    blocked.faults.set(move |call| {
        stalls.send_modify(|is_stalled| *is_stalled |= *call == Call::Observe);
        stalls.borrow().then_some(Fault::Hang)
    });
    let _in_turn = world.start(async move { blocker.prune(&[]).await }).await;
    has_stalled.wait_for(|is_stalled| *is_stalled).await.unwrap();
    let operator = open("main").await.0;
    let dropping = world
        .start(
            async move { operator.drop_environment(&"b".parse().unwrap(), OnInUse::Refuse).await },
        )
        .await;

    let reopened = open("b").await.0.collection("c").unwrap();
    reopened.insert("later", json!({})).await.unwrap();
    assert_fails(world.until(dropping).await.0, Conflict, "open");
    assert_eq!(export(&reopened).await.len(), 2);
}

async fn only_prune_removes_and_only_what_it_was_shown(world: &World) {
    let old = world.declaring(MANIFEST).await;
    old.service.ready().await.unwrap();
    old.collection("beers").insert("k", json!({"style": "Porter"})).await.unwrap();
    old.collection("pubs").insert("k", json!({})).await.unwrap();
    let new = world
        .declaring(
            "services.shop.collections.beers.indexes = [{ name = 'by_abv', fields = ['abv'] }]",
        )
        .await;
    new.service.apply(Duration::from_secs(60), |_| {}).await.unwrap();
    assert!(is_all_ready(&old).await);

    let shown = new.service.plan().await.unwrap();
    world.client().await.collection("since").insert("k", json!({})).await.unwrap();
    // As a busy server does.
    new.faults.once(|call| *call == Call::Apply, Fault::Refuse);
    let removed: Vec<_> = new
        .service
        .prune(&shown)
        .await
        .unwrap()
        .iter()
        .map(|item| item.resource.to_string())
        .collect();
    assert_eq!(removed, ["index by_style (style)", "collection", "index by_city (city)"]);
    let left: Vec<_> = new.service.status().await.unwrap().iter().map(|item| item.state).collect();
    assert_eq!(left, [State::Ready, State::Ready, State::Undeclared]);
    assert_eq!(export(&new.collection("beers")).await.len(), 1);

    // The ledger no longer vouches for what is gone.
    let again = world.declaring(MANIFEST).await;
    again.service.ready().await.unwrap();
    assert!(is_all_ready(&again).await && export(&again.collection("pubs")).await.is_empty());
}

async fn shutdown_finishes_pending_storage_and_waits_for_dependents(world: &World) {
    let client = world.declaring(MANIFEST).await;
    let witness = world.declaring(MANIFEST).await;
    let dependent = client.store.dependent();
    let beers = client.collection("beers");
    let _task = world
        .start(async move {
            dependent.stopping().await;
            beers.insert("last words", json!({})).await.unwrap();
        })
        .await;
    let election = client.service.election("e");
    let (leads, is_leading) = tokio::sync::oneshot::channel();
    let mut leads = Some(leads);
    let work = move |_| {
        leads.take().map(|leads| leads.send(()));
        std::future::pending::<()>()
    };
    let leader =
        world.start(async move { election.run_until(std::future::pending(), work).await }).await;
    is_leading.await.unwrap();

    assert_eq!(client.service.readiness(), Readiness::Reconciling);
    client.store.shutdown().await.unwrap();
    assert_eq!(leader.await, Ok(None));
    assert!(
        is_all_ready(&witness).await
            && body(&witness.collection("beers"), "last words").await.is_some()
    );
    assert!(witness.service.locks().await.unwrap().is_empty());

    let _never_done = witness.store.dependent();
    assert_fails(
        witness.store.shutdown_within(Duration::ZERO).await,
        Unavailable,
        "still under way",
    );
}

async fn branches_are_listed_as_typed_and_dropped_only_when_idle(world: &World) {
    // The list is kept in `main`, which tests on one server share, so this has a service of its own.
    let name = format!("branches-{:x}", rand::random::<u64>());
    let open = async |environment: &str| {
        let client =
            world.client_with(|builder| builder.environment(environment.parse().unwrap())).await;
        (client.store.service(&name).unwrap(), client.store)
    };
    let [first, second, main] = ["feature/JIRA-123_Fix", "feature/jira-123-fix", "main"]
        .map(|name| name.parse::<Environment>().unwrap());
    let mut stores = Vec::new();
    for environment in [&first, &second, &main] {
        let (service, store) = open(environment.as_str()).await;
        service.collection("c").unwrap().insert("k", json!({"in": environment})).await.unwrap();
        stores.push(store);
    }
    stores[0].shutdown().await.unwrap();
    world.pass(Duration::from_secs(100)).await;

    let operator = open("main").await.0;
    let listed = async || -> Vec<_> {
        operator
            .environments()
            .await
            .unwrap()
            .into_iter()
            .map(|one| (one.name, one.is_in_use, one.idle.as_secs()))
            .collect()
    };
    assert_eq!(listed().await, [(first.clone(), false, 100), (second.clone(), true, 40)]);
    assert_fails(operator.drop_environment(&main, OnInUse::Drop).await, Invalid, "never");
    assert_fails(operator.drop_environment(&second, OnInUse::Refuse).await, Conflict, "open");
    operator.drop_environment(&first, OnInUse::Refuse).await.unwrap();
    assert_fails(
        operator.drop_environment(&first, OnInUse::Refuse).await,
        NotFound,
        "no environment",
    );

    for (environment, is_kept) in [(&first, false), (&second, true), (&main, true)] {
        let found = body(&open(environment.as_str()).await.0.collection("c").unwrap(), "k").await;
        assert_eq!(found, is_kept.then(|| json!({"in": environment})));
    }
    assert_eq!(listed().await.len(), 1);
}

async fn a_branch_stays_in_use_for_a_guard_that_outlives_its_store(world: &World) {
    let name = format!("branches-{:x}", rand::random::<u64>());
    let open = async |environment: &str| {
        world.client_with(|builder| builder.environment(environment.parse().unwrap())).await.store
    };
    let store = open("guard").await;
    let service = store.service(&name).unwrap();
    service.collection("c").unwrap().insert("k", json!({})).await.unwrap();
    let _guard = service.lock("l").acquire().await.unwrap();
    drop((service, store));

    world.pass(Duration::from_secs(70)).await;
    let listed = open("main").await.service(&name).unwrap().environments().await.unwrap();
    assert_eq!(listed[0].idle.as_secs(), 10);
}
