//! One caller cannot take the server down, and the probe says when something else has.

use lockstead::{Value, json};
use lockstead_testkit::{harness::eventually, named};

use super::Api;
use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    fifty_large_requests_at_once_stay_within_the_memory_limit,
    fifty_reads_of_large_documents_at_once_stay_within_the_memory_limit,
    costly_queries_hold_up_nobody_and_stop_when_their_callers_go,
    a_server_whose_file_has_gone_acknowledges_nothing_and_is_not_ready,
];

const NULL: Value = Value::Null;

fn import(shell: &Shell, count: usize) {
    shell.write("items", (0..count).map(|n| format!("{{\"n\": {n}}}")).collect::<String>());
    shell.run("lockstead import catalog/items items");
}

fn reserved(api: &Api) -> u64 {
    let metrics = api.call("", "GET /metrics", NULL).text;
    let line =
        metrics.lines().find_map(|line| line.strip_prefix("lockstead_reserved_memory_bytes "));
    line.unwrap().parse().unwrap()
}

fn assert_peak_is_below(shell: &Shell, api: &Api, limit_kib: u64) {
    let peak = shell.rows(&format!("awk '/^VmHWM/ {{ print $2 }}' /proc/{}/status", api.job.id()));
    assert!(peak[0].as_u64().unwrap() < limit_kib, "{} KiB", peak[0]);
}

fn fifty_large_requests_at_once_stay_within_the_memory_limit(shell: &Shell) {
    const LIMIT_KIB: u64 = 256 << 10;
    import(shell, 6000);
    let api = Api::start(shell, &format!("--max-memory {LIMIT_KIB}KiB"));
    let token = api.own("POST locks/l/acquire", NULL).is(200)["token"].clone();
    let query = |statement: &str, parameter: Value| {
        (
            "POST catalog/query",
            json!({ "statement": statement, "parameters": [parameter] }).to_string(),
        )
    };
    let requests = [
        query(
            "SELECT n FROM items ORDER BY [n, $1] LIMIT 1 OFFSET 5000",
            "x".repeat(300_000).into(),
        ),
        query(&format!("SELECT [{}0] AS a FROM items", "$1, ".repeat(300)), vec![0; 10_000].into()),
        (
            "PUT catalog/collections/items/documents/k",
            format!("{{\"a\": [{}0]}}", "0,".repeat(7_800_000)),
        ),
    ];
    for (request, body) in &requests {
        api.send("catalog", request, &[], body.clone()).fails(413, "MiB of memory");
    }
    std::thread::scope(|scope| {
        for (request, body) in requests.iter().cycle().take(50) {
            scope.spawn(|| {
                let reply = api.send("catalog", request, &[], body.clone());
                assert!([413, 429].contains(&reply.status), "{}", reply.text);
            });
        }
        api.own("POST locks/l/renew", json!({ "token": token })).is(200);
    });

    assert_peak_is_below(shell, &api, LIMIT_KIB);
    eventually("all is given back", || (reserved(&api) == 0).then_some(()));
    let modest = json!({ "statement": "SELECT n FROM items ORDER BY [n] LIMIT 1 OFFSET 5000" });
    assert_eq!(api.own("POST query", modest).is(200)["rows"], json!([{ "n": 5000 }]));
}

fn fifty_reads_of_large_documents_at_once_stay_within_the_memory_limit(shell: &Shell) {
    const LIMIT_KIB: u64 = 384 << 10;
    shell.write("items", json!({ "_id": "k", "text": "x".repeat(8_000_000) }).to_string());
    shell.run("lockstead import catalog/items items");
    let api = Api::start(shell, &format!("--max-memory {LIMIT_KIB}KiB"));
    let count = json!({ "statement": "SELECT COUNT(*) AS n FROM items WHERE LOWER(text) = 'y'" });
    let requests = [
        ("POST catalog/query", count.to_string()),
        ("GET catalog/collections/items/documents/k", String::new()),
    ];
    std::thread::scope(|scope| {
        for (request, body) in requests.iter().cycle().take(50) {
            scope.spawn(|| {
                let status = api.send("catalog", request, &[], body.clone()).status;
                assert!([200, 429].contains(&status), "{status}");
            });
        }
    });
    assert_peak_is_below(shell, &api, LIMIT_KIB);
}

fn costly_queries_hold_up_nobody_and_stop_when_their_callers_go(shell: &Shell) {
    import(shell, 6000);
    let api = Api::start(shell, "");
    let like = |pattern: String, window: &str| {
        let statement = format!("SELECT n FROM items WHERE {window} $1 LIKE $2");
        json!({ "statement": statement, "parameters": ["a".repeat(200_000), pattern] })
    };
    let run = "a".repeat(4000);
    assert_eq!(
        api.own("POST query", like(format!("%{run}b"), "n < 9 AND")).is(200)["rows"],
        json!([])
    );

    let callers: Vec<_> =
        (0..4).map(|_| api.begin("POST query", like(format!("%{run}_b%"), ""))).collect();
    eventually("they run", || (reserved(&api) > 4 * 1_000_000).then_some(()));
    api.call("", "GET /healthz", NULL).is(200);
    let grant = api.call("shop", "POST shop/locks/l/acquire", NULL).is(200);
    api.call("shop", "POST shop/locks/l/renew", json!({ "token": grant["token"] })).is(200);
    assert!(reserved(&api) > 4 * 1_000_000, "they are still running");
    drop(callers);
    eventually("they stop", || (reserved(&api) == 0).then_some(()));
}

fn a_server_whose_file_has_gone_acknowledges_nothing_and_is_not_ready(shell: &Shell) {
    let api = Api::start(shell, "");
    let token = api.own("POST locks/l/acquire", NULL).is(200)["token"].clone();
    eventually("it is ready", || {
        (api.call("", "GET /readyz?role=primary", NULL).status == 200).then_some(())
    });
    api.call("", "GET /readyz?role=standby", NULL).fails(409, "a primary");

    shell.run("rm lockstead.db");
    api.own("PUT collections/items/documents/k", json!({})).fails(503, "lockstead.db was deleted");
    api.own("POST locks/l/renew", json!({ "token": token })).fails(503, "was deleted");
    api.call("", "GET /readyz", NULL).fails(503, "deleted or replaced");
    shell.run("lockstead put catalog/items new {}; grep -q 'ERROR.*was deleted' log");
    drop(api);
    assert_eq!(shell.run("lockstead export catalog/items"), "{\"_id\":\"new\"}\n");
}

pub fn a_full_disk_is_not_ready_until_it_has_room(shell: &Shell) {
    let script = r#"
        mkdir disk; mount -t tmpfs -o size=2m none disk
        lockstead --store disk/db put s/c k {} >/dev/null
        lockstead --store disk/db serve --listen 127.0.0.1:0 >said 2>log & trap "kill $!" EXIT
        until grep -q Listening said; do sleep 0.02; done
        probe() { curl --noproxy '*' -s "$(sed -n 's/Listening on //p' said)/readyz"; echo; }
        probe; cat /dev/zero >disk/fill 2>/dev/null || true
        probe; rm disk/fill
        probe
    "#;
    shell.write("fill.sh", script);
    let said = shell.run("unshare --map-root-user --mount sh -e fill.sh");
    let said: Vec<_> = said.lines().filter(|line| !line.is_empty()).collect();
    assert!(
        said[0] == "ready" && said[1].contains("disk is full") && said[2] == "ready",
        "{said:?}"
    );
}
