//! A replica set of three whose members die, freeze, and lose sight of each other.
//!
//! The servers are driven from a test's own thread, and the clients run on others.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bson::doc;
use futures_util::{TryStreamExt, future::join_all};
use lockstead::{
    Environment,
    ErrorKind::Unavailable,
    OnExistingData, Result, Service, Store, StoreBuilder, json,
    lock::Lock,
    query::{Parameters, field},
    schema::CollectionSpec,
    workflow::{Graph, RunState, Task},
};
use lockstead_mongodb::MongoBackend;
use lockstead_testkit::{
    conformance::{assert_fails, body, import},
    faults::{Activity, Call, Fault, Faulty},
    harness::{Suite, eventually},
    mongod::{Release, ReplicaSet},
    named,
};
use tokio::runtime::Runtime;

type Cases = &'static [(&'static str, fn(&Clients))];

const CASES: Cases = named![
    every_read_sees_what_a_primary_acknowledged_just_before_it_died,
    a_deposed_primary_gives_no_old_answer,
    a_router_that_is_cut_off_with_the_primary_gives_no_old_answer,
    a_direct_connection_reads_only_from_the_primary,
    a_grant_that_a_failover_takes_back_was_never_handed_out,
    a_run_that_is_submitted_across_a_failover_is_whole,
    calls_and_renewals_leave_a_frozen_primary_for_its_successor,
    indexes_are_built_while_a_secondary_is_down,
    an_arbiter_without_a_majority_of_data_nodes_is_named,
];

pub fn add(suite: &mut Suite) {
    // 8.0 and earlier answer more kinds of read from an old commit point than later ones do.
    for release in [Release::USUAL, Release("-8.0")] {
        let needs = ["mongod", "mongos"].map(|name| release.program(name));
        for (name, case) in CASES {
            let name = format!("mongodb{}::failover::{name}", release.0);
            suite.add(name, &needs.each_ref().map(String::as_str), move || {
                case(&Clients { release, runtime: Runtime::new().unwrap() });
            });
        }
    }
}

struct Clients {
    release: Release,
    runtime: Runtime,
}

impl Clients {
    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    fn service(&self, url: &str) -> Service {
        self.service_with(Store::builder(), url)
    }

    fn service_with(&self, builder: StoreBuilder, url: &str) -> Service {
        self.run(async { builder.open(url).await.unwrap().service("s").unwrap() })
    }

    /// A client for calls that are expected to get no answer.
    fn impatient(&self, url: &str) -> Service {
        self.service_with(Store::builder().call_timeout(Duration::from_secs(3)), url)
    }
}

/// Stores a document, a public view and a run.
async fn fill(service: &Service) {
    let mut spec = CollectionSpec::new("c".parse().unwrap()).index("n", &["n"]).unwrap();
    spec.public = vec!["n".parse().unwrap()];
    let items = service.declare(spec).await.unwrap();
    items.insert("a", json!({ "n": 1 })).await.unwrap();
    service.workflows().submit_as("r", &Graph::new([Task::new("t", "t")])).await.unwrap();
}

/// How many documents each kind of read sees, all asked at once. `b` is the second.
async fn counts(service: &Service) -> Vec<(&'static str, Result<usize>)> {
    let items = service.collection("c").unwrap();
    let statement = "SELECT n FROM c WHERE n > 0 ORDER BY n LIMIT 5";
    let none = Parameters::new();
    let view = service.public_view();
    let copy = Store::open("memory:").await.unwrap().service("s").unwrap();
    let counts = tokio::join!(
        async { Ok(1 + items.get("b").await?.iter().count()) },
        async { Ok(service.query(statement, &none)?.all().await?.len()) },
        async { Ok(items.find(field("n").gt(0))?.count().await? as usize) },
        async { Ok(items.export().await?.try_collect::<Vec<_>>().await?.len()) },
        async { Ok(view.query(statement, &none).await?.all().await?.len()) },
        async {
            Ok(service.copy_to(&copy, OnExistingData::Refuse, |_| {}).await?.collections[0]
                .documents as usize)
        },
    );
    let kinds = ["get", "query", "count", "export", "public view", "copy"];
    kinds.into_iter().zip(<[_; 6]>::from(counts)).collect()
}

async fn assert_all_see_two(service: &Service) {
    for (kind, count) in counts(service).await {
        assert_eq!(count, Ok(2), "{kind}");
    }
}

fn every_read_sees_what_a_primary_acknowledged_just_before_it_died(clients: &Clients) {
    let mut set = ReplicaSet::start(clients.release);
    let [writer, reader] = [(); 2].map(|()| clients.service(&set.url()));
    clients.run(fill(&writer));
    let guard = clients.run(writer.lock("quota").acquire()).unwrap();

    // The others get the write, and never the news that a majority has it.
    set.links.set_delay(Duration::from_millis(300));
    let fenced = writer.collection("c").unwrap().fenced(&guard);
    clients.run(fenced.insert("b", json!({ "n": 2 }))).unwrap();
    set.links.lose(0);
    set.members[0].kill();
    // These wait for the next primary, and reach it before it has committed anything.
    let reads = [writer, reader]
        .map(|service| clients.runtime.spawn(async move { assert_all_see_two(&service).await }));
    // Only one of the two may have the write, and the other cannot win.
    let has_write = |member: &usize| {
        let find = doc! { "find": "c", "filter": { "_id": "b" } };
        !set.members[*member].rows("s", find).is_empty()
    };
    set.step_up([1, 2].into_iter().find(has_write).unwrap());
    for read in reads {
        clients.run(read).unwrap();
    }
}

