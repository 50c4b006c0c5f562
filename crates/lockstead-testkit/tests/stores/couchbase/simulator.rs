//! The simulator is strict, or passing on it would mean little.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

use lockstead::{Store, Value, json};
use lockstead_core::seam::{Admin, Password};
use lockstead_testkit::{
    couchbase_sim::{ADMINISTRATOR, Build, CommitFault, Simulator, Version},
    named_async,
};
use tokio_rustls::rustls::{
    self,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{Cases, Site, shop};

pub const CASES: Cases = named_async![
    unknown_requests_fail,
    a_query_needs_an_eligible_index_and_that_lags,
    roles_are_enforced,
    the_binary_prints_a_url_that_works,
    an_application_user_may_not_list_scopes_or_indexes,
    a_query_without_an_index_depends_on_the_version_and_the_user,
    selects_sort_count_and_group,
    a_native_lock_hides_the_cas_and_stops_writes,
    a_lookup_can_see_a_staged_insert,
    a_failed_commit_says_whether_to_retry,
    a_failover_keeps_durable_writes_and_a_rebalance_restores_replicas,
    the_sdk_follows_a_failover,
    a_removed_node_resets_and_keeps_listening,
    an_index_lives_on_its_nodes,
    a_failed_build_leaves_a_message,
    only_external_addresses_work_behind_them,
];

const ITEMS: &str = "`shop`.`_default`.`items`";

async fn unknown_requests_fail(site: &Site) {
    assert_eq!(site.manage("GET", "/pools/default/tasks", "").await.0, 405);
    assert_eq!(
        site.manage("POST", "/pools/default/buckets", "name=b&ramQuotaMB=100&colour=red").await.0,
        400
    );
    assert_eq!(site.query("INFER `shop`").await["errors"][0]["code"], 3000);
    let request = json!({"statement": "BEGIN WORK", "consistency": "strong"});
    assert_eq!(site.query_as(ADMINISTRATOR, request).await["errors"][0]["code"], 1065);
}

async fn a_query_needs_an_eligible_index_and_that_lags(site: &Site) {
    let service =
        site.declaring("collections.items.indexes = [{ name = 'a_b', fields = ['a', 'b'] }]").await;
    service.collection("items").unwrap().insert("k", json!({"a": 1, "b": 1})).await.unwrap();
    site.0.inject(|faults| faults.version = Version::V7_2);
    site.query(&format!("DROP INDEX `#primary` ON {ITEMS}")).await;
    let select = async |condition| {
        site.query(&format!("SELECT d.a FROM {ITEMS} AS d WHERE {condition}")).await
    };
    for condition in ["d.b = 1", "d.a IS MISSING", "d.a = 1 OR d.b = 1"] {
        assert_eq!(select(condition).await["errors"][0]["code"], 4000, "{condition}");
    }
    assert_eq!(select("d.a = 1").await["results"], json!([]));
    assert_eq!(select("d.a = 1").await["results"], json!([{"a": 1}]));
}

async fn roles_are_enforced(site: &Site) {
    site.service().await.collection("items").unwrap().insert("k", json!({})).await.unwrap();
    let role = "password=secret&roles=data_reader[shop:_default]";
    assert_eq!(site.manage("PUT", "/settings/rbac/users/local/shop", role).await.0, 200);
    let select = json!({"statement": format!("SELECT d.a FROM {ITEMS} AS d")});
    assert_eq!(site.query_as("shop:secret", select.clone()).await["errors"][0]["code"], 13014);
    let store = Store::open(&site.0.url_as("shop:secret")).await.unwrap();
    let refusal =
        store.service("shop").unwrap().collection("items").unwrap().upsert("k", json!({})).await;
    assert_eq!(refusal.unwrap_err().kind(), lockstead::ErrorKind::Denied);

    site.backend().await.grant_user(&shop(), &Password::new("unused")).await.unwrap();
    assert_eq!(site.query_as("shop:secret", select).await["status"], "success");
    let on_nothing = "password=secret&roles=data_reader[shop:nowhere]";
    assert_eq!(site.manage("PUT", "/settings/rbac/users/local/other", on_nothing).await.0, 400);
}

async fn the_binary_prints_a_url_that_works(_: &Site) {
    let mut child =
        Command::new(env!("CARGO_BIN_EXE_couchbase-sim")).stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let locked = async {
        Store::open(&url).await?.service("shop")?.lock("l").acquire().await?.release().await
    }
    .await;
    child.kill().unwrap();
    child.wait().unwrap();
    locked.unwrap();
}

/// The collection that the tests below fill by hand.
const PLAIN: &str = "`shop`.`_default`.`_default`";

fn with_documents(site: &Site, documents: &[(&str, &str)]) {
    site.0.create_keyspace("shop", "_default", "_default");
    for (id, text) in documents {
        site.0.put_plain("shop", "_default", "_default", id, text);
    }
}

fn read(site: &Site, id: &str) -> Option<String> {
    site.0.read_plain("shop", "_default", "_default", id)
}

/// The error of a statement that must fail.
async fn error_of(site: &Site, login: &str, statement: &str) -> Value {
    let reply = site.query_as(login, json!({ "statement": statement })).await;
    assert_eq!(reply["status"], "fatal", "{statement}");
    reply["errors"][0].clone()
}

/// Begins a transaction that upserts one document, and returns the request that commits it.
async fn begin_upsert(site: &Site, id: &str, body: Value) -> Value {
    let txid = site.query("BEGIN WORK").await["results"][0]["txid"].clone();
    let statement = format!("UPSERT INTO {PLAIN} (KEY, VALUE) VALUES ($k, $v)");
    let upsert = json!({"statement": statement, "txid": txid, "$k": id, "$v": body});
    assert_eq!(site.query_as(ADMINISTRATOR, upsert).await["status"], "success");
    json!({"statement": "COMMIT", "txid": txid})
}

const GET: u8 = 0x00;
const SET: u8 = 0x01;
const ADD: u8 = 0x02;
const GET_LOCKED: u8 = 0x94;
const UNLOCK: u8 = 0x95;
const LOOKUP: u8 = 0xd0;

/// The specs of a lookup that asks whether the attribute `txn` exists.
const HAS_TXN: &[u8] = b"\xc6\x04\x00\x03txn";

/// The document `k` of the default collection, over the key-value protocol with no SDK to retry.
struct Wire(rustls::StreamOwned<rustls::ClientConnection, TcpStream>);

impl Wire {
    /// The vBucket of `k`.
    const VBUCKET: u8 = 2;

    /// With TLS, since only then may a password be sent as it is.
    fn connect(site: &Site, node: usize) -> Self {
        let url = site.0.secure_url();
        let (seeds, options) = url.split_once('@').unwrap().1.split_once('?').unwrap();
        let seed = seeds.split(',').nth(node).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        let authority = CertificateDer::from_pem_file(options.split_once("ca=").unwrap().1);
        roots.add(authority.unwrap()).unwrap();
        let config = rustls::ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let tls = rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap());
        let mut wire =
            Self(rustls::StreamOwned::new(tls.unwrap(), TcpStream::connect(seed).unwrap()));
        assert_eq!(wire.exchange(0x21, 0, [b"", b"", b"PLAIN", b"\0Administrator\0password"]).0, 0);
        assert_eq!(wire.exchange(0x89, 0, [b"", b"", b"shop", b""]).0, 0);
        wire
    }

    /// Sends frames, extras, a key and a value. Returns the status and the CAS.
    fn exchange(&mut self, opcode: u8, cas: u64, parts: [&[u8]; 4]) -> (u16, u64) {
        let [frames, extras, key, _] = parts.map(|part| part.len() as u8);
        let body = parts.concat();
        let head = [0x08, opcode, frames, key, extras, 0, 0, Self::VBUCKET];
        let size = (body.len() as u32).to_be_bytes();
        self.0.write_all(&[&head[..], &size, &[0; 4], &cas.to_be_bytes(), &body].concat()).unwrap();
        let mut head = [0; 24];
        self.0.read_exact(&mut head).unwrap();
        let size = u32::from_be_bytes(head[8..12].try_into().unwrap());
        self.0.read_exact(&mut vec![0; size as usize]).unwrap();
        (u16::from_be_bytes([head[6], head[7]]), u64::from_be_bytes(head[16..].try_into().unwrap()))
    }

    fn send(&mut self, opcode: u8, cas: u64, extras: &[u8], value: &[u8]) -> (u16, u64) {
        self.exchange(opcode, cas, [b"", extras, b"\0k", value])
    }

    fn set_durably(&mut self, value: &[u8]) -> u16 {
        self.exchange(SET, 0, [&[0x11, 1], &[0; 8], b"\0k", value]).0
    }
}

