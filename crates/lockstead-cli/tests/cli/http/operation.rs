//! Safe defaults, limits, probes, and replication between hosts.

use std::io::{Read, Write};

use lockstead::{Value, json};
use lockstead_testkit::{harness::eventually, named};

use super::{Api, finish};
use crate::{Cases, replication::replication, shell::Shell};

pub const CASES: Cases = named![
    it_is_closed_by_default_and_logs_no_secret,
    large_deep_and_slow_requests_are_refused,
    a_replica_follows_verifies_and_is_promoted_over_tls,
];

const NULL: Value = Value::Null;

fn it_is_closed_by_default_and_logs_no_secret(shell: &Shell) {
    shell.fails("lockstead serve --listen 0.0.0.0:0", 1, "--behind-tls-proxy");
    shell.fails("LOCKSTEAD_ADMIN_TOKEN= lockstead serve --listen 127.0.0.1:0", 1, "not empty");
    let api = Api::with(shell, "", "--log debug");
    let said = eventually("it prints a token", || {
        Some(shell.run("cat said-*")).filter(|said| said.lines().count() == 2)
    });
    let token = said.split_whitespace().last().unwrap();
    let put =
        |token| api.call(token, "PUT any/collections/c/documents/MARKER", json!({ "a": "MARKER" }));
    put("").is(401);
    put(&token[1..]).is(401);
    put(token).is(204);
    for open in ["/healthz", "/readyz", "/metrics", "/openapi.json", "/"] {
        assert!(api.call("", &format!("GET {open}"), NULL).status == 200, "{open}");
    }
    api.call("", "GET /v2", NULL).is(404);
    api.call("", "PATCH any/query", NULL).is(405);

    let log = shell.run("cat log");
    assert!(!log.contains(token) && !log.contains("MARKER"), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    assert!(lines.iter().any(|line| line["status"] == 204 && line["method"] == "PUT"), "{log}");
}

fn large_deep_and_slow_requests_are_refused(shell: &Shell) {
    let api = Api::start(shell, "--client-timeout 1s");
    let head = |length: usize| {
        let mut stream = api.connect();
        let request = "PUT /v1/catalog/collections/items/documents/k HTTP/1.1\r\nAuthorization: Bearer catalog";
        write!(stream, "{request}\r\nContent-Length: {length}\r\n\r\n").unwrap();
        stream
    };
    let silent = api.connect();
    let slow = head(2);
    finish(head(1 << 30)).fails(413, "at most 20971520 bytes");
    let mut wordy = api.connect();
    let _ = wordy.write_all(
        format!("GET /healthz HTTP/1.1\r\nX: {}\r\n\r\n", "a".repeat(70_000)).as_bytes(),
    );
    let mut status = [0; 12];
    wordy.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
    finish(slow).fails(408, "in time");
    assert_eq!((&silent).read(&mut [0]).unwrap(), 0);
    drop(api);

    let deep = format!("{}1{}", "{\"a\":".repeat(100_000), "}".repeat(100_000));
    Api::start(shell, "")
        .send("catalog", "PUT catalog/collections/items/documents/k", &[], deep)
        .fails(400, "recursion limit");
}

fn a_replica_follows_verifies_and_is_promoted_over_tls(shell: &Shell) {
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    shell.write("cert.pem", certified.cert.pem());
    shell.write("key.pem", certified.signing_key.serialize_pem());
    shell.write("big", format!("{{\"pad\": \"{}\"}}\n", "x".repeat(1000)).repeat(3000));
    shell.run("lockstead replica retain 1; lockstead import s/c big");
    let api =
        Api::with(shell, "LOCKSTEAD_ADMIN_TOKEN=operator", "--tls-cert cert.pem --tls-key key.pem");
    let url = &api.url;
    let replica = "env LOCKSTEAD_CA_FILE=cert.pem LOCKSTEAD_ADMIN_TOKEN=operator lockstead --store b.db replica";
    shell.fails(
        &format!("LOCKSTEAD_ADMIN_TOKEN=operator lockstead --store b.db replica follow {url}"),
        1,
        "certificate",
    );
    shell.fails(
        &format!("{} follow {url}", replica.replace("=operator", "=wrong")),
        1,
        "a known token",
    );

    let mut follower = shell.spawn(&format!("{replica} follow {url}"));
    eventually("the snapshot arrives", || {
        (replication(shell, "b.db")["position"].as_u64() > Some(0)).then_some(())
    });
    shell.run(r#"lockstead put s/c last '{"n": 9007199254740993}'"#);
    assert!(shell.run(&format!("{replica} verify {url}")).ends_with("3001 documents.\n"));
    let standby = Api::with(shell, "LOCKSTEAD_ADMIN_TOKEN=operator", "--store b.db");
    assert!(standby.call("", "GET /metrics", NULL).text.contains("lockstead_replica_healthy 1"));
    assert!(standby.call("", "GET /readyz", NULL).text.contains("standby"));
    standby.call("", "GET /readyz?role=primary", NULL).fails(409, "a standby");
    for (request, body) in [
        ("POST s/locks/l/acquire", NULL),
        ("POST s/locks/l/renew", json!({ "token": "7" })),
        ("POST s/tasks/claim", json!({ "type": "t" })),
        ("DELETE s/runs/absent", NULL),
    ] {
        standby.call("operator", request, body).fails(421, "a replica");
    }
    standby.call("operator", "GET s/runs/absent", NULL).is(404);

    assert!(shell.run(&format!("{replica} promote")).contains("nothing was lost"));
    assert_eq!(follower.exit_code(), Some(0));
    shell.fails("lockstead put s/c late '{}'", 1, "demoted");
    assert_eq!(
        standby.call("operator", "GET s/collections/c/documents/last", NULL).is(200)["n"],
        9007199254740993_i64
    );
    standby.call("operator", "POST s/locks/l/acquire", NULL).is(200);
}
