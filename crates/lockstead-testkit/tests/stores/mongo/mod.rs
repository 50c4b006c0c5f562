//! What is particular to MongoDB, with the bare driver playing other programs.

mod builds;
mod failover;
mod neighbours;
mod own_transactions;
mod refusals;

use std::time::Duration;

use bson::{Bson, Document, doc};
use futures_util::{TryStreamExt, future::LocalBoxFuture};
use lockstead::{
    ErrorKind::{Conflict, Incompatible, Invalid, LockLost},
    OnExistingData, Service, Store, json,
    query::Parameters,
};
use lockstead_testkit::{
    conformance::{assert_fails, body, import, rows},
    harness::{Suite, block_on},
    mongod::SharedMongod,
    named_async,
};
use mongodb::{Client, Database};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};

type Cases = &'static [(&'static str, for<'a> fn(&'a Site) -> LocalBoxFuture<'a, ()>)];

const CASES: Cases = named_async![
    a_conditional_write_notices_any_edit_by_another_program,
    an_existing_collection_works_in_place,
    a_copy_names_what_it_cannot_carry,
    indexed_queries_read_few_documents,
    a_repeated_sort_notices_each_odd_value_that_arrives,
    a_weak_url_does_not_weaken_any_acknowledged_write,
    a_holder_paused_inside_an_open_transaction_neither_blocks_takeover_nor_commits,
];

pub fn add(suite: &mut Suite, mongod: &SharedMongod) {
    for (name, case) in [CASES, neighbours::CASES, own_transactions::CASES].concat() {
        let name = format!("mongodb::server::{name}");
        if SharedMongod::is_sharded() && name.ends_with("indexed_queries_read_few_documents") {
            suite.skip(name, "mongos has no profiler");
            continue;
        }
        let mongod = mongod.clone();
        suite.add(name, &["mongod"], move || {
            let address = mongod.get().address();
            block_on(async { case(&Site::new(address).await).await });
        });
    }
    builds::add(suite);
    failover::add(suite);
    refusals::add(suite);
}

/// A database of a test's own.
struct Site {
    address: String,
    database: Database,
}

impl Site {
    async fn new(address: String) -> Self {
        let client = Client::with_uri_str(format!("mongodb://{address}")).await.unwrap();
        Self { address, database: client.database(&format!("site{:x}", rand::random::<u64>())) }
    }

    async fn service(&self, options: &str, collection: &str) -> Service {
        let manifest = format!("[services.{}.collections.c]\n{collection}", self.database.name());
        let builder = Store::builder().manifest(manifest.parse().unwrap());
        builder
            .open(&format!("mongodb://{}/?{options}", self.address))
            .await
            .unwrap()
            .service(self.database.name())
            .unwrap()
    }

    async fn run(&self, command: Document) -> Document {
        self.database.run_command(command).await.unwrap()
    }

    async fn admin(&self, command: Document) -> Document {
        self.database.client().database("admin").run_command(command).await.unwrap()
    }

    /// What the server's profiler saw during `work`.
    async fn profile(&self, work: impl Future) -> Vec<Document> {
        self.run(doc! { "profile": 2 }).await;
        work.await;
        self.run(doc! { "profile": 0 }).await;
        let profile = self.database.collection::<Document>("system.profile");
        let operations = profile
            .find(doc! { "appName": "lockstead" })
            .await
            .unwrap()
            .try_collect()
            .await
            .unwrap();
        profile.drop().await.unwrap();
        operations
    }
}

async fn a_conditional_write_notices_any_edit_by_another_program(site: &Site) {
    let ours = site.service("", "").await.collection("c").unwrap();
    let theirs = site.database.collection::<Document>("c");
    let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
    let edits: [(Bson, Bson); 7] = [
        (1.into(), 2.into()),
        (1.into(), 1_i64.into()),
        (1_i64.into(), 1.0.into()),
        (0.0.into(), (-0.0).into()),
        (decimal("1.0"), decimal("1.00")),
        ("abc".into(), "ABC".into()),
        (doc! { "a": 1, "b": 2 }.into(), doc! { "b": 2, "a": 1 }.into()),
    ];
    for (key, (before, after)) in (0_i64..).zip(edits) {
        theirs.insert_one(doc! { "_id": key, "v": before }).await.unwrap();
        let read = ours.get(key).await.unwrap().unwrap();
        theirs.update_one(doc! { "_id": key }, doc! { "$set": { "v": after } }).await.unwrap();
        assert_fails(ours.replace(key, json!({}), read.revision).await, Conflict, "has changed");
    }
}