fn a_deposed_primary_gives_no_old_answer(clients: &Clients) {
    let set = ReplicaSet::start(clients.release);
    gives_no_old_answer(clients, &set, &set.url_at(0), &set.url_at(1));
}

fn a_router_that_is_cut_off_with_the_primary_gives_no_old_answer(clients: &Clients) {
    let set = ReplicaSet::shard(clients.release);
    let routers = set.routers([1, 0]);
    gives_no_old_answer(clients, &set, &routers.routers[1].url(), &routers.routers[0].url());
}

/// `stranded` is cut off with the first member, and `moving` follows the second.
fn gives_no_old_answer(clients: &Clients, set: &ReplicaSet, stranded: &str, moving: &str) {
    let branch: Environment = "branch".parse().unwrap();
    let writer = clients.service(moving);
    let stale = clients.impatient(stranded);
    let items = stale.collection("c").unwrap();
    let first = clients.run(async {
        fill(&writer).await;
        items.upsert("a", json!({ "n": 1 })).await.unwrap()
    });
    set.await_replication();

    set.links.lose(0);
    set.step_up(1);
    let in_branch = clients.service_with(Store::builder().environment(branch), moving);
    clients.run(async {
        let theirs = writer.collection("c").unwrap();
        theirs.upsert("a", json!({ "n": 3 })).await.unwrap();
        theirs.insert("b", json!({ "n": 2 })).await.unwrap();
        writer.workflows().run("r").cancel().await.unwrap();
        in_branch.collection("c").unwrap().insert("k", json!({})).await.unwrap();
        let _guard = writer.lock("l").acquire().await.unwrap();

        let run = stale.workflows().run("r");
        let lock = stale.lock("l");
        let view = stale.public_view();
        let none = Parameters::new();
        let (counts, records, writes) = tokio::join!(
            counts(&stale),
            async {
                let (run, lock, environments, view) = tokio::join!(
                    run.status(),
                    lock.status(),
                    stale.environments(),
                    view.query("SELECT n FROM c", &none),
                );
                [run.err(), lock.err(), environments.err(), view.err()]
            },
            // On the old data none of these changes anything, so no majority is asked.
            async {
                let (same, absent, unchanged) = tokio::join!(
                    items.upsert("a", json!({ "n": 1 })),
                    items.delete("b"),
                    items.replace("a", json!({ "n": 1 }), first),
                );
                [same.err(), absent.err(), unchanged.err()]
            },
        );
        let errors = counts.into_iter().map(|(_, count)| count.err()).chain(records).chain(writes);
        for (place, error) in errors.enumerate() {
            assert!(error.as_ref().is_some_and(|e| e.is_transient()), "call {place}: {error:?}");
        }
    });
    assert!(set.members[0].is("isWritablePrimary"), "it must not have known that it was deposed");

    set.links.heal();
    let healed = clients.service(stranded);
    clients.run(async {
        assert_all_see_two(&healed).await;
        assert_eq!(healed.workflows().run("r").status().await.unwrap().state, RunState::Cancelled);
        assert!(healed.environments().await.unwrap()[0].is_in_use);
    });
}

fn a_direct_connection_reads_only_from_the_primary(clients: &Clients) {
    let set = ReplicaSet::start(clients.release);
    let direct = |member: usize| format!("{}/?directConnection=true", set.members[member].url());
    assert_fails(clients.run(Store::open(&direct(1))), Unavailable, "names a secondary");

    let service = clients.service(&direct(0));
    clients.run(fill(&service));
    set.step_up(1);
    let writer = clients.service(&set.url()).collection("c").unwrap();
    clients.run(writer.insert("b", json!({ "n": 2 }))).unwrap();
    for (_, count) in clients.run(counts(&service)) {
        assert_fails(count, Unavailable, "names a secondary");
    }
}