async fn an_application_user_may_not_list_scopes_or_indexes(site: &Site) {
    with_documents(site, &[]);
    site.query(&format!("CREATE PRIMARY INDEX ON {PLAIN}")).await;
    site.0.add_user(
        "app",
        "secret",
        &["data_reader[shop]", "data_writer[shop]", "query_select[shop]"],
    );
    let [management, _] = site.0.endpoints();
    let get = async |path: &str| {
        site.send("app:secret", "GET", management.clone() + path, String::new()).await
    };
    assert_eq!(get("/pools/default/buckets/shop").await.0, 200);
    let (status, body) = get("/pools/default/buckets/shop/scopes").await;
    assert_eq!(
        (status, &body["permissions"]),
        (403, &json!(["cluster.collection[shop:.:.].collections!read"]))
    );
    assert_eq!(get("/indexStatus").await.0, 403);
    let names = json!({"statement": "SELECT RAW i.name FROM system:indexes AS i"});
    assert_eq!(site.query_as("app:secret", names.clone()).await["results"], json!([]));
    assert_eq!(site.query_as(ADMINISTRATOR, names).await["results"], json!(["#primary"]));
}

async fn a_query_without_an_index_depends_on_the_version_and_the_user(site: &Site) {
    with_documents(site, &[("k", r#"{"a": 1}"#)]);
    site.0.add_user("app", "secret", &["query_select[shop:_default]"]);
    let select = "SELECT RAW a FROM `shop`";
    assert_eq!(site.query(select).await["results"], json!([1]));
    let denial = error_of(site, "app:secret", select).await;
    assert_eq!(denial["code"], 13014);
    assert_eq!(denial["reason"]["missing_role"], "query_use_sequential_scans");

    site.0.inject(|faults| faults.version = Version::V7_2);
    let message = async || error_of(site, ADMINISTRATOR, select).await["msg"].to_string();
    assert!(message().await.contains("No index available"));
    site.query(&format!(r#"CREATE PRIMARY INDEX ON {PLAIN} WITH {{"defer_build": true}}"#)).await;
    assert!(message().await.contains("Primary index #primary not online"));
}

async fn selects_sort_count_and_group(site: &Site) {
    let objects = [("a", r#"{"n": 2}"#), ("b", r#"{"n": 1}"#), ("c", r#"{"n": 2}"#), ("d", "{}")];
    with_documents(site, &objects);
    with_documents(site, &[("list", "[1]"), ("bytes", "no JSON")]);
    let select = async |what: &str, rest: &str| {
        let request = json!({
            "statement": format!("SELECT {what} FROM `_default` AS d {rest}"),
            "query_context": "default:`shop`.`_default`", "args": [2], "$keys": [],
        });
        site.query_as(ADMINISTRATOR, request).await["results"].clone()
    };
    let page = "WHERE IS_OBJECT(d) AND (d.`n` IS NOT VALUED OR d.`n` < []) ORDER BY d.`n` DESC, META(d).id DESC LIMIT 2 OFFSET 1";
    assert_eq!(
        select("META(d).id, d.`n` AS s0", page).await,
        json!([{"id": "a", "s0": 2}, {"id": "b", "s0": 1}])
    );
    assert_eq!(site.0.calls().rows_returned, 2);
    assert_eq!(site.0.statements()[0].1, json!({"args": [2], "$keys": []}));
    assert_eq!(select("RAW COUNT(*)", "WHERE IS_OBJECT(d)").await, json!([4]));
    let groups =
        select("d.`n` AS f0, COUNT(*) AS n", "WHERE d.`n` = $1 GROUP BY d.`n` LIMIT 9").await;
    assert_eq!(groups, json!([{"f0": 2, "n": 2}]));
    assert_eq!(select("RAW 1", "USE KEYS $keys").await, json!([]));
    let whole = select("d.*, META(d).cas", r#"USE KEYS "b""#).await;
    assert!(whole[0]["cas"].is_u64() && whole[0]["n"] == 1, "{whole}");
}

async fn a_native_lock_hides_the_cas_and_stops_writes(site: &Site) {
    with_documents(site, &[("k", "{}")]);
    let mut wire = Wire::connect(site, 0);
    let (_, before) = wire.send(GET, 0, b"", b"");
    let (_, lock) = wire.send(GET_LOCKED, 0, &30_u32.to_be_bytes(), b"");
    assert_eq!(wire.send(GET, 0, b"", b""), (0, u64::MAX));
    let cas = site.query(r#"SELECT RAW META().cas FROM `shop` USE KEYS "k""#).await;
    assert_eq!(cas["results"], json!([-1]));
    assert_eq!(wire.send(LOOKUP, 0, b"", HAS_TXN).0, 0x09);
    assert_eq!(wire.send(SET, before, &[0; 8], b"{}").0, 0x09);
    assert_eq!(wire.send(ADD, 0, &[0; 8], b"{}").0, 0x02);
    assert_eq!(wire.send(UNLOCK, before, b"", b"").0, 0x09);
    assert_eq!(wire.send(UNLOCK, lock, b"", b"").0, 0);
    assert_eq!(wire.send(GET, 0, b"", b""), (0, before));

    let lock = site.0.lock("shop", "_default", "_default", "k");
    assert_eq!(wire.send(SET, lock, &[0; 8], b"{}").0, 0);
    assert_eq!(wire.send(UNLOCK, lock, b"", b"").0, 0x0e);
}

async fn a_lookup_can_see_a_staged_insert(site: &Site) {
    with_documents(site, &[]);
    site.0.inject(|faults| faults.commits = [CommitFault::Hold].into());
    let commit = begin_upsert(site, "k", json!({"by": "transaction"})).await;
    let meanwhile = async {
        site.0.commit_is_held().await;
        let mut wire = Wire::connect(site, 0);
        assert_eq!(wire.send(LOOKUP, 0, b"", HAS_TXN).0, 0x01);
        assert_eq!(wire.send(LOOKUP, 0, &[4], HAS_TXN).0, 0xcd);
        assert_eq!(wire.send(ADD, 0, &[0; 8], b"{}").0, 0);
        site.0.release_commits();
    };
    tokio::join!(site.query_as(ADMINISTRATOR, commit), meanwhile);
    assert_eq!(read(site, "k").unwrap(), r#"{"by":"transaction"}"#);
}

async fn a_failed_commit_says_whether_to_retry(site: &Site) {
    with_documents(site, &[("old", "{}")]);
    let retry = async |commit| {
        let error = site.query_as(ADMINISTRATOR, commit).await["errors"][0].clone();
        assert_eq!(error["code"], 17007);
        error["cause"]["retry"].as_bool()
    };
    let deep = (0..30).fold(json!(1), |inner, _| json!({ "a": inner }));
    assert_eq!(retry(begin_upsert(site, "deep", deep).await).await, Some(false));
    for (id, verdict) in [("old", Some(true)), ("new", None)] {
        let commit = begin_upsert(site, id, json!({})).await;
        with_documents(site, &[(id, "{}")]);
        assert_eq!(retry(commit).await, verdict);
    }
}

async fn a_failover_keeps_durable_writes_and_a_rebalance_restores_replicas(_: &Site) {
    let site = &Site(Simulator::with_data_nodes(3));
    site.create_bucket("replicaNumber=1").await;
    let active = || site.0.node_of("shop", "k").unwrap();
    let lost = active();
    assert_eq!(Wire::connect(site, (lost + 1) % 3).send(GET, 0, b"", b"").0, 0x07);
    let mut wire = Wire::connect(site, lost);
    assert_eq!(wire.set_durably(b"1"), 0);
    assert_eq!(wire.send(SET, 0, &[0; 8], b"2").0, 0);

    site.0.stop_node(lost);
    let [management, _] = site.0.endpoints_of(lost);
    assert!(TcpStream::connect(management.trim_start_matches("http://")).is_err());
    site.0.fail_over(lost);
    assert_eq!(read(site, "k").unwrap(), "1");
    assert_eq!(Wire::connect(site, active()).set_durably(b"3"), 0xa1);

    site.0.start_node(lost);
    site.0.rebalance();
    assert_eq!(active(), lost);
    assert_eq!(Wire::connect(site, lost).set_durably(b"3"), 0);
}

async fn the_sdk_follows_a_failover(_: &Site) {
    let site = &Site(Simulator::with_data_nodes(3));
    site.create_bucket("replicaNumber=2").await;
    let items = site.service().await.collection("items").unwrap();
    items.insert("k", json!({})).await.unwrap();
    let lost = site.0.node_of("shop", "k").unwrap();
    site.0.stop_node(lost);
    site.0.fail_over(lost);
    assert!(items.get("k").await.unwrap().is_some());
}

async fn a_removed_node_resets_and_keeps_listening(_: &Site) {
    let site = &Site(Simulator::with_data_nodes(3));
    with_documents(site, &[("k", "{}")]);
    assert!(site.manage("GET", "/pools", "").await.1["uuid"].is_string());
    site.0.remove_node(0);
    let [management, query] = site.0.endpoints();
    let (status, pools) = site.send("any:one", "GET", management + "/pools", String::new()).await;
    assert_eq!((status, &pools["uuid"]), (200, &json!([])));
    assert_eq!(site.manage("GET", "/pools/default", "").await.0, 404);
    assert!(TcpStream::connect(query.trim_start_matches("http://")).is_err());
    let [other, _] = site.0.endpoints_of(1);
    let (_, pool) = site.send(ADMINISTRATOR, "GET", other + "/pools/default", String::new()).await;
    assert_eq!(pool["nodes"].as_array().unwrap().len(), 2);
    assert!(read(site, "k").is_some());
}

async fn an_index_lives_on_its_nodes(_: &Site) {
    let site = &Site(Simulator::with_data_nodes(3));
    with_documents(site, &[]);
    let create = |name, replicas| {
        format!(r#"CREATE INDEX `{name}` ON {PLAIN} (`a`) WITH {{"num_replica": {replicas}}}"#)
    };
    assert_eq!(error_of(site, ADMINISTRATOR, &create("everywhere", 3)).await["code"], 5000);
    site.query(&create("twice", 1)).await;
    site.query(&create("once", 0)).await;
    site.0.fail_over(1);
    site.0.fail_over(2);
    let names = site.query("SELECT RAW i.name FROM system:indexes AS i").await;
    assert_eq!(names["results"], json!(["twice"]));
}

async fn a_failed_build_leaves_a_message(site: &Site) {
    with_documents(site, &[]);
    site.0.inject(|faults| {
        faults.usual_build = Build::Errs("disk full".into());
        faults.index_replies = [("refused".into(), false), ("accepted".into(), true)].into();
    });
    for message in ["refused", "accepted"] {
        let create = format!("CREATE PRIMARY INDEX ON {PLAIN}");
        assert_eq!(error_of(site, ADMINISTRATOR, &create).await["msg"], message);
    }
    let state = "SELECT i.state, i.message FROM system:indexes AS i";
    assert_eq!(
        site.query(state).await["results"],
        json!([{"message": "disk full", "state": "deferred"}])
    );
    site.0.finish_builds();
    assert_eq!(site.query(state).await["results"], json!([{"state": "online"}]));
}

async fn only_external_addresses_work_behind_them(_: &Site) {
    let site = &Site(Simulator::behind_alternate_addresses());
    let (_, map) = site.manage("GET", "/pools/default/nodeServices", "").await;
    let node = &map["nodesExt"][0];
    let connect = |host: &Value| {
        TcpStream::connect(format!("{}:{}", host.as_str().unwrap(), node["services"]["kv"]))
    };
    assert!(connect(&node["hostname"]).is_err());
    assert!(connect(&node["alternateAddresses"]["external"]["hostname"]).is_ok());
}