async fn an_existing_collection_works_in_place(site: &Site) {
    let strict = doc! { "$jsonSchema": { "additionalProperties": false, "properties": { "_id": {}, "name": {} } } };
    site.run(
        doc! { "create": "c", "validator": strict, "collation": { "locale": "en", "strength": 1 } },
    )
    .await;
    let service = site.service("", "indexes = [{ name = 'name', fields = ['name'] }]").await;
    let items = service.collection("c").unwrap();
    import(&items, r#"{"_id": 1, "name": "a"} {"_id": 2, "name": "B"} {"_id": 3, "name": "A"}"#)
        .await
        .unwrap();
    let guard = service.lock("l").acquire().await.unwrap();
    items
        .fenced(&guard)
        .replace(3, json!({"name": "A"}), items.get(3).await.unwrap().unwrap().revision)
        .await
        .unwrap();

    assert_eq!(
        rows(&service, "SELECT name FROM c ORDER BY name LIMIT 2").await,
        json!([{"name": "A"}, {"name": "B"}])
    );
    assert_eq!(
        rows(&service, "SELECT COUNT(*) AS n FROM c WHERE name = 'a'").await,
        json!([{"n": 1}])
    );
    assert_fails(items.insert(4, json!({"extra": 1})).await, Invalid, "validation");

    site.database
        .collection("c")
        .insert_one(doc! { "_id": 5, "name": { "$numberLong": "5" } })
        .await
        .unwrap();
    assert_fails(
        items.get(5).await,
        Incompatible,
        "5: it has an ordinary field named `$numberLong`",
    );
}

async fn a_copy_names_what_it_cannot_carry(site: &Site) {
    let expiring = doc! { "name": "ttl", "key": { "at": 1 }, "expireAfterSeconds": 60 };
    for command in [
        doc! { "create": "c", "validator": { "n": { "$gt": 0 } } },
        doc! { "createIndexes": "c", "indexes": [expiring] },
    ] {
        site.database.run_command(command).await.unwrap();
    }
    let source = site.service("", "").await;
    let file = Store::open("memory:").await.unwrap();
    let target = file.service("copy").unwrap();
    let left_out =
        source.copy_to(&target, OnExistingData::Refuse, |_| {}).await.unwrap().left_out.join("; ");
    assert!(
        left_out.contains("`c` has a validator")
            && left_out.contains("\"ttl\" of `c` lets documents expire"),
        "{left_out}"
    );
    site.database.create_collection("order items").await.unwrap();
    assert_fails(
        source.copy_to(&target, OnExistingData::Refuse, |_| {}).await,
        Invalid,
        "\"order items\"",
    );
}

async fn indexed_queries_read_few_documents(site: &Site) {
    let service = site
        .service(
            "",
            "indexes = [{ name = 'ab', fields = ['a', 'b'] }, { name = 'n', fields = ['n'], unique = true }]",
        )
        .await;
    let documents = (0..3000).map(|n| json!({"n": n, "a": n % 2, "b": n}).to_string());
    import(&service.collection("c").unwrap(), documents.collect::<String>()).await.unwrap();
    let whole = service
        .query("SELECT n FROM c ORDER BY n DESC", &Parameters::new())
        .unwrap()
        .explain()
        .await
        .unwrap();
    assert_eq!((whole.index.as_deref(), whole.evaluator_sort), (Some("n (n) unique"), None));
    let queries = [
        "WHERE n > 2990",
        "WHERE a = 1 AND b > 2980 ORDER BY b, n",
        "WHERE a = 1 ORDER BY b DESC LIMIT 5",
        "ORDER BY n LIMIT 5",
    ];
    // Once a field has held an array, MongoDB no longer sorts a range of it by the index.
    for (odd, queries) in
        [("-1", &queries[..]), ("null", &queries), ("{}", &queries), ("[-2]", &queries[..2])]
    {
        import(&service.collection("c").unwrap(), format!(r#"{{"n": {odd}, "a": 1, "b": {odd}}}"#))
            .await
            .unwrap();
        for clauses in queries {
            let selection =
                service.query(&format!("SELECT n FROM c {clauses}"), &Parameters::new()).unwrap();
            assert!(selection.explain().await.unwrap().index.is_some(), "{clauses}");
            let operations = site.profile(async { selection.all().await.unwrap() }).await;
            let examined: i32 = operations
                .iter()
                .filter_map(|operation| operation.get_i32("docsExamined").ok())
                .sum();
            assert!(
                (5..40).contains(&examined),
                "{clauses} read {examined} documents beside {odd}"
            );
        }
    }
}

async fn a_repeated_sort_notices_each_odd_value_that_arrives(site: &Site) {
    let service = site.service("", "indexes = [{ name = 'v', fields = ['v'] }]").await;
    import(&service.collection("c").unwrap(), r#"{"v": 1} {"v": 2}"#).await.unwrap();
    let theirs = site.database.collection::<Document>("c");
    let lowest = "SELECT v FROM c ORDER BY v LIMIT 1";
    for repeats in 1..5 {
        for _ in 0..repeats {
            assert_eq!(rows(&service, lowest).await, json!([{ "v": 1 }]));
        }
        // MongoDB sorts it after the numbers.
        theirs.insert_one(doc! { "v": true }).await.unwrap();
        assert_eq!(rows(&service, lowest).await, json!([{ "v": true }]));
        theirs.delete_one(doc! { "v": true }).await.unwrap();
    }
}

async fn a_weak_url_does_not_weaken_any_acknowledged_write(site: &Site) {
    // With one node, a read that honoured this preference would find no server.
    let service = site
        .service(
            "w=1&journal=false&readPreference=secondary&readConcernLevel=available&appName=weak",
            "",
        )
        .await;
    let items = service.collection("c").unwrap();
    items.insert("k", json!({})).await.unwrap();
    service.lock("l").acquire().await.unwrap().release().await.unwrap();

    let (proxy, _, sent) = proxy(&site.address, b"never").await;
    let through = Site { address: proxy, database: site.database.clone() };
    let service = through.service("directConnection=true&w=1&journal=false", "").await;
    let items = service.collection("c").unwrap();
    items.get("k").await.unwrap();
    let guard = service.lock("l").acquire().await.unwrap();
    items.upsert("k", json!({})).await.unwrap();
    items.fenced(&guard).upsert("k", json!({})).await.unwrap();
    import(&items, "{}").await.unwrap();

    let sent = sent.borrow();
    let count = |text: &[u8]| sent.windows(text.len()).filter(|window| *window == text).count();
    let durable = doc! { "writeConcern": { "w": "majority", "j": true } }.to_vec().unwrap();
    assert!(count(b"writeConcern\0") >= 6);
    assert_eq!(count(b"writeConcern\0"), count(&durable[5..durable.len() - 1]));
}

/// Passes connections on to `target`. Once a client has sent `trigger`, nothing more goes through
/// until the switch is turned off, as if that client had been frozen. Also gives all that was sent.
async fn proxy(
    target: &str,
    trigger: &'static [u8],
) -> (String, watch::Sender<bool>, watch::Receiver<Vec<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = target.to_owned();
    let frozen = watch::Sender::new(false);
    let sent = watch::Sender::new(Vec::new());
    let handles = (listener.local_addr().unwrap().to_string(), frozen.clone(), sent.subscribe());
    let has_fired = std::sync::Arc::new(std::sync::Once::new());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_server, mut to_server) =
                TcpStream::connect(&target).await.unwrap().into_split();
            let (mut from_client, mut to_client) = client.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
            let frozen = frozen.clone();
            let sent = sent.clone();
            let has_fired = has_fired.clone();
            tokio::spawn(async move {
                // Each message starts with its length, which counts itself.
                while let Ok(length) = from_client.read_u32_le().await {
                    let mut message = length.to_le_bytes().to_vec();
                    (&mut from_client)
                        .take(u64::from(length) - 4)
                        .read_to_end(&mut message)
                        .await?;
                    if message.windows(trigger.len()).any(|window| window == trigger) {
                        has_fired.call_once(|| frozen.send_modify(|frozen| *frozen = true));
                    }
                    drop(frozen.subscribe().wait_for(|frozen| !frozen).await);
                    sent.send_modify(|sent| sent.extend(&message));
                    to_server.write_all(&message).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    handles
}

async fn a_holder_paused_inside_an_open_transaction_neither_blocks_takeover_nor_commits(
    site: &Site,
) {
    let (address, frozen, _) = proxy(&site.address, b"commitTransaction").await;
    let paused = Site { address, database: site.database.clone() }
        .service("directConnection=true", "")
        .await;
    paused.collection("c").unwrap().insert("warm", json!({})).await.unwrap();
    let guard = paused.lock("l").lease(Duration::from_secs(6)).acquire().await.unwrap();
    let fenced = paused.collection("c").unwrap().fenced(&guard);
    let late = tokio::spawn(async move { fenced.upsert("k", json!({"by": "paused"})).await });
    frozen.subscribe().wait_for(|frozen| *frozen).await.unwrap();

    // Left to itself, the server would keep the transaction for a minute or more.
    let successor = site.service("", "").await;
    let taken = successor.lock("l").acquire_within(Duration::from_secs(25)).await.unwrap();
    let items = successor.collection("c").unwrap();
    items.fenced(&taken).insert("k", json!({"by": "successor"})).await.unwrap();

    frozen.send_replace(false);
    assert_fails(late.await.unwrap(), LockLost, "refused the fence");
    assert_eq!(body(&items, "k").await, Some(json!({"by": "successor"})));
}