fn a_grant_that_a_failover_takes_back_was_never_handed_out(clients: &Clients) {
    let set = ReplicaSet::start(clients.release);
    let url = format!("{}&w=1&readPreference=secondary", set.url());
    let services = [(); 2].map(|()| clients.service(&url));
    let [first, second] = services.each_ref().map(|service| service.lock("l"));
    let cycle = |lock: Lock| async move {
        let guard = lock.acquire().await.unwrap();
        let token = guard.token();
        guard.release().await.map(|()| token).unwrap()
    };
    let mut tokens = vec![clients.run(cycle(second.clone()))];
    // A primary that is cut off confirms no conflict, so the grant must be a first write that applies.
    clients.run(services[1].sweep_locks()).unwrap();
    clients.run(cycle(services[0].lock("other")));
    set.await_replication();

    set.links.lose(0);
    let doomed = clients.runtime.spawn(cycle(first.clone()));
    let held = doc! { "find": "_lockstead", "filter": { "_id": "lock/named/l", "value": { "$regex": "\"token\"" } } };
    eventually("the primary has the grant", || set.members[0].rows("s", held.clone()).pop());
    assert!(!doomed.is_finished());
    set.step_up(1);
    set.links.heal();

    let load = [&first, &second].repeat(5).into_iter();
    let load = load.map(|lock| clients.runtime.spawn(cycle(lock.clone())));
    tokens.extend(clients.run(join_all(load.chain([doomed]))).into_iter().map(Result::unwrap));
    assert_eq!(tokens.iter().min(), tokens.first());
    assert_eq!(BTreeSet::from_iter(&tokens).len(), 12);
}

fn a_run_that_is_submitted_across_a_failover_is_whole(clients: &Clients) {
    let set = ReplicaSet::start(clients.release);
    let backend = clients.run(MongoBackend::connect(&set.url())).unwrap();
    let faulty = Faulty::new(Arc::new(backend), Activity::default());
    let service = clients.run(async { Store::builder().on(faulty.clone()).service("s").unwrap() });
    clients.run(fill(&service));
    set.await_replication();

    // The run's state goes to a primary that is cut off, and its definition to the next one.
    set.links.lose(0);
    faulty.once(|call| *call == Call::WriteRecord("workflow/run/late".into()), Fault::Hang);
    let workflows = service.workflows();
    let graph = Graph::new([Task::new("t", "t")]);
    let submission =
        clients.runtime.spawn(async move { workflows.submit_as("late", &graph).await });
    let state = doc! { "find": "_lockstead", "filter": { "value": { "$regex": "\"late\"" } } };
    eventually("the primary has the state", || set.members[0].rows("s", state.clone()).pop());
    set.step_up(1);
    set.links.heal();
    eventually("it has stepped down", || (!set.members[0].is("isWritablePrimary")).then_some(()));
    faulty.heal();

    let run = clients.run(submission).unwrap().unwrap();
    assert_eq!(clients.run(run.status()).unwrap().state, RunState::Running);
}

fn calls_and_renewals_leave_a_frozen_primary_for_its_successor(clients: &Clients) {
    let set = ReplicaSet::start(clients.release);
    // With this, the driver alone would wait for an hour.
    let service = clients.service(&format!("{}&connectTimeoutMS=3600000", set.url()));
    clients.run(fill(&service));
    let guard = clients.run(service.lock("l").acquire()).unwrap();
    let items = service.collection("c").unwrap().fenced(&guard);
    clients.run(items.insert("b", json!({ "n": 2 }))).unwrap();
    set.await_replication();

    set.members[0].freeze();
    // The other members are told, so as not to wait for it. The client is not.
    set.links.lose(0);
    let calls = clients.runtime.spawn(async move {
        let (read, written) = tokio::join!(body(&items, "b"), items.upsert("c", json!({})));
        assert_eq!(read, Some(json!({ "n": 2 })));
        written.unwrap();
    });
    set.step_up(1);
    clients.run(calls).unwrap();
    assert!(!guard.remaining().is_zero());
    clients.run(guard.release()).unwrap();
}

fn indexes_are_built_while_a_secondary_is_down(clients: &Clients) {
    let mut set = ReplicaSet::start(clients.release);
    let service = clients.service(&set.url());
    // On an empty collection there is no build to wait for.
    clients.run(import(&service.collection("c").unwrap(), "{}{}")).unwrap();
    set.members[2].kill();
    let mut spec = CollectionSpec::new("c".parse().unwrap());
    for name in ["a", "b", "c", "d", "e", "f"] {
        spec = spec.index(name, &[name]).unwrap();
    }
    clients.run(async { service.declare(spec).await?.insert("k", json!({})).await }).unwrap();
}

fn an_arbiter_without_a_majority_of_data_nodes_is_named(clients: &Clients) {
    let mut set = ReplicaSet::with_arbiter(clients.release);
    let service = clients.service(&set.url());
    clients.run(fill(&service));
    let items = service.collection("c").unwrap();
    set.members[1].kill();
    let lock = service.lock("l");
    let errors = clients.run(async {
        let write = items.insert("b", json!({ "n": 2 })).await.err();
        let apply = service.apply(Duration::from_secs(2), |_| {}).await.err();
        [write, items.get("a").await.err(), lock.try_acquire().await.err(), apply]
    });
    for error in errors.map(Option::unwrap) {
        assert!(error.to_string().contains("no majority of data nodes"), "{error}");
    }

    set.members[1].restart();
    eventually("writes work again", || clients.run(items.upsert("b", json!({ "n": 2 }))).ok());
    clients.run(assert_all_see_two(&service));
}
